"""What a file holds, in any format."""

from __future__ import annotations

import contextlib
import importlib
import itertools
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from farside.core.dtypes import Array, DType, as_dtype
from farside.core.errors import DataLossError, DTypeError, FailedPreconditionError, FarsideError
from farside.core.tensor_spec import TensorSpec

Poll: TypeAlias = Callable[[], None]  # raises if the op has been cancelled
Box: TypeAlias = tuple[slice, ...]  # a start and a stop for each axis

ZARR_METADATA = ("zarr.json", ".zarray", ".zgroup")
MOST_ARRAYS = 100_000  # of one dataset, and files of one table


@dataclass(frozen=True, eq=False)
class Table:
    """What its columns share, which are therefore read together."""

    # Does for a box what need be done only once. Each column's `fill` is given the result, after its own arguments.
    enter: Callable[[Box], contextlib.AbstractContextManager[Any]]
    edges: Sequence[int] = ()  # where the chunks of the first axis begin and end, if they are uneven


@dataclass(frozen=True)
class Entry:
    """An array in a file."""

    spec: TensorSpec
    # Writes a box of it into an array of that shape, which may have any strides and dtype.
    fill: Callable[..., None]
    # The shape that is decoded at once, or empty if any box will do. None if the elements lie as they are in one
    # stream, for one thread to read.
    chunks: Sequence[int] | None = None
    table: Table | None = None
    scratch: int | None = None  # the bytes that `fill` holds meanwhile, unless that is a few times its chunks
    itemsize: int = 0  # the bytes that are decoded for each element, if those are more than its own
    fortran: bool = False
    offset: int = 0


@dataclass
class Contents:
    entries: dict[str, Entry] = field(default_factory=dict)
    bare: bool = False  # one tensor with no name
    # Why no tensor can hold each of the other arrays in the file. Only a load that wants one of them fails.
    refused: dict[str, FarsideError] = field(default_factory=dict)
    # For an index, in place of entries: every tensor's name, and each part's file and the task that wrote it, if any.
    names: list[str] = field(default_factory=list)
    parts: dict[str, str] = field(default_factory=dict)
    folder: str = ""  # of the parts
    extras: dict[str, Any] = field(default_factory=dict)  # what version 2 of a checkpoint adds, for the client to read
    stamp: str = ""  # differs once the file has been replaced

    @contextlib.contextmanager
    def refusing(self, name: str) -> Iterator[None]:
        """Note what keeps one array from being loaded, and go on. A store's failure is no such thing."""
        try:
            yield
        except FarsideError as error:
            if self.bare or isinstance(error, ConnectionError | MemoryError):
                raise
            self.refused[name] = error.with_traceback(None)


def view(array: Array, box: Iterable[slice]) -> Array:
    """A view, even of an array with no dimensions."""
    key: Any = (*box, ...)
    return array[key]  # type: ignore[no-any-return]


def chunks_in(box: Box, chunks: Sequence[int]) -> Iterator[tuple[tuple[int, ...], Box]]:
    """The corner of each chunk that a box touches, and the part of the box that is in it."""
    corners = [range(own.start - own.start % size, own.stop, size) for own, size in zip(box, chunks, strict=True)]
    for corner in itertools.product(*corners):
        bounds = zip(box, corner, chunks, strict=True)
        yield corner, tuple([slice(max(own.start, at), min(own.stop, at + size)) for own, at, size in bounds])


def label(name: str) -> str:
    return f"{name!r:.200}" if name else "it"


def corrupt(problem: str) -> DataLossError:
    return DataLossError(f"the file is truncated or corrupt: {problem}")


def unholdable(name: str, what: object) -> DTypeError:
    return DTypeError(f"{label(name)} has dtype {what!s:.80}, which no tensor can have; convert the file first")


def held_as(name: str, stored: DType) -> DType:
    try:
        return as_dtype(stored)
    except DTypeError:
        raise unholdable(name, stored) from None


@contextlib.contextmanager
def decoding(where: str = "") -> Iterator[None]:
    """Parsers raise a dozen classes for bad bytes. An error of the system's has a number, and is none of those."""
    try:
        yield
    except (FarsideError, MemoryError):
        raise
    except Exception as error:
        if type(error).__module__.startswith("farside") or (isinstance(error, OSError) and error.errno):
            raise
        raise corrupt(f"{where and f'in {where}, '}{type(error).__name__}: {error!s:.200}") from None


def library(module: str, purpose: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise FailedPreconditionError(
            f"{purpose} needs {module.partition('.')[0]}, which {sys.executable} lacks ({error}); "
            f"pip install {module.partition('.')[0]} there, or Farside's extra `data`"
        ) from None
