"""The gradient tape: it notes the ops that depend on what it watches. It knows nothing of particular ops.

Each value that the tape follows has a number, and 0 stands for any other. A recorded op holds the numbers of its
inputs and outputs, and only those values that its rule will read.
"""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, Self

from farside.array_api.tensor import Tensor, kind_of, wrap
from farside.array_api.variable import Variable
from farside.autodiff.backward import backpropagate, seed
from farside.autodiff.registry import CONSTANT, GRADIENTS, Gradient, RecordedOp
from farside.core import nest
from farside.core.dtypes import FLOATING
from farside.core.errors import DTypeError, FailedPreconditionError, InvalidArgumentError
from farside.ops.table import Attrs
from farside.runtime import ABSENT, LOCAL, Call, Handle, Interceptor, copy_to, dispatch_call, identity_of, scopes


class GradientTape(Interceptor):
    """Records the ops that run in its `with` block, so that `gradient` can differentiate their results.

        with GradientTape() as tape:
            tape.watch(x)
            y = x * x
        tape.gradient(y, x)  # 2 * x

    Floating-point variables are watched automatically. Any other tensor must be given to `watch` before it is used.
    `gradient` frees what the tape has saved, so it can be called only once, unless the tape is `persistent`.
    """

    def __init__(self, persistent: bool = False) -> None:
        self._persistent = persistent
        self._used = False
        self._counter = itertools.count(1)
        self._numbers: dict[Hashable, int] = {}
        self._watched: dict[int, tuple[Tensor, int]] = {}  # by id: a tensor may be bound to another value later
        self._ops: list[RecordedOp] = []

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if "_slots" in state:  # as release 0.1.0 names them
            self._counter, self._numbers = state["_numbers"], vars(self).pop("_slots")

    def __enter__(self) -> Self:
        if self in scopes.SCOPE.get().interceptors:
            raise FailedPreconditionError("this tape is recording already; for a second derivative nest two tapes")
        self._check_unused()
        scopes.enter(self, interceptors=(self,))
        return self

    def __exit__(self, *exc_info: object) -> None:
        scopes.leave(self)

    def watch(self, tensors: Any) -> None:
        """Follow a tensor, or nested lists and dicts of them, from the value that it has now."""
        self._check_unused()
        leaves = _tensors(tensors, "what a tape watches")[0]
        scopes.SCOPE.get().last_interceptor()._note_differentiated(_identities(leaves))
        for tensor in leaves:
            if tensor.dtype not in FLOATING:
                raise DTypeError(f"only floating-point tensors have gradients, not {tensor.dtype}; convert with astype")
            self._watched[id(tensor)] = (tensor, self._follow(_followed(tensor)))

    def gradient(self, target: Any, sources: Any, output_gradients: Any = None) -> Any:
        """The gradient of the sum of `target` for each of `sources`, nested as they are.

        A source that the target does not depend on gets None. `output_gradients` weighs the elements of the target.
        """
        self._check_unused()
        targets, target_layout = _tensors(target, "the target")
        weights = [None] * len(targets) if output_gradients is None else nest.leaves_as(target_layout, output_gradients)
        if weights is None:
            raise InvalidArgumentError("output_gradients must be tensors or arrays, nested as the target is")
        leaves, layout = _tensors(sources, "each source")
        last = scopes.SCOPE.get().last_interceptor()
        last._note_variables(leaf._resource for leaf in leaves if isinstance(leaf, Variable))
        last._note_differentiated(_identities((*targets, *leaves)))
        seeds = [
            (self._target_number(tensor), seed(tensor, weight)) for tensor, weight in zip(targets, weights, strict=True)
        ]
        wanted = [
            self._watched[id(leaf)][1]
            if id(leaf) in self._watched
            else self._numbers.get(identity_of(_followed(leaf)), 0)
            for leaf in leaves
        ]
        ops = self._ops[:]
        if not self._persistent:
            self._used = True
            self._ops, self._numbers, self._watched = [], {}, {}
        gradients = zip(leaves, backpropagate(ops, seeds, wanted), strict=True)
        return nest.unflatten(layout, [g if g is None else wrap(g._h, kind_of([x])) for x, g in gradients])

    def _intercept(self, call: Call) -> tuple[Handle, ...]:
        gradient = GRADIENTS.get(call.op.name)
        numbers = None if gradient is CONSTANT else self._numbers_of(call.inputs, gradient, call.attrs)
        if numbers is None:
            return dispatch_call(call)
        inputs = frozen(call.inputs)
        outputs = dispatch_call(call)
        self._record(call.op.name, gradient, call.attrs, numbers, inputs, outputs)
        return outputs

    def _numbers_of(self, inputs: Sequence[Handle], gradient: Gradient | None, attrs: Attrs) -> list[int] | None:
        """The numbers of an op's inputs, or None if the tape follows none of them."""
        if self._used:
            return None
        if gradient is not None and gradient.variables is not None:
            for position in gradient.variables(attrs):
                if inputs[position].spec.dtype in FLOATING:
                    self._follow(inputs[position])
        known = self._numbers.get
        numbers = [known(identity_of(handle), 0) for handle in inputs]
        return numbers if any(numbers) else None

    def _record(
        self,
        name: str,
        gradient: Gradient | None,
        attrs: Attrs,
        numbers: list[int],
        inputs: Sequence[Handle],
        outputs: Sequence[Handle],
    ) -> None:
        output_numbers, output_specs, specs, devices = [], [], [], []
        sized = True
        for handle in outputs:
            number, spec = 0, handle.spec
            if spec.dtype in FLOATING:
                number = self._numbers[identity_of(handle)] = next(self._counter)
            output_numbers.append(number)
            output_specs.append(spec)
            sized = sized and spec.nbytes is not None
        if not any(output_numbers):
            return
        for handle in inputs:
            specs.append(handle.spec)
            devices.append(handle.device)
            sized = sized and handle.spec.nbytes is not None
        op = RecordedOp()
        op.name, op.gradient, op.attrs, op.device = name, gradient, attrs, outputs[0].device
        op._input_numbers, op.specs, op.devices = numbers, specs, devices
        op._output_numbers, op.output_specs = output_numbers, output_specs
        if gradient is None:
            op.saved_inputs = op.saved_outputs = ()
        else:
            first = gradient.inputs_from if sized else 0
            op.saved_inputs = () if first is None else (None,) * first + tuple(inputs[first:])
            op.saved_outputs = frozen(outputs) if gradient.outputs or not sized else ()
        self._ops.append(op)

    def _follow(self, handle: Handle) -> int:
        key = identity_of(handle)
        return self._numbers.get(key) or self._numbers.setdefault(key, next(self._counter))

    def _target_number(self, tensor: Tensor) -> int:
        if tensor._h is not ABSENT or isinstance(tensor, Variable):
            return self._numbers.get(identity_of(_followed(tensor)), 0)
        # A view whose base has changed is taken afresh, by an op that has to be on the tape.
        scope = scopes.SCOPE.get()
        with scopes.within(
            scope if self in scope.interceptors else scope.replace(interceptors=(self, *scope.interceptors))
        ):
            return self._numbers.get(identity_of(tensor._handle()), 0)

    def _check_unused(self) -> None:
        if self._used:
            raise FailedPreconditionError(
                "this tape has given its gradient and freed what it had saved; to ask for more than one, "
                "make it with GradientTape(persistent=True)"
            )


