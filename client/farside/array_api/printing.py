"""The text of a tensor, for which only the elements that are shown are fetched."""

from __future__ import annotations

import contextlib
import html
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from farside.array_api.storage import Storage
from farside.core.dtypes import BFLOAT16, NAMES, Array
from farside.core.errors import DeadlineExceededError
from farside.core.units import format_bytes
from farside.core.waiting import bounded
from farside.ops.table import OPS
from farside.runtime import Handle, VirtualDevice, peek

_GLANCE_SECONDS = 0.5  # for which a notebook waits for the elements


def elements(tensor: Storage, separator: str, prefix: str = "") -> str:
    """The elements as NumPy would print them, or the reason why there are none. Never raises."""
    try:
        if parts := _components(tensor):
            shown = [
                f"{n}: {elements(part, separator, f'{prefix} {n}: ')}" for n, part in enumerate(map(_holding, parts))
            ]
            return "{" + (",\n " + " " * len(prefix)).join(shown) + "}"
        options = np.get_printoptions()
        if math.prod([size or 0 for size in tensor._shape()]) <= options["threshold"]:
            array = _printable(tensor._read())
            return np.array2string(array, separator=separator, prefix=prefix) if array.ndim else str(array)
        handle = tensor._handle()
        if handle.trace is not None:  # It has no edges to fetch, and says why.
            return np.array2string(handle.read(), separator=separator, prefix=prefix)
        edges = peek(handle, [(OPS["edges"], {"count": options["edgeitems"]})])
        return np.array2string(_printable(edges), separator=separator, prefix=prefix, threshold=0)
    except DeadlineExceededError:
        return "<not computed yet>"
    except Exception as error:
        return f"<{type(error).__name__}: {error}>"


def _printable(array: Array) -> Array:
    """NumPy would neither align bfloat16 nor apply its print options to it."""
    return array.astype(np.float32) if NAMES[array.dtype] == BFLOAT16 else array


def _components(tensor: Storage) -> Sequence[Handle]:
    """The values of a tensor that has one on each of several devices."""
    device = tensor._device()
    return tensor._handle().parts if isinstance(device, VirtualDevice) and not device._lays_out else ()


def _holding(handle: Handle) -> Storage:
    storage = Storage()
    storage._h = handle
    return storage


def describe(tensor: Storage) -> str:
    prefix = f"{type(tensor).__name__}("
    text = elements(tensor, ", ", prefix)
    spec = tensor._spec()
    try:
        shape = tensor._shape()
    except Exception:
        shape = spec.shape
    layout = ""
    with contextlib.suppress(Exception):
        if tensor._device()._lays_out and (found := tensor._handle().layout):
            layout = f", layout={found}"
    return f"{prefix}{text}, shape={shape}, dtype={spec.dtype}, device='{tensor._device()}'{layout})"


def for_notebook(tensor: Storage) -> dict[str, str]:
    """By MIME type. The HTML has the text, the size, and any layout."""
    return _glance(tensor, timeout=_GLANCE_SECONDS)


@bounded
def _glance(tensor: Storage, *, timeout: float) -> dict[str, str]:
    text, nbytes = repr(tensor), tensor._spec().nbytes
    device: Any = tensor._device()
    place = f"on {device}" if nbytes is None else f"{format_bytes(nbytes)} on {device}"
    markup = f"<pre>{html.escape(text)}</pre><small>{html.escape(place)}</small>"
    with contextlib.suppress(Exception):
        markup += device._layout_table(tensor._handle()) if device._lays_out else ""
    return {"text/plain": text, "text/html": markup}
