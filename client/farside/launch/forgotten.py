"""Noticing that a program is about to lose its last hold on a cluster, as when a notebook's cell is run again."""

from __future__ import annotations

import dis
import sys
from inspect import CO_OPTIMIZED
from typing import Any

from farside.core.call_site import user_frame, warn
from farside.launch import base


def _holders(clusters: list[Any]) -> list[int]:
    return [sys.getrefcount(cluster) for cluster in clusters]


_ALONE = _holders([object()])[0] + 1  # with the set of those that are running


def warn_of_forgotten(kind: type[base.LaunchedCluster]) -> None:
    """Call it before another of this kind starts."""
    running = [cluster for cluster in list(base._running) if isinstance(cluster, kind)]
    holders = _holders(running)
    replaced = _being_replaced() if running else None
    for cluster, count in zip(running, holders, strict=True):
        if count <= _ALONE or cluster is replaced:
            addresses = [address for tasks in cluster.cluster.values() for address in tasks.values()]
            warn(
                f"an earlier {kind.__name__} is still running at {', '.join(addresses)}, and this program has let go "
                "of it. Its workers keep their memory until this process ends. Call close() on a cluster before you "
                "replace it, or connect to the one that you have"
            )


def _being_replaced() -> Any:
    """The present value of the variable to which the user's line is about to assign the result of its call."""
    frame = user_frame()
    following = next((x for x in dis.get_instructions(frame.f_code) if x.offset > frame.f_lasti), None)
    if following is None or not following.opname.startswith(
        ("STORE_NAME", "STORE_FAST", "STORE_GLOBAL", "STORE_DEREF")
    ):
        return None
    name = following.argval if isinstance(following.argval, str) else following.argval[0]
    variables = frame.f_globals if following.opname == "STORE_GLOBAL" else frame.f_locals
    value = variables.get(name)
    if frame.f_code.co_flags & CO_OPTIMIZED and variables is not frame.f_globals and type(variables) is dict:
        variables.clear()  # Before Python 3.13 it is a copy, which would keep all of the function's values alive.
    return value
