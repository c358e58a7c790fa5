"""The contexts that are open in this process. The newest is the current one."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

from farside.core.errors import FailedPreconditionError

if TYPE_CHECKING:
    from farside.runtime.cluster import Cluster

OPEN: list[Cluster] = []

FORKED = (
    "this process was forked from one with an open context, and gRPC does not survive a fork; "
    "start child processes with multiprocessing's 'spawn' method, and connect in each"
)
_forked_while_open = False


def current_cluster() -> Cluster | None:
    newest = OPEN[-1:]
    return newest[0] if newest else None


def check_not_forked() -> None:
    if _forked_while_open:
        raise FailedPreconditionError(FORKED)


def _after_fork() -> None:
    global _forked_while_open
    for cluster in OPEN:
        _forked_while_open = True
        cluster.disown(FORKED)
    OPEN.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
