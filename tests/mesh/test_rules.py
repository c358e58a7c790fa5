"""What the op suite's tiny arrays cannot show of the rules: their coverage, and their results at real sizes."""

import numpy as np
import pytest
from support import op_cases_training  # noqa: F401 (it adds to the cases)
from support.harness import W0
from support.meshes import MEMBERS, described, laid_out_at_random, splitting_mesh
from support.op_cases import CASES

import farside as far
from farside.errors import OutOfRangeError, SingularMatrixError
from farside.mesh.planner import RULES
from farside.ops.collectives import COLLECTIVES
from farside.ops.table import OPS
from farside.runtime import HOSTED

# Given one matrix that is split, and for the last five one that is not tall, these gather it. docs/mesh.md lists them.
GATHERING = "cholesky det eig eigh eigvals eigvalsh inv slogdet solve matrix_rank pinv qr svd svdvals"
# These belong to other devices, or are steps of a mesh's own ops.
NOT_ISSUED = (
    "torch.",
    "code.",
    "file.",
    "mesh.",
    "test.",
    "function",
    "numpy.write",
    "receive",
    "pack",
    "unpack",
    "unreplicate",
)


def test_every_op_has_a_rule():
    assert far.function and far.Mesh  # which fill the tables
    ops = {name for name, op in OPS.items() if not (op.version or op in COLLECTIVES or op in HOSTED)}
    assert {name for name in ops if not name.startswith(NOT_ISSUED)} - RULES.keys() == set()


def test_only_the_listed_ops_gather(context):
    mesh, rng, gathered = splitting_mesh(2), np.random.default_rng(0), set()
    run = mesh._gathered
    mesh._gathered = lambda call: gathered.add(call.op.name) or run(call)
    for case in CASES.values():
        for example in case.examples(12 if case.name.startswith("linalg.") else 3):
            with mesh:
                inputs = [laid_out_at_random(x, mesh, rng) for x in example.inputs]
                assert example.expected is None or example.function(*inputs)
    far.clear_error()
    assert gathered - {"backward.cofactors", "random.integers"} <= {f"linalg.{name}" for name in GATHERING.split()}


@pytest.mark.parametrize("shape", [(150_001,), (3, 2, 30_011)])
def test_random_numbers_are_one_devices(context, shape):
    def draws(device):
        rng = far.random.default_rng(5)
        with far.device(device):
            made = [rng.random(shape), rng.random(shape, "float32"), rng.normal(1, 2, shape)]
            made += [rng.normal(size=shape, dtype="float32"), rng.permutation(shape[-1] * 2)]
            made.append(rng.integers(-np.arange(7)[:, None], 2**40, (7, 9000)))
            for dtype, low, high in [
                ("int64", -5, 3 << 30),
                ("uint32", 0, 7),
                ("int16", -9, 20_000),
                ("uint8", 3, 200),
            ]:
                made.append(rng.integers(low, high, (2, *shape), dtype))
            return [*made, rng.integers(0, 2, (2, *shape), "bool"), rng.integers(-128, 128, (2, *shape), "int8")]

    expected = draws(W0)
    for count in (2, 5):
        for x, wanted in zip(draws(far.Mesh(MEMBERS[:count], gather="refuse")), expected, strict=True):
            assert described(x) is not None
            np.testing.assert_array_equal(x.numpy(), wanted.numpy(), strict=True)


def test_a_long_permutation_is_the_same_on_any_mesh(context):
    length = (1 << 20) + 1
    first, second = (far.random.default_rng(1).permutation(length, device=far.Mesh(MEMBERS[:n])) for n in (1, 3))
    np.testing.assert_array_equal(first.numpy(), second.numpy())
    np.testing.assert_array_equal(np.sort(first.numpy()), np.arange(length))


def test_ranges_are_numpys_to_the_bit(mesh):
    for dtype in ("float64", "float32", "int32"):
        for name, arguments in [
            ("arange", (-3.7, 9000.1, 0.1)),
            ("arange", (99_999, 3, -1)),
            ("linspace", (-1, 7, 99_991)),
        ]:
            x = getattr(far, name)(*arguments, dtype=dtype)
            assert described(x) is not None
            np.testing.assert_array_equal(x.numpy(), getattr(np, name)(*arguments, dtype=dtype), strict=True)


def test_reductions_do_not_depend_on_the_shards(mesh):
    values = 1e9 + np.random.default_rng(0).normal(size=(1000, 3))
    values[[10, 900], 0], values[[500, 950], 1] = 2e9, np.nan
    x = far.shard(values, sizes=(0, 990, 10))
    for name in ("var", "mean", "max", "min", "argmax", "argmin"):
        np.testing.assert_allclose(getattr(far, name)(x, axis=0).numpy(), getattr(np, name)(values, 0), rtol=1e-10)
    assert float(far.ones(300_000, dtype="float16").mean()) == 1


def test_a_zero_keeps_a_product_from_overflowing(mesh):
    values = np.arange(100_000.0) - 3
    for x in (far.asarray(values), far.shard(values, sizes=(0, 9, 99_991))):
        assert float(far.prod(x)) == float(far.prod(x.reshape(2, -1))) == 0
        np.testing.assert_array_equal(far.cumulative_prod(x).numpy(), np.cumprod(values))


def test_what_grows_from_a_lopsided_slice_is_split_evenly(mesh):
    head = far.ones(90_000)[:300]
    grown = [
        far.repeat(head, 1200),
        far.tile(head, (1200, 1)),
        head[:, None][:, np.zeros(1200, int)],
        head[:, None] * head,
    ]
    for x in (*grown, far.repeat(far.asarray([1.0, 2]), far.asarray([89_995, 5]))):
        assert len(set(far.layout(x).sizes)) == 1
    assert float(x.sum()) == 90_005


