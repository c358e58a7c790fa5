"""Branches and loops that run on the device, so that the client never waits for their conditions."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from farside.array_api.creation import asarray
from farside.array_api.tensor import Tensor, TensorLike, shaped, wrap, wrapper_of
from farside.core import nest
from farside.core.errors import DTypeError, InvalidArgumentError
from farside.graph.ops import COND, ITERATION, WHILE_LOOP, check_predicate
from farside.graph.passes import has_effect
from farside.graph.program import Program, encode
from farside.ops.collectives import COLLECTIVES
from farside.ops.table import Op
from farside.ops.variables import READ
from farside.runtime import SCOPE, Call, Device, Handle, dispatch_call, place, to_handles, within
from farside.tracing.launch import Needs
from farside.tracing.snapshots import only_read, with_snapshot
from farside.tracing.trace import Body, current_trace
from farside.tracing.values import ANYWHERE

_NUMBERS = (int, float, complex)


def cond(pred: TensorLike, true_fn: Callable[..., Any], false_fn: Callable[..., Any], *operands: Any) -> Any:
    """`true_fn(*operands)` if `pred` is true, and otherwise `false_fn(*operands)`.

    Both are traced, and one runs, on one device. They must give the same nesting, shapes and dtypes.
    """
    _check_callable(true_fn=true_fn, false_fn=false_fn)
    if isinstance(pred, bool | np.bool_):
        return (true_fn if pred else false_fn)(*operands)
    (predicate,) = to_handles(COND, (pred,), keep=True)
    check_predicate(predicate.spec, "the predicate of cond")
    near = [predicate.device, *[x.device for x in nest.flatten(operands)[0] if isinstance(x, Tensor)]]
    bodies = [Body(f"the {which} branch of cond", near) for which in ("true", "false")]
    with bodies[0].tracing():
        leaves, layout = nest.flatten(true_fn(*operands))
    with bodies[1].tracing():
        others = nest.leaves_as(layout, false_fn(*operands))
    if others is None or [leaf is None for leaf in leaves] != [other is None for other in others]:
        raise InvalidArgumentError("both branches of cond must give results that are nested alike", op=COND.name)

    def finish(body: Body, ours: list[Any], theirs: list[Any]) -> Program:
        with body.tracing():
            return body.finish([_handle(x, like) for x, like in zip(ours, theirs, strict=True) if x is not None])

    first, second = finish(bodies[0], leaves, others), finish(bodies[1], others, leaves)
    outputs = iter(_issue(COND, [predicate], bodies, {"if_true": first, "if_false": second}, {}))
    return nest.unflatten(layout, [leaf if leaf is None else wrapper_of(leaf)(next(outputs)) for leaf in leaves])


def while_loop(
    cond: Callable[..., Any], body: Callable[..., Any], loop_vars: Any, *, maximum_iterations: TensorLike | None = None
) -> Any:
    """Repeat `loop_vars = body(*loop_vars)` while `cond(*loop_vars)` is true, and return the final `loop_vars`.

    `loop_vars` is a list or tuple whose items are tensors, numbers, or nested lists and dicts of them. Anything else,
    such as a single tensor, is passed to `cond` and `body` as their only argument. `body` must return values with the
    same nesting, shapes and dtypes. If `maximum_iterations` is given, the loop stops after that many at most.

    Both functions are traced, and the whole loop runs on one device, so the client does not wait for the condition.
    """
    _check_callable(cond=cond, body=body)
    several = isinstance(loop_vars, tuple | list)
    leaves, layout = nest.flatten(loop_vars)
    carried = [to_handles(WHILE_LOOP, (leaf,), keep=True)[0] for leaf in leaves]
    near = [handle.device for handle in carried]
    test, step = Body("the condition of while_loop", near), Body("the body of while_loop", near)

    def nested(handles: Iterable[Handle]) -> Any:
        return nest.unflatten(layout, [wrapper_of(leaf)(x) for leaf, x in zip(leaves, handles, strict=True)])

    def run(trace: Body, function: Callable[..., Any]) -> Any:
        trace.iteration = trace.argument(ITERATION, trace.device)
        state = nested([trace.argument(x.known_spec(), trace.device) for x in carried])
        return function(*state) if several else function(state)

    with test.tracing():
        going = asarray(run(test, cond))
        check_predicate(going._spec(), "the condition of while_loop")
        if maximum_iterations is not None:
            assert test.iteration is not None
            going = going & (wrap(test.iteration) < maximum_iterations)
        condition = test.finish([going._handle()])
    with step.tracing():
        returned = run(step, body)
        results = nest.leaves_as(layout, returned)
        if results is None and (not several or (results := nest.leaves_as(layout, [returned])) is None):
            raise InvalidArgumentError(
                "the body of while_loop must return values nested as loop_vars is", op="while_loop"
            )
        program = step.finish([_handle(result, wrap(x)) for result, x in zip(results, carried, strict=True)])
    programs = {"condition": condition, "body": program}
    return nested(_issue(WHILE_LOOP, carried, [test, step], programs, {"carried": len(carried)}))


def _check_callable(**functions: Any) -> None:
    for name, function in functions.items():
        if not callable(function):
            raise DTypeError(f"{name} must be a function, such as a lambda, not {type(function).__name__}")


def _handle(value: Any, like: Any) -> Handle:
    """A Python number takes the dtype of its counterpart, where NumPy's promotion would give it that."""
    if isinstance(value, Tensor):
        return value._handle()
    if type(value) not in _NUMBERS:
        return asarray(value)._handle()
    return asarray(value, dtype=np.result_type(value, like if type(like) in _NUMBERS else shaped(like).dtype))._handle()


