"""Running the samples of torch's own OpInfo table on the CPU and on a worker, forward and backward."""

import functools
import itertools
from typing import NamedTuple

import torch
from torch.utils._pytree import tree_leaves, tree_map

import farside as far

# They give whatever their memory held, so only shapes and dtypes are compared.
UNDEFINED = {"empty", "empty_like", "empty_permuted", "empty_strided", "new_empty", "new_empty_strided"}
# Attention may take another of its kernels on the worker, which rounds in other places. For the rest, torch's defaults.
_TOLERANCES = {torch.bfloat16: {"rtol": 0.016, "atol": 0.01}}


class Outcome(NamedTuple):
    verdict: str  # "passed", "raised" or "wrong"
    detail: str = ""


def _copy_to(device, value):
    """With the same strides and offset, in a copy of the whole storage."""
    if isinstance(value, torch.device) or (isinstance(value, str) and value == "cpu"):
        return device
    if not isinstance(value, torch.Tensor):
        return value
    if value.layout is not torch.strided or value.is_conj() or value.is_neg():
        return value.detach().to(device, copy=True).requires_grad_(value.requires_grad)
    whole = torch.empty(0, dtype=value.dtype).set_(value.untyped_storage()).to(device, copy=True)
    copy = whole.as_strided(value.shape, value.stride(), value.storage_offset())
    return copy.detach().requires_grad_(value.requires_grad)


def _into_new_tensors(op, first, *args, **kwargs):
    like = op(first, *args, **kwargs)
    out = tree_map(lambda result: result.new_empty(0), like if isinstance(like, torch.Tensor) else tuple(like))
    op(first, *args, **kwargs, out=out)
    return out


def _forms_of(op):
    """The ways to call it, each with whether it can be differentiated."""
    yield op, True
    if op.inplace_variant is not None:
        yield op.inplace_variant, False
    if op.supports_out:
        yield functools.partial(_into_new_tensors, op), False


def _run(op, form, sample, device):
    """The results, the inputs as they are afterwards, and the gradients."""
    first, args, kwargs = tree_map(
        lambda value: _copy_to(device, value),
        (sample.input, sample.args, sample.kwargs),
        is_leaf=lambda value: isinstance(value, torch.Size),
    )
    if op.name == "tensor_split":  # torch wants its positions on the CPU
        args = sample.args
    torch.manual_seed(0)
    with torch.set_grad_enabled(form[1]):
        results = tree_leaves(form[0](first, *args, **kwargs))
    inputs = [x for x in tree_leaves((first, args, kwargs)) if isinstance(x, torch.Tensor)]
    if op.name in UNDEFINED:
        results = [torch.zeros_like(result) for result in results]
    outputs = [x for x in results if isinstance(x, torch.Tensor) and x.requires_grad]
    gradients = ()
    if outputs and form[1]:
        weights = [torch.linspace(0.5, 1.5, x.numel()).to(x.dtype).view(x.shape).to(x.device) for x in outputs]
        gradients = torch.autograd.grad(outputs, [x for x in inputs if x.requires_grad], weights, allow_unused=True)
    return [x.detach().cpu() if isinstance(x, torch.Tensor) else x for x in (*results, *inputs, *gradients)]


def _outcome(op, form, sample, dtype, expected):
    try:
        actual = _run(op, form, sample, "farside")
        report = far.clear_error()
        if report is not None:
            raise report.error
    except Exception as error:
        far.clear_error()
        return Outcome("raised", f"{type(error).__name__}: {error}")
    try:
        torch.testing.assert_close(actual, expected, equal_nan=True, **_TOLERANCES.get(dtype, {}))
    except (AssertionError, TypeError) as error:
        return Outcome("wrong", f"{error} for {form[0]!r:.40} of {sample.summary()}")
    return Outcome("passed")


def outcomes(op, dtype, most):
    """For up to `most` samples, spread over all that the op has. Those that fail on the CPU are left out."""
    if dtype not in op.supported_dtypes("cpu"):
        return
    differentiable = op.supports_autograd and (dtype.is_floating_point or dtype.is_complex)
    torch.manual_seed(0)
    samples = list(
        op.sample_inputs("cpu", dtype, requires_grad=differentiable and dtype in op.supported_backward_dtypes("cpu"))
    )
    chosen = itertools.islice(reversed(samples), 0, None, max(1, -(-len(samples) // most)))
    for sample, form in itertools.product(chosen, _forms_of(op)):
        try:
            expected = _run(op, form, sample, "cpu")
        except Exception:
            continue
        yield _outcome(op, form, sample, dtype, expected)
