"""Running a program on one device. All that can be decided for a signature is decided once, ahead of the loop."""

from __future__ import annotations

import dataclasses
import functools
from collections import Counter
from collections.abc import Callable, Container, Sequence
from typing import Any, TypeAlias

from farside.core.errors import translate
from farside.core.tensor_spec import TensorSpec
from farside.core.wire.codec import cached_spec
from farside.graph import scratch
from farside.graph.fusion.nodes import may_wait
from farside.graph.fusion.traced import Member, run_in_groups
from farside.graph.program import Node, Program, infer
from farside.ops.binding import bind, is_exclusive
from farside.ops.environment import Environment, buffer_of
from farside.ops.folds import LARGE_BYTES
from farside.ops.state import TO_DEVICE
from farside.ops.table import VIEW, Kernel, infer_outputs, workspace_bytes
from farside.ops.variables import READ

# Less memory than this is not worth asking the worker for, nor a smaller buffer worth reusing.
_NOTABLE_BYTES = 16 << 10
_MAX_SHAPES = 16  # kernels kept for one node whose input shapes depend on values

# A step is its form, its kernel, two inputs, its output, the values to drop after it, and its node. The loop calls the
# common forms directly. The kernel of a general step is `kernel(env, values)`, and stores its own outputs.
_GENERAL, _UNARY, _BINARY, _UNARY_INTO, _BINARY_INTO, _READ, _UPDATE = range(7)
_Step: TypeAlias = tuple[int, Kernel, int, int, int, list[int], Node]
_Apply: TypeAlias = Callable[[Environment, list[Any]], Sequence[Any]]


class Allowance:
    """The environment of kernels that run in turn. Lowering `used` lets what one has reserved serve the next."""

    def __init__(self, env: Environment) -> None:
        self._env = env
        self._granted = self.used = 0

    def reserve(self, nbytes: int) -> None:
        self.used += nbytes
        if self.used > self._granted:
            self._env.reserve(self.used - self._granted)
            self._granted = self.used

    def __getattr__(self, name: str) -> Any:
        return getattr(self._env, name)


class _Meter(Allowance):
    """Also counts the bytes that some of a run's values keep allocated. It holds no array, so each can be reused."""

    def __init__(self, env: Environment) -> None:
        super().__init__(env)
        self._live = 0
        self._buffers: dict[int, tuple[int, int]] = {}  # for each value, the id and size of its buffer
        self._users: Counter[int] = Counter()  # how many values share each buffer

    def recount(self, values: list[Any], died: list[int], born: list[int]) -> None:
        for value in died:  # first, since a new buffer may have the id of one that has gone
            buffer, nbytes = self._buffers.pop(value)
            self._users[buffer] -= 1
            self._live -= 0 if self._users[buffer] else nbytes
        for value in born:
            owner = buffer_of(values[value])
            buffer, nbytes = self._buffers[value] = id(owner), owner.nbytes
            self._live += 0 if self._users[buffer] else nbytes
            self._users[buffer] += 1
        self.used = self._live


class Interpreter:
    """A decoded program, for one signature. Threads may share it: a run keeps its values to itself."""

    def __init__(self, program: Program, inputs: Sequence[TensorSpec]) -> None:
        self._program = program
        self._specs = infer(program, inputs)
        self.outputs = [self._specs[value] for value in program.outputs]
        self._steps: list[_Step] | None = None
        self._blank: list[Any] = []  # the constants, then a place for each node's outputs
        self._peak = 0
        self._metered = False
        self._layout: scratch.Layout = ()
        self._token = object()  # names its spare buffers, without keeping it alive

    def run(self, env: Environment, values: list[Any]) -> list[Any]:
        """Takes the list of inputs over, so that a caller who keeps no other reference lets their buffers be reused."""
        steps = self._steps if self._steps is not None else self._compile(env)
        if self._peak > _NOTABLE_BYTES:
            env.reserve(self._peak)
        if self._metered:
            env = _Meter(env)
        spares = scratch.spare_sets(self._token) if self._layout else [[]]
        try:
            buffers = spares.pop()
        except IndexError:
            buffers = scratch.allocate(self._layout)
        values += self._blank
        values += buffers
        try:
            _run(steps, env, values)
            return [values[value] for value in self._program.outputs]
        finally:
            values.clear()
            spares.append(buffers)

    def _compile(self, env: Environment) -> list[_Step]:
        program, specs = self._program, self._specs
        blank = [
            env.bind(TO_DEVICE, [specs[value]], {}, [specs[value]], False)(array)
            for value, array in program.constants.items()
        ]
        last_uses = program.last_uses()
        buffers, layout = scratch.plan(program, specs, last_uses) if env.bind is bind else ({}, ())
        places = {value: len(specs) + buffer for value, buffer in buffers.items()}  # the buffers follow the values
        steps = []
        # Of the values that `_peak` leaves out: those that the meter has seen, and what has changed since it looked.
        counted: set[int] = set()
        born: set[int] = set()
        died: list[int] = []
        for node, dying in zip(program.nodes, last_uses, strict=True):
            metered, demands = _is_metered(node, specs), env.bind is bind and _may_copy(node, specs)
            dying = [value for value in dying if value not in places]
            placed = dataclasses.replace(node, inputs=tuple([places.get(value, value) for value in node.inputs]))
            try:
                if node.outputs and node.outputs[0] in places:
                    step = _into(placed, places[node.outputs[0]], dying)
                else:
                    step = _step(env, placed, [specs[value] for value in node.inputs], dying, metered or demands)
            except Exception as cause:
                raise node.blame(translate(cause)) from None
            if demands:
                step = (_GENERAL, _demanding(step[1], placed), *step[2:])
                self._metered = True
            if metered:
                step = (_GENERAL, _metering(step[1], died, list(born)), *step[2:])
                counted |= born
                born, died = set(node.outputs), []
                self._metered = True
            born.difference_update(dying)
            died += counted.intersection(dying)
            steps.append(step)
        self._blank = blank + [None] * (len(specs) - len(program.inputs) - len(blank))
        needs = _needs(program, specs, last_uses, places)
        self._peak = max([need for need, _ in needs], default=0)
        if env.bind is bind and self._peak >= LARGE_BYTES:
            rows = zip(steps, program.nodes, needs, strict=True)
            steps = _grouped(
                steps, [_member(step, specs, node, self._peak - need, frees) for step, node, (need, frees) in rows]
            )
        self._layout = layout
        self._steps = steps
        return steps


