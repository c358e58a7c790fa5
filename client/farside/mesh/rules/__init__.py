"""What each op does on a mesh, one family to a file. Importing this package fills the table."""

from farside.mesh.rules import (
    creation,
    elementwise,
    fft,
    indexing,
    linalg,
    manipulation,
    nn,
    numpy,
    ordering,
    products,
    reductions,
    sampling,
    variables,
)

__all__ = [
    "creation",
    "elementwise",
    "fft",
    "indexing",
    "linalg",
    "manipulation",
    "nn",
    "numpy",
    "ordering",
    "products",
    "reductions",
    "sampling",
    "variables",
]
