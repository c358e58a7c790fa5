"""The ops that describe and read files. One describes first, so that the one that reads has known outputs."""

from __future__ import annotations

from typing import Any

from farside.core.dtypes import BFLOAT16, NAMES, Array
from farside.core.errors import FailedPreconditionError, InvalidArgumentError, UnimplementedError
from farside.core.tensor_spec import TensorSpec
from farside.ops.environment import Environment
from farside.ops.files import formats
from farside.ops.files.contents import Contents, Entry, unholdable
from farside.ops.files.serving import answering, persist
from farside.ops.files.stores import Parts, Store
from farside.ops.files.tiles import Reader, Selection
from farside.ops.shapes import replaced
from farside.ops.table import define

_UNDER_WAY: dict[bytes, Reader] = {}  # by the token that the client gave


def _description(env: Environment, path: bytes, *, first_release: bool) -> dict[str, Any]:
    def attempt(store: Store, parts: Parts) -> dict[str, Any]:
        with formats.opened(store, parts) as contents:
            tensors = {name: (own.spec.shape, NAMES[own.spec.dtype]) for name, own in contents.entries.items()}
        if first_release and (contents.extras or "" in contents.parts.values()):
            raise UnimplementedError("the client's release cannot load this kind of checkpoint; upgrade Farside there")
        if first_release:  # It has no bfloat16.
            contents.refused |= {name: unholdable(name, "BF16") for name in tensors if tensors[name][1] == BFLOAT16}
        return {
            "folder": contents.folder,
            "stamp": contents.stamp,
            "bare": contents.bare,
            "tensors": tensors,
            "names": contents.names or list(contents.entries),
            "parts": contents.parts,
            "refused": {name: error.message for name, error in contents.refused.items()},
            "kinds": {name: type(error).__name__ for name, error in contents.refused.items()},
            "extras": contents.extras,
        }

    return persist(env, "load", path, attempt)


@answering("file.inspect")
def inspect(env: Environment, *, path: bytes) -> dict[str, Any]:
    return _description(env, path, first_release=False)


@answering("file.describe")
def describe(env: Environment, *, path: bytes) -> dict[str, Any]:
    return _description(env, path, first_release=True)


@answering("file.progress")
def progress(env: Environment, *, token: bytes) -> int | None:
    return reader.done if (reader := _UNDER_WAY.get(token)) else None


def _spec(dtype: Any, axis: int, pieces: Any, count: int) -> TensorSpec:
    shapes = []
    for file, _, shape, _, ranges in pieces:
        stored, own = TensorSpec(shape, dtype), [range(*bounds) for bounds in ranges]
        ends = [(end, size) for run, size in zip(own, shape, strict=True) if run for end in (run[0], run[-1])]
        if stored.nbytes is None or not 0 <= file < count or not all(0 <= end < size for end, size in ends):
            raise InvalidArgumentError(f"{ranges} selects nothing from a file's array of shape {shape}")
        shapes.append(tuple(map(len, own)))
    if len(shapes) == 1:
        return TensorSpec(shapes[0], dtype)
    if axis < 0 or len({replaced(shape, axis, 0) for shape in shapes}) != 1:
        raise InvalidArgumentError(f"pieces of shapes {shapes!s:.200} cannot be joined along axis {axis}")
    return TensorSpec(replaced(shapes[0], axis, sum(shape[axis] for shape in shapes)), dtype)


def _gather_rule(*, files: Any, tensors: Any, token: bytes = b"") -> list[TensorSpec]:
    return [_spec(dtype, axis, pieces, len(files)) for dtype, axis, pieces in tensors]


def _gather(env: Environment, *, files: Any, tensors: Any, token: bytes = b"") -> list[Array]:
    """Each file is a path, and a stamp or None. Each tensor is a dtype, an axis, and the pieces that follow along it.

    A piece has its file's position, the name, shape and dtype that it was described with, and a range for each axis.
    """
    specs: Any = _gather_rule(files=files, tensors=tensors)
    results = [env.empty(spec.shape, spec.dtype) for spec in specs]
    wanted: list[list[Any]] = [[] for _ in files]
    for result, (_, axis, pieces) in zip(results, tensors, strict=True):
        start = 0
        for file, name, shape, dtype, bounds in pieces:
            ranges, out = [range(*own) for own in bounds], result
            if len(pieces) > 1:
                out = result[(slice(None),) * axis + (slice(start, start := start + len(ranges[axis])),)]
            wanted[file].append((name, TensorSpec(shape, dtype), ranges, out))
    reader = _UNDER_WAY[token] = Reader(env)
    try:
        for (path, stamp), own in zip(files, wanted, strict=True):
            _read_file(env, reader, path, stamp, own)
    finally:
        _UNDER_WAY.pop(token, None)
    return results


def _read_file(env: Environment, reader: Reader, path: bytes, stamp: str | None, wanted: list[Any]) -> None:
    def entry(contents: Contents, name: str, spec: TensorSpec) -> Entry:
        if (found := contents.entries.get(name)) is None or found.spec != spec or stamp not in (None, contents.stamp):
            raise FailedPreconditionError("it keeps being replaced while it is read; try again")
        return found

    def attempt(store: Store, parts: Parts) -> None:
        with formats.opened(store, parts, {name for name, *_ in wanted}) as contents:
            reader.read([Selection(entry(contents, name, spec), ranges, out) for name, spec, ranges, out in wanted])

    persist(env, "load", path, attempt)


def _wholes(*, path: bytes, tensors: Any, stamp: str | None) -> dict[str, Any]:
    """The attributes of `gather` for those of `read`, which has a name, a shape and a dtype for each tensor."""
    pieces = [(0, name, shape, dtype, [(size,) for size in shape]) for name, shape, dtype in tensors]
    return {"files": [(path, stamp)], "tensors": [(piece[3], 0, [piece]) for piece in pieces]}


gather = define("file.gather", _gather_rule, _gather, stateful=True)
read = define(  # for the first release
    "file.read",
    lambda **attrs: _gather_rule(**_wholes(**attrs)),
    lambda env, **attrs: _gather(env, **_wholes(**attrs)),
    stateful=True,
)
