"""The hot path: an op that the worker knows, whose inputs are all in a lane that holds a permit (see `Lane`).

Each function here is `issue._append` with what the permit vouches for taken out and the rest inlined. `express` serves
any such op. `unary` and `binary` serve operators and elementwise functions, and skip the making of a `Call` too. They
repeat each other on purpose: a whole op costs about as much as ten Python calls. Whatever is out of the ordinary goes
by the slow path, which alone raises errors.
"""

from __future__ import annotations

import struct
import sys
from collections.abc import Callable
from types import MethodType
from typing import Any, TypeVar

from farside.core.call_site import user_frame
from farside.core.dtypes import NAMES
from farside.core.wire.attrs import attrs_key
from farside.core.wire.protocol import pack_word
from farside.ops.table import Op
from farside.runtime.call import Call
from farside.runtime.handles import Handle, Operand
from farside.runtime.issue import plan_for
from farside.runtime.lane import Lane
from farside.runtime.operands import scalar_dtype, to_handles
from farside.runtime.remote_handle import RemoteHandle
from farside.runtime.scopes import SCOPE, THREAD, Scope

T = TypeVar("T", bound=Operand)

# Instructions within these bounds are held in check by the bound on ops alone.
_MAX_INPUTS = 32
_MAX_LITERAL_BYTES = 16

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
    lane = None
    key: list[Any] = [call.op, attrs_key(call.attrs) if call.attrs else (), call.reuse, b""]  # as in `plan_for`
    words = []
    handle: Any
    for handle in call.inputs:
        if handle.lane is None:
            if not handle.literal or handle.spec.nbytes > _MAX_LITERAL_BYTES:
                return None
            key.append((handle.spec._key,))
            words.append(handle.array.tobytes())
        elif lane is None or handle.lane is lane:
            lane = handle.lane
            key.append(handle.spec._key)
            words.append(handle.id)
        else:
            return None
    if lane is None or lane.scope is not scope.token or lane.thread is not THREAD.token or len(words) > _MAX_INPUTS:
        return None
    if call.device is not None and call.device is not lane.device:
        return None
    frame, pipeline, target = user_frame(sys._getframe(2)), lane.pipeline, call.target
    with pipeline.lock:
        plan = lane.queue.plans.get(tuple(key))
        if plan is None or lane.scope is None:
            return None
        specs = plan.outputs
        op_id = pipeline.last_id + (len(specs) or 1)
        if op_id >= pipeline.mark:
            return None
        if target is not None and (call.inputs[0].lane is None or specs[0]._key != key[4]):
            return None
        pipeline.last_id = op_id
        outputs: tuple[RemoteHandle, ...] = ()
        tensor = op_id - len(specs)
        for spec in specs:
            tensor += 1
            handle = RemoteHandle()
            handle.spec = spec
            handle.copies = None
            handle.id = tensor
            handle.lane = lane
            handle.__del__ = MethodType(lane.append, pack_word(-tensor))
            outputs += (handle,)
        instruction = plan.pack(plan.slot, op_id, *words)
        lane.log += (op_id, plan, frame.f_code, frame.f_lasti)
        lane.code += instruction
        if call.writes:
            lane.writes += ((op_id, call.writes),)
        if target is not None:
            target._h = handle
    if lane.link.idle:
        lane.link.ring()
    return outputs


def _learn(lane: Lane, key: tuple[Any, ...], operands: tuple[Any, ...]) -> None:
    """Add the shortcut for an op that has just gone by the slow path."""
    op = key[0]
    if lane.scope is not SCOPE.get().token or key in lane.shortcuts or op.stateful:
        return
    if not all(isinstance(part, str) or part in (bool, int, float) for part in key[1:]):
        return
    inputs = to_handles(op, operands, keep=False)
    kinds: Any = tuple([x._h.spec.dtype if isinstance(x, Operand) else type(x) for x in operands])
    layout = "<qq"
    for position, handle in enumerate(inputs):
        if not handle.literal:
            if handle.spec._key != key[1 + position]:  # its shape was not known when the key was made
                return
            layout += "q"
        elif handle.spec.dtype == scalar_dtype(op, position, kinds) and NAMES[handle.spec.dtype] in _WORD_FORMATS:
            layout += _WORD_FORMATS[NAMES[handle.spec.dtype]]
        else:
            return
    with lane.pipeline.lock:
        if lane.scope is not None:
            plan = plan_for(lane, Call(op, inputs, {}), inputs)
            lane.shortcuts[key] = (plan.slot, struct.Struct(layout).pack, plan.outputs[0], plan)


