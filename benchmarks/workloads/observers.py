"""What metrics, the profiler and the dashboard cost the add chain.

The counters and the profiler's hooks have no switch, so they are in both sides of each comparison.
"""

from __future__ import annotations

import contextlib
import functools
import http.client
import itertools
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import farside as far
from benchmarks.job import Figure, Job
from benchmarks.peers.farside_peer import add_chain
from benchmarks.tools.children import daemon
from benchmarks.tools.ports import free_addresses, port_of
from benchmarks.tools.timing import Loop, in_turns, middle_turn, ratios
from benchmarks.workloads.small_ops import check_chain

_SCRAPE_SECONDS = 0.5


def observers(job: Job) -> Iterator[Figure]:
    (metrics,) = free_addresses(1)
    with (
        daemon("127.0.0.1:0") as plain,
        daemon("127.0.0.1:0", "--metrics-port", str(port_of(metrics))) as scraped,
        daemon("127.0.0.1:0") as profiled,
    ):
        rate = functools.partial(_rate, count=job.size(150_000, 20_000))
        samples = in_turns(
            job.size(25, 1),
            lambda: rate(plain.address),
            lambda: _while_scraping(metrics, lambda: rate(scraped.address)),
            lambda: rate(profiled.address, profile_first=True),
        )
    baseline, *observed = samples
    for name, rates in zip(("metrics, scraped twice a second", "an idle profiler"), observed, strict=True):
        costs = [100 * (1 - ratio) for ratio in ratios(rates, baseline)]
        note = middle_turn(rates, baseline, "{:,.0f} ops/s")
        yield Figure(f"Add chain's rate lost to {name}", "%", costs, note, at_most=5)
    yield _dashboard(job)


def _dashboard(job: Job) -> Figure:
    """Each chain lasts for seconds, so that it meets all that a dashboard does only now and then."""
    chain = Loop(add_chain, check_chain)
    with daemon("127.0.0.1:0") as worker, far.connect(worker.address) as context:
        count, url = chain.count_for(job.size(3, 1)), context.dashboard().url
        rate = functools.partial(chain.rate, count)
        baseline, rates = in_turns(job.size(21, 1), rate, lambda: _with_a_page_open(url, rate))
    costs = [100 * (1 - ratio) for ratio in ratios(rates, baseline)]
    note = middle_turn(rates, baseline, "{:,.0f} ops/s")
    return Figure("Add chain's rate lost to an open dashboard", "%", costs, note, at_most=10)


def _with_a_page_open(url: str, measure: Callable[[], float]) -> float:
    """It takes the messages as a browser does, but draws nothing."""
    parts, done = urlsplit(url), threading.Event()
    with contextlib.closing(http.client.HTTPConnection(parts.netloc, timeout=10)) as connection:
        connection.request("GET", f"/events?{parts.query}")
        with connection.getresponse() as stream, ThreadPoolExecutor() as pool:
            stream.readline()
            reading = pool.submit(lambda: b"".join(itertools.takewhile(lambda _: not done.is_set(), stream)))
            try:
                result = measure()
            finally:
                done.set()
    if b'"add"' not in reading.result():
        raise AssertionError("the dashboard does not show the adds")
    return result


def _rate(address: str, count: int, profile_first: bool = False) -> float:
    chain = Loop(add_chain, check_chain)
    with far.connect(address):
        with far.profile() if profile_first else contextlib.nullcontext():
            chain.rate(1000)
        return chain.rate(count)


def _while_scraping(address: str, measure: Callable[[], float]) -> float:
    done = threading.Event()

    def scrape() -> str:
        while True:
            last = done.wait(_SCRAPE_SECONDS)
            with contextlib.closing(http.client.HTTPConnection(address, timeout=10)) as connection:
                connection.request("GET", "/metrics")
                page = connection.getresponse().read().decode()
            if last:
                return page

    with ThreadPoolExecutor() as pool:
        scraping = pool.submit(scrape)
        try:
            result = measure()
        finally:
            done.set()
    if 'op="add"' not in scraping.result():
        raise AssertionError("the metrics page does not count the adds")
    return result
