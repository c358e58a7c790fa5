"""The op table. Importing this package defines every built-in op, one family to a file."""

from farside.ops import creation, elementwise, fft, indexing, linalg, manipulation, ordering, random, reductions, state

__all__ = [
    "creation",
    "elementwise",
    "fft",
    "indexing",
    "linalg",
    "manipulation",
    "ordering",
    "random",
    "reductions",
    "state",
]
