"""Op attributes: the values allowed, their cache keys and their form on the wire."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np

from farside.core.dtypes import NAMES, SUPPORTED, as_dtype, named_dtype
from farside.core.errors import DTypeError, InvalidArgumentError
from farside_protos import worker_pb2 as pb

# Values of these types are equal only if they mean the same, which is not so of 1, 1.0 and True, or 0.0 and -0.0.
_SELF_KEYED = frozenset({int, str, bytes, type(None)})


def _plain(value: Any) -> Any:
    """A value of one of the exact types that attributes have."""
    if isinstance(value, np.generic) and value.dtype in SUPPORTED:
        return value.item()
    if isinstance(value, type) and issubclass(value, np.generic):
        return as_dtype(value)
    kind: Any
    for kind in (int, float, complex, str, bytes, tuple):
        if isinstance(value, kind):
            return kind(value)
    raise DTypeError(
        f"an attribute is None, a bool, number, string, bytes or dtype, or a tuple of these, not {type(value).__name__}"
    )


def _key(value: Any) -> Any:
    kind = type(value)
    if kind in _SELF_KEYED:
        return value
    if kind is tuple or kind is list:
        return tuple([item if type(item) in _SELF_KEYED else _key(item) for item in value])
    if kind is bool or kind is float or kind is complex:
        return (kind, repr(value))
    if isinstance(value, np.dtype):
        return (np.dtype, value)
    return _key(_plain(value))


def attrs_key(attrs: Mapping[str, Any]) -> Hashable:
    """A key that is equal for two sets of attributes only if they mean the same."""
    return tuple([(name, _key(value)) for name, value in attrs.items()]) if attrs else ()


def encode_attr(value: Any) -> pb.Attr:
    kind = type(value)
    if value is None:
        return pb.Attr()
    if kind is bool:
        return pb.Attr(boolean=value)
    if kind is int:
        if value.bit_length() < 64:
            return pb.Attr(integer=value)
        return pb.Attr(big_integer=value.to_bytes(value.bit_length() // 8 + 1, "little", signed=True))
    if kind is float:
        return pb.Attr(real=value)
    if kind is complex:
        return pb.Attr(complex=pb.Attr.Complex(real=value.real, imag=value.imag))
    if kind is str:
        try:
            return pb.Attr(text=value)
        except UnicodeError:
            raise InvalidArgumentError(f"the string {value!r:.80} is not valid Unicode") from None
    if kind is bytes:
        return pb.Attr(blob=value)
    if kind is tuple or kind is list:
        return pb.Attr(items=pb.Attr.Items(items=[encode_attr(item) for item in value]))
    if isinstance(value, np.dtype):
        return pb.Attr(dtype=NAMES[as_dtype(value)])
    return encode_attr(_plain(value))


def decode_attr(attr: pb.Attr) -> Any:
    field = attr.WhichOneof("value")
    if field is None:
        return None
    if field == "items":
        return tuple([decode_attr(item) for item in attr.items.items])
    if field == "complex":
        return complex(attr.complex.real, attr.complex.imag)
    if field == "dtype":
        return named_dtype(attr.dtype)
    if field == "big_integer":
        return int.from_bytes(attr.big_integer, "little", signed=True)
    return getattr(attr, field)
