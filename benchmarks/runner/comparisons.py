"""The rows that set Farside beside its peers, and the lead that each should show."""

from __future__ import annotations

from dataclasses import dataclass

from benchmarks.runner.catalog import CHAIN_RIVALS, POOL_RIVALS, RIVALS, ROUND_TRIP_RIVALS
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
        return results.medians(self.figure, (self.ours, *self.peers))

    def unit(self, results: Results) -> str:
        return next(f.unit for peer in (self.ours, *self.peers) if (f := results.figure(peer, self.figure)))

    def lead(self, results: Results, goal: Goal) -> tuple[str, float] | None:
        """The best of the goal's peers that were measured, and how many times better Farside is."""
        values = results.medians(self.figure, (self.ours, *goal.peers))
        if self.ours not in values:
            return None
        power = -1 if self.lower_is_better else 1
        leads = [(peer, (values[self.ours] / values[peer]) ** power) for peer in goal.peers if peer in values]
        return min(leads, key=lambda lead: lead[1], default=None)


def _against(peer: str, times: float | None = None) -> Goal:
    return Goal((peer,), times)


def _over_tcp(title: str, figure: str, goals: tuple[Goal, ...], peers: tuple[str, ...], lower: bool) -> list[Row]:
    """The data port's row, and with no target those of TLS and of gRPC alone."""
    return [
        Row(f"{title}, over TCP", figure, goals, peers, "farside-tcp", lower),
        Row(f"{title}, over TLS", figure, (_against("farside-tcp"),), (), "farside-tls", lower),
        Row(f"{title}, gRPC only", figure, (_against("farside-tcp"),), (), "farside-grpc", lower),
    ]


_CHAIN, _TRIP, _SUM = "Chain of dependent adds", "One add and its fetch", "all_reduce of 64 MiB"
_WAYS = {"up": "256 MiB up", "across": "256 MiB worker to worker", "down": "256 MiB down"}
_TRAINERS = ("tensorflow", "numpy")
_SMALL = (*RIVALS, "ray-compiled", "monarch")
_CHAIN_TCP = ("tensorflow", "torch-tcp", "ray", "monarch-tcp", "dask")
_TRIP_TCP = (*_CHAIN_TCP, "ray-compiled-tcp")
_LARGE_TCP = ("tensorflow", "torch-tcp", "dask", "socket")
# A lead of 1 / 1.5 over our own figure on one host is a time 1.5 times as long.
_TRIP_GOALS = (_against("farside", 1 / 1.5), _against("tensorflow", 2), Goal(_TRIP_TCP, None))
_LARGE_GOALS = (_against("dask", 1), _against("tensorflow", 2), _against("socket", 0.5))

