"""Functions whose gradients are checked against finite differences, each with the inputs to check it at."""

import numpy as np

import farside as far
from farside import fft, linalg, nn

_rng = np.random.default_rng(5)
CASES = {}


def real(*shape, low=-2.0, high=2.0):
    return _rng.uniform(low, high, shape)


def cplx(*shape):
    return real(*shape, low=0.2, high=0.8) + 1j * real(*shape, low=0.2, high=0.8)


def regular(*shape):
    return real(*shape, low=-1, high=1) + 3 * np.eye(shape[-1])


def case(name, function, *inputs):
    assert name not in CASES
    CASES[name] = (function, inputs)


for name in "acos asin asinh atan atanh cos cosh exp expm1 log log1p log2 log10 sin sinh sqrt square tan tanh".split():  # noqa: SIM905
    case(name, getattr(far, name), real(3, low=0.1, high=0.9))
    case(f"{name}, complex", getattr(far, name), cplx(2))
for name in ["abs", "ceil", "conj", "floor", "imag", "negative", "positive", "real", "reciprocal", "round", "trunc"]:
    case(name, getattr(far, name), real(3))
    if name not in ("ceil", "floor", "trunc"):
        case(f"{name}, complex", getattr(far, name), cplx(2))
case("sign", far.sign, real(3))
case("acosh", far.acosh, real(3, low=1.2, high=3))
case("acosh, complex", far.acosh, cplx(2) - 2)
for name in "add atan2 copysign divide floor_divide hypot logaddexp maximum minimum multiply nextafter".split():  # noqa: SIM905
    case(name, getattr(far, name), real(2, 1), real(3, low=0.5))
for name in ["add", "subtract", "multiply", "divide", "pow"]:
    case(f"{name}, complex", getattr(far, name), cplx(2), cplx(2))
    case(f"{name}, mixed", getattr(far, name), real(2, low=0.5), cplx(1))
case("subtract", far.subtract, real(), real(2, 2))
case("remainder", far.remainder, real(3), real(3, low=0.5))
case("pow", far.pow, real(2, 2, low=0.5), real(2))
case("pow, numbers", lambda x: x**2 + x**3 + x**0 + 2**x + x ** np.array([0, 1, 2]) + 3 / x * 2, real(3))
case("pow, at zero", lambda x: x ** np.array([0, 1, 2]), np.zeros(3))
case("clip", lambda x, top: far.clip(x, -1, top), real(6), real(low=0.5, high=1))
case("where", lambda a, b: far.where(a > 0, a, b), real(2, 3), real(3))
case("astype", lambda x: far.astype(x, far.complex128) * 1j, real(2))
case("to_device", lambda x: x.to_device(x.device), real(2))
case("full", lambda x: far.full((2, 2), x) + far.execute("full_like", x, x), real())

case("reshape", lambda x: far.squeeze(far.expand_dims(far.reshape(x, (3, -1)), (0, 2)), 0), real(2, 3))
case("permute_dims", lambda x: far.permute_dims(x, (1, -1, 0)), real(2, 3, 1))
case("broadcast", lambda a, b: [far.broadcast_to(a, (2, 2, 3)), *far.broadcast_arrays(a, b)], real(2, 1), real(3))
case("concat", lambda a, b: [far.concat([a, b, a], axis=-1), far.concat([a, b], axis=None)], real(2, 1), real(2, 2))
case("stack", lambda a, b: far.stack([a, b, a], axis=-1), real(2), real(2))
case("flip, roll", lambda x: [far.flip(x, axis=1), far.roll(x, 2), far.roll(x, (1, 2), axis=(0, 1))], real(2, 3))
case("triangles", lambda x: [far.tril(x, k=1), far.triu(x), linalg.diagonal(x, offset=1), linalg.trace(x)], real(2, 3))
case("tile", lambda x: [far.tile(x, (2, 1, 2)), far.repeat(x, 2, axis=0), far.repeat(x, [1, 0, 2, 3])], real(2, 2))
case("sort", lambda x: [far.sort(x, axis=0), far.sort(x, descending=True)], real(2, 3))
case(
    "unique",
    lambda x: [far.unique_values(x), far.unique_counts(x)[0], far.unique_inverse(x)[0], far.unique_all(x)[0]],
    real(2, 2),
)
case("getitem", lambda x: [x[1], x[::-1, None, 1:], x[..., 0], x[1, 2], far.diff(x)], real(2, 3))
case("gather", lambda x: [x[[0, 0, 1], [2, 2, 0]], x[x > 0], x[:, [1, 1]]], real(2, 3))
case("take", lambda x: [far.take(x, [2, 0, 2], axis=-1), far.take(x, [5, -1])], real(2, 3))
case("take_along_axis", lambda x: far.take_along_axis(x, np.array([[2, 2], [0, 1]])), real(1, 3))
case("edges", lambda x: far.execute("edges", x, count=1), real(5))


