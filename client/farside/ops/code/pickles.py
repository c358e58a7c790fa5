"""Pickling code, its arguments and its results, through cloudpickle.

A *bundle* is the length of a header, the header, and a pickle. The header has the source lines of the functions that
travel by value, for tracebacks. The bundle's tensors stand in it as positions among the inputs of its op.

cloudpickle keeps one copy of a class for each process, and overwrites it with each that arrives. Here each call gets
copies of its own, so that it sees its class as it was sent, and one that comes home is the untouched original.
"""

from __future__ import annotations

import functools
import io
import linecache
import pickle
import sys
import threading
import weakref
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from types import CodeType, FunctionType
from typing import Any, TypeAlias

import cloudpickle

from farside.core.assigned import assigned
from farside.core.errors import DTypeError, FarsideError
from farside.ops.code.culprits import culprit
from farside.ops.code.own_modules import reduce_decorated, reduce_module, travels

Replace: TypeAlias = Callable[[Any], Any]  # gives what `__reduce__` would, or NotImplemented

_OPENING: ContextVar[Any] = ContextVar("farside.code.opening", default=None)
_ORIGINALS: weakref.WeakValueDictionary[str, type] = weakref.WeakValueDictionary()  # that have left by value, by token
_COPIES: weakref.WeakKeyDictionary[type, str] = weakref.WeakKeyDictionary()  # that have arrived, with their tokens
_REGISTERING = threading.Lock()


class Reduced:
    """Is pickled as the call that it is given."""

    def __init__(self, call: tuple[Any, ...]) -> None:
        self._call = call

    def __reduce__(self) -> tuple[Any, ...]:
        return self._call


# ---- Reading ----


class Opening:
    """Opens the bundles of one call, which share their classes. `at_home` is for the process that sent the code."""

    def __init__(self, *, at_home: bool) -> None:
        self.at_home = at_home
        self.inputs: Sequence[Any] = ()
        self.classes: dict[str, type] = {}
        self._headers: list[bytes] = []

    def open(self, data: Any, inputs: Sequence[Any] = ()) -> Any:
        data = memoryview(data)
        if (start := 4 + int.from_bytes(data[:4], "little")) > 4:
            self._headers.append(bytes(data[4:start]))
        try:
            self.inputs = inputs
            with assigned({_OPENING: self}):
                return pickle.loads(data[start:])
        finally:
            self.inputs = ()

    def reveal_sources(self) -> None:
        """Let a traceback show the lines of what has been opened."""
        for file, first, lines in (item for header in self._headers for item in pickle.loads(header)):
            known = list(linecache.getlines(file))
            if known[first : first + len(lines)] != lines:
                known += ["\n"] * (first - len(known))
                known[first : first + len(lines)] = lines
                linecache.cache[file] = (0, None, known, file)


def loads(data: Any) -> Any:
    """A result, on the client."""
    return Opening(at_home=True).open(data)


def input_at(position: int) -> Any:
    return _OPENING.get().inputs[position]


def _from_file(code: CodeType, file: str) -> CodeType:
    return code.replace(co_filename=file)


def _class_for(token: str, make: Callable[..., type], *args: Any) -> type:
    opening: Opening = _OPENING.get()
    kind = _ORIGINALS.get(token) if opening.at_home else None
    if kind is None and (kind := opening.classes.get(token)) is None:
        kind = opening.classes[token] = make(*args)
        _COPIES[kind] = token
        if opening.at_home:  # It was made on a worker, or the original has gone. Other results are to share it.
            _ORIGINALS[token] = kind
    return kind


def _fill_class(kind: type, filling: tuple[Callable[..., object], Any]) -> None:
    if kind in _OPENING.get().classes.values():
        filling[0](kind, filling[1])


# ---- Writing ----


@functools.lru_cache(maxsize=4096)
def _last_line(code: CodeType) -> int:
    inner = [_last_line(constant) for constant in code.co_consts if isinstance(constant, CodeType)]
    return max([code.co_firstlineno, *[line or 0 for _, _, line in code.co_lines()], *inner])


