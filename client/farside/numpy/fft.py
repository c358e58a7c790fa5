"""`numpy.fft`."""

from __future__ import annotations

from typing import Any

from farside import fft as standard
from farside.array_api.tensor import plain, wrap
from farside.numpy.array_type import ndarray
from farside.numpy.conversion import Arr, as_array, beside, deliver, op

__all__ = [
    "fft",
    "fft2",
    "fftfreq",
    "fftn",
    "fftshift",
    "hfft",
    "ifft",
    "ifft2",
    "ifftn",
    "ifftshift",
    "ihfft",
    "irfft",
    "irfft2",
    "irfftn",
    "rfft",
    "rfft2",
    "rfftfreq",
    "rfftn",
]


def _along_one(name: str, a: Any, n: Any, axis: int, norm: Any, out: Any) -> Arr:
    return deliver(op(f"fft.{name}", as_array(a), n=n, axis=axis, norm=norm or "backward"), out, "same_kind")


def _along_many(name: str, a: Any, s: Any, axes: Any, norm: Any, out: Any) -> Arr:
    a, s, axes = as_array(a), plain(s), plain(axes)
    axes = tuple(range(-(a.ndim if s is None else len(s)), 0)) if axes is None else axes
    if name in ("fftn", "ifftn") and (not axes or len({axis % max(a.ndim, 1) for axis in axes}) < len(axes)):
        for axis, n in reversed(list(zip(axes, s or [None] * len(axes), strict=True))):
            a = _along_one(name[:-1], a, None if n == -1 else n, axis, norm, None)
        return deliver(a, out, "same_kind")
    return deliver(op(f"fft.{name}", a, s=s, axes=axes, norm=norm or "backward"), out, "same_kind")


def fft(a: Any, n: int | None = None, axis: int = -1, norm: str | None = None, out: Any = None) -> Arr:
    return _along_one("fft", a, n, axis, norm, out)


def ifft(a: Any, n: int | None = None, axis: int = -1, norm: str | None = None, out: Any = None) -> Arr:
    return _along_one("ifft", a, n, axis, norm, out)


def rfft(a: Any, n: int | None = None, axis: int = -1, norm: str | None = None, out: Any = None) -> Arr:
    return _along_one("rfft", a, n, axis, norm, out)


def irfft(a: Any, n: int | None = None, axis: int = -1, norm: str | None = None, out: Any = None) -> Arr:
    return _along_one("irfft", a, n, axis, norm, out)


def hfft(a: Any, n: int | None = None, axis: int = -1, norm: str | None = None, out: Any = None) -> Arr:
    return _along_one("hfft", a, n, axis, norm, out)


def ihfft(a: Any, n: int | None = None, axis: int = -1, norm: str | None = None, out: Any = None) -> Arr:
    return _along_one("ihfft", a, n, axis, norm, out)


def fft2(a: Any, s: Any = None, axes: Any = (-2, -1), norm: str | None = None, out: Any = None) -> Arr:
    return _along_many("fftn", a, s, axes, norm, out)


def fftn(a: Any, s: Any = None, axes: Any = None, norm: str | None = None, out: Any = None) -> Arr:
    return _along_many("fftn", a, s, axes, norm, out)


def ifft2(a: Any, s: Any = None, axes: Any = (-2, -1), norm: str | None = None, out: Any = None) -> Arr:
    return _along_many("ifftn", a, s, axes, norm, out)


def ifftn(a: Any, s: Any = None, axes: Any = None, norm: str | None = None, out: Any = None) -> Arr:
    return _along_many("ifftn", a, s, axes, norm, out)


def rfft2(a: Any, s: Any = None, axes: Any = (-2, -1), norm: str | None = None, out: Any = None) -> Arr:
    return _along_many("rfftn", a, s, axes, norm, out)


def rfftn(a: Any, s: Any = None, axes: Any = None, norm: str | None = None, out: Any = None) -> Arr:
    return _along_many("rfftn", a, s, axes, norm, out)


def irfft2(a: Any, s: Any = None, axes: Any = (-2, -1), norm: str | None = None, out: Any = None) -> Arr:
    return _along_many("irfftn", a, s, axes, norm, out)


def irfftn(a: Any, s: Any = None, axes: Any = None, norm: str | None = None, out: Any = None) -> Arr:
    return _along_many("irfftn", a, s, axes, norm, out)


def fftshift(x: Any, axes: Any = None) -> Arr:
    return op("fft.fftshift", as_array(x), axes=axes)


def ifftshift(x: Any, axes: Any = None) -> Arr:
    return op("fft.ifftshift", as_array(x), axes=axes)


def fftfreq(n: int, d: float = 1.0, device: Any = None, *, dtype: Any = None) -> Arr:
    return wrap(standard.fftfreq(n, d=d, dtype=dtype, device=beside(None, device))._h, ndarray)


def rfftfreq(n: int, d: float = 1.0, device: Any = None, *, dtype: Any = None) -> Arr:
    return wrap(standard.rfftfreq(n, d=d, dtype=dtype, device=beside(None, device))._h, ndarray)
