"""Gradients of matrix and tensor products."""

from __future__ import annotations

from typing import Any

from farside.array_api.linear_algebra import tensordot
from farside.array_api.manipulation import moveaxis
from farside.array_api.tensor import Tensor, binary, call
from farside.autodiff.registry import Complex, RecordedOp, builtin
from farside.ops.products import MATMUL_NT, MATMUL_TN, contracted_axes


def nt(a: Tensor, b: Tensor) -> Tensor:
    """`a @ b.mT`"""
    return binary(MATMUL_NT, a, b)


def tn(a: Tensor, b: Tensor) -> Tensor:
    """`a.mT @ b`"""
    return binary(MATMUL_TN, a, b)


def column(x: Tensor) -> Tensor:
    return call("expand_dims", x, axis=-1)


def row(x: Tensor) -> Tensor:
    return call("expand_dims", x, axis=-2)


@builtin("matmul", inputs=True, complex=Complex.HOLOMORPHIC)
def _matmul(op: RecordedOp, g: Tensor) -> Any:
    a, b = op.inputs
    left_is_vector, right_is_vector = op.specs[0].ndim == 1, op.specs[1].ndim == 1
    if right_is_vector:
        b, g = column(b), column(g)
    if left_is_vector:
        a, g = row(a), row(g)
    for_a, for_b = nt(g, b) if op.needs[0] else None, None
    if op.needs[1]:
        shared = op.specs[1].ndim <= 2 < a.ndim  # then one product, rather than a stack of them to sum
        for_b = tensordot(a, g, axes=(tuple(range(a.ndim - 1)),) * 2) if shared else tn(a, g)
        if right_is_vector:
            for_b = call("squeeze", for_b, axis=-1)
    return for_a, for_b


@builtin("backward.matmul_nt", inputs=True, complex=Complex.HOLOMORPHIC)
def _matmul_nt(op: RecordedOp, g: Tensor) -> Any:
    a, b = op.inputs
    return g @ b if op.needs[0] else None, tn(g, a) if op.needs[1] else None


@builtin("backward.matmul_tn", inputs=True, complex=Complex.HOLOMORPHIC)
def _matmul_tn(op: RecordedOp, g: Tensor) -> Any:
    a, b = op.inputs
    return nt(b, g) if op.needs[0] else None, a @ g if op.needs[1] else None


def _in_order(x: Tensor, axes: list[int]) -> Tensor:
    """`x`, whose nth axis stands for the axis `axes[n]` of an input, in the order of that input."""
    return call("permute_dims", x, axes=tuple([axes.index(axis) for axis in range(len(axes))]))


@builtin("tensordot", inputs=True, complex=Complex.HOLOMORPHIC)
def _tensordot(op: RecordedOp, g: Tensor) -> Any:
    a, b = op.inputs
    summed_a, summed_b = contracted_axes(op.attrs.get("axes", 2), a.ndim, b.ndim)
    free_a = [axis for axis in range(a.ndim) if axis not in summed_a]
    free_b = [axis for axis in range(b.ndim) if axis not in summed_b]
    for_a = for_b = None
    if op.needs[0]:
        partners = [summed_a[summed_b.index(axis)] for axis in sorted(summed_b)]
        for_a = _in_order(tensordot(g, b, axes=(range(len(free_a), g.ndim), free_b)), free_a + partners)
    if op.needs[1]:
        partners = [summed_b[summed_a.index(axis)] for axis in sorted(summed_a)]
        for_b = _in_order(tensordot(a, g, axes=(free_a, range(len(free_a)))), partners + free_b)
    return for_a, for_b


@builtin("vecdot", inputs=True)
def _vecdot(op: RecordedOp, g: Tensor) -> Any:
    axis = op.attrs.get("axis", -1)
    a, b = (moveaxis(x, axis, -1) for x in op.inputs)

    def back(gradient: Tensor, like: Tensor) -> Tensor:
        return moveaxis(call("backward.sum_like", gradient, like), -1, axis)

    return (
        back(column(call("conj", g)) * b, a) if op.needs[0] else None,
        back(column(g) * a, b) if op.needs[1] else None,
    )
