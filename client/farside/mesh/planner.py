"""Making a plan. An op's rule is run once, on stand-ins for its inputs, and what it does with them is written down."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np

from farside.core.dtypes import DType
from farside.core.tensor_spec import TensorSpec
from farside.mesh.handle import MeshHandle
from farside.mesh.layout import Layout, Policy, form_of, is_lopsided, runs_of
from farside.mesh.plan import Plan, Step
from farside.ops.shapes import elements
from farside.ops.state import TO_DEVICE
from farside.ops.table import OPS, Attrs, Op, infer_outputs
from farside.runtime import Call, Handle, VirtualDevice, to_handles

Rule: TypeAlias = Callable[..., "Value | Sequence[Value]"]
R = TypeVar("R", bound=Rule)

RULES: dict[str, Rule] = {}
_GROWING: set[str] = set()
_ALWAYS: set[str] = set()


def rule(names: str, *, grows: bool = False, always: bool = False) -> Callable[[R], R]:
    """Register `rule(task, *inputs, **attrs)` for some ops. The op's own shape rule has accepted its arguments.

    Unless `always`, it is asked only if some input is split, and an empty one never is. If the op `grows`, so that its
    result may be far larger than its inputs, it is also asked for a large result of inputs that are all replicated.
    """

    def register(function: R) -> R:
        RULES.update(dict.fromkeys(names.split(), function))
        _GROWING.update(names.split() if grows else ())
        _ALWAYS.update(names.split() if always else ())
        return function

    return register


class Gathers(Exception):
    """There is no way to run the op but on one device."""


class Value(Handle):
    """A rule's stand-in for a tensor on the mesh. Asking for a size that depends on values issues what is planned."""

    resource = False  # it is a variable, and not a value of one
    written = False  # the op is in place, and its result will replace this

    def __init__(self, planner: Planner, number: int, specs: Sequence[TensorSpec], axis: int | None) -> None:
        self.planner, self.number, self.axis = planner, number, axis
        self.learn(specs)

    def learn(self, specs: Sequence[TensorSpec]) -> None:
        self.specs, self.form = specs, form_of(specs, self.axis)
        self.spec = self.form.spec

    def known_spec(self, timeout: float | None = None) -> TensorSpec:
        if self.spec.nbytes is None:
            self.learn([part.spec for part in self.planner.computed(self).parts])
        return self.spec

    @property
    def shape(self) -> tuple[Any, ...]:
        return self.known_spec().shape

    @property
    def ndim(self) -> int:
        return self.spec.ndim

    @property
    def dtype(self) -> DType:
        return self.spec.dtype

    @property
    def size(self) -> int:
        return elements(self.known_spec())

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def small(self) -> bool:
        return self.planner.policy.is_small(self.known_spec())

    @property
    def layout(self) -> Layout:
        self.known_spec()
        return self.form.layout

    @property
    def runs(self) -> list[range]:
        return runs_of(self.layout.sizes)

    def op(self, name: str, /, *others: Any, **attrs: Any) -> Value:
        """Another op, by its own rule."""
        return self.planner.apply(OPS[name], (self, *others), attrs)[0]

    def astype(self, dtype: Any) -> Value:
        return self if self.dtype == dtype else self.op("astype", dtype=np.dtype(dtype))

    def reshape(self, *shape: int) -> Value:
        return self if self.shape == shape else self.op("reshape", shape=shape)

    def __add__(self, other: Any) -> Value:
        return self.op("add", other)

    def __sub__(self, other: Any) -> Value:
        return self.op("subtract", other)

    def __mul__(self, other: Any) -> Value:
        return self.op("multiply", other)

    def __truediv__(self, other: Any) -> Value:
        return self.op("divide", other)

    def __floordiv__(self, other: Any) -> Value:
        return self.op("floor_divide", other)

    def __mod__(self, other: Any) -> Value:
        return self.op("remainder", other)


class Task(NamedTuple):
    """The op that a rule is asked for."""

    planner: Planner
    op: Op
    attrs: Attrs
    results: Sequence[Any]  # their specs

    @property
    def policy(self) -> Policy:
        return self.planner.policy

    def local(self, inputs: Sequence[Value], axis: int | None, **each: Sequence[Any]) -> list[Value]:
        """The op itself on every member's parts. `each` has those attributes that differ, as a list for each."""
        rows = zip(*each.values(), strict=True)
        attrs = [{**self.attrs, **dict(zip(each, row, strict=True))} for row in rows] if each else self.attrs
        return self.planner.step(self.op, inputs, attrs, axis)


