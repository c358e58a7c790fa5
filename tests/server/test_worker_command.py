import contextlib
import json
import os
import signal
import socket
import subprocess
import sys

import click
import psutil
import pytest

from farside.core.errors import FarsideError
from farside_server.cli import commands
from farside_server.cli.worker_flags import server_arguments

CLUSTER = json.dumps({"worker": ["127.0.0.1:0", "127.0.0.1:0"], "ps": {"3": "127.0.0.1:0"}})


@pytest.fixture(autouse=True)
def _plain_environment(monkeypatch):
    monkeypatch.delenv("TF_CONFIG", raising=False)
    monkeypatch.delenv("FARSIDE_TOKEN", raising=False)


def arguments(*flags):
    return server_arguments(commands.worker.make_context("worker", list(map(str, flags))).params)


@contextlib.contextmanager
def daemon(*flags, prelude=""):
    code = f"{prelude}\nfrom farside_server.cli import main\nmain()"
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-c", code, "worker", *flags], text=True, **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


@pytest.mark.parametrize(
    ("text", "size"),
    [("1000", 1000), ("512MiB", 512 << 20), ("2GB", 2 * 10**9), ("1.5 gi", 3 << 29), ("4k", 4000), ("1e9", 10**9)],
)
def test_sizes(text, size):
    assert arguments("--listen", "localhost:0", "--memory-limit", text)["memory_limit"] == size


@pytest.mark.parametrize("text", ["", "0", "-1", "much", "1,5GB", "2GBs", "nan"])
def test_bad_sizes(text):
    with pytest.raises(click.BadParameter, match="like 512MiB"):
        arguments("--listen", "localhost:0", "--memory-limit", text)


def test_the_flags_are_read_before_numpy_is_imported():
    program = (
        "import sys; from farside_server.cli.commands import worker\n"
        "worker.make_context('worker', ['--threads=1', '--memory-limit=1GB', '--data-dir=.', '--plugin=a'])\n"
        "sys.exit('numpy' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program], check=True)


def test_where_a_worker_gets_its_name(monkeypatch):
    def name(*flags):
        server_def = arguments(*flags)["server_def"]
        return server_def and (server_def.job_name, server_def.task_index)

    assert name("--cluster", CLUSTER, "--job", "worker", "--task", 1) == ("worker", 1)
    assert name("--cluster", CLUSTER, "--job", "ps") == ("ps", 3)
    assert name("--cluster", '["a:1", "a:2"]', "--task", 1) == ("worker", 1)
    monkeypatch.setenv("TF_CONFIG", f'{{"cluster": {CLUSTER}, "task": {{"type": "worker", "index": 1}}}}')
    assert name() == ("worker", 1)
    assert name("--task", 0) == ("worker", 0)
    assert name("--job", "ps") == ("ps", 3)
    assert name("--listen", "localhost:0") is None


def test_the_token_file(tmp_path):
    flags = ["--listen", "localhost:0", "--token-file", tmp_path / "token"]
    (tmp_path / "token").write_text("secret\r\n", encoding="utf-16")
    assert arguments(*flags)["token"] == "secret"
    (tmp_path / "token").write_text("\n")
    with pytest.raises(FarsideError, match="token is empty"):
        arguments(*flags)


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        ([], "no address; give --listen"),
        (["--job", "ps"], "add --cluster"),
        (["--listen", "localhost"], "--listen: .*no port"),
        (["--cluster", CLUSTER], "no job is named.*'worker', 'ps'"),
        (["--cluster", CLUSTER, "--job", "worker"], "choose one with --task"),
        (["--cluster", CLUSTER, "--job", "wroker"], "no job 'wroker'.*'worker', 'ps'"),
        (["--cluster", CLUSTER, "--job", "worker", "--task", 2], "no task 2.*0, 1"),
        (["--cluster", CLUSTER, "--job", "worker", "--task", -1], "--task is negative"),
        (["--cluster", CLUSTER, "--server-def", "x"], "give only one"),
        (["--listen", "localhost:0", "--tls-cert", __file__], "--tls-key"),
    ],
)
def test_wrong_flags_name_the_cure(flags, complaint):
    with pytest.raises(FarsideError, match=complaint):
        arguments(*flags)


@pytest.mark.parametrize("flags", [["--devices", "0"], ["--server-def", "missing.pb"], ["--lsiten"]])
def test_a_mistake_is_one_line_and_status_2(flags):
    with daemon(*flags) as process:
        out, err = process.communicate()
    assert (process.returncode, out, len(err.splitlines())) == (2, "", 1)
    assert err.startswith("farside: error: ")


def test_a_port_in_use_is_one_line():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = f"127.0.0.1:{taken.getsockname()[1]}"
        with daemon("--listen", address) as process:
            out, err = process.communicate()
    assert process.returncode != 0
    assert (out, len(err.splitlines())) == ("", 1)
    assert address in err
    assert "in use" in err


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGINT])
def test_a_small_worker_reports_its_port_and_stops_cleanly(stop):
    with daemon("--cluster", CLUSTER, "--job", "ps") as process:
        name, _, port = process.stdout.readline().rpartition(" listening on 127.0.0.1:")
        assert name.startswith("farside worker /job:ps/")
        socket.create_connection(("127.0.0.1", int(port))).close()
        worker = psutil.Process(process.pid)
        children = worker.children()
        assert worker.memory_info().rss < 75 << 20
        process.send_signal(stop)
        out, err = process.communicate()
    assert (process.returncode, out) == (0, "")
    assert "Traceback" not in err
    assert not any(child.is_running() for child in children)


def test_a_stuck_drain_still_exits_0():
    prelude = (
        "import threading, farside_server.server as server, farside_server.cli.daemon as daemon\n"
        "server.Server.stop = lambda self, grace: threading.Event().wait()"
    )
    with daemon("--listen", "127.0.0.1:0", "--drain-timeout", "0", prelude=prelude) as process:
        assert "listening on" in process.stdout.readline()
        process.terminate()
        assert "leaving without it" in process.communicate()[1]
    assert process.returncode == 0


def test_a_worker_whose_gil_is_held_is_killed():
    # PyDLL keeps the GIL during a call. The shell announces that the call has begun, then waits for its input to end.
    prelude = (
        "import ctypes, os, threading, farside_server.cli.daemon as daemon\n"
        "daemon._MARGIN_SECONDS = 0.1\n"
        "def hold(): os.read(0, 1); ctypes.PyDLL(None).system(b'echo held; read line')\n"
        "threading.Thread(target=hold, daemon=True).start()"
    )
    with daemon("--listen", "127.0.0.1:0", "--drain-timeout", "0", prelude=prelude) as process:
        assert "listening on" in process.stdout.readline()
        os.write(process.stdin.fileno(), b"x")
        assert process.stdout.readline() == "held\n"
        process.terminate()
        assert process.wait() == -signal.SIGKILL
        assert "held the GIL" in process.communicate()[1]
