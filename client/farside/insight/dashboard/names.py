"""Short names for tasks, devices and lines of source."""

from __future__ import annotations

import functools
import itertools
import linecache
import os
import re
import sys
import threading
from types import CodeType
from typing import Any

from farside.core.call_site import format_site
from farside.insight.dashboard.records import Cursor

_NAME = re.compile(r"/job:([^/]*)(?:/replica:\d+)?/task:(\d+)(?:/device:(.*))?")
_MAX_SITES = 4096
_MAX_TEXT = 200
_sites: dict[tuple[int, int], tuple[CodeType, str]] = {}  # by id: equal code objects can be from different files


@functools.lru_cache(maxsize=8192)
def short(name: str) -> str:
    """Such as "worker 0" for a task, and "worker 0 CPU:0" for a device."""
    return " ".join(filter(None, found.groups())) if (found := _NAME.fullmatch(name)) else name


def site_of(code: CodeType, offset: int) -> str:
    if (known := _sites.get((id(code), offset))) is None:
        if len(_sites) >= _MAX_SITES:
            _sites.clear()
        known = _sites[id(code), offset] = code, format_site(code, offset)
    return known[1]


class Lines:
    """Numbers the lines that a page is told of, so that each is described once. The number of no line is 0."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._numbers: dict[tuple[str, bool], int] = {}

    def number(self, site: str | None, *, name: bool = False) -> int:
        """A `name` stands in place of a line, and is never taken for a file's."""
        with self._lock:
            return self._numbers.setdefault((site, name), len(self._numbers) + 1) if site else 0

    def unread(self, cursor: Cursor) -> dict[int, dict[str, str]]:
        with self._lock:
            new = list(itertools.islice(self._numbers.items(), cursor.get(self, 0), None))
            cursor[self] = len(self._numbers)
        return {number: _describe(*key) for key, number in new}


def _describe(site: str, name: bool) -> dict[str, str]:
    file, _, line = site.rpartition(":")
    if name or not line.isdecimal():
        return {"label": site, "path": site, "text": ""}
    if file == threading.__file__:  # A thread of the library, such as a pool's, has no line of the user's.
        return _describe("in the background", name=True)
    label = f"{cell} line {line}" if (cell := _cell(file)) else f"{os.path.basename(file)}:{line}"
    return {"label": label, "path": site, "text": linecache.getline(file, int(line)).strip()[:_MAX_TEXT]}


def _cell(file: str) -> str | None:
    """Such as "In[3]", if IPython made up this file name for a cell."""
    shell: Any = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
    name = getattr(getattr(shell, "compile", None), "format_code_name", lambda file: None)(file)
    return str(name[1]) if name else None
