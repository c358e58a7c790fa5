"""The standard's extension for discrete Fourier transforms."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal, TypeAlias

from farside.array_api.tensor import Tensor, TensorLike, call, plain
from farside.core.dtypes import REAL_FLOATING, as_dtype
from farside.core.errors import DTypeError, InvalidArgumentError
from farside.ops.shapes import integer, number
from farside.runtime import DeviceLike

__all__ = [
    "fft",
    "fftfreq",
    "fftn",
    "fftshift",
    "hfft",
    "ifft",
    "ifftn",
    "ifftshift",
    "ihfft",
    "irfft",
    "irfftn",
    "rfft",
    "rfftfreq",
    "rfftn",
]

_Norm: TypeAlias = Literal["backward", "ortho", "forward"]


def fft(x: TensorLike, /, *, n: int | None = None, axis: int = -1, norm: _Norm = "backward") -> Tensor:
    return call("fft.fft", x, n=n, axis=axis, norm=norm)


def ifft(x: TensorLike, /, *, n: int | None = None, axis: int = -1, norm: _Norm = "backward") -> Tensor:
    return call("fft.ifft", x, n=n, axis=axis, norm=norm)


def rfft(x: TensorLike, /, *, n: int | None = None, axis: int = -1, norm: _Norm = "backward") -> Tensor:
    return call("fft.rfft", x, n=n, axis=axis, norm=norm)


def irfft(x: TensorLike, /, *, n: int | None = None, axis: int = -1, norm: _Norm = "backward") -> Tensor:
    return call("fft.irfft", x, n=n, axis=axis, norm=norm)


def hfft(x: TensorLike, /, *, n: int | None = None, axis: int = -1, norm: _Norm = "backward") -> Tensor:
    return call("fft.hfft", x, n=n, axis=axis, norm=norm)


def ihfft(x: TensorLike, /, *, n: int | None = None, axis: int = -1, norm: _Norm = "backward") -> Tensor:
    return call("fft.ihfft", x, n=n, axis=axis, norm=norm)


def fftn(
    x: TensorLike, /, *, s: Sequence[int] | None = None, axes: Sequence[int] | None = None, norm: _Norm = "backward"
) -> Tensor:
    return call("fft.fftn", x, s=s, axes=axes, norm=norm)


def ifftn(
    x: TensorLike, /, *, s: Sequence[int] | None = None, axes: Sequence[int] | None = None, norm: _Norm = "backward"
) -> Tensor:
    return call("fft.ifftn", x, s=s, axes=axes, norm=norm)


def rfftn(
    x: TensorLike, /, *, s: Sequence[int] | None = None, axes: Sequence[int] | None = None, norm: _Norm = "backward"
) -> Tensor:
    return call("fft.rfftn", x, s=s, axes=axes, norm=norm)


def irfftn(
    x: TensorLike, /, *, s: Sequence[int] | None = None, axes: Sequence[int] | None = None, norm: _Norm = "backward"
) -> Tensor:
    return call("fft.irfftn", x, s=s, axes=axes, norm=norm)


def fftshift(x: TensorLike, /, *, axes: int | Sequence[int] | None = None) -> Tensor:
    return call("fft.fftshift", x, axes=axes)


def ifftshift(x: TensorLike, /, *, axes: int | Sequence[int] | None = None) -> Tensor:
    return call("fft.ifftshift", x, axes=axes)


def fftfreq(n: int, /, *, d: float = 1.0, dtype: Any = None, device: DeviceLike | None = None) -> Tensor:
    n, spacing = _sampling(n, d, dtype)
    cycles = call("arange", start=-(n // 2), stop=(n + 1) // 2, device=device)
    return _scaled(call("fft.ifftshift", cycles, device=device), spacing, dtype, device)


def rfftfreq(n: int, /, *, d: float = 1.0, dtype: Any = None, device: DeviceLike | None = None) -> Tensor:
    n, spacing = _sampling(n, d, dtype)
    return _scaled(call("arange", start=n // 2 + 1, device=device), spacing, dtype, device)


def _sampling(n: int, d: float, dtype: Any) -> tuple[int, float]:
    """`n` as a Python integer, and the step from one frequency to the next."""
    n, d = integer(plain(n), "n"), number(plain(d), "d")
    if n < 1 or d == 0:
        raise InvalidArgumentError(f"n must be at least 1 and d must not be zero, but they are {n} and {d}")
    if dtype is not None and as_dtype(dtype) not in REAL_FLOATING:
        raise DTypeError(f"frequencies have a real floating-point dtype, not {as_dtype(dtype)}")
    return n, 1.0 / (n * d)


def _scaled(cycles: Tensor, spacing: float, dtype: Any, device: DeviceLike | None) -> Tensor:
    frequencies = call("multiply", cycles, spacing, device=device)
    return frequencies if dtype is None else call("astype", frequencies, dtype=dtype, device=device)
