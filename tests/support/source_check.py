"""Runs a module as a program, and fails if any of Farside was imported from outside a folder.

python -m support.source_check FOLDER MODULE [ARGUMENT ...]

Today's code is installed, so a process that is meant to run a release would fall back on it without a word.
"""

import runpy
import sys
from pathlib import Path

_PACKAGES = ("farside", "farside_protos", "farside_server")


def check_source(root):
    files = [
        Path(module.__file__).resolve()
        for name, module in list(sys.modules.items())
        if name.partition(".")[0] in _PACKAGES and getattr(module, "__file__", None)
    ]
    assert files, "this process has not imported Farside"
    # Each package is two levels down, as in client/farside. The temporary folder may itself be inside the checkout.
    homes = [folder for package in _PACKAGES for folder in Path(root).glob(f"*/{package}")]
    strays = [str(file) for file in files if not any(map(file.is_relative_to, homes))]
    assert not strays, f"this process should run the code in {root}, but has imported {strays[:3]}"


if __name__ == "__main__":
    _, root, *sys.argv = sys.argv
    try:
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
    finally:
        check_source(root)
