"""`farside status`, a context's reprs, and the progress bar."""

import contextlib
import io
import json
import os
import pty
import re
import select
import signal
import subprocess
import sys
import threading

import numpy as np
import pytest
import trustme
from rich.console import Console
from support.harness import W0, eventually, in_thread

import farside as far
from farside.core import progress
from farside.insight.observer import Connection, Report, State
from farside_server import Server, cli
from farside_server.cli.status_table import render


@pytest.fixture
def status(capsys, monkeypatch):
    """Runs the command in this process, and gives its exit status and output."""

    def run(cluster, *arguments):
        target = [] if cluster is None else ["--cluster", cluster if isinstance(cluster, str) else json.dumps(cluster)]
        monkeypatch.setattr(sys, "argv", ["farside", "status", *target, *map(str, arguments)])
        with pytest.raises(SystemExit) as caught:
            cli.main()
        out, err = capsys.readouterr()
        return caught.value.code, json.loads(out)["tasks"] if "--json" in arguments else out + err

    monkeypatch.delenv("TF_CONFIG", raising=False)
    return run


@contextlib.contextmanager
def terminal():
    """Gives a pseudo-terminal's descriptor, and a function that reads it until the output matches a pattern."""
    master, slave = pty.openpty()
    seen = bytearray()

    def read_until(pattern):
        while not re.search(pattern.encode(), seen, re.DOTALL):
            assert select.select([master], [], [], 20)[0], bytes(seen)
            seen.extend(os.read(master, 65536))

    try:
        yield slave, read_until
    finally:
        os.close(master)
        os.close(slave)


def test_a_full_worker_shows_its_clients_tensors_memory_and_queue(status, gate):
    held = gate()
    with (
        Server(listen="127.0.0.1:0", devices=2, memory_limit=64 << 20, max_clients=1) as server,
        far.connect(server.target),
    ):
        x = far.ones(1 << 17, device=W0)
        y = far.exp(held(x))
        held.wait_until_entered()
        (code, (task,)), (_, table) = status(server.target, "--json"), status(server.target)
        held.open()
        y.wait()
    assert code == 0
    expected = {"task": "/job:worker/task:0", "address": server.target, "state": "up", "version": far.__version__}
    expected |= {"devices": ["CPU:0", "CPU:1"], "clients": 1, "live_tensors": 1, "live_bytes": 1 << 20}
    expected |= {"memory_limit": 64 << 20, "queue_depth": 2, "ops_executed": 1}
    assert {key: task[key] for key in expected} == expected
    row = f"/job:worker/task:0 {server.target} up {far.__version__} 2 CPU 1 1 1 MiB / 64 MiB 2 one host"
    assert table.splitlines()[2].split() == row.split()


def test_dead_and_frozen_tasks_are_down_and_a_busy_one_is_not(status, fleet, cluster, monkeypatch):
    monkeypatch.setenv("FARSIDE_TOKEN", cluster.token)
    frozen, busy = fleet.workers(2)
    frozen.freeze()
    context = fleet.connect(busy)
    far.execute("test.hold_gil", far.ones(1, device=W0), seconds=30)
    eventually(lambda: not context.check_alive(W0, timeout=0.1), "the kernel to take the GIL")
    addresses = [fleet.free_address(), frozen.address, busy.address, cluster.cluster["ps"][0]]
    code, tasks = status({"worker": addresses}, "--json")
    busy.kill()
    far.clear_error()
    assert (code, [task["state"] for task in tasks]) == (1, ["down", "down", "busy", "up"])
    assert tasks[0]["reason"] == "connection refused"
    assert "SETTINGS" not in tasks[1]["reason"]


def test_a_draining_task_is_not_serving(status, gate):
    held = gate()
    with Server(listen="127.0.0.1:0") as server, far.connect(server.target):
        held(far.ones(1, device=W0))
        held.wait_until_entered()
        stopping = in_thread(lambda: server.stop(grace=30))
        eventually(lambda: server._worker.draining.is_set(), "the drain to begin")
        code, (task,) = status(server.target, "--json")
        held.open()
        stopping.result()
    assert (code, task["state"]) == (1, "draining")


