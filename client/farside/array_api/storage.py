"""How a mutable array with NumPy's views is kept up on top of immutable handles.

An array that owns its value, a root, holds a handle in `_h`, and a write binds `_h` to a new one. A view holds its base
and a key or a remap. A write through it becomes a write to the root, and its `_h` is only a cache: the root sets it to ABSENT
before each write, and `_handle()` takes it afresh.

A root and its views share one lock. It makes one step of reading a handle, issuing an op and binding the result, both
for a write and for filling a view's cache. Other reads need no lock. A write takes its operands' handles before its
lock, so that two arrays which are written from each other cannot deadlock.

Arrays are made with `object.__new__` and only `_h` set, so the other attributes have defaults on the class.
"""

from __future__ import annotations

import functools
import gc
import math
import sys
import threading
import weakref
from dataclasses import dataclass
from typing import Any, Self, TypeVar

import numpy as np

from farside.array_api import keys, remaps
from farside.array_api.keys import Key
from farside.array_api.remaps import Remap
from farside.core.dtypes import INTEGRAL, REAL_NUMERIC, Array
from farside.core.errors import DeadlineExceededError, DTypeError, FarsideError, InvalidArgumentError, translate
from farside.core.tensor_spec import Shape, TensorSpec
from farside.core.waiting import bounded, holding
from farside.core.wire.codec import cached_spec
from farside.ops.indexing import ELLIPSIS, numpy_key
from farside.ops.table import OPS, Attrs, Op
from farside.ops.views import THROUGH, WRITE
from farside.runtime import (
    ABSENT,
    SCOPE,
    Device,
    Handle,
    Operand,
    RemoteDevice,
    UnsupportedOperand,
    apply,
    peek,
    to_handles,
    update,
)

_GETITEM, _GATHER, _SETITEM, _RESHAPE = OPS["getitem"], OPS["gather"], OPS["setitem"], OPS["reshape"]

S = TypeVar("S", bound="Storage")


@dataclass(slots=True)
class _Origin:
    base: Storage  # A view itself where two keys could not be composed.
    key: Key | Remap
    spec: TensorSpec
    root: Storage


def _base_references(origin: _Origin) -> int:
    return sys.getrefcount(origin.base)


def _only_the_origin() -> int:
    origin = _Origin(base := Storage(), None, None, base)  # type: ignore[arg-type]
    del base
    return _base_references(origin)


