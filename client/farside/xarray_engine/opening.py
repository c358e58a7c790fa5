"""Making a dataset. xarray decodes lazily, which settles each variable's attributes and dtype without reading it."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Mapping
from typing import Any

import numpy as np
from xarray import Dataset, Variable
from xarray.backends import AbstractDataStore, BackendArray, StoreBackendEntrypoint
from xarray.core import indexing

from farside.array_api.downloads import read_implicitly
from farside.array_api.tensor import wrap
from farside.checkpoints.file_ops import FileOps, PathLike, encode_path, file_device, first_real
from farside.checkpoints.loading import Replaced, load_version
from farside.core.dtypes import SUPPORTED, Array
from farside.core.errors import FailedPreconditionError
from farside.numpy.array_type import ndarray
from farside.numpy.conversion import Arr, boxed
from farside.ops.files.annotating import annotate
from farside.ops.files.notes import unpacked
from farside.runtime import SCOPE, within
from farside.xarray_engine.decoding import decoded

_ATTEMPTS = 20
_CURE = "select less of it first, or open the dataset with decode_times=False to keep its numbers on the device"


def _bare(cls: type, array: Any = None) -> Any:
    return array if type(array) is ndarray else object.__new__(cls)


# open_dataset wraps whatever an engine gives in these, which would download an array as soon as it is assigned to.
indexing.CopyOnWriteArray.__new__ = indexing.MemoryCachedArray.__new__ = _bare  # type: ignore[method-assign]


class _Stored(BackendArray):
    """A variable's values as the file has them, on a device or on the client."""

    def __init__(self, array: Arr) -> None:
        self.array, self.shape, self.dtype = array, array.shape, array.dtype

    def __getitem__(self, key: Any) -> Any:
        return indexing.explicit_indexing_adapter(key, self.shape, indexing.IndexingSupport.BASIC, self._read)

    def _read(self, key: tuple[Any, ...]) -> Array:
        part = self.array[(*key, ...)]
        return read_implicitly(part, "decoding times", _CURE) if isinstance(part, ndarray) else part

    def take(self) -> Arr:
        array, self.array = self.array, None
        return array


class _Group(AbstractDataStore):
    def __init__(self, variables: dict[str, Variable], attrs: dict[str, Any]) -> None:
        self._contents = variables, attrs

    def load(self) -> Any:
        return self._contents


def open_group(path: PathLike, group: str, dropped: list[str], **decoders: Any) -> Dataset:
    """In a traced function it is opened once, when that is traced."""
    with within(SCOPE.get().replace(interceptors=())):
        for _ in range(_ATTEMPTS):
            with contextlib.suppress(Replaced):
                return _opened(path, group, dropped, decoders)
    raise FailedPreconditionError(f"cannot open {os.fsdecode(path)!r}: it keeps being replaced while it is read")


def _opened(path: PathLike, group: str, dropped: list[str], decoders: Mapping[str, Any]) -> Dataset:
    reader = first_real(file_device(None, virtual=True))
    with FileOps(reader) as file_ops:
        names = [str(name).encode(errors="surrogateescape") for name in dropped]
        notes = file_ops.ask(annotate, reader, path=encode_path(path), group=encode_path(group), dropped=names)
    stored = _loaded(os.path.join(os.fsdecode(path), notes["folder"]).rstrip("/"), notes["variables"], notes["stamp"])
    variables = {name: _variable(own, stored[name]) for name, own in notes["variables"].items()}
    store = _Group(variables, _attributes(notes["attrs"]))
    dataset = StoreBackendEntrypoint().open_dataset(store, drop_variables=dropped, **decoders)
    for name, variable in dataset.variables.items():
        own = stored[str(name)]
        if isinstance(own.array, ndarray) and name in dataset.coords:
            own.array = own.array.numpy()
        if not isinstance(own.array, ndarray):
            variable.load()
        elif variable.dtype in SUPPORTED:
            variable.data = decoded(own.take(), variable.dtype, variable.encoding)
    dataset.encoding["source"] = os.fsdecode(path)  # or xarray would make it absolute, as if it were the client's
    return dataset


def _loaded(path: str, variables: Mapping[str, Any], stamp: str) -> dict[str, _Stored]:
    keys = [own["key"] for own in variables.values() if "key" in own]
    tensors = load_version(stamp, path, keys) if keys else {}
    return {
        name: _Stored(boxed(wrap(tensors[own["key"]]._handle(), ndarray)) if "key" in own else unpacked(own["values"]))
        for name, own in variables.items()
    }


def _attributes(attrs: Mapping[str, Any]) -> dict[str, Any]:
    values = {key: unpacked(value) for key, value in attrs.items()}
    return {key: value[()] if isinstance(value, np.ndarray) else value for key, value in values.items()}


def _variable(notes: Mapping[str, Any], stored: _Stored) -> Variable:
    encoding = {"dtype": str if stored.dtype.char == "O" else stored.dtype}
    return Variable(notes["dims"], indexing.LazilyIndexedArray(stored), _attributes(notes["attrs"]), encoding)
