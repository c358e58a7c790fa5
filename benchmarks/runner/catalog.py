"""Every peer and every workload."""

from __future__ import annotations

from dataclasses import dataclass

_NUMPY = "numpy==2.4.6"
_TORCH = "torch==2.13.0"
_HEAT = "heat==1.8.0"
_SKLEARN = "scikit-learn==1.9.1"

# What each environment holds. Farside and the plain socket run in the command's own.
REQUIREMENTS = {
    "tensorflow": ("tensorflow==2.21.0", _NUMPY),
    "torch": (_TORCH, _NUMPY),
    "ray": ("ray==2.61.0", _SKLEARN, _NUMPY),
    "monarch": ("torchmonarch==0.7.0", _TORCH, _NUMPY),
    "dask": ("distributed==2026.11.0", "zarr==3.1.6", _SKLEARN, _NUMPY),
    "heat": (_HEAT, "mpich==5.0.2", "mpi4py==4.1.2", "scipy==1.17.1", _TORCH, _NUMPY),
    "pytorch": ("rgpu==0.1.1", "torch==2.14.1", "transformers==5.27.1", _NUMPY),  # rgpu needs torch 2.14
}
LANGUAGE_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Heat asks for an older torch than the other peers have, and for torchvision, which no workload uses.
WITHOUT_DEPENDENCIES = {_HEAT}

PEERS = {
    "farside": "Farside",
    "farside-tcp": "Farside, TCP",
    "farside-tls": "Farside, TLS",
    "farside-grpc": "Farside, gRPC only",
    "tensorflow": "TensorFlow",
    "torch": "torch",
    "torch-tcp": "torch, TCP",
    "ray": "Ray",
    "ray-compiled": "Ray compiled graph",
    "ray-compiled-tcp": "Ray compiled graph, TCP",
    "monarch": "Monarch",
    "monarch-tcp": "Monarch, TCP",
    "dask": "Dask",
    "heat": "Heat",
    "pytorch-farside": "farside.torch",
    "pytorch-rgpu": "rgpu",
    "pytorch-local": "Local torch",
    "socket": "TCP socket",
    "numpy": "Local NumPy",
}
RIVALS = ("tensorflow", "torch", "ray", "dask")
CHAIN_RIVALS = (*RIVALS, "torch-tcp", "ray-compiled", "monarch", "monarch-tcp")
# Between two nodes, a compiled graph with several executions in flight times out.
ROUND_TRIP_RIVALS = (*CHAIN_RIVALS, "ray-compiled-tcp")
POOL_RIVALS = ("ray", "dask")


def system_of(peer: str) -> str:
    """The peer without its choice of transport."""
    return peer.removesuffix("-tcp").removesuffix("-tls").removesuffix("-grpc")


@dataclass(frozen=True)
class Workload:
    group: str
    function: str  # in benchmarks.workloads
    peers: tuple[str, ...] = ("farside",)
    hung_seconds: float = 180


_OURS = ("farside", "farside-tcp", "farside-tls", "farside-grpc")
_SORTERS = ("farside", "numpy", "heat")
_ARRAYS = (*_SORTERS, "dask")
_DEVICES = ("pytorch-farside", "pytorch-rgpu", "pytorch-local")
_POOLS = ("farside", *POOL_RIVALS)

WORKLOADS = {
    "chain": Workload("table", "small_ops:chain", (*_OURS, *CHAIN_RIVALS)),
    "round-trip": Workload("table", "small_ops:round_trip", (*_OURS, *ROUND_TRIP_RIVALS)),
    "training": Workload("table", "training:training", ("farside", "tensorflow", "numpy")),
    "transfer": Workload("table", "transfer:transfer", (*_OURS, *RIVALS, "torch-tcp", "socket")),
    "all-reduce": Workload("table", "all_reduce:all_reduce", (*_OURS, "torch")),
    "start": Workload("table", "start:start", ("farside", *RIVALS)),
    "black-scholes": Workload("mesh", "programs:black_scholes", _ARRAYS),
    "jacobi": Workload("mesh", "programs:jacobi", _ARRAYS),
    "conjugate-gradients": Workload("mesh", "programs:conjugate_gradients", _ARRAYS),
    "logistic": Workload("mesh", "programs:logistic", _ARRAYS),
    "k-means": Workload("mesh", "programs:k_means", _ARRAYS),
    "singular-values": Workload("mesh", "programs:singular_values", _ARRAYS),
    "sort": Workload("mesh", "programs:sort", _SORTERS),
    "small-ops": Workload("mesh", "programs:small_ops", _ARRAYS),
    "zarr": Workload("own", "zarr_load:zarr_load", ("farside", "dask")),
    "tasks": Workload("own", "tasks:tasks", _POOLS),
    "no-copy": Workload("own", "no_copy:no_copy"),
    "grid-search": Workload("own", "grid_search:grid_search", _POOLS),
    "torch-chain": Workload("pytorch", "pytorch:chain", _DEVICES),
    "torch-tokens": Workload("pytorch", "pytorch:tokens", _DEVICES, hung_seconds=900),
    "torch-training": Workload("pytorch", "pytorch:training", _DEVICES),
    "torch-delay": Workload("pytorch", "pytorch:delay", _DEVICES[:2]),
    "one-worker": Workload("rest", "one_worker:one_worker", hung_seconds=600),
    "op-rates": Workload("rest", "op_rates:op_rates"),
    "delay": Workload("rest", "delay:delay", ("farside-tcp", "farside-grpc")),
    "scale-ops": Workload("rest", "scaling:ops"),
    "scale-tensors": Workload("rest", "scaling:live_tensors"),
    "scale-size": Workload("rest", "scaling:tensor_size"),
    "flat-memory": Workload("rest", "flat_memory:flat_memory"),
    "training-memory": Workload("rest", "training_memory:training_memory"),
    "pca": Workload("rest", "pca:pca"),
    "in-place": Workload("rest", "in_place:in_place"),
    "crowded": Workload("rest", "crowded:crowded"),
    "all-reduce-bytes": Workload("rest", "parallel:bytes_sent"),
    "mesh-bytes": Workload("rest", "mesh_bytes:mesh_bytes"),
    "fan-out": Workload("rest", "parallel:client_cost"),
    "speed-up": Workload("rest", "parallel:speed_up"),
    "load": Workload("rest", "load:load"),
    "observers": Workload("rest", "observers:observers", hung_seconds=480),
    "connect": Workload("rest", "connect:connect"),
    "huge": Workload("rest", "huge:huge", ("farside", "farside-tcp")),
    "soak": Workload("soak", "soak:soak"),
}
