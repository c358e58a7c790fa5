"""An executor whose workers have no connection. A test issues ops, and hands in what the workers would say."""

from types import SimpleNamespace

import numpy as np

from farside import errors
from farside.core.waiting import Deadline
from farside.core.wire.codec import encode_failure
from farside.ops.state import RECEIVE
from farside.ops.table import OPS
from farside.runtime.call import Call
from farside.runtime.devices import DeviceSet
from farside.runtime.dispatch.instructions import append
from farside.runtime.execution.pool import ExecutorPool
from farside.runtime.handles import LocalHandle
from farside.runtime.workers.device import RemoteDevice
from farside.runtime.workers.roster import Roster
from farside.runtime.workers.worker import RemoteWorker
from farside_protos import worker_pb2 as pb

NO_WAIT = Deadline(0)


def _ignore(*arguments):
    pass


class Offline:
    """Devices `a` and `b` share a worker, and `c` has another. A wait that would block raises at once."""

    def __init__(self, asynchronous=True):
        context, roster = DeviceSet("silent"), Roster()
        self.lifetime = context.lifetime
        self.lifetime.operation_timeout = 0
        self.executor = ExecutorPool(self.lifetime, roster).take(self, asynchronous)
        listener = SimpleNamespace(on_new_session=_ignore, on_status=_ignore, on_outage=self.executor.on_worker_lost)
        transfers = SimpleNamespace(abort=_ignore)
        roster.workers = first, second = tuple(
            RemoteWorker("job", task, f"host:{task}", self.lifetime, transfers, listener) for task in range(2)
        )
        for worker in roster.workers:
            worker.on_welcome(pb.Welcome())
        self.devices = self.a, self.b, self.c = tuple(
            RemoteDevice(f"{worker.task}/device:CPU:{index}", context, worker, index)
            for worker, index in [(first, 0), (first, 1), (second, 0)]
        )
        context.replace_devices(self.devices)

    def issue(self, device, *, load=0, writes=()):
        """The handle of a new op. Ids count from 1."""
        return self._append(device, Call(OPS["negative"], (LocalHandle(np.ones(1)),), {}, writes=writes), load)

    def receive(self, device):
        return self._append(device, Call(RECEIVE, (), {"shape": (1,), "dtype": np.dtype(float)}), 0)

    def _append(self, device, call, load):
        return append(self.executor, self.executor.epoch_for(device), call, call.inputs, load)[0]

    def failure(self, device, op_id, executor=0):
        error = errors.InvalidArgumentError(f"op {op_id} failed")
        return encode_failure(error, device=device.name, executor=executor, op_id=op_id)

    def report(self, device, done, **fields):
        """A worker's `Progress`, by default on the present epoch. With `good`, it says that the queue has halted."""
        epoch, worker = self.executor.epochs[device], device.worker
        defaults = {"queue": epoch.queue.id, "epoch": epoch.number, "halted": "good" in fields}
        if fields.get("failed"):
            defaults["failure"] = self.failure(device, fields["failed"])
        progress = pb.Progress(done=done, **defaults | fields)
        worker.on_message(pb.WorkerMessage(number=worker.session.received + 1, progress=[progress]))

    def orders(self, device, kind):
        """The controls of one kind that have been queued for a device in its worker's present session."""
        queue = self.executor.epochs[device].queue
        orders = [getattr(control, kind) for control in device.worker.session.controls if control.HasField(kind)]
        return [order for order in orders if order.queue == queue.id]

    def clear(self):
        return self.executor.clear(NO_WAIT)


def fates(*handles):
    return " ".join(handle.debug_info().state for handle in handles)
