"""The ops that carry PyTorch's. Only the other files of this folder import torch.

A torch tensor is a *view* of a *storage*. The worker holds storages, each a `Resource` of bytes that ops may change and
that cannot be fetched or sent. Views exist only on the client, and a signature says which view of each input is meant.
What changes from call to call, such as a view's offset or a learning rate, is packed into an op's last input.
"""

from __future__ import annotations

from typing import Any, NoReturn

from farside.core.dtypes import DType
from farside.core.errors import InvalidArgumentError, UnimplementedError
from farside.core.tensor_spec import TensorSpec
from farside.ops.table import define


def _check_bytes(specs: tuple[TensorSpec, ...]) -> None:
    if not specs or any(spec.ndim != 1 or spec.dtype != "uint8" for spec in specs):
        raise InvalidArgumentError("a torch op takes storages and then its numbers, all as vectors of bytes")


def _call_rule(*specs: TensorSpec, call: str, sizes: tuple[int | None, ...]) -> list[TensorSpec]:
    _check_bytes(specs)
    return [TensorSpec((size,), "uint8") for size in sizes]


def _adopt_rule(x: TensorSpec) -> TensorSpec:
    return TensorSpec((x.nbytes,), "uint8")


def _snapshot_rule(*specs: TensorSpec, view: str, shape: tuple[int, ...], dtype: DType) -> TensorSpec:
    _check_bytes(specs)
    return TensorSpec(shape, dtype)


def _needs_torch(*inputs: Any, **attrs: Any) -> NoReturn:
    raise UnimplementedError("this device does not run torch; use a GPU, or start the worker with --backend torch")


# One ATen op, as `calls.Invocation` describes it. Its outputs are new storages. If their sizes are not known, one more
# output describes the results.
CALL = define("torch.call", _call_rule, _needs_torch, stateful=True)
# A new storage with a copy of an ordinary tensor's elements, in C order.
ADOPT = define("torch.adopt", _adopt_rule, _needs_torch, stateful=True)
# An ordinary tensor with a copy of a view's elements, as they are at this place in the queue.
SNAPSHOT = define("torch.snapshot", _snapshot_rule, _needs_torch, stateful=True)
