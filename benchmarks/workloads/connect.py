"""Connecting to 32 running workers, against connecting to 4."""

from __future__ import annotations

import os
import subprocess
import sys
import time
from collections.abc import Iterator

import farside as far
from benchmarks.job import Figure, Job
from benchmarks.peers.farside_peer import add_chain
from benchmarks.tools.timing import expect, in_turns, middle_turn, ratios, timed
from benchmarks.workloads.small_ops import check_chain

_FIRST_CONNECT = """
import sys, time
from farside import connect
began = time.perf_counter()
with connect(sys.argv[1:]) as context:
    print(time.perf_counter() - began, len(context.devices()))
"""


def connect(job: Job) -> Iterator[Figure]:
    most = job.size(32, 8)

    def measure(count: int) -> float:
        addresses = list(cluster.cluster["worker"].values())[:count]
        time.sleep(0.2)  # the workers finish with the last client
        seconds, context = timed(lambda: far.connect(addresses, token=cluster.token))
        with context:
            expect(len(context.devices()), count, "the number of devices")
            for device in context.devices():
                check_chain(1, add_chain(1, str(device)))
        return 1000 * seconds

    def measure_first(count: int) -> float:
        addresses = list(cluster.cluster["worker"].values())[:count]
        environment = {**os.environ, "FARSIDE_TOKEN": cluster.token}
        output = subprocess.check_output([sys.executable, "-c", _FIRST_CONNECT, *addresses], env=environment)
        seconds, devices = output.split()
        expect(int(devices), count, "the number of devices")
        return 1000 * float(seconds)

    with far.LocalCluster(most) as cluster:
        measure(most)
        few, many = in_turns(job.size(7, 1), lambda: measure(4), lambda: measure(most))
        first_few, first_many = in_turns(job.size(7, 1), lambda: measure_first(4), lambda: measure_first(most))
    note = middle_turn(first_many, first_few, "{:.0f} ms") + ", of which loading gRPC is a fixed part"
    yield Figure(
        f"A program's first connect: {most} workers against 4", "x", ratios(first_many, first_few), note, at_most=4
    )
    note = middle_turn(many, few, "{:.1f} ms") + ", in a client that has imported gRPC"
    yield Figure(f"A later connect: {most} workers against 4", "x", ratios(many, few), note, at_most=4)
