"""A ServerDef's count of GPUs, on a worker whose NVIDIA driver and torch are stand-ins."""

import json

import pytest

STAND_INS = {
    "sitecustomize.py": """
import os, sys, types
exists = os.path.exists
os.path.exists = lambda path: path == "/dev/nvidiactl" or exists(path)
backend = types.SimpleNamespace(fuses=False, memory=None, torch_version="")
sys.modules["farside_server.backends.torch.backend"] = types.SimpleNamespace(TorchBackend=lambda device: backend)
""",
    "torch.py": """
import sys, types
print("torch was imported", file=sys.stderr)
device = slice
cuda = types.SimpleNamespace(is_available=lambda: True, device_count=lambda: 3, get_device_name=str)
""",
}


@pytest.mark.parametrize(("counts", "gpus"), [({"GPU": 0}, 0), ({"GPU": 2}, 2), ({"GPU": 8}, 3), ({}, 3)])
def test_the_count_caps_the_gpus(fleet, tmp_path, pytestconfig, counts, gpus):
    for name, source in STAND_INS.items():
        (tmp_path / name).write_text(source)
    server_def = {"cluster": {"worker": ["127.0.0.1:0"]}, "default_session_config": {"device_count": counts}}
    worker = fleet.worker("--cluster", json.dumps(server_def), PYTHONPATH=f"{tmp_path}:{pytestconfig.rootpath}/tests")
    assert [device.spec.device_index for device in fleet.connect(worker).devices("GPU")] == list(range(gpus))
    assert ("torch was imported" in worker.log.read_text()) == bool(gpus)
