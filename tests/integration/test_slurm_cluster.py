import contextlib
import os
import re
import secrets
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support.doc_blocks import ROOT, block, run, run_shell
from support.harness import W0, W1, eventually
from support.launch_contract import Contract, check_transfers, nothing_is_left, worker_at, workers
from support.machines import LOOPBACK, accepts, running

import farside as far

CONFIGURATION = """
ClusterName=test
SlurmctldHost=localhost({controller})
SlurmctldPort={port}
SlurmdPort={port}1
SlurmUser=root
AuthInfo=socket={folder}/munge.socket
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd-%n.pid
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0,sched_interval=1
SlurmdParameters=config_overrides
{nodes}
PartitionName=all Nodes=ALL Default=YES
"""


@contextlib.contextmanager
def slurm(machines, controller, port):
    """munge, a controller here, and a node of four CPUs on each machine. Gives the variables that its clients need."""
    folder = Path(f"/run/slurm-{port}")  # munge wants folders that only their owner can write, all the way up
    folder.mkdir()
    with contextlib.ExitStack() as stack:
        stack.callback(shutil.rmtree, folder, ignore_errors=True)  # a step's daemon may still be tidying up in it
        (key := folder / "munge.key").touch(0o600)
        key.write_bytes(secrets.token_bytes(128))
        # A node's name resolves nowhere, so only its NodeAddr leads to it.
        nodes = "\n".join(f"NodeName=n{n} NodeAddr={each.address} CPUs=4" for n, each in enumerate(machines))
        env = {"SLURM_CONF": str(folder / "slurm.conf")}
        Path(env["SLURM_CONF"]).write_text(
            CONFIGURATION.format(folder=folder, controller=controller, port=port, nodes=nodes)
        )

        def serve(name, command, ready):
            stack.enter_context(running(command, folder / f"{name}.log", ready=ready, **env))

        files = [f"--{name}-file={folder}/munge.{name}" for name in ("key", "pid", "seed", "log")]
        serve("munged", ["munged", "-F", f"--socket={folder}/munge.socket", *files], (folder / "munge.pid").exists)
        serve("slurmctld", ["slurmctld", "-D"], lambda: accepts(controller, port))
        for n, machine in enumerate(machines):
            idle = ["sinfo", "--noheader", f"--nodes=n{n}", "--format=%t"]
            serve(f"n{n}", [*machine.prefix, "slurmd", "-D", f"-Nn{n}"], lambda idle=idle: run(idle, **env) == "idle\n")
        yield env
        nothing_is_left()


@contextlib.contextmanager
def allocation(*options):
    """Puts this process inside an allocation, as salloc does its command."""
    command = ["salloc", "--quiet", *options, "sh", "-c", "env | grep ^SLURM; echo; cat"]
    pipes = dict.fromkeys(("stdin", "stdout"), subprocess.PIPE)
    with subprocess.Popen(command, text=True, **pipes) as salloc, pytest.MonkeyPatch.context() as patch:
        while line := salloc.stdout.readline().strip():
            patch.setenv(*line.split("=", 1))
        yield


class TestOneNode(Contract):
    @pytest.fixture(scope="class")
    @classmethod
    def allocated(cls, sealed):
        with slurm([LOOPBACK], "127.0.0.1", 6100) as env, pytest.MonkeyPatch.context() as patch:
            patch.setenv("SLURM_CONF", env["SLURM_CONF"])
            with allocation("--ntasks=4"):
                yield

    @pytest.fixture
    def launch(self, allocated):
        return far.SlurmCluster

    @pytest.fixture
    def source(self, allocated):
        return "far.SlurmCluster(1, {})"

    def test_each_task_gets_a_worker_and_one_may_die_alone(self, launch, caplog):
        with launch() as cluster, far.connect(cluster) as context:
            assert len(context.devices()) == 4
            assert all("--threads 1" in " ".join(worker.cmdline()) for worker in workers())
            kept = far.arange(4, device=W1).wait()
            worker_at(cluster.cluster["worker"][0]).kill()
            eventually(lambda: "/job:worker/task:0 (rank 0) on n0 has ended" in caplog.text, "a warning")
            assert not context.check_alive(W0)
            assert int(far.sum(kept)) == 6
        eventually(lambda: run(["squeue", "--steps", "--noheader"]) == "", "the controller to drop the step")

    def test_one_failed_task_is_named_and_stops_the_rest(self, launch):
        script = 'if [ "$SLURM_PROCID" = 2 ]; then echo no scratch disk >&2; exit 3; fi; exec "$@"'
        with pytest.raises(far.errors.UnavailableError, match=r"(?s)/job:ps/task:0 .*status 3.*2: no scratch disk"):
            launch({"worker": 2, "ps": 1}, python=["sh", "-c", script, "sh", sys.executable])

    def test_srun_is_quoted_when_it_refuses(self, launch):
        with pytest.raises(far.errors.UnavailableError, match=r"(?s)More processors requested.*--overcommit"):
            launch(5)
        with launch(5, srun_options=["--overcommit"]):
            assert len(workers()) == 5

    def test_the_client_may_be_a_step_itself(self, launch):
        program = "import farside as far; print(len(far.connect(far.SlurmCluster(4)).devices()))"
        assert run(["srun", "--ntasks=1", "--cpus-per-task=1", sys.executable, "-c", program]) == "4\n"


def test_two_nodes_and_the_manual(network, cleanup, monkeypatch, tmp_path):
    machines = [network.machine("node-a"), network.machine("node-b")]
    monkeypatch.setenv("SLURM_CONF", cleanup.enter_context(slurm(machines, "192.0.2.1", 6200))["SLURM_CONF"])
    with allocation("--nodes=2"):
        for options in ({}, {"interface": "eth0"}):
            with far.SlurmCluster(**options) as cluster:
                hosts = [address.split(":")[0] for address in cluster.cluster["worker"].values()]
                assert hosts == [machine.address for machine in machines]
                check_transfers(cluster)

    (tmp_path / "program.py").write_text(block("slurm.md", "import farside"))
    assert run_shell(block("slurm.md", "salloc"), tmp_path) == "4000.0\n"
    os.symlink(ROOT / "examples", tmp_path / "examples")
    assert re.search(r"^pi is about 3.14, say 4 workers$", run_shell(block("slurm.md", "sbatch"), tmp_path), re.M)
