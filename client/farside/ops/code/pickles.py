"""Pickling code and its arguments, through cloudpickle.

A *bundle* is the length of a header, the header, and a pickle. The header has the source lines of the functions that
travel by value, for tracebacks. The bundle's tensors stand in it as positions among the inputs of its op.
"""

from __future__ import annotations

import contextlib
import functools
import importlib.metadata
import io
import linecache
import os
import pickle
import sys
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from types import CodeType, FunctionType, ModuleType
from typing import Any, TypeAlias

import cloudpickle

from farside.core.assigned import assigned
from farside.core.errors import DTypeError, FarsideError

Replace: TypeAlias = Callable[[Any], Any]  # gives what `__reduce__` would, or NotImplemented

_INPUTS: ContextVar[Sequence[Any]] = ContextVar("farside.code.inputs", default=())
_SENT: weakref.WeakSet[type] = weakref.WeakSet()  # this process's own classes that have left it by value
_REGISTERING = threading.Lock()
_STANDARD = os.path.dirname(os.__file__) + os.sep
_MOST_DEPTH = 20
_MOST_SEARCHED = 1000  # items of one container, for the one that cannot be pickled


def input_at(position: int) -> Any:
    return _INPUTS.get()[position]


class Reduced:
    """Is pickled as the call that it is given."""

    def __init__(self, call: tuple[Any, ...]) -> None:
        self._call = call

    def __reduce__(self) -> tuple[Any, ...]:
        return self._call


def _from_file(code: CodeType, file: str) -> CodeType:
    return code.replace(co_filename=file)


@functools.lru_cache(maxsize=4096)
def _is_installed(package: str, file: str) -> bool:
    if package in ("farside", "farside_server", "farside_protos"):
        return True
    if file.startswith(_STANDARD) or f"-packages{os.sep}" in file or not file.endswith(".py"):
        return True
    return any(True for _ in importlib.metadata.distributions(name=package))


def _travels(module: Any) -> bool:
    """Whether it is one of the user's own modules, which a worker may lack or have an older form of."""
    names = vars(module) if isinstance(module, ModuleType) else {}
    return bool(names.get("__file__")) and not _is_installed(names["__name__"].partition(".")[0], names["__file__"])


@functools.lru_cache(maxsize=4096)
def _last_line(code: CodeType) -> int:
    inner = [_last_line(constant) for constant in code.co_consts if isinstance(constant, CodeType)]
    return max([code.co_firstlineno, *[line or 0 for _, _, line in code.co_lines()], *inner])


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: io.BytesIO, replace: Replace) -> None:
        super().__init__(file)
        self.sources: list[tuple[str, int, list[str]]] = []
        self._replace = replace

    def reducer_override(self, value: Any) -> Any:
        if type(value) is CodeType:  # cloudpickle may leave out the name of its file
            return _from_file, (Reduced(self.dispatch_table[CodeType](value)), value.co_filename)
        if not isinstance(value, FunctionType | type):
            if not _travels(value):
                return self._replace(value)
            names = {name: own for name, own in vars(value).items() if name not in _OF_IMPORTING}
            return ModuleType, (value.__name__,), names
        module: Any = sys.modules.get(value.__module__)
        with _REGISTERING:  # cloudpickle's list is the whole process's, so a module is on it only for this moment
            lent = _travels(module) and module.__name__ not in cloudpickle.list_registry_pickle_by_value()
            try:
                if lent:
                    cloudpickle.register_pickle_by_value(module)
                reduced = super().reducer_override(value)
            finally:
                if lent:
                    cloudpickle.unregister_pickle_by_value(module)
        if reduced is not NotImplemented and isinstance(value, FunctionType):
            file, first = value.__code__.co_filename, value.__code__.co_firstlineno - 1
            self.sources.append((file, first, linecache.getlines(file)[first : _last_line(value.__code__)]))
        elif reduced is not NotImplemented and isinstance(value, type):
            _SENT.add(value)
        return reduced


_OF_IMPORTING = ("__builtins__", "__loader__", "__spec__")


def _dumped(value: Any, replace: Replace) -> bytes:
    pickler = _Pickler(stream := io.BytesIO(), replace)
    pickler.dump(value)
    header = pickle.dumps(pickler.sources) if pickler.sources else b""
    return b"".join((len(header).to_bytes(4, "little"), header, stream.getbuffer()))