def _run(steps: Sequence[_Step], env: Environment, values: list[Any]) -> None:
    try:
        for form, kernel, first, second, output, dying, node in steps:  # noqa: B007 (the handler names the node)
            if form == _BINARY_INTO:
                kernel(values[first], values[second], out=values[output])
            elif form == _BINARY:
                values[output] = kernel(values[first], values[second])
            elif form == _UNARY_INTO:
                kernel(values[first], out=values[output])
            elif form == _UNARY:
                values[output] = kernel(values[first])
            elif form == _READ:
                values[output] = kernel(env, values[first])
            elif form == _UPDATE:
                kernel(env, values[first], values[second])
            else:
                kernel(env, values)
            for value in dying:
                values[value] = None
    except Exception as cause:
        error = node.blame(translate(cause))
        if error is cause:
            raise
        raise error from (cause if node.op.version else cause.__cause__)


def _grouped(steps: list[_Step], members: list[Member | None]) -> list[_Step]:
    """With one step for each run of members that begins with an op that may wait."""
    result: list[_Step] = []
    group: list[Member] = []
    for step, member in zip(steps, members, strict=True):
        if member is None or not (group or member.kernel):
            result.append(step)
            group = []
            continue
        if not group:
            result.append((_GENERAL, functools.partial(run_in_groups, group), 0, 0, 0, [], step[-1]))
        group.append(member)
    return result


def _member(step: _Step, specs: dict[int, TensorSpec], node: Node, spare: int, frees: dict[int, int]) -> Member | None:
    op, placed = node.op, step[-1]
    if op.stateful or op.version or not node.outputs or _is_metered(node, specs):
        return None
    inputs, outputs = ([specs[value] for value in own] for own in (node.inputs, node.outputs))
    kernel = bind(op, inputs, node.attrs, outputs, False) if may_wait(op, inputs, node.attrs, outputs) else None
    borrowed = [place for place in placed.inputs if place >= len(specs)]
    if kernel and step[0] in (_UNARY_INTO, _BINARY_INTO):  # Its result is small, and later ops look for it in a buffer.
        kernel = None
    run, dying = functools.partial(_run, [step]), {value: frees[value] for value in step[5]}
    return Member(op, node.attrs, placed.inputs, node.outputs, dying, run, kernel, outputs[0], spare, borrowed)


def _is_metered(node: Node, specs: dict[int, TensorSpec]) -> bool:
    """Whether a node's memory is known only as it runs, since a shape is open or it holds a program of its own."""
    holds_program = node.op.stateful and not node.op.allocates and node.op is not READ
    return holds_program or any(specs[value].nbytes is None for value in (*node.inputs, *node.outputs))


def _metering(kernel: Kernel, died: list[int], born: list[int]) -> Kernel:
    def step(env: _Meter, values: list[Any]) -> None:
        env.recount(values, died, born)
        kernel(env, values)

    return step


def _may_copy(node: Node, specs: dict[int, TensorSpec]) -> bool:
    """Whether a node may allocate much that only its `demand` can foresee, as a reshape of a broadcast tensor does."""
    if node.op.demand is None or node.op.demand is VIEW["demand"]:
        return False
    sizes = [specs[value].nbytes for value in node.outputs]
    return any(size is None or (size > 16 * _NOTABLE_BYTES and not node.op.allocates) for size in sizes)


def _demanding(kernel: Kernel, node: Node) -> Kernel:
    demand: Any = node.op.demand

    def step(env: Allowance, values: list[Any]) -> None:
        used = env.used
        env.reserve(demand(*[values[value] for value in node.inputs], **node.attrs))
        env.used = used
        kernel(env, values)

    return step