BETWEEN_MACHINES = (
    *_over_tcp(_CHAIN, "chain", (_against("tensorflow", 30), Goal(_CHAIN_TCP, None)), _CHAIN_TCP, lower=False),
    *_over_tcp(_TRIP, "round trip", _TRIP_GOALS, _TRIP_TCP, lower=True),
    *(row for name, way in _WAYS.items() for row in _over_tcp(way, name, _LARGE_GOALS, _LARGE_TCP, lower=False)),
    *_over_tcp(_SUM, "all_reduce", (_against("torch", 1),), ("torch",), lower=True),
)
ONE_HOST = (
    Row(_CHAIN, "chain", (Goal(CHAIN_RIVALS, 15), _against("tensorflow", 30)), _SMALL),
    Row(_TRIP, "round trip", (Goal(ROUND_TRIP_RIVALS, 1.5), _against("tensorflow", 2)), _SMALL, lower_is_better=True),
    Row("Training step, eager", "eager", (_against("tensorflow", 20),), _TRAINERS),
    Row("Training step, traced", "traced", (_against("tensorflow", 2.5),), _TRAINERS),
    *(Row(way, name, (_against("dask", 1.5), _against("ray"))) for name, way in _WAYS.items()),
    Row(_SUM, "all_reduce", (_against("torch", 1),), ("torch",), lower_is_better=True),
    Row("Start to first result", "start", (Goal(RIVALS, 3),), lower_is_better=True),
    Row("Idle worker, resident", "idle worker", (Goal(RIVALS, 1),), lower_is_better=True),
)
OWN = tuple(
    Row(title, figure, (Goal(peers, times),), peers, lower_is_better=True)
    for title, figure, peers, times in (
        ("Loading 1 GiB of Zarr", "zarr", ("dask",), 1),
        ("5,000 tasks, mapped", "mapped tasks", POOL_RIVALS, 1),
        ("The same, with the peers' calls in two batches", "batched tasks", POOL_RIVALS, None),
        ("5,000 tasks, each submitted", "submitted tasks", POOL_RIVALS, None),
        ("One task and its result", "one task", POOL_RIVALS, None),
        ("Grid search through joblib", "grid search", POOL_RIVALS, None),
    )
)
_RGPU, _LOCAL = "pytorch-rgpu", "pytorch-local"
PYTORCH = tuple(
    Row(title, figure, (_against(_RGPU, over_rgpu), _against(_LOCAL, over_local)), (_RGPU, _LOCAL), "pytorch-farside")
    for title, figure, over_rgpu, over_local in (
        ("Chain of torch's adds", "torch chain", 5, None),
        ("SmolLM2-135M, generating", "torch tokens", None, 0.6),
        ("Training a small transformer", "torch training", None, None),
        ("The same with 20 ms each way", "torch training, delayed", None, None),
    )
)
KEPT_WITH_DELAY = 80  # per cent of the rate of training
ROWS = (*BETWEEN_MACHINES, *ONE_HOST, *OWN, *PYTORCH)


@dataclass(frozen=True)
class Program:
    """A row of the mesh's table, with the most that Farside's time may be over the best peer's and over NumPy's."""

    title: str
    figure: str
    over_peer: float = 1.15
    over_numpy: float | None = None
    peers: tuple[str, ...] = ("dask", "heat")


PROGRAMS = (
    Program("Black-Scholes, 10 million options", "black_scholes"),
    Program("20 Jacobi sweeps, 3,000 by 3,000", "jacobi"),
    Program("100 steps of conjugate gradients, 4,000 by 4,000", "conjugate_gradients"),
    Program("30 steps of logistic regression, 1,000,000 by 32", "logistic"),
    Program("5 steps of 16-means, 1,000,000 by 32", "k_means"),
    Program("Singular values, 500,000 by 64", "singular_values"),
    Program("Sort of 20 million", "sort", over_numpy=2, peers=("heat",)),
    Program("2,000 dependent adds, 1,000 elements", "small_ops", over_peer=1 / 5),
)
# The programs of the mesh's mean lead, and the least that it should be.
AVERAGED = tuple(program for program in PROGRAMS if program.figure not in ("sort", "small_ops"))
MEAN_LEAD = 1.6

_SHARED, _UNIX = "shared memory", "Unix socket"
_SMALL_PATHS = {"farside": _UNIX, "torch": _SHARED, "ray-compiled": _SHARED, "monarch": _UNIX}
_LARGE_PATHS = {"farside": _SHARED, "torch": "direct copy", "ray": _SHARED}
# For each figure that moves data, the peers that do not move it over TCP.
_PATHS = {
    **dict.fromkeys(("chain", "round trip", "eager", "traced"), _SMALL_PATHS),
    **dict.fromkeys(_WAYS, _LARGE_PATHS),
    "all_reduce": {"farside": _SHARED},
}


def path_of(peer: str, figure: str) -> str | None:
    """What carries a peer's traffic in a figure, if the figure is about traffic."""
    if figure not in _PATHS or peer == "numpy":
        return None
    return {"farside-tls": "TLS", "farside-grpc": "gRPC", **_PATHS[figure]}.get(peer, "TCP")
