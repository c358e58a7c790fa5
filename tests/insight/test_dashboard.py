"""The dashboard's port, and what it tells a page. tests/integration/test_dashboard_page.py has the page itself."""

import contextlib
import json
import random
import socket
import subprocess
import sys
import threading
import weakref
from urllib.parse import urlsplit

import numpy as np
import pytest
from support.dashboards import Hold, open_page, operator_dashboard, request
from support.harness import W0, W1, describe, eventually, in_thread

import farside as far
from farside.core.waiting import WAITING
from farside.errors import FailedPreconditionError, FarsideError, InvalidArgumentError, UnavailableError
from farside.insight.dashboard import activity, records, serving, workers
from farside.insight.dashboard.records import Journal, Tally


@pytest.fixture(autouse=True)
def _brisk(monkeypatch):
    monkeypatch.setattr(serving, "_MESSAGE_SECONDS", 0.02)
    monkeypatch.setattr(workers, "_MIN_SECONDS", 0.05)
    monkeypatch.setattr(serving, "_CLOSE_SECONDS", 20)  # so that a slow machine still sends a page its last message


def threads():
    return [thread.name for thread in threading.enumerate() if thread.name.startswith("farside dashboard")]


def status(url, *arguments, **headers):
    with request(url, *arguments, **headers) as response:
        return response.status


def has_freed_its_port(dashboard):
    return dashboard._server._listener.fileno() == -1


# ---- The port ----


def test_it_binds_loopback_and_everything_needs_the_key(pair):
    dashboard = pair.dashboard()
    url, query = dashboard.url, urlsplit(dashboard.url).query
    assert dashboard._server._listener.getsockname()[0] == urlsplit(url).hostname == "127.0.0.1"
    with request(url) as response:
        body = response.read().decode()
    assert response.status == 200 and response.headers["Referrer-Policy"] == "no-referrer"
    assert "default-src 'none'" in body and query.removeprefix("key=") not in body
    for target in ("/", "/events", "/?key=", f"/?{query[:-1]}", f"/events?{query}x", "/?key=%ff%00", "/page.css"):
        assert status(url, target) == 403, target
    for path in ("/page.css", "/../serving.py", "/events/"):
        assert status(url, f"{path}?{query}") == 404, path
    for method in ("POST", "PUT", "DELETE", "OPTIONS"):
        assert status(url, None, method) == 501, method


def test_on_loopback_it_answers_only_to_loopback_names(pair):
    url = pair.dashboard().url
    for host in ("example.test", "localhost.example.test:80", "127.0.0.1.example.test", "localhost@example.test", ""):
        assert status(url, Host=host) == 403, host
    for host in ("localhost", "localhost:9000", "[::1]:8787", "127.0.0.1"):
        assert status(url, Host=host) == 200, host


def test_silent_callers_do_not_keep_a_page_out(pair):
    url = pair.dashboard().url
    with open_page(url) as page, contextlib.ExitStack() as stack:
        address = ("127.0.0.1", urlsplit(url).port)
        callers = [stack.enter_context(socket.create_connection(address, 20)) for _ in range(serving.MAX_STRANGERS + 1)]
        assert callers[0].recv(1) == b""
        assert status(url) == 200
        page.until(lambda page: page.states() == {"worker 0": "up", "worker 1": "up"})


def test_asking_again_gives_the_open_one_and_closing_frees_all(pair):
    with pair.dashboard() as first:
        assert pair.dashboard() is first
        assert first.url in repr(first) and f'href="{first.url}"' in first._repr_html_()
    first.close()
    assert has_freed_its_port(first)
    assert "closed" in repr(first) and "href" not in first._repr_html_()
    second = pair.dashboard()
    assert urlsplit(second.url).query != urlsplit(first.url).query
    with open_page(second.url) as page:
        pair.close()
        page.until(lambda page: page.data["closed"])
    assert has_freed_its_port(second)
    eventually(lambda: not threads(), threads)
    with pytest.raises(FailedPreconditionError, match="closed"):
        pair.dashboard()


def test_a_bad_address_is_explained(pair):
    for options in ({"port": -1}, {"port": 65536}, {"port": "80"}, {"port": True}, {"host": ""}, {"host": None}):
        with pytest.raises(InvalidArgumentError, match=f"{next(iter(options))} is a"):
            pair.dashboard(**options)
    port = urlsplit(pair.dashboard().url).port
    with pytest.raises(UnavailableError, match=f"127.0.0.1:{port}: Address already in use; choose another"):
        pair.dashboard(port=port)


