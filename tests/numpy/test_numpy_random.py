"""`farside.numpy.random` against NumPy's, for the same seed."""

import copy
import inspect
import pickle
import subprocess
import sys

import numpy as np
import pytest
from support.harness import W0, in_thread
from support.meshes import MEMBERS, described, splitting_mesh

import farside as far
import farside.numpy as fnp
from farside.errors import InvalidArgumentError, ResourceExhaustedError, UnimplementedError
from farside.numpy.random import drawing
from farside.ops.random_states import BIT_GENERATORS, packed
from farside.ops.sampling import DRAW
from farside.runtime import apply

thorough = pytest.mark.thorough
LARGE = 70_001  # more than a block

PARAMETERS = {
    **dict.fromkeys(["random", "random_sample", "standard_cauchy", "standard_exponential", "standard_normal"], ()),
    **dict.fromkeys(["chisquare", "exponential", "pareto", "poisson", "power", "rayleigh"], (2.5,)),
    **dict.fromkeys(["standard_gamma", "standard_t", "weibull", "zipf"], (2.5,)),
    **dict.fromkeys(["beta", "f", "gamma", "gumbel", "laplace", "logistic", "lognormal", "normal"], (0.7, 2.5)),
    **dict.fromkeys(["noncentral_chisquare", "uniform", "vonmises", "wald"], (0.7, 2.5)),
    **dict.fromkeys(["binomial", "negative_binomial"], (70, 0.4)),
    **dict.fromkeys(["geometric", "logseries"], (0.3,)),
    **dict.fromkeys(["integers", "randint"], (-3, 1000)),
    "hypergeometric": (30, 40, 12),
    "noncentral_f": (3.0, 4.0, 0.5),
    "tomaxint": (),
    "triangular": (-1.0, 0.5, 2.0),
}
VECTORS = {
    "choice": (11,),
    "dirichlet": ([0.5, 2.0, 3.0],),
    "multinomial": (9, [0.2, 0.3, 0.5]),
    "multivariate_hypergeometric": ([4, 5, 6], 7),
    "multivariate_normal": ([1.0, -1.0], [[4.0, 0.0], [0.0, 0.25]]),  # whose products are exact
}
KINDS = ["Generator", "RandomState"]
QUICK_KINDS = ["Generator", pytest.param("RandomState", marks=thorough)]


def twins(kind="Generator", bits=None):
    bits = getattr(np.random, bits or ("PCG64" if kind == "Generator" else "MT19937"))
    return getattr(fnp.random, kind)(bits(7)), getattr(np.random, kind)(bits(7))


def same(ours, theirs, what=""):
    if isinstance(ours, far.Tensor):
        assert type(ours) is fnp.ndarray and ours._is_scalar != isinstance(theirs, np.ndarray), what
        ours = ours.numpy()
    else:
        assert type(ours) is type(theirs) and not (isinstance(ours, np.ndarray) and ours.dtype.kind in "biuf"), what
    np.testing.assert_array_equal(ours, theirs, strict=True, err_msg=what)


def agree(pair, name, *args, tensors=False, **kwargs):
    """The values, and the state after them."""
    ours, theirs = pair
    if not hasattr(theirs, name):
        return None

    def moved(x):
        return fnp.asarray(x) if tensors and isinstance(x, np.ndarray | list) else x

    result = getattr(ours, name)(*map(moved, args), **{key: moved(x) for key, x in kwargs.items()})
    same(result, getattr(theirs, name)(*args, **kwargs), f"{name} {kwargs}")
    np.testing.assert_array_equal(packed(ours._stream.settled()), packed(theirs), f"the state after {name} {kwargs}")
    return result


@pytest.fixture(params=["worker", "mesh"])
def device(request, context):
    with far.device(W0 if request.param == "worker" else splitting_mesh(3)) as device:
        yield device


@pytest.fixture
def worker(context):
    with far.device(W0):
        yield context


