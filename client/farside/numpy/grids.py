"""`mgrid`, `ogrid`, `r_` and `c_`."""

from __future__ import annotations

from typing import Any

from farside.core.dtypes import result_dtype
from farside.core.errors import InvalidArgumentError
from farside.numpy.conversion import NUMBERS, Arr, as_array, first_tensor, op
from farside.numpy.creation import meshgrid, spaced
from farside.numpy.shapes import moveaxis


class _Grid:
    def __init__(self, sparse: bool) -> None:
        self._sparse = sparse

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, slice):
            return spaced(key)
        lines = list(map(spaced, key))
        dtype = result_dtype(*[line.dtype for line in lines])
        grids = meshgrid(*[line.astype(dtype, copy=False) for line in lines], sparse=self._sparse, indexing="ij")
        return grids if self._sparse else op("stack", *grids)


class _Joiner:
    """A first item such as "0,2,1" gives the axis, the least rank, and where the axes of a smaller array go."""

    def __init__(self, *defaults: int) -> None:
        self._defaults = defaults

    def __getitem__(self, key: Any) -> Arr:
        items, settings = list(key) if isinstance(key, tuple) else [key], list(self._defaults)
        if items and isinstance(items[0], str):
            try:
                given = [int(number) for number in items[0].split(",")]
            except ValueError:
                raise InvalidArgumentError(f"{items[0]!r} is not up to three integers; there are no matrices") from None
            settings[: len(given)], items = given, items[1:]
        (axis, rank, place), like = settings[:3], first_tensor(items)
        arrays = [
            spaced(x, like) if isinstance(x, slice) else x if type(x) in NUMBERS else as_array(x, None, like)
            for x in items
        ]
        dtype = result_dtype(*[getattr(x, "dtype", x) for x in arrays])
        pieces = []
        for x in [as_array(x, dtype, like) for x in arrays]:
            if (own := x.ndim) < rank:
                x, start = x[(None,) * (rank - own)], place if place >= 0 else place + rank - own + 1
                x = moveaxis(x, range(rank - own, rank), range(start, start + own))
            pieces.append(x)
        return op("concat", *pieces, axis=axis)


mgrid, ogrid = _Grid(sparse=False), _Grid(sparse=True)
r_, c_ = _Joiner(0, 1, -1), _Joiner(-1, 2, 0)
