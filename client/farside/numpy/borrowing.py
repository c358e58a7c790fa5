"""Running one of NumPy's own functions on the device that holds its arguments."""

from __future__ import annotations

from typing import Any

import numpy as np

from farside.array_api.tensor import Tensor, plain
from farside.core.errors import translate
from farside.numpy.conversion import Arr, ops
from farside.ops.borrowed import FUNCTIONS, run_quietly
from farside.ops.indexing import OPERAND

_STAND_IN = 3  # elements along each axis, at most


def borrow(name: str, *args: Any, shapes: Any = ..., dtype: Any = None, along: Any = None) -> list[Arr]:
    """The results of a function of `ops.borrowed`, whose arguments are tensors and attributes.

    `shapes` has the shape of each result, or None for the first tensor's. Left out, the sizes are read when they are
    needed. Unless `dtype` is given, the function is tried on small stand-ins, for its checks, ranks and dtypes.
    """
    tensors = [x for x in args if isinstance(x, Tensor)]
    template = tuple([OPERAND if isinstance(x, Tensor) else plain(x) for x in args])
    if dtype is None:
        stand_ins = [np.ones([min(_STAND_IN, 1 if n is None else n) for n in x.shape], x.dtype) for x in tensors]
        try:
            tried = [np.asarray(x) for x in run_quietly(FUNCTIONS[name][0], stand_ins, template)]
        except (TypeError, ValueError, IndexError) as error:
            raise translate(error) from None
        shapes = [(None,) * x.ndim for x in tried] if shapes is ... else shapes
        results = [(shape, x.dtype) for shape, x in zip(shapes, tried, strict=True)]
    else:
        results = [(shape, np.dtype(dtype)) for shape in shapes]
    return ops(f"numpy.{name}", *tensors, args=template, results=results, along=along)
