"""The op table: what the client and the worker both know about each op.

The runtime knows nothing of particular ops. It asks an op's rule for the specs of its outputs, on the client so that
issuing needs no reply and again on the worker, which trusts no message, and then calls its kernel.
"""

from __future__ import annotations

import difflib
import enum
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from farside.core.dtypes import COMPLEX
from farside.core.errors import InvalidArgumentError, translate
from farside.core.tensor_spec import TensorSpec

Attrs: TypeAlias = Mapping[str, Any]
Kernel: TypeAlias = Callable[..., Any]
Rule: TypeAlias = Callable[..., TensorSpec | Sequence[TensorSpec]]


class Scalars(enum.Enum):
    """The dtype that a Python scalar takes as an operand. Rules and kernels see only the resulting 0-d array."""

    OWN = enum.auto()  # NumPy's default for its type: bool, int64, float64 or complex128
    WEAK = enum.auto()  # promoted with the other operands as in NumPy 2; an integer that does not fit is an error
    WEAK_OR_OWN = enum.auto()  # as WEAK, but an integer that does not fit keeps its value (comparisons, division)


@dataclass(frozen=True, eq=False, slots=True)
class Op:
    """One operation.

    Attributes are None, bools, ints, floats, complex numbers, strings, bytes, dtypes and tuples of these. Each new
    combination of input specs and attributes is registered with the worker once, so what changes from call to call (an
    index, a fill value) is cheaper as a 0-d operand. `device` is not available as an attribute's name.
    """

    name: str
    # `infer(*specs, **attrs)` gives one spec, or a sequence for any other number of outputs. It accepts unknown
    # dimensions, and raises for whatever is wrong with shapes, dtypes or attributes.
    infer: Rule
    # `kernel(*arrays, **attrs)` gives an array, or a sequence where the rule does. It never writes to an input, but
    # may return an input or a view of one.
    kernel: Kernel
    # `inplace(*arrays, **attrs)` writes the one output into the first array, which has the output's shape and dtype.
    inplace: Kernel | None = None
    # `inplace` needs the first array in C order. For any other, `kernel` runs instead.
    ordered: bool = False
    # `into(*arrays, out=)` writes the one output into a C-ordered array of its shape and dtype. For ops of one or two
    # inputs and no attributes, whose `kernel` always makes a new array.
    into: Kernel | None = None
    scalars: Scalars = Scalars.OWN
    # The operands that take part in weak promotion, such as all but the condition of `where`. Others are OWN.
    promoted: slice | None = None
    # `specialize(*specs, **attrs)` gives a kernel of the arrays alone, for ops with work to do once per signature.
    specialize: Callable[..., Kernel] | None = None
    # The kernel takes an `Environment` before its arrays. The op is never folded, dropped or moved.
    stateful: bool = False
    # False if the result is usually a view of an input, so that a worker short of memory need not refuse the op.
    allocates: bool = True
    # `demand(*arrays, **attrs)` gives the bytes that the kernel will allocate, where the rule alone cannot say.
    demand: Callable[..., int] | None = None
    # `workspace(*specs, **attrs)` gives the bytes of the temporaries that the kernel holds beside its outputs, such as
    # converted copies of its inputs. Every dimension is known by then. Those of a block (`blocks.py`) are left out.
    workspace: Callable[..., int] | None = None
    # Each element of the one output depends only on the inputs' elements at its place, after broadcasting.
    elementwise: bool = False
    # It reduces the axes `axis` of its one input, and the kernel that it is bound to serves any number of lanes.
    reduces: bool = False
    # The op runs where its first input lives, whatever the scope says.
    pinned: bool = False
    # It unpickles its inputs, so only a worker with `--allow-code` takes it, and no stored graph may hold it.
    runs_code: bool = False
    # It stands for the op that its signature is a step of. `carries(**attrs)` gives the shapes of that one's inputs.
    # Its kernel checks its own inputs, and may be given the last as bytes.
    carries: Callable[..., Sequence[Any]] | None = None
    # Empty for a built-in op. An op with a version comes from a plug-in: a worker must have the same version, and its
    # results are checked against its rule.
    version: str = ""

    def __repr__(self) -> str:
        return f"<op {self.name}>"


OPS: dict[str, Op] = {}

# The traits of an op whose results are always views. However large they look, the worker need not count again.
VIEW: Attrs = {"allocates": False, "demand": lambda *arrays, **attrs: 0}


def define(name: str, infer: Rule, kernel: Kernel, **traits: Any) -> Op:
    """Add an op to the table. `traits` are the other fields of `Op`."""
    if name in OPS:
        raise InvalidArgumentError(f"an op named {name!r} exists already; choose another name")
    op = OPS[name] = Op(name, infer, kernel, **traits)
    return op


def lookup(name: str) -> Op:
    op = OPS.get(name)
    if op is None:
        close = difflib.get_close_matches(str(name)[:100], OPS, n=1)
        raise InvalidArgumentError(
            f"there is no op named {name!r}" + (f"; did you mean {close[0]!r}?" if close else "")
        )
    return op


# Those that give the same bits on every processor and in every release of NumPy, for numbers that are not complex.
EXACT_OPS = """
    abs add bitwise_and bitwise_invert bitwise_left_shift bitwise_or bitwise_right_shift bitwise_xor divide equal
    greater greater_equal less less_equal logical_and logical_not logical_or multiply negative not_equal remainder
    subtract
""".split()  # noqa: SIM905


def ignores_strides(op: Op, specs: Sequence[TensorSpec]) -> bool:
    """Whether its bits are the same for a view and for a copy of it, for which NumPy may have another loop."""
    return op.name in ("getitem", "setitem", "gather", "add", "subtract") or (
        op.name in EXACT_OPS and not any(spec.dtype in COMPLEX for spec in specs)
    )


def may_be_open(op: Op, in_place: bool) -> bool:
    """Whether one signature may serve all small sizes: the kernel checks them, and allocates only its result."""
    if op.version or (op.workspace is not None and op.name != "setitem"):
        return False
    if in_place:
        return op.inplace is not None and (op.elementwise or op.name == "setitem")
    return (op.elementwise and op.allocates) or op.name in ("matmul", "getitem", "gather")


def infer_outputs(op: Op, specs: Sequence[TensorSpec], attrs: Attrs) -> tuple[tuple[TensorSpec, ...], bool]:
    """The specs of an op's outputs, and whether its kernel returns a sequence rather than one bare array."""
    try:
        result = op.infer(*specs, **attrs)
    except Exception as cause:
        error = translate(cause)
        error.op = error.op or op.name
        raise error from None
    return ((result,), False) if isinstance(result, TensorSpec) else (tuple(result), True)


def workspace_bytes(op: Op, specs: Sequence[TensorSpec], attrs: Attrs) -> int:
    """What a kernel needs while it runs, beside its outputs. Nothing is known until the inputs' shapes are."""
    if op.workspace is None or any(spec.nbytes is None for spec in specs):
        return 0
    return op.workspace(*specs, **attrs)
