"""`ServerDef`: a cluster, a worker's place in it and its options, from whatever form they were given in."""

from __future__ import annotations

import math
import os
from collections.abc import Iterable, Mapping
from dataclasses import KW_ONLY, dataclass, field
from pathlib import Path
from typing import Any

from farside.core.addresses import join_address, split_address
from farside.core.config import syntax as config_syntax
from farside.core.config.cluster_spec import checked_job_name, located, normalise_cluster, whole_number
from farside.core.config.shapes import server_def_fields
from farside.core.config.worker_options import MAX_DEVICES
from farside.core.device_spec import DeviceSpec
from farside.core.errors import DTypeError, InvalidArgumentError


@dataclass(frozen=True)
class ServerDef:
    """A checked cluster, `{job: {task index: "host:port"}}`, with the task that a worker is and its options.

    The constructor takes each job as one address, a list or a mapping, and filters as strings. `job_name` may be absent
    or outside the cluster, which is fine for a client; `own_address` checks it for a worker. `source` is the file that
    messages name.
    """

    cluster: dict[str, dict[int, str]] = field(hash=False)
    job_name: str | None = None
    task_index: int = 0
    _: KW_ONLY
    replica: int = 0
    port: int = 0
    protocol: str = "grpc"
    device_count: dict[str, int] = field(default_factory=dict, hash=False)
    intra_op_threads: int | None = None
    device_filters: tuple[DeviceSpec, ...] = ()
    task_filters: dict[tuple[str, int], tuple[DeviceSpec, ...]] = field(default_factory=dict, hash=False)
    allow_soft_placement: bool = False
    log_device_placement: bool = False
    operation_timeout: float | None = None
    token_file: str | None = None
    source: str | None = field(default=None, compare=False, repr=False)

    def __post_init__(self) -> None:
        with located(self.source):
            checked = {
                "cluster": normalise_cluster(self.cluster),
                "job_name": None if self.job_name in (None, "") else checked_job_name(self.job_name),
                "task_index": whole_number(self.task_index, "the task index"),
                "replica": whole_number(self.replica, "replica"),
                "port": whole_number(self.port, "port", 65535),
                "protocol": _protocol(self.protocol),
                "device_count": _device_count(self.device_count),
                "intra_op_threads": whole_number(self.intra_op_threads or 0, "intra_op_parallelism_threads") or None,
                "device_filters": _filters(self.device_filters, "device_filters"),
                "task_filters": {
                    (job, index): _filters(filters, f"cluster_device_filters of job {job!r}, task {index}")
                    for (job, index), filters in self.task_filters.items()
                },
                "allow_soft_placement": _flag(self.allow_soft_placement, "allow_soft_placement"),
                "log_device_placement": _flag(self.log_device_placement, "log_device_placement"),
                "operation_timeout": _timeout(self.operation_timeout),
                "token_file": _token_file(self.token_file),
            }
            for name, value in checked.items():
                object.__setattr__(self, name, value)
            with located("cluster_device_filters"):
                for job, index in self.task_filters:
                    self._address(job, index)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> ServerDef:
        """Read a binary, text or JSON ServerDef, or a cluster file in JSON, YAML or TOML."""
        file = Path(os.path.expanduser(path))
        data = config_syntax.read_limited(file)
        with located(str(file)):
            fields = server_def_fields(config_syntax.parse_bytes(data, file.suffix))
            if token_file := _token_file(fields.get("token_file")):
                fields["token_file"] = str(file.absolute().parent / token_file)
        return cls(**fields, source=str(file))

    def filters_for(self, job: str, index: int) -> tuple[DeviceSpec, ...]:
        """The filters of one task: its own, else the session config's. With none, it sees every task."""
        return self.task_filters.get((job, index)) or self.device_filters

    def own_address(self) -> str:
        """The `host:port` that the worker named by `job_name` and `task_index` binds."""
        with located(self.source):
            if self.job_name is None:
                raise InvalidArgumentError(
                    f"no job is named for this worker; set job_name (task.type in TF_CONFIG) or pass --job, "
                    f"with one of {_listing(map(repr, self.cluster))}"
                )
            host, port = split_address(self._address(self.job_name, self.task_index))
        return join_address(host, self.port or port)

    def _address(self, job: str, index: int) -> str:
        if job not in self.cluster:
            known = _listing(map(repr, self.cluster))
            raise InvalidArgumentError(f"the cluster has no job {job!r}; use one of its jobs: {known}")
        if index not in self.cluster[job]:
            known = _listing(map(str, self.cluster[job]))
            raise InvalidArgumentError(f"job {job!r} has no task {index}; use one of its tasks: {known}")
        return self.cluster[job][index]


