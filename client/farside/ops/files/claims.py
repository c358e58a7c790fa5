"""Keeping a late save from replacing a newer one, in a plain folder.

A claim is an empty folder, and a finished file gets its name only by way of its save's claim. Just before, the save
removes the claims that were there when it made its own. Once one is gone, its file has either landed already or never
can, wherever its writer has stopped. No save waits for another, and none can harm one that claimed after it.
"""

from __future__ import annotations

import contextlib
import errno
import hashlib
import os
import re
from collections.abc import Iterator
from typing import IO, Protocol

from farside.core.errors import InvalidArgumentError
from farside.ops.files.stores import Changed, Claim, Parts, Store, failure

_NAME = re.compile(r"\.farside-[0-9a-f]{16}\.claim")
_TRIES = 20


class MovingStore(Store, Protocol):
    """A store with the two further steps that claims are built from. Both take paths that are already resolved."""

    def create(self, parts: Parts, like: Parts) -> contextlib.AbstractContextManager[IO[bytes]]:
        """A new file, which is durable once the block ends, with the permissions of `like` if that exists."""

    def move(self, source: Parts, target: Parts) -> None:
        """Rename a file in one step, over any that has the name. It fails if the folder of either path is gone."""


def is_claim(name: str) -> bool:
    """Whether this is the name of a claim, or of the folder that holds the claims to one file."""
    return _NAME.fullmatch(name) is not None


def _folder(parts: Parts) -> Parts:
    name = parts[-1].casefold().encode(errors="surrogateescape")  # some file systems ignore case
    return (*parts[:-1], f".farside-{hashlib.sha256(name).hexdigest()[:16]}.claim")


def stake(store: MovingStore, parts: Parts) -> Claim:
    """The name of a new claim, and then those of the earlier ones."""
    folder, own, earlier = _folder(parts), f".farside-{os.urandom(8).hex()}.claim", []
    with contextlib.suppress(FileNotFoundError, NotADirectoryError):
        earlier = store.listdir(folder)
    for _ in range(_TRIES):
        with contextlib.suppress(FileNotFoundError):  # a save that ends removes the folder if it is empty
            store.makedirs((*folder, own))
            return (own, *filter(is_claim, earlier))
    raise failure(errno.ENOENT)


@contextlib.contextmanager
def replace(store: MovingStore, parts: Parts, claim: Claim) -> Iterator[IO[bytes]]:
    if not all(map(is_claim, claim)):
        raise InvalidArgumentError("the claim is not one that this store gave")
    own, *earlier = [(*_folder(parts), name) for name in claim]
    # It is written outside the claim, because NFS and Windows cannot remove a folder with an open file in it.
    temporary, staged = (*parts[:-1], f".farside-{os.urandom(8).hex()}.tmp"), (*own, "file")
    try:
        if not store.exists(own):
            raise Changed
        with store.create(temporary, parts) as stream:
            yield stream
        _move(store, temporary, staged)
        for other in earlier:
            _revoke(store, other)
        _move(store, staged, parts)
    finally:
        for leftover in (temporary, own):
            with contextlib.suppress(OSError):
                store.remove(leftover)
        store.prune(own[:-1])


def _move(store: MovingStore, source: Parts, target: Parts) -> None:
    try:
        store.move(source, target)
    except OSError as error:
        if error.errno in (errno.ENOENT, errno.ESTALE):
            raise Changed from None
        raise


def _revoke(store: MovingStore, claim: Parts) -> None:
    for _ in range(_TRIES):  # its holder may move its file in while it is being emptied
        try:
            if not (reason := store.remove(claim).reason):
                return
        except FileNotFoundError:
            return
    raise failure(errno.EACCES, f"an earlier save is unfinished, and cannot be called off ({reason}); remove that")