def _is_own(value: Any) -> bool:
    """Whether it is a function that the other end could not import."""
    module = sys.modules.get(name := getattr(value, "__module__", ""))
    return name == "__main__" or module is None or travels(module) or "<locals>" in value.__qualname__


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: io.BytesIO, replace: Replace | None, keeps: Callable[[Any], bool]) -> None:
        """With no `replace` it is for a worker, whose modules all go by name. `keeps` chooses from a module."""
        super().__init__(file)
        self.sources: list[tuple[str, int, list[str]]] = []
        self._replace, self._keeps = replace, keeps

    def reducer_override(self, value: Any) -> Any:
        if type(value) is CodeType:  # cloudpickle may leave out the name of its file
            return _from_file, (Reduced(self.dispatch_table[CodeType](value)), value.co_filename)
        if (reduced := reduce_decorated(value, _is_own)) is not NotImplemented:
            return reduced
        if isinstance(value, FunctionType | type):
            reduced = self._by_value_if_own(value)
            return reduced if reduced is NotImplemented else self._noted(value, reduced)
        if self._replace is None:
            return NotImplemented
        return reduce_module(value, self._keeps) if travels(value) else self._replace(value)

    def _by_value_if_own(self, value: Any) -> Any:
        module: Any = sys.modules.get(value.__module__)
        with _REGISTERING:  # cloudpickle's list is the whole process's, so a module is on it only for this moment
            lent = (
                self._replace and travels(module) and module.__name__ not in cloudpickle.list_registry_pickle_by_value()
            )
            try:
                if lent:
                    cloudpickle.register_pickle_by_value(module)
                return super().reducer_override(value)
            finally:
                if lent:
                    cloudpickle.unregister_pickle_by_value(module)

    def _noted(self, value: Any, reduced: Any) -> Any:
        if isinstance(value, FunctionType):
            file, first = value.__code__.co_filename, value.__code__.co_firstlineno - 1
            if self._replace is not None:
                self.sources.append((file, first, linecache.getlines(file)[first : _last_line(value.__code__)]))
            return reduced
        if len(reduced) < 6:  # one of the built-in types that have no name to import
            return reduced
        make, (*args, token, extra), state, _, _, fill = reduced
        if value not in _COPIES:
            _ORIGINALS[token] = value
        return _class_for, (_COPIES.get(value, token), make, *args, None, extra), (fill, state), None, None, _fill_class


def _dumped(value: Any, replace: Replace | None, keeps: Callable[[Any], bool] = lambda value: True) -> bytes:
    pickler = _Pickler(stream := io.BytesIO(), replace, keeps)
    pickler.dump(value)
    header = pickle.dumps(pickler.sources) if pickler.sources else b""
    return b"".join((len(header).to_bytes(4, "little"), header, stream.getbuffer()))


def bundle(value: Any, replace: Replace, named: Callable[[], Sequence[tuple[str, Any]]]) -> bytes:
    """`named` gives the parts of the value, each with what to call it if it cannot be pickled."""

    def can_pickle(part: Any) -> bool:
        try:
            return bool(_dumped(part, replace, lambda member: False))
        except Exception:
            return False

    for keeps in (lambda member: True, can_pickle):
        try:
            return _dumped(value, replace, keeps)
        except (FarsideError, MemoryError):
            raise
        except Exception as error:
            reason = str(error)
    label, part = culprit(named(), can_pickle) or ("a value", value)
    raise DTypeError(
        f"cannot send {label} to a worker, since a {type(part).__name__} cannot be pickled ({reason:.200}); "
        "make it inside the function instead"
    )


def result_bytes(value: Any) -> bytes:
    return _dumped(value, None)


def error_bytes(error: BaseException) -> bytes:
    """Many exceptions have a constructor that pickle cannot call, or an attribute that it cannot write."""
    try:
        if str(_copy_of(data := result_bytes(error))) == str(error):
            return data
    except Exception:
        pass
    kind = next(kind for kind in type(error).__mro__ if _or_text(kind) is kind)
    attributes = {name: _or_text(value) for name, value in vars(error).items()}
    return result_bytes(Reduced((_rebuild, (kind, tuple(map(_or_text, error.args)), attributes))))


def _copy_of(data: bytes) -> Any:
    return Opening(at_home=False).open(data)


def _or_text(value: Any) -> Any:
    try:
        _copy_of(result_bytes(value))
    except Exception:
        return repr(value)
    return value


def _rebuild(kind: type[BaseException], args: tuple[Any, ...], attributes: dict[str, Any]) -> BaseException:
    error = next(base for base in kind.__mro__ if base.__module__ == "builtins").__new__(kind, *args)
    error.args = args
    vars(error).update(attributes)
    return error
