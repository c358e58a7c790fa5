"""Where an op runs, and whether its inputs may be copied there."""

from __future__ import annotations

from collections.abc import Sequence

from farside.core.call_site import current_site, warn
from farside.core.device_spec import DeviceSpec
from farside.core.dtypes import BY_NAME
from farside.core.errors import FailedPreconditionError, InvalidArgumentError
from farside.ops.state import TO_DEVICE
from farside.runtime.call import Call
from farside.runtime.context.state import ContextState, current_context
from farside.runtime.devices import LOCAL, Device, DeviceSet, resolve_device
from farside.runtime.handles import Handle
from farside.runtime.interceptors import VirtualDevice
from farside.runtime.scopes import SCOPE, Scope
from farside.runtime.workers.device import RemoteDevice

_UNKNOWN_BYTES = 1 << 60  # a dimension that a trace leaves open is usually the batch, so ops go to it


def default_device() -> Device:
    """Where an op with no tensor input runs."""
    context = current_context()
    return SCOPE.get().device or (context.default_device if context else None) or LOCAL


def context_of_inputs(inputs: Sequence[Handle]) -> ContextState | None:
    """The context of the inputs that are on workers, traced or not, which must all have the same."""
    context = None
    for handle in inputs:
        if handle.epoch is not None:
            theirs = handle.epoch.device.context
        elif handle.trace is not None and isinstance(device := handle.device, RemoteDevice):
            theirs = device.context
        else:
            continue
        if context is not None and theirs is not context:
            raise mixed_contexts(context, theirs)
        context = theirs
    return context


def mixed_contexts(first: DeviceSet, second: DeviceSet) -> InvalidArgumentError:
    first.lifetime.check_open()
    second.lifetime.check_open()
    return InvalidArgumentError(
        "an op cannot mix the tensors or devices of two contexts; move a tensor across with "
        "x.to_device(device), where the device is one of the other context's devices() or a Mesh of them"
    )


def _by_inputs(inputs: Sequence[Handle], default: Device | None = None) -> Device:
    """The device that holds the most bytes of the inputs. The client's own counts only if it holds them all."""
    held: dict[Device, int] = {}
    local = False
    for handle in inputs:
        if handle.epoch is not None:
            device = handle.epoch.device
            held[device] = held.get(device, 0) + (handle.spec.nbytes or 0)
        elif not handle.literal:
            device = handle.device
            if device.is_local:
                local = True
            elif isinstance(device, VirtualDevice):
                return device  # it takes any op that is given one of its values
            else:  # a traced value
                nbytes = handle.spec.nbytes
                held[device] = held.get(device, 0) + (_UNKNOWN_BYTES if nbytes is None else nbytes)
    if held:
        return max(held, key=held.__getitem__)
    return LOCAL if local else default or default_device()


def _chosen_device(call: Call, scope: Scope, context: DeviceSet | None) -> Device | None:
    """The device that the op, the call or the scope asks for. `context` is that of the inputs."""
    if call.target is not None or (call.op.pinned and not call.inputs[0].literal):
        device = call.inputs[0].device
    elif call.device is not None:
        device = resolve_device(call.device, context)
    elif scope.device is None:
        return None
    else:
        device = scope.device
        if scope.by_name and context and isinstance(device, RemoteDevice) and device.context is not context:
            device = resolve_device(scope.spec, context)
    if context is not None and isinstance(device, RemoteDevice) and device.context is not context:
        raise mixed_contexts(context, device.context)
    return device


def place(call: Call, scope: Scope) -> Device:
    """The device to hand an op to now."""
    inputs = call.inputs
    device = _chosen_device(call, scope, context_of_inputs(inputs))
    if device is None:
        return _by_inputs(inputs)
    if not isinstance(device, VirtualDevice):
        for handle in inputs:
            if handle.epoch is None and not handle.device.is_local:
                return handle.device  # it alone knows whether its value may be copied off
    return device


def place_traced(call: Call, scope: Scope, default: Device | None) -> Device:
    """The device to record for a traced op. `default`, if given, is for an op with no tensor input.

    Unlike `place`, this does not stop at a virtual device that only has to give up an input to another device.
    """
    return _chosen_device(call, scope, context_of_inputs(call.inputs)) or _by_inputs(call.inputs, default)


def check_copy(call: Call, handle: Handle, device: Device, scope: Scope, context: DeviceSet) -> None:
    """Apply the placement policy to an input that is not on its op's device."""
    policy = scope.policy or context.placement
    if policy == "silent" or handle.literal or call.op is TO_DEVICE:
        return
    if policy == "silent_for_int32" and handle.spec.dtype == BY_NAME["int32"]:
        return
    what = f"{call.op.name} runs on {device}, but one of its inputs is on {handle.device}"
    if policy != "warn":
        raise InvalidArgumentError(
            f"{what}, and the placement policy {policy!r} forbids copying it; move it with to_device()",
            op=call.op.name,
            device=device.name,
            call_site=current_site(),
        )
    warn(f"{what}, so it is copied; move it with to_device() to say so")


def check_visible(first: RemoteDevice, second: RemoteDevice) -> None:
    """Raise if a ServerDef's device filters keep two devices from exchanging tensors."""
    if first.worker is second.worker:
        return
    for viewer, other in ((first, second), (second, first)):
        filters = viewer.worker.welcome.device_filters
        if filters and not any(DeviceSpec.parse(text).matches(other.spec) for text in filters):
            raise FailedPreconditionError(
                f"the device filters of {viewer.worker.task} ({', '.join(filters)}) do not let it see {other}; "
                "add that device to them, or go through one that both see"
            )
