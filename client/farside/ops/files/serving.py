"""What the file ops share. A path is an attribute, in bytes. An answer that is no tensor is the bytes of JSON."""

from __future__ import annotations

import contextlib
import itertools
import json
import time
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import numpy as np

from farside.core.dtypes import Array
from farside.core.errors import (
    DTypeError,
    FailedPreconditionError,
    InvalidArgumentError,
    PermissionDeniedError,
    UnavailableError,
)
from farside.core.tensor_spec import TensorSpec
from farside.ops.environment import Environment
from farside.ops.files.data_dir import store_at
from farside.ops.files.stores import Changed, Parts, Store, reporting, split
from farside.ops.table import Op, define

T = TypeVar("T")

ABANDONED_SECONDS = 24 * 3600  # What a save has left may belong to one that is still running.
_MAX_CHANGES = 64
_PAUSES = (0.1, 0.4, 1.6)  # after each time that the store fails, on top of the retries of its driver


@contextlib.contextmanager
def located(env: Environment, action: str, path: bytes) -> Iterator[tuple[Store, Parts]]:
    if not isinstance(path, bytes):
        raise DTypeError("file ops are run by farside.save, farside.load and farside.files")
    text = path.decode(errors="surrogateescape")
    with reporting(action, text):
        if env.data_dir is None:
            raise PermissionDeniedError("this worker serves no files; start it with --data-dir")
        yield store_at(env.data_dir), split(text)


def retried(env: Environment, work: Callable[..., T], *arguments: Any) -> T:
    """Do work that is safe to repeat until neither another save nor a passing failure of the store is in its way."""
    pauses, changes = list(_PAUSES), itertools.count(1)
    while True:
        try:
            return work(*arguments)
        except Changed:
            if next(changes) == _MAX_CHANGES:
                raise FailedPreconditionError("it keeps being replaced by other saves; try again") from None
        except UnavailableError:
            if not pauses:
                raise
            time.sleep(pauses.pop(0))
        env.check_cancelled()


def persist(env: Environment, action: str, path: bytes, work: Callable[[Store, Parts], T]) -> T:
    with located(env, action, path) as (store, parts):
        return retried(env, work, store, parts)


def answering(name: str) -> Callable[[Callable[..., Any]], Op]:
    def infer(*specs: TensorSpec, **attrs: Any) -> TensorSpec:
        return TensorSpec((None,), np.uint8)

    def register(function: Callable[..., Any]) -> Op:
        def kernel(env: Environment, *arrays: Array, **attrs: Any) -> Array:
            return np.frombuffer(json.dumps(function(env, *arrays, **attrs)).encode(), np.uint8)

        return define(name, infer, kernel, stateful=True)

    return register


def folder_of_parts(store: Store, parts: Parts) -> Parts:
    """The parts of the checkpoint `a/b`, by whatever link it is reached, are in `a/b.parts`."""
    if not (real := store.resolve(parts)):
        raise InvalidArgumentError("it is the data directory itself; name a file in it")
    return (*real[:-1], f"{real[-1]}.parts")
