"""`SlurmCluster`: workers as one job step in the allocation that this process runs in.

srun copies its standard input to every task and labels each line of output with the task's rank, so one command
carries the protocol of `process.py` for all the workers.
"""

from __future__ import annotations

import contextlib
import logging
import os
import re
import shutil
import subprocess
import sys
import threading
from collections.abc import Iterable, Mapping, Sequence
from typing import Unpack

from farside.core.addresses import join_address, split_address
from farside.core.config.worker_options import LAUNCH_OPTIONS, LaunchOptions, PathOrName, takes
from farside.core.errors import FailedPreconditionError
from farside.launch.base import LaunchedCluster, Task, task_name, tasks_of
from farside.launch.command_line import interpreter, split_words, worker_arguments
from farside.launch.process import READY, Command, WorkerProcess

_log = logging.getLogger("farside.launch")
_SAY_NODE = 'echo "farside node $SLURMD_NODENAME"; exec "$@"'
_LABELLED = re.compile(r" *([0-9]+): (.*)")
_ENDED = re.compile(r"srun: error: (\S+): tasks? ([0-9]+)[0-9,-]*: (?:Exited with exit code ([0-9]+))?")
_SRUN = (
    "srun",
    "--job-name=farside",
    "--label",
    "--input=all",
    "--export=ALL",
    "--mpi=none",
    "--overlap",  # the client may itself be a step, which holds CPUs
    # The loss of one worker or node must not end the rest.
    "--kill-on-bad-exit=0",
    "--wait=0",
    "--no-kill",
)
# What an enclosing step leaves in the environment about its own placement, which srun would apply to this one.
_INHERITED = ("SLURM_CPU_BIND", "SLURM_MEM_BIND", "SLURM_DISTRIBUTION")


class SlurmCluster(LaunchedCluster):
    """Workers on the nodes of this process's Slurm allocation. They end at `close()` or with this process.

    Args:
        jobs: A number of workers or `{job: number of tasks}`. By default the allocation's tasks, else one to a node.
        python: The interpreter on the nodes, or a command that runs one. By default this one.
        srun_options: More options for srun, such as `["--gpus-per-task=1"]`.
        interface: The network interface that each worker binds and is dialled on, such as "ib0". By default it binds
            them all, and is dialled by its node's `NodeAddr`.
        timeout: How long the workers may take to start.

    The other arguments apply to each worker, as in `LocalCluster`. `threads` defaults to the CPUs of one task.
    """

    _extra_seconds_to_stop = 5.0  # only its node can kill a stuck worker, and that takes it four seconds

    @takes(LAUNCH_OPTIONS)
    def __init__(
        self,
        jobs: int | Mapping[str, int] | None = None,
        *,
        python: PathOrName | Iterable[PathOrName] | None = None,
        srun_options: str | Iterable[PathOrName] = (),
        interface: str | None = None,
        timeout: float | None = 120,
        flags: str | Iterable[PathOrName] = (),
        **options: Unpack[LaunchOptions],
    ) -> None:
        if not os.environ.get("SLURM_JOB_ID"):
            raise FailedPreconditionError(
                "SlurmCluster runs inside an allocation, and SLURM_JOB_ID is not set; start this program with sbatch "
                "or under salloc"
            )
        if shutil.which("srun") is None:
            raise FailedPreconditionError("srun is not on PATH; load your site's Slurm module, or add its folder")
        nodes, cpus = _count("SLURM_JOB_NUM_NODES") or 1, _count("SLURM_CPUS_PER_TASK")
        allocated = _count("SLURM_NTASKS") or nodes * (_count("SLURM_NTASKS_PER_NODE") or 1)
        self._tasks = tasks_of(allocated if jobs is None else jobs)
        self._by_node_address = interface is None
        if options.get("threads") is None:
            options["threads"] = cpus or (1 if len(self._tasks) > nodes else None)
        argv = [*_SRUN, f"--nodes={min(nodes, len(self._tasks))}"]
        if cpus:
            argv.append(f"--cpus-per-task={cpus}")  # some releases of srun do not take this from the allocation
        argv += split_words(srun_options, "srun_options")
        argv += [f"--ntasks={len(self._tasks)}", "sh", "-c", _SAY_NODE, "sh"]
        argv += interpreter(sys.executable if python is None else python)
        argv += worker_arguments(options, flags, listen="0.0.0.0:0", interface=interface)
        in_step = "SLURM_STEP_ID" in os.environ
        env = {name: value for name, value in os.environ.items() if not (in_step and name.startswith(_INHERITED))}
        self._command = Command(argv, env)
        super().__init__({}, timeout=timeout)

    def _finish_launch(self) -> None:
        step = _Step(self._tasks, self._command, self.token, self._changed)
        self._start([step])
        node_addresses = _node_addresses(set(step.nodes.values())) if self._by_node_address else {}
        for rank, (job, index) in enumerate(self._tasks):
            host, port = split_address(step.addresses[rank])
            self.cluster.setdefault(job, {})[index] = join_address(node_addresses.get(step.nodes[rank], host), port)

    def _advice(self, output: str) -> str:
        if "More processors requested" in output:
            return "\nAsk for fewer workers or a larger allocation, or share CPUs with srun_options=['--overcommit']."
        return super()._advice(output)


class _Step(WorkerProcess):
    """The srun command, with each rank's node and address."""

    def __init__(self, tasks: Sequence[Task], command: Command, token: str, changed: threading.Event) -> None:
        super().__init__("the workers' Slurm step", command, token, changed)
        self.nodes: dict[int, str] = {}
        self.addresses: dict[int, str] = {}
        self._tasks = tasks
        self._first_failure: int | None = None

    @property
    def ready(self) -> bool:
        return len(self.addresses) == len(self._tasks)

    @property
    def failure(self) -> int | None:
        return self.exit_status if self._first_failure is None else self._first_failure

    def _read(self, line: str) -> bool:
        if labelled := _LABELLED.match(line):
            rank, text = int(labelled[1]), labelled[2]
            if text.startswith("farside node "):
                self.nodes[rank] = text.split()[-1]
                return True
            if ready := READY.search(text):
                self.addresses[rank] = ready[1]
                return True
        return False

    def _keep(self, line: str) -> None:
        super()._keep(line)
        # srun outlives a task that fails, and this line is its only word on the matter.
        if (ended := _ENDED.match(line)) and not self._stopping:
            name = f"{task_name(self._tasks[int(ended[2])])} (rank {ended[2]}) on {ended[1]}"
            if self.ready:
                _log.warning("%s has ended. srun wrote:\n%s", name, self.output())
            elif self._first_failure is None:
                self.name, self._first_failure = name, int(ended[3] or 1)
                self._changed.set()


def _count(variable: str) -> int | None:
    value = os.environ.get(variable, "")
    return int(value) if value.isdecimal() else None


def _node_addresses(nodes: set[str]) -> dict[str, str]:
    """Where Slurm itself reaches each node, since a node's name need not be a host name."""
    addresses = {node: node for node in nodes}
    with contextlib.suppress(OSError, subprocess.TimeoutExpired):
        listing = subprocess.run(
            ["scontrol", "--oneliner", "show", "node", ",".join(nodes)],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=30,
            check=False,
        )
        addresses.update(re.findall(r"^NodeName=(\S+) .*?\bNodeAddr=(\S+)", listing.stdout, re.MULTILINE))
    return addresses
