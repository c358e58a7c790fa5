"""Moving elements that lie in a stream as they do in memory, with no second copy of the whole."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from farside.core.dtypes import Array, DType
from farside.ops.files.contents import Box, Poll, corrupt

PIECE = 16 << 20


def _bytes_of(array: Array) -> Any:
    return array.reshape(-1).view(np.uint8).data


def read_box(stream: Any, start: int, shape: Sequence[int], stored: DType, box: Box, into: Array) -> None:
    """From an array in C order whose first byte is at `start`."""
    direct = into.flags.c_contiguous and into.dtype == stored
    array = into if direct else np.empty(into.shape, stored)
    cut = max([axis for axis, size in enumerate(shape) if into.shape[axis] < size], default=0)
    strides = [math.prod(shape[axis + 1 :]) * stored.itemsize for axis in range(len(shape))]
    places = [range(own.start * stride, own.stop * stride, stride) for own, stride in zip(box, strides, strict=True)]
    runs = array.reshape(math.prod(into.shape[:cut]), -1)
    for place, run in zip(itertools.product(*places[:cut], *[own[:1] for own in places[cut:]]), runs, strict=True):
        if stream.tell() != (position := start + sum(place)):
            stream.seek(position)
        rest = _bytes_of(run)
        while rest:
            if not (count := stream.readinto(rest)):
                raise corrupt(f"it ends {len(rest):,} bytes before a tensor does")
            rest = rest[count:]
    if not direct:
        into[...] = array


def _pieces(array: Array) -> Iterator[Array]:
    count = PIECE // array.itemsize
    if array.flags.c_contiguous:
        flat = array.reshape(-1)
        yield from (flat[start : start + count] for start in range(0, flat.size, count))
    else:
        for piece in np.nditer(array, ["external_loop", "buffered", "zerosize_ok"], order="C", buffersize=count):
            yield np.ascontiguousarray(piece)


def write_array(stream: Any, array: Array, check_cancelled: Poll) -> None:
    for piece in _pieces(array):
        check_cancelled()
        stream.write(_bytes_of(piece))
