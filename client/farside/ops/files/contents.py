"""What a file holds, in any format, and moving its elements in pieces, so that no second copy is made."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import IO, Any, TypeAlias

import numpy as np

from farside.core.dtypes import BOOLEAN, Array
from farside.core.errors import DataLossError, InvalidArgumentError
from farside.core.tensor_spec import TensorSpec
from farside.ops.shapes import elements, replaced

Poll: TypeAlias = Callable[[], None]  # raises if the op has been cancelled
Part: TypeAlias = tuple[int, int, int] | None  # an axis, a start and a stop; None for the whole

_PIECE = 16 << 20


@dataclass(frozen=True)
class Entry:
    spec: TensorSpec
    read: Callable[[Poll, Part], Array]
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


def spec_of_part(spec: TensorSpec, part: Part) -> TensorSpec:
    if part is None:
        return spec
    axis, start, stop = part
    if not (0 <= axis < spec.ndim and 0 <= start <= stop <= (spec.shape[axis] or 0)):
        raise InvalidArgumentError(f"{part} is not a run along an axis of shape {spec.shape}")
    return TensorSpec(replaced(spec.shape, axis, stop - start), spec.dtype)


def read_array(stream: Any, spec: TensorSpec, check_cancelled: Poll, part: Part = None) -> Array:
    shape: Any = spec_of_part(spec, part).shape
    array, rows, skip, gap = np.empty(shape, spec.dtype), 1, 0, 0
    if part is not None and array.size:  # It has a run in each of some rows of the whole.
        axis, start, stop = part
        rows, width = elements(spec, range(axis)), elements(spec, range(axis + 1, spec.ndim)) * array.itemsize
        skip, gap = start * width, (elements(spec, [axis]) - (stop - start)) * width
    for row in array.reshape(rows, array.size // rows):
        if skip:
            stream.seek(skip, os.SEEK_CUR)
        rest, skip = _bytes_of(row), gap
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
