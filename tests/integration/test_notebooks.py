"""Farside in a real Jupyter kernel."""

import functools
import json
import re
import sys

import numpy as np
import pytest
import zarr
from jupyter_client import KernelManager
from support.doc_blocks import ROOT
from support.harness import W0
from support.held_workers import _held, held  # noqa: F401


@pytest.fixture
def kernel(sealed, tmp_path, cleanup, monkeypatch):
    for name in ("IPYTHONDIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR"):
        monkeypatch.setenv(name, str(tmp_path))
    manager = KernelManager(ip="127.0.0.1")
    manager.kernel_spec.argv[0] = sys.executable
    manager.start_kernel()
    cleanup.callback(manager.shutdown_kernel, now=True)
    client = manager.client()
    client.start_channels()
    cleanup.callback(client.stop_channels)
    client.wait_for_ready(60)
    client.manager = manager
    return client


def outputs(kernel, code, may_fail=False):
    """The type and content of each thing that a cell shows, as it comes."""
    request = kernel.execute(code)
    while True:
        message = kernel.get_iopub_msg(timeout=60)
        kind, content = message["msg_type"], message["content"]
        if message["parent_header"].get("msg_id") == request:
            assert may_fail or kind != "error", content
            if content.get("execution_state") == "idle":
                return
            if kind not in ("status", "execute_input"):
                yield kind, content


def text_of(shown):
    def text(content):
        if "traceback" in content:
            return "\n".join([f"{content['ename']}: {content['evalue']}", *content["traceback"]])
        return content.get("text") or content["data"]["text/plain"]

    return "".join(text(content) for _, content in shown)


def run(kernel, code, may_fail=False):
    return text_of(outputs(kernel, code, may_fail))


def test_a_long_load_shows_one_bar_and_leaves_nothing_behind(kernel, held):  # noqa: F811
    zarr.create_array(held.folder / "x", data=np.ones(24 << 20, np.uint8), chunks=(4 << 20,))
    list(outputs(kernel, f"import farside as far; context = far.connect({held.addresses})"))
    shown = []
    with held.holding(2, "fetch x/c/5"):
        cell = outputs(kernel, "x = far.load('x', device=far.Mesh())")
        while not shown or "20/24 MiB" not in shown[-1][1]["data"]["text/plain"]:
            shown.append(next(cell))
    assert f'<progress value="{20 << 20}" max="{24 << 20}">' in shown[-1][1]["data"]["text/html"]
    shown += cell
    assert [kind for kind, _ in shown] == ["display_data"] + ["update_display_data"] * (len(shown) - 1)
    assert len({content["transient"]["display_id"] for _, content in shown}) == 1
    assert not any(shown[-1][1]["data"].values())
    ((_, printed),) = outputs(kernel, "bool(far.all(x == 1))")
    assert printed["data"]["text/plain"] == "True"


def test_a_function_is_defined_run_and_defined_again(kernel, fleet):
    cell = functools.partial(run, kernel)
    addresses = [worker.address for worker in fleet.workers(2, "--allow-code", FARSIDE_TOKEN="secret")]
    cell(f"import farside as far; far.connect({addresses}, token='secret'); x = far.ones(2, device='/job:worker')")
    definition = "@far.remote\ndef f(x):\n    print('version {0}')\n    return helper(x) * {0}"
    cell("def helper(x):\n    return x + 1")
    for version in (1, 5):
        cell(definition.format(version))
        assert cell("f(x).tolist()") == f"version {version}\n{[2.0 * version] * 2}"
    cell("def helper(x):\n    return x[9]  # a line that only the kernel has")
    assert "only the kernel has" in cell("print(far.Pool().submit(f, x).exception().__notes__[0])")
    shown = cell("import time; sum(far.Pool().map(lambda n: time.sleep(0.25) or n, range(20)))")
    assert "/20 tasks" in shown and shown.endswith("190")


