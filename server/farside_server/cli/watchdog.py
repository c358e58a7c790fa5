"""Kills a worker that was told to stop but cannot, because a kernel holds the GIL.

Run as `watchdog.py PID SECONDS [LIFELINE]`. The last is the descriptor of a launched worker's own standard input.

Python's C-level signal handler needs no GIL to write each signal's number to the wake-up descriptor, which the worker
has connected to this process's standard input. The input ends when the worker does.
"""

import os
import select
import signal
import sys


def watch(worker: int, patience: float, lifeline: list[int]) -> None:
    """Return when `worker` has ended, or kill it `patience` seconds after SIGTERM, SIGINT or its lifeline's end."""
    number = b"\0"
    while number and number[0] not in (signal.SIGTERM, signal.SIGINT):
        if 0 not in select.select([0, *lifeline], [], [])[0]:
            break  # nothing follows the token on the lifeline, so this is its end
        number = os.read(0, 1)
    for _ in range(round(patience * 10)):
        if not number or os.getppid() != worker:
            return
        if select.select([0], [], [], 0.1)[0]:
            number = os.read(0, 4096)
    if os.getppid() == worker:
        os.kill(worker, signal.SIGKILL)
        print("farside worker: killed, since a kernel held the GIL past the drain timeout", file=sys.stderr)


if __name__ == "__main__":
    watch(int(sys.argv[1]), float(sys.argv[2]), [int(word) for word in sys.argv[3:]])
