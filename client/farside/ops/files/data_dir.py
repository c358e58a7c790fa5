"""Checking a data directory, and choosing the kind of store that serves it. Each kind is imported on first use."""

from __future__ import annotations

import functools
import os

from farside.core import errors
from farside.ops.files.stores import Store, is_url


def check_data_dir(value: str | os.PathLike[str]) -> str:
    """A data directory in the form that a worker keeps: a URL that fsspec has a driver for, or a folder's real path."""
    text = os.fsdecode(value).removeprefix("file://").removeprefix("local://")
    if is_url(text):
        store_at(text)
        return text
    folder = os.path.expanduser(text)
    if not os.path.isdir(folder):
        raise errors.NotFoundError(f"the data directory {text!r} is not a folder; create it, or correct --data-dir")
    return os.path.realpath(folder)


@functools.lru_cache(maxsize=16)
def store_at(data_dir: str) -> Store:
    if is_url(data_dir):
        from farside.ops.files.url_store import UrlStore

        return UrlStore(data_dir)
    from farside.ops.files.folder_store import FolderStore

    return FolderStore(data_dir)
