"""Workers that have the sample plug-in and share one data directory, which is empty at the start of each test."""

import shutil
from pathlib import Path

import pytest

import farside as far

PLUGIN = Path(__file__).with_name("sample_plugin.py")


@pytest.fixture(scope="session")
def _extended(tmp_path_factory):
    folder = tmp_path_factory.mktemp("extend") / "data"
    folder.mkdir()
    far.load_library(PLUGIN)
    with far.LocalCluster(2, plugins=[PLUGIN], data_dir=folder, devices=2) as cluster:
        yield cluster, folder


@pytest.fixture
def workers(_extended):
    with far.connect(_extended[0]) as context:
        yield context


@pytest.fixture
def data(_extended, workers):
    folder = _extended[1]
    yield folder
    for entry in folder.iterdir():
        shutil.rmtree(entry) if entry.is_dir() and not entry.is_symlink() else entry.unlink()
