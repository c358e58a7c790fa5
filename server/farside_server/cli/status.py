"""`farside status`: asking every task how it is, each on a thread of its own so that none holds up another."""

from __future__ import annotations

import dataclasses
import json
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from farside.insight.observer import Observer, Report
from farside_server.cli.cluster_flags import find_cluster


def _observers(flags: Mapping[str, Any]) -> list[Observer]:
    tasks, dialer = find_cluster(flags)
    return [Observer(*task, dialer) for task in tasks]


def _rounds(observers: Sequence[Observer], interval: float | None) -> Iterator[list[Report]]:
    """Every task's first report, and then, if there is an interval, their latest ones for ever."""
    for observer in observers:
        threading.Thread(target=observer.run, args=(interval,), name="farside status", daemon=True).start()
    for observer in observers:
        observer.looked.wait()
    yield [observer.report for observer in observers]
    while interval is not None:
        time.sleep(interval)
        yield [observer.report for observer in observers]


def run(flags: Mapping[str, Any]) -> int:
    """Show the cluster, and give the exit status."""
    rounds = _rounds(_observers(flags), flags["interval"] if flags["watch"] else None)
    if flags["as_json"]:
        for reports in rounds:
            document = {"ok": all(r.serving for r in reports), "tasks": list(map(dataclasses.asdict, reports))}
            print(json.dumps(document, indent=None if flags["watch"] else 2), flush=True)
    else:
        from farside_server.cli.status_table import show

        reports = show(rounds, flags["watch"])
    return 0 if all(report.serving for report in reports) else 1
