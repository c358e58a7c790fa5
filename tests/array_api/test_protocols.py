"""How tensors meet Python and NumPy."""

import array
import copy
import operator
import pickle
import subprocess
import sys

import numpy as np
import pytest
from support.op_modes import CLIENT, WORKER

import farside as far
from farside import errors

BINARY = "add sub mul truediv floordiv mod pow and_ or_ xor lshift rshift eq ne lt le gt ge"


def received(context, action):
    context.wait()
    before = context.traffic().bytes_received
    action()
    context.wait()
    return context.traffic().bytes_received - before


def test_importing_the_ops_loads_no_runtime():
    code = "import sys, farside.ops; print([m for m in sys.modules if m.startswith(('farside.runtime', 'grpc'))])"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout == "[]\n"


def test_every_public_name_resolves():
    assert all(hasattr(far, name) for name in dir(far))
    assert not hasattr(far, "no_such_name")
    assert far.zeros(1).__array_namespace__(api_version="2024.12") is far
    with pytest.raises(ValueError, match=r"2024\.12"):
        far.zeros(1).__array_namespace__(api_version="1999.01")


def test_operators_follow_numpy_with_every_kind_of_operand(context):
    a = np.array([1, 2, 3], np.int8)
    x = far.asarray(a, device=WORKER)
    for name in BINARY.split():
        function = getattr(operator, name)
        bitwise = name in ("and_", "or_", "xor", "lshift", "rshift")
        for other in [2, True, np.int16(2), np.array([3, 2, 1], np.uint8), *([] if bitwise else [0.5])]:
            for result, expected in (function(x, other), function(a, other)), (function(other, x), function(other, a)):
                assert str(result.device) == WORKER
                assert result.dtype == expected.dtype
                np.testing.assert_allclose(result.numpy(), expected, rtol=1e-12)
    for function in (abs, operator.neg, operator.pos, operator.invert):
        np.testing.assert_array_equal(function(x).numpy(), function(a), strict=True)
    assert (int(a @ x), int(x @ a), (x < 1000).tolist()) == (14, 14, [True] * 3)
    with pytest.raises(OverflowError):
        x + 1000


def test_foreign_operands_get_their_turn():
    class Foreign:
        def __radd__(self, other):
            return "theirs"

    x = far.ones(2)
    assert x + Foreign() == "theirs"
    assert operator.eq(x, None) is False
    with pytest.raises(TypeError):
        x * "a"
    with pytest.raises(TypeError):
        hash(x)
    x += Foreign()
    assert x == "theirs"


def test_numpy_operands_and_repr_download_little(context):
    x = far.reshape(far.arange(1e6, device=WORKER), (1000, 1000))
    assert received(context, lambda: (np.ones(1000) + x, np.float32(2) * x, np.mean(x), repr(x), copy.copy(x))) < 5000
    assert received(context, lambda: far.asarray([x[0], x[1]])) < 5000
    assert str(x) == str(np.arange(1e6).reshape(1000, 1000))
    assert repr(x[0, :2]) == f"Tensor([0., 1.], shape=(2,), dtype=float64, device='{WORKER}')"


def test_repr_of_a_failed_tensor_gives_the_cause(context):
    bad = far.take(far.ones(2, device=WORKER), far.asarray([5]))
    assert "OutOfRangeError" in repr(bad)
    assert far.debug_info(bad).state == "failed"
    far.clear_error()


@pytest.mark.parametrize("device", [CLIENT, WORKER])
def test_any_layout_uploads(context, device):
    base = np.arange(24.0).reshape(4, 6)
    frozen = base.copy()
    frozen.flags.writeable = False
    for source in [base.T, base[::-1, ::2], frozen, base.astype(">i4"), base[:0], base[1, 1], np.array(True)]:
        x = far.asarray(source, device=device)
        x *= True
        np.testing.assert_array_equal(x.numpy(), source)
        assert (x.shape, x.dtype) == (source.shape, source.dtype.newbyteorder("="))
    x = far.asarray(base, device=device)
    base += 1
    x.numpy()[...] = -1
    assert float(x[0, 0]) == 0


@pytest.mark.parametrize("bad", [["a"], "a", None, [None], np.array([{}]), np.array(["2020"], "M8[Y]"), object()])
def test_what_is_not_numbers_is_refused(bad):
    with pytest.raises(TypeError, match="booleans and numbers"):
        far.asarray(bad)


def test_asarray_refuses_to_lose_data():
    for bad, dtype, error in [
        ([[1], [2, 3]], None, ValueError),
        (2**64, None, OverflowError),
        ([300], far.int8, OverflowError),
        (np.array([1j]), far.float64, TypeError),
        (np.ma.masked_array([1], [True]), None, TypeError),
    ]:
        with pytest.raises(error):
            far.asarray(bad, dtype=dtype)


def test_copy_false_shares_memory_on_the_client(context):
    memory = array.array("d", [0, 0, 0])
    x = far.asarray(memory, copy=False)
    tail, snapshot = x[1:], far.reshape(x, (3,))
    memory[1] = 5
    x[0] = 7
    assert (tail.tolist(), snapshot.tolist(), memory[0]) == ([5, 0], [0, 0, 0], 7)
    assert far.asarray(x, copy=False) is x
    for obj, change in [
        ([1], {}),
        (memory, {"dtype": far.int8}),
        (memory, {"device": WORKER}),
        (x, {"device": WORKER}),
    ]:
        with pytest.raises(ValueError):
            far.asarray(obj, copy=False, **change)