def interested(inputs: Sequence[Handle], gradient: Gradient, attrs: Attrs) -> list[tuple[GradientTape, list[int]]]:
    """For work that tapes see as one op but is not dispatched as one: each tape in scope that follows an input."""
    tapes = [tape for tape in scopes.SCOPE.get().interceptors if isinstance(tape, GradientTape)]
    return [(tape, numbers) for tape in tapes if (numbers := tape._numbers_of(inputs, gradient, attrs))]


def frozen(handles: Sequence[Handle]) -> Sequence[Handle]:
    """Memory that is shared with the caller's array may change before the rule reads it."""
    for handle in handles:
        if handle.shared:
            return [copy_to(handle, LOCAL) if handle.shared else handle for handle in handles]
    return handles


def _followed(tensor: Tensor) -> Handle:
    return tensor._resource if isinstance(tensor, Variable) else tensor._handle()


def _identities(tensors: Sequence[Tensor]) -> Iterator[Hashable]:
    """Of those that hold a value now, which leaves out variables and views that have to be taken afresh."""
    return (identity_of(x._h) for x in tensors if x._h is not ABSENT and not isinstance(x, Variable))


def _tensors(value: Any, what: str) -> tuple[list[Tensor], nest.Layout]:
    leaves, layout = nest.flatten(value)
    for leaf in leaves:
        if not isinstance(leaf, Tensor):
            raise DTypeError(
                f"{what} must be a tensor or a variable, or nested lists and dicts of them, not {type(leaf).__name__}; "
                "make one with farside.asarray"
            )
    return leaves, layout