def as_server_def(cluster: object) -> ServerDef:
    """The ServerDef for any form of cluster that `connect` takes.

    That is a ServerDef, a launched cluster, a dict, one address or a list of them (job `worker`), a file, JSON text,
    or None for the `TF_CONFIG` environment variable.
    """
    if isinstance(cluster, ServerDef):
        return cluster
    if cluster is None:
        if not (text := os.environ.get("TF_CONFIG", "").strip()):
            raise InvalidArgumentError(
                "no cluster was given and TF_CONFIG is not set; give a cluster file, an address such as "
                "'localhost:2222' or a LocalCluster"
            )
        return _from_json(text, "TF_CONFIG")
    if isinstance(cluster, os.PathLike):
        return ServerDef.load(cluster)
    if isinstance(cluster, str):
        return _from_string(cluster)
    if isinstance(cluster, Mapping | list | tuple):
        return ServerDef(**server_def_fields(cluster))
    if isinstance(launched := getattr(cluster, "cluster", None), Mapping):
        return ServerDef(dict(launched))
    raise DTypeError(
        f"{cluster!r:.80} is not a cluster; give a ServerDef, a launched cluster, a {{job: addresses}} dict, "
        "one 'host:port' or a list of them, or a file"
    )


def _from_string(text: str) -> ServerDef:
    if os.path.isfile(text):
        return ServerDef.load(text)
    text = text.strip().lstrip("\ufeff")
    if text.startswith(("{", '["')):
        return _from_json(text, "the cluster's JSON")
    suffix = os.path.splitext(text)[1].lower()
    has_folder = "://" not in text and ("/" in text or "\\" in text)
    if has_folder or suffix in (*config_syntax.SYNTAX_BY_SUFFIX, ".pb", ".binpb", ".bin", ".txt"):
        return ServerDef.load(text)
    with located(None if ":" in text else f"{text!r:.80} is neither a file nor an address"):
        return ServerDef({"worker": {0: join_address(*split_address(text))}})


def _from_json(text: str, source: str) -> ServerDef:
    with located(source):
        fields = server_def_fields(config_syntax.parse_text(text.lstrip("\ufeff"), "JSON"))
    return ServerDef(**fields, source=source)


def _listing(names: Iterable[str]) -> str:
    known = list(names)
    if len(known) > 20:
        return f"{', '.join(known[:19])}, ..., {known[-1]} ({len(known)} in all)"
    return ", ".join(known) or "(it has none)"


def _protocol(protocol: object) -> str:
    if not isinstance(protocol, str) or protocol.strip().lower() not in ("", "grpc"):
        raise InvalidArgumentError(f"the protocol {protocol!r:.80} is not supported; use 'grpc'")
    return "grpc"


def _device_count(counts: object) -> dict[str, int]:
    if not isinstance(counts, Mapping):
        raise InvalidArgumentError(f"device_count is {counts!r:.80}; write it like {{'CPU': 2}}")
    checked = {
        str(kind).strip().upper(): whole_number(count, f"device_count of {kind!r:.80}", MAX_DEVICES)
        for kind, count in counts.items()
    }
    if checked.get("CPU") == 0:
        raise InvalidArgumentError("device_count of 'CPU' is 0, but a worker needs a CPU device; use 1 or more")
    return checked


def _filters(filters: Any, where: str) -> tuple[DeviceSpec, ...]:
    with located(where):
        names = filters if isinstance(filters, list | tuple) else [filters]
        return tuple(name if isinstance(name, DeviceSpec) else DeviceSpec.parse(name) for name in names)


def _flag(value: object, where: str) -> bool:
    word = str(value).strip().lower()
    if word in ("true", "yes", "on", "1"):
        return True
    if word in ("false", "no", "off", "0"):
        return False
    raise InvalidArgumentError(f"{where} is {value!r:.80}; use true or false")


def _timeout(seconds: object) -> float | None:
    if seconds is None:
        return None
    if not isinstance(seconds, int | float) or not 0 <= seconds < math.inf:
        raise InvalidArgumentError(f"operation_timeout is {seconds!r:.80}; use a number of seconds, or None")
    return float(seconds) or None


def _token_file(path: object) -> str | None:
    if path is None:
        return None
    if not isinstance(path, str | os.PathLike):
        raise InvalidArgumentError("token_file is not a path; give the name of the file that holds the token")
    return os.path.expanduser(os.fspath(path).strip()) or None
