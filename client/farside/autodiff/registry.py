"""The table of gradient rules, and what a rule is told about the op that it differentiates."""

from __future__ import annotations

import enum
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

from farside.array_api.creation import zeros_like
from farside.array_api.tensor import Tensor, call, wrap
from farside.core.errors import AlreadyExistsError, DTypeError
from farside.core.tensor_spec import TensorSpec
from farside.ops.table import Attrs, lookup
from farside.runtime import Device, Handle

Rule: TypeAlias = Callable[..., Any]
R = TypeVar("R", bound=Rule)


class Complex(enum.Enum):
    """How a rule treats complex numbers. The gradient for `z` is `dL/d(real z) + 1j * dL/d(imag z)`."""

    REFUSED = enum.auto()
    COVERED = enum.auto()
    # The rule is written for real numbers, and holds with its argument and results conjugated.
    HOLOMORPHIC = enum.auto()


@dataclass(frozen=True, slots=True)
class Gradient:
    rule: Rule | None
    # The tape keeps alive only the values that the rule reads: the inputs from this position on, and the outputs.
    inputs_from: int | None = 0
    outputs: bool = True
    complex: Complex = Complex.COVERED
    # The positions of the inputs that are variables whose values the op reads, given its attributes.
    variables: Callable[[Attrs], Iterable[int]] | None = None
    # The rule works with sums or counts that 16 bits may not hold, so it is given such gradients as float32.
    sums: bool = False


CONSTANT = Gradient(None)  # for an op whose outputs do not depend on its inputs, as far as gradients go
GRADIENTS: dict[str, Gradient] = {}


class RecordedOp:
    """One op on a tape, as its rule sees it."""

    __slots__ = (
        "_input_numbers",
        "_output_numbers",
        "attrs",
        "device",
        "devices",
        "gradient",
        "name",
        "needs",
        "output_specs",
        "saved_inputs",
        "saved_outputs",
        "specs",
    )

    name: str
    attrs: Attrs
    needs: Sequence[bool]  # for each input, whether its gradient is wanted
    device: Device  # where it ran
    devices: Sequence[Device]  # where its inputs were
    specs: Sequence[TensorSpec]
    output_specs: Sequence[TensorSpec]

    gradient: Gradient | None
    _input_numbers: Sequence[int]  # the tape's number for each input, or 0 for one that it does not follow
    _output_numbers: Sequence[int]
    saved_inputs: Sequence[Handle | None]
    saved_outputs: Sequence[Handle]

    def __setstate__(self, state: tuple[None, dict[str, Any]]) -> None:
        released = {"slots": "_input_numbers", "output_slots": "_output_numbers"}  # as release 0.1.0 names them
        for name, value in state[1].items():
            setattr(self, released.get(name, name), value)

    @property
    def inputs(self) -> list[Any]:
        return [handle and wrap(handle) for handle in self.saved_inputs]

    @property
    def outputs(self) -> list[Tensor]:
        return [wrap(handle) for handle in self.saved_outputs]

    def zeros(self, position: int) -> Tensor:
        """Zeros like an input. Where a dimension is unknown the input has been kept, whatever the rule asked for."""
        spec = self.specs[position]
        if spec.nbytes is None:
            return zeros_like(self.inputs[position])
        return call("zeros", shape=spec.shape, dtype=spec.dtype)


def builtin(
    names: str,
    *,
    inputs: bool | int = False,
    outputs: bool = False,
    complex: Complex = Complex.COVERED,
    variables: Callable[[Attrs], Iterable[int]] | None = None,
    sums: bool = False,
) -> Callable[[R], R]:
    """Register a rule for some ops. `inputs` is True if it reads them all, or else the position of the first."""

    def register(rule: R) -> R:
        first = {False: None, True: 0}[inputs] if isinstance(inputs, bool) else inputs
        for name in names.split():
            GRADIENTS[lookup(name).name] = Gradient(rule, first, outputs, complex, variables, sums)
        return rule

    return register


def register_gradient(name: str) -> Callable[[R], R]:
    """A decorator that makes `rule(op, *gradients)` the gradient of the op called `name`.

    The rule gets one gradient for each output, None for those that the target does not depend on, and returns one, or
    None, for each input. `op` has `.inputs`, `.outputs`, `.attrs`, and `.needs`, which says which gradients are wanted.
    """
    if not isinstance(name, str):
        raise DTypeError(f'name the op, as in @register_gradient("my_op"), rather than passing {name!r}')
    op = lookup(name)

    def register(rule: R) -> R:
        if name in GRADIENTS and not op.version:
            raise AlreadyExistsError(f"{name} has a gradient already; to use another, wrap it in custom_gradient")
        GRADIENTS[name] = Gradient(rule)
        return rule

    return register
