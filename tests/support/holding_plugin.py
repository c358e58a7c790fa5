"""Holds a worker before a step in its data directory, for as long as the file $HOLD has a pattern that matches it."""

import contextlib
import os
import re
import time
from pathlib import Path

from farside.ops.files.folder_store import FolderStore

FARSIDE_PLUGIN_API = 1

_HOLD = Path(os.environ["HOLD"])


def _holdable(method):
    def step(store, parts, *args):
        with contextlib.suppress(FileNotFoundError):
            while re.fullmatch(_HOLD.read_text(), f"{method.__name__} {'/'.join(parts)}"):
                _HOLD.with_suffix(".entered").touch()
                time.sleep(0.002)
        return method(store, parts, *args)

    return step


for _name in ("fetch", "move", "put"):
    setattr(FolderStore, _name, _holdable(getattr(FolderStore, _name)))
