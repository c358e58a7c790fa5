"""What the torch back end counts, when it writes in place, and what it does when a device fails it.

Without a GPU, torch's CPU device is made to raise what CUDA raises, and its meta device, whose storages have sizes but
no contents, stands in for a GPU's memory.
"""

import contextlib
import dataclasses
import gc
import itertools
import subprocess
import sys
import threading
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from support.harness import TRANSPORTS, W0, W1, choose_transport, eventually, in_thread

import farside as far
import farside.numpy as fnp
from farside import errors
from farside.ops.binding import is_exclusive
from farside.ops.indexing import OPERAND
from farside.ops.state import RECEIVE
from farside.ops.table import OPS
from farside_server import Server
from farside_server.backends.torch import cuda, values
from farside_server.backends.torch.backend import TorchBackend
from farside_server.backends.torch.table import KERNELS
from farside_server.backends.torch.values import Value, to_tensor
from farside_server.execution.ledger import Ledger
from farside_server.execution.outflow import Item

MIB = 1 << 20
CPU, META = torch.device("cpu"), torch.device("meta")
GPU0, GPU1 = "/task:0/device:GPU:0", "/task:0/device:GPU:1"
NEEDS_GPU = [pytest.mark.cuda, pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")]


@pytest.fixture(params=["CPU", pytest.param("GPU", marks=NEEDS_GPU)])
def worker(request):
    """A worker in this process, with the default device on it."""
    with (
        Server(listen="127.0.0.1:0", backend="torch") as server,
        far.connect(server.target, device=f"/task:0/device:{request.param}:0"),
    ):
        yield server._worker


# ---- Counting ----


def test_views_count_once_and_for_as_long_as_any_lives(worker):
    x = far.ones((2048, 1024))
    views = [far.reshape(x, (-1,)), far.permute_dims(x, (1, 0)), far.broadcast_to(x, (1 << 30, 2048, 1024))]
    far.wait()
    assert worker.status().live_bytes == 16 * MIB
    del x, views[:2]
    far.wait()
    assert worker.status().live_bytes == 16 * MIB
    views.clear()
    eventually(lambda: worker.status().live_bytes == 0, "the storage to be freed")


def test_a_broadcast_tensor_is_not_filled_out_beyond_the_limit(worker):
    x = far.broadcast_to(far.ones(1024, dtype=far.float16), (1 << 40, 1024))
    for copy in (far.flip, lambda x: far.reshape(x, (-1,))):
        with pytest.raises(errors.ResourceExhaustedError, match=r"cannot allocate.*limit"):
            copy(x).wait()
        far.clear_error()
    assert far.reshape(x, (2, -1, 1024))[1, 5, 7].item() == 1
    with torch.profiler.profile(profile_memory=True) as profile:
        spec, total = far.TensorSpec((4096, 1024), far.int8), far.TensorSpec((), far.int64)
        ones = Value(torch.ones(1024, dtype=torch.int8).expand(spec.shape))
        assert TorchBackend(CPU).bind(OPS["sum"], [spec], {}, [total], False)(ones).tensor.item() == 4 * MIB
    assert max(event.cpu_memory_usage for event in profile.events()) < MIB


def test_an_upload_counts_once(worker):
    x = far.asarray(np.ones(MIB)).wait()
    eventually(lambda: worker.status().live_bytes == x.size * 8, "one copy to be left")


def test_the_ledger_follows_any_tensors_storage():
    ledger, base = Ledger(), torch.zeros(6, 100, dtype=torch.complex64)
    views = [base[2:], base.T, base.imag, base.conj(), base.view(torch.int8), base.as_strided((9, 9), (1, 1), 5)]
    assert [ledger.add(Value(view)) for view in views] == [4800, 0, 0, 0, 0, 0]
    base.resize_(10, 100)
    ledger.add(Value(base))
    assert ledger.read() == (1, 8000)
    del base, views[1:]
    assert ledger.read() == (1, 8000)
    views.clear()
    assert ledger.read() == (0, 0)


@pytest.mark.parametrize("dtype", [far.float16, far.bfloat16])
def test_memory_that_passes_between_numpy_and_torch_counts_once(dtype):
    ledger, array = Ledger(), np.zeros(100, dtype)
    assert [ledger.add(array), ledger.add(Value(to_tensor(array[10:], CPU)))] == [200, 0]
    value = Value(to_tensor(array, CPU) + 1)
    assert [ledger.add(value), ledger.add(Value(to_tensor(np.asarray(value)[10:], CPU)))] == [200, 0]


# ---- Writing in place ----


def addresses(worker):
    """Of the storages of a mebibyte or more."""
    far.wait()
    held = [getattr(value, "array", value) for session in worker.sessions() for value in session.values()]
    return {value.tensor.untyped_storage().data_ptr() for value in held if value.nbytes >= MIB}


def write_a_row(x):
    x[3] = 5


def write_rows(x):
    x[far.asarray([1, 7, 1])] = 2


def write_through_a_view(x):
    x[2:][::2] += 1


def multiply(x):
    x *= 3


def square(x):
    x **= 2


SOURCES = {
    "computed": lambda dtype: far.ones((1024, 1024), dtype=dtype),
    "uploaded": lambda dtype: far.asarray(np.ones((1024, 1024), dtype)),
    "reshaped": lambda dtype: far.reshape(far.ones(1 << 20, dtype=dtype), (1024, 1024)),
    "variable": lambda dtype: far.Variable(far.ones((1024, 1024), dtype=dtype)),
    "uploaded variable": lambda dtype: far.Variable(np.ones((1024, 1024), dtype)),
}


@pytest.mark.parametrize("dtype", [far.float32, far.bfloat16, far.int16])
@pytest.mark.parametrize("source", SOURCES)
def test_a_write_takes_no_new_memory(worker, source, dtype):
    x, expected = SOURCES[source](dtype), np.ones((1024, 1024), dtype)
    before = addresses(worker)
    for write in (write_a_row, write_rows, multiply, square):
        write(x)
        assert addresses(worker) == before, write.__name__
        with far.device("/job:localhost"):
            write(local := far.asarray(expected))
        expected = local.numpy()
    np.testing.assert_array_equal(x.numpy(), expected)


def test_a_variables_updates_are_in_place_in_a_traced_function_too(worker):
    table = far.Variable(far.zeros((1024, 1024)))

    def step():
        table.assign_add(2.0)
        table.assign_sub(far.ones((1024, 1024)))
        table.scatter_add(far.asarray([2, 2]), far.ones((2, 1024)))
        return table[2, 0]

    before = addresses(worker)
    for call, expected in ((step, 3), (far.function(step), 6)):
        assert (call().item(), addresses(worker)) == (expected, before)


def test_writes_fit_where_a_copy_would_not():
    with (
        Server(listen="127.0.0.1:0", backend="torch", memory_limit="24MiB") as server,
        far.connect(server.target, device="/task:0/cpu:0"),
    ):
        for dtype in (np.float32, np.uint32):
            x = fnp.ones((2048, 2048), dtype)
            x += 1
            x[fnp.asarray([1, 2])] = fnp.asarray([[3], [4]], dtype)
            x.T[5] *= 2
            assert x[:3, 4:6].tolist() == [[2, 4], [3, 6], [4, 8]]
            del x


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize(
    "look",
    [
        lambda x: far.reshape(x, (-1,)),
        lambda x: far.astype(x, x.dtype),
        lambda x: far.broadcast_to(x, (2, *x.shape)),
        lambda x: far.Variable(x),
        lambda x: far.function(lambda y: far.reshape(y, (-1,)))(x),
        lambda x: far.round(x),
    ],
    ids=["reshape", "astype", "broadcast", "variable", "function", "round"],
)
def test_what_shares_a_tensors_memory_does_not_see_a_write(worker, source, look):
    x = SOURCES[source](far.int16)
    earlier = look(x)
    for write in (write_a_row, write_through_a_view, multiply):
        write(x)
    assert (np.all(earlier.numpy() == 1), x[3, 0].item()) == (True, 15)


def test_a_write_to_a_broadcast_tensor_changes_one_element(worker):
    x = far.broadcast_to(far.zeros(3) + 0, (2, 3))
    x[0, 1] = 1
    assert x.tolist() == [[0, 1, 0], [0, 0, 0]]


def test_a_copy_that_another_executor_keeps_does_not_see_a_write(worker):
    x = far.ones(MIB).wait()
    with far.Executor():
        copy = far.reshape(x, (-1, 2)).wait()
    x += 1
    assert (far.max(copy).item(), far.min(x).item()) == (1, 2)


@pytest.mark.parametrize("kind", ["CPU", pytest.param("GPU", marks=NEEDS_GPU)])
def test_a_tensor_that_is_being_sent_does_not_see_a_write(kind, fleet, monkeypatch):
    reached, go_on, to_host = threading.Event(), threading.Event(), Value.__array__

    def held_up(value, *args, **keywords):
        array = to_host(value, *args, **keywords)
        if value.nbytes >= MIB:
            reached.set()
            assert go_on.wait(20)
        return array

    with (
        Server(listen="127.0.0.1:0", backend="torch") as server,
        far.connect([server.target, fleet.worker().address], device=f"/task:0/device:{kind}:0"),
    ):
        x = far.ones(MIB)
        monkeypatch.setattr(Value, "__array__", held_up)
        sent = x.to_device(W1)
        x += 1
        assert (x[0].item(), reached.wait(20)) == (2, True)
        go_on.set()
        assert far.max(sent, axis=0).item() == 1


def test_only_memory_that_nothing_else_can_see_is_written_to():
    def alone(make, **how):
        base = torch.zeros(4, 4, dtype=torch.complex64)
        tensor, _kept = make(base)
        holder = [Value(tensor)]
        del base, tensor
        return is_exclusive(holder, 0, **how)

    assert alone(lambda x: (x, None)) and alone(lambda x: (x.T.detach(), None))
    assert not alone(lambda x: (x.T.detach(), None), ordered=True)
    for keep in (lambda x: x, lambda x: x[1], lambda x: x.detach(), lambda x: x.numpy(), Value):
        assert not alone(lambda x, keep=keep: (x, keep(x)))
    for view in (lambda x: x[0].expand(3, 4), lambda x: x.conj(), lambda x: x.unfold(0, 2, 1), torch.Tensor.to_sparse):
        assert not alone(lambda x, view=view: (view(x).detach(), None))
    assert alone(lambda x: (to_tensor(np.zeros(4), CPU), None))
    assert not alone(lambda x: (to_tensor(array := np.zeros(4), CPU), array))
    assert not alone(lambda x: (to_tensor((array := np.zeros(4))[1:], CPU), array))
    assert not alone(lambda x: (to_tensor(x.numpy(), CPU), x))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:0", marks=NEEDS_GPU)])
@pytest.mark.parametrize(
    ("name", "operands"),
    [
        ("setitem", [9, [0, 3]]),
        ("setitem", [9, 3]),
        ("setitem", [[8, 9], [True, True, True]]),
        ("add_at", [9, [0, -4]]),
        ("pow", [[3, 2, -1]]),
    ],
)
def test_a_write_that_fails_has_written_nothing(device, name, operands):
    inputs = [Value(torch.full((3,), 2, device=device)), *map(np.array, operands)]
    write = TorchBackend(torch.device(device)).inplace(OPS[name], [far.TensorSpec(x.shape, x.dtype) for x in inputs])
    with pytest.raises((errors.OutOfRangeError, ValueError)):
        write(*inputs, **({} if name == "pow" else {"index": (OPERAND,)}))
    assert inputs[0].tensor.tolist() == [2, 2, 2]


# ---- Leaving the device ----

FAULTS = [
    (torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 MiB"), errors.ResourceExhaustedError),
    (RuntimeError("CUDA error: unspecified launch failure"), errors.UnknownError),
]


@contextlib.contextmanager
def stuck(error, shape):
    """Tensors of this shape cannot leave their device."""

    def failing(function):
        def call(tensor, *others):
            if tuple(tensor.shape) == shape:
                raise type(error)(*error.args)
            return function(tensor, *others)

        return call

    with pytest.MonkeyPatch.context() as patch:
        for name in ("_to_numpy", "copy_staged"):
            patch.setattr(values, name, failing(getattr(values, name)))
        yield


@pytest.mark.parametrize("transport", TRANSPORTS)
@pytest.mark.parametrize("kind", ["CPU", pytest.param("GPU", marks=NEEDS_GPU)])
def test_an_error_while_a_tensor_leaves_loses_nothing(fleet, monkeypatch, transport, kind):
    choose_transport(monkeypatch, transport)
    with (
        Server(listen="127.0.0.1:0", backend="torch") as server,
        far.connect([server.target, fleet.worker().address], device=f"/task:0/device:{kind}:0"),
    ):
        for (error, ours), size in itertools.product(FAULTS, (3, 2 * MIB)):
            x, other = far.ones(size), far.ones(5)
            with stuck(error, (size,)):
                with pytest.raises(ours, match="could not be copied from"):
                    x.numpy()
                assert far.sum(x).item() == size
                spared, lost = other.to_device(W1), x.to_device(W1)
                with pytest.raises(ours, match="could not be copied from"):
                    lost.wait()
                far.clear_error()
                assert spared.tolist() == [1] * 5
            assert x.numpy().sum() == x.to_device(W1).numpy().sum() == size


def test_a_tensor_of_any_layout_leaves_in_pieces_that_fit_the_stage(monkeypatch):
    monkeypatch.setattr(values, "_STAGE_BYTES", 4096)
    source = torch.arange(6 * 700 * 5).reshape(6, 700, 5).permute(2, 0, 1)
    target = torch.empty(source.shape, dtype=source.dtype)
    with torch.profiler.profile(profile_memory=True) as profile:
        values.copy_staged(source, target)
    assert torch.equal(source, target)
    assert max(event.cpu_memory_usage for event in profile.events()) == 4096


# ---- A GPU's budget ----


@pytest.fixture(params=["meta", pytest.param("cuda", marks=NEEDS_GPU)])
def serve(request, monkeypatch, cleanup):
    """Starts a worker that has a GPU."""
    if request.param == "meta":
        backend = TorchBackend(META)
        backend.memory = SimpleNamespace(place="meta", size=100 * MIB, release=bool, tidy=bool)
        monkeypatch.setattr("farside_server.backends.devices.offer", lambda *_: [("GPU", 0, backend)])

    def start(**options):
        server = cleanup.enter_context(Server(listen="127.0.0.1:0", backend="torch", **options))
        return server, cleanup.enter_context(far.connect(server.target, asynchronous=False))

    return start


def mebibytes(count, device):
    return far.zeros(count * MIB, dtype=far.uint8, device=device)


def test_the_host_and_a_gpu_each_have_their_own_limit(serve):
    _, context = serve(memory_limit="20MiB", gpu_memory_limit="50MiB")
    kept = [mebibytes(16, W0), mebibytes(40, GPU0)]
    kept[1] += 1
    status = context.worker_status(W0)
    assert (status.live_bytes, status.memory_limit) == (56 * MIB, 20 * MIB + 50 * MIB * len(context.devices("GPU")))
    with pytest.raises(errors.ResourceExhaustedError, match=r"holds 16 MiB.*raise --memory-limit"):
        mebibytes(8, W0)
    for refused in (lambda: mebibytes(16, GPU0), lambda: kept[0].to_device(GPU0)):
        with pytest.raises(errors.ResourceExhaustedError, match=r"GPU .* holds 40 MiB.*raise --gpu-memory-limit"):
            refused()
    with pytest.raises(errors.ResourceExhaustedError, match="raise --memory-limit"):
        kept[1].numpy()
    with pytest.raises(errors.ResourceExhaustedError, match="raise --memory-limit"):
        kept[1].to_device(W0)
    del kept[0]
    kept.append(far.asarray(np.zeros(8 * MIB, np.uint8), device=GPU0))
    eventually(lambda: context.worker_status(W0).live_bytes == 48 * MIB, "the upload to leave the host")


def test_a_gpus_limit_is_nine_tenths_of_it_unless_given_and_never_more_than_all(serve):
    for given, share in ((None, 0.9), ("1000TB", 1)):
        worker = serve(gpu_memory_limit=given)[0]._worker
        memory = worker.devices[1].backend.memory
        assert worker.budget.limits()[memory.place] == int(memory.size * share)


def test_what_a_gpu_device_keeps_on_the_host_counts_there(serve):
    serve(memory_limit="20MiB")
    kept = []
    with pytest.raises(errors.ResourceExhaustedError, match="raise --memory-limit"):
        while len(kept) < 5:
            kept.append(far.zeros(2 * MIB, dtype=far.uint32, device=GPU0))
    assert len(kept) == 3


def abandon(server, device, count):
    """Leave the worker with the tensor of a client that has been killed."""
    program = (
        f"import os, farside as far; far.connect('{server.target}', keep_alive=600)\n"
        f"x = far.zeros({count * MIB}, dtype=far.uint8, device='{device}').wait(); os._exit(0)"
    )
    subprocess.run([sys.executable, "-c", program], check=True)
    eventually(lambda: server._worker.status().clients == 1, "the worker to lose touch")


def test_a_full_gpu_evicts_only_the_dead_clients_that_use_it(serve):
    server, context = serve(gpu_memory_limit="50MiB")
    abandon(server, W0, 3)
    abandon(server, GPU0, 40)
    kept = mebibytes(20, GPU0)
    assert context.worker_status(W0).live_bytes == kept.size + 3 * MIB


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:0", marks=NEEDS_GPU)])
def test_values_pass_between_a_workers_numpy_and_torch_devices(monkeypatch, device):
    monkeypatch.setattr(
        "farside_server.backends.devices.offer", lambda *_: [("GPU", 0, TorchBackend(torch.device(device)))]
    )

    @far.function
    def there_and_back(x):
        with far.device(GPU0):
            y = x * 2
        with far.device(W0):
            return y + 1

    with Server(listen="127.0.0.1:0", backend="torch") as server, far.connect(server.target):
        for size in (3, MIB):
            x = far.ones(size, device=W0)
            moved = x.to_device(GPU0)
            moved += 1
            back = moved.to_device(W0)
            moved += 1
            back *= 5
            assert [far.mean(y).item() for y in (x, moved, back, there_and_back(x))] == [1, 3, 10, 3]
            with far.ParallelDevice([W0, GPU0]) as both:
                total = far.all_reduce(both.pack([x, moved]))
            assert [part.numpy().mean() for part in both.unpack(total)] == [4, 4]


@pytest.mark.cuda
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="fewer than two GPUs")
def test_a_copy_between_two_gpus_needs_no_room_on_the_host():
    with Server(listen="127.0.0.1:0", backend="torch", memory_limit="8MiB") as server, far.connect(server.target):
        x = far.cumulative_sum(far.ones((2048, 2048), device=GPU0), axis=0)
        with stuck(RuntimeError("it went through the host"), x.shape):
            assert far.sum(x.T.to_device(GPU1)[:, -1]).item() == 2048 * 2048


def test_a_value_from_another_gpu_is_copied_from_device_to_device(monkeypatch):
    asked, spec = [], far.TensorSpec((MIB,), far.float32)
    monkeypatch.setattr(cuda, "_linalg_is_loaded", True)
    monkeypatch.setattr(torch.Tensor, "to", lambda tensor, device: asked.append((tensor.device, device)) or tensor[:])
    backend = TorchBackend(torch.device("cuda:1"))
    env = SimpleNamespace(receive=lambda *_: backend.accept(Value(torch.empty(MIB, device=META))))
    backend.bind(RECEIVE, [], {"shape": spec.shape, "dtype": spec.dtype}, [spec], False)(env)
    assert asked == [(META, backend.device)]


# ---- Running out of memory ----


@pytest.fixture
def cramped(monkeypatch, cleanup):
    """A worker whose device, unknown to its budget, cannot run `sin` or `add` while it holds over 20 MiB."""
    server = cleanup.enter_context(Server(listen="127.0.0.1:0", backend="torch", memory_limit="1GiB"))
    state = SimpleNamespace(server=server, wanted="2.00 MiB")

    def failing(function):
        def kernel(*tensors):
            if server._worker.budget.live_bytes() > 20 * MIB:
                raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {state.wanted}. GPU 0 has ...")
            return function(*tensors)

        return kernel

    for name in ("sin", "add"):
        entry = KERNELS[name]
        monkeypatch.setitem(
            KERNELS, name, dataclasses.replace(entry, function=failing(entry.function), inplace=failing(entry.inplace))
        )
    state.context = cleanup.enter_context(far.connect(server.target, device=W0))
    return state


def test_a_kernel_that_runs_out_of_memory_evicts_a_dead_client_and_nothing_runs_twice(cramped):
    calls, total = far.Variable(far.zeros(())), far.Variable(far.zeros(4))

    @far.function
    def step():
        calls.assign_sub(1.0)
        total.assign_add(1.0)

    far.wait()
    abandon(cramped.server, W0, 30)
    step()
    assert (calls.item(), total.tolist(), len(cramped.server._worker.sessions())) == (-1, [1] * 4, 1)


def test_a_kernel_that_runs_out_of_memory_has_kept_copies_given_up(cramped):
    source = mebibytes(30, "/job:localhost")
    with far.device(W0):
        assert far.max(source).item() == 0
    assert cramped.context.worker_status(W0).live_bytes >= 30 * MIB
    with far.device(W0):
        assert (far.sin(far.zeros(2)).tolist(), far.max(source).item()) == ([0, 0], 0)


def test_a_kernel_that_cannot_run_twice_fails_once_and_leaves_room_for_the_next_try(cramped):
    abandon(cramped.server, W0, 30)
    worker, calls = cramped.server._worker, []
    backend = TorchBackend(CPU).retrying(lambda attempt: worker.budget.retry(attempt, b""))
    kernel = backend.guarded(OPS["sin"], [], lambda x: calls.append(x) or KERNELS["sin"].function(x), repeatable=False)
    with pytest.raises(errors.ResourceExhaustedError):
        kernel(torch.zeros(1))
    assert (len(calls), kernel(torch.zeros(1)).item()) == (1, 0)


def test_an_op_that_runs_out_of_memory_waits_for_a_send_to_free_some(cramped):
    budget, waiting = cramped.server._worker.budget, threading.Event()
    budget.outflow.add(item := Item(1, 1, 0, Value(torch.empty(30 * MIB, dtype=torch.uint8)), None))
    budget.hold(item.value)
    backend = TorchBackend(CPU).retrying(lambda attempt: budget.retry(attempt, b"", waiting.set))
    thread = in_thread(lambda: backend.guarded(OPS["sin"], [], KERNELS["sin"].function)(torch.zeros(1)))
    assert waiting.wait(20)
    budget.outflow.done([item])
    assert thread.result().item() == 0


def test_a_write_that_runs_out_of_memory_can_be_undone(cramped):
    x = far.ones(30 * MIB, dtype=far.uint8).wait()
    x += 1
    with pytest.raises(errors.ResourceExhaustedError):
        x.wait()
    far.clear_error()
    far.restore(x)
    assert (far.min(x).item(), far.max(x).item()) == (1, 1)


def test_a_request_that_could_never_fit_evicts_nobody(cramped):
    abandon(cramped.server, W0, 30)
    cramped.wanted = "512.00 GiB"
    with pytest.raises(errors.ResourceExhaustedError, match=r"512\.00 GiB"):
        far.sin(far.zeros(2)).wait()
    far.clear_error()
    assert len(cramped.server._worker.sessions()) == 2


def test_with_nothing_to_evict_the_op_fails_and_keeps_no_hold_on_its_inputs(cramped, cleanup):
    x, total = mebibytes(30, W0), far.Variable(far.ones(4))
    gc.disable()
    cleanup.callback(gc.enable)
    for fail in (lambda: far.sin(x[::2]), lambda: total.assign_add(1.0)):
        with pytest.raises(errors.ResourceExhaustedError, match="out of memory"):
            fail()
            far.wait()
        far.clear_error()
    x = None
    eventually(lambda: cramped.context.worker_status(W0).live_bytes < MIB, "the input to be freed")
    assert total.tolist() == [1] * 4


@pytest.mark.cuda
@pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
def test_cuda_running_out_of_memory_evicts_a_dead_client(cleanup):
    torch.cuda.empty_cache()
    room = torch.cuda.memory_reserved(0) + 800 * MIB
    torch.cuda.set_per_process_memory_fraction(room / torch.cuda.get_device_properties(0).total_memory, 0)
    cleanup.callback(torch.cuda.set_per_process_memory_fraction, 1.0, 0)
    with Server(listen="127.0.0.1:0", backend="torch") as server, far.connect(server.target):
        abandon(server, GPU0, 500)
        assert mebibytes(500, GPU0).wait().size == server._worker.status().live_bytes


@pytest.mark.cuda
@pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
def test_what_is_freed_on_a_gpu_goes_back_to_the_driver():
    with Server(listen="127.0.0.1:0", backend="torch") as server, far.connect(server.target):
        x = mebibytes(500, GPU0).wait()
        held = torch.cuda.memory_reserved(0)
        del x
        far.wait()
        eventually(lambda: torch.cuda.memory_reserved(0) <= held - 500 * MIB, "torch's cache to be emptied", 30)


def test_torchs_cache_is_emptied_once_it_lies_idle(monkeypatch):
    stats, emptied = {}, []

    def after(reserved, live, turnover):
        stats["reserved_bytes.all.current"], stats["allocated_bytes.all.current"] = reserved, live
        stats["allocated_bytes.all.allocated"] = turnover
        emptied.clear()
        memory.tidy()
        return bool(emptied)

    monkeypatch.setattr(cuda, "_LINGER_SECONDS", 0)
    monkeypatch.setattr(torch.cuda, "memory_stats", lambda device: stats)
    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    monkeypatch.setattr(torch.cuda, "empty_cache", lambda: emptied.append(True))
    memory = cuda.CudaMemory(torch.device("cuda:0"))
    memory.release()
    assert not emptied, "a GPU that was never used is left alone"
    assert not after(1000, 100, 1000) and not after(1000, 100, 3000), "the cache is in use"
    assert after(1000, 100, 3010)
    assert not after(1000, 100, 3020), "what could not be released then cannot be now"
    assert after(1000, 50, 3020)


def test_the_worker_has_a_gpus_memory_released_when_a_client_leaves(monkeypatch):
    backend, released, tidied = TorchBackend(META), threading.Event(), threading.Event()
    backend.memory = SimpleNamespace(place="meta", size=MIB, release=released.set, tidy=tidied.set)
    monkeypatch.setattr("farside_server.backends.devices.offer", lambda *_: [("GPU", 0, backend)])
    with Server(listen="127.0.0.1:0", backend="torch") as server:
        with far.connect(server.target):
            assert tidied.wait(20) and not released.is_set()
        assert released.wait(20)
