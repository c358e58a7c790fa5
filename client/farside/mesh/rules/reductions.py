"""Rules for the ops that reduce or accumulate along axes. Over the split axis, partial results are combined."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from farside.core.dtypes import COMPLEX, EXACT, widened
from farside.mesh.alignment import moved
from farside.mesh.moves import combine, cut, fetch, one_each, replicate, settle, total
from farside.mesh.planner import Rule, Task, Value, rule
from farside.ops.mesh.partials import DEVIATION
from farside.ops.shapes import elements, many_axes, one_axis

_NOWHERE = np.iinfo(np.int64).max


def reduction(names: str) -> Callable[[Rule], Rule]:
    """Register `finish(task, x, axes, keepdims, **attrs)`, for when `axes` include the split one."""

    def register(finish: Rule) -> Rule:
        @rule(names)
        def either(task: Task, x: Value, /, *, axis: Any = None, keepdims: Any = False, **attrs: Any) -> Any:
            axes: Any = many_axes(axis, x.ndim)
            if x.axis in axes:
                made: Any = finish(task, x, axes, bool(keepdims), **attrs)
                return made.astype(task.results[0].dtype)
            assert x.axis is not None
            return settle(task.local([x], x.axis - (0 if keepdims else sum(own < x.axis for own in axes)))[0])

        return finish

    return register


def _nonempty(x: Value) -> tuple[Value, list[range]]:
    """An empty shard has no extreme. Another copy of the first row changes none, so such a member is given one."""
    assert x.axis is not None
    runs = [run or range(1) for run in x.runs]
    return x if runs == x.runs else fetch(x, x.axis, [[run] for run in runs]), runs


def _partials(name: str, x: Value, axes: Any, **attrs: Any) -> Value:
    return x.planner.local(name, [x], {"axis": axes, "keepdims": True, **attrs}, x.axis)


def _total(x: Value, axes: Any, keepdims: bool, dtype: Any) -> Value:
    return total(x.planner.local("sum", [x], {"axis": axes, "keepdims": keepdims, "dtype": widened(dtype)}, None))


@reduction("sum")
def _sum(task: Task, x: Value, axes: Any, keepdims: bool, **_: Any) -> Value:
    return _total(x, axes, keepdims, task.results[0].dtype)


def _products_in_turn(x: Value) -> list[Value]:
    """The product so far, after each member's rows. A shard's own may overflow though an earlier one holds a zero."""
    planner, split, count = x.planner, x.axis or 0, len(x.specs)
    products: list[Value] = []
    for member, run in enumerate(x.runs):
        if run:
            factors = [
                cut(y, split, [range(length * (n == member)) for n in range(count)], split)
                for y, length in [*[(y, 1) for y in products[-1:]], (x, len(run))]
            ]
            partials = _partials("prod", planner.local("concat", factors, {"axis": split}, split), split)
            products.append(fetch(partials, split, [[range(member, member + 1)]] * count, whole=True))
    return products


@reduction("prod")
def _prod(task: Task, x: Value, axes: Any, keepdims: bool, **_: Any) -> Value:
    (result,), dtype = task.results, widened(task.results[0].dtype)
    if dtype in EXACT:
        return combine(_partials("prod", x, axes, dtype=dtype), "prod", axes, keepdims, dtype=dtype)
    x = moved(x.astype(dtype), sorted(axes), 0)
    x = x.reshape(elements(x.spec, range(len(axes))), *x.shape[len(axes) :])
    return (_products_in_turn(x)[-1] if x.axis == 0 else x.op("prod", axis=0)).reshape(*result.shape)


@reduction("max min all any")
def _extreme(task: Task, x: Value, axes: Any, keepdims: bool) -> Value:
    name = task.op.name
    return combine(_partials(name, x if name in ("all", "any") else _nonempty(x)[0], axes), name, axes, keepdims)


@reduction("linalg.vector_norm")
def _norm(task: Task, x: Value, axes: Any, keepdims: bool, ord: float = 2) -> Value:
    x = _nonempty(x)[0] if math.isinf(ord) else x.astype(widened(x.dtype))
    return combine(_partials(task.op.name, x, axes, ord=ord), task.op.name, axes, keepdims, ord=ord or 1)


@reduction("mean")
def _mean(task: Task, x: Value, axes: Any, keepdims: bool) -> Value:
    return _total(x, axes, keepdims, task.results[0].dtype) / elements(x.spec, axes)


@reduction("var std")
def _spread(task: Task, x: Value, axes: Any, keepdims: bool, correction: float = 0.0) -> Value:
    """Two passes, since a sum of squares loses the variance of values that are far from zero."""
    count = elements(x.spec, axes)
    centre = replicate(_total(x, axes, True, x.dtype if x.dtype in COMPLEX else task.results[0].dtype) / count)
    squares = total(x.planner.local(DEVIATION, [x, centre], {"axis": axes, "keepdims": keepdims}, None))
    variance = squares / (count - correction if count > correction else math.nan)
    return variance.op("sqrt") if task.op.name == "std" else variance


@reduction("argmax argmin")
def _position(task: Task, x: Value, axes: Any, keepdims: bool) -> Value:
    """Of the members that have the extreme, or a NaN, the one that has it at the lowest position in the whole."""
    split: Any = x.axis
    planner, extreme, length = x.planner, task.op.name.removeprefix("arg"), x.shape[split]
    x, runs = _nonempty(x)
    values, places = _partials(extreme, x, axes), _partials(task.op.name, x, task.attrs.get("axis"))

    def local(name: str, *inputs: Value) -> Value:
        return planner.local(name, inputs, {}, split)

    inner = elements(x.spec, range(split + 1, x.ndim)) if len(axes) > 1 else 1
    if len(axes) > 1 and split:  # In the flattened whole, the others' runs come between a member's own.
        passed = local("floor_divide", places, one_each(planner, [len(run) * inner for run in runs]))
        gaps = one_each(planner, [(length - len(run)) * inner for run in runs])
        places = local("add", places, local("multiply", passed, gaps))
    places = local("add", places, one_each(planner, [run.start * inner for run in runs]))
    best = values.op("equal", combine(values, extreme, axes, True)).op("logical_or", values.op("isnan"))
    return best.op("where", places, _NOWHERE).op("min", axis=axes, keepdims=keepdims)


@rule("cumulative_sum cumulative_prod")
def _cumulative(task: Task, x: Value, /, *, axis: Any = None, include_initial: Any = False, **_: Any) -> Any:
    planner, axis = x.planner, one_axis(axis or 0, x.ndim)
    if axis != x.axis:
        return task.local([x], x.axis)
    name, dtype, count = task.op.name.removeprefix("cumulative_"), widened(task.results[0].dtype), len(x.specs)
    if name == "prod" and dtype not in EXACT:
        return _running_product(task, x.astype(dtype), bool(include_initial)).astype(task.results[0].dtype)
    totals = replicate(_partials(name, x, axis, dtype=dtype))
    before = planner.local(task.op, [totals], {"axis": axis, "dtype": dtype, "include_initial": True}, None)
    before = fetch(before, axis, [[range(n, n + 1)] for n in range(count)])
    (own,) = task.local(
        [x], axis, dtype=[dtype] * count, include_initial=[bool(include_initial), *[False] * (count - 1)]
    )
    return planner.local("add" if name == "sum" else "multiply", [own, before], {}, axis).astype(task.results[0].dtype)


def _running_product(task: Task, x: Value, initial: bool) -> Value:
    """Each member goes on from the product of all the rows before its own."""
    planner, split = x.planner, x.axis or 0
    ahead = [sum(map(bool, x.runs[:n])) * bool(run) for n, run in enumerate(x.runs)]
    products = planner.local("concat", _products_in_turn(x), {"axis": split}, None)
    before = fetch(products, split, [[range(max(0, n - 1), n)] for n in ahead])
    each = [{"axis": split, "include_initial": initial and not n} for n in range(len(ahead))]
    own = planner.local(task.op, [planner.local("concat", [before, x], {"axis": split}, split)], each, split)
    return cut(own, split, [range(min(n, 1), len(run)) for n, run in zip(ahead, own.runs, strict=True)], split)


@rule("backward.sum_rows")
def _sum_rows(task: Task, x: Value, /) -> Any:
    return x.op("sum", axis=0)


@rule("backward.sum_like")
def _sum_like(task: Task, x: Value, like: Value, /) -> Any:
    extra = x.ndim - like.ndim
    axes = tuple([axis for axis, size in enumerate(x.shape) if axis < extra or like.shape[axis - extra] != size])
    return (x.op("sum", axis=axes, dtype=x.dtype) if axes else x).reshape(*like.shape)
