"""`farside.random`."""

import copy

import numpy as np
import pytest
from support.op_modes import CLIENT, WORKER

import farside as far
from farside import errors


def draws(rng, device=None):
    return [
        rng.random(3, far.float32, device=device),
        rng.normal(1, 2, (2, 2), device=device),
        rng.uniform([0, 10], 20, device=device),
        rng.integers(5, size=4, device=device),
        rng.permutation(6, device=device),
        rng.permutation(np.arange(6).reshape(2, 3), axis=1, device=device),
    ]


def test_a_seed_gives_the_same_numbers_on_every_device(context):
    expected = [x.tolist() for x in draws(far.random.default_rng(7))]
    for device in (CLIENT, WORKER, "/job:ps/replica:0/task:0/device:CPU:1"):
        results = draws(far.random.default_rng(7), device)
        assert [x.tolist() for x in results] == expected
        assert {str(x.device) for x in results} == {device}
    assert all(x.tolist() != old for x, old in zip(draws(far.random.default_rng(8)), expected, strict=True))


def test_a_stream_advances_and_can_be_copied():
    rng = far.random.default_rng([1, 2**80])
    first, twin = float(rng.random()), copy.deepcopy(rng)
    assert first != float(rng.random()) == float(twin.random())
    assert float(far.random.default_rng().random()) != float(far.random.default_rng().random())


def test_distributions():
    rng = far.random.default_rng(0)
    normal, uniform = rng.normal(3, 2, 40_000, dtype=far.float32), rng.uniform(-1, 3, 40_000).numpy()
    assert normal.dtype == far.float32
    np.testing.assert_allclose([normal.numpy().mean(), normal.numpy().std(), uniform.mean()], [3, 2, 1], atol=0.05)
    assert -1 <= uniform.min() < -0.99 and 2.99 < uniform.max() < 3
    assert set(rng.integers(2, 5, 200).tolist()) == {2, 3, 4}
    assert set(rng.integers(2, 5, 200, endpoint=True).tolist()) == {2, 3, 4, 5}
    assert max(rng.integers(2**64, size=50, dtype=far.uint64).tolist()) > 2**63
    assert sorted(rng.permutation(50).tolist()) == list(range(50))


def test_draws_happen_on_the_worker(context):
    rng = far.random.default_rng(0)
    before = context.traffic()
    x = rng.normal(far.zeros(10**5, device=WORKER)).wait()
    assert str(x.device) == str(rng.permutation(x).wait().device) == WORKER
    assert context.traffic().bytes_sent - before.bytes_sent < 10_000


@pytest.mark.parametrize(
    "mistake",
    [
        lambda rng: rng.normal(scale=-1),
        lambda rng: rng.normal([1, 2], size=3),
        lambda rng: rng.uniform(1, 0),
        lambda rng: rng.integers(3, 3),
        lambda rng: rng.integers(300, dtype=far.int8),
        lambda rng: rng.integers(0.5),
        lambda rng: rng.random(-1),
        lambda rng: rng.random(dtype=far.int8),
        lambda rng: far.random.default_rng(-1),
    ],
)
def test_mistakes_raise_at_the_call(context, mistake):
    with far.device(WORKER), pytest.raises(errors.InvalidArgumentError):
        mistake(far.random.default_rng(0))
