"""What a group of ops is given to run with."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from farside.core.dtypes import Array


class Means(NamedTuple):
    allocate: Callable[[Any, Any], Array] = np.empty
    check_cancelled: Callable[[], None] = lambda: None
    timed: bool = False  # Each node is to count the seconds that its kernel takes.
    threads: int = 1
    reserve: Callable[[int], None] = lambda nbytes: None  # for large scratch buffers
