"""Resident sizes of processes, in MiB, as Linux counts them."""

from __future__ import annotations

from pathlib import Path

MIB = 1 << 20
GIB = 1 << 30


def resident(pid: int) -> float:
    return _status(pid, "VmRSS:")


def peak(pid: int) -> float:
    """The kernel's own high-water mark, which misses no short spike."""
    return _status(pid, "VmHWM:")


def reset_peak(pid: int) -> None:
    Path(f"/proc/{pid}/clear_refs").write_text("5")


def _status(pid: int, field: str) -> float:
    words = Path(f"/proc/{pid}/status").read_text().split()
    return int(words[words.index(field) + 1]) / 1024
