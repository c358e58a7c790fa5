"""Gradients of inverses, determinants and decompositions."""

from __future__ import annotations

from typing import Any

from farside.array_api.creation import ones_like, tril, triu, zeros_like
from farside.array_api.searching import where
from farside.array_api.tensor import Tensor, call, call_many, known_size
from farside.autodiff.registry import Complex, RecordedOp, builtin
from farside.autodiff.rules.manipulation import sliced
from farside.autodiff.rules.products import column, nt, row, tn


def _solve(a: Tensor, b: Tensor) -> Tensor:
    return call("linalg.solve", a, b)


def _lower(x: Tensor) -> Tensor:
    """The gradient of an op that reads only the lower triangle, from its gradient for a symmetric matrix."""
    return tril(x) + tril(x.mT, k=-1)


def _inverse_gaps(values: Tensor) -> Tensor:
    """`1 / (values[j] - values[i])` at `[i, j]`, and zeros on the diagonal."""
    gaps = row(values) - column(values)
    diagonal = triu(tril(ones_like(gaps, dtype="bool")))
    return where(diagonal, 0, 1 / where(diagonal, 1, gaps))


@builtin("linalg.inv", outputs=True, complex=Complex.HOLOMORPHIC)
def _inv(op: RecordedOp, g: Tensor) -> Any:
    (inverse,) = op.outputs
    return -tn(inverse, nt(g, inverse))


@builtin("linalg.det", inputs=True, complex=Complex.HOLOMORPHIC)
def _det(op: RecordedOp, g: Tensor) -> Any:
    return column(column(g)) * call("backward.cofactors", op.inputs[0])


@builtin("backward.cofactors", inputs=True, outputs=True, complex=Complex.HOLOMORPHIC)
def _cofactors(op: RecordedOp, g: Tensor) -> Any:
    inverse, (cofactors,) = call("linalg.inv", op.inputs[0]).mT, op.outputs
    return call("sum", g * cofactors, axis=(-2, -1), keepdims=True) * inverse - inverse @ tn(g, cofactors)


@builtin("linalg.slogdet", inputs=True, complex=Complex.REFUSED)
def _slogdet(op: RecordedOp, for_sign: Tensor | None, g: Tensor | None) -> Any:
    return op.zeros(0) if g is None else column(column(g)) * call("linalg.inv", op.inputs[0]).mT


@builtin("linalg.solve", inputs=True, outputs=True, complex=Complex.HOLOMORPHIC)
def _solve_gradient(op: RecordedOp, g: Tensor) -> Any:
    (a, b), (x,) = op.inputs, op.outputs
    if b.ndim == 1:
        g, x = column(g), column(x)
    for_b = _solve(a.mT, g)
    return -nt(for_b, x) if op.needs[0] else None, call("squeeze", for_b, axis=-1) if b.ndim == 1 else for_b


@builtin("linalg.pinv", inputs=True, outputs=True, complex=Complex.REFUSED)
def _pinv(op: RecordedOp, g: Tensor) -> Any:
    a, (p,) = op.inputs[0], op.outputs
    rows, columns = op.specs[0].shape[-2:]
    if wide := rows is not None and columns is not None and rows < columns:
        a, p, g = a.mT, p.mT, g.mT
    # In this order, no square of the long side is ever made.
    left, right = tn(g, nt(p, p)), tn(p, nt(p, g))
    gradient = -tn(p, nt(g, p)) + left - a @ (p @ left) + right - right @ (p @ a)
    gradient = gradient.mT if wide else gradient
    return gradient, *[op.zeros(1) if needed else None for needed in op.needs[1:]]


@builtin("linalg.cholesky", outputs=True, complex=Complex.REFUSED)
def _cholesky(op: RecordedOp, g: Tensor) -> Any:
    upper, (factor,) = op.attrs.get("upper"), op.outputs
    if upper:
        factor, g = factor.mT, g.mT
    inner = tn(factor, g)
    inner = (tril(inner) + tril(inner, k=-1)) * 0.5
    gradient = _lower(_solve(factor.mT, _solve(factor.mT, inner).mT))
    return gradient.mT if upper else gradient


@builtin("linalg.eigh", outputs=True, complex=Complex.REFUSED)
def _eigh(op: RecordedOp, for_values: Tensor | None, for_vectors: Tensor | None) -> Any:
    values, vectors = op.outputs
    terms = []
    if for_values is not None:
        terms.append(vectors * row(for_values))
    if for_vectors is not None:
        terms.append(vectors @ (_inverse_gaps(values) * tn(vectors, for_vectors)))
    return _lower(nt(sum(terms[1:], terms[0]), vectors))


@builtin("linalg.eigvalsh", inputs=True, complex=Complex.REFUSED)
def _eigvalsh(op: RecordedOp, g: Tensor) -> Any:
    vectors = call_many("linalg.eigh", op.inputs[0])[1]
    return _lower(nt(vectors * row(g), vectors))


