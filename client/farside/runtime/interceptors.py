"""The protocol for stepping into the path that every op takes."""

from __future__ import annotations

from typing import Protocol

from farside.runtime.call import Call
from farside.runtime.devices import Device
from farside.runtime.handles import Handle


class Interceptor(Protocol):
    """Sees each op that is issued in its scope, as a gradient tape, a trace and a virtual device do."""

    def _intercept(self, call: Call) -> tuple[Handle, ...]:
        """Give the op's outputs.

        This runs with the interceptor itself out of scope, so `dispatch_call(call)` hands the op on to the next one,
        and after the last to a real device.
        """


class VirtualDevice(Device):
    """A device made of others. It is the last interceptor of each op placed on it or given one of its values."""

    def _intercept(self, call: Call) -> tuple[Handle, ...]:
        raise NotImplementedError
