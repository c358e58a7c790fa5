"""The collectives against NumPy, on real workers."""

import collections
import functools

import numpy as np
import pytest
from support.components import assert_everywhere, lists, values

import farside as far
from farside.errors import DTypeError, InvalidArgumentError

UFUNCS = {"sum": np.add, "mean": np.add, "max": np.maximum, "min": np.minimum, "prod": np.multiply}
# Empty, fewer elements than workers, sizes that do not divide, and each side of where the algorithm changes.
SHAPES = [(), (0,), (3, 0), (1,), (7, 3), (16384,), (16385,), (331, 211)]


@pytest.fixture(scope="module")
def five():
    with far.LocalCluster(5) as cluster:
        yield cluster


@pytest.fixture
def on_five(five):
    with far.connect(five) as context:
        yield context


def first(count):
    return far.ParallelDevice([f"/job:worker/task:{n}" for n in range(count)])


@pytest.fixture(params=[1, 2, 3, 5])
def workers(request, on_five):
    return first(request.param)


def draw(device, shape, dtype="float64", seed=0):
    rng = np.random.default_rng(seed)
    return [np.asarray(rng.normal(size=shape) * 3).astype(dtype) for _ in device.devices]


def reduced(arrays, op):
    total = functools.reduce(UFUNCS[op], arrays)
    return total / len(arrays) if op == "mean" else total


def test_all_reduce_gives_every_worker_the_same_bits(workers):
    for shape in SHAPES:
        arrays = draw(workers, shape)
        x = workers.pack(arrays)
        for op in UFUNCS:
            assert_everywhere(far.all_reduce(x, op), reduced(arrays, op))
        np.testing.assert_equal(values(x), arrays)


def test_all_gather_joins_even_and_uneven_parts(workers):
    for shape, axis in [((0,), 0), ((1, 2), 0), ((3, 7), -1), ((10, 0), 0), ((301, 701), 1), ((30, 2), 0)]:
        whole = draw(workers, shape)[0]
        assert_everywhere(far.all_gather(workers.split(whole, axis), axis), whole)
    assert_everywhere(far.all_gather(workers.device_ids), np.arange(len(workers.devices)))


