"""Farside: arrays that live on many machines, driven from one Python process.

This module is a Python Array API namespace. Its names load on first use, because the worker daemon imports
`farside.core` and `farside.ops` and should not pay for the rest.
"""

# ruff: noqa: F403

import importlib as _importlib
import sys as _sys
import typing as _typing

# Queues and tables are shared between threads with no lock, and a buffer is overwritten when its reference count says
# that nothing else sees it. A free-threaded build counts references differently even while its GIL is on.
if "free-threading" in _sys.version:
    raise ImportError(
        f"Farside relies on the GIL, and {_sys.executable} is a free-threaded build of Python; "
        "use a standard build, since PYTHON_GIL=1 is not enough",
        name=__name__,
    )

_importlib.import_module("farside._moved").install()

__version__ = "0.1.0"
__array_api_version__ = "2024.12"

_SUBMODULES = (
    "errors",
    "fft",
    "files",
    "linalg",
    "monitoring",
    "nn",
    "random",
)

# A new public name needs a line here and one under TYPE_CHECKING below.
_EXPORTS = {
    "core.device_spec": "DeviceSpec",
    "core.config.server_def": "ServerDef",
    "core.tensor_spec": "TensorSpec",
    "ops.plugins": "load_library register_op",
    "runtime": "Context Executor cancel clear_error connect device placement_policy wait",
    "keeping.restoring": "restore",
    "checkpoints.loading": "load",
    "checkpoints.saving": "save",
    "transport.credentials": "TLS",
    "launch.local": "LocalCluster",
    "launch.ray": "RayCluster",
    "launch.slurm": "SlurmCluster",
    "launch.ssh": "SSHCluster",
    "parallel.collectives": "all_gather all_reduce broadcast",
    "parallel.custom": "CustomDevice register_device",
    "parallel.device": "ParallelDevice",
    "mesh.device": "Mesh layout shard shards",
    "code.functions": "remote",
    "code.pool": "Pool",
    "code.shards": "map_shards",
    "insight.profile": "profile",
    "array_api.tensor": "Tensor",
    "array_api.variable": "Variable",
    "autodiff.custom": "custom_gradient stop_gradient",
    "autodiff.registry": "register_gradient",
    "autodiff.tape": "GradientTape",
    "tracing.control": "cond while_loop",
    "tracing.function": "function",
    "tracing.graph": "Graph",
    "array_api.by_name": "debug_info execute infer_shapes",
    "array_api.constants": "e inf nan newaxis pi",
    "array_api.creation": """
        arange asarray empty empty_like eye from_dlpack full full_like linspace meshgrid ones ones_like tril triu zeros
        zeros_like""",
    "array_api.data_types": """
        astype bfloat16 bool can_cast complex64 complex128 finfo float16 float32 float64 iinfo int8 int16 int32 int64
        isdtype result_type uint8 uint16 uint32 uint64""",
    "array_api.elementwise": """
        abs acos acosh add asin asinh atan atan2 atanh bitwise_and bitwise_invert bitwise_left_shift bitwise_or
        bitwise_right_shift bitwise_xor ceil clip conj copysign cos cosh divide equal exp expm1 floor floor_divide
        greater greater_equal hypot imag isfinite isinf isnan less less_equal log log1p log2 log10 logaddexp logical_and
        logical_not logical_or logical_xor maximum minimum multiply negative nextafter not_equal positive pow real
        reciprocal remainder round sign signbit sin sinh sqrt square subtract tan tanh trunc""",
    "array_api.indexing": "take take_along_axis",
    "array_api.inspection": "__array_namespace_info__",
    "array_api.linear_algebra": "matmul matrix_transpose tensordot vecdot",
    "array_api.manipulation": """
        broadcast_arrays broadcast_shapes broadcast_to concat expand_dims flip moveaxis permute_dims repeat reshape roll
        squeeze stack tile unstack""",
    "array_api.searching": "argmax argmin count_nonzero nonzero searchsorted where",
    "array_api.sets": "isin unique_all unique_counts unique_inverse unique_values",
    "array_api.sorting": "argsort sort",
    "array_api.statistical": "cumulative_prod cumulative_sum max mean min prod std sum var",
    "array_api.utility": "all any diff",
}

if _typing.TYPE_CHECKING:
    from farside import errors as errors
    from farside import fft as fft
    from farside import files as files
    from farside import linalg as linalg
    from farside import monitoring as monitoring
    from farside import nn as nn
    from farside import random as random
    from farside.array_api.by_name import *
    from farside.array_api.constants import *
    from farside.array_api.creation import *
    from farside.array_api.data_types import *
    from farside.array_api.elementwise import *
    from farside.array_api.indexing import *
    from farside.array_api.inspection import __array_namespace_info__ as __array_namespace_info__
    from farside.array_api.linear_algebra import *
    from farside.array_api.manipulation import *
    from farside.array_api.searching import *
    from farside.array_api.sets import *
    from farside.array_api.sorting import *
    from farside.array_api.statistical import *
    from farside.array_api.tensor import Tensor as Tensor
    from farside.array_api.utility import *
    from farside.array_api.variable import Variable as Variable
    from farside.autodiff.custom import custom_gradient as custom_gradient
    from farside.autodiff.custom import stop_gradient as stop_gradient
    from farside.autodiff.registry import register_gradient as register_gradient
    from farside.autodiff.tape import GradientTape as GradientTape
    from farside.checkpoints.loading import *
    from farside.checkpoints.saving import *
    from farside.code.functions import *
    from farside.code.pool import *
    from farside.code.shards import *
    from farside.core.config.server_def import ServerDef as ServerDef
    from farside.core.device_spec import DeviceSpec as DeviceSpec
    from farside.core.tensor_spec import TensorSpec as TensorSpec
    from farside.insight.profile import profile as profile
    from farside.keeping.restoring import *
    from farside.launch.local import LocalCluster as LocalCluster
    from farside.launch.ray import RayCluster as RayCluster
    from farside.launch.slurm import SlurmCluster as SlurmCluster
    from farside.launch.ssh import SSHCluster as SSHCluster
    from farside.mesh.device import *
    from farside.ops.plugins import *
    from farside.parallel.collectives import *
    from farside.parallel.custom import CustomDevice as CustomDevice
    from farside.parallel.custom import register_device as register_device
    from farside.parallel.device import ParallelDevice as ParallelDevice
    from farside.runtime import Context as Context
    from farside.runtime import Executor as Executor
    from farside.runtime import cancel as cancel
    from farside.runtime import clear_error as clear_error
    from farside.runtime import connect as connect
    from farside.runtime import device as device
    from farside.runtime import placement_policy as placement_policy
    from farside.runtime import wait as wait
    from farside.tracing.control import cond as cond
    from farside.tracing.control import while_loop as while_loop
    from farside.tracing.function import function as function
    from farside.tracing.graph import Graph as Graph
    from farside.transport.credentials import TLS as TLS
else:
    _HOMES = {name: module for module, names in _EXPORTS.items() for name in names.split()}
    __all__ = sorted([*_HOMES, *_SUBMODULES])

    def __getattr__(name: str) -> object:
        if name in _SUBMODULES:
            return _importlib.import_module(f"farside.{name}")
        if name not in _HOMES:
            raise AttributeError(f"module 'farside' has no attribute {name!r}")
        value = globals()[name] = getattr(_importlib.import_module(f"farside.{_HOMES[name]}"), name)
        return value

    def __dir__() -> list[str]:
        return [*__all__, "__array_api_version__", "__version__"]
