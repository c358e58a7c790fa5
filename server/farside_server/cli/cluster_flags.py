"""The cluster and the credentials that the flags of `farside status` and `farside dashboard` name."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

from farside.core.config.server_def import as_server_def
from farside.core.errors import InvalidArgumentError
from farside.transport.credentials import TLS, read_token
from farside.transport.grpc.channels import Dialer


def find_cluster(flags: Mapping[str, Any]) -> tuple[list[tuple[str, int, str]], Dialer]:
    """Each task's job, index and address, and what to call them with."""
    if flags["cluster"] is None and not os.environ.get("TF_CONFIG", "").strip():
        raise InvalidArgumentError("there is no cluster to look at; give --cluster FILE or HOST:PORT, or set TF_CONFIG")
    for name in ("timeout", "interval"):
        if flags.get(name) == 0:
            raise InvalidArgumentError(f"--{name} is 0; give a positive number of seconds")
    server_def = as_server_def(flags["cluster"])
    token_file = flags["token_file"] or server_def.token_file
    token = read_token(token_file) if token_file else os.environ.get("FARSIDE_TOKEN")
    tls = {name: flags[f"tls_{name}"] for name in ("ca", "cert", "key", "server_name")}
    tasks = [(job, *task) for job, tasks in sorted(server_def.cluster.items()) for task in sorted(tasks.items())]
    return tasks, Dialer(token, TLS(**tls) if any(tls.values()) else None, flags["timeout"])