def test_credentials_and_the_tasks_name_are_checked(status, tmp_path):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(ca := tmp_path / "ca.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem := tmp_path / "worker.pem")
    (token := tmp_path / "token").write_text("secret\n")
    definition = far.ServerDef({"ps": {0: "127.0.0.1:1"}}, job_name="ps", task_index=0)
    with Server(definition, listen="127.0.0.1:0", token="secret", tls=far.TLS(cert=pem, key=pem)) as server:
        named = {"ps": [server.target]}
        assert status(named, "--tls-ca", ca, "--token-file", token)[0] == 0
        for cluster, arguments, reason in [
            (named, ["--tls-ca", ca], "needs a token; pass the worker's with --token-file"),
            (named, ["--token-file", token], "both sides use TLS"),
            (server.target, ["--tls-ca", ca, "--token-file", token], "was started as /job:ps/task:0"),
        ]:
            code, output = status(cluster, *arguments)
            assert code == 1 and reason in output


def test_bad_flags_are_explained(status):
    for cluster, arguments, message in [(None, [], "give --cluster"), ("127.0.0.1:1", ["--timeout", 0], "positive")]:
        code, output = status(cluster, *arguments)
        assert code == 2 and message in output


@contextlib.contextmanager
def watching(cluster, stdout, *arguments):
    """`status --watch`, for the block to interrupt. It gets Ctrl-C even if the tests run with that ignored."""
    program = "import signal as s, farside_server.cli as cli; s.signal(s.SIGINT, s.default_int_handler); cli.main()"
    command = [sys.executable, "-c", program, "status", "--cluster", cluster.cluster["worker"][0], *arguments]
    env = {**os.environ, "FARSIDE_TOKEN": cluster.token, "TERM": "xterm", "COLUMNS": "160"}
    with subprocess.Popen([*command, "--watch", "--interval", "0.05"], stdout=stdout, env=env) as process:
        try:
            yield process
            assert process.wait(20) == 130
        finally:
            process.kill()


def test_watching_redraws_the_table(cluster):
    with terminal() as (screen, read_until), watching(cluster, screen) as process:
        read_until(r"Ops/s.*Bytes/s.*\x1b\[1A.*Ops/s")  # the cursor goes up to redraw
        process.send_signal(signal.SIGINT)
        read_until(r"\x1b\[\?25h")  # and is shown again


def test_watching_gives_rates(cluster, context):
    with watching(cluster, subprocess.PIPE, "--json") as process:

        def rates():
            far.ones(1, device=W0).numpy()
            (task,) = json.loads(process.stdout.readline())["tasks"]
            return task["ops_per_second"] and task["bytes_per_second"]

        eventually(rates, "a rate")
        process.send_signal(signal.SIGINT)
        process.communicate(timeout=20)


def test_the_table_fits_a_narrow_terminal_and_shows_text_as_it_is():
    up = Report(
        "/job:worker/task:10", "10.20.30.40:2222", State.UP, None, "0.1.0", ["CPU:0"], 1, 2, 3 << 20, 4 << 30, 5
    )
    console = Console(width=80, file=io.StringIO())
    console.print(render([up, Report("/job:ps/task:0", "[::1]:1", State.DOWN, "[/red]\x1b[2J")], True, console))
    text = console.file.getvalue()
    assert all(whole in text for whole in (up.task, up.address, "3 MiB / 4 GiB", "Bytes/s", "[::1]:1", "[/red]"))
    assert "\x1b" not in text


def test_a_context_shows_its_tasks_in_text_and_in_escaped_html(cluster, context):
    assert repr(context).splitlines()[:2] == [
        "<Context of 3 tasks with 6 devices",
        f"  /job:ps/replica:0/task:0 at {cluster.cluster['ps'][0]}: up, 2 CPU",
    ]
    context._state.roster.workers[0].welcome.version = "<script>&"
    page = context._repr_html_()
    assert page.count("<tr>") == 4 and "&lt;script&gt;&amp;" in page and "<script>" not in page
    assert cluster.token not in page + repr(context)
    context.close()
    assert "closed" in repr(context) and "closed" in context._repr_html_()


@pytest.fixture
def monochrome(monkeypatch):
    for name, value in {"TERM": "xterm", "NO_COLOR": "1", "COLUMNS": "80"}.items():
        monkeypatch.setenv(name, value)


@pytest.mark.parametrize("way", ["upload", "download"])
def test_a_slow_transfer_draws_a_bar_on_a_terminal_and_erases_it(fleet, monkeypatch, monochrome, way):
    monkeypatch.setattr(progress, "_QUIET_SECONDS", 0)
    with Server(listen="127.0.0.1:0") as server, terminal() as (screen, read_until):
        server.address = server.target
        proxy = fleet.proxy(server)
        with fleet.connect(proxy), open(screen, "w", closefd=False) as stderr, contextlib.redirect_stderr(stderr):
            x = far.ones(4 << 20, device=W0)
            proxy.stall_at = proxy.carried + (12 << 20)
            moving = in_thread(x.numpy if way == "download" else lambda: far.asarray(np.ones(4 << 20), device=W0))
            try:
                eventually(lambda: not proxy.flowing.is_set(), "the stall, which must not come after its release")
                read_until(rf"{way} (━)+(╸)?  +\d+/32 MiB")
            finally:
                proxy.flowing.set()
            moving.result()
            read_until(r"MiB/s\r\x1b\[K$")


@pytest.mark.parametrize("columns", [12, 40, 80])
def test_a_bar_stays_on_one_line_and_leaves_the_cursor_and_threads_alone(monkeypatch, monochrome, columns):
    monkeypatch.setattr(progress, "_QUIET_SECONDS", 0)
    monkeypatch.setenv("COLUMNS", str(columns))
    screen, threads = io.StringIO(), set(threading.enumerate())
    screen.isatty = lambda: True
    with contextlib.redirect_stderr(screen):
        for label in ("upload", "download"):
            progress.ProgressBar(label, 32 << 20).show(16 << 20)
    before, *lines = screen.getvalue().split("\r\x1b[K")
    assert before == "" and len(lines) == 2
    assert all(line.isprintable() and 0 < len(line) <= columns for line in lines)
    assert set(threading.enumerate()) <= threads


def test_no_bar_is_drawn_in_a_log_or_for_a_quick_transfer(monkeypatch, capsys):
    with terminal() as (screen, read_until), open(screen, "w", closefd=False) as stderr:
        with contextlib.redirect_stderr(stderr):
            progress.ProgressBar("upload", 100).show(50)
        print("end", file=stderr, flush=True)
        read_until("^end")
    monkeypatch.setattr(progress, "_QUIET_SECONDS", 0)
    progress.ProgressBar("upload", 100).show(50)
    assert capsys.readouterr().err == ""


def test_each_reason_for_a_slower_path_has_one_line_with_the_caller_first():
    connections = [Connection("client 1", "gRPC", "old"), Connection("/job:a/replica:0/task:9", "gRPC", "walled")]
    fields = {"path": "gRPC", "path_reason": "walled", "connections": [*connections, Connection("x", "one host", None)]}
    console = Console(file=io.StringIO(), width=200)
    console.print(render([Report(f"/job:a/task:{n}", "h:1", State.UP, **fields) for n in range(2)], False, console))
    assert console.file.getvalue().splitlines()[4:] == [
        "gRPC from here to /job:a/task:0 and 1 more: walled",
        "gRPC from client 1 to /job:a/task:0 and 1 more: old",
        "gRPC from /job:a/task:0 to /job:a/task:9 and 1 more: walled",
    ]
