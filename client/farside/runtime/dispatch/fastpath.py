"""The fast path, for an op that the worker knows and whose inputs are all in one epoch.

The slow path opens it for a scope and a thread by issuing an op there. Whatever could make that op's checks fail closes
it again. So each function here is `instructions.append` with the checks taken out and the rest inlined.

`express` serves any op. `unary` and `binary` serve operators and elementwise functions, and skip the making of a `Call`
too, as `on_rows` does for them on several devices. They repeat each other on purpose: a whole op costs about as much as
ten Python calls. Whatever is out of the ordinary goes by the slow path, which alone raises errors.
"""

from __future__ import annotations

import struct
import sys
from collections import deque
from collections.abc import Callable, Container, Sequence
from itertools import repeat
from operator import attrgetter, methodcaller
from operator import call as invoke
from types import MethodType
from typing import Any, TypeVar

from farside.core.call_site import user_frame
from farside.core.dtypes import NAMES
from farside.core.wire.attrs import attrs_key
from farside.core.wire.protocol import pack_word
from farside.ops.table import Op
from farside.runtime.call import Call
from farside.runtime.dispatch.instructions import definition_for
from farside.runtime.execution.epoch import Epoch
from farside.runtime.execution.remote_handle import RemoteHandle
from farside.runtime.handles import Handle, Operand
from farside.runtime.operands import scalar_dtype, to_handles
from farside.runtime.scopes import SCOPE, THREAD, Scope

T = TypeVar("T", bound=Operand)

# Instructions within these bounds are held in check by the bound on ops alone.
_MAX_INPUTS = 32
MAX_LITERAL_BYTES = 16

exhaust = deque[Any](maxlen=0).extend
_IDLE, _WAKE = attrgetter("idle"), methodcaller("wake")

# How a Python scalar is packed into one word. A value that does not fit makes `struct` raise, and goes the slow way.
_WORD_FORMATS = {
    "bool": "?7x",
    "int8": "b7x",
    "int16": "h6x",
    "int32": "i4x",
    "int64": "q",
    "uint8": "B7x",
    "uint16": "H6x",
    "uint32": "I4x",
    "uint64": "Q",
    "float32": "f4x",
    "float64": "d",
}


def express(call: Call, scope: Scope) -> tuple[Handle, ...] | None:
    """Issue an op, or give None."""
    epoch = None
    key: list[Any] = [call.op, attrs_key(call.attrs) if call.attrs else (), call.reuse, b""]  # as in `definition_for`
    words = []
    handle: Any
    for handle in call.inputs:
        if handle.epoch is None:
            if handle.epochs is not None:  # a row, whose device takes the op unless it is placed elsewhere
                chosen: Any = call.device or scope.device or handle.device
                repeats = handle.device._repeats if chosen is handle.device else None
                return repeats and repeats.issue(handle.device, call, scope)
            if not handle.literal or handle.spec.nbytes > MAX_LITERAL_BYTES:
                return None
            key.append((handle.spec._key,))
            words.append(handle.array.tobytes())
        elif epoch is None or handle.epoch is epoch:
            epoch = handle.epoch
            key.append(handle.spec._key)
            words.append(handle.id)
        else:
            return None
    if epoch is None or epoch.scope is not scope.token or epoch.thread is not THREAD.token or len(words) > _MAX_INPUTS:
        return None
    if call.device is not None and call.device is not epoch.device:
        return None
    frame, sequencer, target = user_frame(sys._getframe(2)), epoch.sequencer, call.target
    with sequencer.lock:
        definition = epoch.queue.definitions.get(tuple(key))
        if definition is None or epoch.scope is None:
            return None
        specs = definition.outputs
        op_id = sequencer.last_id + (len(specs) or 1)
        if op_id >= sequencer.admitted:
            return None
        if target is not None and (call.inputs[0].epoch is None or specs[0]._key != key[4]):
            return None
        sequencer.last_id = op_id
        outputs: tuple[RemoteHandle, ...] = ()
        tensor = op_id - len(specs)
        for spec in specs:
            tensor += 1
            handle = RemoteHandle()
            handle.spec = spec
            handle.copies = None
            handle.id = tensor
            handle.epoch = epoch
            handle.__del__ = MethodType(epoch.append, pack_word(-tensor))
            outputs += (handle,)
        instruction = definition.pack(definition.opcode, op_id, *words)
        epoch.log += (op_id, definition, frame.f_code, frame.f_lasti)
        epoch.code += instruction
        if call.writes:
            epoch.writes += ((op_id, call.writes),)
        if target is not None:
            target._h = handle
    if epoch.worker.idle:
        epoch.worker.wake()
    return outputs