def test_float16_is_sorted_at_any_length(mesh):
    values = (np.random.default_rng(0).normal(size=600_001).round(1) + 1).astype("float16")
    for device in (mesh, W0):
        with far.device(device):
            np.testing.assert_array_equal(far.sort(far.asarray(values)).numpy(), np.sort(values, stable=True))
            assert far.unique_counts(far.asarray(values)).values.size == len(np.unique(values.astype(float)))


def test_a_few_tall_matrices_are_not_gathered_and_nor_is_a_gradient(mesh):
    x = far.random.default_rng(0).random((1, 70_000, 16))
    np.testing.assert_allclose(far.linalg.svdvals(x).numpy(), np.linalg.svdvals(x.numpy()), strict=True)
    with far.GradientTape() as tape:
        tape.watch(x)
        inverse = far.linalg.pinv(x)
    assert np.isfinite(float(tape.gradient(inverse, x).sum()))


@pytest.mark.parametrize("descending", [False, True])
def test_a_sort_is_stable_and_balanced_though_most_values_are_equal(mesh, descending):
    rng = np.random.default_rng(0)
    values = np.where(rng.random(90_000) < 0.95, rng.choice([0.0, -0.0], 90_000), rng.normal(size=90_000))
    values[rng.integers(0, 90_000, 50)] = np.nan
    x, local = far.shard(values, sizes=(80_000, 0, 10_000)), far.asarray(values, device=W0)
    for function in (far.sort, far.argsort):
        result = function(x, descending=descending)
        assert described(result) == (0, 30_000, 30_000, 30_000)
        with far.device(W0):
            assert result.numpy().tobytes() == function(local, descending=descending).numpy().tobytes()


@pytest.mark.parametrize("dtype", ["float64", pytest.param("complex64", marks=pytest.mark.thorough)])
def test_tall_and_wide_matrices_factorise_as_on_one_device(mesh, dtype):
    rng = np.random.default_rng(0)
    tall = (rng.normal(size=(30_000, 16)) * np.arange(1, 17) * (1 + 2j if "complex" in dtype else 1)).astype(dtype)
    tolerance = 1e3 * np.finfo(dtype).eps
    for matrix, axis, sizes in [(tall, 0, (5, 0, 29_995)), (tall, 1, None), (tall.T, 1, None)]:
        x = far.shard(matrix, axis=axis, sizes=sizes)
        for name, options in [("qr", {}), ("svd", {"full_matrices": False}), ("svdvals", {}), ("pinv", {})]:
            if name != "qr" or matrix is tall:
                results, expected = (getattr(xp.linalg, name)(y, **options) for xp, y in ((far, x), (np, matrix)))
                for result, wanted in zip(
                    *[y if isinstance(y, tuple) else [y] for y in (results, expected)], strict=True
                ):
                    np.testing.assert_allclose(
                        result.numpy(), wanted, atol=tolerance * np.abs(wanted).max(), strict=True
                    )
        assert int(far.linalg.matrix_rank(x)) == 16
    x[3, 3] = np.nan
    with pytest.raises(SingularMatrixError):
        far.linalg.svdvals(x).numpy()
    assert far.clear_error().other_errors == []


@pytest.mark.parametrize("shape", [(60_000,), (50_021,), (2, 40_000), (300, 200)])
def test_fourier_transforms_along_the_split_axis(mesh, shape):
    values = np.random.default_rng(0).normal(size=shape)
    x = far.shard(values, axis=-1)
    for name in ("fft", "ifft", "rfft", "irfft", "hfft", "ihfft", "rfftn", "ifftn"):
        result, expected = getattr(far.fft, name)(x), getattr(np.fft, name)(values)
        assert described(result) is not None
        np.testing.assert_allclose(result.numpy(), expected, atol=1e-13 * np.abs(expected).max(), strict=True)


def test_products_of_large_operands_in_every_pair_of_layouts(mesh):
    rng = np.random.default_rng(0)
    a, b = rng.integers(-3, 4, (400, 500)).astype(float), rng.integers(-3, 4, (500, 450)).astype(float)
    for left in (0, 1, None):
        for right in (0, 1, None):
            result = far.shard(a, axis=left) @ far.shard(b, axis=right)
            assert (described(result) is None) == (left is right is None)
            np.testing.assert_array_equal(result.numpy(), a @ b)


def test_many_positions_that_name_few_rows(mesh):
    rng = np.random.default_rng(0)
    table, rows, updates = rng.normal(size=(9000, 8)), rng.integers(0, 5, 40_000), rng.normal(size=(40_000, 8))
    x = far.asarray(table)
    np.testing.assert_array_equal(x[far.asarray(rows)].numpy(), table[rows])
    x[far.asarray(rows)] = table[rows] = updates
    np.testing.assert_array_equal(x.numpy(), table)


@pytest.mark.parametrize("count", [2, 60_000])
def test_a_position_out_of_range_is_one_error_of_the_users_op(mesh, count):
    x, rows = far.arange(90_000.0), np.zeros(count, int)
    rows[-1] = 90_000
    with pytest.raises(OutOfRangeError, match="90000") as caught:
        far.take(x, far.asarray(rows)).numpy()
    assert caught.value.op == "take" and caught.value.call_site.startswith(__file__)
    assert far.clear_error().other_errors == []
    v = far.Variable(x)
    v[far.asarray(rows)] = -1
    report = far.clear_error()
    assert (report.other_errors, report.missed_updates, float(v.min())) == ([], [v], 0)
    with pytest.raises(OutOfRangeError):
        x[90_000]
