"""`farside dashboard`: the page for a whole cluster, with no client program."""

from __future__ import annotations

import contextlib
import signal
import time
from collections.abc import Mapping
from typing import Any

from farside.insight.dashboard import for_cluster
from farside_server.cli.cluster_flags import find_cluster


def run(flags: Mapping[str, Any]) -> None:
    tasks, dialer = find_cluster(flags)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with for_cluster(tasks, dialer, flags["host"], flags["port"]) as dashboard, contextlib.suppress(KeyboardInterrupt):
        print(dashboard.url, flush=True)
        while True:
            time.sleep(1)  # A signal that lands on another thread does not wake this one.
