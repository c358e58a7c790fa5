"""Traced functions that write in place, given tensors that share elements: the same as eager, or a refusal."""

import itertools
import random

import numpy as np
import pytest
from support.harness import W0

import farside as far
from farside import errors
from farside.tracing import aliases

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def bump(a, b):
    a += 1
    b += 10


def counted(python):
    """The traced function, and a list with an item for each time that its Python has run."""
    runs = []
    return far.function(lambda *args: runs.append(1) or python(*args)), runs


@pytest.fixture(params=["worker", "client", "shared", "numpy"])
def zeros(request, context):
    return {
        "worker": lambda: far.zeros(4, device=W0),
        "client": lambda: far.zeros(4),
        "shared": lambda: far.asarray(np.zeros(4), copy=False),
        "numpy": lambda: np.zeros(4),
    }[request.param]


def test_overlapping_arguments_see_each_others_writes(zeros):
    x, y, function = zeros(), zeros(), far.function(bump)
    function(x[:3], x[1:])
    function(y, y[2:])
    assert (x.tolist(), y.tolist()) == ([1, 11, 11, 10], [1, 1, 11, 11])
    assert far.function(lambda a, b: (a.__iadd__(1), b * 2)[1])(x[:3], x[1:]).tolist() == [24, 24, 20]


def test_disjoint_views_and_reads_before_the_write_stay_traced(zeros):
    x, (function, runs) = zeros(), counted(bump)
    function(x[:2], x[2:])
    function(x[::2], x[1::2])
    assert (x.tolist(), len(runs)) == ([2, 11, 11, 20], 1)
    shift, runs = counted(lambda a, b: a.__iadd__(b * 2))
    shift(x[:3], x[1:])
    assert (x.tolist(), len(runs)) == ([24, 33, 51, 20], 1)


def test_tensors_and_arrays_over_one_memory():
    array, function = np.zeros((2, 2)), far.function(bump)
    function(far.asarray(array[0], copy=False), array.T[0])
    assert array.tolist() == [[11, 1], [10, 0]]
    x = far.zeros(2)
    function(x, np.from_dlpack(x))
    assert x.tolist() == [11, 11]


def test_an_argument_that_is_also_captured(zeros):
    x, other = zeros(), zeros()
    held = {"tail": x[1:]}

    @far.function
    def step(a):
        a += 1
        return far.sum(held["tail"])

    outer = far.function(lambda a: step(a))
    assert [float(f(a)) for f, a in ((step, other), (step, x), (step, x), (outer, x))] == [0, 3, 6, 9]


def test_results_are_the_arguments_and_views_that_they_are_eagerly(context):
    @far.function
    def parts(a):
        made, hidden = a + 1, a + 2
        return a, a[1:], made, made[:1], hidden[:2], hidden[1:]

    for function in (parts, far.function(lambda a: parts(a)), parts.trace(far.TensorSpec((None,), "float64"))):
        x = far.zeros(3, device=W0)
        same, tail, made, first, left, right = function(x)
        tail += 5
        first += 5
        left += 5
        assert same is x and [y.tolist() for y in (x, made, right)] == [[0, 5, 5], [6, 1, 1], [7, 2]]
    loaded = far.Graph.from_bytes(function.to_bytes())
    assert len(function.output_specs) == len(loaded(x)) == 6 and function.prune(5)(x).tolist() == [7, 7]


def test_gradients_pass_through_results_that_overlap():
    def parts(a):
        y, z = a * a, a * 3
        return a[1:], y, y, y[:2], z[:2], z[1:]

    for function in (parts, far.function(parts)):
        x = far.asarray([1.0, 2.0, 3.0])
        with far.GradientTape() as tape:
            tape.watch(x)
            total = sum(far.sum(part) for part in function(x))
        assert tape.gradient(total, x).tolist() == [9, 19, 16]


def test_a_graph_refuses_only_the_overlaps_that_it_would_get_wrong():
    spec, x = far.TensorSpec((None,), "float64"), far.ones(4)
    for reopen in (lambda graph: graph, lambda graph: far.Graph.from_bytes(graph.to_bytes())):
        for python in (bump, lambda a, b: (a.__iadd__(1), b)[1]):
            with pytest.raises(errors.InvalidArgumentError, match=r"overlaps it.*give a copy"):
                reopen(far.function(python).trace(spec, spec))(x[:3], x[1:])
        reopen(far.function(lambda a, b: a.__iadd__(b)).trace(spec, spec))(x[:3], x[1:])
    assert x.tolist() == [4, 4, 3, 1]
    with pytest.warns(UserWarning, match="also captured"):
        far.function(lambda a: a.__iadd__(1) + x).trace(spec)(x)


