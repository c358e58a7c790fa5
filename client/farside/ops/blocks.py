"""Running a kernel on one block of its inputs at a time, so that its temporaries stay small whatever their size."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from farside.core.dtypes import HALF, Array, DType, widened
from farside.core.tensor_spec import TensorSpec
from farside.ops.shapes import elements, reduced
from farside.ops.table import Kernel

# The most elements in one block of each input and of the result together. Temporaries of this size are not charged.
ELEMENTS = 1 << 20

# A number for each axis of an array, as in `einsum`: that of the result's axis which it runs along, or a higher one if
# it is summed over. An axis with None is never cut.
Labels: TypeAlias = Sequence[int | None]


def fits(*arrays: Array | TensorSpec) -> bool:
    return sum(map(elements, arrays)) <= ELEMENTS


def quick_if_small(quick: Kernel, general: Kernel) -> Callable[..., Kernel]:
    """An op's `specialize`, which chooses `quick` for inputs that need neither blocks nor wider sums."""

    def specialize(*specs: TensorSpec, **attrs: Any) -> Kernel:
        kernel = quick if fits(*specs) and all(spec.dtype not in HALF for spec in specs) else general
        return functools.partial(kernel, **attrs) if attrs else kernel

    return specialize


def trailing(count: int, end: int) -> list[int]:
    """The labels of axes that broadcast against the first `end` of the result."""
    return list(range(end - count, end))


def blockwise(
    kernel: Kernel,
    inputs: Sequence[tuple[Array, Labels]],
    result: TensorSpec,
    combine: Kernel = np.add,
    finish: Kernel = np.asarray,
) -> Array:
    """Each block of the result is `finish` of what `combine` makes of the kernel's results along the summed axes."""
    shape: Any = result.shape
    out = np.empty(shape, result.dtype)
    if not out.size:
        return out
    # An axis of one element broadcasts, so every block has all of it.
    inputs = [(x, [None if n == 1 else at for at, n in zip(labels, x.shape, strict=True)]) for x, labels in inputs]
    sizes = {at: n for x, labels in inputs for at, n in zip(labels, x.shape, strict=True) if at is not None}
    steps = _steps([*inputs, (out, range(out.ndim))], sizes)

    def cuts(labels: list[int]) -> Iterator[dict[int | None, slice]]:
        for starts in itertools.product(*[range(0, sizes[at] or 1, steps[at] or 1) for at in labels]):
            yield {at: slice(start, start + steps[at]) for at, start in zip(labels, starts, strict=True)}

    for place in cuts([at for at in sorted(sizes) if at < out.ndim]):
        parts = (
            kernel(*[_block(x, labels, place | cut) for x, labels in inputs])
            for cut in cuts([at for at in sorted(sizes) if at >= out.ndim])
        )
        _block(out, range(out.ndim), place)[...] = finish(functools.reduce(combine, parts))
    return out


def _steps(arrays: Sequence[tuple[Array, Labels]], sizes: Mapping[int, int]) -> dict[int, int]:
    """The length of a block along each label. Halving the longest keeps blocks square, which suits a product."""
    steps: dict[Any, int] = dict(sizes)
    while max(steps.values(), default=1) > 1:
        if sum(math.prod(map(steps.get, labels, x.shape)) for x, labels in arrays) <= ELEMENTS:
            break
        longest = max(steps, key=steps.__getitem__)
        steps[longest] -= steps[longest] // 2
    return steps


def _block(x: Array, labels: Labels, cut: Mapping[int | None, slice]) -> Any:
    key: tuple[Any, ...] = (*[cut.get(at, slice(None)) for at in labels], ...)
    return x[key]


def by_element(kernel: Kernel, arrays: Sequence[Array], dtype: DType) -> Array:
    """An elementwise kernel, in blocks."""
    result = TensorSpec(np.broadcast_shapes(*[x.shape for x in arrays]), dtype)
    return blockwise(kernel, [(x, trailing(x.ndim, result.ndim)) for x in arrays], result)


def fold(
    terms: Kernel,
    arrays: Sequence[Array],
    axes: tuple[int, ...],
    keepdims: bool,
    dtype: DType,
    combine: np.ufunc = np.add,
    finish: Kernel = np.asarray,
) -> Array:
    """`finish(combine.reduce(terms(*arrays), axes))` as `dtype`. The other arrays have the first's rank, and fit it."""
    x, wide = arrays[0], widened(dtype)

    def kernel(*blocks: Array) -> Any:
        return combine.reduce(terms(*blocks), axes, wide, keepdims=keepdims)

    if fits(x):
        return np.asarray(finish(kernel(*arrays)), dtype)
    kept = [axis for axis in range(x.ndim) if keepdims or axis not in axes]
    labels = [x.ndim + axis if axis in axes else kept.index(axis) for axis in range(x.ndim)]
    result = TensorSpec(reduced(x.shape, axes, keepdims), dtype)
    return blockwise(kernel, [(array, labels) for array in arrays], result, combine, finish)


def every(test: Kernel, x: Array) -> bool:
    """Whether `test` is true of each block."""
    if x.size <= ELEMENTS:
        return bool(test(x))
    return bool(blockwise(test, [(x, range(x.ndim))], TensorSpec((), bool), np.logical_and))
