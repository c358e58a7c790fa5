"""What is checked before an ATen op runs: the memory that it needs beside its results, and what its kernel trusts."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch

from farside.core.errors import IntegerOverflowError, InvalidArgumentError, OutOfRangeError
from farside.ops.aten.allowed import ELEMENTWISE
from farside.ops.aten.operators import Operator, attention_inputs
from farside.ops.aten.private import attention_is_fused
from farside.ops.aten.views import View

Arguments: TypeAlias = dict[str, Any]
# It raises if the op must not run, and otherwise gives the bytes to reserve.
Guard: TypeAlias = Callable[[Arguments], int]

_INDEX_BYTES = 8
_SORTING = ("sort", "topk", "kthvalue", "median", "nanmedian", "mode", "isin", "multinomial")


def workspace_of(operator: Operator, views: Sequence[View]) -> int:
    """The part that follows from shapes. Most kernels make an expanded input contiguous, at its full size."""
    if operator.family in ELEMENTWISE and len({view.dtype for view in views}) < 2:
        return 0
    expanded = sum(view.nbytes for view in views if view.nbytes > view.extent)
    if operator.family in _SORTING:
        return expanded + sum(view.nbytes + math.prod(view.shape) * _INDEX_BYTES for view in views)
    return expanded


def _bytes(tensor: torch.Tensor) -> int:
    return int(tensor.numel() * tensor.element_size())


def _tensors(arguments: Arguments) -> list[torch.Tensor]:
    return [value for value in arguments.values() if isinstance(value, torch.Tensor)]


def _check_within(indices: torch.Tensor, stop: int, what: str) -> None:
    if indices.numel():
        least, most = map(int, torch.aminmax(indices))
        if least < 0 or most >= stop:
            raise OutOfRangeError(f"{what} {least if least < 0 else most} is out of range for size {stop}")


def _check_sizes(arguments: Arguments, names: str, size: int) -> None:
    for name in names.split():
        if (tensor := arguments.get(name)) is not None and tensor.numel() != size:
            raise InvalidArgumentError(f"{name} has {tensor.numel()} elements, and should have {size}")


def _check_alike(first: Sequence[int], second: Sequence[int]) -> None:
    if first != second:
        raise InvalidArgumentError(f"the shapes {tuple(first)} and {tuple(second)} should be the same")


# ---- Kernels that trust their arguments ----


def _pooled(axes: int) -> Guard:
    def guard(a: Arguments) -> int:
        _check_alike(a["grad_output"].shape, a["indices"].shape)
        _check_alike(a["self"].shape[:-axes], a["indices"].shape[:-axes])
        _check_within(a["indices"], math.prod(a["self"].shape[-axes:]), "the position")
        return 0

    return guard


def _rounded_division(a: Arguments) -> int:
    """The processor stops the whole worker for a quotient that does not fit."""
    x, y, dtype = a["self"], a["other"], torch.result_type(a["self"], a["other"])
    if a["rounding_mode"] == "trunc" and dtype in (torch.int32, torch.int64):
        x, y = (torch.as_tensor(each).to(dtype) for each in (x, y))
        if (x == torch.iinfo(dtype).min).any() and ((x == torch.iinfo(dtype).min) & (y == -1)).any():
            raise IntegerOverflowError(f"the least {dtype} cannot be divided by -1")
    return 0


def _assertion(a: Arguments) -> int:
    """CUDA would check it inside a kernel, and a failure there leaves the GPU unusable."""
    if not a["self"]:
        raise RuntimeError(a.get("assert_msg") or "an assertion on a tensor failed")
    return 0


def _embedding_backward(a: Arguments) -> int:
    _check_within(a["indices"], a["num_weights"], "the index")
    return 0


def _batch_norm(a: Arguments) -> int:
    _check_sizes(a, "weight bias running_mean running_var", a["input"].size(1))
    if not a["training"] and (a.get("running_mean") is None or a.get("running_var") is None):
        raise InvalidArgumentError("batch normalisation needs running statistics unless it is training")
    return 0


def _batch_norm_backward(a: Arguments) -> int:
    _check_alike(a["grad_out"].shape, a["input"].shape)
    needed = "save_mean save_invstd" if a["train"] else "running_mean running_var"
    if any(a[name] is None for name in needed.split()):
        raise InvalidArgumentError(f"the gradient of batch normalisation needs {needed.replace(' ', ' and ')}")
    _check_sizes(a, f"weight {needed}", a["input"].size(1))
    return 0


def _layer_norm_backward(a: Arguments) -> int:
    _check_alike(a["grad_out"].shape, a["input"].shape)
    _check_sizes(a, "mean rstd", math.prod(a["input"].shape[: -len(a["normalized_shape"])]))
    return 0


def _group_norm(a: Arguments) -> int:
    _check_sizes(a, "input grad_out", a["N"] * a["C"] * a["HxW"])
    _check_sizes(a, "weight bias", a["C"])
    _check_sizes(a, "mean rstd", a["N"] * a["group"])
    return 0


def _weight_norm(a: Arguments) -> int:
    v = a["v"] if "v" in a else a["saved_v"]
    _check_sizes(a, "g saved_g saved_norms", v.size(a["dim"]))
    _check_sizes(a, "grad_w", v.numel())
    return 0


def _ctc_loss(a: Arguments) -> int:
    steps, batch, labels = a["log_probs"].shape
    _check_within(a["targets"], labels, "the label")
    longest = max(torch.as_tensor(a["target_lengths"]).tolist(), default=0)
    lattice = batch * steps * (2 * longest + 1)
    _check_sizes(a, "grad neg_log_likelihood", batch)
    _check_sizes(a, "log_alpha", lattice)
    return int(lattice * a["log_probs"].element_size() + _bytes(a["log_probs"]))


# ---- Memory that depends on values, or on the kernel that is chosen ----


def _attention(a: Arguments) -> int:
    query, key, value, mask = attention_inputs(a["inputs"], a["wanted"], a["dropout_p"])
    options = {name: a[name] for name in ("dropout_p", "is_causal", "scale", "enable_gqa")}
    mask_bytes = 0 if mask is None else mask.numel() * query.element_size()
    with torch.enable_grad():
        fused = attention_is_fused(query, key, value, mask, **options)
    if fused:
        return int(mask_bytes + _bytes(query))
    batch = torch.broadcast_shapes(query.shape[:-2], (*key.shape[:-3], 1) if a["enable_gqa"] else key.shape[:-2])
    return int(mask_bytes + 4 * math.prod(batch) * query.size(-2) * key.size(-2) * max(4, query.element_size()))


def _convolution(a: Arguments) -> int:
    """On the CPU, all but float32 may unfold the input into one column for each place of the kernel."""
    x, weight = a["input"], a["weight"]
    if not x.is_cpu or (x.dtype is torch.float32 and torch.backends.mkldnn.is_available()):
        return _bytes(x) + _bytes(weight)
    return int(_bytes(x) * math.prod(weight.shape[2:]) // max(1, math.prod(a["stride"])))


def _masked_positions(a: Arguments) -> int:
    masks = [x for x in a["indices"] if x is not None and x.dtype in (torch.bool, torch.uint8)]
    return int(sum(mask.numel() * mask.ndim for mask in masks) * _INDEX_BYTES)


def _nonzero(a: Arguments) -> int:
    return int(torch.count_nonzero(a["self"]) * a["self"].ndim * _INDEX_BYTES)


def _broadcast(a: Arguments) -> int:
    count = math.prod(torch.broadcast_shapes(*[x.shape for x in _tensors(a)]))
    return int(count * (2 * _INDEX_BYTES + max(x.element_size() for x in _tensors(a))))


def _unique(a: Arguments) -> int:
    return int(2 * _bytes(a["self"]) + 3 * a["self"].numel() * _INDEX_BYTES)


def _bincount(a: Arguments) -> int:
    return int(max(a["minlength"], int(a["self"].max()) + 1 if a["self"].numel() else 0) * _INDEX_BYTES)


def _repeats(a: Arguments) -> int:
    total = int(a["repeats"].sum(dtype=torch.float64))
    return int((max(total, a["output_size"] or 0) + a["repeats"].numel()) * _INDEX_BYTES)


def _histogram(a: Arguments) -> int:
    bins = a["bins"] if isinstance(a["bins"], int) else a["bins"].numel()
    return int((2 + torch.get_num_threads()) * (bins + 1) * a["self"].element_size() + _bytes(a["self"]))


def _least_squares(a: Arguments) -> int:
    x, b = a["self"], a["b"]
    batch = math.prod(torch.broadcast_shapes(x.shape[:-2], b.shape[:-2]))
    columns = b.size(-1) if b.ndim == x.ndim else 1
    return int(2 * batch * max(x.shape[-2:]) * (min(x.shape[-2:]) + columns) * x.element_size())


_GUARDS: dict[str, Guard] = {
    name: guard
    for names, guard in {
        "max_pool2d_with_indices_backward adaptive_max_pool2d_backward fractional_max_pool2d_backward": _pooled(2),
        "max_pool3d_with_indices_backward adaptive_max_pool3d_backward fractional_max_pool3d_backward": _pooled(3),
        "_assert_async": _assertion,
        "embedding_dense_backward": _embedding_backward,
        "native_batch_norm _native_batch_norm_legit": _batch_norm,
        "native_batch_norm_backward": _batch_norm_backward,
        "native_layer_norm_backward": _layer_norm_backward,
        "native_group_norm native_group_norm_backward": _group_norm,
        "_weight_norm_interface _weight_norm_interface_backward": _weight_norm,
        "_ctc_loss _ctc_loss_backward": _ctc_loss,
        "scaled_dot_product_attention scaled_dot_product_attention_backward": _attention,
        "convolution convolution_backward": _convolution,
        "index_put": _masked_positions,
        "nonzero": _nonzero,
        "masked_select geqrf _dirichlet_grad _standard_gamma_grad": _broadcast,
        "_unique _unique2 unique_consecutive unique_dim unique_dim_consecutive": _unique,
        "bincount": _bincount,
        "repeat_interleave": _repeats,
        "histogram": _histogram,
        "linalg_lstsq": _least_squares,
    }.items()
    for name in names.split()
}


def guard_for(operator: Operator) -> Guard | None:
    if "rounding_mode" in operator.parameters:
        return _rounded_division
    return _GUARDS[operator.family] if operator.meta is None else _GUARDS.get(operator.family)