def _adjoint(x: Tensor) -> Tensor:
    return call("conj", x).mT


def _along_unit_vectors(vectors: Tensor, g: Tensor) -> Tensor:
    """`g` less what LAPACK undoes, when it gives each vector a length of 1 and makes its largest element real."""
    along = call("sum", call("conj", vectors) * g, axis=-2, keepdims=True)
    real = call("real", vectors)
    sizes = where(call("imag", vectors) == 0, abs(real), 0)
    largest = sizes == call("max", sizes, axis=-2, keepdims=True)
    pivot = largest & (call("cumulative_sum", largest, axis=-2) == 1)
    turn = where(pivot, call("imag", along), 0) / where(pivot, real, 1)
    return g - vectors * call("real", along) - turn * 1j


@builtin("linalg.eig", outputs=True)
def _eig(op: RecordedOp, for_values: Tensor | None, for_vectors: Tensor | None) -> Any:
    values, vectors = op.outputs
    adjoint, terms = _adjoint(vectors), []
    if for_values is not None:
        terms.append(column(for_values) * adjoint)
    if for_vectors is not None:
        inner = adjoint @ _along_unit_vectors(vectors, for_vectors)
        terms.append((_inverse_gaps(call("conj", values)) * inner) @ adjoint)
    return _solve(adjoint, sum(terms[1:], terms[0]))


@builtin("linalg.eigvals", inputs=True, outputs=True)
def _eigvals(op: RecordedOp, g: Tensor) -> Any:
    values, vectors = call_many("linalg.eig", op.inputs[0])
    # LAPACK takes other steps when it also finds vectors, and a large matrix's values may then come in another order.
    nearest = call("argmin", abs(column(values) - row(op.outputs[0])), axis=-1)
    adjoint = _adjoint(vectors)
    return _solve(adjoint, column(call("take_along_axis", g, nearest, axis=-1)) * adjoint)


@builtin("linalg.svdvals", inputs=True, complex=Complex.REFUSED)
def _svdvals(op: RecordedOp, g: Tensor) -> Any:
    u, _, vh = call_many("linalg.svd", op.inputs[0], full_matrices=False)
    return u * row(g) @ vh


def _leading(basis: Tensor, g: Tensor | None, count: int) -> tuple[Tensor, Any]:
    """The first columns of an orthogonal matrix and their gradient. The others can only keep orthogonal to them."""
    if basis.shape[-1] == count:
        return basis, g
    first = sliced(basis, -1, None, count)
    if g is None:
        return first, None
    return first, sliced(g, -1, None, count) - sliced(basis, -1, count, None) @ tn(sliced(g, -1, count, None), first)


@builtin("linalg.svd", outputs=True, complex=Complex.REFUSED)
def _svd(op: RecordedOp, for_u: Tensor | None, for_s: Tensor | None, for_vh: Tensor | None) -> Any:
    u, s, vh = op.outputs
    v, for_v = vh.mT, None if for_vh is None else for_vh.mT
    if op.attrs.get("full_matrices", True):
        u, for_u = _leading(u, for_u, known_size(s, -1))
        v, for_v = _leading(v, for_v, known_size(s, -1))

    def through(basis: Tensor, g: Tensor) -> Tensor:
        inner = tn(basis, g)
        turned = basis @ (_inverse_gaps(s * s) * (inner - inner.mT) * row(s))
        if basis.shape[-2] is not None and basis.shape[-2] == basis.shape[-1]:
            return turned
        return turned + (g - basis @ inner) / row(s)

    terms = []
    if for_s is not None:
        terms.append(nt(u * row(for_s), v))
    if for_u is not None:
        terms.append(nt(through(u, for_u), v))
    if for_v is not None:
        terms.append(nt(u, through(v, for_v)))
    return sum(terms[1:], terms[0])


@builtin("linalg.qr", inputs=True, outputs=True, complex=Complex.REFUSED)
def _qr(op: RecordedOp, for_q: Tensor | None, for_r: Tensor | None) -> Any:
    (a,), (q, r) = op.inputs, op.outputs
    rows, columns = known_size(a, -2), known_size(a, -1)
    rank = min(rows, columns)
    q, g = _leading(q, zeros_like(q) if for_q is None else for_q, rank)
    r, for_r = (sliced(x, -2, None, rank) for x in (r, zeros_like(r) if for_r is None else for_r))
    # The columns beyond a square are only multiplied by the transpose of q.
    for_rest = sliced(for_r, -1, rank, None)
    g = g + nt(sliced(a, -1, rank, None), for_rest)
    r, for_r = sliced(r, -1, None, rank), sliced(for_r, -1, None, rank)
    inner = nt(r, for_r) - tn(g, q)
    for_square = _solve(r, (g + q @ (tril(inner) + tril(inner, k=-1).mT)).mT).mT
    return call("concat", for_square, q @ for_rest, axis=-1)
