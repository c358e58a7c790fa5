"""`RayCluster`: workers that an existing Ray cluster places and restarts.

The actors of `ray_actor.py` belong to this process, so Ray ends them when it is gone. Ray is called here only from the
user's own thread: a callback or a call from another thread that meets `ray.shutdown()` can end the process.
"""

from __future__ import annotations

import atexit
import contextlib
import logging
import math
import time
import uuid
from collections.abc import Iterable, Mapping
from typing import Any, Unpack

from farside.core.config.cluster_spec import Cluster
from farside.core.config.worker_options import LAUNCH_OPTIONS, LaunchOptions, PathOrName, takes
from farside.core.errors import (
    DeadlineExceededError,
    FailedPreconditionError,
    FarsideError,
    InvalidArgumentError,
    UnavailableError,
)
from farside.launch.base import LaunchedCluster, Task, task_name, tasks_of
from farside.launch.command_line import worker_arguments
from farside.launch.ray_actor import FarsideDirectory, FarsideWorker

_PATIENCE_SECONDS = 5.0  # for an actor to stop, or the directory to answer


class RayCluster(LaunchedCluster):
    """Workers in the actors of a running Ray cluster. They end at `close()` or with this process.

    A worker that dies is started again, empty. On the same node it keeps its address and rejoins by itself. On another,
    `cluster` changes, and `Context.update` follows it.

    Args:
        jobs: A number of workers or `{job: number of tasks}`.
        address: The Ray cluster to join, unless `ray.init` has been called. By default the one that Ray finds.
        num_cpus: The CPUs that Ray reserves for each worker, which is also the default for `threads`.
        actor_options: More options for each actor, such as `num_gpus`, `resources` or `runtime_env`.
        interface: The network interface that each worker binds and is dialled on. By default its Ray node's address.
        timeout: How long the workers may take to be placed and to start.

    The other arguments apply to each worker, as in `LocalCluster`. Paths are the workers' own.
    """

    @takes(LAUNCH_OPTIONS)
    def __init__(
        self,
        jobs: int | Mapping[str, int] = 2,
        *,
        address: str | None = None,
        num_cpus: float = 1,
        actor_options: Mapping[str, Any] | None = None,
        interface: str | None = None,
        timeout: float | None = 120,
        flags: str | Iterable[PathOrName] = (),
        **options: Unpack[LaunchOptions],
    ) -> None:
        self._tasks = tasks_of(jobs)
        self._options = {"num_cpus": num_cpus, "scheduling_strategy": "SPREAD", **(actor_options or {})}
        cpus = self._options["num_cpus"]
        if not isinstance(cpus, int | float) or not 0 <= cpus < math.inf:
            raise InvalidArgumentError(f"num_cpus is {cpus!r:.80}; use a number from 0 up")
        if self._options.get("lifetime") == "detached":
            raise InvalidArgumentError("a detached actor would outlive this process; leave `lifetime` out")
        if options.get("threads") is None:
            options["threads"] = max(1, math.ceil(cpus))
        self._arguments = worker_arguments(options, flags, listen=None, interface=interface)
        self._ray = _join_ray(address)
        self._job = self._current_job()
        self._actors: dict[Task, Any] = {}
        self._directory: Any = None
        self._serving = False
        super().__init__({}, timeout=timeout)

    @property
    def cluster(self) -> Cluster:
        """Where the workers are now, or were when Ray last answered."""
        if self._serving and self._running and self._current_job() == self._job:
            with contextlib.suppress(self._ray.exceptions.RayError):
                self._note(self._ray.get(self._directory.read.remote(), timeout=_PATIENCE_SECONDS))
        return {job: dict(tasks) for job, tasks in self._addresses.items()}

    @cluster.setter
    def cluster(self, addresses: Cluster) -> None:
        self._addresses = addresses

    def _note(self, addresses: Mapping[Task, str]) -> None:
        for job, index in self._tasks:
            if address := addresses.get((job, index)):
                self._addresses.setdefault(job, {})[index] = address

    def _current_job(self) -> tuple[str, str] | None:
        """This process's node and job in Ray. After `ray.shutdown`, most other calls would start a new cluster."""
        if not self._ray.is_initialized():
            return None
        context = self._ray.get_runtime_context()
        return context.get_node_id(), context.get_job_id()

    def _finish_launch(self) -> None:
        atexit.register(self.close)  # after Ray's own handler, so that it runs while Ray is still connected
        self._make_actors()
        pending = {actor.started.remote(): task for task, actor in self._actors.items()}
        addresses = {}
        while pending:
            for reply in self._ray.wait(list(pending), timeout=0.2)[0]:
                task = pending.pop(reply)
                addresses[task] = self._address_in(task, reply)
            if pending and time.monotonic() > self._deadline:
                raise DeadlineExceededError(
                    f"{', '.join(map(task_name, pending.values()))} did not start within {self._timeout:g} s. Each "
                    f"asks Ray for {self._options}, and it has {self._ray.available_resources()} free; "
                    "ask for less, add nodes, or raise timeout="
                )
        self._note(addresses)
        self._serving = True

    def _make_actors(self) -> None:
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        assert self._job is not None
        name = f"farside-{uuid.uuid4()}"  # Ray warns against a handle among the arguments of an actor that restarts
        restartable = self._ray.remote(max_restarts=-1, max_task_retries=-1)
        beside_the_client = NodeAffinitySchedulingStrategy(self._job[0], soft=True)  # so it is lost only with that
        try:
            worker = restartable(FarsideWorker).options(**self._options)
            directory = restartable(FarsideDirectory).options(
                name=name,
                num_cpus=0,
                runtime_env=self._options.get("runtime_env"),
                scheduling_strategy=beside_the_client,
            )
            self._directory = directory.remote()
            for task in self._tasks:
                self._actors[task] = worker.remote(task, self.token, self._arguments, name)
        except (TypeError, ValueError) as error:
            raise InvalidArgumentError(f"Ray does not accept the actor options {self._options}: {error}") from None

    def _address_in(self, task: Task, reply: Any) -> str:
        try:
            outcome: str | FarsideError = self._ray.get(reply)
        except self._ray.exceptions.RayError as error:
            advice = "\nInstall Farside on every Ray node." if "No module named 'farside" in str(error) else ""
            raise UnavailableError(f"Ray could not run {task_name(task)}: {error}{advice}") from None
        if isinstance(outcome, FarsideError):
            raise outcome
        return outcome

    def _stop(self) -> None:
        atexit.unregister(self.close)
        if self._current_job() != self._job:
            return  # Ray ended the actors when this process left it
        try:
            if self._serving:  # or no client has work to drain, and an actor may never be placed
                stops = [actor.stop.remote() for actor in self._actors.values()]
                self._ray.wait(stops, num_returns=len(stops), timeout=_PATIENCE_SECONDS)
        finally:
            for actor in [*self._actors.values(), self._directory]:
                if actor is not None:
                    self._ray.kill(actor)


def _join_ray(address: str | None) -> Any:
    try:
        import ray
    except ImportError as error:
        raise FailedPreconditionError(
            f"RayCluster needs Ray ({error}); install Farside's extra `ray`, with `pip install '.[ray]'` in its folder"
        ) from None
    if not ray.is_initialized():
        try:
            ray.init(address=address or "auto", logging_level=logging.WARNING)
        except ConnectionError as error:
            raise UnavailableError(
                f"found no Ray cluster ({error}); start one with `ray start --head`, pass address=, or call ray.init()"
            ) from None
    return ray
