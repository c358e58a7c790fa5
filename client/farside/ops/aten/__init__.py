"""The ops that carry PyTorch's. Only the other files of this folder import torch.

A torch tensor is a *view* of a *storage*. The worker holds storages, each a `Resource` that ops may change and that
cannot be fetched or sent. A storage's spec is that of the tensor that it was made for. Views exist only on the client,
and a signature says which view of each input is meant. What changes from call to call, such as a view's offset or a
learning rate, is packed into an op's last input.
"""

from __future__ import annotations

import json
from typing import Any, NoReturn

from farside.core.dtypes import DType
from farside.core.errors import InvalidArgumentError, UnimplementedError
from farside.core.tensor_spec import Shape, TensorSpec
from farside.ops.table import define


def _check_numbers(specs: tuple[TensorSpec, ...]) -> None:
    if not specs or specs[-1].ndim != 1 or specs[-1].dtype != "uint8":
        raise InvalidArgumentError("the last input of a torch op holds its numbers, as a vector of bytes")


def _call_rule(*specs: TensorSpec, call: str, results: tuple[tuple[Shape, DType], ...]) -> list[TensorSpec]:
    _check_numbers(specs)
    return [TensorSpec(shape, dtype) for shape, dtype in results]


def _shapes_of_views(*, call: str, results: Any) -> list[Shape]:
    shapes: list[Shape] = []
    json.loads(call, object_hook=lambda item: shapes.append(tuple(item["view"][1])) if "view" in item else None)
    return shapes


def _adopt_rule(x: TensorSpec, *, shape: Shape, dtype: DType) -> TensorSpec:
    spec = TensorSpec(shape, dtype)
    if spec.nbytes != x.nbytes:
        raise InvalidArgumentError(f"a tensor of {x.nbytes} bytes cannot be copied into a storage of {spec.nbytes}")
    return spec


def _snapshot_rule(*specs: TensorSpec, view: str, shape: Shape, dtype: DType) -> TensorSpec:
    _check_numbers(specs)
    return TensorSpec(shape, dtype)


def _needs_torch(*inputs: Any, **attrs: Any) -> NoReturn:
    raise UnimplementedError("this device does not run torch; use a GPU, or start the worker with --backend torch")


# One ATen op, as `calls.Invocation` describes it. Its outputs are new storages. If their sizes are not known, one more
# output describes the results.
CALL = define("torch.call", _call_rule, _needs_torch, stateful=True, carries=_shapes_of_views)
# A new storage with a copy of an ordinary tensor's elements, in C order.
ADOPT = define("torch.adopt", _adopt_rule, _needs_torch, stateful=True)
# An ordinary tensor with a copy of a view's elements, as they are at this place in the queue.
SNAPSHOT = define("torch.snapshot", _snapshot_rule, _needs_torch, stateful=True)
