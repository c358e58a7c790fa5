"""The op table. Importing this package defines every built-in op, one family to a file."""

from farside.ops import (
    backward,
    collectives,
    creation,
    elementwise,
    fft,
    files,
    indexing,
    linalg,
    manipulation,
    nn,
    ordering,
    products,
    random,
    reductions,
    state,
    variables,
)

__all__ = [
    "backward",
    "collectives",
    "creation",
    "elementwise",
    "fft",
    "files",
    "indexing",
    "linalg",
    "manipulation",
    "nn",
    "ordering",
    "products",
    "random",
    "reductions",
    "state",
    "variables",
]
