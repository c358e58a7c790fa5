"""The ops that lay a tensor out. A mesh answers them on the client, and they are ops for tapes and traces to see."""

from __future__ import annotations

from typing import Any

from farside.core.errors import DTypeError, InvalidArgumentError
from farside.core.tensor_spec import TensorSpec
from farside.ops.shapes import integers, one_axis
from farside.ops.table import OPS, define


def _shard_rule(x: TensorSpec, /, *, axis: Any, sizes: Any) -> TensorSpec:
    if axis is None:
        if sizes is not None:
            raise InvalidArgumentError("a replicated tensor has no sizes; give an axis, or leave them out")
        return x
    length = x.shape[one_axis(axis, x.ndim)]
    if sizes is not None and (min(integers(sizes, "each size")) < 0 or length not in (None, sum(sizes))):
        raise InvalidArgumentError(
            f"sizes {sizes} must not be negative, and must add up to the {length} of axis {axis}"
        )
    return x


def _join_rule(*parts: TensorSpec, axis: Any) -> Any:
    if len({part.dtype for part in parts}) > 1:
        dtypes = ", ".join(str(part.dtype) for part in parts)
        raise DTypeError(f"the shards must share a dtype, and have {dtypes}; convert them with astype")
    return OPS["concat"].infer(*parts, axis=one_axis(axis, parts[0].ndim))


SHARD = define("mesh.shard", _shard_rule, lambda x, /, *, axis, sizes: x, allocates=False)
JOIN = define("mesh.join", _join_rule, OPS["concat"].kernel)