def fast_paths(
    cls: type[T], apply: Callable[..., tuple[Handle, ...]]
) -> tuple[Callable[[Op, Any], T], Callable[[Op, Any, Any], T]]:
    """`unary(op, x)` and `binary(op, a, b)` for a tensor class. Call them straight from a public function."""
    new, get_scope, get_frame = object.__new__, SCOPE.get, sys._getframe

    def slow(op: Op, operands: tuple[Any, ...], lane: Lane | None = None, key: Any = None) -> T:
        result = new(cls)
        result._h = apply(op, operands, {})[0]
        if lane is not None and result._h.lane is lane:
            _learn(lane, key, operands)
        return result

    def unary(op: Op, a: Any) -> T:
        x: Any
        if type(a) is not cls or (lane := (x := a._h).lane) is None:
            return slow(op, (a,))
        if lane.scope is not get_scope().token or lane.thread is not THREAD.token:
            return slow(op, (a,))
        key = (op, x.spec._key)
        frame = get_frame(2)
        if frame.f_code is not lane.caller:
            frame = user_frame(frame)
            lane.caller = frame.f_code
        pipeline = lane.pipeline
        with pipeline.lock:
            op_id = pipeline.last_id + 1
            shortcut = lane.shortcuts.get(key)
            if shortcut is not None and op_id < pipeline.mark:
                slot, pack, spec, plan = shortcut
                instruction = pack(slot, op_id, x.id)
                pipeline.last_id = op_id
                handle = RemoteHandle()
                handle.spec = spec
                handle.copies = None
                handle.id = op_id
                handle.lane = lane
                handle.__del__ = MethodType(lane.append, pack_word(-op_id))
                lane.log += (op_id, plan, frame.f_code, frame.f_lasti)
                lane.code += instruction
                if lane.link.idle:
                    lane.link.ring()
                result = new(cls)
                result._h = handle
                return result
        return slow(op, (a,), lane, key)

    def binary(op: Op, a: Any, b: Any) -> T:
        # `x` and `y` keep the handles alive, and so their releases behind this op, whatever other threads do.
        x: Any
        y: Any
        key: Any
        if type(a) is cls and (lane := (x := a._h).lane) is not None:
            first = x.id
            if type(b) is not cls:
                key, second = (op, x.spec._key, type(b)), b
            elif (y := b._h).lane is lane:
                key, second = (op, x.spec._key, y.spec._key), y.id  # type: ignore[attr-defined]
            else:
                return slow(op, (a, b))
        elif type(b) is cls and type(a) is not cls and (lane := (y := b._h).lane) is not None:
            key, first, second = (op, type(a), y.spec._key), a, y.id
        else:
            return slow(op, (a, b))
        if lane.scope is not get_scope().token or lane.thread is not THREAD.token:
            return slow(op, (a, b))
        frame = get_frame(2)
        if frame.f_code is not lane.caller:
            frame = user_frame(frame)
            lane.caller = frame.f_code
        pipeline = lane.pipeline
        with pipeline.lock:
            op_id = pipeline.last_id + 1
            shortcut = lane.shortcuts.get(key)
            if shortcut is not None and op_id < pipeline.mark:
                slot, pack, spec, plan = shortcut
                try:
                    instruction = pack(slot, op_id, first, second)
                except (struct.error, OverflowError):
                    pass
                else:
                    pipeline.last_id = op_id
                    handle = RemoteHandle()
                    handle.spec = spec
                    handle.copies = None
                    handle.id = op_id
                    handle.lane = lane
                    handle.__del__ = MethodType(lane.append, pack_word(-op_id))
                    lane.log += (op_id, plan, frame.f_code, frame.f_lasti)
                    lane.code += instruction
                    if lane.link.idle:
                        lane.link.ring()
                    result = new(cls)
                    result._h = handle
                    return result
        return slow(op, (a, b), lane, key)

    return unary, binary
