"""Farside in a real Jupyter kernel."""

import sys

import numpy as np
import pytest
import zarr
from jupyter_client import KernelManager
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
    return client


def outputs(kernel, code):
    """The type and content of each thing that a cell shows, as it comes."""
    request = kernel.execute(code)
    while True:
        message = kernel.get_iopub_msg(timeout=60)
        kind, content = message["msg_type"], message["content"]
        if message["parent_header"].get("msg_id") == request:
            assert kind != "error", content
            if content.get("execution_state") == "idle":
                return
            if kind not in ("status", "execute_input"):
                yield kind, content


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
    def cell(code):
        return "".join(own.get("text") or own["data"]["text/plain"] for _, own in outputs(kernel, code))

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
