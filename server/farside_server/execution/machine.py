"""The memory that the machine and this process's cgroups can still give, whatever the worker's own limit says.

The kernel counts a page only once it is written to, so workers that allocate at the same moment would each find the
same memory free. A worker therefore publishes a claim, the bytes that it has allocated and not yet touched, before it
reads the claims of the others. A claim is the name of a Unix socket that accepts nothing, so it ends with its process.
"""

from __future__ import annotations

import contextlib
import os
import re
import secrets
import socket
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from farside.core import cgroups
from farside.core.wire.protocol import MIB
from farside_server.execution.heap import resident

MEMINFO = Path("/proc/meminfo")

_DEFAULT_SHARE = 0.75  # the rest is for kernels' temporaries, buffers and the system
_MAX_MARGIN = 512 * MIB
_CLAIM = re.compile(r"@farside-claim-(\w+)-(\d+)-([\d,]+)")
_MAX_CLAIMED_POOLS = 5  # as many as a socket's name has room for
# The files that hold a cgroup's limit and its usage, and the prefix of its totals in memory.stat, for each version.
_CGROUP_FILES = (("memory.max", "memory.current", ""), ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"))


@dataclass(frozen=True)
class Pool:
    """Memory that several processes draw on."""

    name: str
    key: str  # the same in each of those processes
    size: int
    available: int

    @property
    def margin(self) -> int:
        """What tensors must leave free, for the system and for what the worker does not count."""
        return min(self.size // 16, _MAX_MARGIN)


def _fields(path: Path) -> dict[str, int]:
    return {name: int(value) for name, value in re.findall(r"^(\w+):? +(\d+)", path.read_text(), re.MULTILINE)}


def _physical() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def _limited_cgroups() -> Iterator[tuple[Path, int, str, str]]:
    for folder in cgroups.folders("memory"):
        for limit_file, usage_file, prefix in _CGROUP_FILES:
            with contextlib.suppress(OSError, ValueError):  # "max" is no limit
                if (limit := int((folder / limit_file).read_text())) < _physical():
                    yield folder, limit, usage_file, prefix


def default_limit() -> int:
    return int(min([_physical(), *[limit for _, limit, *_ in _limited_cgroups()]]) * _DEFAULT_SHARE)


def pools() -> list[Pool]:
    """Empty on a system that does not say. The page cache counts as available, since the kernel gives it up."""
    found = []
    with contextlib.suppress(OSError, KeyError):
        kibibytes = _fields(MEMINFO)
        found.append(Pool("the machine", "0", kibibytes["MemTotal"] << 10, kibibytes["MemAvailable"] << 10))
    for folder, limit, usage_file, prefix in _limited_cgroups():
        with contextlib.suppress(OSError, KeyError, ValueError):
            stat, usage = _fields(folder / "memory.stat"), int((folder / usage_file).read_text())
            cache = stat[f"{prefix}active_file"] + stat[f"{prefix}inactive_file"]
            found.append(Pool("the worker's cgroup", str(folder.stat().st_ino), limit, limit - usage + cache))
    return found


@dataclass(frozen=True)
class Room:
    """What would be left of the tightest pool."""

    pool: Pool
    spare: int  # beyond its margin; negative if that is eaten into
    contested: int  # how much of it other workers have claimed


class Machine:
    """Not for two threads at once."""

    def __init__(self) -> None:
        self._name = secrets.token_hex(4)
        self._claim: socket.socket | None = None
        self._pools = pools()

    @property
    def claiming(self) -> bool:
        return self._claim is not None

    def claim(self, counted: int, wanted: int = 0) -> Room | None:
        """Claim what is untouched of the `counted` bytes, and `wanted` more. Gives the room that this would leave."""
        ours = max(0, counted - (resident() or counted)) + wanted
        stale, self._claim = self._claim, None
        if any(ours > pool.margin // 4 for pool in self._pools):
            keys = ",".join(pool.key for pool in self._pools[:_MAX_CLAIMED_POOLS])
            with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX) as claim:
                claim.bind(f"\0farside-claim-{self._name}{secrets.token_hex(2)}-{ours}-{keys}")
                self._claim = claim.dup()
        if stale is not None:
            stale.close()
        theirs = self._claims_of_others()
        self._pools, rooms = pools(), []  # read last, so that they show what a claim that has just ended was for
        for pool in self._pools:
            contested = sum(nbytes for nbytes, keys in theirs if pool.key in keys)
            rooms.append(Room(pool, pool.available - pool.margin - ours - contested, contested))
        return min(rooms, key=lambda room: room.spare, default=None)

    def _claims_of_others(self) -> list[tuple[int, list[str]]]:
        with contextlib.suppress(OSError):
            claims = _CLAIM.findall(Path("/proc/net/unix").read_text(errors="replace"))
            return [(int(nbytes), keys.split(",")) for name, nbytes, keys in claims if not name.startswith(self._name)]
        return []
