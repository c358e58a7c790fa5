"""`numpy.testing`, whose assertions are given NumPy's arrays, since some take any other for a single value."""

from __future__ import annotations

import functools
from typing import Any

import numpy.testing

from farside.numpy.conversion import downloaded

__all__ = numpy.testing.__all__


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    theirs = getattr(numpy.testing, name)
    if not name.endswith(("equal", "allclose", "less", "ulp")):
        return theirs

    @functools.wraps(theirs)
    def check(*args: Any, **kwargs: Any) -> Any:
        args, kwargs = downloaded((args, kwargs), name)
        return theirs(*args, **kwargs)

    return check