def _assignments(x, a, b):
    y = x * 1
    y[0] = a
    y[[1, 1], [0, 0]] = a[:2] * 3
    y[y < -1] = b
    view = y[:, 1:]
    view *= x[:, :2]
    y[1] = far.reshape(a, (1, 1, 3)) + y[1]
    y += b
    return [y, view]


case("setitem", _assignments, real(2, 3), real(3), real())
case("add_at", lambda x, v: far.execute("add_at", x, v, [1, 1], index=("operand",)), real(3, 2), real(2))

for name in ["sum", "mean", "prod", "max", "min", "var", "std"]:
    reduce = getattr(far, name)
    case(name, lambda x, f=reduce: [f(x), f(x, axis=-1), f(x, axis=(2, 0)), f(x, axis=0, keepdims=True)], real(2, 2, 2))
    if name not in ("max", "min"):
        case(f"{name}, complex", lambda x, f=reduce: f(x, axis=1), cplx(2, 2))
case("var, corrected", lambda x: [far.var(x, correction=1), far.std(x, correction=1)], real(4))
case("prod, zeros", lambda x: far.prod(x, axis=1), np.array([[0, 2.0, 3], [0, 0, 2]]))
case("cumulative_sum", lambda x: far.cumulative_sum(x, axis=-1, include_initial=True), real(2, 3))
case("cumulative_prod", lambda x: far.cumulative_prod(x, axis=0, include_initial=True), real(5, 2))
case("cumulative_prod, zeros", far.cumulative_prod, np.array([2, 0, 3, 0, 1.5]))
case("cumulative, 0-d", lambda x: [far.cumulative_prod(x), far.cumulative_sum(x)], real())

for a, b in [
    ((2, 3), (3, 2)),
    ((3,), (3,)),
    ((2,), (2, 2, 3)),
    ((2, 1, 3), (3,)),
    ((2, 1, 2), (2, 3)),
    ((1, 2), (2, 2, 1)),
]:
    case(f"matmul {a} {b}", far.matmul, real(*a), real(*b))
case("matmul, complex", far.matmul, cplx(1, 2), cplx(2, 2))
case("tensordot", lambda a, b: far.tensordot(a, b, axes=((2, 0), (0, 1))), real(2, 1, 3), real(3, 2, 2))
case("vecdot", lambda a, b: far.vecdot(a, b, axis=0), real(2, 3), real(2, 2, 1))
case("vecdot, complex", far.vecdot, cplx(2), cplx(2, 2))
case("cross, outer", lambda a, b: [linalg.cross(a, b), linalg.outer(a, b)], real(3), real(3))
for name in ["inv", "det", "slogdet", "cholesky", "eigvalsh"]:
    case(name, getattr(linalg, name), regular(2, 2, 2) if name != "cholesky" else regular(1, 3, 3))
case("inv, det, complex", lambda x: [linalg.inv(x), linalg.det(x), linalg.solve(x, x[0])], cplx(2, 2) + 2 * np.eye(2))
case("cholesky, upper", lambda x: linalg.cholesky(x, upper=True), regular(3, 3))
case("matrix_power", lambda x: linalg.matrix_power(x, -3), regular(2, 2))
case("solve", linalg.solve, regular(2, 2), real(2, 2, 1))
case("solve, vector", linalg.solve, regular(2, 2, 2), real(2))
case("eig", lambda x: list(linalg.eig(x)), np.array([[1.0, -2.0, 0.3], [1.1, 0.6, 0.2], [0.4, -0.7, 3.0]]))
case("eig, complex", lambda x: list(linalg.eig(x)), np.array([[1 + 1j, 0.5], [0.3 - 0.2j, -2 + 0.4j]]))
case("eigvals", linalg.eigvals, np.array([[[1.0, -2.0], [1.1, 0.6]], [[3.0, 0.5], [0.2, -1.0]]]))
case("eigh", lambda x: [(e := linalg.eigh(x))[0], e[1] ** 2], real(3, 3))
case("eigh, vectors", lambda x: linalg.eigh(x)[1] ** 2, real(2, 2, 2))


