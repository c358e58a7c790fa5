"""`remote`: a Python function as an op."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import numpy as np

from farside.array_api.tensor import Tensor, kind_of, wrap
from farside.autodiff.custom import custom_gradient
from farside.autodiff.rules.code import no_gradient
from farside.code.packing import Packed, Tensors, Wrapper, bytes_input, function_input, is_numeric, packed, unwrapped
from farside.core import nest
from farside.core.errors import DTypeError, FailedPreconditionError
from farside.core.tensor_spec import TensorSpec
from farside.ops.code import pickles
from farside.ops.code.kernels import CALL, RUN, TAKE
from farside.runtime import (
    SCOPE,
    Call,
    Device,
    LocalHandle,
    Role,
    VirtualDevice,
    context_of_inputs,
    copy_to,
    current_context,
    dispatch_call,
    place_traced,
    within,
)

__all__ = ["remote"]

Infer = Callable[..., Any]


class RemoteFunction(Wrapper):
    def __init__(self, function: Callable[..., Any], infer: Infer | None) -> None:
        functools.update_wrapper(self, function, updated=())
        self._infer = infer

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return start(packed(self.__wrapped__), self, args, kwargs)()

    def __get__(self, instance: Any, owner: type) -> Any:
        return self if instance is None else functools.partial(self, instance)

    def __repr__(self) -> str:
        return f"remote({self.__wrapped__!r})"


def remote(fn: Callable[..., Any] | None = None, *, infer: Infer | None = None) -> Any:
    """A decorator that makes a function an op, which runs where its tensors are.

    The function gets read-only NumPy arrays for tensors, and returns arrays, alone or nested. `infer` takes a
    `TensorSpec` for each tensor and gives those of the results. Without it, a call waits to learn their shapes.
    """
    if infer is not None and not callable(infer):
        raise DTypeError(f"infer is a function from the arguments' specs to the results', not {infer!r:.80}")
    return functools.partial(remote, infer=infer) if fn is None else RemoteFunction(unwrapped(fn), infer)


def _as_operand(arguments: set[int], tensors: Tensors, array: Any) -> Any:
    """An array inside another object, such as a sparse matrix, is pickled with that."""
    if id(array) not in arguments:
        return NotImplemented
    keep = bool(SCOPE.get().interceptors)
    return tensors.add(LocalHandle(np.array(array) if keep else np.asarray(array), literal=True, shared=not keep))


def start(
    function: Packed,
    wrapper: RemoteFunction,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    device: Device | None = None,
) -> Callable[[], Any]:
    """Issue a call. What this gives waits, if there is no `infer`, and gives the results."""
    name, specs, layout = function.name, None, None
    if wrapper._infer is not None:
        specs, layout = _inferred(name, wrapper.__wrapped__, wrapper._infer, args, kwargs)
    tensors = Tensors(functools.partial(_as_operand, set(map(id, nest.flatten((args, kwargs))[0]))))
    tensors.found, tensors.handles = function.captured.found.copy(), function.captured.handles.copy()
    arguments = bytes_input(tensors.of_arguments(name, args, kwargs, layout))
    code = function_input(function.bundle, context_of_inputs(tensors.handles) or current_context())
    call = Call(
        CALL, (code, arguments, *tensors.handles), {"name": name, "captured": len(function.captured.handles)}, device
    )
    call.role = Role(name, True)
    if specs is None:
        return _start_unknown(call, tensors)
    call.attrs = {**call.attrs, "outputs": tuple([(spec.shape, spec.dtype) for spec in specs])}
    results = nest.unflatten(layout, [wrap(handle, kind_of(tensors.found)) for handle in dispatch_call(call)])
    return lambda: results


def _start_unknown(call: Call, tensors: Tensors) -> Callable[[], Any]:
    """One op runs the function and describes its results, and a second, whose outputs are then known, takes them."""
    scope, name = SCOPE.get(), call.attrs["name"]
    home = place_traced(call, scope, None)
    if scope.last_interceptor()._stream_token is not None or (isinstance(home, VirtualDevice) and not home._lays_out):
        raise FailedPreconditionError(
            f"{name} cannot wait for the shapes of its results in a traced function or on a parallel device; "
            "give them with remote(infer=...)",
            op=name,
        )
    device, unseen = home._member_devices()[0], scope.bare()
    with within(unseen):
        held, described = dispatch_call(Call(RUN, call.inputs, call.attrs, device, role=call.role))

    def refuse(*gradients: Any) -> NoReturn:
        raise no_gradient(name)

    def finish() -> Any:
        layout, outputs = pickles.loads(described.read())
        with within(unseen):
            handles = dispatch_call(Call(TAKE, (held,), {"outputs": tuple(outputs)}, device))
            handles = handles if home is device else tuple([copy_to(handle, home) for handle in handles])
        results = nest.unflatten(layout, [wrap(handle, kind_of(tensors.found)) for handle in handles])
        return custom_gradient(lambda *_: (results, refuse))(*tensors.found) if scope.interceptors else results

    return finish


def _signature(function: Any) -> inspect.Signature | None:
    try:
        return inspect.signature(function)
    except (TypeError, ValueError):
        return None


def _spec_of(value: Any) -> Any:
    if isinstance(value, Tensor):
        return TensorSpec(value.shape, value.dtype)
    return TensorSpec(value.shape, value.dtype) if is_numeric(value) else value


def _inferred(
    name: str, function: Any, infer: Infer, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> tuple[list[TensorSpec], nest.Layout]:
    leaves, layout = nest.flatten((tuple(args), dict(kwargs)))
    args, kwargs = nest.unflatten(layout, map(_spec_of, leaves))
    if (takes := _signature(infer)) is not None:
        args, kwargs = _for_rule(name, takes, _signature(function), args, kwargs)
    specs, layout = nest.flatten(result := infer(*args, **kwargs))
    if not specs or not all(isinstance(spec, TensorSpec) for spec in specs):
        raise DTypeError(
            f"the infer of {name} gave {result!r:.80}; it has to give a farside.TensorSpec(shape, dtype) for each "
            "result, nested as they are",
            op=name,
        )
    return specs, layout


def _for_rule(
    name: str, takes: inspect.Signature, own: inspect.Signature | None, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> tuple[list[Any], dict[str, Any]]:
    """A parameter gets the function's argument of that name. The others get the remaining tensors, in order."""
    named, rest = dict(kwargs), list(enumerate(args))
    if own is not None:
        try:
            bound = own.bind(*args, **kwargs)
        except TypeError as error:
            raise DTypeError(f"{name}: {error}", op=name) from None
        bound.apply_defaults()
        plain = [p.name for p in own.parameters.values() if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
        named |= {p.name: bound.arguments[p.name] for p in own.parameters.values() if p.kind not in _STARRED}
        rest = [(n, value) for n, value in rest if n >= len(plain) or plain[n] not in takes.parameters]
    parameters = list(takes.parameters.values())
    values = [value for _, value in rest]
    wanted = [p for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD and p.name not in named]
    if len(values) != len(wanted):
        values += [value for key, value in kwargs.items() if key not in takes.parameters]
        values = [value for value in values if any(isinstance(x, TensorSpec) for x in nest.flatten(value)[0])]
    positional, keywords = list[Any](), dict[str, Any]()
    for parameter in parameters:
        if parameter.kind is parameter.VAR_POSITIONAL:
            positional += values
        elif parameter.kind is parameter.VAR_KEYWORD:
            keywords |= {key: value for key, value in kwargs.items() if key not in takes.parameters}
        elif parameter.kind is parameter.KEYWORD_ONLY:
            keywords |= {parameter.name: named[parameter.name]} if parameter.name in named else {}
        elif parameter.name in named or values:
            positional.append(named[parameter.name] if parameter.name in named else values.pop(0))
        elif parameter.default is not parameter.empty:
            positional.append(parameter.default)
        else:
            raise DTypeError(f"the infer of {name} takes {parameter.name}, and the call has nothing for that", op=name)
    return positional, keywords


_STARRED = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
