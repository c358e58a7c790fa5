"""All that the worker, and the code that it shares with the client, use of torch's private names."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch


class Parameter(NamedTuple):
    name: str
    type: str  # without what makes it optional or a list
    written: bool
    is_out: bool
    default: Any


def overload(name: str) -> Any:
    """The ATen op for a name such as `add.Tensor`, or None."""
    base, _, variant = name.partition(".")
    found = getattr(getattr(torch.ops.aten, base, None), variant or "default", None)
    return found if isinstance(found, torch._ops.OpOverload) else None


def function_of(op: Any) -> Callable[..., Any]:
    return op._op  # type: ignore[no-any-return]


def strict_function_of(op: Any) -> Callable[..., Any]:
    """Quicker, but it takes no number in place of a tensor."""
    return functools.partial(torch._C._dispatch_call_boxed, op._handle)


def parameters_of(op: Any) -> list[Parameter]:
    found = []
    for argument in op._schema.arguments:
        kind = argument.type
        while isinstance(kind, torch.OptionalType | torch.ListType):
            kind = kind.getElementType()
        written = argument.alias_info is not None and argument.alias_info.is_write
        found.append(Parameter(argument.name, str(kind), written, argument.is_out, argument.default_value))
    return found


def count_results(op: Any) -> int:
    return len(op._schema.returns)


def has_kernel(name: str, key: str) -> bool:
    """Whether the dispatcher has one for this very key. It has none for ops that only TorchScript knows."""
    qualified = f"aten::{name}"
    return bool(
        torch._C._dispatch_has_kernel(qualified) and torch._C._dispatch_has_kernel_for_dispatch_key(qualified, key)
    )


def negated(tensor: torch.Tensor) -> torch.Tensor:
    return torch._neg_view(tensor)


def attention_is_fused(*args: Any, **kwargs: Any) -> bool:
    """Whether `scaled_dot_product_attention` would do without the whole matrix of weights."""
    return bool(torch._fused_sdp_choice(*args, **kwargs) != torch._C._SDPBackend.MATH.value)
