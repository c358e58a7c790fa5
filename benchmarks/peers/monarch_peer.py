"""Monarch's actors and its tensor engine. Small ops only. Run as a module, this is a host that is dialled over TCP."""

from __future__ import annotations

import functools
import subprocess
import sys
from typing import Any

import monarch
import numpy as np
from monarch import actor

from benchmarks.peers import STEP, ZERO, Forms
from benchmarks.peers.shelf import Shelf
from benchmarks.tools.ports import free_addresses

_endpoint = actor.endpoint(instrument=False)


class _Worker(actor.Actor):
    def __init__(self) -> None:
        self._shelf = Shelf(ZERO, STEP)

    @_endpoint
    def call(self, method: str) -> Any:
        return getattr(self._shelf, method)()


class _AsyncWorker(actor.Actor):
    def __init__(self) -> None:
        self._shelf = Shelf(ZERO, STEP)

    @_endpoint
    async def call(self, method: str) -> Any:
        return getattr(self._shelf, method)()


class Monarch:
    def __init__(self, tcp: bool = False) -> None:
        self._hosts: list[subprocess.Popen[bytes]] = []
        host = self._dial_host() if tcp else actor.this_host()
        # Each is a mesh of its own, because the tensor engine runs an op on every process of its mesh.
        self._processes = [host.spawn_procs({"workers": 1}) for _ in range(2)]
        first, second = self._processes
        self._calls = {
            "actor": first.spawn("plain", _Worker).call,
            "async actor": first.spawn("async", _AsyncWorker).call,
        }
        self._second = second.spawn("plain", _Worker).call

    def worker_pids(self) -> list[int]:
        return [call.call_one("pid").get() for call in (self._calls["actor"], self._second)]

    def chains(self) -> Forms:
        ways = {"broadcast": _chain_of_broadcasts, "send": _chain_of_sends, "call_one": _chain_of_calls}
        return {**self._on_each_actor(ways), "tensor engine": self._chain_of_tensors}

    def round_trips(self) -> Forms:
        ways = {
            "call_one": lambda call, count: [call.call_one("one_sum").get() for _ in range(count)],
            "call_one, as bytes": lambda call, count: [_array(call.call_one("one_sum_bytes")) for _ in range(count)],
            "choose, as bytes": lambda call, count: [_array(call.choose("one_sum_bytes")) for _ in range(count)],
        }
        return {**self._on_each_actor(ways), "tensor engine": self._round_trips_of_tensors}

    def close(self) -> None:
        actor.shutdown_context().get()
        for host in self._hosts:
            host.kill()
            host.wait()

    def _dial_host(self) -> Any:
        """The processes of `this_host()` are reached by Unix sockets even with TCP enabled, so this starts another."""
        actor.enable_transport(actor.ChannelTransport.TcpWithLocalhost)
        address = f"tcp://{free_addresses(1)[0]}"
        self._hosts.append(subprocess.Popen([sys.executable, "-m", __name__, address]))
        return actor.attach_to_workers(ca="trust_all_connections", workers=[address])

    def _on_each_actor(self, ways: dict[str, Any]) -> Forms:
        return {
            f"{kind}, {name}": functools.partial(way, call)
            for kind, call in self._calls.items()
            for name, way in ways.items()
        }

    @functools.cached_property
    def _tensors(self) -> tuple[Any, Any]:
        """They are on the second worker, so that the engine's threads cost the actors nothing."""
        import torch

        with self._processes[1].activate():
            return torch.zeros(len(ZERO)), torch.tensor(STEP.tolist())

    def _chain_of_tensors(self, count: int) -> Any:
        x, step = self._tensors
        with self._processes[1].activate():
            for _ in range(count):
                x = x + step
            total = monarch.fetch_shard(x).result()
        return total.numpy()

    def _round_trips_of_tensors(self, count: int) -> Any:
        zero, step = self._tensors
        with self._processes[1].activate():
            sums = [monarch.fetch_shard(zero + step).result() for _ in range(count)]
        return [each.numpy() for each in sums]


def _array(future: Any) -> Any:
    return np.frombuffer(future.get(), STEP.dtype)


def _chain_of_broadcasts(call: Any, count: int) -> Any:
    call.call_one("reset").get()
    for _ in range(count):
        call.broadcast("advance")
    return call.call_one("held").get()


def _chain_of_sends(call: Any, count: int) -> Any:
    call.choose("reset").get()
    for _ in range(count):
        actor.send(call, ("advance",), {}, selection="choose")
    return call.choose("held").get()


def _chain_of_calls(call: Any, count: int) -> Any:
    call.call_one("reset").get()
    for future in [call.call_one("advance") for _ in range(count)]:
        future.get()
    return call.call_one("held").get()


start = Monarch


def start_tcp() -> Monarch:
    return Monarch(tcp=True)


if __name__ == "__main__":
    actor.run_worker_loop_forever(ca="trust_all_connections", address=sys.argv[1])
