"""How many cores this process can keep busy."""

from __future__ import annotations

import contextlib
import functools
import math
import os

from farside.core import cgroups

_QUOTA_FILES = (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"])  # under cgroup v2 and v1


def visible_cores() -> int:
    """The cores that it may run on, which is all that BLAS libraries and torch look at."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def usable_cores() -> int:
    """The visible cores, or the least CPU quota of its cgroups, rounded up, if that is fewer."""
    cores = visible_cores()
    for folder in cgroups.folders("cpu"):
        for files in _QUOTA_FILES:
            with contextlib.suppress(OSError, ValueError):  # "max", like -1, means that there is no quota
                quota, period = (int(word) for file in files for word in (folder / file).read_text().split())
                if quota > 0:
                    cores = min(cores, math.ceil(quota / period))
    return cores


@functools.cache
def default_threads() -> int:
    """The usable cores, or fewer if a variable holds a BLAS library to fewer."""
    limits = (os.environ.get(name, "") for name in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"))
    return min([usable_cores(), *(int(limit) for limit in limits if limit.isdecimal() and int(limit) > 0)])
