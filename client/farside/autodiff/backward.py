"""The backward pass: each recorded op's rule in reverse order, on the device where the op ran."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from farside.array_api.creation import asarray, ones_like
from farside.array_api.tensor import Tensor, call, unary, wrap
from farside.autodiff.registry import Complex, RecordedOp
from farside.core.dtypes import COMPLEX, HALF, REAL_FLOATING, DType
from farside.core.errors import DTypeError, InvalidArgumentError, UnimplementedError
from farside.core.tensor_spec import TensorSpec
from farside.ops.backward import SUM_ROWS
from farside.runtime import SCOPE, Device, RemoteDevice, Scope, VirtualDevice, within


def _scope_on(device: Device, outer: Scope) -> Scope:
    if (
        outer.device is device
        and isinstance(device, RemoteDevice)
        and (outer.policy or device.context.placement) == "silent"
    ):
        return outer  # A change of scope would send the next op by the slow path.
    # The forward op has passed the placement policy, and its gradient only retraces the same copies.
    scope = outer.replace(device=device, by_name=False, policy="silent")
    scope.spec = Scope().spec if isinstance(device, VirtualDevice) else device.spec
    return scope


def seed(target: Tensor, weight: Any) -> Tensor:
    """The gradient that the backward pass starts from."""
    is_complex = target.dtype in COMPLEX
    if target.dtype not in REAL_FLOATING and (not is_complex or weight is None):
        advice = "take its real part or its absolute value" if is_complex else "integers and booleans have no gradient"
        raise DTypeError(f"the target must have a real floating-point dtype, not {target.dtype}; {advice}")
    with within(_scope_on(target.device, SCOPE.get())):
        if weight is None:
            return ones_like(target) if None in target.shape else call("ones", shape=target.shape, dtype=target.dtype)
        weight = asarray(weight, dtype=target.dtype)
        if not target._spec().accepts(weight.shape, weight.dtype) and weight.shape != target.shape:
            raise InvalidArgumentError(f"output_gradients has shape {weight.shape}, but the target {target.shape}")
        return asarray(weight, device=target.device) if isinstance(target.device, VirtualDevice) else weight


def backpropagate(
    ops: list[RecordedOp], seeds: list[tuple[int, Tensor]], sources: Sequence[int]
) -> list[Tensor | None]:
    """The gradient for each of `sources`, which are a tape's numbers. Empties `ops` as it goes, freeing values."""
    wanted = {number for number in sources if number}
    pending = _depending_on(wanted, ops)
    ops.clear()
    outer = SCOPE.get()
    scopes: dict[Device, Scope] = {}
    gradients: dict[int, Tensor] = {}
    widened: dict[int, DType] = {}  # the 16-bit values whose contributions are being added up in float32

    def enter(device: Device) -> None:
        SCOPE.set(scopes.get(device) or scopes.setdefault(device, _scope_on(device, outer)))

    def accumulate(number: int, gradient: Tensor) -> None:
        if (earlier := gradients.get(number)) is not None:
            enter(earlier.device)
            if earlier.dtype in HALF:
                widened[number] = earlier.dtype
                earlier = earlier.astype("float32")
            gradient = earlier + gradient
        gradients[number] = gradient

    def narrow(numbers: Sequence[int]) -> None:
        for number in numbers:
            if number in widened:
                enter(gradients[number].device)
                gradients[number] = gradients[number].astype(widened.pop(number))

    def walk() -> None:
        while seeds:
            accumulate(*seeds.pop())
        gradients.pop(0, None)
        widened.pop(0, None)
        while pending:
            op, needs = pending.pop()
            if widened:
                narrow(op._output_numbers)
            upstream = [
                gradients.get(number) if number in wanted else gradients.pop(number, None)
                for number in op._output_numbers
            ]
            if upstream[0] is not None or any(gradient is not None for gradient in upstream):
                enter(op.device)
                for number, gradient in _differentiate(op, needs, upstream):
                    accumulate(number, gradient)
        narrow(sources)

    try:
        walk()
    finally:
        SCOPE.set(outer)
    # Each is a tensor of its own, although two may have one value.
    return [wrap(gradients[number]._handle()) if number in gradients else None for number in sources]


def _depending_on(sources: set[int], ops: list[RecordedOp]) -> list[tuple[RecordedOp, list[bool]]]:
    """The ops that depend on a source, each with which of its inputs do."""
    reached, found = set(sources), []
    for op in ops:
        needs = [number in reached for number in op._input_numbers]
        if True in needs:
            found.append((op, needs))
            reached.update(op._output_numbers)
            reached.discard(0)
    return found


