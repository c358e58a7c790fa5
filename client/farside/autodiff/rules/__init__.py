"""The gradient of each built-in op, one family to a file.

Rules are written in Farside's own ops, so an enclosing tape can differentiate them in turn. The backward pass sums a
rule's results over broadcast axes and casts them, and runs the rule in the scope of the forward op's device.
"""

from farside.autodiff.rules import (
    code,
    elementwise,
    fft,
    indexing,
    linalg,
    manipulation,
    nn,
    parallel,
    products,
    reductions,
)

__all__ = [
    "code",
    "elementwise",
    "fft",
    "indexing",
    "linalg",
    "manipulation",
    "nn",
    "parallel",
    "products",
    "reductions",
]
