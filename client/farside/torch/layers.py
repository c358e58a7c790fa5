"""Ops that torch composes of others, where that is slow on a worker or needs kernels that only CUDA has.

These run above autograd, so what they call is differentiated as usual.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from farside.core.errors import UnimplementedError
from farside.ops.aten.operators import ATTENTION, ATTENTION_BACKWARD, STATE, operator_named
from farside.torch import private
from farside.torch.issuing import Kernel, TorchArgumentError, kernel_for
from farside.torch.randomness import state_of

aten = torch.ops.aten
_SUM, _MEAN, _MAX = range(3)  # the modes of embedding_bag

_linear = kernel_for(operator_named("linear"))
_attention = kernel_for(ATTENTION)
_attention_backward = kernel_for(ATTENTION_BACKWARD)


def _needs_gradient(*tensors: Any) -> bool:
    return bool(torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in tensors))


def _can_go_whole(*tensors: Any) -> bool:
    """torch resolves conjugates and the like only below this point."""
    for x in tensors:
        if x is not None and (x.is_conj() or x.is_neg()):
            return False
    return private.is_plain_autograd()


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if _needs_gradient(x, weight, bias) or not _can_go_whole(x, weight, bias):
        return private.composed(aten.linear.default, x, weight, bias)
    return _linear(x, weight, bias)


def _draws(query: Tensor, dropout_p: float) -> dict[str, Tensor]:
    return {STATE: state_of(query.get_device())} if dropout_p else {}


class _Attention(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any, options: Any, more: Any) -> Tensor:
        state = _draws(query, options[0])
        ctx.save_for_backward(query, key, value, mask)
        ctx.wanted, ctx.options, ctx.more = list(ctx.needs_input_grad[:4]), options, more
        ctx.state = {name: tensor.clone() for name, tensor in state.items()}
        return _attention([query, key, value, mask], ctx.wanted, *options, **more, **state)

    @staticmethod
    @torch.autograd.function.once_differentiable  # type: ignore[untyped-decorator]
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        state = {name: tensor.clone() for name, tensor in ctx.state.items()}
        inputs, wanted = list(ctx.saved_tensors), ctx.wanted
        gradients = iter(_attention_backward(gradient.resolve_neg(), inputs, wanted, *ctx.options, **ctx.more, **state))
        return (*[next(gradients) if want else None for want in wanted], None, None)


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **more: Any,
) -> Tensor:
    tensors, options = (query, key, value, attn_mask), (dropout_p, is_causal)
    if private.prefers_math_attention() or not _can_go_whole(*tensors):
        return private.composed(aten.scaled_dot_product_attention.default, *tensors, *options, **more)
    more = {"scale": None, "enable_gqa": False} | more
    if _needs_gradient(*tensors):
        return _Attention.apply(*tensors, options, more)
    return _attention(tensors, [False] * 4, *options, **more, **_draws(query, dropout_p))


def _biased(gates: Tensor, bias: Tensor | None) -> Tensor:
    return gates if bias is None else gates + bias


def lstm_cell(inputs: Tensor, hidden: Tensor, cell: Tensor, input_bias: Any = None, hidden_bias: Any = None) -> Any:
    gates = _biased(inputs, input_bias) + _biased(hidden, hidden_bias)
    entering, kept, _, leaving = gates.sigmoid().chunk(4, 1)
    cell = torch.addcmul(kept * cell, entering, gates.narrow(1, 2 * cell.size(1), cell.size(1)).tanh())
    return leaving * cell.tanh(), cell, gates


def gru_cell(inputs: Tensor, hidden: Tensor, last: Tensor, input_bias: Any = None, hidden_bias: Any = None) -> Any:
    sizes = [2 * last.size(1), last.size(1)]
    input_gates, input_news = _biased(inputs, input_bias).split(sizes, 1)
    hidden_gates, hidden_news = _biased(hidden, hidden_bias).split(sizes, 1)
    reset, kept = (input_gates + hidden_gates).sigmoid().chunk(2, 1)
    news = torch.addcmul(input_news, reset, hidden_news).tanh()
    return torch.addcmul(news, kept, last - news), news


def _check_bags(weight: Tensor, indices: Tensor, offsets: Tensor, mode: int, scales: Tensor | None) -> None:
    """The worker looks at the offsets, so that nothing waits."""
    if weight.ndim != 2 or not weight.is_floating_point():
        raise TorchArgumentError(f"weight has to be a matrix of floats, not {weight.dtype} {tuple(weight.shape)}")
    for name, x in (("indices", indices), ("offsets", offsets)):
        if x.ndim != 1 or x.dtype not in (torch.int32, torch.int64):
            raise TorchArgumentError(f"{name} has to be a vector of int32 or int64, not {x.dtype} {tuple(x.shape)}")
    if mode not in (_SUM, _MEAN, _MAX):
        raise TorchArgumentError(f"embedding_bag has no mode {mode}")
    if scales is not None and (mode != _SUM or scales.dtype is not weight.dtype or scales.shape != indices.shape):
        raise TorchArgumentError("per_sample_weights needs mode='sum', the dtype of weight and the shape of indices")
    if len(offsets):
        ends = aten.constant_pad_nd(offsets[1:], (0, 1), len(indices))
        aten._assert_async.msg(
            (offsets <= ends).all() & (offsets[0] == 0),
            "the offsets of embedding_bag have to start at 0, never fall, and not pass the number of indices",
        )


def _greatest(rows: Tensor, bags: Tensor, count: int) -> Tensor:
    """As in torch's kernels, the first of equals gets the whole gradient, and a NaN counts only first in its bag."""
    values, places, none = rows.detach(), bags[:, None].expand_as(rows), len(rows)
    positions = torch.arange(none, device=rows.device)
    firsts = bags.new_full((count,), none).scatter_reduce(0, bags, positions, "amin")
    leading = (firsts[bags] == positions)[:, None] & values.isnan()
    values = values.masked_fill(values.isnan(), -math.inf).masked_fill(leading, math.inf)
    most = values.new_full((count, rows.size(1)), -math.inf).scatter_reduce(0, places, values, "amax")
    candidates = torch.where(values == most[bags], positions[:, None], none)
    chosen = bags.new_full(most.shape, none).scatter_reduce(0, places, candidates, "amin")
    return aten.constant_pad_nd(rows, (0, 0, 0, 1)).gather(0, chosen)  # An empty bag takes the row of zeros.


