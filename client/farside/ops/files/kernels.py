"""The file ops. A path is an attribute, in bytes. An answer that is not a tensor comes back as the bytes of JSON."""

from __future__ import annotations

import contextlib
import errno
import itertools
import json
import re
import time
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import numpy as np

from farside.core.dtypes import BFLOAT16, NAMES, Array
from farside.core.errors import (
    DTypeError,
    FailedPreconditionError,
    InvalidArgumentError,
    PermissionDeniedError,
    UnavailableError,
)
from farside.core.tensor_spec import TensorSpec
from farside.ops.environment import Environment
from farside.ops.files import claims, formats, safetensors_format
from farside.ops.files.contents import Contents, spec_of_part
from farside.ops.files.data_dir import store_at
from farside.ops.files.stores import Changed, Claim, Parts, Store, failure, reporting, split
from farside.ops.table import Op, define

T = TypeVar("T")

_MAX_CHANGES = 64
_PAUSES = (0.1, 0.4, 1.6)  # after each time that the store fails, on top of the retries of its driver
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


def _persist(env: Environment, action: str, path: bytes, work: Callable[[Store, Parts], T]) -> T:
    """Do work that is safe to repeat until neither another save nor a passing failure of the store is in its way."""
    pauses, changes = list(_PAUSES), itertools.count(1)
    with _located(env, action, path) as (store, parts):
        while True:
            try:
                return work(store, parts)
            except Changed:
                if next(changes) == _MAX_CHANGES:
                    raise FailedPreconditionError("it keeps being replaced by other saves; try again") from None
            except UnavailableError:
                if not pauses:
                    raise
                time.sleep(pauses.pop(0))
            env.check_cancelled()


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
        return sorted(name for name in store.listdir(parts) if not claims.is_claim(name))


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
    return _persist(env, "load", path, _describe)


def _describe(store: Store, parts: Parts) -> dict[str, Any]:
    with store.read(parts) as file:
        contents, folder = formats.parse(file), _parts_folder(store, parts)
    tensors = {name: (entry.spec.shape, NAMES[entry.spec.dtype]) for name, entry in contents.entries.items()}
    # A client of the first release has no bfloat16, and goes by `refused`. Later ones go by `tensors`.
    later = {name: safetensors_format.refusal(name, "BF16") for name in tensors if tensors[name][1] == BFLOAT16}
    return {
        "folder": "/".join(folder),
        "stamp": file.stamp,
        "bare": contents.bare,
        "tensors": tensors,
        "names": contents.names or list(contents.entries),
        "parts": contents.parts,
        "refused": {**contents.refused, **later},
    }


def _read_rule(*, path: bytes, tensors: Any, stamp: str | None, runs: Any = ()) -> list[TensorSpec]:
    specs = [TensorSpec(shape, dtype) for _, shape, dtype in tensors]
    if any(spec.nbytes is None for spec in specs):
        raise InvalidArgumentError("the shape of each tensor to read must be known")
    return [spec_of_part(spec, run) for spec, run in zip(specs, runs or [None] * len(specs), strict=True)]


def _read(env: Environment, *, path: bytes, tensors: Any, stamp: str | None, runs: Any = ()) -> list[Array]:
    """`tensors` has a name, a shape and a dtype for each, as `describe` found them. `runs` has a `Part` of each."""

    def attempt(store: Store, parts: Parts) -> list[Array]:
        with store.read(parts) as file:
            entries = formats.parse(file).entries
            same = all(name in entries and entries[name].spec.accepts(shape, dtype) for name, shape, dtype in tensors)
            if not same or stamp not in (None, file.stamp):
                raise FailedPreconditionError("it keeps being replaced while it is read; try again")
            names = [name for name, _, _ in tensors]
            in_file_order = sorted(names, key=lambda name: entries[name].offset)
            wanted = dict(zip(names, runs, strict=False))
            arrays = {name: entries[name].read(env.check_cancelled, wanted.get(name)) for name in in_file_order}
            return [arrays[name] for name in names]

    return _persist(env, "load", path, attempt)


read = define("file.read", _read_rule, _read, stateful=True)
read_runs = define("mesh.read", _read_rule, _read, stateful=True)  # a worker that has this takes `runs`


def _claim(store: Store, parts: Parts) -> Claim:
    _parts_folder(store, parts)  # refuses the data directory itself
    return store.claim(parts)


@_answering("file.claim")
def claim(env: Environment, *, path: bytes) -> Claim:
    return _persist(env, "save", path, _claim)


@_answering("file.write")
def write(
    env: Environment, *arrays: Array, path: bytes, names: Any, index: Any = None, claim: Claim | None = None
) -> bool:
    """Replace a file by these tensors, or by an index: pairs of a part's file name and the task that wrote it.

    Answers false if the claim is void. Given none, as for a part or by an older client, it makes its own.
    """
    tensors = dict(zip(names, arrays, strict=True)) if index is None else {}
    contents = None if index is None else Contents({}, names=list(names), parts=dict(index))

    def attempt(store: Store, parts: Parts) -> bool:
        folder = _parts_folder(store, parts)
        try:
            with store.replace(parts, tuple(claim or _claim(store, parts))) as stream:
                safetensors_format.write(stream, tensors, env.check_cancelled, contents, unique=store.versions_repeat)
                # Chosen while the claim holds. Afterwards there may be the parts of a newer save among them.
                obsolete = _obsolete_parts(store, parts, folder)
                env.check_cancelled()
        except Changed:
            if claim is None:
                raise
            return False
        if obsolete is not None:
            for name in obsolete - set(contents.parts if contents else ()):
                with contextlib.suppress(OSError, ValueError):  # the save itself is done
                    store.remove((*folder, name))
            store.prune(folder)
        return True

    return _persist(env, "save", path, attempt)


def _obsolete_parts(store: Store, parts: Parts, folder: Parts) -> set[str] | None:
    """The parts of the checkpoint that is at a path now, and those long abandoned. None if it has no such folder."""
    try:
        names = {name for name in store.listdir(folder) if is_part_name(name) or claims.is_claim(name)}
    except (OSError, ValueError):
        return None
    obsolete: set[str] = set()
    with contextlib.suppress(OSError, ValueError, NotImplementedError, Changed), store.read(parts) as file:
        obsolete = names & formats.parse(file).parts.keys()
    for name in names - obsolete:
        with contextlib.suppress(OSError, ValueError):
            if store.modified((*folder, name)) < time.time() - _ABANDONED_SECONDS:
                obsolete.add(name)
    return obsolete


def is_part_name(name: str) -> bool:
    return _PART_NAME.fullmatch(name) is not None
