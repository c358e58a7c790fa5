"""The ops whose attributes are programs, and those by which the parts of one program reach each other.

Some attributes are only for the client. `variables` has the positions of the inputs that are variables, and `pure` says
that the op may be dropped if its outputs are unused. `linked` says that its programs hold a collective.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from farside.core.dtypes import BOOLEAN
from farside.core.errors import DTypeError, InvalidArgumentError
from farside.core.tensor_spec import TensorSpec
from farside.graph.interpreter import Allowance, Interpreter
from farside.graph.program import Program, compatible, decode, infer
from farside.ops.collectives import agreed
from farside.ops.environment import Environment, Resource
from farside.ops.shapes import INDEX, integer, product
from farside.ops.state import TO_DEVICE
from farside.ops.table import Kernel, Op, define

ITERATION = TensorSpec((), INDEX)


def _define(name: str, prepare: Callable[..., tuple[list[TensorSpec], Kernel]]) -> Op:
    """`prepare(*specs, **attrs)` gives the specs of the outputs and the kernel. Each reserves its own memory."""

    def kernel(env: Environment, *values: Any, **attrs: Any) -> Any:
        return prepare(*[TensorSpec(value.shape, value.dtype) for value in values], **attrs)[1](env, *values)

    return define(
        name,
        lambda *specs, **attrs: prepare(*specs, **attrs)[0],
        kernel,
        specialize=lambda *specs, **attrs: prepare(*specs, **attrs)[1],
        stateful=True,
        allocates=False,
    )


def _function(*specs: TensorSpec, program: bytes, linked: bool = False) -> tuple[list[TensorSpec], Kernel]:
    interpreter = Interpreter(decode(program), specs)
    return interpreter.outputs, lambda env, *values: interpreter.run(env, list(values))


def check_predicate(spec: TensorSpec, what: str) -> None:
    if spec.dtype not in BOOLEAN:
        raise DTypeError(f"{what} must be a boolean, not {spec.dtype}; compare it with something, as in x > 0")
    if product(spec.shape) not in (1, None):
        raise InvalidArgumentError(f"{what} must be one value, not shape {spec.shape}; reduce it with any or all")


def _cond(
    predicate: TensorSpec,
    /,
    *specs: TensorSpec,
    if_true: bytes,
    if_false: bytes,
    linked: bool = False,
    **for_client: Any,
) -> tuple[list[TensorSpec], Kernel]:
    check_predicate(predicate, "the predicate")
    yes, no = Interpreter(decode(if_true), specs), Interpreter(decode(if_false), specs)
    if len(yes.outputs) != len(no.outputs) or not all(map(compatible, yes.outputs, no.outputs)):
        raise InvalidArgumentError(
            f"both branches must give the same shapes and dtypes, not {yes.outputs} and {no.outputs}"
        )
    outputs = [
        TensorSpec([a if a == b else None for a, b in zip(first.shape, second.shape, strict=True)], first.dtype)
        for first, second in zip(yes.outputs, no.outputs, strict=True)
    ]

    def kernel(env: Environment, chosen: Any, *values: Any) -> list[Any]:
        taken = agreed(env, chosen, "the predicate of cond") if linked else np.asarray(chosen)
        return (yes if taken else no).run(env, list(values))

    return outputs, kernel


def _while_loop(
    *specs: TensorSpec, condition: bytes, body: bytes, carried: int, linked: bool = False, **for_client: Any
) -> tuple[list[TensorSpec], Kernel]:
    """Both programs take the number of the iteration, then the `carried` values, then the other inputs."""
    if not 0 <= integer(carried, "carried") <= len(specs):
        raise InvalidArgumentError(f"a loop with {len(specs)} inputs cannot carry {carried} of them")
    test, step = Interpreter(decode(condition), (ITERATION, *specs)), Interpreter(decode(body), (ITERATION, *specs))
    if len(test.outputs) != 1:
        raise InvalidArgumentError(f"the condition of a loop must give one value, not {len(test.outputs)}")
    check_predicate(test.outputs[0], "the condition")
    outputs = list(specs[:carried])

    def check_kept(results: list[TensorSpec]) -> None:
        if len(results) != carried or not all(map(compatible, outputs, results)):
            raise InvalidArgumentError(
                f"the body of a loop must keep shapes and dtypes, but it takes {outputs} and gives {results}"
            )

    check_kept(step.outputs)
    unsure = step.outputs != outputs

    def kernel(env: Environment, *inputs: Any) -> list[Any]:
        values, others, inner = list(inputs[:carried]), inputs[carried:], Allowance(env)
        to_device = env.bind(TO_DEVICE, [ITERATION], {}, [ITERATION], False)
        for iteration in itertools.count():
            env.check_cancelled()
            inner.used, number = 0, to_device(np.array(iteration, INDEX))
            (going,) = test.run(inner, [number, *values, *others])
            if not (agreed(env, going, "the condition of while_loop") if linked else np.asarray(going)):
                break
            values.insert(0, number)
            values += others
            values = step.run(inner, values)
            if unsure:
                check_kept([TensorSpec(value.shape, value.dtype) for value in values])
        return values

    return outputs, kernel


def _custom_gradient(*specs: TensorSpec, results: int, **for_client: Any) -> tuple[list[TensorSpec], Kernel]:
    """The identity of its first inputs. The others are there for its gradient."""
    count = integer(results, "results")
    return list(specs[:count]), lambda env, *values: values[:count]


def _send_rule(x: TensorSpec, /, *, peer: Any, slot: Any) -> tuple[()]:
    integer(peer, "peer")
    integer(slot, "slot")
    return ()


def _send(env: Environment, x: Any, /, *, peer: int, slot: int) -> tuple[()]:
    if isinstance(x, Resource):
        raise InvalidArgumentError("a variable cannot leave its device")
    env.send(peer, slot, x)
    return ()


def _receive_rule(*, peer: Any, slot: Any, shape: Any, dtype: Any) -> TensorSpec:
    spec = TensorSpec(shape, dtype)
    _send_rule(spec, peer=peer, slot=slot)
    return spec


def _receiver(*, peer: int, slot: int, shape: Any, dtype: Any) -> Kernel:
    spec = TensorSpec(shape, dtype)

    def kernel(env: Environment) -> Any:
        value = env.receive(peer, slot)
        if isinstance(value, Resource) or not spec.accepts(value.shape, value.dtype):
            raise InvalidArgumentError(f"expected {spec} from another device, and got {value.dtype} {value.shape}")
        return value

    return kernel


FUNCTION = _define("function", _function)
COND = _define("cond", _cond)
WHILE_LOOP = _define("while_loop", _while_loop)
CUSTOM_GRADIENT = _define("custom_gradient", _custom_gradient)
SEND = define("function.send", _send_rule, _send, stateful=True, allocates=False)
RECEIVE = define(
    "function.receive",
    _receive_rule,
    lambda env, **attrs: _receiver(**attrs)(env),
    specialize=_receiver,
    stateful=True,
    allocates=False,
)

_PROGRAMS = {FUNCTION: ("program",), COND: ("if_true", "if_false"), WHILE_LOOP: ("condition", "body")}


def programs_in(program: Program) -> Iterator[Program]:
    """The program, and each one nested in it that may run. The nested ones come with the specs of all their values."""
    yield program
    for node in program.nodes:
        for name in _PROGRAMS.get(node.op, ()):
            inner = decode(node.attrs[name])
            yield from programs_in(inner.replace(specs=infer(inner, [inner.specs[value] for value in inner.inputs])))
