"""Every peer and every workload."""

from __future__ import annotations

from dataclasses import dataclass

_NUMPY = "numpy==2.4.6"

# What each environment holds. Farside and the plain socket run in the command's own.
REQUIREMENTS = {
    "tensorflow": ("tensorflow==2.21.0", _NUMPY),
    "torch": ("torch==2.13.0", _NUMPY),
    "ray": ("ray==2.61.0", _NUMPY),
    "dask": ("distributed==2026.11.0", _NUMPY),
}

PEERS = {
    "farside": "Farside",
    "farside-grpc": "Farside, gRPC only",
    "tensorflow": "TensorFlow",
    "torch": "torch",
    "torch-tcp": "torch, TCP only",
    "ray": "Ray",
    "dask": "Dask",
    "socket": "TCP socket",
    "numpy": "Local NumPy",
}
RIVALS = ("tensorflow", "torch", "ray", "dask")


@dataclass(frozen=True)
class Workload:
    group: str
    function: str  # in benchmarks.workloads
    peers: tuple[str, ...] = ("farside",)


_ALL = ("farside", *RIVALS)

WORKLOADS = {
    "chain": Workload("table", "small_ops:chain", (*_ALL, "farside-grpc")),
    "round-trip": Workload("table", "small_ops:round_trip", (*_ALL, "farside-grpc")),
    "training": Workload("table", "training:training", ("farside", "tensorflow", "numpy")),
    "transfer": Workload("table", "transfer:transfer", (*_ALL, "farside-grpc", "torch-tcp", "socket")),
    "start": Workload("table", "start:start", _ALL),
    "delay": Workload("rest", "delay:delay"),
    "scale-ops": Workload("rest", "scaling:ops"),
    "scale-tensors": Workload("rest", "scaling:live_tensors"),
    "scale-size": Workload("rest", "scaling:tensor_size"),
    "flat-memory": Workload("rest", "flat_memory:flat_memory"),
    "training-memory": Workload("rest", "training_memory:training_memory"),
    "pca": Workload("rest", "pca:pca"),
    "in-place": Workload("rest", "in_place:in_place"),
    "crowded": Workload("rest", "crowded:crowded"),
    "all-reduce": Workload("rest", "all_reduce:all_reduce", ("farside", "farside-grpc", "torch")),
    "all-reduce-bytes": Workload("rest", "parallel:bytes_sent"),
    "fan-out": Workload("rest", "parallel:client_cost"),
    "speed-up": Workload("rest", "parallel:speed_up"),
    "load": Workload("rest", "load:load"),
    "observers": Workload("rest", "observers:observers"),
    "connect": Workload("rest", "connect:connect"),
    "huge": Workload("rest", "huge:huge", ("farside", "farside-grpc")),
    "soak": Workload("soak", "soak:soak"),
}
