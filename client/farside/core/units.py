"""Sizes and times for people to read."""

from __future__ import annotations


def _figures(value: float) -> str:
    return f"{value:,.0f}" if value >= 99.95 else f"{value:.3g}"


def format_bytes(nbytes: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if nbytes < 1024:
            return f"{_figures(nbytes)} {unit}"
        nbytes /= 1024
    return f"{_figures(nbytes)} TiB"


def format_seconds(seconds: float) -> str:
    for unit, scale in (("s", 1.0), ("ms", 1e3)):
        if seconds * scale >= 1:
            return f"{_figures(seconds * scale)} {unit}"
    return f"{_figures(round(seconds * 1e6, 2))} us"
