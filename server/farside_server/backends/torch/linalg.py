"""Kernels for matrix products, decompositions, norms and Fourier transforms."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from farside.core.dtypes import FLOATING, NUMERIC
from farside.core.errors import SingularMatrixError
from farside.ops.fft import signal_lengths
from farside.ops.products import contracted_axes
from farside.ops.shapes import diagonal_offset, many_axes
from farside_server.backends.torch.reductions import reduction
from farside_server.backends.torch.table import Cast, native
from farside_server.backends.torch.values import TORCH_HALF

_PRODUCT: dict[str, Any] = {"cast": Cast.RESULT, "dtypes": NUMERIC, "cuda_dtypes": FLOATING}


def _for_blas(x1: Tensor, x2: Tensor) -> tuple[Tensor, Tensor]:
    """Most CPUs multiply 16-bit matrices slowly. With a vector torch is quick, and itself adds up in float32."""
    if x1.dtype in TORCH_HALF and x1.is_cpu and min(x1.ndim, x2.ndim) > 1:
        return x1.float(), x2.float()
    return x1, x2


native("matmul", **_PRODUCT)(lambda x1, x2: torch.matmul(*_for_blas(x1, x2)))
native("backward.matmul_nt", **_PRODUCT)(lambda x1, x2: torch.matmul(*_for_blas(x1, x2.mT)))
native("backward.matmul_tn", **_PRODUCT)(lambda x1, x2: torch.matmul(*_for_blas(x1.mT, x2)))


@native("tensordot", **_PRODUCT)
def _tensordot(x1: Tensor, x2: Tensor, /, *, axes: Any = 2) -> Tensor:
    return torch.tensordot(*_for_blas(x1, x2), [list(side) for side in contracted_axes(axes, x1.ndim, x2.ndim)])


@native("vecdot", Cast.RESULT, widen=True)
def _vecdot(x1: Tensor, x2: Tensor, /, *, axis: int = -1) -> Tensor:
    return (x1.movedim(axis, -1).conj() * x2.movedim(axis, -1)).sum(-1)


for _name in ("det", "eigh", "eigvalsh", "inv", "qr", "slogdet"):
    native(f"linalg.{_name}", Cast.FLOATING)(getattr(torch.linalg, _name))
native("linalg.cholesky", Cast.FLOATING)(lambda x, *, upper=False: torch.linalg.cholesky(x, upper=bool(upper)))
native("linalg.diagonal")(lambda x, *, offset=0: x.diagonal(diagonal_offset(offset, "", *x.shape[-2:]), -2, -1).clone())
native("linalg.vector_norm", Cast.FLOATING, widen=True)(
    reduction(lambda x, axes, ord=2: torch.linalg.vector_norm(x.abs() if x.is_complex() else x, ord, axes))
)


@native("linalg.solve", Cast.RESULT)
def _solve(x1: Tensor, x2: Tensor, /) -> Tensor:
    if x2.ndim == 1:
        return torch.linalg.solve(x1, x2.expand(x1.shape[:-1]))
    # With one dimension fewer than x1, torch might take x2 for a stack of vectors.
    return torch.linalg.solve(x1, x2[(None,) * (x1.ndim - x2.ndim)])


def _finite(x: Tensor) -> Tensor:
    if not x.isfinite().all():
        raise SingularMatrixError("the singular values of a matrix that holds NaN or infinity are not defined")
    return x


@native("backward.cofactors", Cast.FLOATING)
def _cofactors(x: Tensor, /) -> Tensor:
    det = torch.linalg.det(x)[..., None, None]
    diagonal, singular = torch.eye(x.shape[-1], dtype=torch.bool, device=x.device), det[..., 0, 0] == 0
    result: Tensor = det * torch.linalg.inv(torch.where(det == 0, diagonal, x)).mT
    if singular.any():
        u, s, vh = torch.linalg.svd(_finite(x[singular]))
        others = torch.where(diagonal, 1, s[..., None, :]).prod(-1)
        result[singular] = (torch.linalg.det(u @ vh)[..., None] * others)[..., None, :] * u.conj() @ vh.conj()
    return result


def _with_tolerance(function: Any) -> Any:
    return lambda x, rtol=None: function(_finite(x), rtol=None if rtol is None else rtol.double())


native("linalg.svdvals", Cast.FLOATING)(lambda x: torch.linalg.svdvals(_finite(x)))
native("linalg.svd", Cast.FLOATING)(lambda x, *, full_matrices=True: torch.linalg.svd(_finite(x), bool(full_matrices)))
for _name in ("pinv", "matrix_rank"):
    native(f"linalg.{_name}", Cast.FLOATING, cast_inputs=slice(0, 1))(_with_tolerance(getattr(torch.linalg, _name)))


def _transform(name: str) -> None:
    function = getattr(torch.fft, name)

    def along_one(x: Tensor, /, *, n: int | None = None, axis: int = -1, norm: str = "backward") -> Tensor:
        return function(x, n, axis, norm)

    def along_many(x: Tensor, /, *, s: Any = None, axes: Any = None, norm: str = "backward") -> Tensor:
        return function(x, *signal_lengths(name, tuple(x.shape), s, axes), norm)

    native(f"fft.{name}", Cast.FLOATING, widen=True)(along_many if name.endswith("n") else along_one)


def _shift(function: Any) -> Any:
    return lambda x, *, axes=None: function(x, places) if (places := many_axes(axes, x.ndim)) else x


for _name in ("fft", "ifft", "rfft", "irfft", "hfft", "ihfft", "fftn", "ifftn", "rfftn", "irfftn"):
    _transform(_name)
for _name in ("fftshift", "ifftshift"):
    native(f"fft.{_name}")(_shift(getattr(torch.fft, _name)))
