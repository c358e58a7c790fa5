"""A plug-in that lets a test see and hold a worker's reads, through files beside the data directory.

The worker notes the bytes that it reads of each file in a folder named `watched`. It waits with a file while there is
one of that name in `held`.
"""

import contextlib
import dataclasses
import io
import os
import time
from pathlib import Path

from farside.ops.files.folder_store import FolderStore

FARSIDE_PLUGIN_API = 1

_read = FolderStore.read


class Noting(io.RawIOBase):
    def __init__(self, stream, log, name):
        self._stream, self._log, self._name = stream, log, name
        self.seek, self.tell = stream.seek, stream.tell

    def readable(self):
        return True

    def seekable(self):
        return True

    def readinto(self, buffer):
        count = self._stream.readinto(buffer)
        with self._log.open("a") as log:
            log.write(f"{self._name} {count}\n")
        return count


@contextlib.contextmanager
def read(self, parts):
    with _read(self, parts) as file:
        if "watched" in parts:
            beside = Path(self._root).parent
            if (gate := beside / "held" / parts[-1]).exists():
                gate.with_suffix(".entered").touch()
                while gate.exists():
                    time.sleep(0.002)
            file = dataclasses.replace(file, stream=Noting(file.stream, beside / f"{os.getpid()}.reads", parts[-1]))
        yield file


FolderStore.read = read
