"""Ops called by name, and what is known of a tensor's state."""

from __future__ import annotations

import dataclasses
import inspect
from typing import Any

from farside.array_api.tensor import Tensor, TensorLike, kind_of, plain_attrs, wrap
from farside.core.errors import DTypeError
from farside.core.tensor_spec import TensorSpec
from farside.ops.table import Attrs, Op, infer_outputs, lookup
from farside.runtime import DebugInfo, DeviceLike, apply


def execute(op_name: str, /, *inputs: TensorLike, device: DeviceLike | None = None, **attrs: Any) -> Any:
    """Run an op, such as `execute("sum", x, axis=0)`. It gives a tensor, or a tuple if the op has several outputs."""
    op = lookup(op_name)
    try:
        outputs = tuple([wrap(handle, kind_of(inputs)) for handle in apply(op, inputs, plain_attrs(attrs), device)])
    except DTypeError:
        _check_signature(op, inputs, attrs)
        raise
    return outputs[0] if len(outputs) == 1 else outputs


def infer_shapes(op_name: str, /, *specs: TensorSpec | Tensor, **attrs: Any) -> Any:
    """What `execute` would give for inputs like `specs`, as a `TensorSpec` or a tuple of them. Nothing runs."""
    op = lookup(op_name)
    inputs = [spec._spec() if isinstance(spec, Tensor) else spec for spec in specs]
    for spec in inputs:
        if not isinstance(spec, TensorSpec):
            raise DTypeError(f"describe each input as TensorSpec(shape, dtype), not as {spec!r}", op=op.name)
    _check_signature(op, specs, attrs)
    outputs, _ = infer_outputs(op, inputs, plain_attrs(attrs))
    return outputs[0] if len(outputs) == 1 else outputs


def debug_info(t: Tensor) -> DebugInfo:
    """A tensor's `.state`, `.nbytes` and `.device`, without waiting."""
    if not isinstance(t, Tensor):
        raise DTypeError(f"debug_info takes a tensor, not {type(t).__name__}")
    handle = t._deciding_handle()
    info = handle.debug_info()
    return info if handle is t._h or t._origin is None else dataclasses.replace(info, nbytes=t._spec().nbytes)


def _check_signature(op: Op, inputs: tuple[Any, ...], attrs: Attrs) -> None:
    """Python's own complaint would name the op's rule rather than the op."""
    signature = inspect.signature(op.infer)
    try:
        signature.bind(*inputs, **attrs)
    except TypeError as error:
        names = [name for name, parameter in signature.parameters.items() if parameter.kind is parameter.KEYWORD_ONLY]
        raise DTypeError(f"{op.name}: {error}; its attributes are: {', '.join(names) or 'none'}", op=op.name) from None
