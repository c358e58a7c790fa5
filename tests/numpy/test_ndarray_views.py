"""An ndarray's views and scalars behave as NumPy's, on every kind of device and with the other features."""

import contextlib
import copy
import pickle

import numpy as np
import pytest
from support.harness import W0, W1, in_thread
from support.meshes import splitting_mesh

import farside as far
import farside.numpy as fnp
from farside import errors


def random_key(rng, shape):
    def item(size):
        if size and rng.random() < 0.25:
            return int(rng.integers(-size, size))
        ends = [None if rng.random() < 0.6 else int(rng.integers(-size - 1, size + 2)) for _ in range(2)]
        return slice(*ends, int(rng.choice([1, 1, 1, 2, -1, -2])))

    key = [item(size) for size in shape[: rng.integers(len(shape) + 1)]]
    key.insert(rng.integers(len(key) + 1), None) if rng.random() < 0.15 else None
    return (*key, ...)


def random_shape(rng, size):
    shape = []
    for _ in range(rng.integers(3)):
        shape.append(int(rng.choice([n for n in range(1, size + 1) if size % n == 0] or [1])))
        size //= shape[-1]
    return tuple(rng.permutation([*shape, size]).tolist())


def random_view(rng, x):
    """A function of a namespace and an array."""
    key, shape, axes = random_key(rng, x.shape), random_shape(rng, x.size), rng.permutation(x.ndim).tolist()
    makers = [
        *[lambda xp, a: a[key]] * 3,
        *[lambda xp, a: a.reshape(shape)] * 3,
        lambda xp, a: a.reshape(shape, order="F"),
        lambda xp, a: a.ravel(),
        lambda xp, a: a.T,
        lambda xp, a: xp.transpose(a, axes),
        lambda xp, a: xp.squeeze(a),
        lambda xp, a: xp.expand_dims(a, 0),
        lambda xp, a: a.real,
        lambda xp, a: a.imag,
        lambda xp, a: a.view(),
        lambda xp, a: xp.broadcast_to(a, (2, *a.shape)),
    ]
    if x.ndim and x.size:
        makers += [
            lambda xp, a: xp.flip(a, axes[0]),
            lambda xp, a: xp.moveaxis(a, axes[0], -1),
            lambda xp, a: xp.lib.stride_tricks.sliding_window_view(a, min(2, len(a)), axis=0),
        ]
    if x.ndim > 1:
        makers += [lambda xp, a: a.swapaxes(*axes[:2]), lambda xp, a: a.diagonal(0, *axes[:2])]
    return makers[rng.integers(len(makers))]


def random_write(rng, x):
    key, number, shape = random_key(rng, x.shape), int(rng.integers(1, 50)), random_shape(rng, x.size)
    values, mask = rng.integers(99, size=x[key].shape), rng.random(x.shape) < 0.4

    def assign(a):
        a[key] = values

    def add(a):
        a[key] += number

    def subtract(a):
        a -= number

    def masked(a):
        a[mask] = number

    def overlapping(a):
        a[...] = a[::-1] if a.ndim else a

    def flat(a):
        a.flat[::2] = [number, 1]

    def reshape(a):
        with contextlib.suppress(AttributeError, ValueError):
            a.shape = shape

    writes = [assign, assign, add, add, subtract, masked, overlapping, flat, reshape]
    return writes[rng.integers(len(writes))]


def run_program(seed, device):
    rng = np.random.default_rng(seed)
    first = np.arange(48).reshape(random_shape(rng, 48)) * (1 + 2j if seed % 3 == 0 else 1.0)
    pairs = [(first.copy(), fnp.asarray(first, device=device))]
    for _ in range(16):
        theirs, ours = pairs[position := rng.integers(len(pairs))]
        if (roll := rng.random()) < 0.5:
            make = random_view(rng, theirs)
            view, mine = make(np, theirs), make(fnp, ours)
            if view.size and not np.shares_memory(view, theirs):  # Our new arrays are in C order.
                view, mine = view.copy(), mine if mine.flags.writeable and mine.flags.c_contiguous else mine.copy()
            if view.size:
                assert (mine.flags.writeable, mine.flags.c_contiguous) == (
                    view.flags.writeable,
                    view.flags.c_contiguous,
                )
                pairs += [(view, mine)] * (view is not theirs and mine is not ours)
        elif roll < 0.6 and len(pairs) > 1:
            del pairs[position]  # so that a view outlives its base
        elif theirs.flags.writeable:
            write = random_write(rng, theirs)
            write(theirs), write(ours)
            for expected, found in pairs:
                np.testing.assert_array_equal(found.numpy(), expected, strict=True)
        else:
            with pytest.raises(ValueError, match="read-only"):
                ours[...] = 0
        theirs = ours = view = mine = found = None


@pytest.mark.parametrize("place", ["client", "worker", "mesh", "tape"])
@pytest.mark.parametrize("seeds", [range(12), pytest.param(range(12, 80), marks=pytest.mark.thorough)], ids=str)
def test_random_programs_agree_with_numpy_on_every_write(context, place, seeds):
    device = {"client": None, "mesh": splitting_mesh(3)}.get(place, W0)
    for seed in seeds:
        with far.GradientTape() if place == "tape" else contextlib.nullcontext():
            run_program(seed, device)


