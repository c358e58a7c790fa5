"""A traced function to and from bytes, in the format of `SavedGraph` in graph.proto."""

from __future__ import annotations

import struct
import zlib
from collections.abc import Iterator
from typing import Any

from google.protobuf.message import DecodeError

from farside.array_api.variable import Variable, variable_of
from farside.core import nest
from farside.core.errors import DTypeError, InvalidArgumentError, ResourceExhaustedError, UnimplementedError
from farside.core.wire.attrs import decode_attr, encode_attr
from farside.core.wire.codec import decode_value, encode_value
from farside.graph.ops import CUSTOM_GRADIENT, ITERATION, programs_in
from farside.graph.program import VERSION, Program, compatible, decode, from_message, infer, to_message
from farside.random import Generator
from farside.runtime import Handle, LocalHandle, resolve_device, scopes
from farside.tracing.traced import TENSOR, Nested, Traced
from farside_protos.graph_pb2 import SavedGraph

_MAGIC = b"FARGRAPH"
_HEADER = struct.Struct("<8sII")
_MAX_BYTES = (2 << 30) - (64 << 20)  # a protobuf message ends at 2 GiB
_Nest = SavedGraph.Nest


def to_bytes(traced: Traced) -> bytes:
    program = traced.program.replace(outputs=traced.program.outputs[: traced.result_count + len(traced.changed)])
    _refuse_code(program)
    message = SavedGraph(
        name=traced.name,
        program=to_message(program, devices=True),
        arguments=_encode_nest(traced.arguments.layout, iter(traced.arguments.leaves)),
        results=_encode_nest(traced.results.layout, iter(traced.results.leaves)),
        changed=traced.changed,
    )
    if sum(source.spec.nbytes or 0 for source in traced.captures if isinstance(source, Handle)) > _MAX_BYTES:
        raise ResourceExhaustedError(f"{traced.name} captures about 2 GiB or more; pass large tensors as arguments")
    streams: dict[Generator, int] = {}
    for value, source in zip(
        program.inputs[len(program.inputs) - len(traced.captures) :], traced.captures, strict=True
    ):
        if not isinstance(source, Handle):
            message.captures.add(stream=streams.setdefault(source, len(streams)))
        elif value in program.variables:
            message.captures.add(variable=encode_value(variable_of(source, "").numpy()), device=source.device.name)
        else:
            message.captures.add(tensor=encode_value(source.read()))
    message.streams.extend(stream._draws for stream in streams)
    payload = message.SerializeToString()
    return _HEADER.pack(_MAGIC, VERSION, zlib.crc32(payload)) + payload


def from_bytes(data: bytes) -> Traced:
    message = _opened(data)
    program = from_message(message.program)
    program = program.replace(specs=infer(program, [program.specs[value] for value in program.inputs]))
    _refuse_code(program)
    arguments, results = _decode_nest(message.arguments), _decode_nest(message.results)
    count, given = (sum(leaf is TENSOR for leaf in nested.leaves) for nested in (arguments, results))
    if (
        [item.kind for item in message.arguments.items] != [_Nest.TUPLE, _Nest.DICT]
        or count + len(message.captures) != len(program.inputs)
        or given + len(message.changed) != len(program.outputs)
        or any(position >= count for position in message.changed)
    ):
        raise _damaged("its arguments or results do not match its program")
    streams = [Generator(0) for _ in message.streams]  # The program holds their seeds.
    for stream, draws in zip(streams, message.streams, strict=True):
        stream._draws = draws
    captures: list[Any] = []
    written = {}
    for position, capture in enumerate(message.captures, count):
        kind = capture.WhichOneof("source")
        if kind is None or (kind == "variable") != (position in program.variables):
            raise _damaged("a captured value is missing, or of the wrong kind")
        if kind == "stream":
            if capture.stream >= len(streams):
                raise _damaged("a random stream is missing")
            captures.append(streams[capture.stream])
        elif kind == "tensor":
            captures.append(LocalHandle(decode_value(capture.tensor)))
        else:
            with scopes.restored(), scopes.device(resolve_device(capture.device)):
                written[position] = Variable(decode_value(capture.variable))
            captures.append(written[position]._resource)
        if not compatible(program.specs[position], ITERATION if kind == "stream" else captures[-1].spec):
            raise _damaged("a captured value has the wrong shape or dtype")
    return Traced(message.name, program, arguments, results, captures, written, list(message.changed))


def _refuse_code(program: Program) -> None:
    """Running a graph from anywhere must not run anyone's Python."""
    for node in (node for inner in programs_in(program) for node in inner.nodes):
        if node.op.runs_code:
            raise UnimplementedError("a graph that calls a remote function is never stored or loaded; use a plug-in")
        if node.op is CUSTOM_GRADIENT:
            _refuse_code(decode(node.attrs.get("backward")))


def _opened(data: Any) -> SavedGraph:
    if not isinstance(data, bytes | bytearray | memoryview):
        raise DTypeError(f"from_bytes takes the bytes that Graph.to_bytes gave, not {type(data).__name__}")
    data = bytes(data)
    if not data.startswith(_MAGIC):
        raise InvalidArgumentError("these bytes are not a Farside graph; pass what Graph.to_bytes gave")
    if len(data) < _HEADER.size:
        raise _damaged("it is cut short")
    _, version, checksum = _HEADER.unpack_from(data)
    if version != VERSION:
        raise InvalidArgumentError(
            f"this graph has format version {version}, and this Farside reads version {VERSION}; upgrade Farside"
        )
    if zlib.crc32(payload := data[_HEADER.size :]) != checksum:
        raise _damaged("it is cut short or altered, and fails its checksum")
    try:
        return SavedGraph.FromString(payload)
    except DecodeError:
        raise _damaged("it cannot be parsed") from None


def _damaged(reason: str) -> InvalidArgumentError:
    return InvalidArgumentError(f"this graph is corrupt: {reason}; write it again with Graph.to_bytes")


def _encode_nest(layout: nest.Layout, leaves: Iterator[Any]) -> _Nest:
    try:
        if layout is None:
            leaf = next(leaves)
            return _Nest(kind=_Nest.TENSOR) if leaf is TENSOR else _Nest(kind=_Nest.PYTHON, python=encode_attr(leaf))
        kind, keys, children = layout
        encoded_keys = [encode_attr(key) for key in keys or ()]
    except DTypeError as error:
        raise DTypeError(f"a Python argument, result or key of this graph cannot be written: {error.message}") from None
    container = _Nest.DICT if keys is not None else _Nest.LIST if kind is list else _Nest.TUPLE
    return _Nest(kind=container, keys=encoded_keys, items=[_encode_nest(child, leaves) for child in children])


def _decode_nest(root: _Nest) -> Nested:
    leaves: list[Any] = []

    def walk(message: _Nest) -> nest.Layout:
        if message.kind in (_Nest.TENSOR, _Nest.PYTHON):
            leaves.append(TENSOR if message.kind == _Nest.TENSOR else decode_attr(message.python))
            return None
        children = tuple(map(walk, message.items))
        if message.kind != _Nest.DICT:
            return list if message.kind == _Nest.LIST else tuple, None, children
        if len(message.keys) != len(children):
            raise _damaged("a dict has more or fewer keys than values")
        return dict, tuple(map(decode_attr, message.keys)), children

    return Nested(walk(root), leaves)
