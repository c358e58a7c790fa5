"""Random programs for a mesh. Each step is run on NumPy's arrays and on ours, and its result joins the next steps' inputs.

A step is `step(d, x, other)`. It gives a function of the namespace and of some arrays, and those arrays. `other(shape)`
makes a new operand, in a layout of its own. Values are small integers, so that sums in any order agree.
"""

import math

import numpy as np

STEPS = {}


def step(function):
    STEPS[function.__name__] = function
    return function


def shape(d):
    ndim = d.pick(1, 1, 2, 2, 2, 3, 3, 4)
    return tuple(d.pick(1, 2, 3, 5, d.int(0, 60 // ndim), d.int(8, 90 // ndim), d.int(8, 90 // ndim)) for _ in range(ndim))


def _slice(d, size):
    if d.int(0, 3) == 0:
        return slice(None)
    if d.flag():
        return slice(d.int(0, 2), size - d.int(0, 2))
    return slice(d.pick(None, d.int(-size, size)), d.pick(None, d.int(-size, size)), d.pick(1, 1, 2, 3, -1, -2))


def _key(d, x, other):
    """A key with None in place of each array, and the arrays."""
    items, arrays, axis, fancy = [], [], 0, d.flag()
    common = d.pick((), (d.int(0, 40),), (d.int(1, 40),), (d.int(1, 9), d.int(1, 9)))
    masked = fancy and d.flag()
    while axis < x.ndim:
        size, kind = x.shape[axis], d.int(0, 9)
        if kind == 0:
            items.append(lambda arrays: None)
        elif kind <= 2 and size:
            items.append(lambda arrays, at=d.int(-size, size - 1): at)
        elif kind <= 6 and fancy and size and not (masked and arrays):
            width = d.int(1, x.ndim - axis) if masked else 1
            if masked:
                arrays.append(other(x.shape[axis : axis + width], lambda shape: d.rng.random(shape) < d.pick(0.1, 0.7)))
            else:
                low, high = d.pick((-size, size), (0, min(size, 2)))
                arrays.append(other(d.pick(common, d.narrower(common)), lambda shape: d.rng.integers(low, high, shape)))
            items.append(lambda arrays, n=len(arrays) - 1: arrays[n])
            axis += width - 1
        else:
            items.append(lambda arrays, run=_slice(d, size): run)
        axis += kind != 0
    dots = d.pick(None, None, d.int(0, len(items)))
    if dots is not None:
        items.insert(dots, lambda arrays: ...)
    return lambda arrays: tuple(item(arrays) for item in items), arrays


@step
def read(d, x, other):
    key, arrays = _key(d, x, other)
    return lambda xp, x, *arrays: x[key(arrays)], x, *arrays


@step
def write(d, x, other):
    key, arrays = _key(d, x, other)
    selected, how = np.shape(x.array[key([y.array for y in arrays])]), d.pick("set", "set", "add", "variable", "view")

    def run(xp, x, value, *arrays):
        x = xp.Variable(x) if how == "variable" and xp is not np else xp.asarray(x, copy=True)
        if how == "add":
            x[key(arrays)] += value
        else:
            (x[...] if how == "view" else x)[key(arrays)] = value
        return x + 0

    return run, x, other(d.pick(selected, selected, d.narrower(selected))), *arrays


@step
def scatter_add(d, x, other):
    count = d.int(0, 50) * bool(x.shape[0])

    def run(xp, x, rows, updates):
        if xp is not np:
            return xp.Variable(x).scatter_add(rows, updates) + 0
        np.add.at(x := x.copy(), rows, updates)
        return x

    rows = other((count,), lambda shape: d.rng.integers(0, max(1, d.pick(1, x.shape[0])), shape))
    return run, x, rows, other((count, *x.shape[1:]))


@step
def elementwise(d, x, other):
    name, grown = d.pick("add", "subtract", "maximum", "multiply"), (d.int(1, 9),) * (x.size < 200 and d.flag())
    operands = [x, other(d.pick(x.shape, d.narrower(x.shape), (*grown, *[1] * x.ndim)))][:: d.pick(1, -1)]
    return lambda xp, a, b: getattr(xp, name)(a, b), *operands


@step
def in_place(d, x, other):
    def run(xp, x, y):
        x = x + 0
        x -= y
        return x

    return run, x, other(d.pick(x.shape, d.narrower(x.shape)))


@step
def stencil(d, x, other):
    before = (slice(None),) * d.int(0, x.ndim - 1)

    def run(xp, x):
        x = x + 0
        x[*before, 1:-1] = x[*before, :-2] + x[*before, 2:]
        x[*before, 1:] -= x[*before, :-1] + 0
        return x

    return run, x


@step
def where(d, x, other):
    return lambda xp, x, a, b: xp.where(a > 0, x, b), x, other(d.narrower(x.shape)), other(d.narrower(x.shape))


@step
def reduce(d, x, other):
    name = d.pick("sum", "max", "min", "any", "all", "argmax", "argmin", "count_nonzero", "mean", "var")
    axis, keepdims = d.pick(None, d.axis(x.ndim)) if "arg" in name else d.any_axes(x.ndim), d.flag()
    name = name if x.size else "sum"
    scale = 7.123 if name in ("mean", "var") else 1  # so that no result is at the edge between two integers
    return lambda xp, x: xp.floor(getattr(xp, name)(x, axis=axis, keepdims=keepdims) * scale + 0.01234), x


@step
def accumulate(d, x, other):
    axis, initial = d.axis(x.ndim), d.flag()
    return lambda xp, x: xp.diff(xp.cumulative_sum(x, axis=axis, include_initial=initial) * 2, axis=0, n=initial + 0), x


@step
def reshape(d, x, other):
    sizes, rest = [1] * d.int(1, 4), x.size
    for factor in range(2, rest + 1):
        while rest % factor == 0:
            sizes[d.int(0, len(sizes) - 1)] *= factor
            rest //= factor
    return lambda xp, x: xp.reshape(x, tuple(sizes) if x.size else (0, 3)), x


@step
def rearrange(d, x, other):
    axes, order, axis, k = d.any_axes(x.ndim), d.axes(x.ndim, x.ndim), d.pick(None, d.axis(x.ndim)), d.int(-30, 30)
    counts = tuple(d.int(1, 3) for _ in range(d.int(1, 3)))
    return d.pick(
        lambda xp, x: xp.permute_dims(x, order),
        lambda xp, x: xp.flip(x, axis=axes),
        lambda xp, x: xp.roll(x, k, axis=axis),
        lambda xp, x: xp.tile(x, counts),
        lambda xp, x: xp.repeat(x, counts[0], axis=axis),
        lambda xp, x: xp.triu(x, k=k // 3) + xp.tril(x, k=k // 9) if x.ndim > 1 else x,
        lambda xp, x: xp.stack(xp.nonzero(x > 0)),
    ), x


@step
def repeat(d, x, other):
    axis = d.axis(x.ndim)
    counts = other((x.shape[axis],), lambda shape: d.rng.integers(0, 3, shape))
    return lambda xp, x, counts: xp.repeat(x, counts, axis=axis), x, counts


@step
def join(d, x, other):
    axis, name = d.int(0, x.ndim - 1), d.pick("concat", "concat", "stack")
    lengths = [x.shape[axis] if name == "stack" else d.pick(1, d.int(0, 30)) for _ in range(d.int(0, 2))]
    parts = [other((*x.shape[:axis], length, *x.shape[axis + 1 :])) for length in lengths]
    parts.insert(d.int(0, len(parts)), x)
    return lambda xp, *parts: getattr(xp, name)(parts, axis=axis), *parts


@step
def take(d, x, other):
    axis = d.int(0, x.ndim - 1)
    size, name = x.shape[axis], d.pick("take", "take_along_axis")
    count = d.int(0, 30) * bool(size)
    wanted = (count,) if name == "take" else (*x.shape[:axis], count, *x.shape[axis + 1 :])
    indices = other(wanted, lambda shape: d.rng.integers(-size, max(size, 1), shape))
    return lambda xp, x, indices: getattr(xp, name)(x, indices, axis=axis), x, indices


@step
def product(d, x, other):
    axis, columns = d.axis(x.ndim), d.pick((), (1,), (d.int(2, 30),), (d.int(2, 30),))
    return d.pick(
        lambda: (lambda xp, a, b: a @ b, x, other((x.shape[-1], *columns))),
        lambda: (lambda xp, a, b: b @ a, x, other((*columns, x.shape[-2:][0]))),
        lambda: (lambda xp, a, b: xp.tensordot(a, b, axes=((axis,), (0,))), x, other((x.shape[axis], *columns))),
        lambda: (lambda xp, a, b: xp.vecdot(a, b), x, other((*d.narrower(x.shape[:-1]), x.shape[-1]))),
    )()


@step
def order(d, x, other):
    axis, name, down, side = d.axis(x.ndim), d.pick("sort", "argsort"), d.flag(), d.pick("left", "right")
    unique = d.pick("unique_all", "unique_counts", "unique_inverse")

    def sort(xp, x, y):
        if xp is np:
            return (-1 if down and name == "sort" else 1) * getattr(np, name)(-x if down else x, axis, stable=True)
        return getattr(xp, name)(x, axis=axis, descending=down)

    return (
        d.pick(
            sort,
            sort,
            lambda xp, x, y: xp.searchsorted(xp.sort(xp.reshape(x, (x.size,))), y, side=side),
            lambda xp, x, y: xp.concat([xp.astype(part, x.dtype) for part in getattr(xp, unique)(x)], axis=None),
            lambda xp, x, y: xp.sort(xp.unique_values(x)),
        ),
        x,
        other(shape(d)),
    )


@step
def transform(d, x, other):
    axis, extra = d.axis(x.ndim), d.int(1, 9)
    length = x.shape[axis] + extra

    def run(xp, x):
        return xp.round(xp.fft.irfft(xp.fft.rfft(x, n=length, axis=axis) * 2, n=length, axis=axis)) if x.size else x

    return run, x


class Pair:
    """An array, and the tensor that should equal it."""

    def __init__(self, array, tensor):
        self.array, self.tensor = array, tensor
        self.shape, self.ndim, self.size = array.shape, array.ndim, math.prod(array.shape)
