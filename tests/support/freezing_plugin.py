"""Freezes a worker just before a chosen step in the file system, counted from when a file gives its number."""

import os
import signal
import threading
from pathlib import Path

FARSIDE_PLUGIN_API = 1

_COUNTDOWN = Path(os.environ["COUNTDOWN"])


def _counted(function):
    def step(*args, **kwargs):
        left = int(_COUNTDOWN.read_text())
        _COUNTDOWN.write_text(str(left - 1))
        if left == 1:
            signal.pthread_kill(threading.get_ident(), signal.SIGSTOP)
        return function(*args, **kwargs)

    return step


for _name in ("listdir", "mkdir", "fsync", "link", "replace", "unlink", "rmdir"):
    setattr(os, _name, _counted(getattr(os, _name)))