class Storage(Operand):
    """The part of `Tensor` that knows where its value is.

    A subclass with state of another kind overrides `_handle`, `_spec`, `_device`, `_select` and `_write`.
    """

    _origin: _Origin | None = None
    # Of a root: its views that hold a cached handle, by id, and its lock. Each is made when it is first needed.
    _views: dict[int, weakref.ref[Storage]] | None = None
    _mutex: threading.RLock | None = None
    _ahead: Any = None  # of a row that an iteration gave: the `Ahead` from which it can be read
    _boxed = False  # it has no dimensions, and was made as an array

    @property
    def _is_scalar(self) -> bool:
        """Whether it stands for one of NumPy's scalars, which never change."""
        return False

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
                (handle,) = apply(key.op, (handles[-1], *key.operands), key.attrs, _beside(handles[-1], key))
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
        if not key.view or self._is_scalar:
            (view._h,) = apply(_GETITEM if key.basic else _GATHER, (self, *key.operands), {"index": key.template})
            return
        with self._lock():
            if self._origin is not None:
                self._inherit()
            (view._h,) = apply(_GETITEM, (self, *key.operands), {"index": key.template})
            view._attach(*self._rooted(key))

    def _viewed(self, remap: Remap | None, kind: type[S]) -> S:
        """A view of this array, or a copy where NumPy would make one. None is for all of it as it is."""
        view = object.__new__(kind)
        with self._lock():
            handle = self._handle()
            view._h = handle if remap is None else apply(remap.op, (handle,), remap.attrs, handle.device)[0]
            if remap is None:
                view._attach(*self._rooted(keys.whole(self._shape())))
            elif self._origin is None or remap.op is not _RESHAPE:
                view._attach(self, remap)
            elif remaps.strides_of(remap, self._spec(), self._strides(), view._h.spec) is not None:
                view._attach(self._origin.base if _keeps_order(self._origin.key) else self, remap)
        return view

    def _chain(self) -> list[_Origin]:
        """The way from the root to this array."""
        chain, array = [], self
        while (origin := array._origin) is not None:
            chain.append(origin)
            array = origin.base
        return chain[::-1]

    def _is_writable(self) -> bool:
        return all(remaps.is_writable(origin.key, origin.base._spec()) for origin in self._chain())

    def _strides(self) -> remaps.Strides:
        """Those that it would have in NumPy, if its root were in C order."""
        strides: Any = remaps.c_strides(self._root()._spec())
        for origin in self._chain():
            strides = remaps.strides_of(origin.key, origin.base._spec(), strides, origin.spec)
        return strides  # type: ignore[no-any-return]

    def _inherit(self) -> None:
        """Become a root, if this is all of one that nothing else refers to, as in `arange(6).reshape(2, 3)`."""
        origin = self._origin
        if origin and origin.base is origin.root and _keeps_order(origin.key) and _base_references(origin) == _ALONE:
            if not (SCOPE.get().interceptors or origin.root._h.shared or origin.root._h.trace):
                handle = self._handle()
                origin.root._recall()
                self._h, self._mutex, self._origin = handle, origin.root._mutex, None

    def _step_aside(self) -> tuple[Self, bool]:
        """Before this array takes another shape: one that is what this is now, and whether any view has moved to it.

        Nothing lists the views of an array, so this asks the garbage collector. It is slow, and seldom needed.
        """
        double = object.__new__(type(self))
        double._h, double._origin, double._boxed = ABSENT if self._origin else self._h, self._origin, self._boxed
        if self._root()._mutex is None:
            return double, False
        with self._lock():
            double._mutex = self._mutex
            self._root()._recall()
            origins = [origin for origin in gc.get_referrers(self) if type(origin) is _Origin]
            for origin in origins:
                origin.base, origin.root = (double if x is self else x for x in (origin.base, origin.root))
        return double, bool(origins)

    def _snapshot(self) -> Self:
        """An array of its own with the present value. No op is issued."""
        copy = object.__new__(type(self))
        copy._h = self._handle()
        return copy

    def _deferred_row(self, position: int) -> Self:
        """A view of one row, for which no op is issued until it is used."""
        row, spec = object.__new__(type(self)), self._spec()
        base, key = self._rooted(keys.row(position, spec.shape))
        row._h, row._origin = ABSENT, _Origin(base, key, cached_spec(spec.shape[1:], spec.dtype), base._root())
        return row

    def _attach(self, base: Storage, key: Key | Remap) -> None:
        """Turn this array, which has been read as `base[key]` under the lock that is still held, into a view."""
        handle, self._h, root = self._h, ABSENT, base._root()
        self._origin = _Origin(base, key, handle.spec, root)
        if not handle.spec.shape:
            self._boxed = True
        root._lend(self, handle)

    def _write(self, op: Op, operands: tuple[Any, ...], attrs: Attrs) -> None:
        """Replace the value by `op(self, *operands)`. Every write comes through here."""
        operands = tuple([x._handle() if isinstance(x, Storage) and x._origin else x for x in operands])
        with self._lock():
            root = self
            if self._origin is not None:
                self._inherit()
            if self._origin is not None:
                root, (op, operands, attrs) = self._origin.root, self._as_write_to_root(op, operands, attrs)
            if root._views:
                root._recall()
            update(op, root, operands, attrs)

    def _as_write_to_root(self, op: Op, operands: tuple[Any, ...], attrs: Attrs) -> tuple[Op, tuple[Any, ...], Attrs]:
        """Work out this view's new value, then that of each base in turn, up to the write that the root needs."""
        chain = self._chain()
        if len(chain) == 1 and type(key := chain[0].key) is Key and not key.template:
            return op, operands, attrs
        if any([type(origin.key) is Remap for origin in chain]):  # noqa: C419 (faster)
            if not self._is_writable():
                raise remaps.read_only()
            if (
                op.inplace
                and all(origin.key.op.name in THROUGH for origin in chain)
                and _takes_writes(chain[0].root._h)
            ):
                return _as_one_op(chain, op, operands, attrs)
        handles = self._refresh(whole=True)
        for origin in reversed(chain):
            scratch = Operand()
            scratch._h = handles.pop()
            update(op, scratch, operands, attrs)
            if isinstance(key := origin.key, Key):
                op, operands, attrs = _SETITEM, (scratch._h, *key.operands), {"index": key.template}
            else:
                op, operands, attrs = _SETITEM, (remaps.undone(key, handles[-1], scratch._h),), {"index": (ELLIPSIS,)}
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
        if dtype in INTEGRAL and (
            isinstance(value, float) or (isinstance(value, np.generic) and value.dtype in REAL_NUMERIC)
        ):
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
        if self._ahead is not None and (array := self._ahead.read(self, timeout)) is not None:
            return array  # type: ignore[no-any-return]
        try:
            handle = self._handle() if timeout is None else self._handle_by(timeout=timeout)
        except DeadlineExceededError:
            raise
        except FarsideError:
            # No op can be issued while the executor is in its error state, but a view of a good base is readable.
            chain = self._chain()
            if not chain or any(origin.key.operands and origin.key.selection is None for origin in chain):
                raise
            return peek(chain[0].root._h, [_without_operands(origin.key) for origin in chain], timeout)
        return handle.read(timeout)

    def _export(self) -> Array:
        """The memory of an array on the client, which from now on others may read and write."""
        if self._origin is not None:
            base, key = self._origin.base, self._origin.key
            if isinstance(key, Remap):
                return key.op.kernel(base._export(), **key.attrs)  # type: ignore[no-any-return]
            index = numpy_key(key.template, [np.asarray(operand) for operand in key.operands])
            return base._export()[index if ... in index else (*index, ...)]
        with self._lock():
            self._recall()
            return self._handle().share()

    def _rooted(self, key: Key) -> tuple[Storage, Key]:
        """The array that owns what `key` selects from this one, and the key that selects it there."""
        if (origin := self._origin) is None:
            return self, key
        base = origin.base  # held from here on, so that no other thread makes this array inherit from it
        if origin.key.selection is None or key.selection is None or range(0) in key.selection:
            return self, key
        return base, keys.compose(origin.key.selection, key.selection, base._shape())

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


