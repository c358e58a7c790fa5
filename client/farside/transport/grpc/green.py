"""Processes in which gevent or eventlet has replaced threads with greenlets.

gRPC waits in C, which stops every greenlet, so no call would end and no timeout would fire.
"""

from __future__ import annotations

import _queue
import functools
import os
import sys

from farside.core.errors import FailedPreconditionError

_POOL_SIZE = 1 << 14


def cooperate(waits_on: type) -> None:
    """Have gRPC yield to other greenlets, or raise. `waits_on` is `SimpleQueue` as it was when Farside imported it."""
    eventlet, gevent = sys.modules.get("eventlet.patcher"), sys.modules.get("gevent.monkey")
    if eventlet and eventlet.is_monkey_patched("thread"):
        raise FailedPreconditionError(
            "eventlet has replaced threads with greenlets, under which gRPC hangs; "
            "call eventlet.monkey_patch(thread=False), or use Farside in another process"
        )
    if not (gevent and gevent.saved):  # the originals of what it has patched
        return
    if gevent.is_module_patched("threading"):
        mismatched = issubclass(waits_on, _queue.SimpleQueue)
    else:
        mismatched = any(kind.__module__.startswith("gevent") for kind in waits_on.__mro__)
    if mismatched:
        raise FailedPreconditionError(
            "gevent has patched only one of the threads and the queues that Farside uses, so its waits would hang; "
            "call gevent.monkey.patch_all() before importing Farside, with both thread= and queue= or with neither"
        )
    # gevent starts a subprocess with a plain fork, in which gRPC's handlers can abort the child.
    os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
    if gevent.is_module_patched("threading"):
        _wait_in_gevents_pool()


@functools.cache
def _wait_in_gevents_pool() -> None:
    import gevent
    from grpc.experimental.gevent import init_gevent

    init_gevent()
    # Each open channel holds one of the pool's threads, and by default it has ten. They start only when needed.
    pool = gevent.get_hub().threadpool
    pool.maxsize = max(pool.maxsize, _POOL_SIZE)