def inputs_as_keyed(
    op: Op, operands: Sequence[Any], keys: Sequence[Any], key_of: Callable[[Any], object]
) -> tuple[Handle, ...] | None:
    """The handles of an op's operands, if each is a Python scalar or a tensor that still has the key it had."""
    if not all(isinstance(key, str) or key in (bool, int, float) for key in keys):
        return None
    inputs = to_handles(op, operands, keep=False)
    # A key differs if the tensor's shape was not known when it was made.
    return inputs if all(x.literal or key_of(x) == key for x, key in zip(inputs, keys, strict=True)) else None


def packer(op: Op, operands: Sequence[Any], inputs: Sequence[Handle]) -> Callable[..., bytes] | None:
    """What packs an op's instruction from ids and Python scalars, if others of the same types are packed alike."""
    kinds: Any = tuple([type(x) if h.literal else h.spec.dtype for x, h in zip(operands, inputs, strict=True)])
    formats = []
    for position, handle in enumerate(inputs):
        if not handle.literal:
            formats.append("q")
        elif type(operands[position]) in (bool, int, float) and handle.spec.dtype == scalar_dtype(op, position, kinds):
            formats.append(_WORD_FORMATS.get(NAMES[handle.spec.dtype], ""))
        else:
            return None
    return struct.Struct("<qq" + "".join(formats)).pack if all(formats) else None


def _learn(epoch: Epoch, key: tuple[Any, ...], operands: tuple[Any, ...]) -> None:
    """Add the template for an op that has just gone by the slow path."""
    op = key[0]
    if epoch.scope is not SCOPE.get().token or key in epoch.templates or op.stateful:
        return
    inputs = inputs_as_keyed(op, operands, key[1:], lambda x: x.spec._key)
    if inputs is None or (pack := packer(op, operands, inputs)) is None:
        return
    with epoch.sequencer.lock:
        if epoch.scope is not None:
            definition = definition_for(epoch, Call(op, inputs, {}), inputs)
            epoch.templates[key] = (definition.opcode, pack, definition.outputs[0], definition)


