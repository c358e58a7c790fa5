"""What stands between the runtime and a plug-in's rule and kernel, neither of which is trusted to keep the rules."""

from __future__ import annotations

import inspect
from typing import Any

import numpy as np

from farside.core.dtypes import Array
from farside.core.errors import DTypeError, InternalError, InvalidArgumentError
from farside.core.tensor_spec import TensorSpec
from farside.core.wire.attrs import decode_attr, encode_attr
from farside.ops.binding import is_exclusive
from farside.ops.table import Attrs, Kernel, Rule

# What an attribute may be, by the annotation of the kernel's parameter. Other annotations are not checked.
_ACCEPTED: dict[str, tuple[type, ...]] = {
    "bool": (bool,),
    "int": (int,),
    "float": (int, float),
    "complex": (int, float, complex),
    "str": (str,),
    "bytes": (bytes,),
}


def _signature(function: Kernel) -> inspect.Signature | None:
    try:
        return None if isinstance(function, np.ufunc) else inspect.signature(function)
    except (TypeError, ValueError):
        return None


def _as_sent(attrs: Attrs) -> dict[str, Any]:
    """Attributes as a worker would get them, so that a kernel sees the same on the client's own device."""
    return {name: decode_attr(encode_attr(value)) for name, value in attrs.items()}


def _read_only(value: Any) -> Array:
    view = np.asarray(value).view()
    view.flags.writeable = False
    return view


def _owned(results: list[Any]) -> list[Array]:
    """Empties `results`. What the kernel can still reach, such as a scratch buffer, is copied."""
    values = []
    while results:
        holder = [np.asarray(results.pop(0))]
        values.append(holder[0] if is_exclusive(holder, owners=0) else holder[0].copy())
    return values


class PluginOp:
    def __init__(self, name: str, infer: Rule, kernel: Kernel) -> None:
        if not callable(kernel):
            raise DTypeError(f"a kernel is a function of arrays, not {kernel!r:.80}", op=name)
        self._name, self._infer, self._kernel = name, infer, kernel
        self._takes, self._infer_takes = _signature(kernel), _signature(infer)
        reserved = self._takes.parameters.get("device") if self._takes else None
        if reserved is not None and reserved.default is reserved.empty and reserved.kind is reserved.KEYWORD_ONLY:
            raise InvalidArgumentError("`device` says where an op runs; give this attribute another name", op=name)

    def rule(self) -> Rule:
        def infer(*specs: TensorSpec, **attrs: Any) -> TensorSpec | tuple[TensorSpec, ...]:
            return self._outputs(specs, _as_sent(attrs))

        if signature := self._takes or self._infer_takes:
            infer.__signature__ = signature  # type: ignore[attr-defined]
        return infer

    def specialize(self, /, *specs: TensorSpec, **attrs: Any) -> Kernel:
        attrs = _as_sent(attrs)
        multiple = not isinstance(self._outputs(specs, attrs), TensorSpec)

        def kernel(*arrays: Array) -> Any:
            results = [self._kernel(*map(_read_only, arrays), **attrs)]
            if not multiple:
                if isinstance(results[0], tuple):
                    count = len(results[0])
                    raise InternalError(f"the kernel of {self._name} returned {count} values; its rule promised 1")
                return _owned(results)[0]
            if isinstance(results[0], tuple | list):
                results = list(results[0])
            return _owned(results)

        return kernel

    def run(self, /, *arrays: Array, **attrs: Any) -> Any:
        return self.specialize(*[TensorSpec(x.shape, x.dtype) for x in arrays], **attrs)(*arrays)

    def _outputs(self, specs: tuple[TensorSpec, ...], attrs: Attrs) -> TensorSpec | tuple[TensorSpec, ...]:
        result = self._infer(*specs, **self._for_rule(specs, attrs))
        if isinstance(result, TensorSpec):
            return result
        if isinstance(result, tuple | list) and result and all(isinstance(spec, TensorSpec) for spec in result):
            return tuple(result)
        raise InternalError(
            f"the rule of {self._name} gave {result!r:.80}; "
            "it must give a farside.TensorSpec(shape, dtype), or a sequence of them"
        )

    def _for_rule(self, specs: tuple[TensorSpec, ...], attrs: Attrs) -> Attrs:
        """Check a call against the kernel's parameters. Gives the attributes that the rule names, with defaults."""
        if self._takes is None:
            return attrs
        try:
            bound = self._takes.bind(*specs, **attrs)
        except TypeError as error:
            raise DTypeError(f"{self._name}: {error}") from None
        defaults = {}
        for name, parameter in self._takes.parameters.items():
            if name in attrs:
                self._check_type(parameter, attrs[name])
            elif name not in bound.arguments and parameter.default is not parameter.empty:
                defaults[name] = parameter.default
        if self._infer_takes is None:
            return attrs
        parameters = self._infer_takes.parameters.values()
        named = {p.name for p in parameters if p.kind in (p.KEYWORD_ONLY, p.POSITIONAL_OR_KEYWORD)}
        named -= self._infer_takes.bind_partial(*specs).arguments.keys()
        takes_all = any(p.kind is p.VAR_KEYWORD for p in parameters)
        return {name: value for name, value in {**defaults, **attrs}.items() if takes_all or name in named}

    def _check_type(self, parameter: inspect.Parameter, value: Any) -> None:
        annotation = parameter.annotation
        kind = annotation.__name__ if isinstance(annotation, type) else str(annotation)
        if kind in _ACCEPTED and type(value) not in _ACCEPTED[kind] and value is not parameter.default:
            raise DTypeError(f"the attribute {parameter.name} of {self._name} has type {kind}, so not {value!r:.80}")
