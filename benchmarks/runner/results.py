"""The outcome of a run, and its JSON file."""

from __future__ import annotations

import importlib.metadata
import json
import os
import platform
import re
import subprocess
import time
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from pathlib import Path

from benchmarks.job import Figure
from benchmarks.runner.catalog import REQUIREMENTS
from benchmarks.runner.environments import ROOT


@dataclass(frozen=True)
class Outcome:
    """One job's. A job that failed keeps the figures that it had checked by then."""

    workload: str
    peer: str
    figures: list[Figure]
    seconds: float
    failure: str | None


@dataclass
class Results:
    setting: str
    quick: bool
    outcomes: list[Outcome] = field(default_factory=list)

    def figure(self, peer: str, name: str) -> Figure | None:
        found = (f for outcome in self.outcomes if outcome.peer == peer for f in outcome.figures if f.name == name)
        return next(found, None)

    def medians(self, name: str, peers: Iterable[str]) -> dict[str, float]:
        """A figure's value for each of these peers that was measured."""
        return {peer: figure.value for peer in peers if (figure := self.figure(peer, name))}

    @property
    def failed(self) -> list[Outcome]:
        return [outcome for outcome in self.outcomes if outcome.failure]

    def save(self, path: Path) -> None:
        partial = path.with_suffix(".partial")
        partial.write_text(json.dumps(asdict(self), indent=1))
        partial.replace(path)


def load(paths: Iterable[Path]) -> Results:
    """Several runs as one. A later file's job replaces the same job of an earlier file."""
    runs = [json.loads(path.read_text()) for path in paths]
    outcomes = {
        (job["workload"], job["peer"]): Outcome(**{**job, "figures": [Figure(**each) for each in job["figures"]]})
        for run in runs
        for job in run["outcomes"]
    }
    settings = dict.fromkeys(run["setting"] for run in runs)
    return Results("\n".join(settings), any(run["quick"] for run in runs), list(outcomes.values()))


def describe_setting() -> str:
    """The date, the hardware and the versions."""
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") / 2**30
    commit = subprocess.getoutput(f"git -C '{ROOT}' describe --always --dirty 2>/dev/null") or "no commit"
    ours = [f"{name} {importlib.metadata.version(name)}" for name in ("farside", "numpy", "grpcio")]
    theirs = [requirements[0].replace("==", " ") for requirements in REQUIREMENTS.values()]
    return (
        f"{time.strftime('%Y-%m-%d')}, {len(os.sched_getaffinity(0))} cores of {model[1] if model else 'a CPU'} "
        f"({platform.machine()}), {memory:.0f} GiB, Linux, Python {platform.python_version()}; "
        f"{ours[0]} ({commit}), {', '.join(ours[1:] + theirs)}."
    )
