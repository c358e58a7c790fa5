"""Workers that a test can kill or freeze, a proxy that it can cut, and waiting for a condition."""

import contextlib
import os
import re
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import Future
from pathlib import Path

import numpy as np
import psutil

import farside as far
from farside.transport.grpc.probe import probe
from farside_protos import insight_pb2

W0 = "/job:worker/replica:0/task:0/device:CPU:0"
W1 = "/job:worker/replica:0/task:1/device:CPU:0"

ONE_HOST, DATA_PORT, GRPC = "one host", "data port", "gRPC"
TRANSPORTS = {
    ONE_HOST: {"FARSIDE_SHARED_MEMORY": "1", "FARSIDE_DATA_PORT": "0"},
    DATA_PORT: {"FARSIDE_SHARED_MEMORY": "0", "FARSIDE_DATA_PORT": "0"},
    GRPC: {"FARSIDE_SHARED_MEMORY": "0", "FARSIDE_DATA_PORT": "off"},
}


def eventually(condition, what, timeout=20):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what() if callable(what) else what}"
        time.sleep(0.005)
    return result


def choose_transport(monkeypatch, transport):
    """For this process and those that it starts."""
    for name, value in TRANSPORTS[transport].items():
        monkeypatch.setenv(name, value)


def describe(context, address):
    """What a worker says to `farside status`, when it is asked with this context's credentials."""
    dialer = context._state.membership._dialer.with_heartbeat(20)
    return insight_pb2.Description.FromString(probe(dialer, address))


def paths(context, address):
    """The worker's paths by their other ends: its clients' labels, and the tasks that it has sent to."""
    return {path.other: path for path in describe(context, address).paths}


def bytes_received(context, addresses):
    """By the client and these workers together."""
    return context.traffic().bytes_received + sum(describe(context, address).bytes_received for address in addresses)


def await_transport(context, addresses, transport):
    """Wait until these workers say that all their clients are on it. A session begins on gRPC."""

    def found():
        for worker in context._state.roster.workers:
            context.worker_status(worker.task)  # a session moves with its next message
        every = [path for address in addresses for path in paths(context, address).values()]
        return [path for path in every if path.other.startswith("client")]

    def settled():
        clients = found()
        return clients and all(path.name == transport and (path.reason or transport == ONE_HOST) for path in clients)

    eventually(settled, lambda: f"every client to be on {transport}: {found()}")


class in_thread:
    """Runs a function on a new thread. `result` gives what it returned once the thread has ended."""

    def __init__(self, function):
        self._future = Future()
        self._thread = threading.Thread(target=self._run, args=(function,), daemon=True)
        self._thread.start()

    def _run(self, function):
        try:
            self._future.set_result(function())
        except BaseException as error:
            self._future.set_exception(error)

    def done(self):
        return self._future.done()

    def result(self, timeout=40):
        self._thread.join(timeout)
        return self._future.result(0)


def reserve(host, port):
    """A socket that refuses connections. A server may still ask for its port, but one that asks for any gets another.

    Tests run side by side, and another's worker must not turn up at an address that should be silent.
    """
    holder = socket.socket()
    try:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind((host, int(port)))
    except OSError:
        holder.close()
        raise
    return holder


class WorkerProcess:
    """A `farside worker` that also has the ops of `gated_ops`."""

    program = "import support.gated_ops; from farside_server.cli import main; main()"

    def __init__(self, arguments, log, env):
        self.arguments, self.log, self.env = list(arguments), log, env
        self.address = "127.0.0.1:0"
        self._reserved = contextlib.ExitStack()
        self.spawn()

    def spawn(self):
        named = {"--listen", "--server-def", "--cluster"} & set(self.arguments) or "TF_CONFIG" in self.env
        listen = [] if named else ["--listen", self.address]
        env = {**os.environ, "PYTHONPATH": str(Path(__file__).parents[1]), "OPENBLAS_NUM_THREADS": "1", **self.env}
        with self.log.open("a") as log:
            self.process = subprocess.Popen(
                [sys.executable, "-c", self.program, "worker", *listen, *self.arguments],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
                env=env,
            )

    def ready(self):
        with self.process.stdout:
            line = self.process.stdout.readline()
        assert "listening on" in line, self.log.read_text()
        self.address = line.split()[-1]
        return self

    @property
    def data_address(self):
        """That of its data port, or None."""
        pattern = r"the data port is (\S+)|there is no data port"
        return eventually(lambda: re.findall(pattern, self.log.read_text()), "the worker's log")[-1] or None

    def restart(self):
        self.kill()
        self.spawn()
        return self.ready()

    def kill(self):
        self.process.kill()
        self.process.wait()
        with contextlib.suppress(OSError):  # the test may have put another server there
            self._reserved.enter_context(reserve(*self.address.rsplit(":", 1)))

    def close(self):
        with self._reserved:
            self.kill()

    def freeze(self):
        self.process.send_signal(signal.SIGSTOP)
        eventually(lambda: psutil.Process(self.process.pid).status() == psutil.STATUS_STOPPED, "the worker to stop")

    def thaw(self):
        self.process.send_signal(signal.SIGCONT)

    def resident(self):
        return psutil.Process(self.process.pid).memory_info().rss

    def peak(self):
        """The largest that its resident size has been."""
        return int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{self.process.pid}/status").read_text())[1]) << 10


