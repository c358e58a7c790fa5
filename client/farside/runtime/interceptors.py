"""The protocol for stepping into the path that every op takes.

An op passes through the interceptors of its scope, innermost first: any tapes, and then a trace if there is one. Unless
a trace keeps it, the op is then placed. If that puts it on a virtual device, that device is its last interceptor.

Every hook's name starts with an underscore, because public classes inherit them.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

from farside.core.tensor_spec import TensorSpec
from farside.ops.table import Op
from farside.runtime.call import Call
from farside.runtime.devices import Device, resolve_device
from farside.runtime.handles import Handle

# For a device that takes no program whole: how the client runs each op that holds programs there.
HOSTED: dict[Op, Callable[[Device, Call], Sequence[Handle]]] = {}


class Interceptor:
    """Sees each op that is issued in its scope. A subclass defines `_intercept`; the other hooks do nothing by default.

    The other hooks report work that is not an op. They are called only on `Scope.last_interceptor()`, which is the
    trace if there is one.
    """

    # A random stream that is seeded in this scope keeps the token, so that `_next_draw` can recognise the stream.
    _stream_token: object = None

    def _intercept(self, call: Call) -> tuple[Handle, ...]:
        """Give the op's outputs.

        This runs with the interceptor itself out of scope, so `dispatch_call(call)` hands the op on to the next one,
        and after the last to a real device.
        """
        raise NotImplementedError

    def _next_draw(self, stream: Any) -> Handle | None:
        """The number of a random stream's next draw, or None to let the stream count it."""
        return None

    def _attach_gradient(
        self, name: str, backward: Callable[..., Any], values: list[Handle], inputs: list[Handle], others: list[Handle]
    ) -> Sequence[Handle] | None:
        """New handles for `values`, whose gradient goes to `inputs` by `backward`, or None to leave that to the tapes.

        `others` are the values that the function `name` used without being given them.
        """
        return None

    def _note_variables(self, variables: Iterable[Handle]) -> None:
        """The code in this scope refers to these variables, although it may issue no op on them."""

    def _note_differentiated(self, identities: Iterable[Hashable]) -> None:
        """A tape in this scope watches these tensors or is asked about them. Each is given by its `identity_of`."""


class VirtualDevice(Device, Interceptor):
    """A device made of others. It is the last interceptor of each op placed on it or given one of its values.

    Its `_intercept` runs with no device and no interceptor in scope. It may also override the hooks of `Device`.
    """

    # True if every member is a worker's device and each op runs once on all of them. A traced program can then be
    # given to this device as one op.
    _lockstep = False
    _repeats: Any = None  # its `Repeats`, if the fast path may issue an op again without asking it

    def _home_of(self, call: Call) -> Device:
        """Where an op that it has been handed is to run, which may be elsewhere if only an input is here."""
        if call.target is not None or (call.op.pinned and not call.inputs[0].literal):
            return call.inputs[0].device
        return self if call.device is None else resolve_device(call.device)

    def _runs_for(self, spec: TensorSpec) -> list[tuple[int, int, int]]:
        """If it would split a new tensor like this: each member's axis, start and stop."""
        return []

    def _layout_table(self, handle: Handle) -> str:
        """If it `_lays_out` its tensors: which member has what of one, as HTML."""
        raise NotImplementedError

    def _take_off(self, handle: Handle) -> Handle:
        """One of this device's values as a value on another device. It may raise instead, to forbid that."""
        raise NotImplementedError

    def _output_devices(self, call: Call) -> Sequence[Device] | None:
        """For a trace: the device of each output if the op takes values onto or off this device, or else None."""
        return None

    def _copy_on_gradient(self, gradient: Handle, source: Device) -> Handle | None:
        """For a tape: the gradient of a value on `source`, from that of its copy here. None means to copy it back."""
        return None
