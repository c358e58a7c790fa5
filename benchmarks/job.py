"""One workload on one peer. The runner starts this inside a sandbox, and reads its figures as lines of JSON."""

from __future__ import annotations

import faulthandler
import json
import pkgutil
import socket
import statistics
import sys
from dataclasses import asdict, dataclass
from typing import TypeVar

T = TypeVar("T")


@dataclass(frozen=True)
class Job:
    peer: str
    quick: bool
    soak_seconds: float
    seed: int

    def size(self, full: T, quick: T) -> T:
        return quick if self.quick else full

    @property
    def repeats(self) -> int:
        return self.size(5, 1)

    @property
    def seconds(self) -> float:
        """How long one repeat of a rate should last."""
        return self.size(1.0, 0.2)


@dataclass(frozen=True)
class Figure:
    """A measurement. A bound is a target for Farside; `runner.comparisons` has the targets that involve peers."""

    name: str
    unit: str
    samples: list[float]
    note: str = ""
    at_most: float | None = None
    at_least: float | None = None
    lowest: bool = False  # whether its value is the lowest sample, and not the median

    @property
    def value(self) -> float:
        return min(self.samples) if self.lowest else statistics.median(self.samples)


def main(function: str, settings: str, output: str, limit: str) -> None:
    faulthandler.dump_traceback_later(float(limit) - 5)  # so that the log of a job that hangs says where
    for _, interface in socket.if_nameindex():
        with open(f"/sys/class/net/{interface}/flags") as flags:
            if interface != "lo" and int(flags.read(), 16) & 1:
                sys.exit(f"{interface} is up, and a job must see only loopback; start it with 'make bench'")
    with open(output, "a", buffering=1) as lines:
        for figure in pkgutil.resolve_name(f"benchmarks.workloads.{function}")(Job(**json.loads(settings))):
            print(json.dumps(asdict(figure), default=float), file=lines)


if __name__ == "__main__":
    main(*sys.argv[1:])
