"""A plug-in with ops that behave, and ops that do not."""

import sys
import time
from pathlib import Path

import numpy as np

import farside as far

FARSIDE_PLUGIN_API = 1
__version__ = "1.0"


@far.register_op("sample.cube", infer=lambda x: x)
def cube(x, *, scale: float = 1.0):
    return x**3 * scale


@far.register_gradient("sample.cube")
def cube_gradient(op, upstream):
    return upstream * 3 * op.attrs.get("scale", 1.0) * op.inputs[0] ** 2


@far.register_op("sample.split", infer=lambda x: [x, far.TensorSpec(x.shape, far.bool)])
def split(x):
    return abs(x), x < 0


@far.register_gradient("sample.split")
def split_gradient(op, of_size, of_sign):
    return far.where(op.outputs[1], -of_size, of_size)


@far.register_op("sample.positives", infer=lambda x: far.TensorSpec((None,), x.dtype))
def positives(x):
    return x[x > 0]


@far.register_op("sample.filled", infer=lambda *, shape, kind: far.TensorSpec(shape, kind))
def filled(*, shape=(2,), kind=np.float32, value=7):
    return np.full(shape, value, kind)


@far.register_op("sample.echo", infer=lambda: far.TensorSpec((None,), far.uint8))
def echo(**attrs):
    return np.frombuffer(repr(sorted(attrs.items())).encode(), np.uint8)


_SCRATCH = np.zeros(3)


@far.register_op("sample.scratch", infer=lambda x: x)
def scratch(x):
    return np.negative(x, out=_SCRATCH)


@far.register_op("sample.held", infer=lambda x: x)
def held(x, *, until: str, fail: bool = False):
    while not Path(until).exists():
        time.sleep(0.002)
    if fail:
        raise ZeroDivisionError("as asked")
    return x


def _deep_inside():
    raise KeyError("the needle")


@far.register_op("sample.misbehave", infer=lambda x, *, how: [x, x] if how == "too few" else x)
def misbehave(x, *, how):
    if how == "write":
        x[0] = -1
    if how == "raise":
        _deep_inside()
    if how == "exit":
        sys.exit(3)
    return {"shape": x[1:], "dtype": x.astype(np.float32), "nothing": None, "too many": (x, x), "too few": [x]}[how]
