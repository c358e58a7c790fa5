"""Counters, gauges and histograms for plug-ins and programs.

Each is prometheus-client's own object, in its default registry. One that a plug-in makes on a worker appears at that
worker's `--metrics-port` and in `Context.metrics(task)`. Asking again for the same metric gives the same object.
"""

from __future__ import annotations

import itertools
import math
import re
import threading
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from farside.core import worker_metrics
from farside.core.errors import AlreadyExistsError, InvalidArgumentError

if TYPE_CHECKING:
    from prometheus_client import Counter, Gauge, Histogram

__all__ = ["counter", "gauge", "histogram"]

_NAME = re.compile(r"(?!__)[A-Za-z_][A-Za-z0-9_]*")
_lock = threading.Lock()
_made: dict[str, tuple[str, Any]] = {}  # by name: its definition in words, and the metric


def counter(name: str, description: str = "", labels: str | Iterable[str] = ()) -> Counter:
    """A number that only rises, with `.inc(amount=1)`. With labels, first choose a series: `.labels(kind="a")`."""
    metric: Counter = _define("Counter", name, description, labels)
    return metric


def gauge(name: str, description: str = "", labels: str | Iterable[str] = ()) -> Gauge:
    """A number that rises and falls, with `.set(value)`, `.inc()` and `.dec()`."""
    metric: Gauge = _define("Gauge", name, description, labels)
    return metric


def histogram(
    name: str, description: str = "", labels: str | Iterable[str] = (), *, buckets: Iterable[float] | None = None
) -> Histogram:
    """A distribution, with `.observe(value)` and `.time()`.

    `buckets` are rising upper bounds, to which infinity is added. By default they suit times from 5 ms to 10 s.
    """
    options = {} if buckets is None else {"buckets": _bounds(buckets)}
    metric: Histogram = _define("Histogram", name, description, labels, **options)
    return metric


def _bounds(buckets: Iterable[float]) -> tuple[float, ...]:
    try:
        bounds = [] if isinstance(buckets, str | bytes) else [float(bound) for bound in buckets]
    except (TypeError, ValueError):
        bounds = []
    if bounds[-1:] != [math.inf]:
        bounds.append(math.inf)
    if len(bounds) < 2 or not all(low < high for low, high in itertools.pairwise(bounds)):
        raise InvalidArgumentError(f"buckets are upper bounds that rise, such as [0.1, 1, 10], not {buckets!r:.80}")
    return tuple(bounds)


def _check_name(what: str, name: object) -> None:
    if not isinstance(name, str) or not _NAME.fullmatch(name):
        raise InvalidArgumentError(
            f"{name!r:.80} cannot name a {what}; use letters, digits and underscores, and start with a letter"
        )


def _define(kind: str, name: str, description: str, labels: str | Iterable[str], **options: Any) -> Any:
    import prometheus_client

    _check_name("metric", name)
    if not isinstance(description, str):
        raise InvalidArgumentError(f"the description of {name} is {description!r:.80}; give text, and labels= after it")
    names = tuple(labels) if isinstance(labels, Iterable) and not isinstance(labels, str) else (labels,)
    for label in names:
        _check_name("label", label)
    if len(set(names)) < len(names):
        raise InvalidArgumentError(f"the labels of {name} are {list(names)}; give each only once")
    stem = name.removesuffix("_total")
    if stem in worker_metrics.COUNTERS or stem in worker_metrics.GAUGES:
        raise AlreadyExistsError(f"every worker has a metric called {name} already; choose another name")
    key = stem if kind == "Counter" else name
    definition = f"a {kind.lower()} with labels {list(names)}" + "".join(f" and {k} {v}" for k, v in options.items())
    with _lock:
        if key not in _made:
            try:
                metric = getattr(prometheus_client, kind)(name, description, names, registry=None, **options)
            except ValueError as error:
                raise InvalidArgumentError(f"cannot make the metric {name}: {error}") from None
            try:
                prometheus_client.REGISTRY.register(metric)
            except ValueError:
                raise AlreadyExistsError(f"{name} clashes with a metric that exists; choose another name") from None
            _made[key] = (definition, metric)
        earlier, metric = _made[key]
    if earlier != definition:
        raise AlreadyExistsError(f"{name} is {earlier} already, so it cannot be {definition}; choose another name")
    return metric
