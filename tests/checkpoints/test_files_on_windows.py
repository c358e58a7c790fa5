"""The client's own files, with only what Windows has in `os`."""

import os
import subprocess
import sys
from pathlib import Path

PROGRAM = """
import os, sys

import numpy as np
import pytest

for name in "O_DIRECTORY O_NOFOLLOW O_NONBLOCK O_TMPFILE fchmod register_at_fork".split():
    vars(os).pop(name, None)
sys.modules["fcntl"] = None


def without_descriptors(function):
    def call(*args, **kwargs):
        assert not isinstance(args[0], int) and all(kwargs[key] is None for key in kwargs if key.endswith("dir_fd"))
        assert function.__name__ != "open" or not os.path.isdir(args[0])
        return function(*args, **kwargs)

    return call


for name in "open lstat mkdir rmdir unlink replace link listdir".split():
    setattr(os, name, without_descriptors(getattr(os, name)))

import farside as far
from support.folder_contract import check_folders

check_folders()
for value in (1, 2):
    far.save("run/state", {"x": np.full(2, value)})
assert far.load("run/state")["x"].tolist() == [2, 2] and os.listdir("run") == ["state"]
os.symlink("../..", "run/out")
with pytest.raises(far.errors.PermissionDeniedError, match="through a link"):
    far.load("run/out/kept")
far.files.rmtree("run")

import ntpath

os.sep, os.path.splitdrive = ntpath.sep, ntpath.splitdrive
assert far.files.listdir("new\\\\folder") == ["x"]
with pytest.raises(far.errors.PermissionDeniedError, match="names a drive"):
    far.load("C:\\\\x")
"""


def test_save_load_and_folders_need_nothing_of_posix(tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "kept").touch()
    env = {**os.environ, "PYTHONPATH": str(Path(__file__).parents[1])}
    subprocess.run([sys.executable, "-c", PROGRAM], cwd=tmp_path / "data", env=env, check=True, timeout=50)
    assert (sorted(os.listdir(tmp_path)), os.listdir(tmp_path / "data")) == (["data", "kept"], ["new"])
