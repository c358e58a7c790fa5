"""Ops called by name, and what is known of a tensor's state."""

from __future__ import annotations

from typing import Any

from farside.array_api.tensor import DeviceLike, Tensor, TensorLike, plain_attrs, wrap
from farside.core.errors import DTypeError
from farside.core.tensor_spec import TensorSpec
from farside.ops.table import infer_outputs, lookup
from farside.runtime.dispatch import apply
from farside.runtime.handles import DebugInfo


def execute(op_name: str, /, *inputs: TensorLike, device: DeviceLike | None = None, **attrs: Any) -> Any:
    """Run an op, such as `execute("sum", x, axis=0)`. It gives a tensor, or a tuple if the op has several outputs."""
    outputs = tuple(map(wrap, apply(lookup(op_name), inputs, plain_attrs(attrs), device)))
    return outputs[0] if len(outputs) == 1 else outputs


def infer_shapes(op_name: str, /, *specs: TensorSpec | Tensor, **attrs: Any) -> Any:
    """What `execute` would give for inputs like `specs`, as a `TensorSpec` or a tuple of them. Nothing runs."""
    op = lookup(op_name)
    inputs = [spec._spec() if isinstance(spec, Tensor) else spec for spec in specs]
    for spec in inputs:
        if not isinstance(spec, TensorSpec):
            raise DTypeError(f"describe each input as TensorSpec(shape, dtype), not as {spec!r}", op=op.name)
    outputs, _ = infer_outputs(op, inputs, plain_attrs(attrs))
    return outputs[0] if len(outputs) == 1 else outputs


def debug_info(t: Tensor, /) -> DebugInfo:
    """A tensor's `.state`, `.nbytes` and `.device`, without waiting."""
    if not isinstance(t, Tensor):
        raise DTypeError(f"debug_info takes a tensor, not {type(t).__name__}")
    return t._handle().debug_info()
