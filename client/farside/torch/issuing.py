"""From a call of an ATen op to an instruction in a queue.

The first call with given shapes, strides and dtypes runs the op's meta kernel, and leaves a `Form`. A later one only
gathers the same key, and with it the storages' handles and the numbers that ride in the instruction.
"""

from __future__ import annotations

import itertools
import json
import struct
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from operator import call as invoke
from typing import Any

import numpy as np
import torch
from torch import Tensor

from farside.core.call_site import current_site, program_frame_from
from farside.core.errors import (
    FarsideError,
    IntegerOverflowError,
    InvalidArgumentError,
    UnimplementedError,
    translate,
)
from farside.ops.aten import CALL
from farside.ops.aten.allowed import ELEMENTWISE, NORMS
from farside.ops.aten.calls import Invocation, Prediction, describe, new_views, result_specs, to_text
from farside.ops.aten.operators import Operator
from farside.ops.aten.private import has_kernel
from farside.ops.aten.views import View
from farside.runtime import Call, LocalHandle, RemoteDevice, RemoteHandle, Role, repeat
from farside.torch import private
from farside.torch.places import check_runs_torch, device_at, pinned_for

Kernel = Callable[..., Any]

_MAX_FORMS = 16384
_RENAMED = (
    "use() or the current context has changed since one was made, and torch takes them for one device. Go back to the"
    " earlier choice, or move the older tensor or model with .cpu().to(device)"
)
_NUMBERS = frozenset({bool, int, float})
_ALWAYS, _NEVER = itertools.repeat(True), itertools.repeat(False)
_forms: dict[tuple[Any, ...], Form] = {}
_default_dtype = torch.get_default_dtype


class TorchArgumentError(InvalidArgumentError, RuntimeError):
    """A mistake for which torch raises a RuntimeError, so that is what its users catch."""


class MissedUpdate:
    """What a report of errors lists for a storage that an op failed to change. It equals the tensors that view that."""

    def __init__(self, tensor: Tensor) -> None:
        self._storage = weakref.ref(tensor.untyped_storage())
        self.shape, self.dtype, self.device = tensor.shape, tensor.dtype, tensor.device

    @property
    def name(self) -> str:
        return f"a {self.dtype} tensor of shape {tuple(self.shape)} on {self.device}"

    def __eq__(self, other: object) -> bool:
        return other is self or (isinstance(other, Tensor) and other.untyped_storage() is self._storage())

    __hash__ = object.__hash__

    def __repr__(self) -> str:
        return f"<{self.name}>"


def _record_of(tensor: Tensor) -> weakref.ref[MissedUpdate]:
    """Weak, so that a temporary which has gone is not reported."""
    notes = tensor.untyped_storage().__dict__
    if "record" not in notes:
        notes["record"] = MissedUpdate(tensor)
    return weakref.ref(notes["record"])


def handle_of(tensor: Tensor) -> RemoteHandle:
    try:
        return tensor.untyped_storage().handle  # type: ignore[no-any-return]
    except AttributeError:
        raise UnimplementedError("this tensor was made from an address, and has no memory on any worker") from None


def literal(data: bytes) -> LocalHandle:
    return LocalHandle(np.frombuffer(data, np.uint8), literal=True)


def maker_of(view: View, device: torch.device) -> Callable[[RemoteHandle], Tensor]:
    return private.tensor_maker(device, view.dtype, view.shape, view.strides, view.nbytes)


def _scan(
    values: Iterable[Any], loose: Iterable[bool], key: list[Any], tensors: list[Any], handles: list[Any], numbers: Any
) -> None:
    """It takes the arguments in the order in which `Invocation` does."""
    for value, is_loose in zip(values, loose):  # noqa: B905
        kind = type(value)
        if kind is Tensor or isinstance(value, Tensor):
            try:
                handle = value.untyped_storage().handle
            except AttributeError:
                _scan_stranger(value, key, numbers)
            else:
                key += (handle.spec._key, value.dtype, value.shape, value.stride())
                tensors.append(value)
                handles.append(handle)
                numbers.append(value.storage_offset())
        elif kind in _NUMBERS:
            if is_loose:
                key.append(kind)
                numbers.append(value)
            else:
                key += (kind, value)
        elif kind is list or kind is tuple:
            key += (list, len(value))
            _scan(value, _ALWAYS if is_loose else _NEVER, key, tensors, handles, numbers)
        elif kind is complex:
            key.append(kind)
            numbers += (value.real, value.imag)
        else:
            key.append(value)


