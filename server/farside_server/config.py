"""The settings of a worker, from its options and its ServerDef."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from farside.core.config.server_def import ServerDef
from farside.core.config.worker_options import WORKER_OPTIONS, PathOrName
from farside.core.device_spec import DeviceSpec
from farside.core.errors import InvalidArgumentError
from farside.transport.terms import data_port_setting


@dataclass(frozen=True)
class Config:
    """A field for each of `WORKER_OPTIONS`, and for what only a ServerDef can say."""

    job: str | None  # None: each client's cluster gives the worker its name
    task: int
    replica: int
    devices: int
    memory_limit: int
    max_clients: int
    device_filters: tuple[DeviceSpec, ...] = ()
    allow_soft_placement: bool = False
    log_device_placement: bool = False
    operation_timeout: float | None = None
    data_dir: str | None = None
    backend: str | None = None
    max_gpus: int | None = None
    gpu_memory_limit: int | None = None
    threads: int | None = None
    plugins: tuple[PathOrName, ...] = ()
    allow_code: bool = False
    insecure: bool = False
    metrics_port: int | None = None
    data_port: int | str = 0


def configure(definition: ServerDef | None, options: Mapping[str, Any], default_memory_limit: int) -> Config:
    """Check `options` and load their plug-ins. An option that is not given comes from the ServerDef, or its default."""
    fields: dict[str, Any] = {"job": None, "task": 0, "replica": 0, "memory_limit": default_memory_limit}
    if options.get("data_port") is None:
        fields["data_port"] = data_port_setting()
    if definition is not None:
        fields |= _fields_of(definition)
    for name, option in WORKER_OPTIONS.items():
        if options.get(name) is not None:
            try:
                fields[name] = option.check(options[name])
            except ValueError as error:
                raise InvalidArgumentError(str(error)) from None
        elif fields.get(name) is None:
            fields[name] = option.unset if option.default is None else option.default
    for plugin in fields["plugins"]:  # first, since one may register the file system of `data_dir`
        from farside.ops.plugins import load_library

        load_library(plugin)
    if fields["data_dir"] is not None:
        from farside.ops.files import check_data_dir

        fields["data_dir"] = check_data_dir(fields["data_dir"])
    return Config(**fields)


def _fields_of(definition: ServerDef) -> dict[str, Any]:
    job, task = definition.job_name, definition.task_index
    return {
        "job": job,
        "task": task,
        "replica": definition.replica,
        "devices": definition.device_count.get("CPU"),
        "max_gpus": definition.device_count.get("GPU"),
        "threads": definition.intra_op_threads,
        "device_filters": definition.device_filters if job is None else definition.filters_for(job, task),
        "allow_soft_placement": definition.allow_soft_placement,
        "log_device_placement": definition.log_device_placement,
        "operation_timeout": definition.operation_timeout,
    }
