"""How a mutable array with NumPy's views is kept up on top of immutable handles.

An array that owns its value, a root, holds a handle in `_h`, and a write binds `_h` to a new one. A view holds its base
and a key or a remap. A write through it becomes a write to the root, and its `_h` is only a cache: the root sets it to
ABSENT before each write, and `_handle()` takes it afresh. A cut starts with none, and most never need one.

A root and its views share one lock. It makes one step of reading a handle, issuing an op and binding the result, both
for a write and for filling a view's cache. Other reads need no lock. A write takes its operands' handles before its
lock, so that two arrays which are written from each other cannot deadlock.

Arrays are made with `object.__new__` and only `_h` set, so the other attributes have defaults on the class.
"""

from __future__ import annotations

import _thread
import functools
import gc
import math
import sys
import threading
import weakref
from typing import Any, Self, TypeVar

import numpy as np

from farside.array_api import keys, mirrors, remaps
from farside.array_api.keys import Key
from farside.array_api.origins import Origin, direct_write, write_by_steps
from farside.array_api.remaps import Remap
from farside.core.dtypes import INTEGRAL, REAL_NUMERIC, Array
from farside.core.errors import DeadlineExceededError, DTypeError, FarsideError, InvalidArgumentError, translate
from farside.core.tensor_spec import Shape, TensorSpec
from farside.core.waiting import bounded, holding
from farside.core.wire.codec import cached_spec
from farside.ops.indexing import ELLIPSIS, numpy_key
from farside.ops.table import OPS, Attrs, Op
from farside.runtime import (
    ABSENT,
    SCOPE,
    Cut,
    Device,
    Handle,
    Known,
    Operand,
    UnsupportedOperand,
    apply,
    bequeath,
    cut_of,
    from_array,
    issue,
    peek,
    update,
    within,
    within_cut,
)

_GETITEM, _GATHER, _SETITEM, _RESHAPE = OPS["getitem"], OPS["gather"], OPS["setitem"], OPS["reshape"]

_new, _get_scope = object.__new__, SCOPE.get

S = TypeVar("S", bound="Storage")


