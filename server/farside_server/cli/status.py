"""`farside status`: asking every task how it is, each on a thread of its own so that none holds up another."""

from __future__ import annotations

import dataclasses
import json
import os
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from farside.core.config.server_def import as_server_def
from farside.core.errors import InvalidArgumentError
from farside.transport.credentials import TLS, read_token
from farside.transport.grpc.channels import Dialer
from farside_server.cli.status_report import Observer, Report


def _observers(flags: Mapping[str, Any]) -> list[Observer]:
    if flags["cluster"] is None and not os.environ.get("TF_CONFIG", "").strip():
        raise InvalidArgumentError("there is no cluster to look at; give --cluster FILE or HOST:PORT, or set TF_CONFIG")
    for name in ("timeout", "interval"):
        if flags[name] <= 0:
            raise InvalidArgumentError(f"--{name} is 0; give a positive number of seconds")
    server_def = as_server_def(flags["cluster"])
    token_file = flags["token_file"] or server_def.token_file
    token = read_token(token_file) if token_file else os.environ.get("FARSIDE_TOKEN")
    tls = {name: flags[f"tls_{name}"] for name in ("ca", "cert", "key", "server_name")}
    dialer = Dialer(token, TLS(**tls) if any(tls.values()) else None, flags["timeout"])
    return [
        Observer(job, index, address, dialer)
        for job, tasks in sorted(server_def.cluster.items())
        for index, address in sorted(tasks.items())
    ]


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