def test_nothing_runs_or_is_recorded_unless_a_page_is_open(pair):
    services, dashboard = pair._state.executors.services, pair.dashboard()

    def at_rest():
        return threads() == ["farside dashboard"] and not services.on_transfer and not services.on_settled

    far.ones(1000, device=W0).to_device(W1).numpy()
    assert status(dashboard.url) == 200
    eventually(at_rest, threads)
    with open_page(dashboard.url) as page:
        with open_page(dashboard.url):
            pass
        assert not at_rest()
        far.ones(2000, device=W0).numpy()
        assert page.until(lambda page: page.costs("movement")) == {"far.ones(2000, device=W0).numpy()": 16000}
    eventually(at_rest, threads)
    far.ones(3000, device=W0).to_device(W1).numpy()
    with open_page(dashboard.url) as page:
        far.ones(4000, device=W1).to_device(W0).wait()
        page.until(lambda page: "far.ones(4000, device=W1).to_device(W0).wait()" in page.costs("movement"))
        assert sorted(page.costs("movement").values()) == [16000, 32000]


# ---- What a page is told ----


def test_it_finds_the_op_that_is_running_behind_ops_that_the_worker_has_not_reported(pair, gate, monkeypatch):
    monkeypatch.setattr("farside.insight.dashboard.activity._PING_SECONDS", 20)  # The first look has to be right.
    first, second = Hold(gate()), Hold(gate())
    x = first(far.ones(3, device=W0))
    first.wait_until_entered()
    for _ in range(100):
        x = x + 1
    held = second(x)
    moved = held.to_device(W1)
    reading = in_thread(lambda: moved.numpy())
    first.open()
    second.wait_until_entered()
    with open_page(pair.dashboard().url) as page:
        expected = {
            ("worker 0 CPU:0", "op", "test.gate", "held = second(x)"),
            ("worker 1 CPU:0", "transfer", "receive", "moved = held.to_device(W1)"),
            (
                f"client {reading._thread.name}",
                "wait",
                "wait for a tensor",
                "reading = in_thread(lambda: moved.numpy())",
            ),
        }
        page.until(lambda page: page.running() >= expected and page.costs("time").get("held = second(x)"))
        assert [span[-1] for span in page.data["running"] if span[5] == "test.gate"] == [True]  # its start was missed
        second.open()
        assert reading.result().tolist() == [101] * 3
        page.until(
            lambda page: not page.running() & expected and "test.gate" in [span[5] for span in page.data["spans"]]
        )
    eventually(lambda: reading._thread.ident not in WAITING, "the wait to be forgotten")


def test_the_queues_of_two_executors_have_a_row_each_in_their_devices_lane(pair, gate):
    x, executors = far.ones(3, device=W0), [far.Executor(), far.Executor()]
    with open_page(pair.dashboard().url) as page:
        for executor in executors:
            with executor:
                gate()(x)
        page.until(lambda page: sorted(span[1] for span in page.data["running"] if span[5] == "test.gate") == [0, 1])


def test_each_line_is_charged_with_the_bytes_that_it_moves(pair):
    addresses = [worker.address for worker in pair._state.roster.workers]

    def sent():
        return sum(sum(describe(pair, address).delivered.values()) for address in addresses)

    with open_page(pair.dashboard().url) as page:
        before, earlier = sent(), describe(pair, addresses[0]).delivered["/job:worker/replica:0/task:1"]
        small = far.asarray(np.ones(1000), device=W0)
        large = far.asarray(np.ones(1 << 20), device=W0)
        copy = large.to_device(W1)
        copy[:500].numpy()
        small.to_device("/job:worker/task:0/device:CPU:1").wait()
        expected = {
            "small = far.asarray(np.ones(1000), device=W0)": 8000,
            "large = far.asarray(np.ones(1 << 20), device=W0)": 8 << 20,
            "copy = large.to_device(W1)": 8 << 20,
            "copy[:500].numpy()": 4000,
        }
        page.until(lambda page: page.costs("movement") == expected)
        page.until(lambda page: page.pairs().get(("worker 0", "worker 1")) == earlier + (8 << 20))

        grid = far.ones((200, 200), device=far.Mesh([W0, W1]))
        far.sort(grid, axis=0).wait()
        line = "far.sort(grid, axis=0).wait()"
        page.until(lambda page: page.costs("movement").get(line) == sent() - before - (8 << 20))


