"""Mistakes that the launchers catch with no ssh, Slurm or Ray. The rest is in tests/integration."""

import sys

import pytest

import farside as far
from farside.errors import FailedPreconditionError, InvalidArgumentError
from farside.launch.ssh import _destinations


@pytest.fixture(autouse=True)
def _no_programs(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("SLURM_JOB_ID", raising=False)
    monkeypatch.setitem(sys.modules, "ray", None)


@pytest.mark.parametrize(
    "hosts",
    [[], {}, "", 2, None, "a,b", "a b", ["-oFoo"], [["a"]], "a:port", "a:", {"a/b": "a"}, {"w": "a", "w ": "b"}],
)
def test_bad_hosts_are_refused(hosts):
    with pytest.raises(InvalidArgumentError):
        far.SSHCluster(hosts)


def test_hosts_are_taken_as_people_write_them():
    hosts = {"ps": "a\n", "worker": ("me@b:2200", "::1", "[::1]:22", "ssh://c:22")}
    assert _destinations(hosts) == {
        ("ps", 0): "a",
        ("worker", 0): "ssh://me@b:2200",
        ("worker", 1): "::1",
        ("worker", 2): "ssh://[::1]:22",
        ("worker", 3): "ssh://c:22",
    }


@pytest.mark.parametrize("flags", [["--threads", 2], "--data-dir 'open", None, {"threads": 2}])
def test_bad_flags_are_refused(flags):
    with pytest.raises(InvalidArgumentError, match=r"flags is .*list of strings"):
        far.LocalCluster(1, flags=flags)


@pytest.mark.parametrize("options", [{"num_cpus": -1}, {"num_cpus": "2"}, {"actor_options": {"lifetime": "detached"}}])
def test_bad_ray_options_are_refused(options):
    with pytest.raises(InvalidArgumentError):
        far.RayCluster(1, **options)


def test_a_slurm_tasks_last_words_are_quoted_though_srun_reports_its_end_first(monkeypatch, tmp_path):
    (srun := tmp_path / "srun").write_text(f"""#!{sys.executable} -Su
import time
print("srun: error: n0: task 0: Exited with exit code 3")
time.sleep(0.05)
print("0: no scratch disk")
open(0).read()
""")
    srun.chmod(0o755)
    monkeypatch.setenv("SLURM_JOB_ID", "1")
    with pytest.raises(far.errors.UnavailableError, match=r"(?s)task:0 .*status 3.*0: no scratch disk"):
        far.SlurmCluster(2)


def test_what_is_missing_is_named(monkeypatch):
    with pytest.raises(FailedPreconditionError, match="install the OpenSSH client"):
        far.SSHCluster("node-a")
    with pytest.raises(FailedPreconditionError, match="extra `ray`"):
        far.RayCluster(1)
    with pytest.raises(FailedPreconditionError, match="sbatch or under salloc"):
        far.SlurmCluster()
    monkeypatch.setenv("SLURM_JOB_ID", "1")
    with pytest.raises(FailedPreconditionError, match="srun is not on PATH"):
        far.SlurmCluster()