def test_a_reduction_or_an_element_never_changes(on_worker):
    u, t, out = fnp.ones(3), 0.0, []
    for _ in range(3):
        t += 0.5 / u.max()
        out.append(t)
    assert list(map(float, out)) == [0.5, 1.0, 1.5]
    element = alias = u[0]
    element += 1
    u[0] = 7
    assert (float(alias), float(element)) == (1, 2)
    assert fnp.isscalar(alias) and {alias: "one"}[1.0] == "one"
    with pytest.raises(TypeError, match="scalar"):
        alias[...] = 3
    for array in (fnp.zeros(()), fnp.asarray(0.0), u[1, ...], fnp.array(u.sum())):
        before, same = float(array), array
        array += 1
        assert float(same) == before + 1 and not fnp.isscalar(same)


def test_a_computed_scalar_indexes_as_an_integer_does(on_worker):
    x = fnp.zeros((3, 2))
    row = x[fnp.asarray([1, 9, 2]).argmax()]
    row[0] = 1
    x[fnp.asarray([1, 0, 2]).argmax()] += 2
    x[1, 1] = 5
    assert x.tolist() == [[0, 0], [1, 5], [2, 2]] and row.tolist() == [1, 5]


def test_a_tensor_is_wrapped_where_it_is_and_any_op_with_an_ndarray_gives_one(context):
    t = far.zeros((2, 3), device=W1)
    a = fnp.asarray(t)
    a.T[0] += 5
    t[1] += 1
    assert a.device == t.device and t.tolist() == a.tolist() == [[5, 0, 0], [6, 1, 1]]
    for _ in range(3):  # the later turns take the fast path
        results = [t + a, a + t, 2 * a, -a, far.sum(a), far.concat([t, a]), t[a > 0], np.ones(3) + a, a.to_device(W0)]
        assert {type(x) for x in results} == {fnp.ndarray}
        assert {type(x) for x in (t + t, 2 * t, -t, np.sin(t), np.ones(3) + t, np.add.reduce(t))} == {far.Tensor}
    for same in (copy.copy(a), copy.deepcopy(a), pickle.loads(pickle.dumps(a))):
        same[0] = -1
        assert type(same) is fnp.ndarray and a[0, 0] == 5


def test_shared_memory_is_written_through():
    array = np.zeros((2, 3), complex)
    a = fnp.asarray(array, copy=False)
    a.T.reshape(3, 2, 1)[1] = 2
    a.imag[0] = np.inf
    array[1, 2] = 9
    assert array.tolist() == a.tolist() == [[complex(n, np.inf) for n in (0, 2, 0)], [0, 2, 9]]


def test_a_write_through_any_view_needs_no_room_for_a_copy(fleet):
    fleet.connect(fleet.worker("--memory-limit", "100MiB"), device=W0)
    x = fnp.zeros((2000, 4000))
    x.reshape(-1)[::3] = 1
    x.T[0] += 5
    x.T.T.reshape(4000, 2000)[::-1] *= 2
    assert float(x.sum()) == 2 * (2_666_667 + 5 * 2000)
    windows = fnp.lib.stride_tricks.sliding_window_view(x.ravel(), 1000)
    assert windows[-1, -3:].tolist() == x[-1, -3:].tolist()


def test_a_reshaped_array_whose_base_is_gone_is_written_where_it_is_on_a_mesh(context):
    with splitting_mesh(2):
        x = fnp.arange(24.0).reshape(2, 3, 4)
        x[:, 1:] += 1
        assert x.base is None and float(x.sum()) == 276 + 16


def test_no_write_is_lost_among_threads(context):
    x = fnp.zeros((4, 6), device=W0)

    def work(view):
        for _ in range(100):
            view += 1
        far.wait()

    for thread in [in_thread(lambda view=view: work(view)) for view in (x, x.T, x.reshape(-1)[::-1], x.T[None])]:
        thread.result()
    assert (x.numpy() == 400).all()


def test_a_view_can_be_read_after_another_op_has_failed(on_worker):
    x = fnp.arange(6).reshape(2, 3)
    view = x.T[1:]
    x += 1
    with pytest.raises(errors.OutOfRangeError):
        x[[7]].wait()
    assert view.tolist() == [[2, 5], [3, 6]]
    far.clear_error()


def test_gradients_go_through_writes_to_views(on_worker):
    x = fnp.arange(6.0).reshape(2, 3)
    with far.GradientTape() as tape:
        tape.watch(x)
        y = x * 2
        y.T[0] = 0
        y.reshape(-1)[-1:] *= x[0, 2]
        total = y.sum()
    gradient = tape.gradient(total, x)
    assert type(gradient) is fnp.ndarray and gradient.tolist() == [[0, 2, 12], [0, 2, 4]]


def test_a_traced_function_keeps_the_kind_the_views_and_the_scalars(on_worker):
    @far.function
    def step(x, t):
        x.T[0] += t
        t += 1
        return x.T, t, x.std()

    x, t = fnp.zeros((2, 2)), fnp.ones(2).sum()
    for turn in (1, 2):
        turned, later, spread = step(x, t)
        assert (x.tolist(), float(t), float(later), float(spread)) == ([[2 * turn, 0]] * 2, 2, 3, turn)
    turned[1] = 7
    assert x.tolist() == [[4, 7]] * 2 and fnp.isscalar(later)
    assert type(far.function(lambda x: x + 1)(far.ones(2))) is far.Tensor
    (doubled,) = far.while_loop(lambda v: v.std() < 5, lambda v: (v * 2,), (fnp.arange(2.0),))
    assert far.cond(doubled.any(), doubled.cumsum, doubled.copy).ravel().tolist() == [0, 16]


def test_a_traced_function_sees_a_write_through_another_argument(on_worker):
    @far.function
    def both(a, b):
        a.T[0] += 1
        return b.sum()

    x = fnp.zeros((2, 2))
    assert float(both(x, x.reshape(-1))) == 2
