"""Issuing an op to one device of a worker."""

from __future__ import annotations

from collections.abc import Collection

from farside.core.dtypes import DType
from farside.core.errors import DeadlineExceededError, FarsideError, UnavailableError
from farside.ops.table import Op
from farside.runtime.call import Call
from farside.runtime.context.executor import executor_for
from farside.runtime.context.state import context_of
from farside.runtime.dispatch.copies import bring
from farside.runtime.dispatch.instructions import Retry, append
from farside.runtime.execution.executor_state import ExecutorState
from farside.runtime.handles import Handle
from farside.runtime.scopes import SCOPE, THREAD, Scope
from farside.runtime.workers.device import RemoteDevice


def _issue(call: Call, device: RemoteDevice, executor: ExecutorState, scope: Scope) -> tuple[Handle, ...]:
    while True:
        epoch = executor.epoch_for(device)
        try:
            inputs, load = bring(call, executor, epoch, scope)
            outputs = append(executor, epoch, call, inputs, load)
        except Retry:
            continue
        opened = epoch.scope is scope.token and epoch.thread is THREAD.token
        if not opened and executor.asynchronous and (scope.device is None or scope.device is device):
            with executor.sequencer.lock:
                if executor.accepts(epoch) and not scope.interceptors:
                    epoch.scope, epoch.thread = scope.token, THREAD.token
        return outputs


def run_remotely(call: Call, device: RemoteDevice, scope: Scope) -> tuple[Handle, ...]:
    executor = executor_for(context_of(device), scope)
    if executor.asynchronous:
        return _issue(call, device, executor, scope)
    device.context.lifetime.check_open()
    with executor.turn:
        outputs = _issue(call, device, executor, scope)
        try:
            executor.finish()
        except (DeadlineExceededError, UnavailableError):
            raise  # the op may yet run, or may have run
        except FarsideError:
            if call.target is not None:
                call.target._h = call.inputs[0]
            raise
        return outputs


def check_able(device: RemoteDevice, ops: Collection[Op], dtypes: Collection[DType]) -> None:
    """Raise unless the device's worker has these, which lie inside the program of an op and not in its signature."""
    if device.worker.abilities.lack(ops, dtypes):
        # A worker that is down may come back as another, so that is the error to give.
        executor_for(context_of(device), SCOPE.get()).epoch_for(device)
        device._check_able(ops, dtypes)
