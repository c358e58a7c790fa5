"""An op as a custom device sees it, and the way from there to other devices."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from farside.array_api.tensor import Tensor, wrap
from farside.core.errors import InvalidArgumentError, UnimplementedError
from farside.ops.collectives import COLLECTIVES, COMPONENT_INDEX, ONE_WAY, check_equal_shapes
from farside.ops.shapes import one_axis
from farside.ops.table import Attrs
from farside.parallel.by_copies import BY_COPIES
from farside.runtime import (
    SCOPE,
    Call,
    Device,
    DeviceLike,
    Handle,
    Joint,
    RemoteDevice,
    VirtualDevice,
    context_of,
    dispatch_call,
    executor_for,
    place,
    resolve_device,
    run_together,
)


@dataclass(frozen=True, eq=False)
class Replica:
    """The part of a variable that is on one device, as an error report names it."""

    variable: Any
    device: str

    @property
    def name(self) -> str:
        return f"{getattr(self.variable, 'name', self.variable)}, replica on {self.device}"

    def __repr__(self) -> str:
        return f"<{self.name}>"


# One object for each replica with updates in flight, so that a report names it once. It keeps its variable's id in use.
_REPLICAS: weakref.WeakValueDictionary[tuple[int, Device], Replica] = weakref.WeakValueDictionary()


def replicas(variables: tuple[Any, ...], devices: Sequence[Device]) -> list[tuple[Any, ...]]:
    """What an update of these variables writes to on each of some devices."""
    return [tuple([_replica(v, device) for v in variables]) for device in devices] if len(devices) > 1 else [variables]


def _replica(variable: Any, device: Device) -> Replica:
    key = (id(variable), device)
    return _REPLICAS.get(key) or _REPLICAS.setdefault(key, Replica(variable, device.name))


class Operation:
    """What a custom device's `execute` is asked to run: a `name`, `attrs`, and `run` to pass it on."""

    __slots__ = ("_call", "_joint", "_reuse")

    def __init__(self, call: Call, reuse: bool) -> None:
        self._call = call
        self._reuse = reuse  # nothing else holds the parts of the first input, so an in-place op may write to them
        self._joint: Callable[[], Joint] | None = None  # gives what `run` did, if that was to issue one op on workers

    @property
    def name(self) -> str:
        return self._call.op.name

    @property
    def attrs(self) -> Attrs:
        return self._call.attrs

    def run(
        self, inputs: Sequence[Sequence[Tensor]], devices: Sequence[DeviceLike], **attrs: Any
    ) -> list[list[Tensor]]:
        """Run the op once on each of `devices`, and return a list of parts for each output.

        `inputs` has a list of parts for each input, and the nth device gets the nth part of each. `attrs` override the
        op's own attributes. If the op is a collective, it runs among these devices.

        The op is issued either to every worker among the devices or, if one of them cannot take it, to none. No
        worker's result is waited for until all of them have the op.
        """
        call, scope = self._call, SCOPE.get()
        if not devices or any(len(parts) != len(devices) for parts in inputs):
            raise InvalidArgumentError(
                f"there must be one part of each input for each of the {len(devices)} devices, "
                f"not {[len(parts) for parts in inputs]}",
                op=call.op.name,
            )
        merged, traffic = {**call.attrs, **attrs} if attrs else call.attrs, call.traffic
        members = [resolve_device(wanted) for wanted in devices]
        if call.op in COLLECTIVES or merged.get("linked"):  # a traced program that holds one says so
            direct = len({device for device in members if isinstance(device, RemoteDevice)}) == len(members)
            if call.op in COLLECTIVES:
                merged = {**merged, **_from_all_shapes(self.name, merged, [[x.shape for x in row] for row in inputs])}
                if not direct or call.op is COMPONENT_INDEX:
                    return BY_COPIES[self.name](members, *inputs, **merged)
                if call.op in ONE_WAY:
                    traffic = sum(part.size * part.dtype.itemsize for part in inputs[0])
            elif not direct and not (len(members) == 1 and isinstance(members[0], VirtualDevice)):
                raise UnimplementedError(
                    f"{self.name} can hold a collective only if every component is a device of a worker; "
                    "move the collective outside, or use Python's `if` or `while` on an unpacked value"
                )
        rows = zip(*[[part._handle() for part in parts] for parts in inputs], strict=True) if inputs else None
        calls: list[Call] = []
        together: dict[RemoteDevice, int] = {}
        for position, (device, writes) in enumerate(zip(members, replicas(call.writes, members), strict=True)):
            part = Call(call.op, () if rows is None else next(rows), merged, device, writes, traffic=traffic)
            for handle in part.inputs:
                if handle.spec.nbytes is None:
                    handle.known_spec()
            if isinstance(device, RemoteDevice) and place(part, scope) is device:
                together.setdefault(device, position)
            calls.append(part)
        results = self._run_on_workers({position: (calls[position], device) for device, position in together.items()})
        if len(together) == len(devices):
            each = [merged] * len(devices)
            self._joint = functools.partial(Joint, call.op, list(together), each, _is_linked(call), traffic)
        outputs = [results[n] if n in results else dispatch_call(part) for n, part in enumerate(calls)]
        return [[wrap(handle) for handle in parts] for parts in zip(*outputs, strict=True)]

    def _run_on_workers(self, parts: dict[int, tuple[Call, RemoteDevice]]) -> dict[int, tuple[Handle, ...]]:
        if not parts:
            return {}
        call, scope = self._call, SCOPE.get()
        context, *others = {context_of(device) for _, device in parts.values()}
        if others:
            raise InvalidArgumentError("one op cannot run on the devices of two contexts", op=call.op.name)
        # A synchronous op that fails leaves its target as it was, which it could not if some parts had been written to.
        if self._reuse and executor_for(context, scope).asynchronous:
            for part, _ in parts.values():
                part.target, part.reuse = call.target, True
        return dict(zip(parts, run_together(list(parts.values()), scope, linked=_is_linked(call)), strict=True))


def _is_linked(call: Call) -> bool:
    return call.op in COLLECTIVES or bool(call.attrs.get("linked"))


def _from_all_shapes(name: str, attrs: Attrs, shapes: list[list[tuple[int, ...]]]) -> dict[str, Any]:
    """Check a collective, and give the attributes that no one component could work out."""
    if name == "all_reduce":
        for row in shapes:
            check_equal_shapes(row)
    elif name == "broadcast":
        return {"shape": shapes[0][attrs["source"]]}
    elif name == "all_gather":
        axis = one_axis(attrs["axis"], len(shapes[0][0]))
        if len({shape[:axis] + shape[axis + 1 :] for shape in shapes[0]}) > 1:
            raise InvalidArgumentError(f"shapes {', '.join(map(str, shapes[0]))} may differ only along axis {axis}")
        return {"length": sum(shape[axis] for shape in shapes[0])}
    return {}
