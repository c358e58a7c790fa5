"""`load`: which device reads what, from which files."""

from __future__ import annotations

import bisect
import contextlib
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from farside.array_api.tensor import wrap
from farside.checkpoints.catalogue import Catalogue, File, Piece, Stored
from farside.checkpoints.file_ops import FileOps, Outputs, PathLike, encode_path, file_device, first_real, has_op
from farside.checkpoints.streams import stream_from
from farside.core.dtypes import DType, as_dtype
from farside.core.errors import (
    DTypeError,
    FailedPreconditionError,
    FarsideError,
    InvalidArgumentError,
    NotFoundError,
)
from farside.core.progress import ProgressBar
from farside.core.tensor_spec import TensorSpec
from farside.core.waiting import bounded
from farside.ops.collectives import PACK
from farside.ops.files import reads
from farside.ops.mesh.layouts import JOIN
from farside.ops.shapes import check_keeps_imaginary
from farside.ops.table import OPS
from farside.runtime import (
    SCOPE,
    Call,
    Device,
    DeviceLike,
    Handle,
    RemoteDevice,
    VirtualDevice,
    apply,
    context_of,
    copy_to,
    executor_for,
    within,
)

__all__ = ["load"]

_ATTEMPTS = 20  # a save may replace the file between the description and the read


class _Read(NamedTuple):
    """One output of an op: pieces that follow each other along an axis, each with a range for every axis."""

    dtype: DType
    axis: int
    pieces: list[tuple[Piece, list[range]]]


class _Share(NamedTuple):
    """What one device is to hold of a tensor. It has several reads only if the device does not see all their files."""

    device: Device
    reads: list[tuple[Device, _Read]]


class _Plan(NamedTuple):
    target: Device
    shares: list[_Share]
    axis: int | None = None  # along which the target, a mesh, joins them
    components: bool = False


@bounded
def load(
    path: PathLike,
    *,
    names: Iterable[str] | None = None,
    rows: slice | None = None,
    dtype: Any = None,
    device: DeviceLike | Mapping[str, DeviceLike] | None = None,
    timeout: float | None = None,
) -> Any:
    """Read a dataset or a checkpoint as a dict of tensors, or a lone array as a tensor, on the device itself.

    The formats are Zarr, HDF5, netCDF-4, Parquet, safetensors, .npy and .npz. `names` picks arrays or columns, `rows`
    is a slice of the first axis, and `dtype` converts while reading. `device` may be a dict, which says which tensors
    to load and where each goes. On a mesh, each device reads its part.
    """
    return load_version(None, path, names, rows, dtype, device)


class Replaced(Exception):
    """The file is not the version that was asked for."""


def load_version(
    stamp: str | None, path: PathLike, names: Any, rows: slice | None = None, dtype: Any = None, device: Any = None
) -> Any:
    """`load`, of the version that has this stamp if one is given."""
    encoded, wanted = encode_path(path), _names(names)
    dtype = None if dtype is None else as_dtype(dtype)
    if rows is not None:
        _check_rows(rows)
    targets: dict[str, Device] = {}
    if isinstance(device, Mapping):
        if not device:
            raise InvalidArgumentError("device={} names no tensor to load")
        targets = {name: file_device(place, virtual=True) for name, place in device.items()}
        if wanted is not None and (homeless := set(wanted) - targets.keys()):
            raise InvalidArgumentError(f"names= has {min(homeless)!r}, and the dict of devices does not")
        home, wanted = min(targets.values(), key=lambda place: place.is_local), wanted or list(targets)
    else:
        home = file_device(device, virtual=True)
    reader = first_real(home)
    scope = SCOPE.get().bare()
    if isinstance(reader, RemoteDevice):
        executor_for(context_of(reader), scope).check_healthy()
    with FileOps(reader) as file_ops:
        for _ in range(_ATTEMPTS):
            catalogue = Catalogue(file_ops, encoded, reader)
            if stamp not in (None, catalogue.root.found["stamp"]):
                raise Replaced
            try:
                catalogue.read_index()
                places = {name: targets.get(name, home) for name in catalogue.wanted(wanted)}
                arrays = [name for name in places if name in catalogue.arrays]
                plans = {name: _plan(catalogue, name, places[name], rows, dtype) for name in arrays}
                handles = _run(file_ops, plans.values(), pinned=bool(stamp or catalogue.streams))
                break
            except (NotFoundError, FailedPreconditionError):
                if not catalogue.is_replaced():
                    raise
        else:
            raise FailedPreconditionError(f"cannot load {catalogue.shown}: it keeps being replaced while it is read")
        with within(scope):
            loaded = {
                name: wrap(_assemble(plans[name], handles))
                if name in plans
                else stream_from(name, catalogue.streams[name], place)
                for name, place in places.items()
            }
    return loaded[""] if catalogue.bare else loaded


