"""Rules for the edge of a parallel device and for its collectives. A parallel target counts as its components' sum."""

from __future__ import annotations

from typing import Any

from farside.array_api.creation import asarray, zeros_like
from farside.array_api.tensor import Tensor, call, call_many
from farside.autodiff.registry import Complex, RecordedOp, builtin


@builtin("pack")
def _pack(op: RecordedOp, g: Tensor) -> list[Tensor]:
    return call_many("unpack", g, devices=[device.name for device in op.devices], fresh=True)


@builtin("unpack", outputs=True)
def _unpack(op: RecordedOp, *gradients: Tensor | None) -> Tensor:
    parts = [
        zeros_like(output, device=output.device) if g is None else g.to_device(output.device)
        for g, output in zip(gradients, op.outputs, strict=True)
    ]
    return call("pack", *parts, device=op.devices[0])


@builtin("unreplicate")
def _unreplicate(op: RecordedOp, g: Tensor) -> Tensor:
    return asarray(g, device=op.devices[0])


@builtin("all_reduce", inputs=True, outputs=True, complex=Complex.HOLOMORPHIC)
def _all_reduce(op: RecordedOp, *gradients: Tensor | None) -> list[Tensor | None]:
    reduction, verify = op.attrs["reduction"], op.attrs["verify"]
    given = {n: g for n, g in enumerate(gradients) if g is not None and op.needs[n]}
    results: list[Tensor | None] = [None] * len(gradients)
    if not given:
        return results
    totals = call_many("all_reduce", *given.values(), reduction="mean" if reduction == "mean" else "sum", verify=verify)
    for n, total in zip(given, totals, strict=True):
        x, y = op.inputs[n], op.outputs[n]
        if reduction == "prod":
            total = total * _product_of_others(x, op.device)
        elif reduction in ("max", "min"):
            chosen = (x == y).astype(total.dtype)
            total = total * chosen / call("all_reduce", chosen, reduction="sum", verify=verify)
        results[n] = total
    return results


def _product_of_others(x: Tensor, device: Any) -> Tensor:
    """Without dividing, since a component may be zero."""
    count = len(device.devices)
    everyone = call("all_gather", call("expand_dims", x, axis=0), axis=0, length=count)
    own = call("arange", start=count).reshape((count,) + (1,) * x.ndim) == call("component_index")
    return call("prod", call("where", own, 1, everyone), axis=0)


@builtin("all_gather", inputs=True)
def _all_gather(op: RecordedOp, g: Tensor) -> Tensor:
    return call("reduce_scatter", g, op.inputs[0], axis=op.attrs["axis"])


@builtin("reduce_scatter")
def _reduce_scatter(op: RecordedOp, g: Tensor) -> tuple[Tensor, None]:
    axis = op.attrs["axis"]
    return call("all_gather", g, axis=axis, length=op.specs[0].shape[axis]), None


@builtin("broadcast", inputs=True)
def _broadcast(op: RecordedOp, g: Tensor) -> Tensor:
    return call("reduce_to", g, op.inputs[0], source=op.attrs["source"])


@builtin("reduce_to")
def _reduce_to(op: RecordedOp, g: Tensor) -> tuple[Tensor, None]:
    return call("broadcast", g, source=op.attrs["source"], shape=op.specs[0].shape), None
