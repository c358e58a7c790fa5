"""Rules for the ops that make a tensor. Each member makes its own rows, with the values that one device would give."""

from __future__ import annotations

from typing import Any

import numpy as np

from farside.core.dtypes import COMPLEX, INTEGRAL, widened
from farside.core.tensor_spec import TensorSpec
from farside.mesh.alignment import broadcasting, choose, follow
from farside.mesh.layout import Layout, runs_of
from farside.mesh.moves import replicate
from farside.mesh.planner import Gathers, Planner, Task, Value, rule
from farside.ops.mesh.draws import DRAW
from farside.ops.shapes import diagonal_offset, replaced

# NumPy shuffles in one place. Up to this length every member does that, and beyond it random keys are sorted.
_LONGEST_SHUFFLE = 1 << 20


def counting(planner: Planner, layout: Layout, dtype: Any = "int64") -> Value:
    """The numbers from 0, in runs of a layout's sizes."""
    attrs = [{"start": run.start, "stop": run.stop} for run in runs_of(layout.sizes)]
    return planner.local("arange", [], attrs, 0).astype(dtype)


@rule("zeros ones full broadcast_to", grows=True)
def _filled(task: Task, /, *inputs: Value, **_: Any) -> Any:
    shape = task.results[0].shape
    labels = broadcasting(inputs, len(shape))
    layout = choose(task, inputs, labels, axes=range(len(shape)))
    assert layout is not None
    each = {} if layout.axis is None else {"shape": [replaced(shape, layout.axis, n) for n in layout.sizes or ()]}
    return task.local(follow(inputs, labels, layout), layout.axis, **each)


@rule("broadcast_arrays", grows=True)
def _broadcast_arrays(task: Task, /, *inputs: Value) -> Any:
    return [x.op("broadcast_to", shape=task.results[0].shape) for x in inputs]


@rule("arange", grows=True)
def _arange(task: Task, /, *, start: Any, stop: Any = None, step: Any = 1, **_: Any) -> Any:
    """NumPy converts the first two elements, and goes on from them in the result's dtype."""
    (result,), first = task.results, 0 if stop is None else start
    ends = np.array([first, first + step * (result.shape[0] > 1)], result.dtype).astype(widened(result.dtype))
    positions = counting(task.planner, task.policy.default(result), ends.dtype)
    if ends.tolist() != [0, 1]:
        positions = positions * np.diff(ends)[0] + ends[0]
    return positions.astype(result.dtype)


@rule("linspace", grows=True)
def _linspace(task: Task, /, *, start: Any, stop: Any, num: int, endpoint: bool = True, **_: Any) -> Any:
    (result,), dtype = task.results, np.result_type(1.0 * start, 1.0 * stop)
    with np.errstate(all="ignore"):
        start, stop, gaps = dtype.type(start), dtype.type(stop), max(1, num - endpoint)
        width = stop - start
        step = width / gaps
    x = counting(task.planner, task.policy.default(result), dtype)
    x = (x * step if step else x / gaps * width) + start
    if endpoint and num > 1:
        x = x.op("setitem", stop, index=(-1,))
    return (x.op("floor") if result.dtype in INTEGRAL and dtype not in COMPLEX else x).astype(result.dtype)


def shifted_diagonals(k: int, layout: Layout, ndim: int) -> list[int]:
    """The offset of a diagonal in each member's part of a matrix, or of a stack of them."""
    sign = {ndim - 2: 1, ndim - 1: -1}.get(layout.axis or 0, 0)
    return [k + sign * run.start for run in runs_of(layout.sizes)]


@rule("eye", grows=True)
def _eye(task: Task, /, *, k: int = 0, **_: Any) -> Any:
    (result,) = task.results
    layout: Any = task.policy.default(result)
    rows, columns = zip(*[replaced(result.shape, layout.axis, size) for size in layout.sizes], strict=True)
    offsets = shifted_diagonals(diagonal_offset(k, "k", *result.shape), layout, 2)
    return task.local([], layout.axis, n_rows=rows, n_cols=columns, k=offsets)


@rule("tril triu")
def _triangle(task: Task, x: Value, /, *, k: int = 0) -> Any:
    return task.local([x], x.axis, k=shifted_diagonals(k, x.layout, x.ndim))


@rule("backward.positions")
def _positions(task: Task, x: Value, /) -> Any:
    return task.planner.create("arange", start=x.size).reshape(*x.shape)


@rule("random.random random.standard_normal random.integers", grows=True)
def _draw(task: Task, /, *inputs: Value, **_: Any) -> Any:
    (result,), bounds = task.results, inputs[2:]
    if any(x.ndim and (result.dtype.itemsize < 4 or not x.small) for x in bounds):
        raise Gathers
    inputs, layout = tuple(map(replicate, inputs)), task.policy.default(result)
    if layout.axis is None:
        return task.local(inputs, None)
    attrs = {**task.attrs, "op": task.op.name, "axis": layout.axis}
    each = [{**attrs, "run": (run.start, run.stop)} for run in runs_of(layout.sizes)]
    return task.planner.local(DRAW, inputs, each, layout.axis)


@rule("random.permutation", grows=True)
def _permutation(task: Task, seed: Value, counter: Value, /, *, n: int) -> Any:
    if n > _LONGEST_SHUFFLE:
        return seed.op("random.random", counter, shape=(n,)).op("argsort", stable=False)
    (order,) = task.local([seed, counter], None)
    (part,) = follow([order], [[0]], task.policy.default(TensorSpec((n,), order.dtype)))
    return part.op("positive")  # a copy, so that the rest is freed