def test_broadcast_from_each_source(workers):
    for shape in SHAPES:
        arrays = draw(workers, shape)
        x = workers.pack(arrays)
        for source in {0, len(arrays) // 2, -1}:
            assert_everywhere(far.broadcast(x, source), arrays[source])


def test_every_kind_of_parallel_device_gives_the_same(parallel):
    for shape in [(5,), (40001,)]:
        arrays = draw(parallel, shape)
        x = parallel.pack(arrays)
        for op in UFUNCS:
            assert_everywhere(far.all_reduce(x, op), reduced(arrays, op))
        assert_everywhere(far.all_gather(x), np.concatenate(arrays))
        assert_everywhere(far.broadcast(x, -1), arrays[-1])
        np.testing.assert_equal(values(x), arrays)  # devices of one worker are sent the very same memory


def test_dtypes(parallel):
    count = len(parallel.devices)
    for size in (3, 140000):
        for dtype, fill, op, expected in [
            ("bool", True, "sum", np.int64(count)),
            ("bool", True, "min", np.True_),
            ("bool", True, "mean", np.float64(1)),
            ("int32", 2, "prod", np.int32(2**count)),
            ("uint8", 200, "mean", np.float64(200)),
            ("float16", 60000, "mean", np.float16(60000)),
            ("float32", 1.5, "sum", np.float32(1.5 * count)),
            ("complex64", 1j, "sum", np.complex64(count * 1j)),
        ]:
            x = far.full(size, fill, dtype=dtype, device=parallel)
            assert_everywhere(far.all_reduce(x, op), np.full(size, expected))


def test_a_nan_reaches_every_component(trio):
    x = trio.pack([[1.0, 2.0], [np.nan, 1.0], [3.0, 0.0]])
    np.testing.assert_equal(values(far.all_reduce(x, "max")), [[np.nan, 2.0]] * 3)


def test_tensors_that_travel_in_pieces(on_five):
    device = first(3)
    x = far.arange(26_000_003, dtype=far.int32, device=device)
    mine = x * far.astype(device.device_ids + 1, far.int32)
    assert lists(far.all(far.all_reduce(mine) == x * 6)) == [True] * 3
    assert lists(far.all(far.broadcast(mine, 1) == x * 2)) == [True] * 3


def test_inputs_that_are_not_contiguous(trio):
    arrays = draw(trio, (300, 200))
    x = trio.pack(arrays).T[::-1]
    assert_everywhere(far.all_reduce(x), reduced(arrays, "sum").T[::-1])
    assert_everywhere(far.broadcast(x), arrays[0].T[::-1])


@pytest.mark.parametrize("count", [2, 4, 5])
def test_each_worker_sends_no_more_than_it_must(on_five, count):
    device, size = first(count), 4 << 20
    x = far.ones(size // 4, dtype=far.float32, device=device).wait()

    def sent():
        return np.array([on_five.worker_status(f"/job:worker/task:{n}").peer_bytes_sent for n in range(count)])

    before, traffic = sent(), on_five.traffic()
    far.all_reduce(x).wait()
    np.testing.assert_allclose(sent() - before, 2 * (count - 1) / count * size, rtol=0.01)
    after = on_five.traffic()
    assert after.bytes_sent + after.bytes_received - traffic.bytes_sent - traffic.bytes_received < 20_000


def test_a_list_is_one_op_on_each_worker(workers, on_five):
    kinds = [((3,), "float32"), ((), "float32"), ((0, 2), "float32"), ((4, 5), "int32"), ((140001,), "float64")]
    rows = [draw(workers, shape, dtype, seed) for seed, (shape, dtype) in enumerate([*kinds, ((50000,), "float64")])]
    tensors = [workers.pack(row) for row in rows]
    far.wait()
    before = on_five.worker_status("/job:worker/task:0").ops_executed
    results = far.all_reduce(tensors)
    far.wait()
    assert on_five.worker_status("/job:worker/task:0").ops_executed == before + 1
    for result, row in zip(results, rows, strict=True):
        assert_everywhere(result, reduced(row, "sum"))
    results[0] += 1  # the results of a list share a buffer, which a write must not show
    assert_everywhere(results[1], reduced(rows[1], "sum"))


def test_containers_keep_their_form(trio):
    Pair = collections.namedtuple("Pair", "left right")
    ids = trio.device_ids
    result = far.all_reduce({"a": [ids], "b": Pair(ids * 2, (1.5,)), "c": []})
    assert (lists(result["a"][0]), lists(result["b"].left), lists(result["b"].right[0])) == (
        [3] * 3,
        [6] * 3,
        [4.5] * 3,
    )
    assert result["c"] == far.all_reduce([]) == []


def test_an_ordinary_tensor_in_the_scope_is_replicated(trio):
    x = far.asarray([1, 2], device="/job:ps")
    with trio:
        assert lists(far.all_reduce(x)) == [[3, 6]] * 3


def test_shapes_that_depend_on_values(trio):
    x = far.arange(4, device=trio)
    assert_everywhere(far.all_gather(x[x <= trio.device_ids]), [0, 0, 1, 0, 1, 2])
    assert_everywhere(far.broadcast(x[x <= trio.device_ids], 1), [0, 1])


def test_mistakes_raise_at_the_call_and_leave_no_error(trio):
    x, uneven = far.ones((2, 2), device=trio), trio.split(np.ones((4, 2)))
    for error, words, mistake in [
        (InvalidArgumentError, r"\(2, 2\), \(1, 2\), \(1, 2\)", lambda: far.all_reduce(uneven)),
        (InvalidArgumentError, "same shape", lambda: far.all_reduce([x, uneven])),
        (InvalidArgumentError, "only along axis 1", lambda: far.all_gather(uneven, 1)),
        (InvalidArgumentError, "'mean'", lambda: far.all_reduce(x, "average")),
        (InvalidArgumentError, "axis 2", lambda: far.all_gather(x, 2)),
        (InvalidArgumentError, "3 components", lambda: far.broadcast(x, 3)),
        (InvalidArgumentError, "ParallelDevice", lambda: far.all_reduce(far.ones(2))),
        (DTypeError, "source", lambda: far.broadcast(x, "/job:ps")),
        (DTypeError, "no order", lambda: far.all_reduce(x * 1j, "max")),
        (DTypeError, "str", lambda: far.all_reduce([x, "x"])),
    ]:
        with pytest.raises(error, match=words):
            mistake()
    assert far.clear_error() is None
