"""A function and its arguments as the inputs of an op."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from farside.array_api.tensor import Tensor
from farside.core.errors import DTypeError
from farside.ops.code import pickles
from farside.runtime import ContextState, Handle, LocalHandle, native

_MOST_FUNCTIONS = 128
_MOST_FUNCTION_BYTES = 256 << 20
_GRAIN = 256  # Arguments of nearly one size share a signature.
_CACHING = threading.Lock()

# What to do with a NumPy array: give what `__reduce__` would, or NotImplemented to pickle it.
ForArrays = Callable[["Tensors", Any], Any]


class Wrapper:
    """What `remote` gives. It travels as the function inside it."""

    __wrapped__: Callable[..., Any]


def unwrapped(function: Any) -> Any:
    if not callable(function):
        raise DTypeError(f"a function is needed, not {function!r:.80}")
    return function.__wrapped__ if isinstance(function, Wrapper) else function


def name_of(function: Any) -> str:
    while isinstance(function, functools.partial):
        function = function.func
    return str(getattr(function, "__name__", type(function).__name__)).encode(errors="replace").decode()[:200]


def is_numeric(value: Any) -> bool:
    try:
        return type(value) in (np.ndarray, np.memmap) and native(np.empty(0, value.dtype)).dtype == value.dtype
    except DTypeError:
        return False


def _itself(value: Any) -> Any:
    return value


class Tensors:
    """Takes the tensors out of what is pickled, wherever they are, so that none passes through the client."""

    def __init__(self, for_arrays: ForArrays | None = None) -> None:
        self.found: list[Tensor] = []
        self.handles: list[Handle] = []  # their values at that moment, and those of arrays
        self._for_arrays = for_arrays

    def add(self, handle: Handle) -> tuple[Any, ...]:
        self.handles.append(handle)
        return pickles.input_at, (len(self.handles) - 1,)

    def _replace(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            self.found.append(value)
            return self.add(value._handle())
        if isinstance(value, Wrapper):
            return _itself, (value.__wrapped__,)
        return self._for_arrays(self, value) if self._for_arrays and is_numeric(value) else NotImplemented

    def of_arguments(self, name: str, args: Sequence[Any], kwargs: Mapping[str, Any], *more: Any) -> bytes:
        def named() -> list[tuple[str, Any]]:
            return [(f"argument {key} (of {name})", value) for key, value in (*enumerate(args, 1), *kwargs.items())]

        return pickles.bundle((args, kwargs, *more), self._replace, named)

    def of_function(self, function: Any) -> bytes:
        return pickles.bundle(function, self._replace, lambda: [(name_of(function), function)])


class Packed(NamedTuple):
    name: str
    bundle: bytes
    captured: Tensors  # in its closure and its globals


def packed(function: Any) -> Packed:
    """It is pickled for each call, so that it sees its globals as they are now."""
    captured = Tensors()
    return Packed(name_of(function), captured.of_function(function), captured)


class _Lasting(LocalHandle):
    __slots__ = ()

    lasting = True


def function_input(bundle: bytes, context: ContextState | None) -> Handle:
    """The same handle for the same function, and so the same copy on each worker, until it leaves the cache."""
    cache = {} if context is None else context.functions
    with _CACHING:
        handle = cache.pop(bundle) if bundle in cache else _Lasting(np.frombuffer(bundle, np.uint8), literal=True)
        cache[handle.array.base] = handle  # type: ignore[attr-defined]  # and not an equal copy of those bytes
        while len(cache) > _MOST_FUNCTIONS or (len(cache) > 1 and sum(map(len, cache)) > _MOST_FUNCTION_BYTES):
            del cache[next(iter(cache))]
    return handle


def interned(function: Packed, context: ContextState) -> Packed:
    """So that many tasks which wait with one function hold one pickle of it."""
    handle: Any = function_input(function.bundle, context)
    return function._replace(bundle=handle.array.base)


def bytes_input(data: bytes) -> Handle:
    return LocalHandle(np.frombuffer(data + bytes(-len(data) % _GRAIN), np.uint8), literal=True)