def test_data_outlives_an_error_an_interrupt_a_second_connect_and_a_restart(fleet, kernel, gate):
    cell = functools.partial(run, kernel)
    addresses = [worker.address for worker in fleet.workers(2)]
    connect = (
        f"import sys; sys.path.append({str(ROOT / 'tests')!r}); import support.gated_ops\n"
        f"import farside as far; context = far.connect({addresses}, device='/job:worker')"
    )

    def gated(x, by):
        return f"far.execute('test.gate', {x}, path={by.path!r}, fail='')"

    cell(connect)
    cell("x = far.ones((1000, 1000)); x[0, 0] = 2")
    first = gate()
    cell(f"bad = far.linalg.cholesky({gated('-far.eye(2)', first)})\nx[0, 0] = 5")
    first.open()
    assert re.search(r"SingularMatrixError.*farside\.restore", cell("float(x[0, 0])", may_fail=True), re.S)
    assert "farside.restore() can bring back x, float64 of shape (1000, 1000)" in cell("far.clear_error()")
    assert cell("float(far.restore(x)[0, 0])") == "2.0"

    second = gate()
    cell(f"slow = {gated('x', second)}\nfor _ in range(9):\n    x += 1")
    ((_, shown),) = outputs(kernel, "x")
    assert "not computed yet" in shown["data"]["text/plain"] and f"7.63 MiB on {W0}" in shown["data"]["text/html"]
    waiting = outputs(kernel, "float(x[0, 0])", may_fail=True)
    bar = next(waiting)[1]["data"]
    assert "waiting for test.gate on" in bar["text/plain"] and '<progress value="0" max="11">' in bar["text/html"]
    kernel.manager.interrupt_kernel()
    *_, (_, erased), (_, interrupt) = waiting
    assert interrupt["ename"] == "KeyboardInterrupt" and not any(erased["data"].values())
    cell("far.cancel()")
    second.open()
    assert "discarded 10 ops" in cell("far.clear_error()")
    assert cell("float(far.restore(x)[0, 0])") == "2.0"

    assert "OutOfRangeError" in cell("far.take(x, far.asarray([5000]), axis=0).wait()", may_fail=True)
    cell(connect)
    assert "until farside.clear_error() is called" in cell("x + 1", may_fail=True)
    assert "OutOfRangeError" in cell("far.clear_error()")
    assert cell("x = (x + 1).to_device(far.Mesh()); context.traffic().bytes_sent < 1 << 16") == "True"
    cell("context.publish('x', x)")
    assert re.search(r"3.81 MiB +1 +published +'x'", cell("context.memory()"))

    kernel.manager.restart_kernel(now=True)
    kernel.wait_for_ready(60)
    cell(connect)
    assert cell("x = context.lookup('x'); far.layout(x).sizes, float(x.sum())") == "((500, 500), 2000001.0)"


def test_a_local_cluster_outlives_an_interrupt_and_is_not_forgotten_in_silence(kernel):
    start = "import farside as far\ncluster = far.LocalCluster(1)\ncontext = far.connect(cluster, device='/job:worker')"
    assert run(kernel, start) == ""
    spinning = outputs(kernel, "x = far.ones(3).wait(); print('up', flush=True)\nwhile True: pass", may_fail=True)
    next(spinning)
    kernel.manager.interrupt_kernel()
    assert "KeyboardInterrupt" in text_of(spinning)
    assert "an earlier LocalCluster is still running at 127.0.0.1:" in run(kernel, start)
    assert run(kernel, "(x.to_device(context.devices()[0]) + far.ones(3)).tolist()") == "[2.0, 2.0, 2.0]"


def test_the_example_notebook(kernel):
    cells = json.loads((ROOT / "examples" / "living_in_a_cluster.ipynb").read_text())["cells"]
    shown = "\n".join(run(kernel, "".join(cell["source"])) for cell in cells if cell["cell_type"] == "code")
    for text in ("http://127.0.0.1:", "can bring back x, ", ": copies.append(", "CancelledError", "'samples'"):
        assert text in shown
