"""`numpy.lib`. All but `stride_tricks` is NumPy's own."""

from typing import Any

import numpy as np

from farside.numpy.lib import stride_tricks

__all__ = ["stride_tricks"]


def __getattr__(name: str) -> Any:
    if name not in np.lib.__all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(np.lib, name)
