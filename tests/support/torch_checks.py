"""Watching what torch's ops cost."""

import json
import tempfile
from pathlib import Path

import farside as far


def client_bytes(context):
    traffic = context.traffic()
    return traffic.bytes_sent + traffic.bytes_received


def profiled(work):
    """The events of the ATen ops that a function issues."""
    with far.profile() as profile:
        work()
    with tempfile.TemporaryDirectory() as folder:
        profile.save(path := Path(folder) / "trace.json")
        return [event for event in json.loads(path.read_text())["traceEvents"] if event["name"].startswith("aten::")]
