"""The Farside worker. `Server` runs one inside the calling process; `farside worker` runs one as a daemon."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from farside_server.server import Server

__all__ = ["Server"]


def __getattr__(name: str) -> Any:
    # Lazy, so that the command line can size the BLAS pool before NumPy is imported.
    if name == "Server":
        from farside_server.server import Server

        return Server
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
