"""Specs, tensors and errors to and from their wire form."""

from __future__ import annotations

import functools
import sys
from typing import TypeVar

import numpy as np
from google.protobuf.message import Message

from farside.core.dtypes import NAMES, Array, DType, named_dtype
from farside.core.errors import FarsideError, InvalidArgumentError, error_class
from farside.core.tensor_spec import Shape, TensorSpec
from farside_protos import worker_pb2 as pb

if sys.byteorder != "little":
    raise ImportError("Farside needs a little-endian machine")

MAX_ERROR_TEXT = 8000

M = TypeVar("M", bound=Message)


def detached(part: M) -> M:
    """A copy of a part of a message, which would otherwise keep the whole message alive."""
    copy = type(part)()
    copy.CopyFrom(part)
    return copy


@functools.lru_cache(maxsize=4096)
def cached_spec(shape: Shape, dtype: DType) -> TensorSpec:
    return TensorSpec(shape, dtype)


def encode_spec(spec: TensorSpec) -> pb.Spec:
    return pb.Spec(dtype=NAMES[spec.dtype], shape=[-1 if size is None else size for size in spec.shape])


def decode_spec(spec: pb.Spec) -> TensorSpec:
    return TensorSpec([None if size == -1 else size for size in spec.shape], named_dtype(spec.dtype))


def decode_layout(spec: pb.Spec) -> tuple[tuple[int, ...], DType, int]:
    """The shape, dtype and size in bytes of a tensor that exists, and so has no unknown dimension."""
    shape = tuple(spec.shape)
    checked = cached_spec(shape, named_dtype(spec.dtype))
    assert checked.nbytes is not None
    return shape, checked.dtype, checked.nbytes


def encode_value(array: Array, *, with_data: bool = True) -> pb.Value:
    spec = pb.Spec(dtype=NAMES[array.dtype], shape=array.shape)
    return pb.Value(spec=spec, data=np.asarray(array).tobytes() if with_data else None)


def decode_value(value: pb.Value) -> Array:
    """A writable array that owns its memory."""
    shape, dtype, nbytes = decode_layout(value.spec)
    data = value.data
    if len(data) != nbytes:
        raise InvalidArgumentError(f"a {dtype} tensor of shape {shape} has {nbytes} bytes, not {len(data)}")
    return np.ndarray(shape, dtype, data).copy()


def _clip(text: str) -> str:
    text = text.encode(errors="backslashreplace").decode()  # a file name may hold surrogates, which protobuf refuses
    half = MAX_ERROR_TEXT // 2
    return text if len(text) <= MAX_ERROR_TEXT else f"{text[:half]} [...] {text[-half:]}"


def encode_failure(
    error: FarsideError, *, op: str = "", device: str = "", executor: int = 0, op_id: int = 0, traceback: str = ""
) -> pb.Failure:
    """An op that the error names already, such as one inside a function, is kept."""
    known = next(cls for cls in type(error).__mro__ if error_class(cls.__name__) is cls or cls is FarsideError)
    return pb.Failure(
        kind=known.__name__,
        message=_clip(error.message),
        op=_clip(error.op or op),
        device=device,
        executor=executor,
        op_id=op_id,
        traceback=_clip(traceback),
        call_site=_clip(error.call_site or ""),
    )


def decode_failure(failure: pb.Failure, call_site: str | None = None) -> FarsideError:
    error = error_class(failure.kind)(
        failure.message, op=failure.op or None, device=failure.device or None, call_site=failure.call_site or call_site
    )
    if failure.traceback:
        error.add_note(f"On the worker:\n{failure.traceback}")
    return error
