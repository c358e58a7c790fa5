"""A group's annotations as JSON, with their dtypes kept and their size bounded."""

from __future__ import annotations

import base64
import contextlib
import json
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from farside.core.dtypes import SUPPORTED, Array, DType
from farside.core.errors import FarsideError, InvalidArgumentError, ResourceExhaustedError
from farside.ops.environment import Environment
from farside.ops.files.contents import decoding, label, unholdable

_MOST_BYTES = 128 << 20
_STRING_BYTES = 64  # what a Python string takes beside its characters
_COPIES = 5  # as it is read, as text, and in the answer's string and bytes


def packed(value: Any) -> dict[str, Any]:
    if not isinstance(value, np.ndarray | np.generic):
        return {"json": value}
    array = np.asarray(value)
    if array.dtype.char in "OT":
        return {"dtype": array.dtype.char, "shape": array.shape, "strings": array.ravel().tolist()}
    return {"dtype": array.dtype.str, "shape": array.shape, "bytes": base64.b64encode(array.tobytes()).decode()}


def unpacked(value: Mapping[str, Any]) -> Any:
    if "json" in value:
        return value["json"]
    if "strings" in value:
        return np.array(value["strings"], value["dtype"]).reshape(value["shape"])
    return np.ndarray(value["shape"], value["dtype"], bytearray(base64.b64decode(value["bytes"])))


class Notes:
    """What is to be answered. A variable that is `dropped` is described if it can be, since others may refer to it."""

    def __init__(self, env: Environment, dropped: Collection[str]) -> None:
        self._env, self._dropped, self._nbytes = env, dropped, 0
        self.attrs: dict[str, Any] = {}
        self.variables: dict[str, Any] = {}

    def count(self, nbytes: int) -> None:
        self._env.check_cancelled()
        if self._nbytes + nbytes > _MOST_BYTES:
            raise ResourceExhaustedError(f"attributes, strings and dates may take {_MOST_BYTES >> 20} MiB in all")
        self._env.reserve(_COPIES * nbytes)
        self._nbytes += nbytes

    def packed_attrs(self, attrs: Mapping[str, Any]) -> dict[str, Any]:
        result = {key: packed(value) for key, value in attrs.items()}
        self.count(len(json.dumps(result)))
        return result

    @contextlib.contextmanager
    def about(self, name: str) -> Iterator[None]:
        """What goes wrong with one variable matters only if it is wanted."""
        try:
            with decoding(label(name)):
                yield
        except FarsideError as error:
            if isinstance(error, ConnectionError):
                raise
            if name not in self._dropped:
                raise type(error)(f"{error.message}. To do without it, pass drop_variables=[{name!r:.200}]") from None

    def add(
        self,
        name: str,
        key: str,
        dims: Sequence[Any],
        attrs: Mapping[str, Any],
        shape: Sequence[int],
        dtype: DType,
        chunks: Sequence[int],
        fill: Any,
        read: Callable[[], Array],
    ) -> None:
        """`read` is called only for strings and dates. Its objects, if it gives any, are strings."""
        if len(dims) != len(shape) or not all(isinstance(dim, str) for dim in dims):
            raise InvalidArgumentError(f"{label(name)} has no dimension names, which xarray needs; use farside.load")
        variable: dict[str, Any] = {"dims": dims, "attrs": self.packed_attrs(attrs)}
        if name in self._dropped:
            variable["values"] = packed(np.zeros([0] * len(shape), dtype if dtype.char == "S" else bool))
        elif dtype in SUPPORTED:
            variable["key"] = key
        elif dtype.char in "SUMm":
            self.count((math.prod(shape) + math.prod(chunks)) * dtype.itemsize)
            variable["values"] = packed(np.asarray(read(), dtype))
        elif dtype.char in "OT":  # How long they are shows only when they have been read.
            self.count((math.prod(shape) + math.prod(chunks)) * (_STRING_BYTES + len(fill or "")))
            variable["values"] = packed(np.asarray(read(), dtype))
            self.count(sum(len(json.dumps(text)) for text in variable["values"]["strings"]))
        else:
            raise unholdable(name, dtype)
        self.variables[name] = variable
