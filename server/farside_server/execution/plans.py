"""Checking a signature from a client, and preparing to run it."""

from __future__ import annotations

import itertools
import struct
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, NoReturn

import numpy as np

import farside.graph  # noqa: F401 (it defines the ops that run traced functions)
from farside.core.dtypes import DType
from farside.core.errors import FarsideError, InvalidArgumentError, translate
from farside.core.tensor_spec import TensorSpec
from farside.core.wire.attrs import decode_attr
from farside.core.wire.codec import cached_spec, decode_layout
from farside.core.wire.protocol import CUT_WORDS, WORD, padded
from farside.graph.fusion.nodes import may_wait
from farside.ops.folds import LARGE_BYTES
from farside.ops.mesh.moves import MOVE
from farside.ops.state import RECEIVE
from farside.ops.table import Kernel, Op, infer_outputs, lookup, may_be_open, workspace_bytes
from farside_protos import worker_pb2 as pb
from farside_server.backends.protocol import Backend
from farside_server.execution.memory import TENSOR_OVERHEAD
from farside_server.execution.open_ops import QUICK_ELEMENTS, OpenOp

# An op that allocates no more than this draws on its queue's credit instead of asking the budget.
SMALL_BYTES = 64 << 10
_QUICK_BYTES = 4096


class Input(NamedTuple):
    at: int  # in words, from the start of the instruction
    shape: tuple[int, ...]
    dtype: DType
    inline: bool


@dataclass(slots=True)
class Plan:
    name: str
    inputs: tuple[Input, ...]
    width: int  # of an instruction, in words
    kernel: Kernel
    op: Op | None = None  # None if the signature was refused, in which case the kernel raises the reason
    attrs: dict[str, Any] = field(default_factory=dict)
    peers: tuple[pb.Endpoint, ...] = ()
    outputs: tuple[TensorSpec, ...] = ()
    multiple: bool = False
    inplace: Callable[..., Any] | None = None
    ordered: bool = False
    charge: int = 0  # bytes to reserve before running
    workspace: int = 0  # those of them that it needs even in place
    unsized: bool = False  # it may allocate more than that, which is counted afterwards
    demand: Callable[..., int] | None = None
    quick: bool = False  # sure to take only microseconds
    may_wait: bool = False  # to run with the ops that follow it; see `fuser`
    brief: bool = False  # it takes little time and memory and changes nothing, so it may run before those that wait
    counted: bool = True
    step_of: str = ""
    runs: int = 0
    plain_inputs: int = 0  # 1 or 2 if the op only makes one small output from that many stored inputs, or else 0
    first_shape: tuple[int, ...] = ()
    second_shape: tuple[int, ...] = ()
    open: OpenOp | None = None
    # For a small op that `carries` another: reads the ids of its inputs from the code, and then its last input's bytes.
    operands: Callable[[bytes, int], tuple[Any, ...]] | None = None


def compile_plan(encoded: bytes, backend: Backend) -> Plan:
    """Raises only if the instruction's layout cannot be known. Any other fault fails each op that uses the plan."""
    signature = pb.Signature.FromString(encoded)
    starts = list(itertools.accumulate(map(_words, signature.inputs), initial=2))
    name, width = signature.op[:200], starts.pop()
    try:
        inputs, inline_bytes = [], 0
        for start, item in zip(starts, signature.inputs, strict=True):
            shape, dtype, nbytes = decode_layout(item.spec)
            inputs.append(Input(start, shape, dtype, item.inline))
            inline_bytes += nbytes * item.inline
        plan = Plan(name, tuple(inputs), width, _raiser(InvalidArgumentError()))
        _resolve(plan, signature, inline_bytes, backend)
        if signature.open:
            _open(plan, signature, backend)
    except Exception as error:
        return Plan(name, (), width, _raiser(translate(error)))
    return plan


def _words(item: pb.Signature.Input) -> int:
    """How much of an instruction an input takes."""
    if not item.inline:
        return 1 + sum(CUT_WORDS[letter] for letter in item.cut)
    try:
        return padded(decode_layout(item.spec)[2]) // WORD
    except FarsideError:
        if not item.HasField("nbytes"):
            raise
        return padded(item.nbytes) // WORD


