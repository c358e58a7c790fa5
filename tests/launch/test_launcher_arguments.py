"""What the launchers do with their arguments, with no ssh, Slurm or Ray. The rest is in tests/integration."""

import dataclasses
import inspect
import pydoc
import re
import sys
from pathlib import Path

import pytest
from support.doc_blocks import ROOT

import farside as far
from farside.core.config.worker_options import LAUNCH_OPTIONS, WORKER_OPTIONS
from farside.errors import FailedPreconditionError, InvalidArgumentError
from farside.launch.command_line import worker_arguments
from farside.launch.ssh import _destinations
from farside_server import Server
from farside_server.cli import commands, up
from farside_server.cli.worker_flags import server_arguments
from farside_server.config import Config, configure

LAUNCHERS = [far.LocalCluster, far.SSHCluster, far.SlurmCluster, far.RayCluster]
# For each option that launchers pass on: a value that is not its default, and what the worker makes of it.
SAMPLES = {
    "devices": (3, 3),
    "threads": (5, 5),
    "memory_limit": ("64 MiB", 64 << 20),
    "gpu_memory_limit": ("2GB", 2 * 10**9),
    "max_clients": (7, 7),
    "plugins": (["a", Path("b c.py")], ("a", "b c.py")),
    "data_dir": (Path("my data"), "my data"),
    "backend": ("numpy", "numpy"),
    "allow_code": (True, True),
}
# What `farside worker` accepts in release 0.1.0, of the flags that a launcher may write.
RELEASED_FLAGS = {"--launched", "--drain-timeout", "--log-level", "--listen", "--interface", "--threads", "--data-dir"}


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


class Launching(Exception):
    """Stops a launcher once it has its worker's command line."""


@pytest.fixture(params=LAUNCHERS, ids=lambda launcher: launcher.__name__)
def launcher(request):
    return request.param


@pytest.fixture
def flags_from(monkeypatch, tmp_path):
    """The words after `farside worker` that a launcher would run."""
    for name in ("ssh", "srun"):
        (tmp_path / name).write_text("#!/bin/sh\necho hostname 127.0.0.1\n")
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("SLURM_JOB_ID", "1")

    def stop(*arguments, **keywords):
        raise Launching(*worker_arguments(*arguments, **keywords)[3:])

    def flags_from(launcher, **options):
        monkeypatch.setattr(f"{launcher.__module__}.worker_arguments", stop)
        with pytest.raises(Launching) as raised:
            launcher("127.0.0.1" if launcher is far.SSHCluster else 1, **options)
        return list(raised.value.args)

    return flags_from


def received(flags):
    arguments = server_arguments(commands.worker.make_context("worker", [*flags, "--listen=127.0.0.1:0"]).params)
    return {name: arguments[name] for name in LAUNCH_OPTIONS}


def test_every_launcher_passes_on_every_option(launcher, flags_from):
    flags = flags_from(launcher, **{name: given for name, (given, _) in SAMPLES.items()})
    assert received(flags) == {name: SAMPLES[name][1] for name in LAUNCH_OPTIONS}


def test_so_does_farside_up(flags_from, monkeypatch):
    passed = {}
    monkeypatch.setattr(up, "run", lambda workers, cluster_file, options: passed.update(options))
    flags = [word for name, option in LAUNCH_OPTIONS.items() for word in option.spell(SAMPLES[name][0])]
    commands.up.main(flags, standalone_mode=False)
    assert received(flags_from(far.LocalCluster, **passed)) == {name: SAMPLES[name][1] for name in LAUNCH_OPTIONS}


def test_a_released_worker_knows_every_flag_that_was_not_asked_for(launcher, flags_from):
    unset = {name: option.unset for name, option in LAUNCH_OPTIONS.items()}
    own = ["--allow-code"] if launcher is far.LocalCluster else []  # whose workers are always of the client's release
    assert sorted(flags_from(launcher)) == sorted([*flags_from(launcher, **unset), *own])
    assert {word for word in flags_from(launcher, **unset) if word.startswith("--")} <= RELEASED_FLAGS


@pytest.mark.parametrize("cls", [*LAUNCHERS, Server], ids=lambda cls: cls.__name__)
def test_help_shows_the_options_and_no_other_is_taken(cls):
    options = WORKER_OPTIONS if cls is Server else LAUNCH_OPTIONS
    parameters, text = inspect.signature(cls).parameters, pydoc.render_doc(cls)
    assert WORKER_OPTIONS.keys() & parameters.keys() == options.keys()
    assert [name for name, option in options.items() if f"{name}: {option.help}" not in text] == []
    for name in ["thraeds", *(WORKER_OPTIONS.keys() - options.keys())]:
        with pytest.raises(TypeError, match=f"{cls.__name__}.* unexpected keyword argument '{name}'"):
            cls(1, **{name: 1})


def test_every_option_reaches_the_config():
    assert WORKER_OPTIONS.keys() <= {field.name for field in dataclasses.fields(Config)}
    assert configure(None, {}, 99) == Config(None, 0, 0, devices=1, memory_limit=99, max_clients=256)
    definition = far.ServerDef({"worker": "127.0.0.1:1"}, device_count={"CPU": 4}, intra_op_threads=6)
    for options, expected in [({"devices": None}, (4, 6)), ({"devices": 2, "threads": 3}, (2, 3))]:
        config = configure(definition, options, 99)
        assert (config.devices, config.threads) == expected


@pytest.mark.parametrize("options", [{"devices": 1025}, {"threads": "2"}, {"max_clients": 0}, {"memory_limit": 1.5}])
def test_a_server_checks_its_options(options):
    with pytest.raises(InvalidArgumentError, match=f"{next(iter(options))} is a whole number from 1 to"):
        Server(listen="127.0.0.1:0", **options)


def test_the_manuals_tables_have_every_option():
    def listed(page):
        cells = re.findall(r"^\| (`.*?) \|", (ROOT / "docs" / page).read_text(), re.MULTILINE)
        return set(re.findall(r"`([\w-]+)", " ".join(cells)))

    assert {*LAUNCH_OPTIONS, *(option.flag for option in WORKER_OPTIONS.values())} <= listed("clusters.md")
    assert {option.flag for option in LAUNCH_OPTIONS.values()} <= listed("local.md")
