"""torch.distributed.rpc on TensorPipe. Run as a module, this is a worker."""

from __future__ import annotations

import os
import subprocess
import sys
import threading
from typing import Any

from benchmarks.peers import STEP, ZERO, Array, Forms
from benchmarks.peers.shelf import Shelf
from benchmarks.tools.ports import free_addresses

W0, W1 = WORKERS = ("rank1", "rank2")
# Imported after the workers are started, so that the three slow imports overlap.
torch: Any = None
rpc: Any = None
_shelf: Shelf
_lock = threading.Lock()  # calls run on a pool of threads


def _join(rank: int, address: str, tcp: bool) -> None:
    global torch, rpc, _shelf
    os.environ.update(TP_SOCKET_IFNAME="lo", GLOO_SOCKET_IFNAME="lo")
    import torch
    from torch.distributed import rpc

    _shelf = Shelf(torch.from_numpy(ZERO), torch.from_numpy(STEP))
    only_tcp = {"_transports": ["uv"], "_channels": ["mpt_uv", "basic"]} if tcp else {}
    options = rpc.TensorPipeRpcBackendOptions(init_method=f"tcp://{address}", **only_tcp)
    rpc.init_rpc(f"rank{rank}", rank=rank, world_size=3, rpc_backend_options=options)


def _call(method: str, *arguments: Any) -> Any:
    with _lock:
        return getattr(_shelf, method)(*arguments)


def _add_references(x: Any, step: Any) -> Any:
    return x.local_value() + step.local_value()


def _send_across() -> None:
    _ask(W1, "hold", _shelf.held())


def _ask(worker: str, method: str, *arguments: Any) -> Any:
    return rpc.rpc_sync(worker, _call, (method, *arguments))


class Torch:
    def __init__(self, tcp: bool = False) -> None:
        (address,) = free_addresses(1)
        command = [sys.executable, "-m", __name__]
        self._workers = [subprocess.Popen([*command, str(rank), address, str(int(tcp))]) for rank in (1, 2)]
        _join(0, address, tcp)

    def worker_pids(self) -> list[int]:
        return [_ask(worker, "pid") for worker in WORKERS]

    def chains(self) -> Forms:
        return {"rpc_async, sum kept on the worker": self._chain_of_calls, "RRefs": self._chain_of_references}

    def round_trips(self) -> Forms:
        return {"rpc_sync": lambda count: [_ask(W0, "one_sum").numpy() for _ in range(count)]}

    def upload(self, array: Array) -> None:
        _ask(W0, "hold", torch.from_numpy(array))

    def plus_one(self, handle: None, worker: int) -> None:
        _ask(WORKERS[worker], "hold_plus_one")

    def across(self, handle: None) -> None:
        rpc.rpc_sync(W0, _send_across)

    def download(self, handle: None) -> Array:
        array: Array = _ask(W1, "held").numpy()
        return array

    def close(self) -> None:
        rpc.shutdown()
        for worker in self._workers:
            worker.wait()

    def _chain_of_calls(self, count: int) -> Any:
        _ask(W0, "reset")
        torch.futures.wait_all([rpc.rpc_async(W0, _call, ("advance",)) for _ in range(count)])
        return _ask(W0, "held").numpy()

    def _chain_of_references(self, count: int) -> Any:
        x, step = (rpc.remote(W0, torch.clone, (torch.from_numpy(array),)) for array in (ZERO, STEP))
        for _ in range(count):
            x = rpc.remote(W0, _add_references, (x, step))
        return x.to_here().numpy()


start = Torch


def start_tcp() -> Torch:
    return Torch(tcp=True)


if __name__ == "__main__":
    from benchmarks.peers import torch_peer  # the client's calls name this module, and not __main__

    torch_peer._join(int(sys.argv[1]), sys.argv[2], sys.argv[3] == "1")
    torch_peer.rpc.shutdown()
