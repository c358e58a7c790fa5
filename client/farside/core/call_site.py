"""Which line of the user's program issued an op. It is kept as code and an offset, and formatted on failure."""

from __future__ import annotations

import os
import sys
import warnings
from types import CodeType, FrameType

_LIBRARY = os.path.dirname(os.path.dirname(__file__)) + os.sep


class _InLibrary(dict[str, bool]):
    """By file name. A lookup costs a third of what `startswith` does, and this runs for several frames of each op."""

    def __missing__(self, filename: str) -> bool:
        if len(self) > 4096:
            self.clear()
        return self.setdefault(filename, filename.startswith(_LIBRARY))


_IN_LIBRARY = _InLibrary()


def user_frame(frame: FrameType | None = None) -> FrameType:
    """The innermost frame outside this library, starting from `frame` or the caller."""
    frame = frame or sys._getframe(1)
    while _IN_LIBRARY[frame.f_code.co_filename] and (caller := frame.f_back) is not None:
        frame = caller
    return frame


def program_frame() -> FrameType:
    """The innermost frame outside the standard library and every installed package too, if there is one."""
    first = user_frame()
    frame: FrameType | None = first
    standard = os.path.dirname(os.__file__) + os.sep
    while frame is not None:
        file = frame.f_code.co_filename
        if not (_IN_LIBRARY[file] or file.startswith((standard, "<frozen")) or f"-packages{os.sep}" in file):
            return frame
        frame = frame.f_back
    return first


def format_site(code: CodeType, offset: int) -> str:
    line = next((line for start, end, line in code.co_lines() if start <= offset < end), None)
    return f"{code.co_filename}:{line or code.co_firstlineno}"


def current_site() -> str:
    frame = user_frame()
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"


def warn(message: str, category: type[UserWarning] = UserWarning) -> None:
    """Give a warning at the user's line."""
    frame = user_frame()
    warnings.warn_explicit(
        message,
        category,
        frame.f_code.co_filename,
        frame.f_lineno,
        module=frame.f_globals.get("__name__", "<unknown>"),
        registry=frame.f_globals.setdefault("__warningregistry__", {}),
    )
