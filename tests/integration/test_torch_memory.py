"""What the torch back end counts, and when it writes in place."""

import numpy as np
import pytest
import torch
from support.harness import eventually

import farside as far
from farside_server import Server
from farside_server.backends.torch.values import Value, to_tensor
from farside_server.execution.ledger import Ledger

MIB = 1 << 20
CPU = torch.device("cpu")
NEEDS_GPU = [pytest.mark.cuda, pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")]


@pytest.fixture(params=["CPU", pytest.param("GPU", marks=NEEDS_GPU)])
def worker(request):
    """A worker in this process, with the default device on it."""
    with (
        Server(listen="127.0.0.1:0", backend="torch") as server,
        far.connect(server.target, device=f"/task:0/device:{request.param}:0"),
    ):
        yield server._worker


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
