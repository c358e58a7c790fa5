"""The file ops. A path is an attribute, in bytes. An answer that is not a tensor comes back as the bytes of JSON."""

from __future__ import annotations

import contextlib
import errno
import json
import re
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from farside.core.dtypes import NAMES, Array
from farside.core.errors import DTypeError, FailedPreconditionError, InvalidArgumentError, PermissionDeniedError
from farside.core.tensor_spec import TensorSpec
from farside.ops.environment import Environment
from farside.ops.files import formats, safetensors_format
from farside.ops.files.contents import Contents
from farside.ops.files.stores import Parts, Store, failure, reporting, split, store_at
from farside.ops.table import Op, define

_PART_NAME = re.compile(r"[0-9a-f]{16}-[0-9]+\.safetensors")
_ABANDONED_SECONDS = 24 * 3600  # a part that no index names may belong to a save that is still running


@contextlib.contextmanager
def _located(env: Environment, action: str, path: bytes) -> Iterator[tuple[Store, Parts]]:
    if not isinstance(path, bytes):
        raise DTypeError("file ops are run by farside.save, farside.load and farside.files")
    text = path.decode(errors="surrogateescape")
    with reporting(action, text):
        if env.data_dir is None:
            raise PermissionDeniedError("this worker serves no files; start it with --data-dir")
        yield store_at(env.data_dir), split(text)


def _answering(name: str) -> Callable[[Callable[..., Any]], Op]:
    def infer(*specs: TensorSpec, **attrs: Any) -> TensorSpec:
        return TensorSpec((None,), np.uint8)

    def register(function: Callable[..., Any]) -> Op:
        def kernel(env: Environment, *arrays: Array, **attrs: Any) -> Array:
            return np.frombuffer(json.dumps(function(env, *arrays, **attrs)).encode(), np.uint8)

        return define(name, infer, kernel, stateful=True)

    return register


@_answering("file.exists")
def exists(env: Environment, *, path: bytes) -> bool:
    with _located(env, "look for", path) as (store, parts):
        return store.exists(parts)


@_answering("file.listdir")
def listdir(env: Environment, *, path: bytes) -> list[str]:
    with _located(env, "list", path) as (store, parts):
        return sorted(store.listdir(parts))


@_answering("file.makedirs")
def makedirs(env: Environment, *, path: bytes, exist_ok: bool) -> None:
    with _located(env, "make the folder", path) as (store, parts):
        if not exist_ok and store.exists(parts):
            raise failure(errno.EEXIST)
        store.makedirs(parts)


@_answering("file.rmtree")
def rmtree(env: Environment, *, path: bytes) -> tuple[int, int, str]:
    with _located(env, "remove", path) as (store, parts):
        if not parts:
            raise PermissionDeniedError("it is the data directory itself; remove its entries one by one")
        remains = store.remove(parts)
        return remains.files, remains.folders, remains.reason


def _parts_folder(store: Store, parts: Parts) -> Parts:
    """The parts of the checkpoint `a/b`, by whatever link it is reached, are in `a/b.parts`."""
    if not (real := store.resolve(parts)):
        raise InvalidArgumentError("it is the data directory itself; name a file in it")
    return (*real[:-1], f"{real[-1]}.parts")


@_answering("file.parts_folder")
def parts_folder(env: Environment, *, path: bytes) -> str:
    with _located(env, "save", path) as (store, parts):
        return "/".join(_parts_folder(store, parts))


@_answering("file.describe")
def describe(env: Environment, *, path: bytes) -> dict[str, Any]:
    with _located(env, "load", path) as (store, parts), store.read(parts) as file:
        contents, folder = formats.parse(file), _parts_folder(store, parts)
    return {
        "folder": "/".join(folder),
        "stamp": file.stamp,
        "bare": contents.bare,
        "tensors": {name: (entry.spec.shape, NAMES[entry.spec.dtype]) for name, entry in contents.entries.items()},
        "names": contents.names or list(contents.entries),
        "parts": contents.parts,
        "refused": contents.refused,
    }


def _read_rule(*, path: bytes, tensors: Any, stamp: str | None) -> list[TensorSpec]:
    specs = [TensorSpec(shape, dtype) for _, shape, dtype in tensors]
    if any(spec.nbytes is None for spec in specs):
        raise InvalidArgumentError("the shape of each tensor to read must be known")
    return specs


def _read(env: Environment, *, path: bytes, tensors: Any, stamp: str | None) -> list[Array]:
    """`tensors` has a name, a shape and a dtype for each, as `describe` found them."""
    with _located(env, "load", path) as (store, parts), store.read(parts) as file:
        entries = formats.parse(file).entries
        same = all(name in entries and entries[name].spec.accepts(shape, dtype) for name, shape, dtype in tensors)
        if not same or stamp not in (None, file.stamp):
            raise FailedPreconditionError("it keeps being replaced while it is read; try again")
        names = [name for name, _, _ in tensors]
        in_file_order = sorted(names, key=lambda name: entries[name].offset)
        arrays = {name: entries[name].read(env.check_cancelled) for name in in_file_order}
        return [arrays[name] for name in names]


read = define("file.read", _read_rule, _read, stateful=True)


@_answering("file.write")
def write(env: Environment, *arrays: Array, path: bytes, names: Any, index: Any = None) -> None:
    """Replace a file by these tensors, or by an index: pairs of a part's file name and the task that wrote it."""
    with _located(env, "save", path) as (store, parts):
        folder = _parts_folder(store, parts)
        tensors = dict(zip(names, arrays, strict=True)) if index is None else {}
        contents = None if index is None else Contents({}, names=list(names), parts=dict(index))
        with store.replace(parts) as stream:
            safetensors_format.write(stream, tensors, env.check_cancelled, contents)
            replaced = _parts_named_by(store, parts, folder)
            env.check_cancelled()
        if replaced is not None:
            with contextlib.suppress(OSError, ValueError):  # the save itself is done
                _sweep(store, folder, replaced, set(contents.parts if contents else ()))


def _parts_named_by(store: Store, parts: Parts, folder: Parts) -> set[str] | None:
    """The parts of the checkpoint that is at a path now, or None if it has no folder of parts."""
    try:
        if not store.exists(folder):
            return None
        with store.read(parts) as file:
            return set(formats.parse(file).parts)
    except (OSError, ValueError, NotImplementedError):
        return set()


def _sweep(store: Store, folder: Parts, replaced: set[str], kept: set[str]) -> None:
    for name in set(store.listdir(folder)) - kept:
        part = (*folder, name)
        with contextlib.suppress(FileNotFoundError):
            if is_part_name(name) and (name in replaced or store.modified(part) < time.time() - _ABANDONED_SECONDS):
                store.remove(part)
    store.prune(folder)


def is_part_name(name: str) -> bool:
    return _PART_NAME.fullmatch(name) is not None
