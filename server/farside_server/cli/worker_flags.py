"""From the flags and environment of `farside worker` to the arguments of `Server`."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Mapping
from typing import Any

from farside.core.addresses import join_address, split_address
from farside.core.config.cluster_spec import checked_job_name, located, whole_number
from farside.core.config.server_def import ServerDef, as_server_def
from farside.core.config.worker_options import WORKER_OPTIONS
from farside.core.errors import InvalidArgumentError
from farside.transport.credentials import TLS, read_token


def server_arguments(flags: Mapping[str, Any], launcher_token: str | None = None) -> dict[str, Any]:
    """The keyword arguments of the `Server` that `flags` ask for."""
    server_def = _server_def(flags)
    with located("--listen"):
        listen = None if flags["listen"] is None else join_address(*split_address(flags["listen"]))
    return {
        "server_def": server_def,
        "listen": listen,
        "token": launcher_token or (None if flags["token_file"] is None else read_token(flags["token_file"])),
        "tls": _tls(flags),
        **{name: flags[name] for name in WORKER_OPTIONS},
    }


def _server_def(flags: Mapping[str, Any]) -> ServerDef | None:
    job, task = flags["job"], flags["task"]
    if flags["server_def"] is not None:
        if flags["cluster"] is not None:
            raise InvalidArgumentError("--server-def and --cluster both describe the cluster; give only one")
        server_def = ServerDef.load(flags["server_def"])
    elif flags["cluster"] is not None:
        server_def = as_server_def(flags["cluster"])
    elif flags["listen"] is not None and job is None and task is None:
        return None
    elif os.environ.get("TF_CONFIG", "").strip():
        server_def = as_server_def(None)
    elif job is None and task is None:
        raise InvalidArgumentError(
            "the worker has no address; give --listen HOST:PORT, --server-def FILE, "
            "or --cluster FILE --job NAME --task N, or set TF_CONFIG"
        )
    else:
        raise InvalidArgumentError("--job and --task name a task in a cluster; add --cluster FILE, or set TF_CONFIG")
    server_def = _with_identity(server_def, job, task)
    server_def.own_address()
    return server_def


def _with_identity(server_def: ServerDef, job: str | None, task: str | None) -> ServerDef:
    """Apply --job and --task. Either may be left out where the file names it or there is only one choice."""
    if job is not None:
        job = checked_job_name(job)
    elif server_def.job_name is None and len(server_def.cluster) == 1:
        (job,) = server_def.cluster
    else:
        job = server_def.job_name
    index = server_def.task_index
    if task is not None:
        index = whole_number(task, "--task")
    elif job != server_def.job_name and (tasks := server_def.cluster.get(job or "")):
        if len(tasks) > 1:
            with located(server_def.source):
                raise InvalidArgumentError(
                    f"job {job!r} has {len(tasks)} tasks, from {min(tasks)} to {max(tasks)}; choose one with --task"
                )
        (index,) = tasks
    return dataclasses.replace(server_def, job_name=job, task_index=index)


def _tls(flags: Mapping[str, Any]) -> TLS | None:
    cert, key, ca, mutual = (flags[f"tls_{name}"] for name in ("cert", "key", "ca", "require_client_cert"))
    if not (cert or key or ca or mutual):
        return None
    if not (cert and key):
        raise InvalidArgumentError("a worker needs its certificate and key for TLS; give both --tls-cert and --tls-key")
    if mutual and not ca:
        raise InvalidArgumentError("--tls-require-client-cert needs the authority that signs clients; add --tls-ca")
    return TLS(ca=ca, cert=cert, key=key, require_client_cert=mutual, server_name=flags["tls_server_name"])