def _invariant(basis, count):
    """What does not depend on the signs of the columns, or on which basis of the null space was chosen."""
    return [basis[:, :count] ** 2, basis[:, count:] @ basis[:, count:].T]


def _svd(x, full):
    u, s, vh = linalg.svd(x, full_matrices=full)
    return [s, *_invariant(u, 2), *_invariant(vh.T, 2)]


for shape in [(2, 2), (4, 2), (2, 3)]:
    case(f"svd {shape}", lambda x: _svd(x, False), real(*shape))
    case(f"svd, full {shape}", lambda x: _svd(x, True), real(*shape))
    case(f"svdvals, pinv {shape}", lambda x: [linalg.svdvals(x), linalg.pinv(x)], real(*shape) + 2 * np.eye(*shape))
    case(f"qr {shape}", linalg.qr, real(*shape) + 2 * np.eye(*shape))
case("qr, complete", lambda x: [(f := linalg.qr(x, mode="complete"))[1], *_invariant(f[0], 2)], real(4, 2))
for order in [2, 1, 0, 3, 0.5, -1, np.inf, -np.inf]:
    case(f"vector_norm {order}", lambda x, p=order: linalg.vector_norm(x, axis=1, ord=p), real(2, 2))
case("vector_norm, complex", lambda x: [linalg.vector_norm(x, ord=p) for p in (1, 2, 3, np.inf)], cplx(2))
case("matrix_norm", lambda x: [linalg.matrix_norm(x, ord=p) for p in ("fro", "nuc", 1, -2, np.inf)], real(2, 3))

for name in ["fft", "ifft", "rfft", "irfft", "hfft", "ihfft"]:
    case(
        name,
        lambda x, f=getattr(fft, name): [f(x), f(x, n=3, norm="ortho"), f(x, n=7, axis=0, norm="forward")],  # noqa: B008
        real(2, 4) if name in ("rfft", "ihfft") else cplx(1, 4),
    )
for name in ["fftn", "ifftn", "rfftn", "irfftn"]:
    case(
        name,
        lambda x, f=getattr(fft, name): [f(x), f(x, s=(2, 5), axes=(1, 0), norm="ortho")],  # noqa: B008
        real(2, 3) if name == "rfftn" else cplx(2, 3),
    )
case("fftshift", lambda x: [fft.fftshift(x), fft.ifftshift(x, axes=0)], real(3))

case("relu", nn.relu, real(5))
case("softmax", lambda x: [nn.softmax(x), nn.log_softmax(x, axis=0)], real(2, 3))
case("cross entropy", nn.softmax_cross_entropy_with_logits, real(2, 3, low=0), real(2, 3))
case("sparse cross entropy", lambda x: nn.sparse_softmax_cross_entropy_with_logits([2, 0], x), real(2, 3))
case("batch norm", nn.fused_batch_norm, real(3, 2), real(2), real(2))
case("batch norm, y", lambda *xs: nn.fused_batch_norm(*xs, axis=1).y, real(2, 2, 2), real(2), real(2))
case("batch norm, mean", lambda x: nn.fused_batch_norm(x, np.ones(2), np.ones(2)).mean, real(3, 2))
case(
    "batch norm, inference",
    lambda *xs: nn.fused_batch_norm(*xs, is_training=False),
    *[real(3, 2), real(2), real(2), real(2), real(2, low=0.5)],
)

case("backward.tanh", lambda a, b: far.execute("backward.tanh", a, b), real(2), real(2))
case("backward.cofactors", lambda x: far.execute("backward.cofactors", x), real(2, 3, 3) + 2 * np.eye(3))
case("backward.matmul", lambda a, b: [far.execute(f"backward.matmul_{n}", a, b) for n in ("nt", "tn")], *real(2, 2, 2))
case("backward.sum_rows", lambda x: far.execute("backward.sum_rows", x), real(3, 2))
case("backward.sum_like", lambda x: far.execute("backward.sum_like", x, np.ones((2, 1))), real(2, 2, 2))
case("backward.reshape_like", lambda x: far.execute("backward.reshape_like", x, np.ones((2, 1))), real(2))
