"""A progress bar for work that takes a while. It is drawn only on a terminal or in a notebook."""

from __future__ import annotations

import html
import sys
import time
from typing import Any

_QUIET_SECONDS = 1.5
_WIDTH = 24
_CLEAR_LINE = "\r\x1b[K"


def in_notebook() -> bool:
    return "IPython.display" in sys.modules and hasattr(sys.modules["IPython"].get_ipython(), "kernel")


class ProgressBar:
    """One line on standard error, which each call replaces in a single write.

    rich lays the line out, but its live display is not used: that hides the cursor and keeps state, which Ctrl-C could
    leave behind. Bars in several threads therefore take turns on the same line.
    """

    def __init__(self, label: str, nbytes: int, unit: str = "") -> None:
        self.label = label
        self._nbytes = nbytes
        self._unit = unit  # of what is counted in place of bytes
        self._began = time.monotonic()
        self._drawn = False
        self._display: Any = None  # in a notebook

    def is_due(self) -> bool:
        visible = in_notebook() or (sys.stderr is not None and sys.stderr.isatty())
        return visible and time.monotonic() - self._began >= _QUIET_SECONDS

    def show(self, moved: int, *, timed: bool = False) -> None:
        if not self.is_due():
            return
        elapsed = time.monotonic() - self._began
        sizes = f"{moved >> 20:,}/{self._nbytes >> 20:,} MiB, {moved / elapsed / 2**20:,.0f} MiB/s"
        if self._unit:
            sizes = f"{moved:,}/{self._nbytes:,} {self._unit}" + (f", {elapsed:,.0f} s" if timed else "")
        if in_notebook():
            bar = f'<progress value="{moved}" max="{self._nbytes}"></progress>'
            self._publish(f"{self.label} {sizes}", f"{html.escape(self.label)} {bar} {sizes}")
            return
        line = self._line(moved, sizes)
        self._drawn = True
        sys.stderr.write(_CLEAR_LINE + line)
        sys.stderr.flush()

    def _publish(self, text: str, markup: str) -> None:
        data = {"text/plain": text, "text/html": markup}
        if self._display is None:
            self._display = sys.modules["IPython.display"].display(data, raw=True, display_id=True)
        else:
            self._display.update(data, raw=True)

    def erase(self) -> None:
        if self._display is not None:
            self._publish("", "")
        if self._drawn:
            sys.stderr.write(_CLEAR_LINE)
            sys.stderr.flush()

    def _line(self, moved: int, sizes: str) -> str:
        """In the terminal's colours and encoding, and never so wide that it wraps."""
        from rich import console, progress_bar, table  # slow to import, and most programs never draw a bar

        text = table.Column(no_wrap=True, overflow="crop")
        row = table.Table.grid(text, table.Column(), text.copy(), padding=(0, 1))
        row.add_row(self.label, progress_bar.ProgressBar(self._nbytes, moved, width=_WIDTH), sizes)
        terminal = console.Console(stderr=True, markup=False, force_jupyter=False)
        with terminal.capture() as captured:
            terminal.print(row)
        return captured.get().rstrip("\n")