class Storage(Operand):
    """The part of `Tensor` that knows where its value is.

    A subclass with state of another kind overrides `_handle`, `_spec`, `_device`, `_select` and `_write`.
    """

    _origin: Origin | None = None
    # Of a root: its views that hold a cached handle, by id, and its lock. Each is made when it is first needed.
    _views: dict[int, weakref.ref[Storage]] | None = None
    _mutex: threading.RLock | None = None
    _ahead: Any = None  # of a row that an iteration gave: the `Ahead` from which it can be read
    _mirror: mirrors.Mirror | None = None  # of a root
    _has_scalars = False  # its elements never change, as NumPy's do not
    _boxed = False  # it has no dimensions, and was made as an array

    @property
    def _is_scalar(self) -> bool:
        """Whether it stands for one of NumPy's scalars, which never change."""
        return False

    def _root(self) -> Storage:
        return self if self._origin is None else self._origin.root

    def _lock(self) -> threading.RLock:
        root: Storage = self if self._origin is None else self._origin.root
        if root._mutex is None:
            lock = _thread.RLock()
            root._mutex = root._mutex or lock  # with no call in between, at which another thread could run
        return root._mutex

    def _handle(self) -> Handle:
        handle: Any = self._h
        if (origin := self._origin) is not None and origin.cut and handle.epoch and handle.id > handle.epoch.good:
            handle = self._h = ABSENT  # The op that took the cut was not the user's, and shares no fate with it.
        if handle is ABSENT and origin is not None:
            return holding([self._lock()], self._refresh)[-1]
        if type(handle) is Known:
            return holding([self._lock()], self._upload)
        return handle  # type: ignore[no-any-return]

    def _upload(self) -> Handle:
        """Tapes and traces that are open now take a known scalar for one that was on its device before them."""
        if type(known := self._h) is Known:
            with within(SCOPE.get().replace(interceptors=()) if SCOPE.get().interceptors else SCOPE.get()):
                self._h = from_array(known.read(), known.device)
        return self._h

    @bounded
    def _handle_by(self, *, timeout: float | None) -> Handle:
        """Taking a view afresh may have to wait, for another thread's write or for room to issue."""
        return self._handle()

    def _deciding_handle(self, timeout: float | None = None) -> Handle:
        """One that is ready, or has failed, when this array is or has."""
        if self._h is ABSENT and self._origin is not None and self._origin.cut is not None:
            return self._root()._h
        return self._h if type(self._h) is Known else self._handle_by(timeout=timeout)

    def _refresh(self, *, whole: bool = False) -> list[Handle]:
        """The handles of the chain of bases that ends in this array: from the nearest at hand, or else the root's."""
        chain, array = [], self
        while array._origin is not None and (whole or array._h is ABSENT):
            chain.append((array, array._origin))
            array = array._origin.base
        handles = [array._h]
        for view, origin in reversed(chain):
            handle = view._h
            if handle is ABSENT:
                handle = _taken(origin, handles[-1])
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
        if self._origin is not None:
            with self._lock():
                self._inherit()
        if not key.view or self._is_scalar:
            (view._h,) = apply(_GETITEM if key.basic else _GATHER, (self, *key.operands), {"index": key.template})
            return
        with self._lock():
            (view._h,) = apply(_GETITEM, (self, *key.operands), {"index": key.template})
            view._attach(*self._rooted(key))

    def _in_root(self, key: Any) -> tuple[Storage, Any]:
        """For the fast path of a view: its root and the same key there, or else a key of None."""
        origin: Any = self._origin
        root = origin.root
        if origin.cut is not None:
            return root, within_cut(origin.cut, origin.words, key)
        return root, key if origin.base is root and type(origin.key) is Key and not origin.key.template else None

    def _cut(self, key: Any, view: Storage, depth: int) -> bool:
        """The fast path of `_select`, for a root on a worker and a key as it was written. A view needs no op."""
        x: Any = self._h
        if (epoch := x.epoch) is None or epoch.scope is not _get_scope().token or not (found := cut_of(key, x.spec)):
            return False
        cut, words = found
        if cut.is_element:
            waiting = (sequencer := epoch.sequencer).last_id < sequencer.waiting_until
            if (waiting or self._mirror) and self._has_scalars and (known := mirrors.element(self, x, words, waiting)):
                view._h = known
                return True
            view._h = handle = issue(_GETITEM, x, cut, (x.id, *words), Operand, depth)
            return handle is not None
        if not epoch.sequencer.admitted:  # as in the error state
            return False
        if self._mutex is None:
            self._lock()  # which also tells `_step_aside` to look for views
        origin = view._origin = _new(Origin)
        origin.base = origin.root = self
        origin.cut = cut
        origin.words = words
        origin.spec = cut.spec
        origin.born = x.id
        view._h = ABSENT
        return True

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
                view._attach(self._origin.base if self._origin.keeps_order else self, remap)
        return view

    def _chain(self) -> list[Origin]:
        """The way from the root to this array."""
        chain, array = [], self
        while (origin := array._origin) is not None:
            chain.append(origin)
            array = origin.base
        return chain[::-1]

    def _strides(self) -> remaps.Strides:
        """Those that it would have in NumPy, if its root were in C order."""
        strides: Any = remaps.c_strides(self._root()._spec())
        for origin in self._chain():
            strides = remaps.strides_of(origin.key, origin.base._spec(), strides, origin.spec)
        return strides  # type: ignore[no-any-return]

    def _inherit(self) -> None:
        """Become a root, if this is the heir of one. Then it is written, and its views made, without a detour."""
        origin = self._origin
        if (
            origin
            and origin.is_heir()
            and not (SCOPE.get().interceptors or origin.root._h.shared or origin.root._h.trace)
        ):
            handle = self._handle()
            bequeath(origin.root._h, handle)
            origin.root._recall()
            self._h, self._mutex, self._origin = handle, origin.root._mutex, None

    def _become(self, handle: Handle) -> None:
        """Bind a root that has no views to a value that has just been made of its present one."""
        bequeath(self._h, handle)
        self._h = handle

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
            origins = [origin for origin in gc.get_referrers(self) if type(origin) is Origin]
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
        row._h, row._origin = ABSENT, Origin(base, key, cached_spec(spec.shape[1:], spec.dtype), base._root())
        return row

    def _attach(self, base: Storage, key: Key | Remap) -> None:
        """Turn this array, which has been read as `base[key]` under the lock that is still held, into a view."""
        handle, self._h, root = self._h, ABSENT, base._root()
        self._origin = Origin(base, key, handle.spec, root)
        if not handle.spec.shape:
            self._boxed = True
        root._lend(self, handle)

    def _write(self, op: Op, operands: tuple[Any, ...], attrs: Attrs) -> None:
        """Replace the value by `op(self, *operands)`. Every write comes through here, or `_write_quickly`."""
        operands = tuple([x._handle() if isinstance(x, Storage) and x._origin else x for x in operands])
        with self._lock():
            root = self
            if self._origin is not None:
                self._inherit()
            if self._origin is not None:
                chain, root = self._chain(), self._origin.root
                op, operands, attrs = direct_write(chain, op, operands, attrs) or write_by_steps(
                    chain, self._refresh(whole=True), op, operands, attrs
                )
            if root._views:
                root._recall()
            update(op, root, operands, attrs)

    def _write_quickly(self, op: Op, cut: Cut | None, words: tuple[int, ...], operand: Any, depth: int) -> bool:
        """The fast path of `_write`, for a root or a cut of one. False if it has done nothing."""
        with self._mutex or self._lock():
            if self._views:
                self._recall()
            x: Any = self._h
            if x.epoch is None or sys.getrefcount(x) != _ALONE:
                return False
            x.copies = None
            made = issue(op, x, cut or x.spec._key, (x.id, *words), operand, depth, self)
            if self._mirror is not None and made is not None and cut is not None and cut.is_element:
                value = operand._h if isinstance(operand, Operand) else operand
                self._mirror.follow(x, made, words, value.value if type(value) is Known else value)
            return made is not None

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

    def _combine(self, op: Op, other: Any, depth: int = 4) -> Self:
        """`self += other` and its kin. `depth` is as for `issue`."""
        if (origin := self._origin) is None:
            if self._h.epoch is not None and self._write_quickly(op, None, (), other, depth):
                return self
        elif origin.cut is not None and origin.root._write_quickly(op, origin.cut, origin.words, other, depth):
            return self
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
        if type(self._h) is Known:
            return self._h.read()  # type: ignore[no-any-return]
        if self._ahead is not None and (array := self._ahead.read(self, timeout)) is not None:
            return array  # type: ignore[no-any-return]
        try:
            handle = self._handle() if timeout is None else self._handle_by(timeout=timeout)
        except DeadlineExceededError:
            raise
        except FarsideError:
            # No op can be issued while the executor is in its error state, but a view of a good base is readable.
            ops: Any = [origin.as_op() for origin in self._chain()]
            if not ops or None in ops:
                raise
            return peek(self._root()._h, ops, timeout)
        return handle.read(timeout)

    def _export(self) -> Array:
        """The memory of an array on the client, which from now on others may read and write."""
        if self._origin is not None:
            base, key = self._origin.base, self._origin.key
            if isinstance(key, Remap):
                return key.op.kernel(base._export(), **key.attrs)  # type: ignore[no-any-return]
            index = numpy_key(key.template, [np.asarray(operand) for operand in key.operands])
            return base._export()[index if ... in index else (*index, ...)]  # type: ignore[no-any-return]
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


def _sole_holder() -> int:
    array = Storage()
    handle = array._h = Handle()
    return sys.getrefcount(handle)


_ALONE = _sole_holder()  # measured, because what a call adds to a reference count differs between Python versions


def _taken(origin: Origin, base: Any) -> Handle:
    """A view's handle, from its base's."""
    scope = SCOPE.get()
    if origin.cut is not None and base.epoch is not None:
        if handle := issue(_GETITEM, base, origin.cut, (base.id, *origin.words), Operand, 1):
            return handle  # type: ignore[no-any-return]
        if base.id == origin.born and scope.interceptors:  # They came after the view, which only put off its op.
            with within(scope.replace(interceptors=())):
                return _taken(origin, base)
    key = origin.key
    return apply(key.op, (base, *key.operands), key.attrs, None if key.op.pinned else base.device)[0]


def _check_narrowing(op: Op, result: TensorSpec, target: TensorSpec) -> None:
    if not np.can_cast(result.dtype, target.dtype, "same_kind"):
        raise DTypeError(f"a result of dtype {result.dtype} cannot be stored in place as {target.dtype}", op=op.name)
    if result.ndim != target.ndim:
        raise InvalidArgumentError(f"a result of shape {result.shape} does not fit {target.shape}", op=op.name)
