"""Replacing the gradient of a piece of code, or cutting it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from farside.array_api.creation import asarray, zeros_like
from farside.array_api.tensor import Tensor, TensorLike, kind_of, wrap
from farside.array_api.variable import Variable
from farside.autodiff.registry import CONSTANT, GRADIENTS, Gradient, RecordedOp
from farside.autodiff.tape import interested
from farside.core import nest
from farside.core.dtypes import FLOATING
from farside.core.errors import DTypeError, InvalidArgumentError
from farside.ops.backward import STOP_GRADIENT
from farside.runtime import Call, Handle, Interceptor, apply, dispatch_call, scopes


def stop_gradient(x: TensorLike, /) -> Tensor:
    """The same value, which every tape takes for a constant."""
    return wrap(apply(STOP_GRADIENT, (x,), {})[0], kind_of([x]))


class _Witness(Interceptor):
    """An interceptor that finds the values that a function uses without being given them."""

    def __init__(self, given: Sequence[Handle]) -> None:
        self.own = set(given)
        self.outsiders: dict[Handle, None] = {}

    def _intercept(self, call: Call) -> tuple[Handle, ...]:
        outputs = dispatch_call(call)
        if GRADIENTS.get(call.op.name) is not CONSTANT:
            self.see(call.inputs, outputs)
        self.own.update(outputs)
        return outputs

    def see(self, inputs: Sequence[Handle], outputs: Sequence[Handle]) -> None:
        if outputs:
            for handle in inputs:
                if handle not in self.own and not handle.literal and handle.spec.dtype in FLOATING:
                    self.outsiders[handle] = None
        self.own.update(outputs)


def witness(inputs: Sequence[Handle], outputs: Sequence[Handle]) -> None:
    """Tell any `custom_gradient` in progress of work that was not dispatched."""
    for interceptor in scopes.SCOPE.get().interceptors:
        if isinstance(interceptor, _Witness):
            interceptor.see(inputs, outputs)


def check_no_outsider_needed(name: str, needs: Sequence[bool]) -> None:
    if any(needs):
        raise InvalidArgumentError(
            f"{name} has a custom gradient, but uses a source that is not one of its arguments; "
            "pass it as an argument and return its gradient, or put it through stop_gradient",
            op=name,
        )


def custom_gradient(function: Callable[..., tuple[Any, Callable[..., Any]]]) -> Callable[..., Any]:
    """A decorator that replaces the gradient of a function with one that you write.

    The decorated function returns `(result, backward)`, and its callers get only `result`:

        @custom_gradient
        def clip_gradient(x):
            return x, lambda upstream: clip(upstream, -1, 1)

    `backward` is given one gradient for each tensor in `result`, which is zeros if the target does not depend on that
    tensor. It returns a gradient, or None, for each tensor among the function's positional arguments.
    """
    name = getattr(function, "__name__", type(function).__name__)

    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        leaves, layout = nest.flatten(args)
        leaves = [wrap(leaf._handle()) if isinstance(leaf, Variable) else leaf for leaf in leaves]
        inputs = [leaf._handle() for leaf in leaves if isinstance(leaf, Tensor)]
        scope, spy = scopes.SCOPE.get(), _Witness(inputs)
        with scopes.within(scope.replace(interceptors=(spy, *scope.interceptors)) if scope.interceptors else scope):
            returned = function(*nest.unflatten(layout, leaves), **kwargs)
        if not (isinstance(returned, tuple) and len(returned) == 2 and callable(returned[1])):
            raise DTypeError(f"{name} has @custom_gradient, so it must return its result and a gradient function")
        if not scope.interceptors:
            return returned[0]
        results, result_layout = nest.flatten(returned[0])
        values = [result._handle() for result in results if isinstance(result, Tensor)]
        spy.see(values, values)

        def backward(*upstream: Tensor) -> list[Tensor | None]:
            given = nest.flatten(returned[1](*[wrap(g._handle(), kind_of(results)) for g in upstream]))[0]
            if len(given) == len(leaves):  # one for every argument, whether or not it is a tensor
                given = [gradient for gradient, leaf in zip(given, leaves, strict=True) if isinstance(leaf, Tensor)]
            if len(given) != len(inputs):
                raise InvalidArgumentError(
                    f"the gradient function of {name} gave {len(given)} values; give a tensor or None for each of its "
                    f"{len(inputs)} tensor arguments",
                    op=name,
                )
            return [gradient if gradient is None else wrap(asarray(gradient)._handle()) for gradient in given]

        outputs = iter(_attach(name, backward, values, inputs, list(spy.outsiders)) if values else ())
        return nest.unflatten(
            result_layout, [x._wrapper(next(outputs)) if isinstance(x, Tensor) else x for x in results]
        )

    return wrapper


def _attach(
    name: str, backward: Callable[..., Any], values: list[Handle], inputs: list[Handle], outsiders: list[Handle]
) -> Sequence[Handle]:
    """New handles for `values`, whose gradient goes to `inputs` by way of `backward`."""
    if kept := scopes.SCOPE.get().last_interceptor()._attach_gradient(name, backward, values, inputs, outsiders):
        return kept

    def rule(op: RecordedOp, *upstream: Tensor | None) -> list[Tensor | None]:
        check_no_outsider_needed(name, op.needs[len(inputs) :])
        return [*backward(*filled(upstream, op.outputs)), *[None] * len(outsiders)]

    outputs = [dispatch_call(Call(STOP_GRADIENT, (value,), {}))[0] for value in values]
    gradient, sources = Gradient(rule, None), [*inputs, *outsiders]
    for tape, numbers in interested(sources, gradient, {}):
        tape._record(name, gradient, {}, numbers, sources, outputs)
    witness(sources, outputs)
    return outputs


def filled(gradients: Sequence[Tensor | None], values: Sequence[Tensor]) -> list[Tensor]:
    return [zeros_like(value) if given is None else given for given, value in zip(gradients, values, strict=True)]
