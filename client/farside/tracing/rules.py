"""Gradients of the ops that hold programs."""

from __future__ import annotations

from typing import Any

from farside.array_api.tensor import Tensor, wrap
from farside.autodiff.custom import check_no_outsider_needed, filled
from farside.autodiff.registry import RecordedOp, builtin
from farside.autodiff.tape import GradientTape
from farside.core.errors import UnimplementedError
from farside.graph.passes import pruned
from farside.graph.program import decode, infer
from farside.tracing.control import cond
from farside.tracing.replay import replay
from farside.tracing.trace import current_trace


@builtin("cond", inputs=True, variables=lambda attrs: attrs.get("variables", ()))
def _cond(op: RecordedOp, *upstream: Tensor | None) -> Any:
    """Another cond, each of whose branches runs the forward one again under a tape."""
    predicate, *inputs = op.inputs
    given = {position: g for position, g in enumerate(upstream) if g is not None}
    variables = op.attrs.get("variables", ())
    wanted = [position for position, needed in enumerate(op.needs) if needed and position not in variables]

    def backward(name: str) -> list[Tensor]:
        program, trace = decode(op.attrs[name]), current_trace()
        program = pruned(program, [program.outputs[position] for position in given])
        if any(not program.variables.isdisjoint(node.inputs) for node in program.nodes):
            raise UnimplementedError(
                "there is no gradient through a cond whose result uses a variable that it also updates; "
                "update the variable outside the branches",
                op=op.name,
            )
        assert trace is not None and trace.default is not None
        # An input may stand in two places, and each place needs its own gradient.
        with GradientTape() as tape:
            sources = {n: inputs[n - 1].to_device(trace.default) for n in wanted}
            tape.watch(list(sources.values()))
            handles = [sources.get(n, x)._handle() for n, x in enumerate(inputs, 1)]
            outputs = [wrap(handle) for handle in replay(program, handles, {}, trace.default)]
        gradients = tape.gradient(outputs, list(sources.values()), list(given.values()))
        return filled(gradients, list(sources.values()))

    found = dict(zip(wanted, cond(predicate, lambda: backward("if_true"), lambda: backward("if_false")), strict=True))
    return [found.get(position) for position in range(len(op.needs))]


@builtin("while_loop", variables=lambda attrs: attrs.get("variables", ()))
def _while_loop(op: RecordedOp, *upstream: Tensor | None) -> Any:
    raise UnimplementedError(
        "there is no gradient through while_loop; write a Python loop of fixed length, or give it a custom_gradient",
        op=op.name,
    )


@builtin("custom_gradient", inputs=True)
def _custom_gradient(op: RecordedOp, *upstream: Tensor | None) -> Any:
    attrs, count = op.attrs, len(upstream)
    outsiders = count + len(attrs["gives"])
    captures = outsiders + attrs["outsiders"]
    check_no_outsider_needed(attrs["name"], op.needs[outsiders:captures])
    inputs = op.inputs
    handles = [x._handle() for x in (*filled(upstream, inputs[:count]), *inputs[captures:])]
    program = decode(attrs["backward"])
    infer(program, [handle.spec for handle in handles])  # Nothing has checked it yet, as the forward pass ignores it.
    gradients = iter(replay(program, handles, {}, op.device))
    found = [wrap(next(gradients)) if gives else None for gives in attrs["gives"]]
    return [*[None] * count, *found, *[None] * (len(inputs) - outsiders)]