def _scan_stranger(tensor: Tensor, key: list[Any], numbers: list[Any]) -> None:
    if tensor.ndim or not tensor.is_cpu:
        raise _mixed(private.NAME, tensor.device)
    number = tensor.item()
    key += (Tensor, tensor.dtype)
    numbers += (number.real, number.imag) if type(number) is complex else (number,)


def _mixed(first: object, second: object, advice: str = "move one with .to()") -> FarsideError:
    return TorchArgumentError(
        f"Expected all tensors to be on the same device, but found {first} and {second}; {advice}",
        call_site=current_site(),
    )


class Form:
    """All that the calls with one key have in common."""

    def __init__(
        self, operator: Operator, description: dict[str, Any], numbers: list[Any], index: int, on_cpu: bool
    ) -> None:
        call = Invocation(description)
        self.role = Role(f"aten::{operator.name}", True)
        self.device = torch.device(private.NAME, index)
        self.pack, self.written = call.numbers.pack, call.written
        self.sized = operator.meta is not None
        self.results, self.resized = call.predict(numbers, on_cpu) if self.sized else Prediction(None, {})
        views = list(new_views(self.results))
        self.widened = _needs_the_default(operator, description, call, views)
        self.makers = [maker_of(view, self.device) for view in views]
        self.only_maker = self.makers[0] if isinstance(self.results, View) else None
        self.attrs = {
            "call": to_text(description | {"results": [view.encode() for view in views]}),
            "results": tuple([(spec.shape, spec.dtype) for spec in result_specs(operator, views)]),
        }

    def assemble(self, outputs: Sequence[RemoteHandle], tensors: list[Tensor]) -> Any:
        if not self.sized:
            return self._described(outputs)
        return _filled(self.results, map(invoke, self.makers, outputs), tensors)

    def _described(self, outputs: Sequence[RemoteHandle]) -> Any:
        made = []
        for handle, encoded in zip(outputs, json.loads(outputs[-1].read().tobytes()), strict=False):
            view = View.decode(encoded)
            handle.spec = view.spec
            made.append(maker_of(view, self.device)(handle))
        return made if len(made) > 1 else made[0]


