"""The released versions of Farside, taken from the repository's history, and processes that run a chosen version."""

import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest

from support.doc_blocks import ROOT
from support.harness import WorkerProcess

# The commit of each release. Today's code is tested against every one.
RELEASES = {
    "0.1.0": "f3289df0b32ab223ce202ca79bcd8a6a9940f33f",
}

_PACKAGE_FOLDERS = ("client", "server", "protos")


@dataclass(frozen=True)
class Source:
    """One version's files. They run on this interpreter, with the dependencies that it has."""

    root: Path

    @property
    def path(self):
        """A PYTHONPATH that puts this version before the installed one, and has `support`."""
        folders = [*(self.root / folder for folder in _PACKAGE_FOLDERS), ROOT / "tests"]
        return os.pathsep.join(map(str, folders))

    def run(self, module, *arguments, cwd, **env):
        """What a module prints when it is run as a program. The process fails if it has run any other version."""
        command = [sys.executable, "-m", "support.source_check", self.root, module, *arguments]
        env = {**os.environ, "PYTHONPATH": self.path, "OPENBLAS_NUM_THREADS": "1", **env}
        done = subprocess.run(
            command, cwd=cwd, env=env, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=50
        )
        assert done.returncode == 0, f"{module} failed on the code in {self.root}\n{done.stdout}{done.stderr}"
        return done.stdout

    def start_worker(self, log, *arguments, **env):
        """A worker that is not yet `ready()`. A client can ask it which version it runs, through `source_plugin`."""
        arguments = ["--plugin", "support.source_plugin", *map(str, arguments)]
        return _PlainWorker(arguments, log, {"PYTHONPATH": self.path, **env})


class _PlainWorker(WorkerProcess):
    program = "from farside_server.cli import main; main()"  # `gated_ops` is written against today's internals


TODAY = Source(ROOT.resolve())


def extract(version, folder):
    """A release's files, put into an empty folder. Without them the test is skipped, or under .ci/run it fails."""
    commit = RELEASES[version]
    command = ["git", "-C", ROOT, "archive", commit, *_PACKAGE_FOLDERS, "docs/api.md"]
    try:
        archive = subprocess.run(command, capture_output=True, check=True, timeout=30).stdout
    except (FileNotFoundError, subprocess.CalledProcessError) as error:
        cause = error if isinstance(error, FileNotFoundError) else error.stderr.decode().strip()
        give_up = pytest.fail if os.environ.get("FARSIDE_TESTS_NEED_RELEASES") == "1" else pytest.skip
        give_up(
            f"release {version} is commit {commit[:7]}, which git cannot give here ({cause}). An sdist or a shallow "
            "clone lacks it: use a full clone, or run `git fetch --unshallow`."
        )
    subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True, timeout=30)
    return Source(folder.resolve())
