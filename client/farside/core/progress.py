"""A progress bar for transfers that take a while. It is drawn only on a terminal."""

from __future__ import annotations

import sys
import time

_QUIET_SECONDS = 1.5
_WIDTH = 24


class ProgressBar:
    def __init__(self, label: str, nbytes: int) -> None:
        self._label = label
        self._nbytes = nbytes
        self._began = time.monotonic()
        self._drawn = False

    def show(self, moved: int) -> None:
        elapsed = time.monotonic() - self._began
        if elapsed < _QUIET_SECONDS or sys.stderr is None or not sys.stderr.isatty():
            return
        filled = _WIDTH * moved // self._nbytes
        sizes = f"{moved >> 20:,}/{self._nbytes >> 20:,} MiB, {moved / elapsed / 2**20:,.0f} MiB/s"
        self._drawn = True
        sys.stderr.write(f"\r\x1b[K{self._label} [{'#' * filled:<{_WIDTH}}] {sizes}")
        sys.stderr.flush()

    def erase(self) -> None:
        if self._drawn:
            sys.stderr.write("\r\x1b[K")
            sys.stderr.flush()
