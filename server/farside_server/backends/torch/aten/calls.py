"""Running one ATen op on storages, and making its results what the client was promised."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from farside.core.errors import FarsideError, InvalidArgumentError, UnimplementedError
from farside.core.tensor_spec import TensorSpec
from farside.ops.aten.allowed import ELEMENTWISE, SAVING
from farside.ops.aten.calls import Invocation, new_views, result_specs, to_text
from farside.ops.aten.operators import STATE
from farside.ops.aten.views import View
from farside.ops.environment import Environment
from farside_server.backends.torch.aten.guards import guard_for, workspace_of
from farside_server.backends.torch.aten.storages import Saved, Storage, check_storage

_UNRESERVED_BYTES = 64 << 10
_DRAWING = threading.Lock()  # many random ops take no generator, and so share the process's


class Caller:
    """The kernel for one signature."""

    def __init__(self, description: Any, outputs: Sequence[TensorSpec], device: torch.device) -> None:
        try:
            self._call = Invocation(description)
            self._promised = [View.decode(view) for view in description.get("results", ())]
        except FarsideError:
            raise
        except (AttributeError, KeyError, RuntimeError, TypeError, ValueError) as error:
            raise InvalidArgumentError(f"the description of a torch op is malformed: {error!r:.200}") from None
        operator = self._operator = self._call.operator
        self._outputs, self._device = list(outputs), device
        if self._outputs != result_specs(operator, self._promised):
            raise InvalidArgumentError(f"the sizes of the results of aten::{operator.name} are not those of its views")
        self.writes = bool(self._call.written)
        self._checked = operator.meta is None
        self._results: Any = None
        self._function = operator.function if self._call.has_number_for_tensor else operator.strict or operator.function
        self._guard = guard_for(operator)
        self._workspace = workspace_of(operator, self._call.views)
        self._takes_saved = operator.family.removesuffix("_backward") in (*SAVING, "log_sigmoid")
        self._clears = operator.family in ("empty", "empty_strided")  # or it would show what other tensors held
        # Its one result has a buffer of its own that is no larger than it needs.
        self._is_tight = operator.family in ELEMENTWISE and not any(x.conjugated or x.negated for x in self._call.views)

    def _check(self, numbers: Sequence[Any]) -> None:
        """The memory that the op is charged is the client's word, so the meta kernel runs here too."""
        prediction = self._call.predict(numbers, self._device.type == "cpu")
        if prediction.resized or list(new_views(prediction.results)) != self._promised:
            raise UnimplementedError(
                f"the worker's torch {torch.__version__} gives aten::{self._operator.name} other results than the "
                "client's; give both one release"
            )
        self._results, self._checked = prediction.results, True

    def run(self, env: Environment, *inputs: Any) -> list[Any]:
        call = self._call
        if len(inputs) != len(call.views) + 1:
            raise InvalidArgumentError(f"aten::{self._operator.name} was given the wrong number of storages")
        storages, numbers = inputs[:-1], call.numbers.unpack(inputs[-1])
        for storage in storages:
            if type(storage) is not Storage:
                storages = self._with_saved(storages)
                break
        if not self._checked:
            self._check(numbers)
        args, kwargs = call.arguments(storages, numbers, self._device)
        state = kwargs.pop(STATE, None) if kwargs else None
        if self._guard is not None or self._workspace:
            self._make_room(env, args, kwargs)
        if state is None:
            result = self._function(*args, **kwargs)
        else:
            with _drawing_from(state, self._device):
                result = self._function(*args, **kwargs)
        if type(view := self._results) is View:
            if self._is_tight and (result.dtype, result.shape, result.stride()) == view[:3]:
                return [Storage(result, view, self._outputs[0])]
            return [self._stored(result.zero_() if self._clears else result, view, 0)]
        if type(view) is int:
            return []
        if self._operator.meta is None:
            return _described(result if isinstance(result, tuple) else (result,))
        pairs = _new_results(result, self._results)
        return [self._stored(tensor, view, position) for position, (tensor, view) in enumerate(pairs)]

    def _make_room(self, env: Environment, args: list[Any], kwargs: dict[str, Any]) -> None:
        if self._workspace > _UNRESERVED_BYTES:  # first, as a guard may read every element of an expanded input
            env.reserve(self._workspace)
        if self._guard is not None and (more := self._guard(self._operator.named(args, kwargs))) > _UNRESERVED_BYTES:
            env.reserve(more)

    def _with_saved(self, storages: Sequence[Any]) -> Any:
        for storage in storages:
            check_storage(storage)
        return [_Actual(x) if self._takes_saved and isinstance(x, Saved) else x for x in storages]

    def _stored(self, tensor: Any, view: View, position: int) -> Storage:
        if tensor is None:
            tensor = view.empty(self._device).zero_()
        if tensor.shape != view.shape or tensor.dtype is not view.dtype:
            if tensor.shape == view.shape and self._operator.family.endswith("_backward"):
                return Storage(view.empty(self._device).copy_(tensor), view, view.spec)  # Autograd converts it anyway.
            if position and self._operator.family in SAVING:
                return Saved(tensor, view)
            raise UnimplementedError(
                f"aten::{self._operator.name} gave {tensor.dtype} {tuple(tensor.shape)} on {self._device}, where "
                f"torch's meta kernel promised {view.dtype} {view.shape}; move its inputs to the client with .cpu()"
            )
        return _storage_of(tensor, view, self._outputs[position])


class _Actual:
    def __init__(self, saved: Saved) -> None:
        self._tensor = saved.actual

    def seen_as(self, view: View, offset: int) -> torch.Tensor:
        return self._tensor


def _storage_of(tensor: torch.Tensor, view: View, spec: TensorSpec) -> Storage:
    """Kernels may choose other strides than their meta kernels, or give a part of a larger buffer."""
    if tensor.untyped_storage().nbytes() != spec.nbytes or tensor.is_conj() or tensor.is_neg():
        tensor = view.empty(tensor.device).copy_(tensor)
    elif (strides := tensor.stride()) != view.strides:
        same = all(size < 2 or a == b for size, a, b in zip(view.shape, strides, view.strides, strict=True))
        tensor = tensor.as_strided(view.shape, view.strides) if same else view.empty(tensor.device).copy_(tensor)
    return Storage(tensor, view, spec)


def _new_results(result: Any, form: Any) -> Iterator[tuple[Any, View]]:
    if isinstance(form, View):
        yield result, form
    elif isinstance(form, list):
        for part, its_form in zip(result, form, strict=True):
            yield from _new_results(part, its_form)


def _described(results: Sequence[torch.Tensor]) -> list[Any]:
    views = [View.dense_like(result) for result in results]
    description = np.frombuffer(to_text([view.encode() for view in views]).encode(), np.uint8)
    return [*[_storage_of(x, view, view.spec) for x, view in zip(results, views, strict=True)], description]


@contextlib.contextmanager
def _drawing_from(state: torch.Tensor, device: torch.device) -> Iterator[None]:
    if device.type == "cuda":
        torch.cuda.init()
    generator = torch.default_generator if device.type == "cpu" else torch.cuda.default_generators[device.index]
    with _DRAWING:
        theirs = generator.get_state()
        ours = state[: len(theirs)]
        try:
            generator.set_state(ours.to("cpu", copy=True))
            yield
            ours.copy_(generator.get_state())
        finally:
            generator.set_state(theirs)
