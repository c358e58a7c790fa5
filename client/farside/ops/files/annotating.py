"""The op that says what a group's arrays mean: dimensions, attributes, and the values that no tensor can hold."""

from __future__ import annotations

from typing import Any

from farside.core.errors import UnimplementedError
from farside.ops.environment import Environment
from farside.ops.files import formats
from farside.ops.files.contents import ZARR_METADATA
from farside.ops.files.notes import Notes
from farside.ops.files.serving import answering, persist
from farside.ops.files.stores import Parts, Store, split


@answering("file.annotations")
def annotate(env: Environment, *, path: bytes, group: bytes, dropped: Any) -> dict[str, Any]:
    """The group's `attrs` and `variables`. `load` gives a variable by its `key`, from `folder` below the path.

    `stamp` is that of the version which they describe.
    """

    def attempt(store: Store, parts: Parts) -> dict[str, Any]:
        below = split(group.decode(errors="surrogateescape").lstrip("/"))
        notes = Notes(env, {name.decode(errors="surrogateescape") for name in dropped})
        if not store.is_folder(parts):
            with store.read(parts) as file:
                if formats.is_hdf5(file.stream.read(8192)):
                    from farside.ops.files import netcdf_notes

                    netcdf_notes.take(notes, file, "/".join(below))
                    return {"folder": "", "stamp": file.stamp, "attrs": notes.attrs, "variables": notes.variables}
        elif any(store.exists((*parts, name)) for name in ZARR_METADATA):
            from farside.ops.files import zarr_notes

            stamp = zarr_notes.take(notes, store, parts, below)
            return {"folder": "/".join(below), "stamp": stamp, "attrs": notes.attrs, "variables": notes.variables}
        with formats.opened(store, parts, ()):  # which names a format that is not read at all
            raise UnimplementedError("it is neither Zarr nor netCDF-4, so it has no dimensions; use farside.load")

    return persist(env, "open", path, attempt)
