import contextlib
import http.client
import re
import socket
import subprocess
import sys
from pathlib import Path
from urllib.parse import urlsplit

import numpy as np
import prometheus_client
import pytest
from prometheus_client.parser import text_string_to_metric_families
from support.gated_ops import fail
from support.harness import W0, W1, eventually

import farside as far
from farside.core.worker_metrics import COUNTERS, GAUGES
from farside_server import Server
from farside_server.insight import metrics_port

PLUGIN = """
import farside as far

FARSIDE_PLUGIN_API = 1
rows = far.monitoring.counter("plugin_rows", "Rows seen.", ["table"])
rows.labels(table="a").inc(3)
far.monitoring.histogram("plugin_size", buckets=[1, 10]).observe(5)
"""


def scrape(url, path="/metrics"):
    with contextlib.closing(http.client.HTTPConnection(urlsplit(url).netloc, timeout=20)) as connection:
        connection.request("GET", path)
        response = connection.getresponse()
        return response.status, response.read().decode()


def rise(context, before, task=W0):
    return {key: value - before.get(key, 0) for key, value in context.metrics(task).items()}


def test_ops_failures_discards_and_queue_depth_are_exact(pair, gate):
    x, held = far.ones(4, device=W0), gate()
    far.wait()
    before = pair.metrics(W0)
    x = held(x)
    for _ in range(7):
        x = x + x
    far.exp(far.exp(fail(x)))
    held.wait_until_entered()
    assert pair.metrics(W0)["farside_queue_depth"] == 11
    held.open()
    far.clear_error()
    change = rise(pair, before)
    assert change['farside_ops_total{op="add"}'] == 7
    assert change['farside_op_failures_total{op="test.fail"}'] == 1
    assert change["farside_ops_discarded_total"] == 2
    assert change["farside_queue_depth"] == 0
    eventually(lambda: rise(pair, before)["farside_kernel_seconds_total"] > 0, "the kernel time to be counted")


