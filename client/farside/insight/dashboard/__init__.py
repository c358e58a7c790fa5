"""A web page that shows a cluster, and a client's program on it.

`serving` answers HTTP, and streams a `Feed` to each open page. The feed's sources work only while a page is open:
`workers` asks each task about itself, and `program` watches a context. The page's own files are in page/.
"""

from __future__ import annotations

import html
import os
import sys
import threading
import weakref
from collections.abc import Iterable
from typing import TYPE_CHECKING, Self

from farside.insight.dashboard.feed import Feed
from farside.insight.dashboard.program import Program
from farside.insight.dashboard.serving import PageServer, check_address
from farside.insight.dashboard.workers import Task, Workers

if TYPE_CHECKING:
    from farside.runtime import Context
    from farside.transport.grpc.channels import Dialer

_lock = threading.Lock()
_by_request: weakref.WeakValueDictionary[tuple[int, str, int], Dashboard] = weakref.WeakValueDictionary()


class Dashboard:
    """A page that is served until `close`. As a context manager, it closes on leaving."""

    def __init__(self, feed: Feed, host: str, port: int) -> None:
        self._feed = feed
        self._server = PageServer(feed, host, port)

    @property
    def url(self) -> str:
        """The page's address, with the key that it needs."""
        return self._server.url

    def close(self) -> None:
        """Stop serving. A page that is open keeps what it shows. Closing again does nothing."""
        self._feed.close()
        self._server.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *rest: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return "<Dashboard, closed>" if self._feed.closed else f"<Dashboard at {self.url} >"

    def _repr_html_(self) -> str:
        if self._feed.closed:
            return "<p><strong>Dashboard</strong>, closed</p>"
        url = html.escape(self.url)
        return f'<p><strong>Dashboard</strong> at <a href="{url}" target="_blank" rel="noreferrer">{url}</a></p>'


def for_context(context: Context, host: str, port: int) -> Dashboard:
    """The one that is open for this host and port if there is one, so that a cell may be run again."""
    state = context._state
    state.lifetime.check_open()
    check_address(host, port)
    with _lock:
        dashboard = _by_request.get(request := (id(state), host, port))
        if dashboard is None or dashboard._feed.closed:
            program = Program(context)
            feed = Feed(_program_name(), [program.workers, program])
            dashboard = _by_request[request] = Dashboard(feed, host, port)
            state.on_close.append(dashboard.close)
    if state.lifetime.closed is not None:  # by another thread, meanwhile
        dashboard.close()
    return dashboard


def for_cluster(tasks: Iterable[tuple[str, int, str]], dialer: Dialer, host: str, port: int) -> Dashboard:
    """Of tasks, each given by its job, index and address. It opens no session."""
    check_address(host, port)
    members = [Task(*task) for task in tasks]
    return Dashboard(Feed("Cluster", [Workers(dialer, lambda: members)]), host, port)


def _program_name() -> str:
    if "ipykernel" in sys.modules:
        return os.path.basename(os.environ.get("JPY_SESSION_NAME", "")) or "Notebook"
    path = getattr(sys.modules.get("__main__"), "__file__", None) or "Python"
    return os.path.basename(path.removesuffix(f"{os.sep}__main__.py"))
