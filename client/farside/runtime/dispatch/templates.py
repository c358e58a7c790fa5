"""Making the fast path's templates. Each says how to pack one op's instruction for operands of given kinds and shapes.

A small op has an *open* signature, which fixes only ranks and dtypes. So a loop over slices of ever new lengths costs a
shape rule for each, and no DEFINE. Any other op has the signature that the slow path gave it.
"""

from __future__ import annotations

import struct
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from farside.core.dtypes import INTEGRAL, NAMES
from farside.core.errors import FarsideError
from farside.core.wire.protocol import CUT_WORDS, MAX_OPEN_ELEMENTS
from farside.ops.folds import LARGE_BYTES
from farside.ops.indexing import ELLIPSIS
from farside.ops.shapes import elements
from farside.ops.table import Attrs, Op, ignores_strides, may_be_open
from farside.runtime.call import Call
from farside.runtime.cuts import Cut
from farside.runtime.dispatch.instructions import definition_for
from farside.runtime.execution.epoch import Epoch
from farside.runtime.execution.queue import Signature
from farside.runtime.handles import Handle, Operand
from farside.runtime.operands import scalar_dtype, to_handles
from farside.runtime.scopes import SCOPE

_MOST_TEMPLATES = 1 << 14
_WHOLE = {"index": (ELLIPSIS,)}
# How a Python scalar is packed into words. A value that does not fit makes `struct` raise, and goes the slow way.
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
    "complex64": "f4x",
    "complex128": "d8x",
}


class Bound:
    """An op with its attributes, to stand in a template's key."""

    __slots__ = ("attrs", "op")

    def __init__(self, op: Op, attrs: Attrs) -> None:
        self.op, self.attrs = op, attrs


def _is_packable(kind: Any) -> bool:
    return kind in (bool, int, float) or (
        isinstance(kind, type) and issubclass(kind, np.bool_ | np.integer | np.floating)
    )


def inputs_as_keyed(
    op: Op, operands: Sequence[Any], keys: Sequence[Any], key_of: Callable[[Any], object]
) -> tuple[Handle, ...] | None:
    """The handles of an op's operands, if each is a number or a tensor that still has the key it had."""
    if not all(isinstance(key, str) or _is_packable(key) for key in keys):
        return None
    inputs = to_handles(op, operands, keep=False)
    # A key differs if the tensor's shape was not known when it was made.
    return inputs if all(x.literal or key_of(x) == key for x, key in zip(inputs, keys, strict=True)) else None


def packer(
    op: Op, operands: Sequence[Any], inputs: Sequence[Handle], cuts: Sequence[str] = ("", "")
) -> Callable[..., bytes] | None:
    """What packs an op's instruction from ids, positions and numbers, if others of the same types are packed alike."""
    pairs = list(zip(operands, inputs, strict=True))
    kinds: Any = tuple([type(x) if type(x) in (bool, int, float) else handle.spec.dtype for x, handle in pairs])
    formats = []
    for position, (x, handle) in enumerate(pairs):
        if not handle.literal:
            formats.append("q" * (1 + sum(map(CUT_WORDS.__getitem__, cuts[position]))))
        elif isinstance(x, np.generic) or handle.spec.dtype == scalar_dtype(op, position, kinds):
            formats.append(_WORD_FORMATS.get(NAMES[handle.spec.dtype], ""))
        else:
            return None
    return struct.Struct("<qq" + "".join(formats)).pack if all(formats) else None


def learn(epoch: Epoch, key: tuple[Any, ...], operands: tuple[Any, ...]) -> None:
    """Add the template for an op that has just gone by the slow path."""
    op, attrs = (key[0].op, key[0].attrs) if type(key[0]) is Bound else (key[0], {})
    if epoch.scope is not SCOPE.get().token or epoch.templates.get(key) or op.stateful:
        return
    inputs = inputs_as_keyed(op, operands, key[1 : 1 + len(operands)], lambda x: x.spec._key)
    if inputs is None or (pack := packer(op, operands, inputs)) is None:
        return
    with epoch.sequencer.lock:
        if epoch.scope is not None:
            definition = definition_for(epoch, Call(op, inputs, attrs), inputs)
            epoch.templates[key] = (definition.opcode, pack, definition.outputs[0], definition)


