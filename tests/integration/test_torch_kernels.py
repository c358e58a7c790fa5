"""The torch back end's kernels, called directly: that they are the ones that run, and what the op suite never draws."""

import contextlib
import itertools
import subprocess
import sys
import threading
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from support import op_cases_training  # noqa: F401 (it adds to CASES)
from support.harness import eventually, in_thread
from support.op_cases import CASES, indexing_call
from support.op_draws import Draws
from torch.utils._python_dispatch import TorchDispatchMode

import farside as far
from farside import errors
from farside.ops.binding import bind
from farside.ops.indexing import OPERAND
from farside.ops.table import OPS, infer_outputs
from farside_server.backends.torch import cuda, offer, values
from farside_server.backends.torch.backend import IDENTITIES, TorchBackend
from farside_server.backends.torch.table import KERNELS

CUDA = pytest.param(
    "cuda:0", marks=[pytest.mark.cuda, pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")]
)


@pytest.fixture(params=["cpu", CUDA])
def backend(request):
    # A tensor that a kernel made without naming a device would be on the wrong one, as it would on a GPU.
    with torch.device("meta"):
        yield TorchBackend(torch.device(request.param))


def run(backend, name, *inputs, **attrs):
    """The op's results by torch and by NumPy, or None if torch would not run it."""
    op, specs = OPS[name], [far.TensorSpec(x.shape, x.dtype) for x in inputs]
    outputs, multiple = infer_outputs(op, specs, attrs)
    if backend.working_dtypes(op, specs, outputs) is None:
        return None
    copies = [np.array(x) for x in inputs]
    actual = backend.bind(op, specs, attrs, outputs, multiple)(*copies)
    np.testing.assert_equal(copies, list(inputs))
    with np.errstate(all="ignore"):
        expected = bind(op, specs, attrs, outputs, multiple)(*inputs)
    actual, expected = (actual, expected) if multiple else ([actual], [expected])
    assert all(value.tensor.device == backend.device for value in actual)
    return list(map(np.asarray, actual)), expected


def test_only_the_ops_that_the_manual_lists_have_no_torch_kernel():
    pure = {name for name, op in OPS.items() if not op.stateful and not op.version and not name.startswith("test.")}
    families = "random.", "unique_", "mesh.", "numpy."
    hosted = {name for name in pure - KERNELS.keys() - set(IDENTITIES) if not name.startswith(families)}
    assert hosted == {"arange", "linspace", "linalg.eig", "linalg.eigvals"}
    assert KERNELS.keys() <= pure


@pytest.mark.filterwarnings("error")
def test_every_kernel_is_reached_by_the_op_suite_and_stays_on_its_device(backend):
    for name in KERNELS:
        reached = 0
        for example in CASES[name].examples(30):
            inputs, attrs = example.inputs, example.keywords
            if example.expected is not None:
                if "key" in attrs:
                    inputs, attrs = indexing_call(name, inputs, attrs["key"])
                reached += run(backend, name, *inputs, **attrs) is not None
        assert reached, name


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int32", "int64"])
@pytest.mark.parametrize("name", ["floor_divide", "remainder", "bitwise_left_shift", "bitwise_right_shift", "multiply"])
def test_integers_at_their_limits(backend, name, dtype):
    limits = np.iinfo(dtype)
    edges = np.array([limits.min, limits.max, 0, 1, 2, 7, 8, 63, 64, 100, *[-1, -2] * (limits.min < 0)], dtype)
    np.testing.assert_equal(*run(backend, name, edges[:, None], edges))


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_special_floats(backend, dtype):
    odd = np.array([0.0, -0.0, np.inf, -np.inf, np.nan, 1, -1, 0.5, -2.5, 3], dtype)
    grid = np.broadcast_arrays(odd[:, None], odd)
    names = "add atan2 copysign divide floor_divide hypot logaddexp maximum minimum nextafter pow remainder subtract"
    for name in names.split():
        (actual,), (expected,) = run(backend, name, *grid)
        np.testing.assert_allclose(actual, expected, 4 * np.finfo(dtype).eps, err_msg=name)
        if name not in ("maximum", "minimum", "nextafter"):  # NumPy's own choice between the zeros varies
            zeros = expected == 0
            np.testing.assert_array_equal(np.signbit(actual[zeros]), np.signbit(expected[zeros]), err_msg=name)
    for side in ("left", "right"):
        np.testing.assert_equal(*run(backend, "searchsorted", np.sort(grid[0], None), odd, side=side))


def test_random_indices_read_write_and_add_as_numpys_do(backend):
    for seed in range(1500):
        d = Draws(seed)
        x = d.array(d.shape(0, 4), ["int32"])
        key = d.key(x.shape, advanced=True)
        arrays = [item for item in key if isinstance(item, np.ndarray)]
        (_, *operands), attrs = indexing_call(
            "gather", [x, *arrays], tuple("input" if isinstance(item, np.ndarray) else item for item in key)
        )
        value = d.array(d.narrower(np.shape(x[key])), ["int32"])
        for name, leading in (("gather", [x]), ("setitem", [x, value]), ("add_at", [x, value])):
            np.testing.assert_equal(*run(backend, name, *leading, *operands, **attrs), err_msg=f"{name} {key}")


def test_the_last_of_many_writes_to_one_element_wins(backend):
    indices = np.random.default_rng(0).integers(-5, 5, 200_000)
    np.testing.assert_equal(*run(backend, "setitem", np.zeros(5), np.arange(2e5), indices, index=(OPERAND,)))


@pytest.mark.parametrize("bad", [3, -4, 2**40])
def test_every_index_is_checked_before_torch_sees_it(backend, bad):
    x, indices, template = np.ones(3), np.array([0, bad]), {"index": (OPERAND,)}
    for name, inputs, attrs in [
        ("take", [x, indices], {}),
        ("take_along_axis", [x, indices], {}),
        ("gather", [x, indices], template),
        ("getitem", [x, np.array(bad)], template),
        ("getitem", [x, np.array(bad)], {"index": (("window", 2, 1),)}),
        ("setitem", [x, np.array(1.0), indices], template),
        ("add_at", [x, np.array(1.0), indices], template),
        ("nn.sparse_softmax_cross_entropy_with_logits", [indices, np.ones((2, 3))], {}),
    ]:
        with pytest.raises(errors.OutOfRangeError, match=str(bad)):  # torch would raise no error of ours
            run(backend, name, *inputs, **attrs)
    for name, inputs in [("searchsorted", [x, x, np.array([0, 1, bad])]), ("repeat", [x, np.array([1, -1, 1])])]:
        with pytest.raises(errors.InvalidArgumentError):
            run(backend, name, *inputs)
    np.testing.assert_equal(*run(backend, "add", x, x))


@pytest.mark.parametrize(
    ("raised", "kind", "complaint"),
    [
        (torch.OutOfMemoryError("CUDA out of memory."), errors.ResourceExhaustedError, "out of memory"),
        (RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED"), errors.ResourceExhaustedError, "out of memory"),
        (NotImplementedError("\"sin_cuda\" not implemented for 'Half'"), errors.DTypeError, "lacks sin for float16"),
    ],
)
def test_what_only_cuda_raises_is_translated(backend, monkeypatch, raised, kind, complaint):
    def kernel(x):
        raise raised

    monkeypatch.setitem(KERNELS, "sin", type(KERNELS["sin"])(kernel))
    with pytest.raises(kind, match=complaint):
        run(backend, "sin", np.ones(1, np.float16))


def test_an_allocation_that_the_device_refuses_is_resource_exhaustion(backend):
    with pytest.raises(errors.ResourceExhaustedError):
        run(backend, "zeros", shape=(2**57,))


@pytest.mark.parametrize("device", ["cpu", CUDA])
def test_staging_moves_every_element_of_any_layout(device, monkeypatch):
    monkeypatch.setattr(values, "_STAGE_BYTES", 4096)
    array = np.arange(300 * 401).reshape(300, 401)
    layouts = [array, array.T, array.reshape(2, -1), array[::-2, 1::3], np.broadcast_to(array[0], (50, 401))]
    for source, transposed in itertools.product(layouts, (False, True)):
        tensor = values.to_tensor(source, torch.device(device))
        tensor, expected = (tensor.T, source.T) if transposed else (tensor, source)
        target = torch.empty(tensor.shape, dtype=tensor.dtype)
        values.copy_staged(tensor, target)
        np.testing.assert_equal([target.numpy(), np.asarray(values.Value(tensor))], [expected, expected])


def test_each_gpu_that_cuda_reports_is_offered(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "get_device_name", str)
    gpus = [("GPU", 0, "cuda:0"), ("GPU", 1, "cuda:1")]
    for on_cpu, expected in ((False, gpus), (True, [("CPU", 0, "cpu"), *gpus])):
        assert [(kind, index, str(backend.device)) for kind, index, backend in offer(1, on_cpu)] == expected


def test_on_cuda_only_large_ops_are_waited_for_and_integer_products_go_to_the_host(monkeypatch):
    waits = []
    monkeypatch.setattr(cuda, "_linalg_is_loaded", True)
    monkeypatch.setattr(
        torch.cuda, "current_stream", lambda device: SimpleNamespace(synchronize=lambda: waits.append(1))
    )
    monkeypatch.setattr(
        "farside_server.backends.torch.backend.to_tensor", lambda value, device: torch.from_numpy(value)
    )
    backend = TorchBackend(torch.device("cuda:0"))
    for size, expected in ((10, []), (1 << 20, [1])):
        spec = far.TensorSpec((size,), far.float64)
        backend.bind(OPS["exp"], [spec], {}, [spec], False)(np.zeros(size))
        assert waits == expected
    spec = far.TensorSpec((2, 2), far.int32)
    assert backend.working_dtypes(OPS["matmul"], [spec, spec], [spec]) is None


def radix_order(x, dim, descending, stable):
    """As CUDA sorts floats: by their bits, with no care for NaN but with the two zeros as one."""
    bits = torch.where(x == 0, 0, x).view({2: torch.int16, 4: torch.int32, 8: torch.int64}[x.element_size()])
    keys = torch.where(bits < 0, bits ^ torch.iinfo(bits.dtype).max, bits)
    return torch.argsort(keys, dim=dim, descending=descending, stable=stable)


@pytest.mark.parametrize("dtype", [far.float16, far.bfloat16, far.float32, far.float64])
@pytest.mark.parametrize("descending", [False, True])
def test_nans_of_either_sign_sort_last(backend, monkeypatch, dtype, descending):
    if backend.device.type == "cpu":
        monkeypatch.setattr(torch.Tensor, "argsort", radix_order)
        monkeypatch.setattr(
            torch.Tensor, "sort", lambda x, **how: SimpleNamespace(values=x[radix_order(x, **how)].clone())
        )
    x = np.tile(np.array([1, -np.nan, -np.inf, np.nan, -0.0, np.inf, 0], dtype), 2000)
    assert np.signbit(x[1])
    for name in ("sort", "argsort"):
        (actual,), (expected,) = run(backend, name, x, descending=descending)
        np.testing.assert_equal(actual.astype(float), expected.astype(float))


SCALAR_OPS = [
    ("add", [np.array(2)], {}),
    ("pow", [np.array(2)], {}),
    ("getitem", [np.array(1)], {}),
    ("getitem", [np.array(1)], {"index": (("window", 2, 1),)}),
    ("setitem", [np.array(7), np.array(-1)], {"index": (OPERAND,)}),
    ("add_at", [np.array(7), np.array(-1)], {"index": (OPERAND,)}),
]


@contextlib.contextmanager
def no_waiting(device):
    """CUDA can raise at each wait. A meta tensor cannot be read back, which leaves copies to the device to look for."""

    class NoCopies(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            if "copy" in function.__name__ and result.is_meta:
                assert not any(isinstance(x, torch.Tensor) and x.is_cpu for x in args), function
            return result

    if device.type == "meta":
        with NoCopies():
            yield
        return
    cuda.load_linalg(device)
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("device", ["meta", CUDA])
@pytest.mark.parametrize(("name", "scalars", "attrs"), SCALAR_OPS)
def test_a_scalar_operand_does_not_wait_for_the_device(device, name, scalars, attrs):
    backend, op = TorchBackend(torch.device(device)), OPS[name]
    inputs = [values.Value(torch.ones((4, 3), dtype=torch.int64, device=device)), *scalars]
    specs = [far.TensorSpec(x.shape, x.dtype) for x in inputs]
    outputs, _ = infer_outputs(op, specs, attrs)
    with no_waiting(backend.device):
        result = backend.bind(op, specs, attrs, outputs, False)(*inputs)
        if op.inplace:
            backend.inplace(op, specs)(*inputs, **attrs)
    assert (result.tensor.device, result.shape) == (backend.device, outputs[0].shape)


@pytest.mark.parametrize("device", ["cpu", CUDA])
def test_a_scalar_reaches_the_device_unchanged(device, monkeypatch):
    target = torch.device(device)
    if device == "cpu":  # by the way that it takes to a GPU
        full, target = torch.full, torch.device("meta")
        monkeypatch.setattr(torch, "full", lambda *args, dtype, device: full(*args, dtype=dtype))
    scalars = [np.array(True), np.array(-(2**63)), np.array(2**63 - 1), np.array(255, np.uint8)]
    scalars += [np.array(complex(-0.0, np.inf), dtype) for dtype in (far.complex64, far.complex128)]
    for dtype in (far.float16, far.bfloat16, far.float32, far.float64):
        limits = far.finfo(dtype)
        scalars += [np.array(x, dtype) for x in (-0.0, 0.1, -np.inf, np.nan, limits.max, limits.smallest_normal / 4)]
    for scalar in scalars:
        arrived = np.asarray(values.Value(values.to_tensor(scalar, target)))
        assert (arrived.dtype, arrived.tobytes()) == (scalar.dtype, scalar.tobytes()), scalar


def test_no_kernel_starts_while_cudas_solvers_are_loading(monkeypatch):
    loading, finish, calls = threading.Event(), threading.Event(), []

    def first_call(matrix):
        calls.append("loading")
        loading.set()
        assert finish.wait(20)
        calls.append("loaded")

    ones, backend = torch.ones, TorchBackend(torch.device("cuda:0"))
    monkeypatch.setattr(cuda, "_linalg_is_loaded", False)
    monkeypatch.setattr(torch, "ones", lambda shape, device: ones(shape))
    monkeypatch.setattr(torch.linalg, "cholesky_ex", first_call)
    kernel = backend.guarded(OPS["linalg.inv"], [], lambda: calls.append("kernel"))
    threads = [in_thread(kernel)]
    assert loading.wait(20)
    threads += [in_thread(kernel) for _ in range(3)]
    eventually(
        lambda: sum(frame.f_code.co_name == "load_linalg" for frame in sys._current_frames().values()) == 3,
        "the others to wait",
    )
    finish.set()
    for thread in threads:
        thread.result()
    assert calls == ["loading", "loaded", *["kernel"] * 4]


@pytest.mark.parametrize("device", [CUDA])
def test_the_first_solvers_of_a_process_may_come_at_once(device):
    program = """
import threading, torch, numpy as np, farside as far
from concurrent.futures import ThreadPoolExecutor
from farside.ops.table import OPS
from farside_server.backends.torch.backend import TorchBackend
spec, barrier = far.TensorSpec((4, 4), far.float64), threading.Barrier(8)
kernel = TorchBackend(torch.device("cuda:0")).bind(OPS["linalg.inv"], [spec], {}, [spec], False)
def invert(n):
    barrier.wait()
    return np.asarray(kernel(np.eye(4) / 2)).sum()
print(sum(ThreadPoolExecutor(8).map(invert, range(8))))
"""
    assert subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stdout == "64.0\n"


@pytest.mark.filterwarnings("error")
def test_every_kernel_that_writes_in_place_gives_what_a_new_tensor_would_hold(backend):
    for name in [name for name, entry in KERNELS.items() if entry.inplace and OPS[name].inplace]:
        op, reached = OPS[name], 0
        examples = [(x.inputs, x.keywords) for x in CASES[name].examples(60) if x.expected is not None]
        for inputs, attrs in [*examples, *[([np.arange(2) > 0, np.ones(2, bool)], {})] * name.endswith("equal")]:
            if "key" in attrs:
                inputs, attrs = indexing_call(name, inputs, attrs["key"])
            specs = [far.TensorSpec(x.shape, x.dtype) for x in inputs]
            if infer_outputs(op, specs, attrs)[0] != (specs[0],) or not (
                results := run(backend, name, *inputs, **attrs)
            ):
                continue
            if write := backend.inplace(op, specs):
                target = values.Value(values.to_tensor(inputs[0].copy(), backend.device))
                write(target, *inputs[1:], **attrs)
                np.testing.assert_array_equal(np.asarray(target), results[0][0], name)
                reached += 1
        assert reached or OPS[name].kernel(np.ones(1, int), np.ones(1, int)).dtype == bool, name


@pytest.mark.parametrize("dtype", [far.float16, far.bfloat16])
def test_sums_into_rows_of_16_bit_floats_are_taken_in_float32(backend, dtype):
    rows, columns = np.tile([2, -1, 0], 3000), np.tile([1, 0, 1], 3000)
    for operands in ([rows], [rows, columns]):
        table, index = np.zeros((4, 2), dtype), (OPERAND,) * len(operands)
        (actual,), (expected,) = run(backend, "add_at", table, np.ones((), dtype), *operands, index=index)
        assert actual.tobytes() == expected.tobytes() and actual[2, 1] == np.array(3000, dtype)
