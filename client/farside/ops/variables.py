"""The ops on variables. The first input of each, but for `variable.create`, is the variable itself.

A read hands out the very array that the variable holds. An update writes into that array only if no read is still
alive, and otherwise puts a new one in its place, so a value that has been read never changes.
"""

from __future__ import annotations

import threading
from typing import Any

import numpy as np

from farside.core.dtypes import Array
from farside.core.errors import DTypeError, InvalidArgumentError
from farside.core.tensor_spec import TensorSpec
from farside.ops.backward import ADD_AT
from farside.ops.binding import is_exclusive
from farside.ops.environment import Environment, Resource
from farside.ops.indexing import OPERAND
from farside.ops.shapes import check_integral, choice
from farside.ops.table import OPS, Attrs, Kernel, Op, Rule, Scalars, define, infer_outputs, lookup, workspace_bytes

_SELECTIONS = ("gather", "take", "take_along_axis")
_UNCOUNTED_BYTES = 64 << 10  # a read this small was charged in full, so replacing its array needs no reservation
_SHARING = threading.Lock()


class Cell(Resource):
    def __init__(self, array: Array) -> None:
        self.array = array
        self.lock = threading.Lock()
        self._layout = (tuple(array.shape), array.dtype)

    # These leave `array` alone: a passing reference from another thread would make an update copy it.

    @property
    def shape(self) -> tuple[int, ...]:
        return self._layout[0]

    @property
    def dtype(self) -> Any:
        return self._layout[1]


def _cell(value: Any) -> Cell:
    if type(value) is not Cell:
        raise InvalidArgumentError("the first input of this op must be a variable, not a tensor")
    return value


def _bound(op: Op, specs: tuple[TensorSpec, ...], attrs: Attrs) -> Kernel:
    """`kernel(env, *arrays)` for an op that another is made of. The device is known only at the first call."""
    outputs, multiple = infer_outputs(op, specs, attrs)
    kernel: Kernel | None = None

    def run(env: Environment, *arrays: Any) -> Any:
        nonlocal kernel
        if kernel is None:
            kernel = env.bind(op, specs, attrs, outputs, multiple)
        return kernel(*arrays)

    return run


def _create_rule(initial: TensorSpec, /, *, shared_name: Any = None) -> TensorSpec:
    if shared_name is not None and not (isinstance(shared_name, str) and shared_name):
        raise InvalidArgumentError(f"shared_name must be a string that is not empty, not {shared_name!r}")
    return initial


def _create(env: Environment, initial: Array, /, *, shared_name: str | None = None) -> Cell:
    if isinstance(initial, Resource):
        raise InvalidArgumentError("the initial value of a variable must be a tensor")
    cell = Cell(initial)
    if shared_name is None:
        return cell
    with _SHARING:
        held: Cell = env.shared.setdefault(f"variable/{shared_name}", cell)
    if (held.shape, held.dtype) != (cell.shape, cell.dtype):
        raise (InvalidArgumentError if held.dtype == cell.dtype else DTypeError)(
            f"the shared variable {shared_name!r} exists as {held.dtype} with shape {held.shape}, not {cell.dtype} "
            f"with shape {cell.shape}; give an initial value that matches, or choose another name"
        )
    return held


def _read_rule(variable: TensorSpec, /) -> TensorSpec:
    return variable


def _read(env: Environment, variable: Any, /) -> Array:
    with _cell(variable).lock:
        return variable.array  # type: ignore[no-any-return]


def _select_rule(variable: TensorSpec, /, *operands: TensorSpec, op: Any, **attrs: Any) -> Any:
    choice(op, "op", *_SELECTIONS)
    return OPS[op].infer(variable, *operands, **attrs)


def _selector(*specs: TensorSpec, op: str, **attrs: Any) -> Kernel:
    select = _bound(OPS[op], specs, attrs)

    def kernel(env: Environment, variable: Any, /, *operands: Array) -> Any:
        with _cell(variable).lock:
            result = select(env, variable.array, *operands)
            # A view would make every update copy the whole variable for as long as it lived.
            return result.copy() if type(result) is np.ndarray and result.base is not None else result

    return kernel


def _update_rule(variable: TensorSpec, /, *operands: TensorSpec, op: Any, **attrs: Any) -> tuple[()]:
    """`variable = op(variable, *operands)`, with the casts that NumPy's in-place operators allow."""
    inner = lookup(op)
    if inner.stateful or (inner.inplace is None and op != "matmul"):
        raise InvalidArgumentError(f"a variable cannot be updated by {op}")
    (result,), _ = infer_outputs(inner, (variable, *operands), attrs)
    if not np.can_cast(result.dtype, variable.dtype, "same_kind"):
        raise DTypeError(f"a result of dtype {result.dtype} cannot be stored in a variable of {variable.dtype}")
    if not _compatible(result, variable):
        raise InvalidArgumentError(
            f"a result of shape {result.shape} does not fit a variable of shape {variable.shape}"
        )
    return ()


def _compatible(first: TensorSpec, second: TensorSpec) -> bool:
    pairs = zip(first.shape, second.shape, strict=False)
    return first.ndim == second.ndim and all(a is None or b is None or a == b for a, b in pairs)