def _into(node: Node, buffer: int, dying: list[int]) -> _Step:
    assert node.op.into is not None
    form = _UNARY_INTO if len(node.inputs) == 1 else _BINARY_INTO
    return form, node.op.into, node.inputs[0], node.inputs[-1], buffer, dying, node


def _step(env: Environment, node: Node, specs: list[TensorSpec], dying: list[int], general: bool) -> _Step:
    op, inputs, places = node.op, node.inputs, node.outputs
    if any(spec.nbytes is None for spec in specs):
        apply = _by_shape(node)
    else:
        outputs, multiple = infer_outputs(op, specs, node.attrs)
        kernel = env.bind(op, specs, node.attrs, outputs, multiple)
        if not general and (direct := _direct(env, node, kernel, specs, outputs, multiple, dying)):
            return direct
        apply = _uniform(kernel, op.stateful, multiple)

    def step(env: Environment, values: list[Any]) -> None:
        results = apply(env, [values[value] for value in inputs])
        if places:
            values[places[0] : places[-1] + 1] = results

    return _GENERAL, step, 0, 0, 0, dying, node


def _direct(
    env: Environment,
    node: Node,
    kernel: Kernel,
    specs: list[TensorSpec],
    outputs: Sequence[TensorSpec],
    multiple: bool,
    dying: list[int],
) -> _Step | None:
    """The step of a node that has one of the common forms."""
    op, inputs, places = node.op, node.inputs, node.outputs
    reusable = op.inplace and inputs[0] in dying and outputs == (specs[0],) and (specs[0].nbytes or 0) > _NOTABLE_BYTES
    if reusable and (inplace := env.inplace(op, specs)):
        return _GENERAL, _reusing(node, kernel, inplace), 0, 0, 0, dying, node
    if len(inputs) in (1, 2) and not op.stateful and not multiple:
        return _UNARY if len(inputs) == 1 else _BINARY, kernel, inputs[0], inputs[-1], places[0], dying, node
    if op.stateful and len(inputs) == 1 and not multiple:
        return _READ, kernel, inputs[0], 0, places[0], dying, node
    if op.stateful and len(inputs) == 2 and not outputs:
        return _UPDATE, kernel, inputs[0], inputs[1], 0, dying, node
    return None


def _uniform(kernel: Kernel, stateful: bool, multiple: bool) -> _Apply:
    if stateful:
        return (lambda env, xs: kernel(env, *xs)) if multiple else (lambda env, xs: (kernel(env, *xs),))
    return (lambda env, xs: kernel(*xs)) if multiple else (lambda env, xs: (kernel(*xs),))


def _reusing(node: Node, kernel: Kernel, inplace: Kernel) -> Kernel:
    """A step that writes into its first input, which dies with it, if nothing else can see that."""
    inputs, (output,), attrs = node.inputs, node.outputs, node.attrs

    def step(env: Environment, values: list[Any]) -> None:
        arrays = [values[value] for value in inputs]
        if is_exclusive(arrays, 1):
            inplace(*arrays, **attrs)
            values[output] = arrays[0]
        else:
            values[output] = kernel(*arrays)

    return step


def _by_shape(node: Node) -> _Apply:
    """A node whose input shapes depend on values is checked and bound when they are known."""
    known: dict[tuple[TensorSpec, ...], tuple[_Apply, int]] = {}

    def apply(env: Environment, arrays: list[Any]) -> Sequence[Any]:
        specs = tuple([cached_spec(tuple(array.shape), array.dtype) for array in arrays])
        if (entry := known.get(specs)) is None:
            outputs, multiple = infer_outputs(node.op, specs, node.attrs)
            kernel = _uniform(env.bind(node.op, specs, node.attrs, outputs, multiple), node.op.stateful, multiple)
            if len(known) >= _MAX_SHAPES:
                known.clear()
            nbytes = sum(spec.nbytes or 0 for spec in outputs) * node.op.allocates
            entry = known[specs] = kernel, nbytes + workspace_bytes(node.op, specs, node.attrs)
        if entry[1] > _NOTABLE_BYTES:
            env.reserve(entry[1])
        return entry[0](env, arrays)

    return apply


def _needs(
    program: Program, specs: dict[int, TensorSpec], last_uses: list[list[int]], buffered: Container[int]
) -> list[tuple[int, dict[int, int]]]:
    """For each node, the bytes that outputs of known shapes take while it runs, and those that it frees."""
    held: dict[int, int] = {}
    live, needs = 0, []
    for node, dying in zip(program.nodes, last_uses, strict=True):
        for value in node.outputs:
            held[value] = (specs[value].nbytes or 0) * (node.op.allocates and value not in buffered)
            live += held[value]
        if not node.op.allocates and node.outputs:  # a view keeps alive what it was taken from
            held[node.outputs[0]] = sum(held.pop(value, 0) for value in dying if value in node.inputs)
        freed = {value: held.pop(value, 0) for value in dying}
        needs.append((live + workspace_bytes(node.op, [specs[value] for value in node.inputs], node.attrs), freed))
        live -= sum(freed.values())
    return needs
