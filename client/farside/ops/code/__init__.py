"""The user's own Python. `kernels` has the ops that run it, and `pickles` turns it into bytes and back."""

from farside.ops.code import kernels

__all__ = ["kernels"]
