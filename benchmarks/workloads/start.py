"""From `python` to a first remote result, and the size of the workers when they then sit idle.

Run as a module, this is the program that is timed.
"""

from __future__ import annotations

import json
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from benchmarks.job import Figure, Job

_MARK = "reported:"  # some peers print to standard output too


def start(job: Job) -> Iterator[Figure]:
    from benchmarks.job import Figure
    from benchmarks.peers import STEP
    from benchmarks.tools.timing import expect

    times, sizes = [], []
    for _ in range(job.size(3, 1)):
        began = time.monotonic()
        run = subprocess.run([sys.executable, "-m", __name__, job.peer], stdout=subprocess.PIPE, text=True, check=True)
        ended, result, size = json.loads(run.stdout.partition(_MARK)[2].splitlines()[0])
        expect(result, STEP, "the first result")
        times.append(ended - began)
        sizes.append(size)
    yield Figure("start", "s", times)
    yield Figure("idle worker", "MiB", sizes, at_most=75 if job.peer == "farside" else None)


def _first_result(name: str) -> None:
    from benchmarks import peers
    from benchmarks.tools.memory import resident

    with peers.start(name) as peer:
        result = next(iter(peer.chains().values()))(1)
        ended = time.monotonic()  # on Linux, one clock for all processes
        pids = peer.worker_pids()
        time.sleep(0.5)
        print(_MARK, json.dumps([ended, result.tolist(), max(map(resident, pids))]), flush=True)
    os._exit(0)  # TensorFlow's exit waits for its dead workers


if __name__ == "__main__":
    _first_result(sys.argv[1])
