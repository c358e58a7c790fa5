"""Values on a torch device, and the way between it and the host."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from farside.core.dtypes import ALL_NAMES, BFLOAT16, BY_NAME, NAMES, Array, DType
from farside.core.errors import FarsideError, translate
from farside.ops.environment import DeviceValue
from farside_server.backends.torch import storages
from farside_server.backends.torch.exhaustion import exhaustion

# torch can store the wider unsigned integers but has few kernels for them, so they stay in NumPy arrays.
_TORCH_DTYPES = {name: getattr(torch, name) for name in ALL_NAMES if name not in ("uint16", "uint32", "uint64")}
_NAMES = {theirs: name for name, theirs in _TORCH_DTYPES.items()}
TORCH_HALF = (torch.float16, torch.bfloat16)

# Pinned memory cannot be swapped and torch never gives it back, so a large tensor passes through a small buffer.
_STAGE_BYTES = 32 << 20
_UNSTAGED_BYTES = 64 << 10


def torch_dtype(dtype: DType) -> torch.dtype | None:
    return _TORCH_DTYPES.get(NAMES[dtype])


def _from_numpy(array: Array) -> torch.Tensor:
    """torch and NumPy do not know each other's bfloat16, so it passes between them as integers."""
    if NAMES[array.dtype] == BFLOAT16:
        return storages.borrow(array.view(np.int16)).view(torch.bfloat16)
    return storages.borrow(array)


def _to_numpy(tensor: torch.Tensor) -> Any:
    if tensor.dtype is torch.bfloat16:
        return tensor.view(torch.int16).numpy().view(BY_NAME[BFLOAT16])
    return tensor.numpy()


class Value(DeviceValue):
    """A tensor, with what the worker needs to know of it."""

    __slots__ = ("__weakref__", "dtype", "nbytes", "shape", "tensor")

    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor = tensor
        self.shape = tuple(tensor.shape)
        self.dtype: DType = BY_NAME[_NAMES[tensor.dtype]]
        self.nbytes: int = tensor.numel() * self.dtype.itemsize

    @property
    def place(self) -> str | None:
        return storages.place_of(self.tensor.device)

    def buffer(self) -> Any:
        """A sparse tensor has no one storage, so it stands for itself."""
        return storages.buffer(self.tensor) if self.tensor.layout is torch.strided else self

    def is_writable(self, ordered: bool) -> bool:
        return storages.is_private([self.tensor]) and storages.is_plain(self.tensor, ordered)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        tensor = self.tensor.detach()
        try:
            if tensor.is_cpu or self.nbytes <= _UNSTAGED_BYTES:
                array = _to_numpy(tensor.cpu().resolve_conj().resolve_neg())
            else:
                array = np.empty(tensor.shape, self.dtype)
                copy_staged(tensor, _from_numpy(array))
            return np.array(array, dtype, copy=copy)
        except (RuntimeError, MemoryError) as error:
            raise _not_copied(error, tensor.device) from None


def _not_copied(error: Exception, device: torch.device) -> FarsideError:
    ours = exhaustion(error, device) or translate(error)
    ours.message = f"a tensor could not be copied from {device}: {ours.message}"
    return ours


def to_tensor(value: Any, device: torch.device) -> torch.Tensor:
    if type(value) is Value:
        source = value.tensor
        if source.is_cpu == (device.type == "cpu"):  # From one GPU to another, CUDA takes the best way that there is.
            return source.to(device)
    elif device.type != "cpu" and not value.ndim:  # It rides in a kernel's launch. A copy would wait for the stream.
        return torch.full((), value.item(), dtype=torch_dtype(value.dtype), device=device)
    else:  # torch has no read-only tensors and no negative strides.
        usable = value.flags.writeable and value.flags.aligned and all(stride >= 0 for stride in value.strides)
        source = _from_numpy(value if usable and not any(s % value.itemsize for s in value.strides) else value.copy())
        if device.type == "cpu":
            return source
    if value.nbytes > _UNSTAGED_BYTES:
        tensor = torch.empty(source.shape, dtype=source.dtype, device=device)
        copy_staged(source, tensor)
        return tensor
    if device.type == "cuda":  # torch keeps the pinned copy until the stream has read it.
        return source.contiguous().pin_memory().to(device, non_blocking=True)
    return source.to(device)


def copy_staged(source: torch.Tensor, target: torch.Tensor) -> None:
    """Copy between the host and a GPU by way of pinned memory. In any layout, the GPU needs room for one piece."""
    count = min(source.numel(), _STAGE_BYTES // source.element_size())
    stage = torch.empty(count, dtype=source.dtype, device="cpu", pin_memory=source.is_cuda or target.is_cuda)
    for piece, place in zip(_pieces(source, count), _pieces(target, count), strict=True):
        place.copy_(stage[: piece.numel()].view(piece.shape).copy_(piece))


def _pieces(tensor: torch.Tensor, count: int) -> Iterator[torch.Tensor]:
    """Views of at most `count` elements, in row-major order."""
    if tensor.numel() <= count:
        yield tensor
    elif (row := tensor.numel() // len(tensor)) <= count:
        yield from tensor.split(count // row)
    else:
        for part in tensor:
            yield from _pieces(part, count)
