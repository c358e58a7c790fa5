"""bfloat16 works wherever float16 does, and costs nothing until it is used."""

import itertools
import pickle
import subprocess
import sys

import numpy as np
import pytest
from support.gradient_cases import CASES as GRADIENT_CASES
from support.harness import W0, W1
from support.op_bfloat16 import check_every_case
from support.op_modes import MODES
from support.op_scaling import prepared

import farside as far
from farside.core import dtypes
from farside.ops import blocks

BF16 = far.bfloat16


def numbers(*shape, dtype=BF16):
    return np.random.default_rng(shape).normal(size=shape).astype(dtype)


def assert_same(tensor, array):
    assert (tensor.dtype, tensor.shape, tensor.numpy().tobytes()) == (array.dtype, array.shape, array.tobytes())


def run_python(program):
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=50)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize(
    ("mode", "count"),
    [("local", 3), *[pytest.param(mode, 40 if mode == "local" else 12, marks=pytest.mark.thorough) for mode in MODES]],
)
@pytest.mark.timeout(240)  # On a mesh of five it takes over a minute when the machine is busy.
def test_every_op(mode, count, request):
    with MODES[mode][0](request) as run:
        check_every_case(run, count)


def test_neither_a_client_nor_a_worker_imports_ml_dtypes_before_it_is_used(tmp_path):
    plugin = tmp_path / "asking.py"
    plugin.write_text("""
import sys
import numpy as np
import farside as far

FARSIDE_PLUGIN_API = 1

@far.register_op("asking.loaded", infer=lambda x: far.TensorSpec((), bool))
def loaded(x):
    return np.array("ml_dtypes" in sys.modules)
""")
    run_python(f"""
import sys
import farside as far

far.load_library({str(plugin)!r})
with far.LocalCluster(1, plugins=[{str(plugin)!r}]) as cluster, far.connect(cluster, device="/job:worker"):
    x = far.ones((2, 2), dtype=far.float16)
    assert far.isdtype(x.dtype, "numeric") and far.finfo(x).bits == 16 and "8." in repr(far.sum(x @ x))
    assert not far.execute("asking.loaded", x) and "ml_dtypes" not in sys.modules
    y = x.astype("bfloat16")
    assert (y @ y).tolist() == [[2, 2], [2, 2]] and far.execute("asking.loaded", y)
""")


@pytest.mark.thorough
def test_the_users_own_import_is_enough_and_an_old_one_is_refused():
    run_python("""
import numpy as np
from farside.core import dtypes

made_early = dtypes.BOOLEAN | dtypes.FLOATING
import ml_dtypes

dtype, version = np.dtype(ml_dtypes.bfloat16), ml_dtypes.__version__
ml_dtypes.__version__ = "0.5.4"
try:
    dtypes.as_dtype(dtype)
    raise AssertionError
except TypeError as error:
    assert "pip install 'ml-dtypes>=0.7'" in str(error)
ml_dtypes.__version__ = version
assert dtype in made_early and {dtype} <= dtypes.REAL_FLOATING and dtype not in dtypes.INTEGRAL
assert dtypes.NAMES[dtype] == "bfloat16" and dtypes.as_dtype(dtype.newbyteorder()) == dtype
assert not {np.dtype("V2"), np.dtype(ml_dtypes.float8_e5m2)} & dtypes.SUPPORTED
""")


def test_promotion_is_float16s_and_the_two_give_float32():
    x = far.ones(2, dtype=BF16)
    assert far.result_type(x, far.float16) == (x + x.astype(far.float16)).dtype == far.float32
    for others in itertools.product([*set(dtypes.BY_NAME.values()) - {far.float16}, True, 1, 2.0, 1j], repeat=2):
        like = np.result_type(np.float16, *others)
        assert far.result_type(*others, BF16) == (BF16 if like == np.float16 else like), others
    for y in (x * 2.0, 2**70 * x, x**2, far.where(x > 0, x, 0.5), far.clip(x, 0.0, 1e30), x + np.int8(1)):
        assert y.dtype == BF16
    assert [far.can_cast(BF16, to) for to in (far.float16, far.float32, far.int64)] == [False, True, False]
    assert [far.can_cast(source, BF16) for source in (far.float16, far.uint8)] == [False, True]
    assert far.isdtype(BF16, "real floating") and not far.isdtype(BF16, ("integral", far.float16))
    info = far.finfo(x)
    assert (info.bits, info.eps, info.smallest_normal, info.dtype) == (16, 2**-7, 2**-126, BF16)
    assert info.max == -info.min == (2 - 2**-7) * 2**127
    with pytest.raises(far.errors.DTypeError, match="imaginary"):
        far.asarray(np.ones(1, complex), dtype=BF16)


def test_printing_pickling_and_scalars(context):
    x = far.asarray([1.5, -20, np.nan], dtype=BF16, device=W0)
    assert repr(x) == f"Tensor([  1.5, -20. ,   nan], shape=(3,), dtype=bfloat16, device='{W0}')"
    assert str(far.ones(2000, dtype=BF16, device=W0)) == "[1. 1. 1. ... 1. 1. 1.]"
    assert (float(x[0]), int(x[1]), f"{x[0]:.2f}") == (1.5, -20, "1.50")
    assert_same(pickle.loads(pickle.dumps(x)), x.numpy())
    assert pickle.loads(pickle.dumps(far.TensorSpec((1,), BF16))) == far.TensorSpec((1,), "bfloat16")


