"""How a mutable array with NumPy's views is kept up on top of immutable handles.

An array that owns its value, a root, holds a handle in `_h`, and a write binds `_h` to a new one. A view holds its base
and a key. A write through it becomes a write to the root, and its `_h` is only a cache: the root sets it to ABSENT
before each write, and `_handle()` takes it afresh.

A root and its views share one lock. It makes one step of reading a handle, issuing an op and binding the result, both
for a write and for filling a view's cache. Other reads need no lock. A write takes its operands' handles before its
lock, so that two arrays which are written from each other cannot deadlock.

Arrays are made with `object.__new__` and only `_h` set, so the other attributes have defaults on the class.
"""

from __future__ import annotations

import functools
import math
import threading
import weakref
from typing import Any, NamedTuple, Self

import numpy as np

from farside.array_api import keys
from farside.array_api.keys import Key
from farside.core.dtypes import INTEGRAL, Array
from farside.core.errors import DeadlineExceededError, DTypeError, FarsideError, InvalidArgumentError, translate
from farside.core.tensor_spec import Shape, TensorSpec
from farside.core.waiting import bounded, holding
from farside.ops.indexing import ELLIPSIS, numpy_key
from farside.ops.table import OPS, Attrs, Op
from farside.runtime import ABSENT, Device, Handle, Operand, UnsupportedOperand, apply, peek, update

_GETITEM, _GATHER, _SETITEM = OPS["getitem"], OPS["gather"], OPS["setitem"]


class _Origin(NamedTuple):
    base: Storage  # A view itself only where unknown dimensions kept two keys from being composed.
    key: Key
    spec: TensorSpec
    root: Storage


class Storage(Operand):
    """The part of `Tensor` that knows where its value is.

    A subclass with state of another kind overrides `_handle`, `_spec`, `_device`, `_select` and `_write`.
    """

    _origin: _Origin | None = None
    # Of a root: its views that hold a cached handle, by id, and its lock. Each is made when it is first needed.
    _views: dict[int, weakref.ref[Storage]] | None = None
    _mutex: threading.RLock | None = None

    def _root(self) -> Storage:
        return self if self._origin is None else self._origin.root

    def _lock(self) -> threading.RLock:
        root = self if self._origin is None else self._origin.root
        return root._mutex or vars(root).setdefault("_mutex", threading.RLock())

    def _handle(self) -> Handle:
        handle = self._h
        if handle is ABSENT and self._origin is not None:
            return holding([self._lock()], self._refresh)[-1]
        return handle

    @bounded
    def _handle_by(self, *, timeout: float | None) -> Handle:
        """Taking a view afresh may have to wait, for another thread's write or for room to issue."""
        return self._handle()

    def _refresh(self, *, whole: bool = False) -> list[Handle]:
        """The handles of the chain of bases that ends in this array: from the nearest at hand, or else the root's."""
        chain, array = [], self
        while array._origin is not None and (whole or array._h is ABSENT):
            chain.append((array, array._origin.key))
            array = array._origin.base
        handles = [array._h]
        for view, key in reversed(chain):
            handle = view._h
            if handle is ABSENT:
                (handle,) = apply(_GETITEM, (handles[-1], *key.operands), {"index": key.template})
                if handle.trace is array._h.trace:  # or the view would outlive it
                    self._root()._lend(view, handle)
            handles.append(handle)
        return handles

    def _spec(self) -> TensorSpec:
        """The shape and dtype as far as they are known without waiting."""
        return self._h.spec if self._origin is None else self._origin.spec

    def _shape(self) -> Shape:
        spec = self._spec()
        return spec.shape if spec.nbytes is not None else self._handle().known_spec().shape

    def _device(self) -> Device:
        return self._root()._h.device

    def _select(self, key: Key, view: Storage) -> None:
        """Make `view`, a blank array, into `self[key]`."""
        if not key.view:
            (view._h,) = apply(_GETITEM if key.basic else _GATHER, (self, *key.operands), {"index": key.template})
            return
        with self._lock():
            (view._h,) = apply(_GETITEM, (self, *key.operands), {"index": key.template})
            view._attach(*self._rooted(key))

    def _attach(self, base: Storage, key: Key) -> None:
        """Turn this array, which has been read as `base[key]` under the lock that is still held, into a view."""
        handle, self._h, root = self._h, ABSENT, base._root()
        self._origin = _Origin(base, key, handle.spec, root)
        root._lend(self, handle)

    def _write(self, op: Op, operands: tuple[Any, ...], attrs: Attrs) -> None:
        """Replace the value by `op(self, *operands)`. Every write comes through here."""
        operands = tuple([x._handle() if isinstance(x, Storage) and x._origin else x for x in operands])
        with self._lock():
            root = self
            if self._origin is not None:
                root, (op, operands, attrs) = self._origin.root, self._as_write_to_root(op, operands, attrs)
            if root._views:
                root._recall()
            update(op, root, operands, attrs)

    def _as_write_to_root(self, op: Op, operands: tuple[Any, ...], attrs: Attrs) -> tuple[Op, tuple[Any, ...], Attrs]:
        """Work out this view's new value, then that of each base in turn, up to the write that the root needs."""
        handles, view = self._refresh(whole=True), self
        while view._origin is not None:
            scratch = Operand()
            scratch._h = handles.pop()
            update(op, scratch, operands, attrs)
            view, key, *_ = view._origin
            op, operands, attrs = _SETITEM, (scratch._h, *key.operands), {"index": key.template}
        return op, operands, attrs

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
        if dtype in INTEGRAL and isinstance(value, (float, np.floating, np.integer)):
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
        if isinstance(other, Storage) and other._origin:
            other = other._handle()
        with self._lock():
            (result,) = apply(op, (self, other), {}, self._device())
            _check_narrowing(op, result.spec, self._spec())
            self._write(_SETITEM, (result,), {"index": (ELLIPSIS,)})
        return self

    def _read(self, timeout: float | None = None) -> Array:
        try:
            handle = self._handle() if timeout is None else self._handle_by(timeout=timeout)
        except DeadlineExceededError:
            raise
        except FarsideError:
            # No op can be issued while the executor is in its error state, but a view of a good base is readable.
            if self._origin is None or self._origin.key.selection is None:
                raise
            base, key, *_ = self._origin
            return peek(_GETITEM, base._handle(), {"index": keys.without_operands(key.selection or ())}, timeout)
        return handle.read(timeout)

    def _export(self) -> Array:
        """The memory of an array on the client, which from now on others may read and write."""
        if self._origin is not None:
            base, key, *_ = self._origin
            index = numpy_key(key.template, [np.asarray(operand) for operand in key.operands])
            return base._export()[index if ... in index else (*index, ...)]
        with self._lock():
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
        """Take back the views' handles. They are forgotten last, so that an interrupt leaves none unlisted."""
        for reference in list(self._views.values()) if self._views else ():
            if (view := reference()) is not None:
                view._h = ABSENT
        self._views = None


def _check_narrowing(op: Op, result: TensorSpec, target: TensorSpec) -> None:
    if not np.can_cast(result.dtype, target.dtype, "same_kind"):
        raise DTypeError(f"a result of dtype {result.dtype} cannot be stored in place as {target.dtype}", op=op.name)
    if result.ndim != target.ndim:
        raise InvalidArgumentError(f"a result of shape {result.shape} does not fit {target.shape}", op=op.name)