@pytest.fixture
def by_ops(monkeypatch):
    """Tiny draws go the way of large ones."""
    monkeypatch.setattr(drawing, "SMALL", 0)


def test_names_and_signatures_are_numpys():
    assert all(hasattr(fnp.random, name) for name in [*np.random.__all__, "get_bit_generator", "set_bit_generator"])
    assert fnp.random.PCG64 is np.random.PCG64 and fnp.random.SeedSequence is np.random.SeedSequence
    for kind in KINDS:
        for name, theirs in inspect.getmembers(getattr(np.random, kind), callable):
            if not name.startswith("_"):
                ours, theirs = (inspect.signature(f) for f in (getattr(getattr(fnp.random, kind), name), theirs))
                listed = [[(p.name, p.kind, p.default) for p in s.parameters.values()][1:] for s in (ours, theirs)]
                assert listed[0] == listed[1], name


@pytest.mark.parametrize("kind", KINDS)
def test_small_draws(worker, kind):
    pair = twins(kind)
    for name, args in {**PARAMETERS, **VECTORS}.items():
        agree(pair, name, *args)
        result = agree(pair, name, *args, size=(2, 3))
        assert result is None or not result.device.is_local
    agree(pair, "bytes", 5)
    agree(pair, "normal", size=())
    agree(pair, "choice", ["a", "b"], 3)
    agree(pair, "permutation", [3, 1, 2])


@pytest.mark.parametrize(
    ("kind", "size"),
    [
        ("Generator", 701),
        *[pytest.param(*case, marks=thorough) for case in [("RandomState", 701), *[(k, (2, LARGE)) for k in KINDS]]],
    ],
)
def test_draws_by_an_op(device, by_ops, kind, size):
    pair = twins(kind)
    for name, args in {**PARAMETERS, **VECTORS}.items():
        result = agree(pair, name, *args, size=size)
        assert result is None or not isinstance(device, far.Mesh) or described(result) is not None, name


def test_the_clients_device_draws_too():
    pair = twins()
    assert agree(pair, "normal", size=LARGE).device.is_local
    agree(pair, "poisson", np.arange(5.0), tensors=True)


@pytest.mark.parametrize("kind", QUICK_KINDS)
@pytest.mark.parametrize(
    ("names", "shape"),
    [
        (["normal", "binomial", "integers", "randint"], (13, 2)),
        *[pytest.param(PARAMETERS, shape, marks=thorough) for shape in [(13, 2), (1, 14), (2, 15), (LARGE,), (0, 2)]],
    ],
)
def test_tensors_as_parameters(device, kind, names, shape):
    pair = twins(kind)
    for name in names:
        if args := PARAMETERS[name]:
            steps = np.arange(np.prod(shape)).reshape(shape) % 3
            first = args[0] + steps * (1 if isinstance(args[0], int) else 0.2)
            agree(pair, name, first, *args[1:], tensors=True)
            agree(pair, name, *args[:-1], np.full(shape[-1], args[-1]), size=(3, *shape), tensors=True)


@pytest.mark.parametrize("kind", QUICK_KINDS)
def test_tensors_of_which_a_sample_needs_all(device, kind):
    pair = twins(kind)
    for name, args in VECTORS.items():
        agree(pair, name, *args, size=13, tensors=True)
    agree(pair, "dirichlet", [1.0, 2.0], tensors=True)
    if kind == "Generator":
        agree(pair, "multinomial", np.arange(13), np.tile([0.5, 0.25, 0.25], (13, 1)), tensors=True)
        agree(pair, "multivariate_hypergeometric", [4, 5, 6], 7, size=13, method="count", tensors=True)


