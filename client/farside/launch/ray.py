"""`RayCluster`: workers that an existing Ray cluster places and restarts.

Each task is an actor that Ray restarts without limit, and that belongs to this process, so Ray ends it when this
process is gone. One thread here keeps a call in flight to each actor: `start` until it gives an address, `watch` until
the daemon is gone, then `start` again. Tensors never pass through Ray.
"""

from __future__ import annotations

import atexit
import concurrent.futures
import functools
import logging
import math
import queue
import threading
import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from farside.core.errors import (
    DeadlineExceededError,
    FailedPreconditionError,
    FarsideError,
    InvalidArgumentError,
    UnavailableError,
)
from farside.launch.base import LaunchedCluster, PathOrName, Task, task_name, tasks_of, worker_arguments
from farside.launch.ray_actor import FarsideWorker

_log = logging.getLogger("farside.launch")
_STOP_SECONDS = 5.0
_RETRY_SECONDS = 2.0

_Reply = concurrent.futures.Future[Any]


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

    def __init__(
        self,
        jobs: int | Mapping[str, int] = 2,
        *,
        address: str | None = None,
        num_cpus: float = 1,
        actor_options: Mapping[str, Any] | None = None,
        interface: str | None = None,
        timeout: float | None = 120,
        plugins: PathOrName | Iterable[PathOrName] = (),
        data_dir: PathOrName | None = None,
        devices: int | None = None,
        threads: int | None = None,
        memory_limit: int | str | None = None,
        flags: str | Iterable[PathOrName] = (),
    ) -> None:
        self._tasks = tasks_of(jobs)
        self._options = {"num_cpus": num_cpus, "scheduling_strategy": "SPREAD", **(actor_options or {})}
        cpus = self._options["num_cpus"]
        if not isinstance(cpus, int | float) or not 0 <= cpus < math.inf:
            raise InvalidArgumentError(f"num_cpus is {cpus!r:.80}; use a number from 0 up")
        if self._options.get("lifetime") == "detached":
            raise InvalidArgumentError("a detached actor would outlive this process; leave `lifetime` out")
        self._arguments = worker_arguments(
            None,
            interface=interface,
            plugins=plugins,
            data_dir=data_dir,
            devices=devices,
            threads=max(1, math.ceil(cpus)) if threads is None else threads,
            memory_limit=memory_limit,
            flags=flags,
        )
        self._ray = _join_ray(address)
        self._actors: dict[Task, Any] = {}
        self._closing = threading.Event()
        self._events: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._keeper = threading.Thread(target=self._keep_running, name="farside ray", daemon=True)
        super().__init__({}, timeout=timeout)

    def _finish_launch(self) -> None:
        atexit.register(self.close)  # after Ray's own handler, so that it runs while Ray is still connected
        try:
            actor_class = self._ray.remote(max_restarts=-1, max_task_retries=-1, max_concurrency=3)(FarsideWorker)
            for task in self._tasks:
                self._actors[task] = actor_class.options(**self._options).remote()
        except (TypeError, ValueError) as error:
            raise InvalidArgumentError(f"Ray does not accept the actor options {self._options}: {error}") from None
        pending = {self._ask_to_start(task): task for task in self._tasks}
        addresses = {}
        while pending:
            for reply in concurrent.futures.wait(pending, 0.2, concurrent.futures.FIRST_COMPLETED).done:
                task = pending.pop(reply)
                addresses[task] = self._address_in(task, reply)
            if pending and time.monotonic() > self._deadline:
                raise DeadlineExceededError(
                    f"{', '.join(map(task_name, pending.values()))} did not start within {self._timeout:g} s. Each "
                    f"asks Ray for {self._options}, and it has {self._ray.available_resources()} free; "
                    "ask for less, add nodes, or raise timeout="
                )
        for job, index in self._tasks:
            self.cluster.setdefault(job, {})[index] = addresses[job, index]
            self._watch((job, index))
        self._keeper.start()

    def _ask_to_start(self, task: Task) -> _Reply:
        previous = self.cluster.get(task[0], {}).get(task[1])
        reply: _Reply = self._actors[task].start.remote(task, self.token, self._arguments, previous).future()
        return reply

    def _address_in(self, task: Task, reply: _Reply) -> str:
        if error := reply.exception():
            advice = "\nInstall Farside on every Ray node." if "No module named 'farside" in str(error) else ""
            raise UnavailableError(f"Ray could not run {task_name(task)}: {error}{advice}")
        result: str | FarsideError = reply.result()
        if isinstance(result, FarsideError):
            raise result
        return result

    # ---- Restarting, on the keeper's thread ----

    def _keep_running(self) -> None:
        # A call made after `ray.shutdown` would start a new Ray cluster on this machine.
        while (handle := self._events.get()) and not self._closing.is_set() and self._ray.is_initialized():
            handle()

    def _then(self, reply: _Reply, handle: Callable[[Task, _Reply], None], task: Task) -> None:
        reply.add_done_callback(lambda _: self._events.put(functools.partial(handle, task, reply)))

    def _watch(self, task: Task) -> None:
        self._then(self._actors[task].watch.remote().future(), self._on_ended, task)

    def _on_ended(self, task: Task, reply: _Reply) -> None:
        if error := reply.exception():
            _log.warning("%s is gone, and Ray will not restart it: %s", task_name(task), error)
        else:
            _log.warning("restarting %s, which %s", task_name(task), reply.result())
            self._then(self._ask_to_start(task), self._on_restarted, task)

    def _on_restarted(self, task: Task, reply: _Reply) -> None:
        try:
            address = self._address_in(task, reply)
        except FarsideError as error:
            _log.warning("%s", error)
            if not reply.exception() and not self._closing.wait(_RETRY_SECONDS) and self._ray.is_initialized():
                self._then(self._ask_to_start(task), self._on_restarted, task)
            return
        job, index = task
        if address != self.cluster[job][index]:
            self.cluster[job][index] = address
            _log.warning("%s has moved to %s; call context.update(cluster) to follow it", task_name(task), address)
        self._watch(task)

    def _stop(self) -> None:
        atexit.unregister(self.close)
        self._closing.set()
        self._events.put(None)
        if self._keeper.is_alive():
            self._keeper.join()
        if not self._ray.is_initialized():
            return  # Ray ended the actors when this process left it
        try:
            # Before the launch is complete no client has work to drain, and an actor may never be placed.
            stops = [actor.stop.remote() for actor in self._actors.values() if self.cluster]
            if stops:
                self._ray.wait(stops, num_returns=len(stops), timeout=_STOP_SECONDS)
        finally:
            for actor in self._actors.values():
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
