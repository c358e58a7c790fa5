"""How a mutable array with NumPy's views is kept up on top of immutable handles.

An array that owns its value holds a handle in `_h`, and a write binds `_h` to a new one. A view holds its base and a
key. A write through it becomes a write to the base, and its `_h` is only a cache: the base sets it to ABSENT before
each write, and `_handle()` takes it afresh.

Arrays are made with `object.__new__` and only `_h` set, so the other attributes have defaults on the class.
"""

from __future__ import annotations

import functools
import math
import weakref
from typing import Any, NamedTuple, Self

import numpy as np

from farside.array_api import keys
from farside.array_api.keys import Key
from farside.core.dtypes import Array
from farside.core.errors import DTypeError, FarsideError, InvalidArgumentError, translate
from farside.core.tensor_spec import Shape, TensorSpec
from farside.ops.indexing import ELLIPSIS, numpy_key
from farside.ops.table import OPS, Attrs, Op
from farside.runtime.devices import Device
from farside.runtime.dispatch import apply, peek, update
from farside.runtime.handles import ABSENT, Handle, Operand
from farside.runtime.operands import UnsupportedOperand

_GETITEM, _GATHER, _SETITEM = OPS["getitem"], OPS["gather"], OPS["setitem"]


class _Origin(NamedTuple):
    base: Storage  # A view itself only where unknown dimensions kept two keys from being composed.
    key: Key
    spec: TensorSpec


class Storage(Operand):
    """The part of `Tensor` that knows where its value is.

    A subclass with state of another kind overrides `_handle`, `_spec`, `_device`, `_select` and `_write`.
    """

    _origin: _Origin | None = None
    _views: dict[int, weakref.ref[Storage]] | None = None  # those that hold a cached handle, by id

    def _handle(self) -> Handle:
        handle = self._h
        if handle is ABSENT and self._origin is not None:
            base, key, _ = self._origin
            (handle,) = apply(_GETITEM, (base, *key.operands), {"index": key.template})
            if getattr(handle, "trace", None) is getattr(base._h, "trace", None):  # or the view would outlive it
                base._lend(self, handle)
        return handle

    def _spec(self) -> TensorSpec:
        """The shape and dtype as far as they are known without waiting."""
        return self._h.spec if self._origin is None else self._origin.spec

    def _shape(self) -> Shape:
        spec = self._spec()
        return spec.shape if spec.nbytes is not None else self._handle().known_spec().shape

    def _device(self) -> Device:
        return self._h.device if self._origin is None else self._origin.base._device()

    def _select(self, key: Key, view: Storage) -> None:
        """Make `view`, a blank array, into `self[key]`."""
        (handle,) = apply(_GETITEM if key.basic else _GATHER, (self, *key.operands), {"index": key.template})
        view._h = handle
        if key.view:
            view._attach(*self._rooted(key))

    def _attach(self, base: Storage, key: Key) -> None:
        """Turn this array, which has just been read as `base[key]`, into a view."""
        handle, self._h = self._h, ABSENT
        self._origin = _Origin(base, key, handle.spec)
        base._lend(self, handle)

    def _write(self, op: Op, operands: tuple[Any, ...], attrs: Attrs) -> None:
        """Replace the value by `op(self, *operands)`. Every write comes through here."""
        if self._origin is None:
            if self._views is not None:
                # An operand may be one of the views, and must not take a handle to keep once they are recalled.
                operands = tuple([x._handle() if isinstance(x, Storage) and x._origin else x for x in operands])
                self._recall()
            update(op, self, operands, attrs)
        else:
            base, key, _ = self._origin
            scratch = object.__new__(Storage)
            scratch._h = self._handle()
            update(op, scratch, operands, attrs)
            base._write(_SETITEM, (scratch, *key.operands), {"index": key.template})

    def _assign(self, key: Key, value: Any) -> None:
        """`self[key] = value`."""
        base, key = self._rooted(key)
        if isinstance(value, Storage):
            origin = value._origin
            if origin and origin.base is base and key.selection is not None and origin.key.selection == key.selection:
                return  # The last step of `x[i] += 1`, whose view has written through already.
        else:
            value = self._assignable(value)
        base._write(_SETITEM, (value, *key.operands), {"index": key.template})

    def _assignable(self, value: Any) -> Any:
        """Single numbers have to fit the dtype, as in NumPy, whereas arrays are cast."""
        dtype = self._spec().dtype
        if dtype.kind in "iu" and isinstance(value, (float, np.floating, np.integer)):
            if not math.isfinite(value):
                raise InvalidArgumentError(f"{value} cannot be stored as {dtype}")
            return int(value)
        if isinstance(value, list | tuple):
            try:
                return np.asarray(value, dtype)
            except (TypeError, ValueError, OverflowError) as error:
                raise translate(error) from None
        return value

    def _combine(self, op: Op, other: Any) -> Self:
        """`self += other` and its kin."""
        try:
            self._write(op, (other,), {})
            return self
        except UnsupportedOperand:
            return NotImplemented  # type: ignore[no-any-return]
        except DTypeError:
            pass  # The result may only need narrowing, as in float32 += float64. Any other fault is met again below.
        (result,) = apply(op, (self, other), {}, self._device())
        ours, theirs = self._spec(), result.spec
        if not np.can_cast(theirs.dtype, ours.dtype, "same_kind"):
            raise DTypeError(f"a result of dtype {theirs.dtype} cannot be stored in place as {ours.dtype}", op=op.name)
        if theirs.ndim != ours.ndim:
            raise InvalidArgumentError(f"a result of shape {theirs.shape} does not fit {ours.shape}", op=op.name)
        self._write(_SETITEM, (result,), {"index": (ELLIPSIS,)})
        return self

    def _read(self, timeout: float | None = None) -> Array:
        try:
            handle = self._handle()
        except FarsideError:
            # No op can be issued while the executor is in its error state, but a view of a good base is readable.
            if self._origin is None or self._origin.key.selection is None:
                raise
            base, key, _ = self._origin
            return peek(_GETITEM, base._handle(), {"index": keys.without_operands(key.selection or ())}, timeout)
        return handle.read(timeout)

    def _export(self) -> Array:
        """The memory of an array on the client, which from now on others may read and write."""
        if self._origin is not None:
            base, key, _ = self._origin
            index = numpy_key(key.template, [np.asarray(operand) for operand in key.operands])
            return base._export()[index if ... in index else (*index, ...)]
        if self._views:
            self._recall()
        return self._handle().share()

    def _rooted(self, key: Key) -> tuple[Storage, Key]:
        """The array that owns what `key` selects from this one, and the key that selects it there."""
        origin = self._origin
        if origin is None or origin.key.selection is None or key.selection is None or range(0) in key.selection:
            return self, key
        return origin.base, keys.compose(origin.key.selection, key.selection, origin.base._shape())

    def _lend(self, view: Storage, handle: Handle) -> None:
        """Let a view keep `handle` until the next write. Memory that is shared may change at any time."""
        if self._h is not ABSENT and not self._h.shared:
            if self._views is None:
                self._views = {}
            # As a WeakValueDictionary would, but that costs more than the op.
            self._views[id(view)] = weakref.ref(view, functools.partial(self._views.pop, id(view)))
            view._h = handle

    def _recall(self) -> None:
        while self._views:
            try:
                view = self._views.popitem()[1]()
            except KeyError:  # The last one has just died.
                return
            if view is not None:
                view._h = ABSENT
                view._recall()