def describe(path: PathLike, device: DeviceLike | None) -> dict[str, TensorSpec]:
    reader = first_real(file_device(device, virtual=True))
    with FileOps(reader) as file_ops:
        catalogue = Catalogue(file_ops, encode_path(path), reader)
        catalogue.read_index()
    return {name: stored.spec for name, stored in catalogue.arrays.items()}


def _names(names: Any) -> list[str] | None:
    if names is None:
        return None
    listed = [names] if isinstance(names, str) or not isinstance(names, Iterable) else list(names)
    if not all(isinstance(name, str) for name in listed):
        raise DTypeError(f"names is a list of strings, not {names!r:.80}")
    if not listed:
        raise InvalidArgumentError("names is empty; leave it out to load everything")
    return listed


def _check_rows(rows: Any) -> None:
    try:
        rows.indices(0)
    except (AttributeError, TypeError):
        raise DTypeError(f"rows is a slice of integers, such as slice(0, 1000), not {rows!r:.80}") from None
    except ValueError:
        raise InvalidArgumentError("the step of rows cannot be zero") from None


def _plan(catalogue: Catalogue, name: str, target: Device, rows: slice | None, dtype: DType | None) -> _Plan:
    stored = catalogue.arrays[name]
    dtype = stored.spec.dtype if dtype is None else dtype
    check_keeps_imaginary(stored.spec.dtype, dtype)
    ranges = [range(size or 0) for size in stored.spec.shape]
    components = stored.components and isinstance(target, VirtualDevice) and not target._lays_out
    if rows is not None and len(ranges) > components:
        ranges[components] = ranges[components][rows]
    elif rows is not None and catalogue.bare:
        raise InvalidArgumentError(f"cannot take rows of {catalogue.shown}, which has no dimensions")
    runs = target._runs_for(TensorSpec(map(len, ranges), dtype)) if isinstance(target, VirtualDevice) else []
    if components:
        if (count := len(target._member_devices())) != len(ranges[0]):
            raise InvalidArgumentError(
                f"cannot load {name!r} onto {count} components, since it was saved from {len(ranges[0])} that differ; "
                "load it on one device or a mesh, where they are its first axis"
            )
        runs = [(0, n, n + 1) for n in range(count)]
    if not runs:
        return _Plan(target, [_share(catalogue, stored, first_real(target), ranges, dtype, needed=False)])
    shares, needed = [], not catalogue.in_own_parts
    for member, (axis, start, stop) in zip(target._member_devices(), runs, strict=True):
        own = [*ranges[:axis], ranges[axis][start:stop], *ranges[axis + 1 :]]
        shares.append(_share(catalogue, stored, first_real(member), own, dtype, needed=needed))
    return _Plan(target, shares, runs[0][0], components)


def _share(
    catalogue: Catalogue, stored: Stored, device: Device, ranges: list[range], dtype: DType, *, needed: bool
) -> _Share:
    """If the device does not see a file, its holder reads it, unless the device's own sight is `needed`."""
    pieces = list(_overlaps(stored, ranges)) if len(stored.pieces) > 1 else [(stored.pieces[0], ranges)]
    sources = [device if catalogue.sees(device, own.file, needed=needed) else own.file.holder for own, _ in pieces]
    if len(set(sources)) == 1:
        return _Share(device, [(sources[0], _Read(dtype, stored.axis, pieces))])
    return _Share(
        device, [(source, _Read(dtype, stored.axis, [own])) for source, own in zip(sources, pieces, strict=True)]
    )


def _overlaps(stored: Stored, ranges: list[range]) -> Iterator[tuple[Piece, list[range]]]:
    """The pieces that hold a selection, in its order, and what it selects from each. There is at least one."""
    axis, found, start = stored.axis, [], 0
    direction = 1 if ranges[axis].step > 0 else -1
    rising = ranges[axis][::direction]
    for piece in stored.pieces:
        stop = start + (piece.spec.shape[axis] or 0)
        if own := rising[bisect.bisect_left(rising, start) : bisect.bisect_left(rising, stop)]:
            found.append((piece, range(own.start - start, own.stop - start, own.step)[::direction]))
        start = stop
    for piece, own in found[::direction] or [(stored.pieces[0], range(0))]:
        yield piece, [*ranges[:axis], own, *ranges[axis + 1 :]]


