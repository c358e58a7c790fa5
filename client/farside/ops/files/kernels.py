"""The ops on folders, and those that write a checkpoint."""

from __future__ import annotations

import contextlib
import errno
import hashlib
import re
import time
from types import SimpleNamespace
from typing import Any

import numpy as np

from farside.core.dtypes import Array
from farside.core.errors import PermissionDeniedError
from farside.ops.environment import Environment
from farside.ops.files import claims, safetensors_format
from farside.ops.files.contents import Contents
from farside.ops.files.elements import write_array
from farside.ops.files.serving import ABANDONED_SECONDS, answering, folder_of_parts, located, persist
from farside.ops.files.stores import Changed, Claim, Parts, Store, failure
from farside.ops.files.zarr_writes import is_staging

_PART_NAME = re.compile(r"[0-9a-f]{16}-[0-9]+\.safetensors")


@answering("file.exists")
def exists(env: Environment, *, path: bytes) -> bool:
    with located(env, "look for", path) as (store, parts):
        return store.exists(parts)


@answering("file.listdir")
def listdir(env: Environment, *, path: bytes) -> list[str]:
    with located(env, "list", path) as (store, parts):
        return sorted(name for name in store.listdir(parts) if not (claims.is_claim(name) or is_staging(name)))


@answering("file.makedirs")
def makedirs(env: Environment, *, path: bytes, exist_ok: bool) -> None:
    with located(env, "make the folder", path) as (store, parts):
        if not exist_ok and store.exists(parts):
            raise failure(errno.EEXIST)
        store.makedirs(parts)


@answering("file.rmtree")
def rmtree(env: Environment, *, path: bytes) -> tuple[int, int, str]:
    with located(env, "remove", path) as (store, parts):
        if not parts:
            raise PermissionDeniedError("it is the data directory itself; remove its entries one by one")
        remains = store.remove(parts)
        return remains.files, remains.folders, remains.reason


@answering("file.parts_folder")
def parts_folder(env: Environment, *, path: bytes) -> str:
    with located(env, "save", path) as (store, parts):
        return "/".join(folder_of_parts(store, parts))


def _claim(store: Store, parts: Parts) -> Claim:
    folder_of_parts(store, parts)  # refuses the data directory itself
    return store.claim(parts)


@answering("file.claim")
def claim(env: Environment, *, path: bytes) -> Claim:
    return persist(env, "save", path, _claim)


@answering("file.digest")
def digest(env: Environment, array: Array) -> str:
    state = hashlib.sha256()
    write_array(SimpleNamespace(write=state.update), np.asarray(array), env.check_cancelled)
    return state.hexdigest()


def _write(
    env: Environment,
    *arrays: Array,
    path: bytes,
    names: Any,
    index: Any = None,
    claim: Claim | None = None,
    extras: str = "",
) -> bool:
    """Replace a file by these tensors, or by an index: pairs of a part's file name and the task that wrote it.

    Answers false if the claim is void. Given none, as for a part or by an older client, it makes its own.
    """
    tensors = dict(zip(names, arrays, strict=True)) if index is None else {}
    contents = None if index is None else Contents(names=list(names), parts=dict(index))

    def attempt(store: Store, parts: Parts) -> bool:
        folder = folder_of_parts(store, parts)
        try:
            with store.replace(parts, tuple(claim or _claim(store, parts))) as stream:
                safetensors_format.write(
                    stream, tensors, env.check_cancelled, contents, unique=store.versions_repeat, extras=extras
                )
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

    return persist(env, "save", path, attempt)


write = answering("file.write")(_write)
write_extras = answering("file.write_extras")(_write)  # A worker that has this takes `extras`.


def _obsolete_parts(store: Store, parts: Parts, folder: Parts) -> set[str] | None:
    """The parts of the checkpoint that is at a path now, and those long abandoned. None if it has no such folder."""
    try:
        names = {name for name in store.listdir(folder) if is_part_name(name) or claims.is_claim(name)}
    except (OSError, ValueError):
        return None
    obsolete: set[str] = set()
    with contextlib.suppress(OSError, ValueError, NotImplementedError, Changed), store.read(parts) as file:
        obsolete = names & safetensors_format.parse(file).parts.keys()
    for name in names - obsolete:
        with contextlib.suppress(OSError, ValueError):
            if store.modified((*folder, name)) < time.time() - ABANDONED_SECONDS:
                obsolete.add(name)
    return obsolete


def is_part_name(name: str) -> bool:
    return _PART_NAME.fullmatch(name) is not None