def _updater(*specs: TensorSpec, op: str, **attrs: Any) -> Kernel:
    inner, target = OPS[op], specs[0]
    (result,), _ = infer_outputs(inner, specs, attrs)
    compute = _bound(inner, specs, attrs)
    narrow = None if result.dtype == target.dtype else _bound(OPS["astype"], (result,), {"dtype": target.dtype})
    in_place = inner.inplace is not None and narrow is None
    write: Kernel | None = None  # as with `_bound`, the device is known only at the first call
    nbytes = (result.nbytes or 0) + (0 if narrow is None else target.nbytes or 0)

    def kernel(env: Environment, variable: Any, /, *operands: Array) -> tuple[()]:
        nonlocal write
        with _cell(variable).lock:
            if in_place and is_exclusive([variable.array], 1) and (write := write or env.inplace(inner, specs)):
                write(variable.array, *operands, **attrs)
            else:
                if nbytes > _UNCOUNTED_BYTES:
                    env.reserve(nbytes)
                value = compute(env, variable.array, *operands)
                variable.array = value if narrow is None else narrow(env, value)
                env.hold(variable.array)
        return ()

    def binary(env: Environment, variable: Any, operand: Array, /) -> tuple[()]:
        """The same for the usual update of a weight, with less in the way."""
        with _cell(variable).lock:
            if type(variable.array) is np.ndarray and is_exclusive([variable.array], 1):
                into(variable.array, operand, out=variable.array)
                return ()
        return kernel(env, variable, operand)

    into: Any = inner.into
    return binary if into and in_place else kernel


def _check_dtype(variable: TensorSpec, value: TensorSpec) -> None:
    if value.dtype != variable.dtype:
        raise DTypeError(
            f"the variable has dtype {variable.dtype} and the value {value.dtype}; convert the value with astype"
        )


def _assign_rule(variable: TensorSpec, value: TensorSpec, /) -> tuple[()]:
    _check_dtype(variable, value)
    if value.ndim and not _compatible(value, variable):
        raise InvalidArgumentError(
            f"the variable has shape {variable.shape} and the value {value.shape}; give that shape, or one number"
        )
    return ()


def _assign(env: Environment, variable: Any, value: Array, /) -> tuple[()]:
    if isinstance(value, Resource):
        raise InvalidArgumentError("the value of a variable must be a tensor")
    with _cell(variable).lock:
        variable.array = value
    env.hold(value)
    return ()


def _assigner(variable: TensorSpec, value: TensorSpec, /) -> Kernel:
    return _assign if value.shape == variable.shape else _updater(variable, value, op="setitem", index=())


def _scatter_add_rule(variable: TensorSpec, updates: TensorSpec, indices: TensorSpec, /) -> tuple[()]:
    _check_dtype(variable, updates)
    check_integral(indices, "indices")
    ADD_AT.infer(variable, updates, indices, index=(OPERAND,))
    return ()


def _inner_workspace(*specs: TensorSpec, op: str, **attrs: Any) -> int:
    return workspace_bytes(OPS[op], specs, attrs)


def _select_demand(variable: Any, /, *operands: Array, op: str, **attrs: Any) -> int:
    """Asked only where a mask leaves the size open. It leaves the array alone, as `Cell.shape` does."""
    demand: Any = OPS[op].demand
    return int(demand(np.broadcast_to(np.zeros((), variable.dtype), variable.shape), *operands, **attrs))


def _define(name: str, rule: Rule, specialize: Kernel, **traits: Any) -> Op:
    def kernel(env: Environment, *values: Any, **attrs: Any) -> Any:
        return specialize(*[TensorSpec(value.shape, value.dtype) for value in values], **attrs)(env, *values)

    return define(f"variable.{name}", rule, kernel, specialize=specialize, stateful=True, pinned=True, **traits)


CREATE = define("variable.create", _create_rule, _create, stateful=True, allocates=False)
READ = define("variable.read", _read_rule, _read, stateful=True, pinned=True, allocates=False)
SELECT = _define("select", _select_rule, _selector, workspace=_inner_workspace, demand=_select_demand)
UPDATE = _define("update", _update_rule, _updater, workspace=_inner_workspace)
ASSIGN = _define("assign", _assign_rule, _assigner, scalars=Scalars.WEAK)
ASSIGN_ADD = _define("assign_add", _assign_rule, lambda *specs: _updater(*specs, op="add"), scalars=Scalars.WEAK)
ASSIGN_SUB = _define("assign_sub", _assign_rule, lambda *specs: _updater(*specs, op="subtract"), scalars=Scalars.WEAK)
SCATTER_ADD = _define(
    "scatter_add",
    _scatter_add_rule,
    lambda *specs: _updater(*specs, op="add_at", index=(OPERAND,)),
    scalars=Scalars.WEAK,
    promoted=slice(0, 2),
    workspace=lambda *specs: _inner_workspace(*specs, op="add_at", index=(OPERAND,)),
)

READS = frozenset({READ, SELECT})
UPDATES = frozenset({UPDATE, ASSIGN, ASSIGN_ADD, ASSIGN_SUB, SCATTER_ADD})
