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

import psutil

import farside as far

W0 = "/job:worker/replica:0/task:0/device:CPU:0"
W1 = "/job:worker/replica:0/task:1/device:CPU:0"


def eventually(condition, what, timeout=20):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what() if callable(what) else what}"
        time.sleep(0.005)
    return result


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

    def connect(self, *targets, **options):
        self._contexts.append(far.connect([target.address for target in targets], **options))
        return self._contexts[-1]

    def close(self):
        with self._cleanup, contextlib.ExitStack() as stack:
            for context in self._contexts:
                stack.callback(context.close, timeout=20)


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
        carried = 0
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 18):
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

    def swallow(self):
        """Drop all that the present connections carry, without closing them. New ones work."""
        self._swallowed = set(self._sockets)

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
        self.flowing.set()
        self.cut()
        for thread in self._threads:
            thread.join()
        for end in self._sockets:
            end.close()