def test_an_error_is_shown_with_what_it_discarded_and_is_still_raised(pair, gate):
    message = "<img src=x onerror=alert(1)>\n\ndata: {}"
    held = Hold(gate(), fail=message)
    with open_page(pair.dashboard().url) as page:
        x = held(far.ones(3, device=W0))
        for _ in range(5):
            x = x * 2
        held.open()
        page.until(lambda page: page.data["errors"] and page.data["errors"][0]["discarded"]["count"] == 5)
        ((cause,), discarded) = page.data["errors"][0]["causes"], page.data["errors"][0]["discarded"]
        assert (cause["op"], cause["device"], cause["message"]) == ("test.gate", "worker 0 CPU:0", message)
        assert page.text(cause["line"]) == "x = held(far.ones(3, device=W0))"
        assert [(page.text(line), op, count) for line, op, count in discarded["rows"]] == [("x = x * 2", "multiply", 5)]
        with pytest.raises(FarsideError, match="onerror"):
            pair.close()


def test_it_works_beside_a_profile_and_leaves_the_program_alone(pair, gate):
    held, state = Hold(gate()), random.getstate()
    with open_page(pair.dashboard().url) as page:
        with far.profile() as profile:
            y = held(far.ones(1000, device=W0)) + 1
            page.until(lambda page: page.costs("time"))
            held.open()
            y.numpy()
        np.asarray(y)
        page.until(lambda page: page.costs("movement") == {"y.numpy()": 8000, "np.asarray(y)": 8000})
    assert {span.track for span in profile._spans if span.kind == "wait"} == {threading.current_thread().name}
    assert "download" in profile.summary() and random.getstate() == state


def test_a_look_at_a_waiting_thread_keeps_none_of_its_tensors_alive(pair, gate, monkeypatch):
    held, looking, go_on, site_of = Hold(gate()), threading.Event(), threading.Event(), activity.site_of

    def wait_for(tensor):
        return weakref.ref(tensor.wait())

    def stalled(code, offset):
        if code is wait_for.__code__:
            looking.set()
            go_on.wait(60)
        return site_of(code, offset)

    monkeypatch.setattr(activity, "site_of", stalled)
    with open_page(pair.dashboard().url), contextlib.ExitStack() as stack:
        stack.callback(go_on.set)
        waiting = in_thread(lambda: wait_for(held(far.ones(3, device=W0))))
        assert looking.wait(20)
        held.open()
        assert waiting.result()() is None


def test_it_says_which_lines_hold_memory_and_takes_no_published_name_for_a_line(pair, request):
    kept, name = far.ones(1 << 17, device=W0), f"{__file__}:1"
    kept.wait()
    pair.publish(name, far.ones(1000, device=W1))
    request.addfinalizer(lambda: pair.unpublish(name))
    with open_page(pair.dashboard().url) as page:
        costs = page.until(lambda page: page.costs("memory"))
        assert costs['kept, name = far.ones(1 << 17, device=W0), f"{__file__}:1"'] == 1 << 20 and costs[name] == 8000
        page.until(lambda page: page.memory("worker 0") >= 1 << 20)


@pytest.mark.thorough
def test_a_burst_is_in_the_history_although_another_answer_comes_before_the_next_frame(fleet, monkeypatch):
    framing, take_frame = threading.Lock(), workers.Workers._take_frame

    def gated(self, watch):
        with framing:
            return take_frame(self, watch)

    def rates(page):
        return [frame["rows"]["worker 0"][3] for frame in page.data["frames"] if "worker 0" in frame["rows"]]

    monkeypatch.setattr(workers.Workers, "_take_frame", gated)
    with open_page(fleet.connect(fleet.worker()).dashboard().url) as page:
        page.until(lambda page: len(rates(page)) > 1 and page.data["workers"][0].get("tensors") == 0)
        with framing:
            x = far.ones(3, device=W0).wait()
            page.until(lambda page: page.data["workers"][0]["tensors"] == 1)
            del x
            page.until(lambda page: page.data["workers"][0]["tensors"] == 0)
        page.until(lambda page: any(rates(page)))