def test_branches_and_loops_cannot_write_to_what_is_outside_them():
    x, function = far.zeros(4), far.function(bump)
    for write in (lambda: bump(x[:3], x[1:]), lambda: function(x[:3], x[1:]), lambda: function(x[:2], x[2:])):
        with pytest.raises(errors.FailedPreconditionError, match="in place"):
            far.cond(x[0] == 0, write, lambda: None)
        with pytest.raises(errors.FailedPreconditionError, match="in place"):
            far.while_loop(lambda i: i < 1, lambda i, write=write: write() or i + 1, 0)
    assert x.tolist() == [0] * 4


def test_overlap_of_views_is_exact():
    x, array = far.zeros(7), np.arange(7)
    keys = [slice(*bounds) for bounds in itertools.product((None, 1, 4), (None, 2, 5), (1, 2, 3, -1, -2))]
    views = [x[key] for key in keys]
    expected = {(i, j) for i, j in itertools.permutations(range(len(keys)), 2) if {*array[keys[i]]} & {*array[keys[j]]}}
    assert set(aliases.overlapping(views, range(len(keys)))) == expected


def view(chance, x):
    def entry(size):
        start, step = chance.randrange(size), chance.choice([1, 1, 2, -1])
        return chance.choice([slice(None), slice(start, None, step), slice(start + 1)])

    if x.ndim > 1 and chance.random() < 0.3:
        return x[chance.randrange(len(x))]
    return x[tuple(map(entry, x.shape))]


def program(seed, xp, wrap, arguments):
    chance, values = random.Random(seed), list(arguments)
    for _ in range(chance.randint(1, 6)):
        a, b = chance.choice(values), chance.choice(values)
        match chance.randrange(8):
            case 0 | 1:
                values.append(view(chance, a))
            case 2:
                a += chance.randint(1, 9)
            case 3:
                view(chance, a)[...] = b.sum() % 97
            case 4:
                a -= b if a.shape == b.shape else b.max()
            case 5:
                values.append(a * 2 + b.sum())
            case 6:
                inner = chance.random()
                values += wrap(lambda *pair, inner=inner: program(inner, xp, lambda f: f, pair))(a[...], b[...])
            case 7 if xp is np:
                values.append(a + 1 if b.sum() % 2 else a - 1)
            case 7:
                values.append(far.cond(b.sum() % 2 == 1, lambda a=a: a + 1, lambda a=a: a - 1))
    return chance.sample(values, chance.randint(0, 2))


def outcome(seed, make, function):
    """All that can be seen after a call, and after writes to its results."""
    chance = random.Random(-seed)
    bases = [make(np.arange(12).reshape(3, 4) + n) for n in (0, 100)]
    arguments = [bases[0], *[view(chance, bases[chance.random() < 0.3]) for _ in range(3)]][chance.randrange(2) :][:3]
    results = function(arguments)(*arguments)
    seen = [x.tolist() for x in (*bases, *results)]
    for result in results:
        result += 1000
    return seen, [x.tolist() for x in (*bases, *results)]


@pytest.mark.parametrize("form", ["worker", "shared", "graph"])
def test_random_programs_with_views_and_writes_match_numpy(context, form):
    def make(array):
        return far.asarray(array, copy=False) if form == "shared" else far.asarray(array, device=W0)

    seeds, refused = range(1, 71), 0
    for seed in seeds:
        expected = outcome(seed, np.array, lambda _, seed=seed: lambda *xs: program(seed, np, lambda f: f, xs))
        traced = far.function(lambda *xs, seed=seed: program(seed, far, far.function, xs))
        try:
            got = outcome(seed, make, lambda xs, traced=traced: traced.trace(*xs) if form == "graph" else traced)
        except errors.InvalidArgumentError as error:
            assert form == "graph" and "give a copy" in str(error), f"seed {seed}"
            refused += 1
        else:
            assert got == expected, f"seed {seed}"
    assert refused < len(seeds) / 2


@pytest.mark.parametrize("module", [np, far])
def test_many_rows_are_not_compared_each_with_each(module, monkeypatch):
    x, compared = module.zeros((200, 4)), []
    for name in ("_IN_MEMORY", "_IN_TENSOR"):
        *others, overlap = getattr(aliases, name)
        monkeypatch.setattr(aliases, name, (*others, lambda *pair, f=overlap: compared.append(1) or f(*pair)))
    views = [*[x[row] for row in range(200)], x[7, 1:]]
    assert set(aliases.overlapping(views, range(201))) == {(7, 200), (200, 7)} and len(compared) < 1000
