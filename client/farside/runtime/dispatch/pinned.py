"""Issuing ops on resources, which change in place and so cannot follow an op to another queue.

Every thread issues them to one executor, whatever its scopes say, and no interceptor sees them.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from types import FrameType
from typing import Any

from farside.runtime.call import Call
from farside.runtime.context.executor import Executor, executor_for
from farside.runtime.context.state import ContextState
from farside.runtime.dispatch.instructions import definition_for
from farside.runtime.dispatch.issue import run_remotely
from farside.runtime.execution.epoch import Epoch
from farside.runtime.execution.remote_handle import RemoteHandle
from farside.runtime.scopes import Scope
from farside.runtime.workers.device import RemoteDevice

_LIGHT_BYTES = 128  # An instruction that carries more has to count against the bound on bytes in flight.
_make = RemoteHandle.make


class Pinned:
    """The executor that is current in a scope, held for all threads."""

    def __init__(self, context: ContextState, scope: Scope) -> None:
        self._context = context
        self._state = executor_for(context, scope)
        named = [executor for executor in scope.executors if executor._state is self._state]
        self.executor: Executor = named[0] if named else context.per_thread.executor
        self._scope = Scope().replace(executors=(self.executor,), policy="silent")

    def run(self, call: Call, device: RemoteDevice, key: Hashable = None) -> Sequence[Any]:
        """Issue an op. With a `key`, `repeat` can issue it again for other inputs with the same specs."""
        state = self._state
        if state.is_default:  # A thread that has none yet takes it as its own, so that it can clear the errors.
            vars(self._context.per_thread).setdefault("executor", self.executor)
        outputs = run_remotely(call, device, self._scope)
        if key is not None and state.asynchronous and (call.inputs[-1].spec.nbytes or 0) <= _LIGHT_BYTES:
            with state.sequencer.lock:
                epoch = state.epochs[device]
                if state.accepts(epoch):
                    definition = definition_for(epoch, call, call.inputs)  # first, as it may replace the templates
                    epoch.templates[key] = definition
        return outputs

    def epoch_on(self, device: RemoteDevice) -> Epoch | None:
        return self._state.epochs.get(device)


def repeat(
    epoch: Epoch, key: Hashable, inputs: Sequence[Any], last: bytes, writes: tuple[Any, ...], frame: FrameType
) -> list[RemoteHandle] | None:
    """Issue an op whose last input rides in the instruction, or give None if it has to go by `Pinned.run`."""
    words = []
    for handle in inputs:
        if handle.epoch is not epoch:
            return None
        words.append(handle.id)
    sequencer = epoch.sequencer
    with sequencer.lock:
        definition = epoch.templates.get(key)
        if definition is None:
            return None
        specs = definition.outputs
        op_id = sequencer.last_id + (len(specs) or 1)
        if op_id >= sequencer.admitted:
            return None
        sequencer.last_id = op_id
        if len(specs) == 1:
            outputs = [_make(epoch, op_id, specs[0], frame)]
        else:
            outputs = [_make(epoch, n, spec, frame) for n, spec in enumerate(specs, op_id - len(specs) + 1)]
        instruction = definition.pack(definition.opcode, op_id, *words, last)
        epoch.log += (op_id, definition, frame.f_code, frame.f_lasti)  # no call from here on, as in `append`
        epoch.code += instruction
        if writes:
            epoch.writes += ((op_id, writes),)
    if epoch.worker.idle:
        epoch.worker.wake()
    return outputs
