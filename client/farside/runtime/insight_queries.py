"""The client's side of insight.proto's queries, and the metrics that one of them gives."""

from __future__ import annotations

from farside.core.waiting import Deadline
from farside.core.wire.codec import decode_failure
from farside.runtime.link import Link
from farside_protos import insight_pb2 as pb
from farside_protos.worker_pb2 import Query


def ask(link: Link, kind: pb.InsightRequest.Kind, deadline: Deadline) -> pb.InsightReply:
    payload = link.query(Query.INSIGHT, deadline, pb.InsightRequest(kind=kind).SerializeToString()).payload
    reply = pb.InsightReply.FromString(payload)
    if reply.HasField("failure"):
        error = decode_failure(reply.failure)
        raise type(error)(f"{link.task}: {error.message}")
    return reply


def tell(link: Link, kind: pb.InsightRequest.Kind) -> None:
    """Send a request and await no reply. A worker that is out of touch gets it when the session resumes."""
    link.session.queries.append(Query(kind=Query.INSIGHT, payload=pb.InsightRequest(kind=kind).SerializeToString()))
    link.hurry()


class Metrics(dict[str, float]):
    """The value of each series, under a key such as `farside_ops_total{op="add"}`. `str` gives Prometheus's text."""

    def __init__(self, text: str) -> None:
        for line in text.split("\n"):
            if line and not line.startswith("#"):
                head, brace, tail = line.rpartition("}")
                name, value, *_ = tail.split(" ")  # a timestamp may follow
                self[head + brace + name] = float(value)
        self._text = text

    def __str__(self) -> str:
        return self._text


def worker_metrics(link: Link, deadline: Deadline) -> Metrics:
    return Metrics(ask(link, pb.InsightRequest.METRICS, deadline).metrics)


def own_metrics() -> Metrics:
    from prometheus_client import generate_latest

    return Metrics(generate_latest().decode())
