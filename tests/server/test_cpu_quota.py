"""Thread pools follow a cgroup's CPU quota. The cgroups here are folders that the tests write."""

import os
import subprocess
import sys

import pytest

from farside.core import cgroups, cores
from farside.launch import local


def v1(folder, quota):
    return {f"cpu/{folder}/cpu.cfs_quota_us": quota, f"cpu/{folder}/cpu.cfs_period_us": 100000}


@pytest.fixture
def confine(tmp_path, monkeypatch):
    monkeypatch.setattr(cgroups, "ROOT", tmp_path)
    monkeypatch.setattr(cgroups, "MEMBERSHIP", tmp_path / "membership")
    for name in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"):
        monkeypatch.delenv(name, raising=False)

    def write(membership, files):
        for name, content in {"membership": membership, **files}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{content}\n")

    return write


def test_folders_come_innermost_first(confine, tmp_path):
    assert cgroups.folders("cpu") == []
    confine("2:cpuset:/x\n1:cpu,cpuacct:/a/hidden\n0::/b:c", {**v1("a", -1), "b:c/memory.max": 1})
    assert cgroups.folders("cpu") == [tmp_path / "cpu/a", tmp_path / "cpu"]
    assert cgroups.folders("memory") == [tmp_path / "b:c", tmp_path]


@pytest.mark.parametrize(
    ("membership", "files", "usable"),
    [
        ("0::/", {"cpu.max": "250000 100000"}, 3),
        ("0::/", {"cpu.max": "max 100000"}, 64),
        ("0::/", {"cpu.max": "9900000 100000"}, 64),
        ("0::/a/b", {"a/b/cpu.max": "10000 100000"}, 1),
        ("0::/a/b/c", {"a/cpu.max": "200000 50000", "a/b/cpu.max": "800000 100000", "a/b/c/cpu.max": "max 1"}, 4),
        ("0::/../elsewhere", {"cpu.max": "100000 100000"}, 64),
        ("3:cpu,cpuacct:/a/b\n0::/", {**v1("a", 600000), **v1("a/b", -1)}, 6),
        ("3:cpu,cpuacct:/docker/path-on-the-host", v1(".", 400000), 4),
    ],
)
def test_the_least_quota_counts(confine, monkeypatch, membership, files, usable):
    monkeypatch.setattr(cores, "visible_cores", lambda: 64)
    confine(membership, files)
    assert (cores.usable_cores(), local._fair_share(2)) == (usable, max(1, usable // 2))


@pytest.mark.parametrize(
    ("flags", "env", "threads"), [([], {}, 1), (["--threads=2"], {}, 2), ([], {"OMP_NUM_THREADS": "2"}, 2)]
)
def test_a_workers_pool_follows_the_quota_unless_it_is_told_otherwise(confine, tmp_path, flags, env, threads):
    confine("0::/pod/worker", {"pod/cpu.max": "100000 100000", "pod/worker/cpu.max": "max 100000"})
    (tmp_path / "report.py").write_text(
        "import threadpoolctl\nprint(max(pool['num_threads'] for pool in threadpoolctl.threadpool_info()), flush=True)"
    )
    program = (
        "from pathlib import Path; from farside.core import cgroups; from farside_server.cli import main\n"
        "cgroups.ROOT, cgroups.MEMBERSHIP = Path(), Path('membership'); main()"
    )
    command = [sys.executable, "-c", program, "worker", "--listen=127.0.0.1:0", "--plugin=report.py", *flags]
    with subprocess.Popen(command, cwd=tmp_path, env=os.environ | env, stdout=subprocess.PIPE) as worker:
        try:
            assert int(worker.stdout.readline()) == min(threads, cores.visible_cores())
        finally:
            worker.terminate()