def _joined(bodies: Sequence[Body], programs: Sequence[Program]) -> tuple[list[Handle], list[Program]]:
    """All that any of the bodies has captured, and their programs made to take that after their arguments."""
    captures = list(dict.fromkeys(handle for body in bodies for handle in body.captures.values()))
    return captures, [
        program.replace(inputs=[*body.arguments, *map(body.capture, captures)])
        for body, program in zip(bodies, programs, strict=True)
    ]


def _issue(
    op: Op, leading: list[Handle], bodies: list[Body], named: dict[str, Program], attrs: dict[str, Any]
) -> Sequence[Handle]:
    captures, programs = _joined(bodies, list(named.values()))
    # Positions are counted from the end, which the op's inputs and the programs' share.
    variables = [n for n in range(-len(captures), 0) if any(p.inputs[n] in p.variables for p in programs)]
    pinned = [n for n in variables if not all(only_read(program, n) for program in programs)]
    demanded = {device for body in bodies for device in body.demanded} | {captures[n].device for n in pinned}
    inputs = [*leading, *captures]
    device = _device(op, inputs, demanded)
    for n in variables:
        # A branch reads ahead of time, so that its gradient can have the same value. A loop sees others' updates.
        if n not in pinned and (op is COND or captures[n].device is not device):
            (inputs[n],) = dispatch_call(Call(READ, (captures[n],), {}))
            programs = [with_snapshot(program, n) for program in programs]
    needs = Needs.of(programs)
    attrs |= {name: encode(program) for name, program in zip(named, programs, strict=True)}
    attrs["variables"] = tuple([len(inputs) + n for n in variables if inputs[n] is captures[n]])
    attrs["pure"] = not any(has_effect(node) for program in programs for node in program.nodes)
    attrs["linked"] = bool(needs.ops & COLLECTIVES)
    writes = {variable._resource: variable for body in bodies for variable in body.written.values()}
    if current_trace() is None:
        needs.check(device)
    scope = SCOPE.get()
    with within(scope.replace(device=device, by_name=False) if demanded else scope):
        return dispatch_call(Call(op, tuple(inputs), attrs, device, tuple(writes.values())))


def _device(op: Op, inputs: list[Handle], demanded: set[Device]) -> Device:
    demanded.discard(ANYWHERE)
    if len(demanded) > 1:
        raise InvalidArgumentError(
            f"{op.name} runs on one device, but its code names, or updates variables on, "
            f"{' and '.join(sorted(map(str, demanded)))}; move the work for all but one of them outside",
            op=op.name,
        )
    if demanded:
        return next(iter(demanded))
    call, trace = Call(op, tuple(inputs), {}), current_trace()
    return place(call, SCOPE.get()) if trace is None else trace.place(call)
