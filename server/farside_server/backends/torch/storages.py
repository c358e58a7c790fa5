"""The memory behind tensors: what to count for it, and who can see it.

torch keeps one Python object for a storage, with its attributes, for as long as the storage lives. What is known of a
storage is noted there.
"""

from __future__ import annotations

import sys
from typing import Any

import numpy as np
import torch

from farside.core.dtypes import Array
from farside.ops.binding import is_exclusive
from farside.ops.environment import buffer_of

_BUFFER, _ARRAY = "_farside_buffer", "_farside_array"


class Buffer:
    """Stands for a storage that torch has allocated. `place` is None on the host."""

    __slots__ = ("__weakref__", "nbytes", "place")

    def __init__(self, nbytes: int, place: str | None) -> None:
        self.nbytes = nbytes
        self.place = place


def place_of(device: torch.device) -> str | None:
    return None if device.type == "cpu" else str(device)


def borrow(array: Array) -> torch.Tensor:
    """A tensor on an array's memory."""
    tensor = torch.from_numpy(array)
    vars(tensor.untyped_storage())[_ARRAY] = array
    return tensor


def buffer(tensor: torch.Tensor) -> Any:
    storage = tensor.untyped_storage()
    notes = vars(storage)
    if _ARRAY in notes:
        owner = buffer_of(notes[_ARRAY])
        return buffer(owner.base) if isinstance(owner.base, torch.Tensor) else owner
    known = notes.get(_BUFFER) or notes.setdefault(_BUFFER, Buffer(storage.nbytes(), place_of(storage.device)))
    if known.nbytes != storage.nbytes():  # It has been resized. The ledger forgets the old size with the old object.
        known = notes[_BUFFER] = Buffer(storage.nbytes(), known.place)
    return known


def _users(holder: list[torch.Tensor]) -> tuple[int, int]:
    """The references to a tensor, and those to its storage. A view or an ndarray of it has one of the second kind."""
    return sys.getrefcount(holder[0]), torch._C._storage_Use_Count(holder[0].untyped_storage()._cdata)


def _users_if_private() -> tuple[int, int] | None:
    tensor = torch.empty(1, device="cpu")
    try:
        return _users([tensor])
    except AttributeError:  # The count is not a public part of torch. Without it, every write makes a copy.
        return None


_PRIVATE = _users_if_private()


def is_private(holder: list[torch.Tensor]) -> bool:
    """Whether nothing can see the memory of `holder[0]` but that list and one other reference to the tensor."""
    if _PRIVATE is None or holder[0].layout is not torch.strided or _users(holder) != _PRIVATE:
        return False
    notes = vars(holder[0].untyped_storage())
    return _ARRAY not in notes or is_exclusive([notes[_ARRAY]], 2)  # The storage has one, and the notes another.


def is_plain(tensor: torch.Tensor, ordered: bool) -> bool:
    """Whether each element has memory of its own, which holds it as it reads and which torch lets us write to."""
    if tensor.is_conj() or tensor.is_neg() or tensor.requires_grad or tensor.is_inference():
        return False
    if tensor.is_contiguous():
        return True
    return not ordered and bool(tensor.permute(np.argsort(tensor.stride())[::-1].tolist()).is_contiguous())
