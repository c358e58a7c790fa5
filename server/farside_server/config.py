"""The settings of a worker."""

from __future__ import annotations

from dataclasses import dataclass

from farside.core.device_spec import DeviceSpec


@dataclass(frozen=True)
class Config:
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
