"""TensorFlow's remote eager runtime on `tf.distribute.Server` processes. Run as a module, this is one of them."""

from __future__ import annotations

import contextlib
import functools
import subprocess
import sys
from collections.abc import Callable, Iterator
from typing import Any

from benchmarks.peers import STEP, ZERO, Array, Forms
from benchmarks.tools.ports import free_addresses

W0, W1 = WORKERS = tuple(f"/job:worker/replica:0/task:{task}/device:CPU:0" for task in range(2))
EXECUTORS = {"asynchronous": True, "synchronous": False}
tf: Any = None  # imported after the workers are started, so that the three slow imports overlap


@contextlib.contextmanager
def on_first_worker(asynchronous: bool) -> Iterator[None]:
    tf.config.experimental.set_synchronous_execution(not asynchronous)
    try:
        with tf.device(W0):
            yield
    finally:
        tf.config.experimental.set_synchronous_execution(True)


class TensorFlow:
    def __init__(self) -> None:
        global tf
        addresses = free_addresses(2)
        command = [sys.executable, "-m", __name__]
        self._workers = [subprocess.Popen([*command, str(task), *addresses]) for task in range(2)]
        import tensorflow as tf
        from tensorflow.python.ops.gen_math_ops import add_v2

        self._add = add_v2  # what + calls in the end, without its Python layers
        tf.config.experimental_connect_to_cluster(tf.train.ClusterSpec({"worker": addresses}))

    def worker_pids(self) -> list[int]:
        return [worker.pid for worker in self._workers]

    def chains(self) -> Forms:
        return self._forms(self._chain)

    def round_trips(self) -> Forms:
        return self._forms(self._round_trips)

    def upload(self, array: Array) -> Any:
        with tf.device("/job:localhost/replica:0/task:0/device:CPU:0"):
            local = tf.experimental.dlpack.from_dlpack(array.__dlpack__())  # spares a copy
        return self._copy(local, W0)

    def plus_one(self, handle: Any, worker: int) -> Any:
        with tf.device(WORKERS[worker]):
            return _ready(handle + 1)

    def across(self, handle: Any) -> Any:
        return self._copy(handle, W1)

    def download(self, handle: Any) -> Array:
        array: Array = handle._numpy()  # `numpy()` is this and one more copy
        return array

    def close(self) -> None:
        for worker in self._workers:
            worker.kill()
            worker.wait()

    def _forms(self, work: Callable[[Any, Any, int], Any]) -> Forms:
        zero, step = self._copy(tf.constant(ZERO), W0), self._copy(tf.constant(STEP), W0)

        def run(asynchronous: bool, count: int) -> Any:
            with on_first_worker(asynchronous):
                return work(zero, step, count)

        return {name: functools.partial(run, asynchronous) for name, asynchronous in EXECUTORS.items()}

    def _chain(self, x: Any, step: Any, count: int) -> Any:
        for _ in range(count):
            x = self._add(x, step)
        return x.numpy()

    def _round_trips(self, x: Any, step: Any, count: int) -> Any:
        return [self._add(x, step).numpy() for _ in range(count)]

    def _copy(self, tensor: Any, device: str) -> Any:
        with tf.device(device):
            return _ready(tf.identity(tensor))


def _ready(tensor: Any) -> Any:
    """Even the synchronous executor returns before a remote op has run."""
    tensor[:1].numpy()
    return tensor


start = TensorFlow

if __name__ == "__main__":
    import tensorflow

    tensorflow.distribute.Server({"worker": sys.argv[2:]}, "worker", int(sys.argv[1]), protocol="grpc").join()
