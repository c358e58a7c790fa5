"""A dashboard's page without a browser, and `farside dashboard` as a process."""

import contextlib
import functools
import http.client
import json
import subprocess
import sys
import time
from urllib.parse import urlsplit

import farside as far


class Hold(functools.partial):
    """A gate whose op is issued from the caller's own line."""

    def __new__(cls, gate, fail=""):
        self = super().__new__(cls, far.execute, "test.gate", path=gate.path, fail=fail)
        self.open, self.wait_until_entered = gate.open, gate.wait_until_entered
        return self


@contextlib.contextmanager
def request(url, target=None, method="GET", **headers):
    parts = urlsplit(url)
    with contextlib.closing(http.client.HTTPConnection(parts.netloc, timeout=20)) as connection:
        connection.request(method, target or f"/?{parts.query}", headers=headers)
        with connection.getresponse() as response:
            yield response


class Page:
    """Gathers messages as the page's script does."""

    def __init__(self, response):
        self._response = response
        self.data = {"frames": [], "spans": [], "lines": {}}

    def until(self, condition, timeout=20):
        """The first true value that `condition` has of this page, after a new message."""
        deadline = time.monotonic() + timeout
        while True:
            message, data = json.loads(self._response.readline().removeprefix(b"data: ")), self.data
            self._response.readline()
            grown = {name: data[name] + message.get(name, []) for name in ("frames", "spans")}
            self.data = data | message | grown | {"lines": data["lines"] | message.get("lines", {})}
            if result := condition(self):
                return result
            assert time.monotonic() < deadline, {**self.data, "frames": self.data["frames"][-1:], "spans": "..."}

    def text(self, line):
        return self.data["lines"][str(line)]["text"]

    def running(self):
        return {(lane, kind, name, self.text(line)) for lane, _, _, _, kind, name, line, *_ in self.data["running"]}

    def states(self):
        return {worker["name"]: worker["state"] for worker in self.data["workers"]}

    def costs(self, what):
        """By the text of each line, or for memory that has none, its label."""
        ranking = self.data["costs"][what]
        rows = ranking.get("all", ranking)["rows"] if ranking else []
        return {self.text(line) or self.data["lines"][str(line)]["label"]: amount for line, amount, *_ in rows}

    def memory(self, worker):
        return [0, *(frame["rows"][worker][0] for frame in self.data["frames"] if worker in frame["rows"])][-1]

    def pairs(self):
        names = self.data["pairs"]["names"]
        return {(names[sender], names[receiver]): nbytes for sender, receiver, nbytes in self.data["pairs"]["all"]}


@contextlib.contextmanager
def open_page(url):
    """It is ready once every worker has been asked about itself."""
    with request(url, f"/events?{urlsplit(url).query}") as response:
        assert response.status == 200
        page = Page(response)
        page.until(lambda page: "asking" not in page.states().values())
        yield page


@contextlib.contextmanager
def operator_dashboard(*flags):
    """The process, with the `url` that it has printed."""
    command = [sys.executable, "-m", "farside_server", "dashboard", *map(str, flags)]
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, text=True) as process:
        try:
            process.url = process.stdout.readline().strip()
            yield process
        finally:
            process.kill()
