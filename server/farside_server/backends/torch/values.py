"""Values on a torch device, and the way between it and the host."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from farside.core.dtypes import ALL_NAMES, BFLOAT16, BY_NAME, NAMES, Array, DType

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
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def _to_numpy(tensor: torch.Tensor) -> Any:
    if tensor.dtype is torch.bfloat16:
        return tensor.view(torch.int16).numpy().view(BY_NAME[BFLOAT16])
    return tensor.numpy()


class Value:
    """A tensor that never changes, with what the worker needs to know of it."""

    __slots__ = ("__weakref__", "dtype", "nbytes", "shape", "tensor")

    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor = tensor
        self.shape = tuple(tensor.shape)
        self.dtype: DType = BY_NAME[_NAMES[tensor.dtype]]
        self.nbytes: int = tensor.numel() * self.dtype.itemsize

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        tensor = self.tensor.resolve_conj().resolve_neg()
        if tensor.is_cpu or self.nbytes <= _UNSTAGED_BYTES:
            array = _to_numpy(tensor.cpu())
        else:
            array = np.empty(self.shape, self.dtype)
            copy_staged(tensor, _from_numpy(array))
        return np.array(array, dtype, copy=copy)


def to_tensor(value: Any, device: torch.device) -> torch.Tensor:
    if type(value) is Value:
        return value.tensor.to(device)
    # torch has no read-only tensors and no negative strides.
    usable = value.flags.writeable and value.flags.aligned and all(stride >= 0 for stride in value.strides)
    host = _from_numpy(value if usable and not any(s % value.itemsize for s in value.strides) else value.copy())
    if device.type == "cpu" or value.nbytes <= _UNSTAGED_BYTES:
        return host.to(device)
    tensor = torch.empty(host.shape, dtype=host.dtype, device=device)
    copy_staged(host, tensor)
    return tensor


def copy_staged(source: torch.Tensor, target: torch.Tensor) -> None:
    """Copy between the host and a GPU by way of pinned memory. `target` is contiguous."""
    count = min(source.numel(), _STAGE_BYTES // source.element_size())
    stage = torch.empty(count, dtype=source.dtype, pin_memory=source.is_cuda or target.is_cuda)
    for piece, place in zip(source.reshape(-1).split(count), target.view(-1).split(count), strict=True):
        place.copy_(stage[: piece.numel()].copy_(piece))
