# Needs only Python 3.11 or later and make. To choose the interpreter: make PYTHON=/path/to/python
PYTHON ?= $(shell for python in python3 python3.14 python3.13 python3.12 python3.11 python; do \
	$$python -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null && echo $$python && break; done)
VENV ?= .venv
BIN := $(VENV)/bin
INTEGRATION_VENV ?= .venv-integration
INSTALL := -m pip install --quiet --disable-pip-version-check

# Generated code refuses to load on a protobuf older than its generator's, so the generator is old, pinned and kept
# apart. The floor of protobuf in pyproject.toml matches it.
GRPCIO_TOOLS := 1.66.2
PROTO_VENV := .venv-protos
PROTOC := $(PROTO_VENV)/bin/python -m grpc_tools.protoc -Iprotos $(wildcard protos/farside_protos/*.proto)

.PHONY: bench help demo test test-integration lint format protos check-protos check-wheel

help: ## List these targets
	@sed -n 's/^\([a-z-]*\):.*## /\1|/p' Makefile | awk -F'|' '{printf "make %-18s %s\n", $$1, $$2}'

demo: $(VENV)/.installed ## Compute on two local workers, fail an op and recover
	@$(BIN)/python -m farside_server demo

test: $(VENV)/.installed-test ## Run the tests in two processes; pass options with ARGS="-k name", or ARGS=-n0 for one
	$(BIN)/python -m pytest -n 2 --dist loadfile -m "not thorough" $(ARGS)

test-integration: $(INTEGRATION_VENV)/.installed $(VENV)/.installed-test .models/.fetched ## As root, test with real sshd, Slurm, Ray and more; see .ci/install-programs
	$(if $(ARGS),,$(BIN)/python -m pytest -n 2 -m thorough)
	tests/integration/sealed $(INTEGRATION_VENV)/bin/python -m pytest --timeout 180 --other-transports \
		tests/integration tests/runtime/faults $(ARGS)

bench: ## Measure Farside and its peers; choose with ARGS, and see ARGS=--help
	@$(MAKE) --silent VENV=.venv-bench/farside .venv-bench/farside/.installed-bench >&2
	@.venv-bench/farside/bin/python -m benchmarks $(ARGS)

lint: $(VENV)/.installed-dev ## Check style, types and the layering of imports
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: $(VENV)/.installed-dev ## Format the code and sort its imports
	$(BIN)/ruff check --select I --fix .
	$(BIN)/ruff format .

protos: $(PROTO_VENV)/.installed-$(GRPCIO_TOOLS) ## Generate Python from the .proto files
	$(PROTOC) --python_out=protos --pyi_out=protos

check-protos: $(PROTO_VENV)/.installed-$(GRPCIO_TOOLS) ## Fail if the generated code is out of date
	@out=$$(mktemp -d) && trap 'rm -rf "$$out"' EXIT && \
	$(PROTOC) --python_out="$$out" --pyi_out="$$out" && \
	diff -ru -x '*.proto' -x '__*' -x py.typed protos/farside_protos "$$out/farside_protos" || \
	{ echo "The generated code is out of date: run 'make protos'."; exit 1; }

check-wheel: $(VENV)/.installed-dev ## Build the sdist and its wheel, and run the demo from it outside the checkout
	@out=$$(mktemp -d) && trap 'rm -rf "$$out"' EXIT && set -x && \
	$(BIN)/python -m build --no-isolation --outdir "$$out" . >/dev/null && \
	$(BIN)/python -m venv "$$out/venv" && cd "$$out" && unset PYTHONPATH && \
	venv/bin/python $(INSTALL) farside-*.whl && \
	ls venv/lib/python*/site-packages/farside_protos/*.proto && \
	venv/bin/farside demo

$(BIN)/pip $(PROTO_VENV)/bin/pip $(INTEGRATION_VENV)/bin/pip:
	@test -n "$(PYTHON)" || { echo "Python 3.11 or later was not found: run 'make PYTHON=/path/to/python'."; exit 1; }
	$(PYTHON) -m venv $(@:/bin/pip=)

$(VENV)/.installed: pyproject.toml | $(BIN)/pip
	$(BIN)/python $(INSTALL) --editable .
	@touch $@

$(VENV)/.installed-%: pyproject.toml | $(BIN)/pip
	$(BIN)/python $(INSTALL) --editable '.[$*]'
	@touch $(VENV)/.installed $@

$(INTEGRATION_VENV)/.installed: pyproject.toml | $(INTEGRATION_VENV)/bin/pip
	$(INTEGRATION_VENV)/bin/python $(INSTALL) --editable '.[integration]'
	@touch $@

# The integration tests have no network, so their models are fetched first. Without them, a few tests are skipped.
.models/.fetched: Makefile | $(INTEGRATION_VENV)/.installed
	-$(call fetch,HuggingFaceTB/SmolLM2-135M-Instruct) && $(call fetch,distilbert/distilgpt2) && touch $@

fetch = $(INTEGRATION_VENV)/bin/python -c \
	'import sys, huggingface_hub as hub; hub.snapshot_download(sys.argv[1], allow_patterns=sys.argv[2:], cache_dir=".models")' \
	$(1) config.json generation_config.json model.safetensors tokenizer.json tokenizer_config.json

$(PROTO_VENV)/.installed-$(GRPCIO_TOOLS): | $(PROTO_VENV)/bin/pip
	$(PROTO_VENV)/bin/python $(INSTALL) grpcio-tools==$(GRPCIO_TOOLS)
	@touch $@
