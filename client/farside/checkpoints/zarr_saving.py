"""`save` as Zarr. Chunks are all of one size, so the few that lie across two shards are first put together."""

from __future__ import annotations

import contextlib
import itertools
import json
import math
import os
from collections.abc import Iterator
from typing import Any

from farside.checkpoints.file_ops import FileOps, encode_path, writers
from farside.checkpoints.gathering import Saved
from farside.core.dtypes import BFLOAT16, NAMES
from farside.core.errors import DeadlineExceededError, DTypeError, FarsideError, InvalidArgumentError
from farside.ops.files import kernels, zarr_writes
from farside.ops.files.stores import UNFINISHED
from farside.ops.indexing import WINDOW
from farside.ops.table import OPS
from farside.runtime import Call, Device, Handle, to_handles

_CHUNK_BYTES = 4 << 20


def save(path: bytes, arrays: dict[str, Saved], states: dict[str, Any]) -> None:
    _check(arrays)
    writer = writers([piece for saved in arrays.values() for piece in saved.pieces])
    first, attrs = writer(None), {"path": path, "token": os.urandom(8).hex()}
    chunks = {name: _chunks(saved) for name, saved in arrays.items()}
    dimensions = _dimensions({name: saved.spec.shape for name, saved in arrays.items()})
    listed = [(name, own.spec.shape, own.spec.dtype, chunks[name], dimensions[name]) for name, own in arrays.items()]
    with FileOps(first) as file_ops:
        staging = file_ops.ask(zarr_writes.begin, first, **attrs)
        try:
            work: dict[Any, list[tuple[Handle, Any]]] = {}
            for name, saved in arrays.items():
                for start, block in _blocks(file_ops, saved, chunks[name]):
                    corner = [start * (axis == saved.axis) for axis in range(saved.spec.ndim)]
                    work.setdefault(writer(block), []).append((block, (name, saved.spec.shape, chunks[name], corner)))
            file_ops.run(
                [
                    Call(zarr_writes.write, blocks, {**attrs, "places": places}, device)
                    for device, (blocks, places) in ((device, zip(*own, strict=True)) for device, own in work.items())
                ]
            )
            attributes = json.dumps({"farside.streams": states} if states else {})
            file_ops.ask(zarr_writes.commit, first, **attrs, arrays=listed, attributes=attributes)
        except FarsideError as error:
            if not isinstance(error, DeadlineExceededError):
                _clear_up(file_ops, first, staging, error)
            raise


def _clear_up(file_ops: FileOps, device: Device, staging: str, error: FarsideError) -> None:
    """A finished store is kept, since the old one may be gone."""
    with contextlib.suppress(FarsideError):
        if file_ops.ask(kernels.exists, device, path=encode_path(f"{staging}/{UNFINISHED}")):
            file_ops.ask(kernels.rmtree, device, path=encode_path(staging))
        elif file_ops.ask(kernels.exists, device, path=encode_path(f"{staging}/zarr.json")):
            error.add_note(f"The new store is complete, and can be loaded from {staging!r}.")


def _check(arrays: dict[str, Saved]) -> None:
    for name, saved in arrays.items():
        if NAMES[saved.spec.dtype] == BFLOAT16:
            raise DTypeError(f"Zarr has no bfloat16, which {name!r} is; convert it to float32, or save safetensors")
        for group in itertools.accumulate(name.split("/")[:-1], "{}/{}".format):
            if group in arrays:
                raise InvalidArgumentError(f"in Zarr {group!r} cannot be both an array and the group of {name!r}")


def _chunks(saved: Saved) -> list[int]:
    """The axis of the pieces is cut first, so that a chunk's worth of it is small."""
    chunks = [size or 1 for size in saved.spec.shape]
    for axis in sorted(range(len(chunks)), key=lambda axis: axis != saved.axis):
        most = max(1, chunks[axis] * _CHUNK_BYTES // (math.prod(chunks) * saved.spec.dtype.itemsize))
        chunks[axis] = min(most, max(piece.spec.shape[axis] or 1 for piece in saved.pieces))
    return chunks


def _dimensions(shapes: dict[str, Any]) -> dict[str, list[str]]:
    """xarray needs a name for each, and takes those of one name to be of one size."""
    sizes: dict[int, set[int]] = {}
    for axis, size in itertools.chain.from_iterable(map(enumerate, shapes.values())):
        sizes.setdefault(axis, set()).add(size)
    return {
        name: [f"dim_{axis}" if len(sizes[axis]) == 1 else f"dim_{axis}_{size}" for axis, size in enumerate(shape)]
        for name, shape in shapes.items()
    }


def _blocks(file_ops: FileOps, saved: Saved, chunks: list[int]) -> Iterator[tuple[int, Handle]]:
    """Runs of whole chunks, each with its start along the axis."""
    pieces, axis = saved.pieces, saved.axis
    if len(pieces) == 1 or not saved.spec.nbytes:
        yield 0, pieces[0]
        return
    size, edges = chunks[axis], list(itertools.accumulate([piece.spec.shape[axis] or 0 for piece in pieces], initial=0))
    cuts = sorted({min(cut, edges[-1]) for edge in edges for cut in (edge - edge % size, edge + -edge % size)})

    def run(name: str, *operands: Any, **attrs: Any) -> Handle:
        inputs = to_handles(OPS[name], operands, keep=False)
        return file_ops.run([Call(OPS[name], inputs, attrs, inputs[0].device)])[0][0]

    for start, stop in itertools.pairwise(cuts):
        slabs = []
        for piece, (begin, end) in zip(pieces, itertools.pairwise(edges), strict=True):
            if (length := min(stop, end) - max(start, begin)) > 0:
                index = (*[(None, None, 1)] * axis, (WINDOW, length, 1))
                slabs.append(run("getitem", piece, max(start, begin) - begin, index=index))
        yield start, slabs[0] if len(slabs) == 1 else run("concat", *slabs, axis=axis)
