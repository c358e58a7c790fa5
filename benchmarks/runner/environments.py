"""A Python environment for each peer, made on first use."""

from __future__ import annotations

import functools
import subprocess
import sys
from pathlib import Path

from benchmarks.runner.catalog import LANGUAGE_MODEL, REQUIREMENTS, WITHOUT_DEPENDENCIES

ROOT = Path(__file__).resolve().parents[2]
MODELS = ROOT / ".models"
_FETCH = (
    "import sys, huggingface_hub as hub; hub.snapshot_download(sys.argv[1], cache_dir=sys.argv[2], "
    "allow_patterns=['*config.json', 'model.safetensors', 'tokenizer.json'])"
)
_VERSIONS = "import importlib.metadata as m, sys; print(*(f'{n}=={m.version(n)}' for n in sys.argv[1:]))"


def python_for(peer: str) -> Path:
    """The peer's interpreter. Raises CalledProcessError if its environment cannot be made."""
    system = peer.partition("-")[0]
    return _prepared(system) if system in REQUIREMENTS else Path(sys.executable)


@functools.cache
def _prepared(system: str) -> Path:
    folder, wanted = ROOT / ".venv-bench" / system, REQUIREMENTS[system]
    python = folder / "bin" / "python"
    if not (python.exists() and _installed(python, wanted) == wanted):
        print(f"Installing {' '.join(wanted)} in {folder}", file=sys.stderr)
        subprocess.run([sys.executable, "-m", "venv", folder.resolve()], check=True)
        install = [str(python), "-m", "pip", "install", "--quiet", "--disable-pip-version-check"]
        subprocess.run([*install, *(each for each in wanted if each not in WITHOUT_DEPENDENCIES)], check=True)
        if bare := WITHOUT_DEPENDENCIES.intersection(wanted):
            subprocess.run([*install, "--no-deps", *bare], check=True)
        if system == "pytorch":
            subprocess.run([*install, "--editable", ROOT], check=True)
    if system == "pytorch":  # A job has no network. If this fails, so does only the job that needs the model.
        subprocess.run([python, "-c", _FETCH, LANGUAGE_MODEL, MODELS], check=False)
    return python


def _installed(python: Path, wanted: tuple[str, ...]) -> tuple[str, ...]:
    names = [requirement.partition("==")[0] for requirement in wanted]
    found = subprocess.run([python, "-c", _VERSIONS, *names], capture_output=True, text=True).stdout
    return tuple(requirement.partition("+")[0] for requirement in found.split())  # torch may be 2.13.0+cpu
