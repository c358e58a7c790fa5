"""What both sides know of each op that may be called: ATen's from the allow-list, and a few of our own."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from farside.core.errors import UnimplementedError
from farside.ops.aten import private
from farside.ops.aten.allowed import ALLOWED, NORMS, UNSIZED, WHOLE, family_of
from farside.ops.aten.private import Parameter

STATE_BYTES = 5056  # of the CPU's generator; a GPU's takes the first few
STATE = "random_state"  # the keyword under which a random op is given its generator's state

_TYPES = {"Tensor", "number", "float", "int", "bool", "str", "Device", "Generator", "complex"}
_SIZED_BY_NUMBERS = ("arange", "range")
_POSITIONS = {"tril": "diagonal", "triu": "diagonal", "roll": "shifts"}  # integers that have no say in a shape
_UNDECLARED_WRITES = {"native_batch_norm": ("running_mean", "running_var")}


@dataclass(frozen=True, eq=False)
class Operator:
    name: str
    family: str
    function: Callable[..., Any]
    meta: Callable[..., Any] | None  # the same for meta tensors; None if only running it tells the results' sizes
    parameters: dict[str, Parameter]
    loose: frozenset[str]  # parameters whose numbers are operands, and not part of a signature
    random: bool = False
    results: int = 1
    strict: Callable[..., Any] | None = None  # a quicker `function`, which takes no number in place of a tensor

    def named(self, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
        """All arguments by name, with the defaults."""
        defaults = {name: parameter.default for name, parameter in self.parameters.items()}
        return defaults | dict(zip(self.parameters, args, strict=False)) | kwargs


def _attention_meta(inputs: list[Any], *options: Any, enable_gqa: bool = False, scale: Any = None) -> Any:
    """torch's own takes milliseconds, and a model that generates text needs it anew for each token."""
    query, key, value, _ = inputs
    if not query.dtype == key.dtype == value.dtype:
        raise RuntimeError(f"query, key and value need one dtype, not {query.dtype}, {key.dtype} and {value.dtype}")
    least = 3 if enable_gqa else 2
    if min(query.ndim, key.ndim, value.ndim) < least or (query.size(-1), key.size(-2)) != (
        key.size(-1),
        value.size(-2),
    ):
        raise RuntimeError(f"query {query.shape}, key {key.shape} and value {value.shape} do not fit together")
    batches = {(*x.shape[:-3], query.size(-3)) if enable_gqa else x.shape[:-2] for x in (query, key, value)}
    batch = batches.pop() if len(batches) == 1 else torch.broadcast_shapes(*batches)
    shape = (*batch, query.size(-2), value.size(-1))
    return torch.empty_like(query) if shape == query.shape else query.new_empty(shape)


def attention_inputs(inputs: list[Any], wanted: list[bool], dropout_p: float) -> list[Any]:
    """As both passes give them to torch, which picks a kernel by them. Each kernel has its own way to drop weights.

    A hook for saved tensors may change their strides between the passes.
    """
    if dropout_p:
        inputs = [x if x is None or x.stride()[-1:] == (1,) else x.contiguous() for x in inputs]
    return [x.detach().requires_grad_() if want else x for x, want in zip(inputs, wanted, strict=True)]


def _attend(inputs: list[Any], wanted: list[bool], dropout_p: float, *options: Any, **more: Any) -> Any:
    inputs = attention_inputs(inputs, wanted, dropout_p)
    with torch.enable_grad():
        output = torch.nn.functional.scaled_dot_product_attention(*inputs, dropout_p, *options, **more)
    return output, [x for x, want in zip(inputs, wanted, strict=True) if want]


def _attention(*args: Any, **more: Any) -> Any:
    return _attend(*args, **more)[0].detach()


def _attention_backward(gradient: Any, *args: Any, **more: Any) -> Any:
    """It runs the forward pass again, since what that saves differs with the kernel that the worker's torch picks."""
    return list(torch.autograd.grad(*_attend(*args, **more), gradient))


def _attention_backward_meta(gradient: Any, inputs: list[Any], wanted: list[bool], *options: Any, **more: Any) -> Any:
    return [torch.empty_like(x) for x, want in zip(inputs, wanted, strict=True) if want]


def _seeded_state(seed: int, device: torch.device) -> Any:
    """It stays in the host's memory, where the generator of any device is set from."""
    state = torch.Generator(device).manual_seed(seed).get_state()
    return torch.nn.functional.pad(state, (0, STATE_BYTES - len(state)))


def _seeded_state_meta(seed: int, device: torch.device) -> Any:
    return torch.empty(STATE_BYTES, dtype=torch.uint8, device=device)


def _own(name: str, function: Callable[..., Any], meta: Callable[..., Any], names: str, loose: str) -> Operator:
    parameters = {name: Parameter(name, "", False, False, None) for name in names.split()}
    return Operator(name, name, function, meta, parameters, frozenset(loose.split()))


ATTENTION = _own(
    "scaled_dot_product_attention",
    _attention,
    _attention_meta,
    "inputs wanted dropout_p is_causal scale enable_gqa",
    "dropout_p scale",
)
ATTENTION_BACKWARD = _own(
    "scaled_dot_product_attention_backward",
    _attention_backward,
    _attention_backward_meta,
    "gradient inputs wanted dropout_p is_causal scale enable_gqa",
    "dropout_p scale",
)
SEEDED_STATE = _own("manual_seed", _seeded_state, _seeded_state_meta, "seed device", "seed")
_OWN = {operator.name: operator for operator in (ATTENTION, ATTENTION_BACKWARD, SEEDED_STATE)}
_LIKE_THE_INPUT = ("fractional_max_pool3d_backward", "multi_margin_loss_backward", "multilabel_margin_loss_backward")
_METAS: dict[str, Callable[..., Any]] = {
    # torch has none for these.
    "_sample_dirichlet": lambda x, *options: x.new_empty(x.shape),
    **dict.fromkeys(_LIKE_THE_INPUT, lambda gradient, x, *options: x.new_empty(x.shape)),
}


def refusal(name: str) -> UnimplementedError:
    return UnimplementedError(
        f"aten::{name[:100]} is not among the ops that a worker runs; move its inputs to the client with .cpu()"
    )


@functools.cache
def operator_named(name: str) -> Operator:
    """Raises unless a worker runs the op."""
    if name in _OWN:
        return _OWN[name]
    family = family_of(name)
    op = private.overload(name) if family in ALLOWED else None
    if op is None or (private.has_kernel(name, "CompositeImplicitAutograd") != (name in WHOLE)):
        raise refusal(name)
    parameters = private.parameters_of(op)
    if any(p.type not in _TYPES for p in parameters) or name == "conj_physical":  # That may give its very input.
        raise refusal(name)
    if family in UNSIZED | NORMS and any(p.is_out for p in parameters):
        raise refusal(name)
    if not any(p.type in ("Tensor", "Device") for p in parameters):
        raise refusal(name)
    undeclared = _UNDECLARED_WRITES.get(family, ())
    numbers = () if family in _SIZED_BY_NUMBERS else ("Tensor", "number", "float")
    function = private.function_of(op)
    return Operator(
        name,
        family,
        function,
        None if family in UNSIZED else _METAS.get(name, function),
        {p.name: p._replace(written=p.written or p.name in undeclared) for p in parameters},
        frozenset(p.name for p in parameters if p.type in numbers or p.name == _POSITIONS.get(family)),
        torch.Tag.nondeterministic_seeded in op.tags,
        private.count_results(op),
        private.strict_function_of(op),
    )
