"""HDF5 and netCDF-4, through h5py. It is given only a stream, and nothing that names another file is followed."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from farside.core.dtypes import FLOATING, Array, DType
from farside.core.errors import InvalidArgumentError, PermissionDeniedError, UnimplementedError
from farside.core.tensor_spec import TensorSpec
from farside.ops.files.contents import (
    MOST_ARRAYS,
    Box,
    Contents,
    Entry,
    Table,
    chunks_in,
    corrupt,
    decoding,
    held_as,
    label,
    library,
    unholdable,
    view,
)
from farside.ops.files.stores import OpenFile

_DEFLATE, _SHUFFLE = 1, 2
_WORTH_A_THREAD = 32 << 10  # bytes of a chunk
_MOST_LINKS = 16
_MOST_DEPTH = 128
_ONLY_A_DIMENSION = b"This is a netCDF dimension but not a netCDF variable"
_NOT_A_COORDINATE = "_nc4_non_coord_"  # before the name of a variable that has a dimension's


def _h5py() -> Any:
    return library("h5py", "HDF5 or netCDF-4")


@contextlib.contextmanager
def root_of(file: OpenFile) -> Iterator[Any]:
    with decoding():
        root = _h5py().File(file.stream, "r", rdcc_nbytes=0)
    with root:
        yield root


@contextlib.contextmanager
def opened(file: OpenFile) -> Iterator[Contents]:
    contents = Contents()
    with root_of(file) as root:
        with decoding():
            found = datasets(root, contents)
            for (name, dataset), shape in zip(found.items(), shapes_of(found), strict=True):
                with contents.refusing(name):
                    _add(contents, name, dataset, shape)
        yield contents


def datasets(root: Any, contents: Contents) -> dict[str, Any]:
    """Those that lie wholly in the file, by name. The others are noted as refused."""
    h5py, found, count = _h5py(), {}, itertools.count()

    def walk(group: Any, prefix: str, above: tuple[Any, ...]) -> None:
        if len(above) > _MOST_DEPTH:
            raise InvalidArgumentError(f"its groups are nested more than {_MOST_DEPTH} deep")
        for key in group:
            if next(count) > MOST_ARRAYS:
                raise InvalidArgumentError(f"it has more than {MOST_ARRAYS:,} arrays and groups")
            text = key if isinstance(key, str) else key.decode(errors="replace")
            if "/" in text:  # h5py would take it for a path, and follow any link on the way
                raise corrupt(f"a link is named {text!r:.200}")
            name, node = prefix + text.removeprefix(_NOT_A_COORDINATE), None
            with contents.refusing(name):
                node = _member(name, group, key, _MOST_LINKS)
                if isinstance(node, h5py.Dataset) and not _is_dimension(node):
                    if node.is_virtual or node.external:
                        raise _outside(name, "is a virtual dataset" if node.is_virtual else "has external storage")
                    found[name] = node
            if isinstance(node, h5py.Group) and node not in above:
                walk(node, f"{name}/", (*above, node))

    walk(root, "", (root["/"],))
    return found


def _outside(name: str, how: str) -> PermissionDeniedError:
    return PermissionDeniedError(
        f"{label(name)} {how}, which could lead out of the data directory; load the file that holds its elements"
    )


def _member(name: str, group: Any, key: Any, links: int) -> Any:
    """None for a link that leads nowhere. h5py would follow a soft link through an external one."""
    h5py = _h5py()
    link = group.get(key, getlink=True) if isinstance(group, h5py.Group) and links else None
    if isinstance(link, h5py.ExternalLink):
        raise _outside(name, "is an external link")
    if not isinstance(link, h5py.SoftLink):
        return link and group[key]
    node = group["/"] if link.path.startswith("/") else group
    for step in link.path.split("/"):
        node = node if step in ("", ".") else _member(name, node, step, links - 1)
    return node


def _attribute(dataset: Any, name: str) -> Any:
    """Empty unless there is one that h5py can read."""
    with contextlib.suppress(TypeError):
        if _h5py().h5a.exists(dataset.id, name.encode()):
            return dataset.attrs[name]
    return ()


def _is_dimension(dataset: Any) -> bool:
    name = _attribute(dataset, "NAME")
    return isinstance(name, bytes) and name.startswith(_ONLY_A_DIMENSION)


def shapes_of(found: dict[str, Any]) -> list[Any]:
    """In netCDF, a variable whose last records were not written is still as long as its unlimited dimension."""
    lengths: dict[int, int] = {}
    grown = []
    for dataset in found.values():
        dimensions = _attribute(dataset, "_Netcdf4Coordinates")
        own = {
            axis: int(dimension)
            for axis, dimension in enumerate(dimensions)
            if len(dimensions) == dataset.ndim and dataset.maxshape[axis] is None
        }
        lengths.update({number: max(lengths.get(number, 0), dataset.shape[axis]) for axis, number in own.items()})
        grown.append(own)
    return [
        dataset.shape and tuple([lengths[own[n]] if n in own else size for n, size in enumerate(dataset.shape)])
        for dataset, own in zip(found.values(), grown, strict=True)
    ]


def _add(contents: Contents, name: str, dataset: Any, shape: Any) -> None:
    try:
        stored = dataset.dtype
    except (TypeError, ValueError):
        raise unholdable(name, "one that NumPy lacks") from None
    if shape is None:
        raise InvalidArgumentError(f"{label(name)} has no shape and no elements")
    plist = dataset.id.get_create_plist()
    filters = [plist.get_filter(n) for n in range(plist.get_nfilters())]
    for code, _, _, title in filters:
        if not _h5py().h5z.filter_avail(code):
            raise UnimplementedError(
                f"{label(name)} needs the HDF5 filter {code} {title.decode(errors='replace')!r:.80}; "
                "install its plug-in where the worker's HDF5_PLUGIN_PATH leads, or repack the file with h5repack"
            )
    chunks = dataset.chunks or ()
    if stored.names:
        _add_table(contents, name, dataset, shape, chunks)
        return
    spec = TensorSpec(shape, _held_as(name, stored))
    codes = [code for code, *_ in filters]
    ours = codes in ([_DEFLATE], [_SHUFFLE, _DEFLATE]) and math.prod(chunks) * stored.itemsize >= _WORTH_A_THREAD
    if ours and dataset.id.get_type() == _h5py().h5t.py_create(stored, logical=True) and shape == dataset.shape:
        fill = functools.partial(_inflate, name, dataset, stored, chunks, _SHUFFLE in codes)
    else:
        fill = functools.partial(_fill, name, dataset)
    contents.entries[name] = Entry(spec, fill, chunks)


def _add_table(contents: Contents, name: str, dataset: Any, shape: Any, chunks: Any) -> None:
    """A field that is an array adds its axes to the table's."""
    stored = dataset.dtype
    fields: list[str] = []

    @contextlib.contextmanager
    def records(box: Box) -> Iterator[Array]:
        kind = np.dtype([(field, stored[field]) for field in fields])
        values = np.empty([own.stop - own.start for own in box[: len(shape)]], kind)
        _fill(name, dataset, box[: len(shape)], values)
        yield values

    def fill(field: str, box: Box, into: Array, values: Any) -> None:
        into[...] = values[field][(..., *box[len(shape) :])]

    table = Table(records)
    for field in stored.names:
        with contents.refusing(own := f"{name}/{field}"):
            inner = stored[field].shape
            spec = TensorSpec((*shape, *inner), _held_as(own, stored[field].base))
            read, itemsize = functools.partial(fill, field), -(-stored.itemsize // math.prod(inner))
            contents.entries[own] = Entry(spec, read, chunks and (*chunks, *inner), table, itemsize=itemsize)
            fields.append(field)


def _held_as(name: str, stored: Any) -> DType:
    if _h5py().check_string_dtype(stored):
        raise unholdable(name, "string")
    return held_as(name, stored)


def _fill(name: str, dataset: Any, box: Box, into: Array) -> None:
    """Of a table, it reads the fields that `into` has."""
    fields = list(into.dtype.names or ())
    with decoding(label(name)):
        if (values := np.asarray((dataset.fields(fields) if fields else dataset)[box])).shape != into.shape:
            into[...] = dataset.fillvalue[fields] if fields else _unwritten(dataset)
        view(into, map(slice, values.shape))[...] = values


def _unwritten(dataset: Any) -> Any:
    """What netCDF gives for the records that a variable lacks, which for one with no fill value goes by its dtype."""
    if dataset.id.get_create_plist().fill_value_defined() == _h5py().h5d.FILL_VALUE_USER_DEFINED:
        return dataset.fillvalue
    if dataset.dtype in FLOATING:
        return 15 * 2.0**119
    limits, wide = np.iinfo(dataset.dtype), dataset.dtype.itemsize == 8
    return limits.min + 1 + wide if limits.min else limits.max - wide


def _inflate(name: str, dataset: Any, stored: Any, chunks: Any, shuffled: bool, box: Box, into: Array) -> None:
    """h5py decodes under one lock, so the usual filters are undone here, where threads can work side by side."""
    nbytes = math.prod(chunks) * stored.itemsize
    for corner, part in chunks_in(box, chunks):
        target = into[_moved(part, [own.start for own in box])]
        try:
            skipped, data = dataset.id.read_direct_chunk(corner)
        except (RuntimeError, OSError, ValueError):  # It was never written, or else h5py will say what is wrong.
            skipped = True
        if skipped:
            _fill(name, dataset, part, target)
            continue
        with decoding(label(name)):
            decoder = zlib.decompressobj()
            octets = np.frombuffer(decoder.decompress(data, nbytes + 1), np.uint8)
        if len(octets) != nbytes or not decoder.eof:
            raise corrupt(f"a chunk of {label(name)} does not have the size that it should")
        if shuffled:
            octets = np.stack(list(octets.reshape(stored.itemsize, -1)), axis=1)
        target[...] = octets.view(stored).reshape(chunks)[_moved(part, corner)]


def _moved(box: Any, origin: Any) -> Box:
    return tuple([slice(own.start - at, own.stop - at) for own, at in zip(box, origin, strict=True)])
