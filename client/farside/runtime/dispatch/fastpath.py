"""The fast path, for an op that the worker knows and whose inputs are all in one epoch.

The slow path opens it for a scope and a thread by issuing an op there. Whatever could make that op's checks fail closes
it again. So each function here is `instructions.append` with the checks taken out and the rest inlined.

`express` serves any op. `unary` and `binary` serve operators and functions of one tensor, and skip the making of a
`Call` too, as `on_rows` does for them on several devices, and `issue` for cuts, elements and writes. They repeat each
other on purpose: a whole op costs about as much as ten Python calls. Whatever is out of the ordinary goes by the slow
path, which alone raises errors.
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
from farside.core.wire.attrs import attrs_key
from farside.core.wire.protocol import pack_word
from farside.ops.table import Op
from farside.runtime.call import Call
from farside.runtime.dispatch.templates import Bound, learn, open_template
from farside.runtime.execution.epoch import Epoch
from farside.runtime.execution.remote_handle import RemoteHandle
from farside.runtime.handles import Handle, Operand
from farside.runtime.known import Known, worked_out
from farside.runtime.scopes import SCOPE, THREAD, Scope

T = TypeVar("T", bound=Operand)

# Instructions within these bounds are held in check by the bound on ops alone.
_MAX_INPUTS = 32
MAX_LITERAL_BYTES = 16

_get_scope, _get_frame = SCOPE.get, sys._getframe
exhaust = deque[Any](maxlen=0).extend
_IDLE, _WAKE = attrgetter("idle"), methodcaller("wake")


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
            handle.code = frame.f_code
            handle.at = frame.f_lasti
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


def issue(op: Op, x: Any, first: Any, words: Any, b: Any, depth: int, target: Operand | None = None) -> Any:
    """Issue an op on small operands, each a tensor, a cut of one or a number, and give its handle. Or give None.

    The first operand comes taken apart: its handle unless it is a number, its key, and its words. `b` is `Operand` if
    there is no second. With a `target`, the op is in place. The user's frame is at least `depth` calls up.
    """
    y: Any = x
    if not isinstance(b, Operand):
        second, epoch = type(b), x.epoch
        if b is not Operand:
            words += (b,)
    else:
        if (epoch := (y := b._h).epoch) is not None:
            second = y.spec._key
            words += (y.id,)
        elif (origin := b._origin) and (second := origin.cut) and (epoch := (y := origin.root._h).epoch) is not None:
            words += (y.id, *origin.words)
        elif type(y) is Known and x is not None:
            second, epoch, b = type(y.value), y.home, y.value
            words += (b,)
        else:
            return None
        if x is not None and x.epoch is not epoch:
            return None
    if epoch.scope is not _get_scope().token or epoch.thread is not THREAD.token:
        return None
    frame = _get_frame(depth)
    if frame.f_code is not epoch.caller:
        frame = user_frame(frame)
        epoch.caller = frame.f_code
    key = (op, first, second) if target is None else (op, first, second, True)
    sequencer = epoch.sequencer
    with sequencer.lock:
        if (template := epoch.templates.get(key)) is None:
            template = open_template(epoch, key, x or words[0], y if isinstance(b, Operand) else b)
        op_id = sequencer.last_id + 1
        if not template or op_id >= sequencer.admitted:
            return None
        opcode, pack, spec, definition = template
        try:
            instruction = pack(opcode, op_id, *words)
        except (struct.error, OverflowError):
            return None
        sequencer.last_id = op_id
        handle = RemoteHandle()
        handle.spec = spec if target is None else x.spec
        handle.copies = None
        handle.id = op_id
        handle.epoch = epoch
        handle.__del__ = MethodType(epoch.append, pack_word(-op_id))
        if target is None:
            handle.code = frame.f_code
            handle.at = frame.f_lasti
        else:
            handle.code = x.code
            handle.at = x.at
            handle.since = getattr(x, "since", x.id)
        epoch.log += (op_id, definition, frame.f_code, frame.f_lasti)
        epoch.code += instruction
        if target is not None:
            target._h = handle
            epoch.last_write = op_id
    if epoch.worker.idle:
        epoch.worker.wake()
    return handle


def _on_known(op: Any, first: Any, b: Any, home: Any) -> Any:
    """The handle for an op whose first operand is a number, or is known and at `home` in an epoch. Or None."""
    if isinstance(b, Operand):
        if type(y := b._h) is not Known:
            beside = b._origin.root._h if b._origin else y
            return issue(op, None, type(first), (first,), b, 5) if home and beside.epoch is home else None
        if home not in (None, y.home):
            return None
        home, b = y.home, y.value
    if home.scope is not _get_scope().token or not home.sequencer.admitted:
        return None
    return worked_out(op, (first,) if b is Operand else (first, b), home)


def fast_paths(
    kinds: Container[type], kind_of: Callable[[Sequence[Any]], type[T]], apply: Callable[..., tuple[Handle, ...]]
) -> tuple[Callable[..., T], Callable[[Op, Any, Any], T]]:
    """`unary(op, x)` and `binary(op, a, b)` for the classes `kinds`. Call them straight from a public function.

    Or else give `unary` a third argument, which says how many calls up from it the user's frame is at least.

    `kind_of(operands)` gives the class of a result. Operands of two classes go by the slow path.
    """
    new, get_scope, get_frame = object.__new__, SCOPE.get, sys._getframe

    def slow(op: Any, operands: tuple[Any, ...], epoch: Epoch | None = None, key: Any = None) -> T:
        result = new(kind_of(operands))
        result._h = (apply(op.op, operands, dict(op.attrs)) if type(op) is Bound else apply(op, operands, {}))[0]
        if epoch is not None and result._h.epoch is epoch:
            learn(epoch, key, operands)
        return result

    def on_cuts(op: Any, a: Any, b: Any, epoch: Epoch | None = None, key: Any = None) -> T:
        """For operands that have no template as they are: views that hold no handle, and shapes that are new."""
        x: Any = None
        if (cls := type(a)) not in kinds:
            handle = issue(op, x, cls, (a,), b, 4) or _on_known(op, a, b, None)
            cls = type(b)
        elif type(a._h) is Known:
            handle = _on_known(op, a._h.value, b, a._h.home)
        elif (x := a._h).epoch is not None:
            handle = issue(op, x, x.spec._key, (x.id,), b, 4)
        elif (origin := a._origin) and origin.cut and (x := origin.root._h).epoch is not None:
            handle = issue(op, x, origin.cut, (x.id, *origin.words), b, 4)
        else:
            handle = None
        if handle is not None:
            result: T = new(cls if type(b) is cls or type(b) not in kinds else kind_of((a, b)))
            result._h = handle
            return result
        if b is Operand and epoch is None and a._origin and a._origin.cut and a._handle() is a._h:
            return unary(op, a)
        return slow(op, (a,) if b is Operand else (a, b), epoch, key)

    def on_rows(op: Any, a: Any, b: Any) -> T:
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
                        row.code = frame.f_code
                        row.at = frame.f_lasti
                        exhaust(map(invoke, extends, items))  # one C call, which no signal handler can split
                        exhaust(map(_WAKE, filter(_IDLE, workers)))
                        return result
        result = slow(op, operands)
        if key[1] is not None and type(op) is not Bound:
            key[1].teach(x.device, key, operands, get_scope())
        return result

    def unary(op: Any, a: Any, depth: int = 2) -> T:
        cls: Any
        result: T
        x: Any
        if (cls := type(a)) not in kinds:
            return slow(op, (a,))
        if (epoch := (x := a._h).epoch) is None:
            return (on_cuts if x.stands_in else on_rows)(op, a, Operand)
        if epoch.scope is not get_scope().token or epoch.thread is not THREAD.token:
            return slow(op, (a,))
        key = (op, x.spec._key, type)
        frame = get_frame(depth)
        if (code := frame.f_code) is not epoch.caller:
            frame = user_frame(frame)
            epoch.caller = code = frame.f_code
        sequencer = epoch.sequencer
        with sequencer.lock:
            op_id = sequencer.last_id + 1
            template = epoch.templates.get(key)
            if template and op_id < sequencer.admitted:
                opcode, pack, spec, definition = template
                instruction = pack(opcode, op_id, x.id)
                sequencer.last_id = op_id
                handle = RemoteHandle()
                handle.spec = spec
                handle.copies = None
                handle.id = op_id
                handle.epoch = epoch
                handle.__del__ = MethodType(epoch.append, pack_word(-op_id))
                handle.code = code
                handle.at = at = frame.f_lasti
                epoch.log += (op_id, definition, code, at)
                epoch.code += instruction
                if epoch.worker.idle:
                    epoch.worker.wake()
                result = new(cls)
                result._h = handle
                return result
        return on_cuts(op, a, Operand, epoch, key)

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
                return on_cuts(op, a, b)
        elif cls not in kinds and (cls := type(b)) in kinds and (epoch := (x := b._h).epoch) is not None:
            key, first, second = (op, type(a), x.spec._key), a, x.id
        else:
            return (on_cuts if cls in kinds and x.stands_in else on_rows)(op, a, b)
        if epoch.scope is not get_scope().token or epoch.thread is not THREAD.token:
            return slow(op, (a, b))
        frame = get_frame(2)
        if (code := frame.f_code) is not epoch.caller:
            frame = user_frame(frame)
            epoch.caller = code = frame.f_code
        sequencer = epoch.sequencer
        with sequencer.lock:
            op_id = sequencer.last_id + 1
            template = epoch.templates.get(key)
            if template and op_id < sequencer.admitted:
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
                    handle.code = code
                    handle.at = at = frame.f_lasti
                    epoch.log += (op_id, definition, code, at)
                    epoch.code += instruction
                    if epoch.worker.idle:
                        epoch.worker.wake()
                    result = new(cls)
                    result._h = handle
                    return result
        return on_cuts(op, a, b, epoch, key)

    return unary, binary
