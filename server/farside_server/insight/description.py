"""What a worker says about itself to `farside status` and to dashboards."""

from __future__ import annotations

import time

import farside
from farside.core.wire import protocol
from farside_protos import insight_pb2 as pb
from farside_protos.worker_pb2 import Welcome
from farside_server.sessions.worker import Worker


def describe(worker: Worker) -> pb.Description:
    config, totals = worker.config, worker.totals()
    served, peer = worker.served_traffic.read(), worker.peer_traffic.read()
    return pb.Description(
        version=farside.__version__,
        protocol=protocol.VERSION,
        job=config.job,
        task=config.task,
        draining=worker.draining.is_set(),
        devices=[Welcome.Device(kind=device.kind, index=device.index) for device in worker.devices],
        status=worker.status(),
        queue_depth=totals.queue_depth,
        bytes_sent=served.bytes_sent + peer.bytes_sent,
        bytes_received=served.bytes_received + peer.bytes_received,
        paths=[pb.Path(other=other, name=name, reason=reason) for other, (name, reason) in worker.paths().items()],
        delivered=worker.peer_traffic.by_task(),
        ops=totals.ops,
        failures=totals.failures,
        discards=totals.discards,
        clock=time.perf_counter(),
    )
