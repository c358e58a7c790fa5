"""The annotations of a Zarr group, by xarray's conventions."""

from __future__ import annotations

import base64
import json
import struct
from typing import Any

import numpy as np

from farside.core.dtypes import FLOATING
from farside.core.errors import InvalidArgumentError, NotFoundError
from farside.ops.files.contents import Contents, decoding
from farside.ops.files.notes import Notes
from farside.ops.files.stores import Parts, Store
from farside.ops.files.zarr_format import arrays_in, node_at, open_array


def take(notes: Notes, store: Store, root: Parts, group: Parts) -> str:
    """Gives the group's stamp."""
    parts, contents = (*root, *group), Contents()
    if (node := node_at(store, parts)) is None:
        raise NotFoundError(f"it has no group {'/'.join(group)!r:.200}")
    if "shape" in node[0]:
        raise InvalidArgumentError("it is a lone array; open the group that holds it, or use farside.load")
    with decoding("its attributes"):
        notes.attrs = notes.packed_attrs(_attributes(notes, store, parts, node[0]))
    for name, metadata in arrays_in(store, parts, contents, set(store.listdir(parts))):
        with notes.about(name):
            _add(notes, store, (*parts, name), metadata)
    for name, error in contents.refused.items():
        with notes.about(name):
            raise error
    return node[1]


def _attributes(notes: Notes, store: Store, parts: Parts, metadata: dict[str, Any]) -> dict[str, Any]:
    found = metadata.get("attributes") or {}
    if metadata.get("zarr_format") == 2 and store.exists((*parts, ".zattrs")):
        with store.read((*parts, ".zattrs")) as file:
            notes.count(file.size)
            found = json.loads(file.stream.read())
    return {key: value for key, value in found.items() if not key.lower().startswith("_nc")}


def _add(notes: Notes, store: Store, parts: Parts, metadata: dict[str, Any]) -> None:
    name = parts[-1]
    array = open_array(store, parts, name, metadata, also=["vlen-utf8"])
    attrs = _attributes(notes, store, parts, metadata)
    if metadata["zarr_format"] == 2:
        dims = attrs.pop("_ARRAY_DIMENSIONS", ())
        if array.fill_value is not None:
            attrs["_FillValue"] = array.fill_value
    else:  # Here the array's own fill value marks nothing as missing.
        dims = metadata.get("dimension_names") or ()
        if array.dtype in FLOATING and isinstance(fill := attrs.get("_FillValue"), str | list):
            halves = [struct.unpack("<d", base64.b64decode(text))[0] for text in np.ravel(fill)]
            attrs["_FillValue"] = halves[0] if isinstance(fill, str) else np.complex128(*halves)
    chunks = array.shards or array.chunks
    notes.add(name, name, dims, attrs, array.shape, array.dtype, chunks, array.fill_value, lambda: array[...])