def _needs_the_default(operator: Operator, description: Any, call: Invocation, outputs: list[View]) -> bool:
    """Whether it computes in the default dtype, which on a worker is always float32."""
    default, named = _default_dtype(), operator.named(description["args"], description["kwargs"])
    in_place = any(p.written and not p.is_out for p in operator.parameters.values())
    inputs = [view for n, view in enumerate(call.views) if in_place or n not in call.written]
    if default is torch.float32 or named.get("dtype") is not None or any(map(_is_inexact, inputs)):
        return False
    if operator.family not in ELEMENTWISE or in_place or "mask" in named:
        return any(view.dtype is default for view in outputs)
    if {"number": "float"} in named.values() or {"number": "complex"} in named.values():
        return True
    if call.written:  # The dtype of `out=` does not tell, so the op is tried without one.
        storages = [_Sample() for _ in call.views]
        args, kwargs = call.arguments(storages, [1] * (call.numbers.size // 8), torch.device("cpu"))
        kwargs = {name: value for name, value in kwargs.items() if not operator.parameters[name].is_out}
        return bool(getattr(getattr(torch.ops.aten, operator.family)(*args, **kwargs), "dtype", None) is default)
    return any(view.dtype is default for view in outputs)


class _Sample:
    def seen_as(self, view: View, offset: int) -> Tensor:
        return torch.ones(1, dtype=view.dtype, device="cpu")


def _is_inexact(view: View) -> bool:
    return bool(view.dtype.is_floating_point or view.dtype.is_complex)


def _widened(name: str, value: Any) -> Any:
    return value.to(_default_dtype()) if isinstance(value, Tensor) and name != "condition" else value


def _filled(form: Any, made: Iterator[Tensor], given: list[Tensor]) -> Any:
    if type(form) is list:
        return [_filled(item, made, given) for item in form]
    return form if form is None else given[form] if type(form) is int else next(made)


def _new_form(operator: Operator, args: Any, kwargs: Any, numbers: list[Any], index: int, on_cpu: bool) -> Form:
    try:
        return Form(operator, describe(operator, args, kwargs), numbers, index, on_cpu)
    except Exception as cause:
        plain = isinstance(cause, RuntimeError | AssertionError) and not isinstance(cause, NotImplementedError)
        error = TorchArgumentError(str(cause)) if plain and not isinstance(cause, FarsideError) else translate(cause)
        error.op, error.call_site = f"aten::{operator.name}", current_site()
        raise error from None


def _device_of(tensors: list[Tensor], handles: list[RemoteHandle]) -> RemoteDevice:
    device = handles[0].device
    for tensor, handle in zip(tensors, handles, strict=True):
        if handle.device is not device:
            handles[0].check()
            handle.check()
            found = f"{tensors[0].device} ({device})", f"{tensor.device} ({handle.device})"
            raise _mixed(*found, _RENAMED) if tensor.device == tensors[0].device else _mixed(*found)
    return device


def kernel_for(operator: Operator) -> Kernel:
    """The function that issues an operator. Numbers and tensors on the CPU with no dimensions may stand for tensors."""
    loose = [name in operator.loose for name in operator.parameters]
    loose_names = operator.loose
    sees_flags = has_kernel(operator.name, "Conjugate") or has_kernel(operator.name, "Negative")
    writes_lists = operator.family.startswith(("_foreach_", "_fused_", "_amp_"))
    is_norm, get_frame = operator.family in NORMS, sys._getframe

    def kernel(*args: Any, **kwargs: Any) -> Any:
        key: list[Any] = [operator, _default_dtype()]
        tensors: list[Any] = []
        handles: list[Any] = []
        numbers: list[Any] = []
        _scan(args, loose, key, tensors, handles, numbers)
        if kwargs:
            key += kwargs
            _scan(kwargs.values(), map(loose_names.__contains__, kwargs), key, tensors, handles, numbers)
        if sees_flags:
            key += [(tensor.is_conj(), tensor.is_neg()) for tensor in tensors]
        epoch: Any
        if handles:
            index, epoch, device = tensors[0].get_device(), handles[0].epoch, None
        else:
            index = (kwargs.get("device") or args[-1]).index or 0
            device = device_at(index)
            epoch = pinned_for(device).epoch_on(device)
        on_cpu = is_norm and epoch.device.spec.device_type == "CPU"
        key += (index, on_cpu)
        form = _forms.get(known := tuple(key))
        if form is None:
            if len(_forms) >= _MAX_FORMS:
                _forms.clear()
            form = _forms[known] = _new_form(operator, args, kwargs, numbers, index, on_cpu)
        try:
            packed = form.pack(*numbers)
        except struct.error:
            raise IntegerOverflowError(f"aten::{operator.name} takes no integer of over 63 bits here") from None
        writes = tuple([_record_of(tensors[position]) for position in form.written]) if form.written else ()
        outputs: Any = epoch and repeat(epoch, form, handles, packed, writes, program_frame_from(get_frame(1)))
        if outputs is None:
            device = device or _device_of(tensors, handles)
            if form.resized:
                for position, view in form.resized.items():
                    _resize_output(operator, tensors[position], view, args)
                return kernel(*args, **kwargs)
            if form.widened and "dtype" in operator.parameters:
                return kernel(*args, **kwargs | {"dtype": _default_dtype()})
            if form.widened and tensors:
                return kernel(*map(_widened, operator.parameters, args), **kwargs)
            check_runs_torch(device)
            call = Call(CALL, (*handles, literal(packed)), form.attrs, writes=writes, role=form.role)
            outputs = pinned_for(device).run(call, device, form)
        if (make := form.only_maker) is not None:
            return make(outputs[0])
        if writes_lists:  # torch leaves this to the kernel, and without it a stale backward pass would not be refused.
            torch.autograd.graph.increment_version([tensors[position] for position in form.written])
        return tensors[form.results] if type(form.results) is int else form.assemble(outputs, tensors)

    return kernel


def _resize_output(operator: Operator, tensor: Tensor, view: View, inputs: Sequence[Any]) -> None:
    """Only an `out=` may change its shape, and only if it is not an input too."""
    if any(x is tensor for value in inputs for x in (value if isinstance(value, list | tuple) else (value,))):
        raise TorchArgumentError(
            f"output with shape {list(tensor.shape)} doesn't match the broadcast shape {list(view.shape)}",
            op=f"aten::{operator.name}",
            call_site=current_site(),
        )
    if view.extent > view.nbytes:
        raise UnimplementedError("this op cannot resize its `out=` tensor on a worker; give one of the right shape")
    tensor.resize_(view.shape).as_strided_(view.shape, view.strides)
