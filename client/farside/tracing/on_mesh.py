"""Branches and loops on a mesh. Their bodies move rows between members, so the client reads each condition."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence

import numpy as np

from farside.graph.ops import COND, CUSTOM_GRADIENT, ITERATION, WHILE_LOOP
from farside.graph.program import decode
from farside.runtime import HOSTED, Call, Device, Handle, LocalHandle, copy_to
from farside.tracing.replay import replay

_decoded = functools.lru_cache(maxsize=64)(decode)


def _run(call: Call, name: str, inputs: Sequence[Handle], mesh: Device) -> list[Handle]:
    changed = {n: variable for variable in call.writes for n, x in enumerate(inputs) if x is variable._resource}
    return replay(_decoded(call.attrs[name]), inputs, changed, mesh)


def _cond(mesh: Device, call: Call) -> list[Handle]:
    predicate, *inputs = call.inputs
    return _run(call, "if_true" if predicate.read() else "if_false", inputs, mesh)


def _while_loop(mesh: Device, call: Call) -> list[Handle]:
    values, others = list(call.inputs[: call.attrs["carried"]]), call.inputs[call.attrs["carried"] :]
    for iteration in itertools.count():
        number = LocalHandle(np.array(iteration, ITERATION.dtype), literal=True)
        if not _run(call, "condition", [number, *values, *others], mesh)[0].read():
            break
        values = _run(call, "body", [number, *values, *others], mesh)
    return [copy_to(x, mesh) for x in values]


HOSTED[COND], HOSTED[WHILE_LOOP] = _cond, _while_loop
HOSTED[CUSTOM_GRADIENT] = lambda mesh, call: [copy_to(x, mesh) for x in call.inputs[: call.attrs["results"]]]