class Planner:
    def __init__(
        self, mesh: VirtualDevice, policy: Policy, call: Call, resplit: Callable[[Value, Layout], Value]
    ) -> None:
        self.policy = policy
        self.values: dict[int, Handle] = {}  # the constants, and what has been issued already
        self.reads: set[int] = set()  # the inputs on whose elements the plan depends
        self.reusable = True
        self._mesh, self._call, self._resplit = mesh, call, resplit
        self._numbers = itertools.count()
        self._alive: weakref.WeakValueDictionary[int, Value] = weakref.WeakValueDictionary()
        self._steps: list[Step] = []

    def plan(self) -> Plan:
        call = self._call
        inputs = [self._stand_in(handle) for handle in call.inputs]
        if call.target is not None:
            inputs[0].written = True
        results = self.apply(call.op, inputs, call.attrs)
        if call.target is not None and results[0].shape == inputs[0].shape:
            results = [self._resplit(results[0], inputs[0].layout)]
        fresh, outputs = {number for step in self._steps for number in step.outputs}, []
        for x in results:  # each is a tensor of its own, and there is always a last step
            outputs.append((x if x.number in fresh else self.local(TO_DEVICE, [x], {}, x.axis)).number)
            fresh.discard(x.number)
        return Plan(self._mesh, call, self._steps, outputs)

    def _stand_in(self, handle: Handle) -> Value:
        if isinstance(handle, MeshHandle):
            return self._value([part.spec for part in handle.parts], handle.layout.axis)
        return self._value([handle.spec] * self.policy.count, None)

    def _value(self, specs: Sequence[TensorSpec], axis: int | None) -> Value:
        value = Value(self, next(self._numbers), specs, axis)
        self._alive[value.number] = value
        return value

    def apply(self, op: Op, operands: Sequence[Any], attrs: Attrs) -> list[Value]:
        """An op on whole tensors. Operands may be numbers too."""
        inputs = [x if isinstance(x, Value) else self.constant(x) for x in to_handles(op, operands, keep=True)]
        results, _ = infer_outputs(op, [x.known_spec() for x in inputs], attrs)
        if op.version or (op.stateful and op.name not in RULES):
            raise Gathers
        if not op.stateful:
            inputs = [x if x.axis is None or x.size else self._nothing(x.spec) for x in inputs]
        task = Task(self, op, attrs, results)
        asked = op.name in _ALWAYS or (op.name in _GROWING and self._outgrow(results, inputs))
        if (
            op.name in _GROWING
            and not op.stateful
            and self._outgrow(results, inputs, 2)
            and results[0].nbytes is not None
        ):
            inputs = [self._resplit(x, self.policy.default(x.spec)) if is_lopsided(x.layout) else x for x in inputs]
        if not asked and all(x.axis is None for x in inputs):
            return task.local(inputs, None)
        if op.name not in RULES:
            raise Gathers
        made = RULES[op.name](task, *inputs, **attrs)
        return [made] if isinstance(made, Value) else list(made)

    def _outgrow(self, results: Sequence[TensorSpec], inputs: Sequence[Value], times: int = 1) -> bool:
        most = times * max([x.size for x in inputs], default=0)
        return any(r.nbytes is None or not (self.policy.is_small(r) or elements(r) <= most) for r in results)

    def _nothing(self, spec: TensorSpec) -> Value:
        return self.local("zeros", [], {"shape": spec.shape, "dtype": spec.dtype}, None)

    def constant(self, operand: Any) -> Value:
        (handle,) = to_handles(TO_DEVICE, (operand,), keep=True)
        value = self._stand_in(handle)
        self.values[value.number] = handle
        return value

    def step(
        self,
        op: Op | str,
        inputs: Sequence[Value],
        attrs: Attrs | Sequence[Attrs],
        axis: int | None,
        traffic: int | None = None,
    ) -> list[Value]:
        """One op on every member's parts, whose results are the parts of tensors that are split along `axis`."""
        op = OPS[op] if isinstance(op, str) else op
        each: Any = attrs if isinstance(attrs, Sequence) else [attrs] * self.policy.count
        for x in inputs:
            x.known_spec()
        specs = [infer_outputs(op, [x.specs[n] for x in inputs], own)[0] for n, own in enumerate(each)]
        outputs = [self._value(column, axis) for column in zip(*specs, strict=True)]
        numbers = ([x.number for x in values] for values in (inputs, outputs))
        self._steps.append(Step(op, each, next(numbers), next(numbers), [x.form for x in outputs], traffic))
        return outputs

    def local(self, op: Op | str, inputs: Sequence[Value], attrs: Attrs | Sequence[Attrs], axis: int | None) -> Value:
        return self.step(op, inputs, attrs, axis)[0]

    def create(self, name: str, **attrs: Any) -> Value:
        return self.apply(OPS[name], (), attrs)[0]

    def is_literal(self, x: Value) -> bool:
        """Whether `item` can tell its value without waiting."""
        inputs = self._call.inputs
        return (inputs[x.number] if x.number < len(inputs) else self.values.get(x.number, x)).literal

    def item(self, x: Value) -> Any:
        """The one element of a value, on which the plan then depends."""
        if not self.is_literal(x):
            return self.computed(x).read().item()
        if x.number in self.values:
            return self.values[x.number].read().item()
        self.reads.add(x.number)
        return self._call.inputs[x.number].read().item()

    def computed(self, x: Value) -> Handle:
        """Issue the steps so far, and wait until a value's shape is known. The plan then serves this call alone."""
        alive, steps, self._steps, self.reusable = list(self._alive), self._steps, [], False
        Plan(self._mesh, self._call, steps, alive, final=False).issue(self._call, self.values)
        for number in self.values.keys() - alive:
            del self.values[number]
        self.values[x.number].known_spec()
        return self.values[x.number]
