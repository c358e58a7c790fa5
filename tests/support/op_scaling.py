"""The op suite's examples made large, and the memory that the worker would charge for them."""

import itertools
import math

import numpy as np

from farside import TensorSpec
from farside.ops.binding import bind
from farside.ops.table import OPS, infer_outputs, workspace_bytes
from support import op_cases_training  # noqa: F401 (it adds to CASES)
from support.op_cases import CASES, indexing_call

_SIZES = ("shape", "num", "n", "n_rows", "n_cols", "s", "stop")  # the attributes that grow with the inputs

LAYOUTS = [
    lambda x: x,
    lambda x: x.T.copy().T,
    lambda x: np.repeat(x[..., ::-1], 2, -1)[..., ::-2],
    lambda x: np.broadcast_to(x[:1], x.shape),
]


def small_calls(name, count):
    """The operands, attributes and expected results of an op's valid examples."""
    for example in CASES[name].examples(count):
        inputs, attrs = example.inputs, example.keywords
        if example.expected is not None:
            yield *(indexing_call(name, inputs, attrs["key"]) if "key" in attrs else (inputs, attrs)), example.expected


def _grown(size, factor):
    if isinstance(size, tuple):
        return tuple(_grown(item, factor) for item in size)
    return size * factor if type(size) is int and size > 1 else size


def _enlarged(x, factor, rng):
    """Tiled, so that indices stay in range. Noise makes elements distinct, and a heavy diagonal matrices regular."""
    x = np.tile(x, [factor if size > 1 else 1 for size in x.shape]) if x.ndim else x
    if x.ndim and x.dtype.kind in "fc":
        x += rng.random(x.shape, np.float32) / 64
    if x.ndim > 1 and x.shape[-1] == x.shape[-2] > 1 and x.dtype.kind in "fc":
        x += factor * np.eye(x.shape[-1], dtype=np.float32)
    return x


def large_calls(name, size):
    """Examples whose largest input or result has about `size` elements, in one layout after another."""
    rng = np.random.default_rng(0)
    layouts = itertools.cycle(LAYOUTS)
    for inputs, attrs, expected in small_calls(name, 60):
        shapes = [x.shape for x in (*inputs, *expected)]
        factors = [(size / math.prod(s)) ** (1 / n) for s in shapes if all(s) and (n := len(s) - s.count(1))]
        if factors and all(map(all, shapes)):
            factor = math.ceil(min(factors))
            inputs = [_enlarged(x, factor, rng) for x in inputs]
            layout = next(layouts)
            attrs = {key: _grown(value, factor) if key in _SIZES else value for key, value in attrs.items()}
            yield [layout(x) if x.ndim else x for x in inputs], attrs


def prepared(name, inputs, attrs):
    """The kernel, the bytes that are reserved for it, and whether its results are counted only afterwards."""
    op, specs = OPS[name], [TensorSpec(x.shape, x.dtype) for x in inputs]
    outputs, multiple = infer_outputs(op, specs, attrs)
    reserved = workspace_bytes(op, specs, attrs) + sum(spec.nbytes or 0 for spec in outputs) * op.allocates
    unsized = not op.allocates or any(spec.nbytes is None for spec in outputs)
    if unsized and op.demand:
        reserved += op.demand(*inputs, **attrs)
    return bind(op, specs, attrs, outputs, multiple), reserved, unsized and not op.demand