def _differentiate(op: RecordedOp, needs: list[bool], upstream: list[Any]) -> list[tuple[int, Tensor]]:
    entry = op.gradient
    if entry is None or entry.rule is None:
        raise UnimplementedError(
            f"{op.name} has no gradient; give it one with register_gradient or custom_gradient, "
            "or put its input through stop_gradient",
            op=op.name,
        )
    conjugate = False
    if entry.complex is not Complex.COVERED and any(s.dtype in COMPLEX for s in (*op.specs, *op.output_specs)):
        if entry.complex is Complex.REFUSED:
            raise UnimplementedError(f"the gradient of {op.name} does not cover complex numbers", op=op.name)
        conjugate = True
        upstream = [gradient if gradient is None else call("conj", gradient) for gradient in upstream]
    if entry.sums:
        upstream = [g.astype("float32") if g is not None and g.dtype in HALF else g for g in upstream]
    op.needs = needs
    results = entry.rule(op, *upstream)
    if not isinstance(results, (tuple, list)):
        results = (results,)
    if len(results) != len(needs):
        raise InvalidArgumentError(
            f"the gradient of {op.name} gave {len(results)} values; give a tensor or None for each of its "
            f"{len(needs)} inputs",
            op=op.name,
        )
    found = []
    for position, result in enumerate(results):
        if result is not None and needs[position]:
            spec = op.specs[position]
            if type(result) is not Tensor or result._spec()._key != spec._key or spec.nbytes is None:
                with within(_fitting_scope(op, result)):
                    result = _fitted(op, position, result)
            if conjugate and spec.dtype in COMPLEX:
                result = call("conj", result)
            if isinstance(device := result._device(), VirtualDevice) and device is not (home := op.devices[position]):
                at_home = device._copy_on_gradient(result._handle(), home)
                result = result.to_device(home) if at_home is None else wrap(at_home)
            found.append((op._input_numbers[position], result))
    return found


def _fitting_scope(op: RecordedOp, gradient: Any) -> Scope:
    """A gradient that its rule has taken onto or off a virtual device must not be brought back to the op's."""
    there = gradient.device if isinstance(gradient, Tensor) else op.device
    if there is not op.device and (isinstance(there, VirtualDevice) or isinstance(op.device, VirtualDevice)):
        return _scope_on(there, SCOPE.get())
    return SCOPE.get()


def _fitted(op: RecordedOp, position: int, gradient: Any) -> Tensor:
    """Undo broadcasting and promotion, so that no rule has to."""
    spec = op.specs[position]
    result = gradient if type(gradient) is Tensor else asarray(gradient)
    shape = result.shape
    pairs = zip(reversed(spec.shape), reversed(shape), strict=False)
    if len(shape) < spec.ndim or any(ours not in (1, None, theirs) and theirs is not None for ours, theirs in pairs):
        raise InvalidArgumentError(
            f"the gradient of {op.name} for its input {position} has shape {shape}, but the input has {spec.shape}",
            op=op.name,
        )
    if spec.nbytes is not None:
        result = _summed_to(result, spec)
    elif not (op.gradient and op.gradient.variables and position in op.gradient.variables(op.attrs)):
        if result.dtype in HALF:  # the input may hold a sum that 16 bits cannot
            result = result.astype(spec.dtype, copy=False)
        result = call("backward.sum_like", result, op.inputs[position])
    if result.dtype in COMPLEX and spec.dtype not in COMPLEX:
        result = call("real", result)
    return result.astype(spec.dtype, copy=False)


def _summed_to(x: Tensor, spec: TensorSpec) -> Tensor:
    """`x` summed over the axes along which a tensor of a known shape would be broadcast to it."""
    shape = x.shape
    extra = len(shape) - spec.ndim
    wide: dict[str, Any] = {"dtype": "float32"} if x.dtype in HALF else {}
    if stretched := [axis for axis, size in enumerate(spec.shape, extra) if size == 1 and shape[axis] != 1]:
        x = call("sum", x, axis=tuple(stretched), keepdims=True, **wide)
    if extra == 1 and len(shape) == 2 and not wide:
        x = unary(SUM_ROWS, x)
    elif extra:
        x = call("sum", x, axis=tuple(range(extra)), **wide)
    return x if None not in shape[extra:] else call("reshape", x, shape=spec.shape)
