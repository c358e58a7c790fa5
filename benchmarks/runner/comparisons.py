"""The rows that set Farside beside its peers, and the lead that each should show."""

from __future__ import annotations

from dataclasses import dataclass

from benchmarks.runner.catalog import RIVALS
from benchmarks.runner.results import Results


@dataclass(frozen=True)
class Goal:
    """Be at least `times` as good as the best of `peers`. With None, the ratio is only reported."""

    peers: tuple[str, ...]
    times: float | None


@dataclass(frozen=True)
class Row:
    title: str
    figure: str
    goals: tuple[Goal, ...]
    peers: tuple[str, ...] = RIVALS
    ours: str = "farside"
    lower_is_better: bool = False

    def values(self, results: Results) -> dict[str, float]:
        """The median of each peer that was measured, Farside first."""
        figures = {peer: results.figure(peer, self.figure) for peer in (self.ours, *self.peers)}
        return {peer: figure.value for peer, figure in figures.items() if figure}

    def unit(self, results: Results) -> str:
        return next(f.unit for peer in (self.ours, *self.peers) if (f := results.figure(peer, self.figure)))

    def lead(self, results: Results, goal: Goal) -> tuple[str, float] | None:
        """The best of the goal's peers that were measured, and how many times better Farside is."""
        values = self.values(results)
        if self.ours not in values:
            return None
        power = -1 if self.lower_is_better else 1
        leads = [(peer, (values[self.ours] / values[peer]) ** power) for peer in goal.peers if peer in values]
        return min(leads, key=lambda lead: lead[1], default=None)


def _against(peer: str, times: float | None = None) -> Goal:
    return Goal((peer,), times)


_WAYS = {"up": "up", "across": "worker to worker", "down": "down"}
_TRAINERS = ("tensorflow", "numpy")

ROWS = (
    Row("Chain of dependent adds", "chain", (Goal(RIVALS, 50), _against("tensorflow", 30))),
    Row("One add and its fetch", "round trip", (Goal(RIVALS, 1.5), _against("tensorflow", 2)), lower_is_better=True),
    Row("Chain of dependent adds, over TCP", "chain", (_against("tensorflow", 30),), ("tensorflow",), "farside-grpc"),
    Row(
        "One add and its fetch, over TCP",
        "round trip",
        (_against("tensorflow", 2),),
        ("tensorflow",),
        "farside-grpc",
        True,
    ),
    Row("Training step, eager", "eager", (_against("tensorflow", 20),), _TRAINERS),
    Row("Training step, traced", "traced", (_against("tensorflow", 2.5),), _TRAINERS),
    *(Row(f"256 MiB {way}, one host", name, (_against("dask", 1.5), _against("ray"))) for name, way in _WAYS.items()),
    *(
        Row(
            f"256 MiB {way}, over TCP",
            name,
            (_against("tensorflow", 2), _against("socket", 0.5)),
            ("tensorflow", "torch-tcp", "dask", "socket"),
            ours="farside-grpc",
        )
        for name, way in _WAYS.items()
    ),
    Row("Start to first result", "start", (Goal(RIVALS, 3),), lower_is_better=True),
    Row("Idle worker, resident", "idle worker", (Goal(RIVALS, 1),), lower_is_better=True),
    Row("all_reduce of 64 MiB, one host", "all_reduce", (_against("torch", 1),), ("torch",), lower_is_better=True),
    Row("all_reduce of 64 MiB, over TCP", "all_reduce", (_against("torch"),), ("torch",), "farside-grpc", True),
)
