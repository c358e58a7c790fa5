"""A program is a list of ops over numbered values. This is its form in memory, its bytes, and its shapes.

Bytes may come from anywhere. `decode` checks every index, and `infer` every shape and attribute.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from google.protobuf.message import DecodeError

from farside.core.assigned import assigned
from farside.core.dtypes import Array
from farside.core.errors import FarsideError, InvalidArgumentError, UnimplementedError
from farside.core.tensor_spec import TensorSpec
from farside.core.wire.attrs import decode_attr, encode_attr
from farside.core.wire.codec import cached_spec, decode_spec, decode_value, encode_spec, encode_value
from farside.ops.table import OPS, Attrs, Op, infer_outputs, lookup
from farside_protos import graph_pb2 as pb

VERSION = 1
MAX_DEPTH = 24  # of programs inside the attributes of others

_DEPTH: ContextVar[int] = ContextVar("farside.graph.depth", default=0)


@dataclass(frozen=True, slots=True)
class Node:
    op: Op
    inputs: tuple[int, ...]
    attrs: Attrs
    outputs: Sequence[int]
    call_site: str = ""
    device: Any = ""  # anything whose `str` is a device's name; empty for wherever the program is called
    writes: tuple[int, ...] = ()

    def blame(self, error: FarsideError) -> FarsideError:
        """Name this node in an error, unless a node inside it has been named."""
        error.op, error.call_site = error.op or self.op.name, error.call_site or self.call_site or None
        return error


@dataclass(frozen=True, slots=True)
class Program:
    inputs: Sequence[int]
    constants: Mapping[int, Array]
    nodes: Sequence[Node]
    outputs: Sequence[int]
    specs: Mapping[int, TensorSpec]  # of the inputs at least
    variables: frozenset[int] = frozenset()

    def replace(self, **changes: Any) -> Program:
        return dataclasses.replace(self, **changes)

    def last_uses(self) -> list[list[int]]:
        """For each node, the values that nothing needs once it has run."""
        needed, dying = set(self.outputs), []
        for node in reversed(self.nodes):
            dying.append([value for value in dict.fromkeys((*node.inputs, *node.outputs)) if value not in needed])
            needed.update(node.inputs)
        return dying[::-1]


def to_message(program: Program, *, devices: bool = False) -> pb.Program:
    used = {*program.outputs, *[value for node in program.nodes for value in node.inputs]}
    constants = [value for value in program.constants if value in used]
    made = [value for node in program.nodes for value in node.outputs]
    numbers = {value: number for number, value in enumerate((*program.inputs, *constants, *made))}

    def numbered(values: Iterable[int]) -> list[int]:
        return [numbers[value] for value in values]

    nodes = [
        pb.Program.Node(
            op=node.op.name,
            inputs=numbered(node.inputs),
            attrs=[pb.Program.Attribute(name=name, value=encode_attr(value)) for name, value in node.attrs.items()],
            outputs=len(node.outputs),
            call_site=node.call_site.encode(errors="backslashreplace").decode(),
            plugin_version=node.op.version,
            device=str(node.device) if devices else "",
            writes=numbered(node.writes),
        )
        for node in program.nodes
    ]
    return pb.Program(
        version=VERSION,
        inputs=[encode_spec(program.specs[value]) for value in program.inputs],
        constants=[encode_value(program.constants[value]) for value in constants],
        nodes=nodes,
        outputs=numbered(program.outputs),
        variables=numbered(value for value in program.inputs if value in program.variables),
    )


def encode(program: Program) -> bytes:
    """The bytes of a program that runs on one device."""
    return to_message(program).SerializeToString()


def decode(data: Any) -> Program:
    if type(data) is not bytes:
        raise InvalidArgumentError(f"a program is given as bytes, not as {type(data).__name__}")
    try:
        return from_message(pb.Program.FromString(data))
    except DecodeError:
        raise InvalidArgumentError("these bytes are not a program") from None


def from_message(message: pb.Program) -> Program:
    if message.version != VERSION:
        raise InvalidArgumentError(f"this program has format version {message.version}, and only {VERSION} is known")
    specs = dict(enumerate(map(decode_spec, message.inputs)))
    constants = dict(enumerate(map(decode_value, message.constants), len(specs)))
    count, nodes = len(specs) + len(constants), []
    for node in message.nodes:
        inputs, outputs = _below(count, node.inputs), range(count, count + node.outputs)
        attrs = {attr.name: decode_attr(attr.value) for attr in node.attrs}
        nodes.append(Node(_op(node), inputs, attrs, outputs, node.call_site, node.device, _below(count, node.writes)))
        count += node.outputs
    variables = frozenset(_below(len(specs), message.variables))
    return Program(range(len(specs)), constants, nodes, _below(count, message.outputs), specs, variables)


def _below(count: int, values: Iterable[int]) -> tuple[int, ...]:
    checked = tuple(values)
    if any(value >= count for value in checked):
        raise InvalidArgumentError(f"the program uses value {max(checked)} where only {count} exist")
    return checked


def _op(node: pb.Program.Node) -> Op:
    op = OPS.get(node.op) if node.plugin_version else lookup(node.op[:200])
    if op is None or op.version != node.plugin_version:
        here = "is not loaded here" if op is None else f"is from {op.version or 'Farside itself'} here"
        raise UnimplementedError(
            f"the graph has this op from the plug-in {node.plugin_version[:200]}, and it {here}; load that plug-in, "
            "with load_library on a client or `farside worker --plugin` on a worker",
            op=node.op[:200],
            call_site=node.call_site or None,
        )
    return op


def infer(program: Program, inputs: Sequence[TensorSpec]) -> dict[int, TensorSpec]:
    """The spec of every value, for inputs like these."""
    if len(inputs) != len(program.inputs):
        raise InvalidArgumentError(f"the program takes {len(program.inputs)} inputs, not {len(inputs)}")
    specs = dict(zip(program.inputs, inputs, strict=True))
    for value, spec in specs.items():
        if not compatible(program.specs[value], spec):
            raise InvalidArgumentError(f"the program was traced for {program.specs[value]}, not for {spec}")
    specs.update((value, cached_spec(array.shape, array.dtype)) for value, array in program.constants.items())
    if _DEPTH.get() >= MAX_DEPTH:
        raise InvalidArgumentError(f"cond and while_loop are nested more than {MAX_DEPTH} deep")
    with assigned({_DEPTH: _DEPTH.get() + 1}):
        for node in program.nodes:
            try:
                outputs, _ = infer_outputs(node.op, [specs[value] for value in node.inputs], node.attrs)
                if len(outputs) != len(node.outputs):
                    raise InvalidArgumentError(f"the op has {len(outputs)} outputs, not {len(node.outputs)}")
            except FarsideError as error:
                raise node.blame(error) from None
            specs.update(zip(node.outputs, outputs, strict=True))
    return specs


def compatible(first: TensorSpec, second: TensorSpec) -> bool:
    """Whether one tensor could fit both specs."""
    pairs = zip(first.shape, second.shape, strict=False)
    same = first.dtype == second.dtype and first.ndim == second.ndim
    return same and all(a is None or b is None or a == b for a, b in pairs)
