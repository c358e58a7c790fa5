"""What a profile is made of."""

from __future__ import annotations

import enum
from typing import NamedTuple, TypeAlias

CLIENT = "client"
Shapes: TypeAlias = tuple[tuple[int | None, ...], ...]


class Kind(enum.StrEnum):
    OP = "op"
    TRANSFER = "transfer"
    WAIT = "wait"


class Span(NamedTuple):
    kind: Kind
    name: str
    owner: str  # a task, or CLIENT
    track: str  # a device, a task's sends, uploads or downloads, or a thread of the client
    start: float  # on the client's `time.perf_counter`
    end: float
    call_site: str | None
    shapes: Shapes = ()  # of an op's inputs, or of the tensor that moved
    nbytes: int = 0
    failed: bool = False
    outputs: Shapes = ()
    group: str = ""  # what the ops that were fused together have in common


def format_shapes(span: Span) -> str:
    """An op with no inputs is better described by what it makes."""
    return ", ".join(map(str, span.shapes or span.outputs))
