"""Stand-ins for the modules that gRPC imports and a worker does not use. `test_forked_workers` has them in a worker."""

import importlib
import sys

import pytest

from farside_server.cli.imports import deferred


@pytest.fixture(autouse=True)
def _module(tmp_path, monkeypatch):
    (tmp_path / "seldom_used.py").write_text("answer = 42")
    monkeypatch.syspath_prepend(tmp_path)
    yield
    sys.modules.pop("seldom_used", None)


def test_a_module_is_imported_when_its_stand_in_is_first_used():
    with deferred("seldom_used"):
        stand_in = importlib.import_module("seldom_used")
    assert "seldom_used" not in sys.modules
    assert stand_in.answer == vars(sys.modules["seldom_used"])["answer"]


def test_a_module_that_is_used_inside_the_block_or_before_it_stays():
    with deferred("seldom_used"):
        assert importlib.import_module("seldom_used").answer == 42
    real = sys.modules["seldom_used"]
    with deferred("seldom_used"):
        assert importlib.import_module("seldom_used") is real
    assert sys.modules["seldom_used"] is real
