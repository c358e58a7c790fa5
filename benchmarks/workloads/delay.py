"""The add chain and the eager training loop, with 20 ms of delay each way.

Traffic through a proxy keeps to gRPC. So on `farside-tcp` the delayed side loses the data port too, and only
`farside-grpc` shows the cost of the delay alone.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator

import farside as far
from benchmarks import training
from benchmarks.job import Figure, Job
from benchmarks.peers.farside_peer import add_chain
from benchmarks.tools import transports
from benchmarks.tools.children import daemon, proxy
from benchmarks.tools.timing import Loop, in_turns, middle_turn, ratios, timed
from benchmarks.training.on_farside import Model
from benchmarks.workloads.small_ops import check_chain

_DELAY = 0.020


def _chain(device: str) -> Loop:
    return Loop(functools.partial(add_chain, device=device), check_chain)


def _training(device: str) -> Loop:
    model = Model(device)
    return Loop(model.trainer(model.step), training.check)


def delay(job: Job) -> Iterator[Figure]:
    transports.use(job.peer)
    with (
        daemon("127.0.0.1:0") as near,
        daemon("127.0.0.1:0") as distant,
        proxy(distant.address, _DELAY) as slow,
        far.connect({"near": [near.address], "distant": [slow.address]}),
    ):
        round_trip = min(timed(add_chain, 1, "/job:distant")[0] for _ in range(3))
        if round_trip < 2 * _DELAY:
            raise AssertionError(f"the proxy does not delay: a round trip took {round_trip:.4f} s")
        yield Figure("Round trip through the delaying proxy", "ms", [1000 * round_trip])
        for name, make in (("Add chain", _chain), ("Eager training", _training)):
            loops = make("/job:near"), make("/job:distant")
            count = loops[0].count_for(3 * job.seconds)
            loops[1].rate(2)
            direct, delayed = in_turns(job.size(3, 1), *(functools.partial(loop.rate, count) for loop in loops))
            kept = [100 * ratio for ratio in ratios(delayed, direct)]
            note = middle_turn(delayed, direct, "{:,.0f}/s")
            yield Figure(f"{name}: rate kept with 20 ms each way", "%", kept, note, at_least=80)