def bundle(value: Any, replace: Replace, named: Callable[[], Sequence[tuple[str, Any]]]) -> bytes:
    """`named` gives the parts of the value, each with what to call it if it cannot be pickled."""
    try:
        return _dumped(value, replace)
    except (FarsideError, MemoryError):
        raise
    except Exception as error:
        label, culprit = _culprit("a value", value, named(), replace, set())
        raise DTypeError(
            f"cannot send {label} to a worker, since a {type(culprit).__name__} cannot be pickled ({error!s:.200}); "
            "make it inside the function instead"
        ) from None


def _culprit(label: str, value: Any, parts: Any, replace: Replace, seen: set[int]) -> tuple[str, Any]:
    for name, part in list(parts)[:_MOST_SEARCHED]:
        if id(part) not in seen and len(seen) < _MOST_DEPTH:
            try:
                _dumped(part, replace)
            except Exception:
                return _culprit(name, part, _parts(name, part), replace, seen | {id(part)})
    return label, value


def _parts(label: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, FunctionType):
        codes, own = [value.__code__], f"(which {value.__name__} uses)"
        for code in codes:
            codes += [constant for constant in code.co_consts if isinstance(constant, CodeType)]
            yield from (
                (f"{name} {own}", value.__globals__[name]) for name in code.co_names if name in value.__globals__
            )
        for name, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):
                yield f"{name} {own}", cell.cell_contents
        defaults = (*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values())
        yield from ((f"a default argument of {value.__name__}", default) for default in defaults)
        return
    name, space, rest = label.partition(" (")
    if isinstance(value, dict | list | tuple):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        yield from ((f"{name}[{key!r:.40}]{space}{rest}", item) for key, item in items)
    else:
        inner = {"func": value.func, "args": value.args, **value.keywords} if type(value) is functools.partial else {}
        attributes = {**getattr(value, "__dict__", {}), **inner, "__self__": getattr(value, "__self__", None)}
        yield from ((f"{name}.{key}{space}{rest}", own) for key, own in attributes.items() if key not in _OF_IMPORTING)


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        """When a class comes home, cloudpickle finds the original, but would replace its methods by their copies."""
        found = super().find_class(module, name)
        if name == "_class_setstate" and module.startswith("cloudpickle"):
            return lambda kind, state: kind if kind in _SENT else found(kind, state)
        return found


def loads(data: Any) -> Any:
    return _Unpickler(io.BytesIO(data)).load() if _SENT else pickle.loads(data)


def opened(data: memoryview, inputs: Sequence[Any]) -> Any:
    """The value in a bundle."""
    start = 4 + int.from_bytes(data[:4], "little")
    for file, first, lines in pickle.loads(data[4:start]) if start > 4 else ():
        known = list(linecache.getlines(file))
        if known[first : first + len(lines)] != lines:
            known += ["\n"] * (first - len(known))
            known[first : first + len(lines)] = lines
            linecache.cache[file] = (0, None, known, file)
    with assigned({_INPUTS: inputs}):
        return loads(data[start:])


def result_bytes(value: Any) -> bytes:
    data: bytes = cloudpickle.dumps(value)
    return data


def error_bytes(error: BaseException) -> bytes:
    """Many exceptions have a constructor that pickle cannot call, or an attribute that it cannot write."""
    try:
        if type(copy := loads(data := result_bytes(error))) is type(error) and str(copy) == str(error):
            return data
    except Exception:
        pass
    kind = next(kind for kind in type(error).__mro__ if _or_text(kind) is kind)
    attributes = {name: _or_text(value) for name, value in vars(error).items()}
    return result_bytes(Reduced((_rebuild, (kind, tuple(map(_or_text, error.args)), attributes))))


def _or_text(value: Any) -> Any:
    try:
        loads(result_bytes(value))
    except Exception:
        return repr(value)
    return value


def _rebuild(kind: type[BaseException], args: tuple[Any, ...], attributes: dict[str, Any]) -> BaseException:
    error = next(base for base in kind.__mro__ if base.__module__ == "builtins").__new__(kind, *args)
    error.args = args
    vars(error).update(attributes)
    return error