def _run(file_ops: FileOps, plans: Iterable[_Plan], *, pinned: bool) -> dict[int, Handle]:
    """Gives the result of each read, by its id. If `pinned`, they have to be of the version that was described."""
    work: dict[Device, list[_Read]] = {}
    for source, read in (item for plan in plans for share in plan.shares for item in share.reads):
        work.setdefault(source, []).append(read)
    # One op reads one version of a file, but several must be held to the same.
    calls = {source: _calls(source, own, pinned=pinned or len(work) > 1) for source, own in work.items()}
    every = [call for own in calls.values() for call in own]
    with contextlib.closing(_Progress(every)) as progress:
        outputs = file_ops.run(every, progress.show)
    handles = [handle for own in outputs for handle in own]
    return dict(zip([id(read) for own in work.values() for read in own], handles, strict=True))


def _calls(source: Device, wanted: list[_Read], *, pinned: bool) -> list[Call]:
    """The ops whose outputs are these reads, in order. For a worker of the first release, one for each file."""

    def located(file: File) -> tuple[bytes, str | None]:
        return file.path, file.found["stamp"] if pinned else None

    if not has_op(source, reads.gather) and all(map(_is_whole, wanted)):
        wanted.sort(key=lambda read: read.pieces[0][0].file.path)
        by_file: dict[File, list[Any]] = {}
        for piece in (read.pieces[0][0] for read in wanted):
            by_file.setdefault(piece.file, []).append((piece.key, piece.spec.shape, piece.spec.dtype))
        attrs = [
            dict(zip(("path", "stamp", "tensors"), (*located(file), own), strict=True)) for file, own in by_file.items()
        ]
        return [Call(reads.read, (), own, source) for own in attrs]
    files: dict[File, int] = {}
    tensors = [
        (dtype, axis, [_encoded(files.setdefault(own.file, len(files)), own, ranges) for own, ranges in pieces])
        for dtype, axis, pieces in wanted
    ]
    return [
        Call(reads.gather, (), {"files": [*map(located, files)], "tensors": tensors, "token": os.urandom(8)}, source)
    ]


def _encoded(file: int, piece: Piece, ranges: list[range]) -> tuple[Any, ...]:
    return file, piece.key, piece.spec.shape, piece.spec.dtype, [(own.start, own.stop, own.step) for own in ranges]


def _is_whole(read: _Read) -> bool:
    (piece, ranges), *others = read.pieces
    return not others and read.dtype == piece.spec.dtype and ranges == [range(size or 0) for size in piece.spec.shape]


class _Progress:
    """Asks the workers how far their ops have got, but only while a bar is being drawn."""

    def __init__(self, calls: Sequence[Call]) -> None:
        self._asking = {
            n: Call(reads.progress, (), {"token": call.attrs["token"]}, call.device)
            for n, call in enumerate(calls)
            if call.op is reads.gather and isinstance(call.device, RemoteDevice)
        }
        self._sizes = {n: sum(spec.nbytes for spec in reads.gather.infer(**calls[n].attrs)) for n in self._asking}  # type: ignore[union-attr,misc]
        self._done = dict.fromkeys(self._asking, 0)
        self._bar = ProgressBar("load", sum(self._sizes.values()))
        self.close = self._bar.erase

    def show(self, outputs: Outputs) -> None:
        if (asking := list(self._asking.values())) and self._bar.is_due():
            with contextlib.suppress(FarsideError), FileOps(asking[0].device) as file_ops:  # type: ignore[arg-type]
                for n, done in zip(self._asking, file_ops.ask_all(asking), strict=True):
                    # A worker knows nothing of an op that has ended, nor of one that has yet to start.
                    ended = outputs[n][0].debug_info().state == "ready"
                    self._done[n] = self._sizes[n] if ended else min(done or self._done[n], self._sizes[n])
            self._bar.show(sum(self._done.values()))


def _assemble(plan: _Plan, handles: dict[int, Handle]) -> Handle:
    """The copy within a worker passes a reference, and makes each tensor one of the caller's executor."""
    parts = []
    for device, own in plan.shares:
        pieces = [handles.pop(id(read)) for _, read in own]
        if len(pieces) > 1:
            copies = [copy_to(piece, device) for piece in pieces]
            pieces = list(apply(OPS["concat"], copies, {"axis": own[0][1].axis}, device))
        parts += pieces
    if plan.components:
        members = zip(parts, plan.target._member_devices(), strict=True)
        parts = [apply(OPS["squeeze"], [copy_to(part, member)], {"axis": 0}, member)[0] for part, member in members]
        return apply(PACK, parts, {}, plan.target)[0]
    if plan.axis is None:
        return copy_to(parts[0], plan.target)
    return apply(JOIN, parts, {"axis": plan.axis}, plan.target)[0]
