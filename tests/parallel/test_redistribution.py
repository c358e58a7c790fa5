"""All-to-all and reduce-scatter, and collectives whose tensors are added up in parts as they arrive."""

import functools
import itertools

import numpy as np
import pytest
from support.components import assert_everywhere
from support.gated_ops import fail
from support.harness import TRANSPORTS, W0, W1, choose_transport

import farside as far
from farside import runtime
from farside.array_api.tensor import wrap
from farside.errors import InvalidArgumentError
from farside.ops.redistribution import ALL_TO_ALL, REDUCE_PARTS
from farside.runtime.scopes import SCOPE

DEVICES = [W0, W1, "/job:ps/task:0/cpu:0", "/job:worker/task:0/cpu:1"]


def together(op, tensors, **attrs):
    calls = [runtime.Call(op, (x._handle(),), {"rank": rank, **attrs}) for rank, x in enumerate(tensors)]
    outputs = runtime.run_together([(call, x.device) for call, x in zip(calls, tensors, strict=True)], SCOPE.get())
    return [wrap(handle) for (handle,) in outputs]


def placed(arrays):
    return [far.asarray(array, device=device) for array, device in zip(arrays, DEVICES, strict=False)]


def cut(rng, length, count):
    """Sizes that add up to a length, some of which may be zero."""
    return tuple(np.diff([0, *sorted(rng.integers(0, length + 1, count - 1)), length]).tolist())


def split(array, sizes, axis):
    return np.split(array, np.cumsum(sizes)[:-1], axis)


CASES = list(itertools.product([1, 2, 4], [(0, 3), (5, 3), (4, 3, 5), (1100, 1301)]))


def test_all_to_all_splits_along_another_axis(context):
    rng = np.random.default_rng(0)
    for count, shape in CASES:
        whole = rng.normal(size=shape)
        for old, new in [(0, -1), (-1, 0)]:
            lengths, sizes = cut(rng, shape[old], count), cut(rng, shape[new], count)
            shards = placed(split(whole, lengths, old))
            results = together(ALL_TO_ALL, shards, axis=new, sizes=sizes, join_axis=old, lengths=lengths)
            for result, expected in zip(results, split(whole, sizes, new), strict=True):
                assert result.shape == expected.shape
                np.testing.assert_array_equal(result.numpy(), expected, strict=True)


def test_reduce_parts_gives_each_member_its_part_of_the_total(context):
    rng = np.random.default_rng(0)
    for (count, shape), (axis, reduction) in itertools.product(CASES, [(0, "sum"), (1, "max")]):
        arrays, sizes = [rng.normal(size=shape) for _ in range(count)], cut(rng, shape[axis], count)
        results = together(REDUCE_PARTS, placed(arrays), axis=axis, sizes=sizes, reduction=reduction)
        total = functools.reduce(np.add if reduction == "sum" else np.maximum, arrays)
        for result, expected in zip(results, split(total, sizes, axis), strict=True):
            np.testing.assert_array_equal(result.numpy(), expected, strict=True)


def test_parts_that_do_not_fit_are_refused(context):
    pair = placed([np.ones((4, 2))] * 2)
    with pytest.raises(InvalidArgumentError, match="do not make up the 4"):
        together(REDUCE_PARTS, pair, axis=0, sizes=(1, 2))
    with pytest.raises(InvalidArgumentError, match="do not fit member 1"):
        together(ALL_TO_ALL, pair, axis=0, sizes=(2, 2), join_axis=1, lengths=(2, 3))
    with pytest.raises(InvalidArgumentError, match="sent a part of shape"):
        together(REDUCE_PARTS, placed([np.ones((4, 2)), np.ones((4, 1))]), axis=0, sizes=(2, 2))[0].numpy()
    far.clear_error()


def test_a_failed_member_frees_the_others(pair):
    good, bad = placed([np.ones((2, 200_000))] * 2)
    with pytest.raises(far.errors.OutOfRangeError, match="injected"):
        together(REDUCE_PARTS, [good, fail(bad)], axis=0, sizes=(1, 1))[0].numpy()
    far.clear_error()
    assert (together(REDUCE_PARTS, [good, bad], axis=0, sizes=(1, 1))[0].numpy() == 2).all()


@pytest.mark.parametrize("transport", TRANSPORTS)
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
