"""The client's side of insight.proto's queries, and the metrics that one of them gives."""

from __future__ import annotations

from farside.core.waiting import Deadline
from farside.core.wire.codec import decode_failure
from farside.runtime.workers.worker import RemoteWorker
from farside_protos import insight_pb2 as pb
from farside_protos.worker_pb2 import Query

_ESCAPES = str.maketrans({"\\": r"\\", "\n": r"\n", '"': r"\""})


def ask_insight(worker: RemoteWorker, kind: pb.InsightRequest.Kind, deadline: Deadline) -> pb.InsightReply:
    payload = worker.query(Query.INSIGHT, deadline, pb.InsightRequest(kind=kind).SerializeToString()).payload
    reply = pb.InsightReply.FromString(payload)
    if reply.HasField("failure"):
        error = decode_failure(reply.failure)
        raise type(error)(f"{worker.task}: {error.message}")
    return reply


def tell_insight(worker: RemoteWorker, kind: pb.InsightRequest.Kind) -> None:
    """Send a request and await no reply. A worker that is out of touch gets it when the session resumes."""
    worker.session.queries.append(Query(kind=Query.INSIGHT, payload=pb.InsightRequest(kind=kind).SerializeToString()))
    worker.hurry()


def _key(name: str, labels: dict[str, str]) -> str:
    """A series as Prometheus's text spells it."""
    pairs = ",".join(f'{label}="{value.translate(_ESCAPES)}"' for label, value in labels.items())
    return f"{name}{{{pairs}}}" if pairs else name


class Metrics(dict[str, float]):
    """The value of each series, under a key such as `farside_ops_total{op="add"}`. `str` gives Prometheus's text."""

    def __init__(self, text: str) -> None:
        from prometheus_client.parser import text_string_to_metric_families

        for family in text_string_to_metric_families(text):
            self.update({_key(sample.name, sample.labels): float(sample.value) for sample in family.samples})
        self._text = text

    def __str__(self) -> str:
        return self._text


def worker_metrics(worker: RemoteWorker, deadline: Deadline) -> Metrics:
    return Metrics(ask_insight(worker, pb.InsightRequest.METRICS, deadline).metrics)


def own_metrics() -> Metrics:
    from prometheus_client import generate_latest

    return Metrics(generate_latest().decode())
