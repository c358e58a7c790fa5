"""How a tensor is divided among a mesh's members, and how a new one is."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from farside.core.tensor_spec import TensorSpec
from farside.ops.collectives import shares
from farside.ops.shapes import replaced

SMALL_BYTES = 256 << 10
LONG = 4  # an axis is long enough to be split if it has this many positions for each member


@dataclass(frozen=True)
class Layout:
    """Device n has the nth of the runs of `sizes` along `axis`. Both are None if each device has the whole tensor."""

    axis: int | None
    sizes: tuple[int, ...] | None

    def __repr__(self) -> str:
        return "Layout(replicated)" if self.axis is None else f"Layout(axis={self.axis}, sizes={self.sizes})"


REPLICATED = Layout(None, None)


def is_lopsided(layout: Layout) -> bool:
    return bool(layout.sizes and max(layout.sizes) * len(layout.sizes) > 1.5 * sum(layout.sizes))


def runs_of(sizes: Iterable[int] | None) -> list[range]:
    return list(itertools.starmap(range, itertools.pairwise(itertools.accumulate(sizes or (), initial=0))))


def overlap(run: range, other: range, origin: int = 0) -> range:
    """What two runs share, counted from `origin`."""
    start, stop = max(run.start, other.start), min(run.stop, other.stop)
    return range(start - origin, stop - origin) if start < stop else range(0)


class Policy(NamedTuple):
    count: int  # type: ignore[assignment]  # of the members
    small_bytes: int = SMALL_BYTES

    def is_small(self, spec: TensorSpec) -> bool:
        return spec.nbytes is not None and (spec.nbytes < max(1, self.small_bytes) or not spec.shape)

    def even(self, axis: int, length: Any) -> Layout:
        return Layout(axis, tuple([run.stop - run.start for run in shares(length, self.count)]))

    def split(self, shape: Any, axes: Sequence[int]) -> Layout:
        """Evenly along the first of `axes` that is long enough, or else the longest."""
        axis = max(axes, key=lambda axis: min(shape[axis], LONG * self.count))
        return self.even(axis, shape[axis])

    def default(self, spec: TensorSpec) -> Layout:
        return REPLICATED if self.is_small(spec) else self.split(spec.shape, range(spec.ndim))


class Form(NamedTuple):
    """All that a plan depends on in one of its inputs. Sizes that depend on values are None until asked for."""

    spec: TensorSpec
    layout: Layout
    key: str | None


def form_of(specs: Sequence[TensorSpec], axis: int | None) -> Form:
    """From the spec of each member's part."""
    spec, layout = specs[0], REPLICATED
    if axis is not None:
        sizes: Any = tuple([part.shape[axis] for part in specs])
        spec = TensorSpec(replaced(spec.shape, axis, None if None in sizes else sum(sizes)), spec.dtype)
        layout = Layout(axis, sizes)
    return Form(spec, layout, None if spec.nbytes is None else f"{spec._key}{layout}")
