"""A Python function that runs as an op has no gradient, and says so by its own name."""

from __future__ import annotations

from typing import Any, NoReturn

from farside.autodiff.registry import RecordedOp, builtin
from farside.core.errors import UnimplementedError


def no_gradient(name: str) -> UnimplementedError:
    return UnimplementedError(
        f"{name} has no gradient; give it one with custom_gradient, or put its input through stop_gradient", op=name
    )


@builtin("code.call")
def _call(op: RecordedOp, *gradients: Any) -> NoReturn:
    raise no_gradient(op.attrs["name"])
