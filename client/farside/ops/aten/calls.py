"""One call of an operator as a signature describes it, and what its meta kernel says of the results.

The description is JSON. An argument is a plain value, a list, or an object with one of these keys:

    view      the next storage among the inputs, seen as this `View`; its offset is the next number
    number    the next number, of this Python type (a complex one takes two)
    host      the same, as a tensor on the CPU with no dimensions and this dtype
    constant  a dtype, a memory format, the strided layout, or the device that the op runs on
"""

from __future__ import annotations

import json
import struct
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch

from farside.core.errors import InvalidArgumentError, UnimplementedError
from farside.core.tensor_spec import TensorSpec
from farside.ops.aten.allowed import NORMS
from farside.ops.aten.operators import STATE, Operator, operator_named
from farside.ops.aten.switches import warn_of_switches
from farside.ops.aten.views import DTYPES, View, dtype_name

_FORMATS = ("contiguous_format", "preserve_format", "channels_last", "channels_last_3d", "strided")
_CONSTANTS = {**DTYPES, **{name: getattr(torch, name) for name in _FORMATS}}
_CONSTANT_NAMES = {value: name for name, value in _CONSTANTS.items()}
_CODES = {"bool": "?7x", "int": "q", "float": "d", "complex": "dd"}
META = torch.device("meta")

# Gives an argument from the storages, the numbers and the device.
Getter: TypeAlias = Callable[[Sequence[Any], Sequence[Any], torch.device], Any]


