"""Variables: state that stays on its device and outlives errors."""

from __future__ import annotations

import itertools
from typing import Any, Self

import numpy as np

from farside.array_api.creation import asarray
from farside.array_api.keys import Key, as_integers
from farside.array_api.storage import Storage
from farside.array_api.tensor import Tensor, TensorLike, wrap
from farside.core.dtypes import INTEGRAL
from farside.core.errors import translate
from farside.core.tensor_spec import Shape, TensorSpec
from farside.ops import variables
from farside.ops.table import OPS, Attrs, Op
from farside.runtime import (
    ABSENT,
    SCOPE,
    Call,
    Device,
    Executor,
    Handle,
    RemoteDevice,
    UnsupportedOperand,
    context_of,
    dispatch_call,
    place,
    scopes,
    to_handles,
)

_numbers = itertools.count(1)


class Variable(Tensor):
    """A value on a device that is changed in place, each update whole or not at all.

    It lives where an op on `initial` would run. It can stand wherever a tensor can, and each use is a snapshot. Clients
    that give the same `shared_name` on one device get one variable, which keeps its first initial value.
    """

    _resource: Handle  # the variable itself, as opposed to a value of it; never copied to another device
    name: str

    def __init__(self, initial: TensorLike, *, shared_name: str | None = None) -> None:
        scope = SCOPE.get()
        if isinstance(initial, list | tuple):
            initial = asarray(initial)
        call = Call(variables.CREATE, to_handles(variables.CREATE, (initial,), keep=True), {"shared_name": shared_name})
        if shared_name is None:
            (self._resource,) = dispatch_call(call)
        else:
            # Only the worker can tell whether the name is taken by another shape or dtype, so wait for its answer.
            device = place(call, scope)
            executor = Executor._of(context_of(device), False) if isinstance(device, RemoteDevice) else Executor(False)
            with scopes.restored(), executor:
                (self._resource,) = dispatch_call(call)
        self._resource.known_spec()
        self._h = ABSENT
        self.name = shared_name or f"Variable:{next(_numbers)}"

    def assign(self, value: TensorLike) -> Self:
        """Replace the value by one of the same shape and dtype, or fill it with one number."""
        return self._update(variables.ASSIGN, self._converted(value))

    def assign_add(self, value: TensorLike) -> Self:
        return self._update(variables.ASSIGN_ADD, self._converted(value))

    def assign_sub(self, value: TensorLike) -> Self:
        return self._update(variables.ASSIGN_SUB, self._converted(value))

    def scatter_add(self, indices: TensorLike, updates: TensorLike) -> Self:
        """Add `updates[i]` to the row `indices[i]`, for every `i`. A row that is named twice gets both."""
        return self._update(variables.SCATTER_ADD, self._converted(updates), as_integers(indices))

    def astype(self, dtype: Any, *, copy: bool = True) -> Tensor:
        return wrap(self._handle()).astype(dtype, copy=False)

    def __hash__(self) -> int:
        return id(self)

    def __copy__(self) -> Variable:
        with scopes.restored(), scopes.device(self.device):
            return Variable(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return Variable, (self._pickled(),)

    def _converted(self, value: TensorLike) -> TensorLike:
        """A list has no dtype of its own, so it takes the variable's if that loses nothing but precision."""
        if not isinstance(value, list | tuple):
            return value
        try:
            natural, dtype = np.asarray(value), self.dtype
            fits = np.can_cast(natural.dtype, dtype, "same_kind") or {natural.dtype, dtype} <= INTEGRAL
            return np.asarray(value, dtype) if fits or not natural.size else natural
        except (TypeError, ValueError, OverflowError) as error:
            raise translate(error) from None

    def _operands(self, op: Op, operands: tuple[Any, ...]) -> tuple[Handle, ...]:
        return to_handles(op, (self._resource, *operands), keep=bool(SCOPE.get().interceptors))

    def _update(self, op: Op, *operands: Any) -> Self:
        dispatch_call(Call(op, self._operands(op, operands), {}, None, (self,)))
        return self

    def _selected(self, name: str, operands: tuple[Any, ...], attrs: Attrs) -> Handle:
        """An indexed read, made where the variable lives so that only its result has to travel."""
        variable, *others = self._operands(OPS[name], operands)
        if any((x.device._has_components() or x.device._lays_out) and x.device is not variable.device for x in others):
            return dispatch_call(Call(OPS[name], (self._handle(), *others), attrs))[0]  # each member picks its own
        return dispatch_call(Call(variables.SELECT, (variable, *others), {"op": name, **attrs}))[0]

    # What `Storage` leaves to a subclass

    def _handle(self) -> Handle:
        return dispatch_call(Call(variables.READ, (self._resource,), {}))[0]

    def _spec(self) -> TensorSpec:
        return self._resource.spec

    def _shape(self) -> Shape:
        return self._resource.spec.shape

    def _device(self) -> Device:
        return self._resource.device

    def _select(self, key: Key, view: Storage) -> None:
        view._h = self._selected("gather", key.operands, {"index": key.template})

    def _write(self, op: Op, operands: tuple[Any, ...], attrs: Attrs) -> None:
        dispatch_call(Call(variables.UPDATE, self._operands(op, operands), {"op": op.name, **attrs}, None, (self,)))

    def _combine(self, op: Op, other: Any, depth: int = 4) -> Self:
        try:
            self._write(op, (other,), {})
        except UnsupportedOperand:
            return NotImplemented  # type: ignore[no-any-return]
        return self


def variable_of(resource: Handle, name: str) -> Variable:
    variable = object.__new__(Variable)
    variable._resource, variable._h, variable.name = resource, ABSENT, name
    return variable