@pytest.mark.parametrize("bits", [pytest.param(b, marks=[thorough] * (b != "PCG64")) for b in BIT_GENERATORS])
@pytest.mark.parametrize("kind", KINDS)
def test_dtypes_and_half_used_words(context, by_ops, kind, bits):
    pair = twins(kind, bits)
    ranges = [("bool", 0, 2), ("int8", -128, 128), ("uint8", 3, 200), ("int16", 5, 6), ("uint16", 9, 20_000)]
    with splitting_mesh(3):
        for dtype, low, high in [*ranges, ("int32", 0, 7), ("uint64", 0, 2**64)]:
            agree(pair, "integers" if kind == "Generator" else "randint", low, high, 1401, dtype=dtype)
        agree(pair, "integers", np.arange(5), 9, (300, 5), "int8", True)
        agree(pair, "standard_normal", 701)
        if kind == "Generator":
            agree(pair, "random", 701, np.float32)
            agree(pair, "standard_exponential", 702, "float32", method="inv")
        agree(pair, "random", (2, 701))


@pytest.mark.parametrize("kind", QUICK_KINDS)
@pytest.mark.parametrize("length", [13, pytest.param(LARGE, marks=thorough)])
def test_choices_and_orders(device, kind, length):
    pair, x = twins(kind), np.arange(length * 3.0).reshape(length, 3)
    p = np.arange(length) / np.arange(length).sum()
    agree(pair, "permutation", length)
    agree(pair, "permutation", x, tensors=True)
    agree(pair, "choice", x[:, 0], tensors=True)
    for tensors in (False, True):
        agree(pair, "choice", x[:, 0], (2, length), p=p, tensors=tensors)
        agree(pair, "choice", x[:, 0], length - 2, replace=False, tensors=tensors)
    agree(pair, "choice", length, 5, replace=False, p=p, tensors=True)
    if kind == "Generator":
        agree(pair, "choice", x, (2, 2), axis=1, tensors=True)
        agree(pair, "permutation", x, axis=-1, tensors=True)
        for axis in (None, 0, 1):
            agree(pair, "permuted", x, axis=axis, tensors=True)


def test_writing_in_place(device):
    def program(xp, rng):
        x, items, host = xp.arange(60.0).reshape(12, 5), list(range(9)), np.arange(7)
        for target in (x, x[::2, 1:], x.T, items, host):
            assert rng.shuffle(target) is None
        rng.shuffle(x, axis=1)
        assert rng.permuted(x, axis=0, out=x) is x
        y = xp.zeros((6, 3))
        rng.random(out=y[:3].T)
        rng.standard_gamma(x[0, :3], out=y[3:])
        return x, y, xp.asarray(items), xp.asarray(host)

    for ours, theirs in zip(*map(program, (fnp, np), twins()), strict=True):
        same(ours, theirs)


def test_the_modules_functions(worker):
    def program(random):
        random.seed(3)
        made = [random.rand(), random.rand(2, 3), random.randn(LARGE), random.ranf(2), random.sample(2)]
        state = random.get_state()
        made += [getattr(random, name)(*args, size=2) for name, args in PARAMETERS.items() if name in random.__all__]
        with pytest.warns(DeprecationWarning):
            made.append(random.random_integers(5, size=3))
        made.append(random.randn(LARGE))
        random.set_state(state)
        made.append(random.randn())
        before = random.get_bit_generator()
        random.set_bit_generator(np.random.SFC64())
        random.seed(4)
        made.append(random.rand(2))
        random.set_bit_generator(before)
        return made

    for ours, theirs in zip(program(fnp.random), program(np.random), strict=True):
        same(ours, theirs)


