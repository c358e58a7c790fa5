"""A worker's metrics. They are read from its accounts when someone asks, and so cost nothing until then."""

from __future__ import annotations

from collections.abc import Iterator

from prometheus_client import REGISTRY, CollectorRegistry, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from farside.core.worker_metrics import COUNTERS, GAUGES
from farside_server.sessions.worker import Worker


class _WorkerCollector(Collector):
    def __init__(self, worker: Worker) -> None:
        self._worker = worker

    def collect(self) -> Iterator[Metric]:
        worker = self._worker
        totals, status = worker.totals(), worker.status()
        served, peer = worker.served_traffic.read(), worker.peer_traffic.read()
        for name, counts in (("farside_ops", totals.ops), ("farside_op_failures", totals.failures)):
            family = CounterMetricFamily(name, COUNTERS[name], labels=["op"])
            for op, count in sorted(counts.items()):
                family.add_metric([op], count)
            yield family
        values = {
            "farside_ops_discarded": totals.discards,
            "farside_kernel_seconds": totals.kernel_seconds,
            "farside_sent_bytes": served.bytes_sent + peer.bytes_sent,
            "farside_received_bytes": served.bytes_received + peer.bytes_received,
            "farside_peer_sent_bytes": peer.bytes_sent,
            "farside_queue_depth": totals.queue_depth,
            "farside_live_tensors": status.live_tensors,
            "farside_memory_bytes": status.live_bytes,
            "farside_memory_limit_bytes": status.memory_limit,
            "farside_clients": status.clients,
        }
        for name, value in values.items():
            if name in COUNTERS:
                yield CounterMetricFamily(name, COUNTERS[name], value)
            else:
                yield GaugeMetricFamily(name, GAUGES[name], value)
        yield from REGISTRY.collect()  # the process's own, and those of `farside.monitoring`


def exposition(worker: Worker) -> bytes:
    """All metrics in Prometheus's text format. Raises what a plug-in's collector raises."""
    registry = CollectorRegistry()
    registry.register(_WorkerCollector(worker))
    return generate_latest(registry)
