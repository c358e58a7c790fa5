"""What a worker needs of its operating system. It imports NumPy only to refuse, so the command line can ask early."""

from __future__ import annotations

import os

POSIX = hasattr(os, "killpg")


def check_can_serve() -> None:
    """Raise unless a worker can run on this machine."""
    if not POSIX:
        from farside.core.errors import FailedPreconditionError

        raise FailedPreconditionError(
            "a Farside worker needs a POSIX system, and Windows can only be a client; run the workers on Linux or "
            "under WSL, and give their addresses to connect()"
        )