@pytest.mark.parametrize(
    "mistake",
    [
        lambda rng, xp: rng.normal(0, -1, LARGE),
        lambda rng, xp: rng.normal(xp.zeros(3), -1),
        lambda rng, xp: rng.normal(xp.zeros(3), size=4),
        lambda rng, xp: rng.normal(xp.zeros(3, complex)),
        lambda rng, xp: rng.normal(0, [1, -1], (LARGE, 2)),
        lambda rng, xp: rng.random(-1),
        lambda rng, xp: rng.random(1e6),
        lambda rng, xp: rng.random(LARGE, "int32"),
        lambda rng, xp: rng.random(out=xp.zeros(3, "float32")),
        lambda rng, xp: rng.random(out=xp.zeros(6)[::2]),
        lambda rng, xp: rng.integers(5, 5, LARGE),
        lambda rng, xp: rng.integers(300, size=LARGE, dtype="uint8"),
        lambda rng, xp: rng.choice(0, LARGE),
        lambda rng, xp: rng.choice(5, LARGE, replace=False),
        lambda rng, xp: rng.choice(2, LARGE, p=[0.5, 0.6]),
        lambda rng, xp: rng.choice(2, p=xp.ones(3)),
        lambda rng, xp: rng.dirichlet(xp.ones((2, 2))),
        lambda rng, xp: rng.multinomial(3, [0.9, 0.9, 0.1], LARGE),
        lambda rng, xp: rng.shuffle(xp.asarray(1)),
        lambda rng, xp: rng.beta(1),
    ],
)
def test_mistakes_raise_at_the_call_and_draw_nothing(mistake):
    pair = twins()
    with pytest.raises((TypeError, ValueError)) as expected:
        mistake(pair[1], np)
    with pytest.raises(expected.type):
        mistake(pair[0], fnp)
    agree(pair, "random")


def test_copies_pickles_and_children(worker):
    for kind in KINDS:
        ours, theirs = twins(kind)
        ours.standard_normal(LARGE), theirs.standard_normal(LARGE)
        for clone in (copy.deepcopy, lambda rng: pickle.loads(pickle.dumps(rng))):
            agree((clone(ours), clone(theirs)), "standard_normal", 3)
        agree((copy.copy(ours), copy.copy(theirs)), "random")
        agree((ours, theirs), "random")
    ours, theirs = fnp.random.default_rng(fnp.asarray([1, 2])), np.random.default_rng([1, 2])
    agree((ours.spawn(2)[1], theirs.spawn(2)[1]), "random", 3)
    assert fnp.random.default_rng(ours) is ours and str(ours) == str(theirs)


def test_a_state_that_is_set_meanwhile_stands(worker):
    bits = np.random.PCG64(1)
    rng = fnp.random.Generator(bits)
    rng.random(LARGE)
    bits.state = np.random.PCG64(2).state
    assert rng.random() == np.random.default_rng(2).random()


def test_a_bit_generator_that_workers_lack_draws_on_the_client(worker):
    own = type("Own", (np.random.PCG64,), {})
    same(fnp.random.Generator(own(1)).random(LARGE), np.random.Generator(own(1)).random(LARGE))


def test_a_draw_does_not_wait(pair, gate):
    with far.device(W0):
        held = gate()
        scale = fnp.asarray(held(far.ones(3)))
        x = fnp.random.default_rng(0).normal(0, scale)
        assert far.debug_info(x).state == "pending"
        held.open()
        same(x, np.random.default_rng(0).normal(0, np.ones(3)))


@pytest.mark.parametrize("position", [0, pytest.param(12, marks=thorough)])
def test_the_stream_goes_on_after_a_failure(device, position):
    def after_failure():
        rng = fnp.random.default_rng(1)
        rng.normal(0, fnp.where(fnp.arange(13) == position, -1.0, 1.0))
        drawn = rng.random()
        with pytest.raises(ValueError, match="scale"):
            far.wait()
        far.clear_error()
        return [drawn, *rng.random(3).tolist()]

    first = after_failure()
    assert first == after_failure()
    assert not set(first) & set(np.random.default_rng(1).random(100))


def test_the_next_draw_does_not_hide_a_failure(cluster):
    rng, context = fnp.random.default_rng(1), far.connect(cluster, device=W0)
    rng.poisson(-fnp.ones(3))
    rng.random()
    with pytest.raises(ValueError, match="lam"):
        context.close()


