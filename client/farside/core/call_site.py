"""Which line of the user's program issued an op. It is kept as code and an offset, and formatted on failure."""

from __future__ import annotations

import os
import sys
import warnings
from collections.abc import Callable
from types import CodeType, FrameType

_LIBRARY = os.path.dirname(os.path.dirname(__file__)) + os.sep
_TORCH_LAYER = os.path.join(_LIBRARY, "torch") + os.sep
_STANDARD = (os.path.dirname(os.__file__) + os.sep, "<frozen")


class _ByFile(dict[str, bool]):
    """A lookup costs a third of what `startswith` does, and this runs for several frames of each op."""

    def __init__(self, test: Callable[[str], bool]) -> None:
        self._test = test

    def __missing__(self, filename: str) -> bool:
        if len(self) > 4096:
            self.clear()
        return self.setdefault(filename, self._test(filename))


# The torch layer is left out, since it is called by torch and what is built on that, and seldom by the user.
_IN_LIBRARY = _ByFile(lambda file: file.startswith(_LIBRARY) and not file.startswith(_TORCH_LAYER))
_IN_TORCH_LAYER = _ByFile(lambda file: file.startswith(_TORCH_LAYER))
_INSTALLED = _ByFile(lambda file: file.startswith((_LIBRARY, *_STANDARD)) or f"-packages{os.sep}" in file)


def user_frame(frame: FrameType | None = None) -> FrameType:
    """The innermost frame outside this library, starting from `frame` or the caller."""
    frame = frame or sys._getframe(1)
    while _IN_LIBRARY[file := frame.f_code.co_filename] and (caller := frame.f_back) is not None:
        frame = caller
    return program_frame_from(frame) if _IN_TORCH_LAYER[file] else frame


def program_frame() -> FrameType:
    """The innermost frame outside the standard library and every installed package too, if there is one."""
    return program_frame_from(sys._getframe(1))


def program_frame_from(first: FrameType) -> FrameType:
    frame: FrameType | None = first
    while frame is not None:
        if not _INSTALLED[frame.f_code.co_filename]:
            return frame
        frame = frame.f_back
    while first.f_code.co_filename.startswith(_LIBRARY) and first.f_back is not None:
        first = first.f_back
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