def embedding_bag(
    weight: Tensor,
    indices: Tensor,
    offsets: Tensor,
    scale_grad_by_freq: bool = False,
    mode: int = 0,
    sparse: bool = False,
    per_sample_weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> Any:
    """Only the first result is ever used."""
    if scale_grad_by_freq or sparse:
        raise UnimplementedError("on a worker, embedding_bag takes neither `sparse` nor `scale_grad_by_freq`")
    _check_bags(weight, indices, offsets, mode, per_sample_weights)
    count = len(offsets) - include_last_offset
    if count < 0:
        raise TorchArgumentError("include_last_offset needs at least one offset")
    positions = torch.arange(len(indices), device=weight.device)
    bags = (torch.bucketize(positions, offsets.long().contiguous(), right=True) - 1).clamp_(min=0)
    if padding_idx is not None:
        bags = bags.masked_fill(indices == padding_idx % len(weight), count)  # to a bag that is dropped
    rows = torch.nn.functional.embedding(indices, weight)
    if mode == _MAX:
        reduced = _greatest(rows, bags, count + 1)
    else:
        rows = rows.to(torch.promote_types(rows.dtype, torch.float32))  # A long sum would stall in 16 bits.
        rows = rows if per_sample_weights is None else rows * per_sample_weights[:, None]
        reduced = rows.new_zeros(count + 1, weight.size(1)).index_add(0, bags, rows)
    if mode == _MEAN:
        reduced = reduced / bags.new_zeros(count + 1).index_add_(0, bags, torch.ones_like(bags)).clamp_(min=1)[:, None]
    return reduced[:count].to(weight.dtype, copy=True), bags, bags, bags


LAYERS: dict[str, Kernel] = {
    "embedding_bag": embedding_bag,
    "embedding_bag.padding_idx": embedding_bag,
    "linear": linear,
    "scaled_dot_product_attention": attention,
    "_thnn_fused_lstm_cell": lstm_cell,
    "_thnn_fused_gru_cell": gru_cell,
}
