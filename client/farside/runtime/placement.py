"""Where an op runs, and whether its inputs may be copied there."""

from __future__ import annotations

from collections.abc import Sequence

from farside.core.call_site import current_site, warn
from farside.core.device_spec import DeviceSpec
from farside.core.dtypes import BY_NAME
from farside.core.errors import FailedPreconditionError, InvalidArgumentError
from farside.ops.state import TO_DEVICE
from farside.runtime.call import Call
from farside.runtime.cluster import Cluster
from farside.runtime.devices import LOCAL, Device, RemoteDevice, VirtualDevice, resolve_device
from farside.runtime.handles import Handle
from farside.runtime.registry import current_cluster
from farside.runtime.scopes import SCOPE, Scope


def default_device() -> Device:
    """Where an op with no tensor input runs."""
    cluster = current_cluster()
    return SCOPE.get().device or (cluster.default_device if cluster else None) or LOCAL


def cluster_of(inputs: Sequence[Handle]) -> Cluster | None:
    """The context of the remote inputs, which must all have the same."""
    cluster = None
    for handle in inputs:
        if handle.lane is not None:
            theirs = handle.lane.device.cluster
            if cluster is not None and theirs is not cluster:
                raise mixed_contexts(cluster, theirs)
            cluster = theirs
    return cluster


def mixed_contexts(first: Cluster, second: Cluster) -> InvalidArgumentError:
    first.check_open()
    second.check_open()
    return InvalidArgumentError(
        "an op cannot mix the tensors or devices of two contexts; move a value across with farside.asarray(x.numpy())"
    )


def _by_inputs(inputs: Sequence[Handle]) -> Device:
    held: dict[Device, int] = {}
    local = False
    for handle in inputs:
        if handle.lane is not None:
            device = handle.lane.device
            held[device] = held.get(device, 0) + (handle.spec.nbytes or 0)
        elif not handle.literal:
            if not handle.device.is_local:
                return handle.device  # a virtual device takes any op that is given one of its values
            local = True
    if held:
        return max(held, key=held.__getitem__)
    return LOCAL if local else default_device()


def chosen_device(call: Call, scope: Scope, cluster: Cluster | None) -> Device | None:
    """The device that the op, the call or the scope asks for. `cluster` is that of the inputs."""
    if call.target is not None or (call.op.pinned and not call.inputs[0].literal):
        device = call.inputs[0].device
    elif call.device is not None:
        device = resolve_device(call.device, cluster)
    elif scope.device is None:
        return None
    else:
        device = scope.device
        if scope.by_name and cluster and isinstance(device, RemoteDevice) and device.cluster is not cluster:
            device = resolve_device(scope.spec, cluster)
    if cluster is not None and isinstance(device, RemoteDevice) and device.cluster is not cluster:
        raise mixed_contexts(cluster, device.cluster)
    return device


def place(call: Call, scope: Scope) -> Device:
    inputs = call.inputs
    device = chosen_device(call, scope, cluster_of(inputs))
    if device is None:
        return _by_inputs(inputs)
    if not isinstance(device, VirtualDevice):
        for handle in inputs:
            if handle.lane is None and not handle.device.is_local:
                return handle.device  # it alone knows whether its value may be copied off
    return device


def check_copy(call: Call, handle: Handle, device: Device, scope: Scope, cluster: Cluster) -> None:
    """Apply the placement policy to an input that is not on its op's device."""
    policy = scope.policy or cluster.placement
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
    if first.link is second.link:
        return
    for viewer, other in ((first, second), (second, first)):
        filters = viewer.link.welcome.device_filters
        if filters and not any(DeviceSpec.parse(text).matches(other.spec) for text in filters):
            raise FailedPreconditionError(
                f"the device filters of {viewer.link.task} ({', '.join(filters)}) do not let it see {other}; "
                "add that device to them, or go through one that both see"
            )
