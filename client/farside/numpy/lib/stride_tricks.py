"""`numpy.lib.stride_tricks`."""

from typing import Any, NoReturn

from farside.core.errors import UnimplementedError
from farside.numpy.shapes import sliding_window_view

__all__ = ["as_strided", "sliding_window_view"]


def as_strided(*args: Any, **kwargs: Any) -> NoReturn:
    raise UnimplementedError(
        "as_strided reads raw memory, which an array on a device does not show; use sliding_window_view or broadcast_to"
    )