def test_dlpack_shares_a_local_tensor():
    x = far.zeros(100)
    twin, view = copy.copy(x), x[2:4]
    np.from_dlpack(view)[0] = 1
    np.from_dlpack(x)[3] = 2
    np.from_dlpack(x, copy=True)[3] = 9
    assert (view.tolist(), float(x.sum()), float(twin.sum())) == ([1, 2], 3, 0)
    source = np.zeros(2)
    shared, copied = far.from_dlpack(source), far.from_dlpack(source, copy=True)
    source += 1
    assert (shared.tolist(), copied.tolist()) == ([1, 1], [0, 0])


def test_dlpack_of_a_remote_tensor_needs_a_copy_on_the_cpu(context):
    x = far.from_dlpack(np.arange(3), device=WORKER)
    assert np.from_dlpack(x, device="cpu").tolist() == [0, 1, 2]
    for keywords in ({}, {"device": "cpu", "copy": False}):
        with pytest.raises(BufferError):
            np.from_dlpack(x, **keywords)
    with pytest.raises(ValueError, match="copy"):
        np.asarray(x, copy=False)


def test_python_protocols(context):
    x = far.asarray([[1.5, 2.0], [3.0, 4.0]], device=WORKER)
    assert (len(x), [row.tolist() for row in x], 3 in x, 9 in x) == (2, x.tolist(), True, False)
    assert (f"{x[0, 0]:.2f}", f"{x[0, 0]}", int(x[0, 0]), complex(x[0, 1]), x[:1, :1].item()) == (
        "1.50",
        "1.5",
        1,
        2,
        1.5,
    )
    assert "abc"[far.argmax(x[0])] == "b"
    assert [repr(round(x[0, 0] + 0.06, digits)) for digits in (None, 1)] == ["2", "1.6"]
    twin = copy.deepcopy({"x": x})["x"]
    twin += 1
    assert (twin.device, pickle.loads(pickle.dumps(x)).tolist()) == (x.device, [[1.5, 2.0], [3.0, 4.0]])
    for attempt in (lambda: float(x), lambda: len(x[0, 0]), lambda: iter(x[0, 0]), lambda: range(x[0, 0]), far.Tensor):
        with pytest.raises(TypeError):
            attempt()
    with pytest.raises(ValueError, match="any, all"):
        bool(x)


def test_numpys_methods():
    a = np.arange(6).reshape(2, 3)
    for use in [
        lambda x: x.sum(0),
        lambda x: x.mean(axis=1, keepdims=True),
        lambda x: np.max(x) - np.min(x, axis=np.int64(1)),
        lambda x: np.mean(x, dtype=np.float32),
        lambda x: x.reshape(3, 2) + x.reshape([-1, 2]) + x.T + x.mT,
        lambda x: x.astype(float),
        lambda x: np.all(x > 0, axis=1) & (x > 4).any() & np.any(x) & x.all(0)[1:],
    ]:
        np.testing.assert_array_equal(use(far.asarray(a)).numpy(), use(a), strict=True)


def test_like_functions_stay_with_their_input(context):
    x = far.ones(3, dtype=far.int8, device=WORKER)
    assert {str(y.device) for y in (far.zeros_like(x), far.ones_like(x[x > 0]), far.full_like(x, 5))} == {WORKER}
    with far.placement_policy("explicit"):
        assert str(far.ones_like(x, device=CLIENT).device) == CLIENT
        assert far.asarray(x, dtype=far.float32, device=CLIENT).tolist() == [1, 1, 1]
    with pytest.raises(OverflowError):
        far.full_like(x, 300)


def test_frequencies_for_an_unsigned_count():
    assert far.fft.fftfreq(np.uint8(4)).tolist() == [0, 0.25, -0.5, -0.25]


def test_dtype_functions():
    assert far.result_type(far.ones(1, dtype=far.float32), 1.0, far.int8) == far.float32
    assert far.can_cast(far.int8, far.int16)
    assert not far.can_cast(far.ones(1), far.float32)
    assert (far.finfo(far.complex64).dtype, far.finfo(far.float32).eps) == (far.float32, 2**-23)
    assert far.iinfo(far.ones(1, dtype=far.uint8)).max == 255
    assert far.isdtype(far.int8, ("bool", "integral"))
    assert not far.isdtype(far.bool, "numeric")
    with pytest.raises(errors.DTypeError):
        far.finfo(far.int8)


def test_inspection(context):
    info = far.__array_namespace_info__()
    assert {CLIENT, WORKER} <= set(map(str, info.devices()))
    assert info.default_device() == far.zeros(1).device
    assert list(info.dtypes(kind="real floating")) == ["float32", "float64"]
    assert info.default_dtypes(device=WORKER)["indexing"] == far.int64


def test_execute_by_name(context):
    total = far.execute("sum", np.ones((2, 3)), axis=0, device=WORKER)
    assert (total.tolist(), str(total.device)) == ([2, 2, 2], WORKER)
    assert [part.tolist() for part in far.execute("unique_counts", total)] == [[2], [3]]


def test_an_extended_precision_scalar_serves_as_an_attribute(context):
    x = far.asarray([1.0, 3.0], device=WORKER)
    assert float(far.var(x, correction=np.longdouble(1))) == 2
