"""Gradients of the Fourier transforms. Each is linear, so its gradient is its adjoint: a transform the other way."""

from __future__ import annotations

from typing import Any

import numpy as np

from farside.array_api.tensor import Tensor, call, known_size
from farside.autodiff.registry import RecordedOp, builtin
from farside.autodiff.rules.manipulation import sliced
from farside.core.errors import UnimplementedError
from farside.ops.fft import signal_lengths
from farside.ops.shapes import replaced

_OPPOSITE = {"backward": "forward", None: "forward", "ortho": "ortho", "forward": "backward"}


def _resized(x: Tensor, axis: int, size: Any) -> Tensor:
    """Cut or padded with zeros, which is what a transform does to its input, and the adjoint of that."""
    present = known_size(x, axis)
    if size <= present:
        return x if size == present else sliced(x, axis, None, size)
    padding = call("zeros", shape=replaced((1,) * x.ndim, axis, size - present), dtype=x.dtype)
    padding = padding * call("sum", sliced(x, axis, 0, 0), axis=axis, keepdims=True)  # the other sizes may be unknown
    return call("concat", x, padding, axis=axis)


@builtin("fft.fft fft.ifft fft.rfft fft.irfft fft.hfft fft.ihfft fft.fftn fft.ifftn fft.rfftn fft.irfftn")
def _transform(op: RecordedOp, g: Tensor) -> Any:
    name, attrs, shape = op.name.removeprefix("fft."), op.attrs, op.specs[0].shape
    if name.endswith("n"):
        lengths, axes = signal_lengths(name, shape, attrs.get("s"), attrs.get("axes"))
    else:
        lengths, axes = signal_lengths(name, shape, attrs.get("n"), attrs.get("axis", -1))
    last = lengths[-1]
    if last is None or any(shape[axis] is None for axis in axes):
        raise UnimplementedError(f"the gradient of {op.name} needs the sizes of axes {axes} of {shape}", op=op.name)
    kind, norm = name.removesuffix("n"), _OPPOSITE[attrs.get("norm")]
    if kind in ("hfft", "ihfft"):  # These are irfft and rfft with the spectrum conjugated and the scaling swapped.
        norm = _OPPOSITE[norm]
    if kind in ("irfft", "hfft"):
        g = call("fft.rfftn", g, axes=axes, norm=norm)
        # Every frequency but the first and the middle one also stands for its mirror image.
        weights = np.ones(last // 2 + 1, np.float32)
        weights[1 : (last + 1) // 2] = 2
        g = g * weights.reshape(-1, *[1] * (g.ndim - 1 - axes[-1]))
        g = call("conj", g) if kind == "hfft" else g
    else:
        g = call("conj", g) if kind == "ihfft" else g
        g = call("fft.fftn" if kind == "ifft" else "fft.ifftn", g, s=lengths, axes=axes, norm=norm)
    for axis in axes:
        g = _resized(g, axis, shape[axis])
    return g


@builtin("fft.fftshift fft.ifftshift")
def _shift(op: RecordedOp, g: Tensor) -> Any:
    return call("fft.ifftshift" if op.name == "fft.fftshift" else "fft.fftshift", g, **op.attrs)
