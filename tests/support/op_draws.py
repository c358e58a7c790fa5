"""Seeded random arguments for the op suite."""

import numpy as np

from farside.core.dtypes import BY_NAME

ALL = list(BY_NAME)
INTEGER = [name for name in ALL if "int" in name]
REAL = [name for name in ALL if "complex" not in name]
LAPACK = ["float32", "float64", "complex64", "complex128"]


class Draws:
    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)

    def int(self, low, high):
        """Both ends are included."""
        return int(self.rng.integers(low, high, endpoint=True))

    def flag(self):
        return bool(self.int(0, 1))

    def pick(self, *options):
        return options[self.int(0, len(options) - 1)]

    def dtype(self, names=ALL):
        return np.dtype(self.pick(*names))

    def shape(self, min_ndim=0, max_ndim=3, min_size=0):
        sizes = (
            max(min_size, self.pick(0, 1, 1, 2, 2, 3, 3, 3, 4, 4, 5, 5)) for _ in range(self.int(min_ndim, max_ndim))
        )
        return tuple(sizes)

    def narrower(self, shape):
        """A shape that broadcasts to `shape`."""
        return tuple(self.pick(size, size, 1) for size in shape[self.int(0, len(shape)) :])

    def axis(self, ndim):
        return self.int(-ndim, ndim - 1)

    def axes(self, ndim, count=None):
        chosen = self.rng.permutation(ndim)[: self.int(0, ndim) if count is None else count]
        return tuple(int(axis) - self.pick(0, ndim) for axis in chosen)

    def any_axes(self, ndim):
        return self.pick(None, self.axes(ndim), self.axis(ndim) if ndim else None)

    def array(self, shape=None, dtypes=ALL, special=False):
        """Small values with repeats among them, and with `special` also NaN, infinities and signed zeros."""
        shape, dtype = self.shape() if shape is None else shape, self.dtype(dtypes)
        if dtype.kind in "biu":
            return np.array(self.rng.integers(-4 * (dtype.kind == "i"), 2 if dtype.kind == "b" else 5, shape), dtype)
        values = np.array(self.rng.normal(0, 2, shape).round(1))
        if special:
            odd = self.rng.choice([np.nan, np.inf, -np.inf, 0.0, -0.0], shape)
            values = np.where(self.rng.random(shape) < 0.2, odd, values)
        if dtype.kind == "c":
            values = values + 1j * self.rng.normal(0, 2, shape).round(1)
        return np.array(values, dtype)

    def positions(self, size, shape):
        return np.array(self.rng.integers(-size, size, shape), self.dtype(["int8", "int32", "int64"]))

    def matrices(self, square=False, dtypes=LAPACK):
        rows = self.int(0, 4)
        return self.array((*self.shape(0, 2), rows, rows if square else self.int(0, 4)), dtypes)

    def positive_definite(self):
        x = self.matrices(square=True)
        return x @ x.mT.conj() + 5 * np.eye(x.shape[-1], dtype=x.dtype)

    def slice(self, size):
        start, stop = (self.pick(None, None, self.int(-size - 1, size + 1)) for _ in range(2))
        return slice(start, stop, self.pick(None, None, 1, 2, -1, -2))

    def key(self, shape, advanced=False):
        """A valid index. With `advanced` it may hold masks, whose counts all agree, and integer arrays."""
        items, axis, dots, count = [], 0, False, self.int(1, 3)
        while axis < len(shape):
            size = shape[axis]
            kind = self.pick("int", "slice", "slice", "new", "dots", *["array", "array", "mask", "true"] * advanced)
            width = self.int(1, len(shape) - axis) if kind == "mask" else 1
            cells = int(np.prod(shape[axis : axis + width]))
            if kind == "new" or kind == "true":
                items.append(None if kind == "new" else True)
                width = 0
            elif kind == "dots" and not dots:
                items.append(...)
                dots, width = True, self.int(0, len(shape) - axis)
            elif kind == "int" and size:
                items.append(self.int(-size, size - 1))
            elif kind == "array" and size:
                items.append(self.positions(size, self.narrower((2, count))))
            elif kind == "mask" and cells >= count:
                items.append(self.rng.permutation(cells).reshape(shape[axis : axis + width]) < count)
            else:
                items.append(self.slice(size))
                width = 1
            axis += width
            if not dots and self.int(0, 5) == 0:
                break
        return tuple(items)
