"""What a file holds, in any format, and moving its elements in pieces, so that no second copy is made."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import IO, Any, TypeAlias

import numpy as np

from farside.core.dtypes import BOOLEAN, Array
from farside.core.errors import DataLossError
from farside.core.tensor_spec import TensorSpec

Poll: TypeAlias = Callable[[], None]  # raises if the op has been cancelled

_PIECE = 16 << 20


@dataclass(frozen=True)
class Entry:
    spec: TensorSpec
    read: Callable[[Poll], Array]
    offset: int = 0


@dataclass(frozen=True)
class Contents:
    entries: dict[str, Entry]
    bare: bool = False  # one tensor with no name
    # For an index, in place of entries: every tensor's name, and each part's file and the task that wrote it.
    names: list[str] = field(default_factory=list)
    parts: dict[str, str] = field(default_factory=dict)
    # Why no tensor can hold each of the other arrays in the file. Only a load that wants one of them fails.
    refused: dict[str, str] = field(default_factory=dict)


def corrupt(problem: str) -> DataLossError:
    return DataLossError(f"the file is truncated or corrupt: {problem}")


def _bytes_of(array: Array) -> Any:
    return array.reshape(-1).view(np.uint8).data


def read_array(stream: Any, spec: TensorSpec, check_cancelled: Poll) -> Array:
    shape: Any = spec.shape
    array = np.empty(shape, spec.dtype)
    rest = _bytes_of(array)
    while rest:
        check_cancelled()
        count = stream.readinto(rest[:_PIECE])
        if not count:
            raise corrupt(f"it ends {len(rest):,} bytes before a tensor does")
        rest = rest[count:]
    if array.dtype in BOOLEAN:  # NumPy's kernels count on every byte being 0 or 1
        np.minimum(array.view(np.uint8), 1, out=array.view(np.uint8))
    return array


def _pieces(array: Array) -> Iterator[Array]:
    count = _PIECE // array.itemsize
    if array.flags.c_contiguous:
        flat = array.reshape(-1)
        yield from (flat[start : start + count] for start in range(0, flat.size, count))
    else:
        for piece in np.nditer(array, ["external_loop", "buffered", "zerosize_ok"], order="C", buffersize=count):
            yield np.ascontiguousarray(piece)


def write_array(stream: IO[bytes], array: Array, check_cancelled: Poll) -> None:
    for piece in _pieces(array):
        check_cancelled()
        stream.write(_bytes_of(piece))