def _raiser(error: FarsideError) -> Kernel:
    kind, message = type(error), error.message

    def kernel(*arrays: Any) -> NoReturn:
        raise kind(message)

    return kernel


def _resolve(plan: Plan, signature: pb.Signature, inline_bytes: int, backend: Backend) -> None:
    op = plan.op = lookup(signature.op)
    specs = [cached_spec(item.shape, item.dtype) for item in plan.inputs]
    plan.attrs = {name: decode_attr(value) for name, value in signature.attrs.items()}
    plan.peers, plan.step_of = tuple(signature.peers), signature.step_of[:200]
    plan.outputs, plan.multiple = infer_outputs(op, specs, plan.attrs)
    plan.kernel = backend.bind(op, specs, plan.attrs, plan.outputs, plan.multiple)
    plan.counted = op is not RECEIVE
    if signature.reuse and specs and plan.outputs == (specs[0],):
        plan.inplace, plan.ordered = backend.inplace(op, specs), op.ordered

    output_bytes = sum(spec.nbytes or 0 for spec in plan.outputs)
    small = output_bytes <= SMALL_BYTES
    plan.charge = TENSOR_OVERHEAD * len(plan.outputs) + (output_bytes if op.allocates or small else inline_bytes)
    plan.workspace = workspace_bytes(op, specs, plan.attrs)
    plan.charge += plan.workspace
    plan.unsized = any(spec.nbytes is None for spec in plan.outputs) or not (op.allocates or small)
    plan.demand = backend.demand(op) if plan.unsized else None
    moved = output_bytes + sum(spec.nbytes or 0 for spec in specs)
    open_ended = op.stateful or op.version or plan.unsized or plan.attrs
    plan.quick = moved <= _QUICK_BYTES and backend.small_ops_are_quick and not open_ended
    if backend.fuses:
        plan.may_wait = may_wait(op, specs, plan.attrs, plan.outputs) and not plan.quick  # the reader holds none back
        plan.brief = _is_brief(op, plan, specs, moved)
    if op.carries and plan.charge <= SMALL_BYTES and not (plan.unsized or plan.peers or backend.fuses):
        *stored, last = plan.inputs
        if last.inline and not any(item.inline for item in stored):
            plan.operands = struct.Struct(f"<{len(stored)}q{specs[-1].nbytes}s").unpack_from
    scalars_do = isinstance(op.kernel, np.ufunc)  # An open op may have stored one for an array with no dimensions.
    plain = not (op.stateful or plan.multiple or plan.inplace or plan.unsized or any(i.inline for i in plan.inputs))
    if (
        plain
        and small
        and not plan.may_wait
        and plan.workspace <= SMALL_BYTES
        and len(specs) in (1, 2)
        and (scalars_do or all(x.ndim for x in specs))
    ):
        plan.plain_inputs = len(specs)
        plan.first_shape, plan.second_shape = plan.inputs[0].shape, plan.inputs[-1].shape


def _open(plan: Plan, signature: pb.Signature, backend: Backend) -> None:
    assert plan.op is not None
    if not (backend.fuses and may_be_open(plan.op, signature.reuse) and len(plan.inputs) in (1, 2)):
        raise InvalidArgumentError(f"{plan.name} cannot have an open signature here")
    inputs = [
        (own.at, own.dtype if own.inline else None, item.cut)
        for own, item in zip(plan.inputs, signature.inputs, strict=True)
    ]
    plan.open = OpenOp(
        plan.op, plan.kernel, [cached_spec(x.shape, x.dtype) for x in plan.inputs], inputs, signature.reuse
    )
    plan.charge, plan.quick, plan.plain_inputs = TENSOR_OVERHEAD + 16 * QUICK_ELEMENTS, True, 0


def _is_brief(op: Op, plan: Plan, specs: list[TensorSpec], moved: int) -> bool:
    if op is MOVE:
        length = specs[0].shape[plan.attrs["axis"]] or 0
        rows = sum(stop - start for _, start, stop in plan.attrs["sends"])
        return 8 * rows <= length and (plan.outputs[0].nbytes or 0) <= max(LARGE_BYTES, (specs[0].nbytes or 0) // 64)
    if op.stateful or op.version or plan.inplace or any(spec.nbytes is None for spec in plan.outputs):
        return False
    return moved < LARGE_BYTES or (not op.allocates and not any(spec.ndim for spec in specs[1:]))