def test_the_stream_outlives_its_context(cluster):
    rng = fnp.random.default_rng(1)
    with far.connect(cluster, device=W0):
        drawn = rng.random(LARGE).numpy()
    assert rng.random() not in drawn


@thorough
def test_the_stream_outlives_a_worker(fleet):
    worker, rng = fleet.worker(), fnp.random.default_rng(1)
    fleet.connect(worker)
    with far.device(W0):
        drawn = rng.random(LARGE).numpy()
    worker.kill()
    assert rng.random() not in drawn


def test_a_state_that_numpy_cannot_be_in_is_refused():
    attrs = {"method": "random", "names": (), "options": (), "size": 3, "bits": "MT19937", "legacy": False}
    words = packed(np.random.Generator(np.random.MT19937(0)))
    for bad in (words * 0, np.append(words[:-1], 10_000), words[1:]):
        with pytest.raises(InvalidArgumentError, match="state"):
            apply(DRAW, (bad,), attrs)
    with pytest.raises(InvalidArgumentError, match="method"):
        apply(DRAW, (words,), {**attrs, "method": "__reduce__"})


def test_each_call_of_a_trace_draws_afresh_and_follows_the_seed(device):
    @far.function
    def step(x):
        return x + fnp.random.rand(), fnp.random.poisson(x, (900, 3)), fnp.random.permutation(fnp.arange(20))

    def two_calls():
        fnp.random.seed(5)
        return [[y.tolist() for y in step(fnp.ones(3))] for _ in range(2)]

    first, second = two_calls()
    assert all(a != b for a, b in zip(first, second, strict=True))
    assert [first, second] == two_calls()


def test_a_generator_that_a_trace_makes_starts_again(worker):
    step = far.function(lambda: fnp.random.default_rng(0).normal(size=3))
    assert step().tolist() == step().tolist()
    with pytest.raises(UnimplementedError, match="trace"):
        far.function(lambda: fnp.random.shuffle([1, 2, 3]))()


def test_each_component_has_its_own_stream(context):
    def components():
        rng = fnp.random.default_rng(0)
        with far.ParallelDevice(MEMBERS[:2]) as parallel:
            made = [rng.normal(size=3), rng.random(), far.function(lambda: rng.gamma(2.0, size=3))()]
        return [[part.tolist() for part in parallel.unpack(x)] for x in made]

    drawn = components()
    assert all(a != b for a, b in drawn) and drawn == components()


def test_threads_share_one_stream(context):
    rng = fnp.random.default_rng(0)

    def draws():
        with far.device(W0):
            return [rng.random(size).numpy() for size in (LARGE, 3, LARGE)]

    threads = [in_thread(draws) for _ in range(3)]
    drawn = np.concatenate([x for thread in threads for x in thread.result()])
    np.testing.assert_array_equal(np.sort(drawn), np.sort(np.random.default_rng(0).random(len(drawn))))


@thorough
def test_draws_stay_inside_the_memory_limit(fleet):
    fleet.connect(*fleet.workers(3, "--memory-limit", "32MiB"))
    count = 6_000_000
    for too_much in (
        lambda rng: rng.normal(size=count),
        lambda rng: rng.choice(count, count // 10, replace=False),
        lambda rng: rng.multivariate_hypergeometric(fnp.asarray([count, 1]), 1, method="count"),
    ):
        with far.device(W0), pytest.raises(ResourceExhaustedError):
            too_much(fnp.random.default_rng(0)).numpy()
        far.clear_error()
    with far.Mesh(gather="refuse"):
        agree(twins(), "normal", size=count)
        for name in ("exponential", "poisson"):
            agree(twins(), name, np.full(count // 2, 3, np.float32), tensors=True)


@thorough
def test_numpys_generators_are_imported_on_first_use():
    code = "import sys, farside.numpy, farside.mesh, farside_server.server; assert 'numpy.random' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