_ALONE = _only_the_origin()  # measured, because what a call adds to a reference count differs between Python versions


def _keeps_order(key: Key | Remap) -> bool:
    """Whether a view is all of its base, in the same order."""
    return not key.template if isinstance(key, Key) else key.op is _RESHAPE


def _beside(base: Handle, key: Key | Remap) -> Device | None:
    return None if key.op.pinned else base.device


def _without_operands(key: Key | Remap) -> tuple[Op, Attrs]:
    return key.op, key.attrs if key.selection is None else {"index": keys.without_operands(key.selection)}


def _takes_writes(root: Handle) -> bool:
    """Whether a write can follow its views on the device. Otherwise each is written back to its base as a whole."""
    device = root.device
    if SCOPE.get().interceptors or root.shared:
        return False
    if isinstance(device, RemoteDevice):
        return device.spec.device_type == "CPU" and not device.worker.abilities.lack([WRITE])
    return device.is_local


def _as_one_op(chain: list[_Origin], op: Op, operands: Any, attrs: Attrs) -> tuple[Op, tuple[Any, ...], Attrs]:
    target = Handle()
    target.spec = chain[-1].spec
    stages = [(origin.key.op, origin.key.operands, origin.key.attrs) for origin in chain]
    stages.append((op, to_handles(op, (target, *operands), keep=False)[1:], attrs))
    steps = tuple([(op.name, tuple(attrs.items()), len(own)) for op, own, attrs in stages])
    return WRITE, tuple([x for _, own, _ in stages for x in own]), {"steps": steps}


def _check_narrowing(op: Op, result: TensorSpec, target: TensorSpec) -> None:
    if not np.can_cast(result.dtype, target.dtype, "same_kind"):
        raise DTypeError(f"a result of dtype {result.dtype} cannot be stored in place as {target.dtype}", op=op.name)
    if result.ndim != target.ndim:
        raise InvalidArgumentError(f"a result of shape {result.shape} does not fit {target.shape}", op=op.name)