def open_template(epoch: Epoch, key: tuple[Any, ...], *operands: Any) -> Any:
    """Add and give the template for a key, which is empty unless the op is small and right. Needs the lock.

    Each operand is a handle, whose key may be a cut of it, or a number, or `Operand` for none.
    """
    if epoch.scope is None:
        return ()
    template: Any = ()
    opens = epoch.device.index in epoch.worker.abilities.opens and epoch.services.archive is None
    if opens and type(key[0]) is not Bound and may_be_open(key[0], len(key) > 3):
        try:
            template = _open(epoch, key[0], key[1:3], operands[: 1 + (operands[1] is not Operand)], len(key) > 3)
        except (FarsideError, TypeError):
            return ()
    if len(epoch.templates) >= _MOST_TEMPLATES:
        epoch.templates.clear()
    epoch.templates[key] = template
    return template


def _open(epoch: Epoch, op: Op, keys: Sequence[Any], operands: Sequence[Any], in_place: bool) -> Any:
    specs: list[Any] = []
    family: tuple[Any, ...] = (op, in_place)
    for key, x in zip(keys, operands, strict=False):
        if isinstance(x, Handle):
            spec, form = (key.spec, key.form) if type(key) is Cut else (x.spec, "")
            if spec.nbytes is None or (spec.nbytes >= LARGE_BYTES and op.name != "matmul"):
                return ()
            family += ((form, spec.dtype, len(spec.shape)),)
        elif _is_packable(key):
            spec, family = None, (*family, key)
        else:
            return ()
        specs.append(spec)
    if (known := epoch.templates.get(family)) is None:
        known = _define(epoch, op, family, specs, operands, in_place)
        epoch.templates[family] = known
    if not known:
        return ()
    pack, definition, examples = known
    specs = [spec or example for spec, example in zip(specs, examples, strict=True)]
    result: Any = specs[0] if op.name == "getitem" else op.infer(*specs, **_WHOLE if op.name == "setitem" else {})
    if (
        (result.nbytes or 0) >= LARGE_BYTES
        or sum(map(elements, specs)) > MAX_OPEN_ELEMENTS
        or (in_place and result != specs[0])
    ):
        return ()
    return definition.opcode, pack, result, definition


def _define(epoch: Epoch, op: Op, family: Any, specs: list[Any], operands: Sequence[Any], in_place: bool) -> Any:
    """The packer and definition of a family of templates, and the specs of an example."""
    stand_ins = []
    for spec, x in zip(specs, operands, strict=True):
        stand_ins.append(x if spec is None else Handle())
        if spec is not None:
            stand_ins[-1].spec = type(spec)((1,) * spec.ndim, spec.dtype)
    if (
        op.name == "setitem"
        and specs[0].dtype in INTEGRAL
        and specs[1] is None
        and type(operands[1]) not in (bool, int, specs[0].dtype.type)
    ):
        return ()  # The number has to be checked against the dtype.
    inputs = to_handles(op, [x if isinstance(x, Handle) else type(x)(0) for x in stand_ins], keep=False)
    cuts = [own[0] if isinstance(own, tuple) else "" for own in family[2:]]
    queue, examples = epoch.queue, [x.spec for x in inputs]
    if in_place and (examples[-1].ndim > examples[0].ndim or (any(cuts) and not ignores_strides(op, examples))):
        return ()
    if (pack := packer(op, stand_ins, inputs, cuts)) is None:
        return ()
    if (definition := queue.definitions.get(family)) is None:
        if queue.is_full():
            epoch.drop_templates()
            queue.forget()
        attrs = _WHOLE if op.name in ("getitem", "setitem") else {}
        definition = queue.define(
            family, Signature(op, examples, [x.literal for x in inputs], attrs, in_place, cuts=cuts)
        )
    return pack, definition, examples
