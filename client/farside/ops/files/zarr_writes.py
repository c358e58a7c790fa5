"""The ops that write a Zarr store.

Its chunks go into a hidden folder beside its path, from any number of workers. Only then does that folder get its
metadata and its name, so what a failure leaves is never taken for a store.
"""

from __future__ import annotations

import contextlib
import errno
import functools
import importlib
import itertools
import json
import math
import re
import time
from typing import Any

import numpy as np

from farside.core.dtypes import Array
from farside.core.errors import FailedPreconditionError, InvalidArgumentError
from farside.ops.environment import Environment
from farside.ops.files.contents import ZARR_METADATA, view
from farside.ops.files.serving import ABANDONED_SECONDS, answering, folder_of_parts, located, persist, retried
from farside.ops.files.stores import UNFINISHED, Parts, Store, failure
from farside.ops.files.tiles import share_out, threads_for

_STAGING = re.compile(r"\.farside-[0-9a-f]{16}\.zarr")
_KEYSTONES = (*ZARR_METADATA, ".zmetadata")  # Any of these makes a folder a store.
_COPIES = 3  # of a chunk while it is encoded


def is_staging(name: str) -> bool:
    return _STAGING.fullmatch(name) is not None


def _zarr_store() -> Any:
    return importlib.import_module("farside.ops.files.zarr_store")


def _staging(store: Store, parts: Parts, token: str) -> Parts:
    if not is_staging(name := f".farside-{token}.zarr"):
        raise InvalidArgumentError("the token is not one that a save makes")
    return (*folder_of_parts(store, parts)[:-1], name)


def _begun(store: Store, parts: Parts, token: str) -> Parts:
    if not store.exists((*(staging := _staging(store, parts, token)), UNFINISHED)):
        raise FailedPreconditionError(
            "this worker does not see the store that was begun; give all workers one data directory, or use "
            "format='safetensors', which needs none"
        )
    return staging


def _check_replaceable(store: Store, parts: Parts) -> None:
    if store.exists(parts) and not (
        store.is_folder(parts) and (not (names := store.listdir(parts)) or {*ZARR_METADATA, UNFINISHED} & set(names))
    ):
        raise failure(errno.EEXIST, "something other than a Zarr store has that name; remove it, or use another")


def _metadata(shape: Any, dtype: Any, chunks: Any, dimensions: Any = None) -> dict[str, Any]:
    array = _zarr_store().zarr.create_array(
        {}, shape=shape, dtype=dtype, chunks=chunks, dimension_names=dimensions, zarr_format=3
    )
    return array.metadata.to_dict()  # type: ignore[no-any-return]


@answering("file.zarr_begin")
def begin(env: Environment, *, path: bytes, token: str) -> str:
    """Gives the folder that is to be filled."""

    def attempt(store: Store, parts: Parts) -> str:
        staging = _staging(store, parts, token)
        _zarr_store()
        _check_replaceable(store, parts)
        store.put((*staging, UNFINISHED), b"")
        for name in filter(is_staging, store.listdir(staging[:-1])):
            with contextlib.suppress(OSError):
                if store.modified(mark := (*staging[:-1], name, UNFINISHED)) < time.time() - ABANDONED_SECONDS:
                    store.remove(mark)
                    store.remove(mark[:-1])
        return "/".join(staging)

    return persist(env, "save", path, attempt)


@answering("file.zarr_write")
def write(env: Environment, *blocks: Array, path: bytes, token: str, places: Any) -> None:
    """Each block is whole chunks. Its place is its array's name, shape and chunks, and its own corner there."""
    with located(env, "save", path) as (store, parts):
        staging = retried(env, _begun, store, parts, token)
        scratch = _COPIES * max(math.prod(own[2]) * x.dtype.itemsize for own, x in zip(places, blocks, strict=True))
        threads = threads_for(env, sum(block.nbytes for block in blocks), scratch)
        env.reserve(threads * scratch)
        for block, (name, shape, chunks, corner) in zip(blocks, places, strict=True):
            array = _zarr_store().array_at(store, _inside(staging, name), _metadata(shape, block.dtype, chunks))
            starts = itertools.product(*map(range, [0] * len(shape), block.shape, chunks))
            put = functools.partial(retried, env, _put_chunk, array, np.asarray(block), corner)
            share_out((functools.partial(put, start) for start in starts), threads, env)


def _put_chunk(array: Any, block: Array, corner: Any, start: Any) -> None:
    chunk = view(block, [slice(at, at + size) for at, size in zip(start, array.chunks, strict=True)])
    array[tuple([slice(a + b, a + b + size) for a, b, size in zip(corner, start, chunk.shape, strict=True)])] = chunk


def _inside(staging: Parts, name: str) -> Parts:
    reserved = (*_KEYSTONES, ".zattrs", UNFINISHED)  # zarr also takes a backslash for a slash
    if {"\0", "\\"} & set(name) or any(not part.strip(".") or part in reserved for part in name.split("/")):
        raise InvalidArgumentError(f"a Zarr store cannot hold an array named {name!r:.200}; choose another name")
    return (*staging, *name.split("/"))


@answering("file.zarr_commit")
def commit(env: Environment, *, path: bytes, token: str, arrays: Any, attributes: str) -> None:
    """Each array has a name, a shape, a dtype, chunks, and names for its dimensions. The attributes are JSON."""

    def finish(store: Store, parts: Parts) -> Parts:
        staging = _begun(store, parts, token)
        nodes = {_inside(staging, name): _metadata(*rest) for name, *rest in arrays}
        groups = {own[:depth] for own in nodes for depth in range(len(staging) + 1, len(own))}
        group = {"zarr_format": 3, "node_type": "group", "attributes": {}}
        nodes |= {**dict.fromkeys(groups, group), staging: {**group, "attributes": json.loads(attributes)}}
        for own, metadata in nodes.items():
            env.check_cancelled()
            store.put((*own, "zarr.json"), json.dumps(metadata, indent=2).encode())
        _check_replaceable(store, parts)
        env.check_cancelled()
        store.remove((*staging, UNFINISHED))
        return staging

    with located(env, "save", path) as (store, parts):
        retried(env, store.move_folder, retried(env, finish, store, parts), parts, _KEYSTONES)
