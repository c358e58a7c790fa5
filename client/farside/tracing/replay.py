"""Issuing a program's ops one at a time: into another trace, or to a device that cannot take the program whole."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from farside.array_api.variable import Variable, variable_of
from farside.core.assigned import assigned
from farside.core.errors import FarsideError
from farside.graph.program import Program
from farside.runtime import SCOPE, Call, Device, Handle, LocalHandle, dispatch_call
from farside.tracing.trace import REPLAYED_SITE
from farside.tracing.values import ANYWHERE


def replay(
    program: Program, inputs: Sequence[Handle], variables: Mapping[int, Variable], here: Device = ANYWHERE
) -> list[Handle]:
    """`variables` has those that are changed, by position among the inputs. Ops with no device run `here`."""
    values = dict(zip(program.inputs, inputs, strict=True))
    values.update((value, LocalHandle(array, literal=True)) for value, array in program.constants.items())
    named = {program.inputs[position]: variable for position, variable in variables.items()}
    # Each op has its device, and passed the placement policy, from when it was first traced.
    with assigned({SCOPE: SCOPE.get().replace(device=here, by_name=False, policy="silent"), REPLAYED_SITE: ""}):
        for node, dying in zip(program.nodes, program.last_uses(), strict=True):
            REPLAYED_SITE.set(node.call_site)
            writes = tuple([named[v] if v in named else variable_of(values[v], "Variable") for v in node.writes])
            device = node.device if str(node.device) else here
            try:
                outputs = dispatch_call(
                    Call(node.op, tuple([values[v] for v in node.inputs]), node.attrs, device, writes)
                )
            except FarsideError as error:
                raise node.blame(error) from error.__cause__
            values.update(zip(node.outputs, outputs, strict=True))
            for value in dying:
                del values[value]
    return [values[value] for value in program.outputs]