class Fleet:
    def __init__(self, folder):
        self.folder = folder
        self.transport = None  # if set, `connect` waits until the workers say that the client is on it
        self._cleanup = contextlib.ExitStack()
        self._contexts = []
        self._count = 0

    def workers(self, count, *arguments, **env):
        started = []
        for _ in range(count):
            self._count += 1
            started.append(WorkerProcess(map(str, arguments), self.folder / f"worker{self._count}.log", env))
            self._cleanup.callback(started[-1].close)
        return [worker.ready() for worker in started]

    def worker(self, *arguments, **env):
        return self.workers(1, *arguments, **env)[0]

    def free_address(self):
        """Where nothing listens until this test starts something."""
        return "{}:{}".format(*self._cleanup.enter_context(reserve("127.0.0.1", 0)).getsockname())

    def proxy(self, target, same_port=False):
        proxy = Proxy(target.address, same_port)
        self._cleanup.callback(proxy.close)
        return proxy

    def link(self, worker):
        link = Link(worker, self.transport)
        self._cleanup.callback(link.close)
        return link

    def connect(self, *targets, **options):
        self._contexts.append(far.connect([target.address for target in targets], **options))
        if self.transport is not None:
            addresses = [getattr(target, "worker", target).address for target in targets]
            await_transport(self._contexts[-1], addresses, self.transport)
        return self._contexts[-1]

    def close(self):
        with self._cleanup, contextlib.ExitStack() as stack:
            for context in self._contexts:
                stack.callback(context.close, timeout=20)


class Link:
    """Proxies in front of both ports of a worker, on its own port numbers, so that callers keep their transport.

    On one host a session's messages and the largest tensors pass neither, but they stop when their gRPC call does.
    """

    def __init__(self, worker, transport):
        self.worker, self.transport = worker, transport
        self.grpc = Proxy(worker.address, same_port=True)
        self.data = worker.data_address and Proxy(worker.data_address, same_port=True)
        self.address = self.grpc.address
        self.proxies = [proxy for proxy in (self.grpc, self.data) if proxy]
        self.messages = self.data if transport == DATA_PORT else self.grpc  # what a session depends on
        self.tensors = self.grpc if transport == GRPC else self.data  # what a transfer of `largest` bytes crosses
        self.largest = (7 if transport == ONE_HOST else 24) << 20

    def warm(self, source=None, target=W0):
        """Make transfers until a connection is ready for the next: downloads from `target`, or copies to it."""
        x = far.ones(300_000, dtype=np.uint8, device=source or target)

        def crosses():
            before = self.tensors.carried
            x.to_device(target).wait() if source else x.numpy()
            return self.tensors.carried >= before + x.size

        eventually(crosses, f"a transfer on {self.transport}")

    def go_down(self):
        for proxy in self.proxies:
            proxy.accepting = False
        for proxy in self.proxies:
            proxy.cut()

    def come_back(self):
        for proxy in self.proxies:
            proxy.accepting = True

    def close(self):
        for proxy in self.proxies:
            proxy.close()


class Proxy:
    """A TCP proxy on loopback that can cut its connections, now or after some bytes, or swallow what they carry."""

    def __init__(self, target, same_port=False):
        self.cut_every = None  # bytes that a connection may carry in either direction
        self.cuts = 0
        self.carried = 0
        self.connections = 0
        self.accepting = True  # if not, new connections are closed at once
        self.flowing = threading.Event()
        self.flowing.set()
        self.stall_at = None  # stop flowing once this many bytes have been carried
        self.hold_after = None  # bytes in one direction after which a connection waits for `release`, while others flow
        self.held = []
        self.recorded = None  # if a list, it gets all that passes in each direction of each new connection
        self._released = threading.Event()
        host, port = target.rsplit(":", 1)
        self._target = (host, int(port))
        self._listener = socket.create_server(("127.0.0.2", int(port)) if same_port else ("127.0.0.1", 0))
        self.address = "{}:{}".format(*self._listener.getsockname())
        self._sockets = set()
        self._swallowed = set()
        self._threads = [threading.Thread(target=self._accept)]
        self._threads[0].start()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                near, _ = self._listener.accept()
                self.connections += 1
                try:
                    if not self.accepting:
                        raise OSError
                    far_end = socket.create_connection(self._target)
                except OSError:
                    near.close()
                    continue
                self._sockets |= {near, far_end}
                for pair in ((near, far_end), (far_end, near)):
                    pair[0].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    self._threads.append(threading.Thread(target=self._pump, args=pair))
                    self._threads[-1].start()

    def _pump(self, source, sink):
        carried, record = 0, None
        if self.recorded is not None:
            self.recorded.append(record := bytearray())
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 18):
                if record is not None:
                    record += data
                if (hold_after := self.hold_after) is not None and carried + len(data) > hold_after:
                    self.held.append(source)
                    self._released.wait()
                if self.stall_at is not None and self.carried >= self.stall_at:
                    self.stall_at = None
                    self.flowing.clear()
                self.flowing.wait()
                if source in self._swallowed:
                    continue
                limit = self.cut_every
                if limit is not None and carried + len(data) > limit:
                    sink.sendall(data[: max(0, limit - carried)])
                    self.cuts += 1
                    break
                carried += len(data)
                self.carried += len(data)  # first, so that whoever has the bytes finds them counted
                sink.sendall(data)
        for end in (source, sink):
            with contextlib.suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)
        with contextlib.suppress(OSError):
            while source.recv(1 << 18):
                pass  # a sender that faces a full window would not learn of the cut

    def release(self):
        self.hold_after = None
        self._released.set()

    def swallow(self, *, replies=True):
        """Drop what the present connections carry, without closing them. New ones work."""
        port = self._listener.getsockname()
        self._swallowed = {end for end in list(self._sockets) if replies or end.getsockname() == port}

    def cut(self):
        self.cuts += 1
        for end in list(self._sockets):
            with contextlib.suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)

    def close(self):
        with contextlib.suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._threads[0].join()
        self._listener.close()
        self.cut()  # first, or what was held back could still arrive
        self.flowing.set()
        self.release()
        for thread in self._threads:
            thread.join()
        for end in self._sockets:
            end.close()