@pytest.mark.thorough
def test_it_follows_workers_that_die_return_join_and_leave(fleet, gate):
    first, second, third = fleet.workers(3)
    context, held = fleet.connect(first, second), Hold(gate())
    with open_page(context.dashboard().url) as page:
        held(far.ones(3, device=W1)) + 1
        held.wait_until_entered()
        second.kill()
        page.until(lambda page: page.states()["worker 1"] == "down" and page.data["errors"])
        assert "connection refused" in page.data["workers"][1]["reason"]
        assert {"test.gate", "add"} <= {op for _, op, _ in page.data["errors"][0]["lost"]["rows"]}
        far.clear_error()
        second.restart()
        page.until(lambda page: page.states()["worker 1"] == "up" and not page.data["errors"])
        far.ones(1000, device=W1).to_device(W0).wait()
        page.until(lambda page: page.pairs() == {("worker 1", "worker 0"): 8000})

        context.update({"worker": {0: first.address, 2: third.address}})
        page.until(lambda page: page.states() == {"worker 0": "up", "worker 2": "up"})
        gate()(far.ones(3, device="/job:worker/task:2"))
        page.until(lambda page: ("worker 2 CPU:0", "op", "test.gate") in [seen[:3] for seen in page.running()])
        gate.open_all()


@pytest.mark.thorough
def test_a_frozen_worker_holds_up_neither_the_page_nor_closing(fleet, monkeypatch):
    monkeypatch.setattr("farside.insight.dashboard.program._SILENCE_SECONDS", 1.0)
    first, second = fleet.workers(2)
    dashboard = fleet.connect(first, second, heartbeat_timeout=120).dashboard()
    with open_page(dashboard.url) as page:
        second.freeze()
        page.until(lambda page: page.states() == {"worker 0": "up", "worker 1": "silent"})
        dashboard.close()
        eventually(lambda: not threads(), threads)
    second.thaw()


# ---- For an operator ----


@pytest.mark.thorough
def test_the_command_shows_a_cluster_without_being_its_client(fleet, tmp_path):
    (token := tmp_path / "token").write_text("secret")
    started = fleet.workers(2, "--token-file", token)
    cluster = json.dumps({"worker": [*(worker.address for worker in started), fleet.free_address()]})
    with fleet.connect(*started, token="secret") as context:
        far.ones(1000, device=W0).to_device(W1).wait()
        eventually(lambda: describe(context, started[0].address).delivered, "the sender to hear that it arrived")
    with operator_dashboard("--cluster", cluster, "--token-file", token) as process, open_page(process.url) as page:
        page.until(lambda page: page.pairs() == {("worker 0", "worker 1"): 8000})
        page.until(lambda page: page.states() == {"worker 0": "up", "worker 1": "up", "worker 2": "down"})
        assert ["ones", 1] in page.data["ops"]["all"] and not page.data["ops"]["recent"]
        page.until(lambda page: [worker.get("clients") for worker in page.data["workers"]] == [0, 0, None])
        process.terminate()
        page.until(lambda page: page.data["closed"])
        assert process.wait(20) == 0
    with operator_dashboard("--cluster", cluster) as process, open_page(process.url) as page:
        page.until(lambda page: page.states()["worker 0"] == "refused")
        assert "--token-file" in page.data["workers"][0]["reason"]


@pytest.mark.thorough
def test_the_command_explains_a_mistake(monkeypatch):
    monkeypatch.delenv("TF_CONFIG", raising=False)
    done = subprocess.run([sys.executable, "-m", "farside_server", "dashboard"], capture_output=True, text=True)
    assert done.returncode == 2 and "give --cluster" in done.stderr


# ---- Records ----


def test_a_journal_gives_each_reader_what_is_new_to_it():
    journal, early, late = Journal(3), {}, {}
    journal.add(0)
    assert journal.unread(early) == [0] and journal.unread(early) == []
    for number in range(1, 5):
        journal.add(number)
    assert journal.unread(early) == journal.unread(late) == [2, 3, 4]


def test_a_tally_forgets_from_its_recent_sums_only(monkeypatch):
    tally = Tally()
    tally.add("a", 1)
    tally.add("a", 2)
    tally.add("b", 4, recent=False)
    assert tally.read() == {"all": {"a": 3, "b": 4}, "recent": {"a": 3}}
    monkeypatch.setattr(records, "_RECENT_SECONDS", -1)
    assert tally.read() == {"all": {"a": 3, "b": 4}, "recent": {}}