def describe(operator: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    def encode(value: Any, loose: bool) -> Any:
        if isinstance(value, torch.Tensor):
            return {"host": dtype_name(value.dtype)} if value.is_cpu else {"view": View.of(value).encode()}
        if isinstance(value, list | tuple):
            return [encode(item, loose) for item in value]
        if loose and type(value).__name__ in _CODES:
            return {"number": type(value).__name__}
        if value is None or type(value) in (bool, int, float, str):
            return value
        if isinstance(value, torch.device):
            return {"constant": "device"}
        if value not in _CONSTANT_NAMES:
            raise UnimplementedError(f"a worker cannot be given {value!r} for aten::{operator.name}")
        return {"constant": _CONSTANT_NAMES[value]}

    warn_of_switches()
    return {
        "op": operator.name,
        "args": [encode(value, name in operator.loose) for name, value in zip(operator.parameters, args, strict=False)],
        "kwargs": {name: encode(value, name in operator.loose) for name, value in kwargs.items()},
    }


class Prediction(NamedTuple):
    # Nested as the operator's results are. Each is a new tensor's `View`, the number of a storage, or None.
    results: Any
    resized: dict[int, View]  # the `out=` arguments that need another shape, by the number of their storage


class _MetaStorage:
    def __init__(self) -> None:
        self.tensor: Any = None

    def seen_as(self, view: View, offset: int) -> torch.Tensor:
        self.tensor = view.empty(META)
        return self.tensor


class Invocation:
    """A description that has been checked. A storage is anything with `seen_as(view, offset)`."""

    def __init__(self, description: Any) -> None:
        self.operator = operator = operator_named(description["op"])
        self.views: list[View] = []
        self.written: list[int] = []  # the storages that it changes
        self.has_number_for_tensor = False
        self._codes: list[str] = []
        self._count = 0
        args, kwargs = description["args"], description["kwargs"]
        self._args = [self._getter(value, name) for name, value in zip(operator.parameters, args, strict=False)]
        self._kwargs = {name: self._getter(value, name) for name, value in kwargs.items()}
        self.numbers = struct.Struct("<" + "".join(self._codes))
        if "device" in operator.parameters and operator.named(args, kwargs)["device"] is None and not self.views:
            raise InvalidArgumentError(f"aten::{operator.name} was given no device")

    def _take(self, kind: str) -> int:
        self._codes.append(_CODES[kind])
        self._count += 1 + (kind == "complex")
        return self._count - 1 - (kind == "complex")

    def _number(self, kind: str) -> Getter:
        at = self._take(kind)
        if kind == "complex":
            return lambda storages, numbers, device: complex(*numbers[at : at + 2])
        return lambda storages, numbers, device: numbers[at]

    def _getter(self, value: Any, name: str) -> Getter:
        parameter = self.operator.parameters.get(name)
        if parameter is None and name != STATE:
            raise InvalidArgumentError(f"aten::{self.operator.name} has no argument {name[:100]!r}")
        written = parameter is not None and parameter.written
        if name == "device" and value not in (None, {"constant": "device"}):
            raise InvalidArgumentError("an op cannot name another device than its own")
        match value:
            case {"view": encoded}:
                view, position, at = View.decode(encoded), len(self.views), self._take("int")
                self.views.append(view)
                self.written += [position] * written
                return lambda storages, numbers, device: storages[position].seen_as(view, numbers[at])
            case {"number": kind} if name in self.operator.loose:
                self.has_number_for_tensor |= parameter is not None and parameter.type == "Tensor"
                return self._number(kind)
            case {"host": named} if not written and name in self.operator.loose:
                dtype = DTYPES[named]
                number = self._number(type(torch.zeros((), dtype=dtype, device="cpu").item()).__name__)
                return lambda storages, numbers, device: torch.tensor(
                    number(storages, numbers, device), dtype=dtype, device=META if device is META else "cpu"
                )
            case {"host": _} if written:
                raise RuntimeError("an op on a worker cannot write to a tensor on the CPU; move one with .to()")
            case {"constant": "device"}:
                return lambda storages, numbers, device: device
            case {"constant": named}:
                value = _CONSTANTS[named]
            case dict():
                raise InvalidArgumentError(f"{name} of aten::{self.operator.name} cannot be a number from the client")
            case list() if any(isinstance(item, dict | list) for item in value):
                getters = [self._getter(item, name) for item in value]
                return lambda storages, numbers, device: [get(storages, numbers, device) for get in getters]
        return lambda storages, numbers, device: value

    def arguments(
        self, storages: Sequence[Any], numbers: Sequence[Any], device: torch.device
    ) -> tuple[list[Any], dict[str, Any]]:
        args = [get(storages, numbers, device) for get in self._args]
        if not self._kwargs:
            return args, {}
        return args, {name: get(storages, numbers, device) for name, get in self._kwargs.items()}

    def predict(self, numbers: Sequence[Any], on_cpu: bool) -> Prediction:
        """Run the meta kernel, which raises for what is wrong with shapes and dtypes."""
        assert self.operator.meta is not None
        storages = [_MetaStorage() for _ in self.views]
        args, kwargs = self.arguments(storages, numbers, META)
        kwargs.pop(STATE, None)
        results = self.operator.meta(*args, **kwargs)
        if (mask := self.operator.named(args, kwargs).get("output_mask")) is not None:
            results = tuple([result if wanted else None for result, wanted in zip(results, mask, strict=True)])
        if on_cpu and self.operator.family in NORMS:
            results = _with_the_cpus_statistics(results, self.operator.named(args, kwargs))
        changed = {id(storages[position].tensor): position for position in self.written}

        def form(result: Any) -> Any:
            if isinstance(result, list | tuple):
                return [form(item) for item in result]
            if result is None or (id(result) in changed and self.operator.family != "native_batch_norm"):
                return changed.get(id(result))
            return View.dense_like(result)

        resized = {
            n: View.of(storages[n].tensor) for n in self.written if storages[n].tensor.shape != self.views[n].shape
        }
        return Prediction(form(results), resized)


def _with_the_cpus_statistics(results: Any, arguments: dict[str, Any]) -> Any:
    """The meta kernels give CUDA's. The CPU's have the parameters' dtype, and are empty unless it is training."""
    output, *statistics = results
    given = [x for name in ("weight", "bias", "running_mean", "input") if (x := arguments.get(name)) is not None]
    return output, *[given[0].new_empty(x.shape if arguments.get("training", True) else 0) for x in statistics]


def new_views(results: Any) -> Iterator[View]:
    if isinstance(results, View):
        yield results
    elif isinstance(results, list):
        for result in results:
            yield from new_views(result)


def result_specs(operator: Operator, views: Sequence[View]) -> list[TensorSpec]:
    return [view.spec for view in views] if operator.meta else [TensorSpec((None,), "uint8")] * (operator.results + 1)


def to_text(value: Any) -> str:
    return json.dumps(value, separators=(",", ":"))
