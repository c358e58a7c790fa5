"""`torch.autocast("farside")` casts for the ops that torch casts for on the kind of device that the worker has."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch

from farside.ops.aten.private import function_of, has_kernel, overload
from farside.torch import private
from farside.torch.issuing import Kernel, handle_of

# Of those, these run in the lower precision, and these in their widest input's. The rest run in float32.
_LOWER = """
    _convolution _native_multi_head_attention _thnn_fused_gru_cell _thnn_fused_lstm_cell addbmm addmm addmv addr baddbmm
    bmm chain_matmul conv1d conv2d conv3d conv_tbc conv_transpose1d conv_transpose2d conv_transpose3d convolution einsum
    gru_cell linalg_multi_dot linalg_vecdot linear lstm_cell matmul mm mv prelu rnn_relu_cell rnn_tanh_cell
    scaled_dot_product_attention
""".split()  # noqa: SIM905
_WIDEST = """
    addcdiv addcmul atan2 bilinear cat cross dot index_copy index_put scatter_add stack tensordot vdot
""".split()  # noqa: SIM905
_KEYS = {"CPU": "AutocastCPU", "GPU": "AutocastCUDA"}


def _is_eligible(value: Any) -> bool:
    if not isinstance(value, torch.Tensor) or value.device.type != private.NAME:
        return False
    return value.is_floating_point() and value.dtype is not torch.float64


def _eligible(values: Any) -> Iterator[torch.Tensor]:
    for value in values:
        if isinstance(value, list | tuple):
            yield from _eligible(value)
        elif _is_eligible(value):
            yield value


def _cast(value: Any, dtype: torch.dtype) -> Any:
    if isinstance(value, list | tuple):
        return [_cast(item, dtype) for item in value]
    return value.to(dtype) if _is_eligible(value) else value


def kernel_for(name: str) -> Kernel | None:
    kinds = {kind for kind, key in _KEYS.items() if has_kernel(name, key)}
    if not kinds:
        return None
    op = overload(name)
    function, family = function_of(op), name.partition(".")[0]

    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        tensors = list(_eligible((*args, *kwargs.values())))
        if not tensors or handle_of(tensors[0]).device.spec.device_type not in kinds:
            return private.past_autocast(op, keys, *args, **kwargs)
        lower = torch.get_autocast_dtype(private.NAME)
        stays_low = family in _LOWER or (family in _WIDEST and all(x.dtype is lower for x in tensors))
        dtype = lower if stays_low else torch.float32
        with private.without_autocast():
            return function(*_cast(args, dtype), **{key: _cast(value, dtype) for key, value in kwargs.items()})

    return kernel
