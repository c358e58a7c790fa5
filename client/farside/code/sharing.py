"""Large NumPy arrays that many tasks are given, which go to each worker once."""

from __future__ import annotations

import threading
import weakref
from collections import deque
from collections.abc import Hashable
from typing import Any

import numpy as np

from farside.code.packing import Tensors
from farside.ops.code.pickles import Reduced
from farside.runtime import LocalHandle

_LARGE_BYTES = 1 << 20
_RECENT = 8


class _Shared(LocalHandle):
    __slots__ = ("__weakref__",)

    lasting = True


class SharedArrays:
    """For one loop over tasks. An array is known by its memory, which a handle keeps from being used again."""

    def __init__(self, *, writable: bool) -> None:
        self._writable = writable
        self._handles: weakref.WeakValueDictionary[Hashable, _Shared] = weakref.WeakValueDictionary()
        self._recent: deque[_Shared] = deque(maxlen=_RECENT)  # for the gap between one task and the next
        self._lock = threading.Lock()

    def __call__(self, tensors: Tensors, array: Any) -> Any:
        if array.nbytes < _LARGE_BYTES:
            return NotImplemented
        if array.flags.fnc:  # A tensor has no order, and a library may need this one.
            return np.transpose, (Reduced(self(tensors, array.T)),)
        key = (array.__array_interface__["data"][0], array.shape, array.strides, array.dtype)
        with self._lock:
            if (handle := self._handles.get(key)) is None:
                handle = self._handles[key] = _Shared(np.asarray(array), literal=True)
            self._recent.append(handle)
        return (np.array, (Reduced(tensors.add(handle)),)) if self._writable else tensors.add(handle)