@pytest.mark.parametrize("device", [W0, pytest.param("mesh", marks=pytest.mark.thorough)])
def test_large_tensors_travel_fuse_and_change_in_place(context, device):
    array = numbers(1500, 800)
    x = far.asarray(array, device=W1).to_device(far.Mesh([W0, W1]) if device == "mesh" else device)
    x[1:] = far.tanh(x[:-1] * 2.0 + 1) - x[1:]
    x += 1
    array[1:] = np.tanh(array[:-1] * 2.0 + 1) - array[1:]
    array += 1
    assert_same(x, array)
    assert_same(far.sum(x * x, axis=-1), (array * array).sum(-1, np.float32).astype(BF16))
    assert_same(far.sort(x[:100].reshape(-1)), np.sort(array[:100].astype(np.float32), None).astype(BF16))


@pytest.mark.parametrize("size", [3, 1 << 21])
def test_collectives_add_in_float32(context, size):
    device = far.ParallelDevice([W0, W1, "/job:ps/task:0"])
    x = device.pack([far.full(size, value, dtype=BF16) for value in (256, 1, 1)])
    for reduction, value in (("sum", 258), ("mean", 86), ("max", 256)):
        assert_same(device.unpack(far.all_reduce(x, reduction))[-1], np.full(size, value, BF16))


def test_a_variable_trains_the_same_eagerly_and_traced(context):
    def step(weights, x):
        with far.GradientTape() as tape:
            loss = far.mean((far.tanh(x @ weights) - 0.5) ** 2)
        weights.assign_sub(0.5 * tape.gradient(loss, weights))
        return loss

    results = []
    with far.device(W0):
        for function, dtype in ((step, BF16), (far.function(step), BF16), (step, far.float32)):
            weights, x = far.Variable(numbers(8, 4).astype(dtype)), far.asarray(numbers(600, 8), dtype=dtype)
            for _ in range(3):
                assert function(weights, x).dtype == dtype
            weights.assign_add([[1.0] * 4] * 8)
            weights.scatter_add(np.zeros(1000, int), np.full((1000, 4), 2**-10, dtype))
            results.append(weights.numpy())
    assert results[0].tobytes() == results[1].tobytes()
    np.testing.assert_allclose(results[0].astype(np.float32), results[2], atol=0.04)


@pytest.mark.thorough
@pytest.mark.parametrize("name", GRADIENT_CASES)
def test_a_gradient_is_close_to_that_in_float32(name):
    function, inputs = GRADIENT_CASES[name]

    def gradients(dtype):
        xs = [far.asarray(x.astype(BF16).astype(dtype) if x.dtype == float else x) for x in inputs]
        with far.GradientTape() as tape:
            tape.watch(xs)
            ys = function(*xs)
            targets = [far.real(y) for y in (ys if isinstance(ys, list | tuple) else [ys])]
        found = tape.gradient(targets, xs)
        assert [g.dtype for g in found if g is not None] == [
            x.dtype for x, g in zip(xs, found, strict=True) if g is not None
        ]
        return [g.numpy().astype(complex) for g in found if g is not None]

    try:
        gradients(far.float16)
    except far.errors.DTypeError:
        with pytest.raises(far.errors.DTypeError, match="not available in bfloat16"):
            gradients(BF16)
        return
    for narrow, wide in zip(gradients(BF16), gradients(far.float32), strict=True):
        np.testing.assert_allclose(narrow, wide, atol=0.05 * np.abs(wide).max(initial=1))


@pytest.mark.parametrize("elements", [blocks.ELEMENTS, 600])
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_product_is_that_of_float32_rounded_once(monkeypatch, dtype, elements):
    monkeypatch.setattr(blocks, "ELEMENTS", elements)
    rng = np.random.default_rng(0)
    for name, shapes, attrs in [
        ("matmul", [(2, 20, 90), (90, 30)], {}),
        ("matmul", [(100, 1), (1, 100)], {}),
        ("matmul", [(900,), (900,)], {}),
        ("backward.matmul_nt", [(20, 90), (30, 90)], {}),
        ("backward.matmul_tn", [(90, 20), (90, 30)], {}),
        ("tensordot", [(9, 20, 10), (10, 9, 3)], {"axes": ((0, 2), (1, 0))}),
        ("vecdot", [(90, 1, 20), (90, 7, 1)], {"axis": -3}),
    ]:
        wide = [rng.integers(-99, 100, shape).astype(np.float32) / 8 for shape in shapes]  # Their sums are exact.
        expected = prepared(name, wide, attrs)[0](*wide).astype(dtype)
        for scale, second in ((1, dtype), (8, "int8")):
            inputs = [(wide[0] / scale).astype(dtype), (wide[1] * scale).astype(second)]
            result = prepared(name, inputs, attrs)[0](*inputs)
            assert (result.dtype, result.tobytes()) == (expected.dtype, expected.tobytes()), name