def fast_paths(
    kinds: Container[type], kind_of: Callable[[Sequence[Any]], type[T]], apply: Callable[..., tuple[Handle, ...]]
) -> tuple[Callable[[Op, Any], T], Callable[[Op, Any, Any], T]]:
    """`unary(op, x)` and `binary(op, a, b)` for the classes `kinds`. Call them straight from a public function.

    `kind_of(operands)` gives the class of a result. Operands of two classes go by the slow path.
    """
    new, get_scope, get_frame = object.__new__, SCOPE.get, sys._getframe

    def slow(op: Op, operands: tuple[Any, ...], epoch: Epoch | None = None, key: Any = None) -> T:
        result = new(kind_of(operands))
        result._h = apply(op, operands, {})[0]
        if epoch is not None and result._h.epoch is epoch:
            _learn(epoch, key, operands)
        return result

    def on_rows(op: Op, a: Any, b: Any) -> T:
        """The same for tensors with a part on each of several devices. `b` is `Operand` if the op has one input."""
        cls: Any
        result: T
        x: Any
        y: Any
        key: Any
        words: Any
        operands = (a,) if b is Operand else (a, b)
        if (cls := type(a)) in kinds and (epochs := (x := a._h).epochs) is not None:
            if type(b) is not cls:
                key, words = (op, x.device._repeats, x.key, type(b)), (x.ids,) if b is Operand else (x.ids, repeat(b))
            elif (y := b._h).epochs == epochs and y.device is x.device:
                key, words = (op, x.device._repeats, x.key, y.key), (x.ids, y.ids)
            else:
                return slow(op, operands)
        elif cls not in kinds and (cls := type(b)) in kinds and (epochs := (x := b._h).epochs) is not None:
            key, words = (op, x.device._repeats, type(a), x.key), (repeat(a), x.ids)
        else:
            return slow(op, operands)
        result, sequencer = new(cls), epochs[0].sequencer
        known = (joints := sequencer.joints).get(key)
        if known is not None and known[0] is get_scope().token and known[1] is THREAD.token:
            _, _, pack, template, kind, spec, name, form = known
            theirs, definitions, _, opcodes, specs, appends, extends, _, workers = template
            frame = get_frame(3)
            if frame.f_code is not epochs[0].caller:
                frame = user_frame(frame)
                epochs[0].caller = frame.f_code
            with sequencer.lock:
                op_id = sequencer.last_id + 1
                if op_id < sequencer.admitted and sequencer.joints is joints and theirs == epochs:
                    ids = repeat(op_id)
                    items: Any = [*zip(ids, definitions, repeat(frame.f_code), repeat(frame.f_lasti))]
                    try:
                        items += map(pack, opcodes, ids, *words)
                    except (struct.error, OverflowError):
                        pass
                    else:
                        sequencer.last_id = op_id
                        row = result._h = new(kind)
                        row.__del__ = MethodType(exhaust, map(invoke, appends, repeat(pack_word(-op_id))))
                        row.device = x.device
                        row.spec = spec
                        row.key = name
                        row.form = form
                        row.copies = None
                        row.identity = object()
                        row.specs = specs[0]
                        row.epochs = epochs
                        row.id = op_id
                        row.ids = ids
                        exhaust(map(invoke, extends, items))  # one C call, which no signal handler can split
                        exhaust(map(_WAKE, filter(_IDLE, workers)))
                        return result
        result = slow(op, operands)
        if key[1] is not None:
            key[1].teach(x.device, key, operands, get_scope())
        return result

    def unary(op: Op, a: Any) -> T:
        cls: Any
        result: T
        x: Any
        if (cls := type(a)) not in kinds or (epoch := (x := a._h).epoch) is None:
            return on_rows(op, a, Operand)
        if epoch.scope is not get_scope().token or epoch.thread is not THREAD.token:
            return slow(op, (a,))
        key = (op, x.spec._key)
        frame = get_frame(2)
        if frame.f_code is not epoch.caller:
            frame = user_frame(frame)
            epoch.caller = frame.f_code
        sequencer = epoch.sequencer
        with sequencer.lock:
            op_id = sequencer.last_id + 1
            template = epoch.templates.get(key)
            if template is not None and op_id < sequencer.admitted:
                opcode, pack, spec, definition = template
                instruction = pack(opcode, op_id, x.id)
                sequencer.last_id = op_id
                handle = RemoteHandle()
                handle.spec = spec
                handle.copies = None
                handle.id = op_id
                handle.epoch = epoch
                handle.__del__ = MethodType(epoch.append, pack_word(-op_id))
                epoch.log += (op_id, definition, frame.f_code, frame.f_lasti)
                epoch.code += instruction
                if epoch.worker.idle:
                    epoch.worker.wake()
                result = new(cls)
                result._h = handle
                return result
        return slow(op, (a,), epoch, key)

    def binary(op: Op, a: Any, b: Any) -> T:
        # `x` and `y` keep the handles alive, and so their releases behind this op, whatever other threads do.
        cls: Any
        result: T
        x: Any
        y: Any
        key: Any
        if (cls := type(a)) in kinds and (epoch := (x := a._h).epoch) is not None:
            first = x.id
            if type(b) is not cls:
                key, second = (op, x.spec._key, type(b)), b
            elif (y := b._h).epoch is epoch:
                key, second = (op, x.spec._key, y.spec._key), y.id
            else:
                return slow(op, (a, b))
        elif cls not in kinds and (cls := type(b)) in kinds and (epoch := (y := b._h).epoch) is not None:
            key, first, second = (op, type(a), y.spec._key), a, y.id
        else:
            return on_rows(op, a, b)
        if epoch.scope is not get_scope().token or epoch.thread is not THREAD.token:
            return slow(op, (a, b))
        frame = get_frame(2)
        if frame.f_code is not epoch.caller:
            frame = user_frame(frame)
            epoch.caller = frame.f_code
        sequencer = epoch.sequencer
        with sequencer.lock:
            op_id = sequencer.last_id + 1
            template = epoch.templates.get(key)
            if template is not None and op_id < sequencer.admitted:
                opcode, pack, spec, definition = template
                try:
                    instruction = pack(opcode, op_id, first, second)
                except (struct.error, OverflowError):
                    pass
                else:
                    sequencer.last_id = op_id
                    handle = RemoteHandle()
                    handle.spec = spec
                    handle.copies = None
                    handle.id = op_id
                    handle.epoch = epoch
                    handle.__del__ = MethodType(epoch.append, pack_word(-op_id))
                    epoch.log += (op_id, definition, frame.f_code, frame.f_lasti)
                    epoch.code += instruction
                    if epoch.worker.idle:
                        epoch.worker.wake()
                    result = new(cls)
                    result._h = handle
                    return result
        return slow(op, (a, b), epoch, key)

    return unary, binary
