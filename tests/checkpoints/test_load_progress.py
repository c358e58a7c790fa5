"""The progress bar of a load, on a terminal."""

import contextlib
import os
import pty
import re

import numpy as np
import pytest
import zarr
from support.harness import eventually, in_thread

import farside as far
from farside.core import progress


@pytest.mark.thorough
def test_the_bar_adds_up_what_the_workers_have_read_and_is_erased(held, monkeypatch):
    monkeypatch.setattr(progress, "_QUIET_SECONDS", 0)
    for name, value in {"TERM": "xterm", "NO_COLOR": "1", "COLUMNS": "80"}.items():
        monkeypatch.setenv(name, value)
    zarr.create_array(held.folder / "x", data=np.ones(24 << 20, np.uint8), chunks=(4 << 20,))
    mesh, seen, (keyboard, screen) = far.Mesh(), bytearray(), pty.openpty()
    os.set_blocking(keyboard, False)

    def shows(pattern):
        with contextlib.suppress(BlockingIOError):
            seen.extend(os.read(keyboard, 65536))
        return re.search(pattern.encode(), seen)

    with open(keyboard), open(screen, "w") as stderr, contextlib.redirect_stderr(stderr):
        with held.holding(1, "fetch x/c/3"), held.holding(2, "fetch x/c/4"):  # its second chunk, and its first
            loading = in_thread(lambda: far.load("x", device=mesh))
            eventually(lambda: shows(r"load (━)+.* 12/24 MiB"), lambda: bytes(seen))
            assert max(map(int, re.findall(rb"(\d+)/24", seen))) == 12
        assert far.all(loading.result() == 1)
        eventually(lambda: shows(r"MiB/s\r\x1b\[K$"), lambda: bytes(seen))
