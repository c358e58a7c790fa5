"""Collectives whose tensors are added up in parts as they arrive."""

import numpy as np
import pytest
from support.components import assert_everywhere
from support.harness import TRANSPORTS, choose_transport

import farside as far


@pytest.mark.parametrize("transport", TRANSPORTS)
@pytest.mark.thorough
def test_large_reductions_are_exact_though_their_transfers_are_cut(fleet, monkeypatch, transport):
    choose_transport(monkeypatch, transport)
    fleet.transport = transport
    workers, rng = fleet.workers(3), np.random.default_rng(0)
    context = fleet.connect(*workers)
    links = [fleet.link(worker) for worker in workers]
    for member, link in zip(context._state.roster.workers, links, strict=True):
        member.peer_address = link.address
    device = far.ParallelDevice(context.devices())
    for dtype, op, cut_every in [("float32", "sum", None), ("float16", "mean", 3 << 20), ("int32", "max", 3 << 20)]:
        for link in links:
            link.tensors.cut_every = cut_every
        arrays = [rng.integers(-99, 99, (19 << 20) // np.dtype(dtype).itemsize + 1).astype(dtype) for _ in workers]
        expected = getattr(np, op)(np.array(arrays, np.float32), axis=0).astype(dtype)
        assert_everywhere(far.all_reduce(device.pack(arrays), op), expected)
    assert all(link.tensors.cuts for link in links)
