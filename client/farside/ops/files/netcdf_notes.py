"""The annotations of a netCDF-4 group, as the netCDF library presents them."""

from __future__ import annotations

from typing import Any

import numpy as np

from farside.core.dtypes import SUPPORTED, Array
from farside.core.errors import NotFoundError
from farside.ops.files.contents import Contents, decoding, library, unholdable, view
from farside.ops.files.hdf5_format import datasets, root_of, shapes_of
from farside.ops.files.notes import Notes
from farside.ops.files.stores import OpenFile

h5py = library("h5py", "netCDF-4")

_HIDDEN = frozenset(
    "CLASS DIMENSION_LIST NAME REFERENCE_LIST _NCProperties _Netcdf4Coordinates _Netcdf4Dimid _nc3_strict".split()  # noqa: SIM905
)


def take(notes: Notes, file: OpenFile, group: str) -> None:
    file.stream.seek(0)
    contents = Contents()
    with root_of(file) as root, decoding():
        found = datasets(root, contents)
        nodes = {"": root}
        root.visititems(nodes.__setitem__)  # which follows only hard links, so it stays in the file
        if not isinstance(nodes.get(group), h5py.Group):
            raise NotFoundError(f"it has no group {group!r:.200}")
        notes.attrs = notes.packed_attrs(_attributes(nodes[group]))
        scales = {node: key.rpartition("/")[2] for key, node in nodes.items() if _is_scale(node)}
        shapes = dict(zip(found, shapes_of(found), strict=True))
        for key in [*found, *contents.refused]:
            folder, _, name = key.rpartition("/")
            if folder == group:
                with notes.about(name):
                    if key in contents.refused:
                        raise contents.refused[key]
                    _add(notes, name, key, found[key], shapes[key], _dimensions(root, found[key], scales))


def _is_scale(node: Any) -> bool:
    return isinstance(kind := node.attrs.get("CLASS"), bytes) and kind == b"DIMENSION_SCALE"


def _dimensions(root: Any, dataset: Any, scales: dict[Any, str]) -> list[str | None]:
    """A dimension is a dataset, called a scale. Others refer to it, but a scale can only give its number."""
    if dataset not in scales:
        return [scales.get(root[own[-1]]) if len(own) else None for own in dataset.attrs.get("DIMENSION_LIST", ())]
    if dataset.ndim == 1:
        return [scales[dataset]]
    numbered = {int(scale.attrs.get("_Netcdf4Dimid", -1)): name for scale, name in scales.items()}
    return [numbered.get(number) for number in dataset.attrs.get("_Netcdf4Coordinates", ())]


def _text(value: str | bytes) -> str:
    octets = value.encode(errors="surrogateescape") if isinstance(value, str) else value
    return octets.decode(errors="replace").replace("\0", "")


def _attributes(node: Any) -> dict[str, Any]:
    """Only those that are numbers or text. A list of one is given as that one."""
    found: dict[str, Any] = {}
    for key in node.attrs:
        if key in _HIDDEN:
            continue
        dtype = node.attrs.get_id(key).dtype
        if (is_text := h5py.check_string_dtype(dtype)) or dtype in SUPPORTED:
            value = node.attrs[key]
            values: Any = np.zeros(0, dtype) if isinstance(value, h5py.Empty) else np.ravel(value)
            if is_text and not (key == "_FillValue" and getattr(node, "dtype", dtype).char == "S"):
                values = [_text(own) for own in values.tolist()] or [""]
            found[key] = values[0] if len(values) == 1 else values
    return found


def _add(notes: Notes, name: str, key: str, dataset: Any, shape: Any, dims: list[str | None]) -> None:
    dtype = dataset.dtype
    if dtype.hasobject and not h5py.check_string_dtype(dtype):
        raise unholdable(name, "object")
    fill = dataset.fillvalue

    def read() -> Array:
        values = np.full(shape, _text(fill or "") if dtype.hasobject else fill, dtype)
        source = dataset.asstr("utf-8", "replace") if dtype.hasobject else dataset
        view(values, map(slice, dataset.shape))[...] = source[...]
        return values

    attrs = _attributes(dataset)
    attrs.pop("least_significant_digit", None)  # which says how it was written
    notes.add(name, key, dims, attrs, shape, dtype, dataset.chunks or (), fill, read)