def test_bytes_and_memory_follow_a_tensor(pair):
    size, before = 8 << 20, [pair.metrics(W0), pair.metrics(W1)]
    x = far.asarray(np.ones(size // 8), device=W0)
    x.to_device(W1).numpy()
    first, second = rise(pair, before[0]), rise(pair, before[1], W1)
    for moved in (
        first["farside_peer_sent_bytes_total"],
        *(side[f"farside_{way}_bytes_total"] for side in (first, second) for way in ("sent", "received")),
    ):
        assert size <= moved < 1.01 * size
    assert first["farside_memory_bytes"] == size


def test_the_port_serves_a_workers_and_its_plugins_metrics(fleet, tmp_path):
    (tmp_path / "counting.py").write_text(PLUGIN)
    worker = fleet.worker("--metrics-port", 0, "--plugin", tmp_path / "counting.py", FARSIDE_TOKEN="secret")
    context = fleet.connect(worker, token="secret")
    far.ones(2, device=W0).wait()
    (url,) = re.findall(r"http://127\.0\.0\.1:\d+/metrics", worker.log.read_text())
    status, text = scrape(url)
    assert status == 200 and "secret" not in text
    assert {family.name for family in text_string_to_metric_families(text)} >= {*COUNTERS, *GAUGES}
    metrics = context.metrics("/job:worker/task:0")
    expected = {
        'farside_ops_total{op="ones"}': 1,
        'plugin_rows_total{table="a"}': 3,
        'plugin_size_bucket{le="1.0"}': 0,
        'plugin_size_bucket{le="10.0"}': 1,
    }
    for series, value in expected.items():
        assert metrics[series] == value
        assert f"{series} {value}.0\n" in text and f"{series} {value}.0\n" in str(metrics)
    assert scrape(url, "/other")[0] == 404


def test_the_port_is_the_workers_host_alone_and_is_freed(fleet):
    with Server(listen="127.0.0.1:0", metrics_port=0) as server:
        port = urlsplit(server.metrics_url).port
        assert [listener.server_address for listener in server._metrics] == [("127.0.0.1", port)]
        with pytest.raises(far.errors.UnavailableError, match="choose another --metrics-port"):
            Server(listen="127.0.0.1:0", metrics_port=port).start()
    socket.create_server(("127.0.0.1", port)).close()
    with pytest.raises(ValueError, match="metrics_port"):
        Server(listen="127.0.0.1:0", metrics_port=70000)


def test_silent_callers_of_the_port_are_capped_and_hung_up_on(monkeypatch):
    monkeypatch.setattr(metrics_port, "MAX_SCRAPES", 1)
    with Server(listen="127.0.0.1:0", metrics_port=0) as server:
        address = ("127.0.0.1", urlsplit(server.metrics_url).port)
        with socket.create_connection(address, 20) as silent, socket.create_connection(address, 20) as surplus:
            assert surplus.recv(1) == b""
            monkeypatch.setattr(metrics_port, "_SCRAPE_SECONDS", 0)
            assert silent.recv(1) == b""


def test_a_broken_collector_is_an_error_that_costs_the_client_nothing():
    broken = far.monitoring.gauge("test_broken")
    broken.set_function(lambda: 1 / 0)
    try:
        with Server(listen="127.0.0.1:0") as server, far.connect(server.target) as context:
            x = far.ones(1, device=W0)
            with pytest.raises(far.errors.InternalError, match="ZeroDivisionError"):
                context.metrics(W0)
            assert float(x[0]) == 1
    finally:
        prometheus_client.REGISTRY.unregister(broken)


def test_a_programs_own_metrics_are_under_localhost(context):
    far.monitoring.gauge("test_loss", "Loss.", "run").labels(run='a "b" } c\n').set(0.5)
    assert context.metrics("/job:localhost")[r'test_loss{run="a \"b\" } c\n"}'] == 0.5
    assert far.monitoring.gauge("test_loss", labels=["run"]) is far.monitoring.gauge("test_loss", "Loss.", "run")
    with pytest.raises(ValueError, match="no task matches"):
        context.metrics("/job:worker/task:9")


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda m: m.counter("two words"), "cannot name a metric"),
        (lambda m: m.counter("test_a", labels=["a-b"]), "cannot name a label"),
        (lambda m: m.counter("test_a", ["label"]), "labels= after it"),
        (lambda m: m.counter("test_a", labels=["x", "x"]), "only once"),
        (lambda m: m.counter("farside_ops_total"), "every worker has"),
        (lambda m: m.gauge("python_info"), "clashes"),
        (lambda m: m.histogram("test_a", labels="le"), "cannot make"),
        (lambda m: m.histogram("test_a", buckets=[2, 1]), "that rise"),
        (lambda m: m.histogram("test_a", buckets=[float("nan")]), "that rise"),
        (lambda m: m.histogram("test_a", buckets=[]), "that rise"),
        (lambda m: (m.counter("test_twice"), m.gauge("test_twice")), "is a counter"),
    ],
)
def test_a_bad_definition_is_explained(make, message):
    with pytest.raises(far.errors.FarsideError, match=message):
        make(far.monitoring)


def test_an_idle_worker_imports_none_of_this():
    program = """if True:
        import sys, farside_server.cli, farside.monitoring
        with farside_server.Server(listen="127.0.0.1:0"):
            print(*{"rich", "prometheus_client", "grpc_health.v1", "grpc_reflection.v1alpha"} & set(sys.modules))"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == ""


def test_the_manual_lists_every_metric_and_its_examples_run(tmp_path):
    page = (Path(__file__).parents[2] / "docs" / "insight.md").read_text()
    assert [name for name in [*COUNTERS, *GAUGES] if f"`{name}" not in page] == []
    program = "\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL))
    assert "matmul" in subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path, text=True)
