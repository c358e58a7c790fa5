"""A progress bar for transfers that take a while. It is drawn only on a terminal."""

from __future__ import annotations

import sys
import time

_QUIET_SECONDS = 1.5
_WIDTH = 24
_CLEAR_LINE = "\r\x1b[K"


class ProgressBar:
    """One line on standard error, which each call replaces in a single write.

    rich lays the line out, but its live display is not used: that hides the cursor and keeps state, which Ctrl-C could
    leave behind. Bars in several threads therefore take turns on the same line.
    """

    def __init__(self, label: str, nbytes: int) -> None:
        self._label = label
        self._nbytes = nbytes
        self._began = time.monotonic()
        self._drawn = False

    def show(self, moved: int) -> None:
        elapsed = time.monotonic() - self._began
        if elapsed < _QUIET_SECONDS or sys.stderr is None or not sys.stderr.isatty():
            return
        sizes = f"{moved >> 20:,}/{self._nbytes >> 20:,} MiB, {moved / elapsed / 2**20:,.0f} MiB/s"
        line = self._line(moved, sizes)
        self._drawn = True
        sys.stderr.write(_CLEAR_LINE + line)
        sys.stderr.flush()

    def erase(self) -> None:
        if self._drawn:
            sys.stderr.write(_CLEAR_LINE)
            sys.stderr.flush()

    def _line(self, moved: int, sizes: str) -> str:
        """In the terminal's colours and encoding, and never so wide that it wraps."""
        from rich import console, progress_bar, table  # slow to import, and most programs never draw a bar

        text = table.Column(no_wrap=True, overflow="crop")
        row = table.Table.grid(text, table.Column(), text.copy(), padding=(0, 1))
        row.add_row(self._label, progress_bar.ProgressBar(self._nbytes, moved, width=_WIDTH), sizes)
        terminal = console.Console(stderr=True, markup=False, force_jupyter=False)
        with terminal.capture() as captured:
            terminal.print(row)
        return captured.get().rstrip("\n")
