"""The functions that are composed of ops trace, have gradients, and take bfloat16."""

import contextlib
import re

import numpy as np
import pytest
from support.numpy_cases import CASES, COMPOSED
from support.numpy_checks import ARRAYS, as_ndarray, evaluate, leaves, names_in, same_values

import farside as far
import farside.numpy as fnp

ELEMENTWISE = """
    np.cbrt(A); np.deg2rad(A); np.rad2deg(A); np.degrees(A); np.exp2(A); np.fabs(A); np.rint(A); np.modf(A * 3)
    np.float_power(P, A); np.float_power(A, 3); np.float_power(2, A); np.fmax(A, A2); np.fmin(N, V4); np.fmod(A * 5, P)
    np.heaviside(I * 1.0, A); np.ldexp(A, I); np.logaddexp2(A, V4); np.divmod(A * 5, P); np.frexp(A * 5)[0]; np.sinc(A)
    np.angle(A + 1j * A2); np.nan_to_num(N + 1j * A2).imag; np.clip(A, -0.5, P); np.float_power(F, 2); np.fmax(A, 0)
    np.kron(A, V3); np.cross(A.T, V3); np.trapezoid(A, V4); np.polyval(V3, A); np.select([B], [A], A2); np.diag(V3, 1)
"""


def valid(names, skipped, step=1):
    """The calls that NumPy takes, with their results."""
    for call in [call for name in names for call in CASES[name] if not re.search(skipped, call)][::step]:
        try:
            yield call, leaves(evaluate(call, np, {name: ARRAYS[name].copy() for name in names_in(call)}))
        except (TypeError, ValueError, IndexError, ArithmeticError, RuntimeError, AttributeError):
            continue


def for_each(cases, check):
    found = []
    for call, *rest in cases:
        try:
            check(call, *rest)
        except Exception as error:
            found.append(f"{call}: {type(error).__name__}: {error}")
            far.clear_error()
    assert not found, "\n".join(found)


def arguments(call):
    return {name: as_ndarray(ARRAYS[name], ARRAYS[name]) for name in names_in(call)}


def check_traced(call, expected, prepare=lambda x: x):
    traced = far.function(lambda arrays: evaluate(call, fnp, {name: prepare(x) for name, x in arrays.items()}))
    for found, right in zip(leaves(traced(arguments(call))), expected, strict=True):
        same_values(np.asarray(found), np.asarray(right))


# Those that need values on the client, or write to an argument.
UNTRACEABLE = r"\bO|bincount\((?!.*minlength)|histogram\(.*'|pad\(A, J4|out="
STEPS = [29, pytest.param(3, marks=pytest.mark.thorough)]


@pytest.mark.parametrize("step", STEPS)
def test_they_trace(step):
    for_each(valid(COMPOSED, UNTRACEABLE, step), check_traced)


@pytest.mark.thorough
def test_with_a_size_that_a_trace_does_not_know_a_function_is_right_or_refuses():
    def check(call, expected):
        try:
            check_traced(call, expected, lambda x: x[fnp.ones(len(x), bool)] if x.ndim else x)
        except (far.errors.FarsideError, TypeError):
            far.clear_error()

    skipped = rf"{UNTRACEABLE}|np\.(shape|size|put|place|copyto|fill_diag|linalg.eig|may_share)|\b[EZK]"
    names = [name for name in CASES if not isinstance(getattr(np, name, None), np.ufunc) and name[0] != "."]
    for_each([case for name in names for case in list(valid([name], skipped))[:5:4]], check)


def check_gradient(call, expected=None):
    """Against a central difference, along a random direction."""
    rng, given = np.random.default_rng(0), arguments(call)
    directions = {name: rng.normal(size=x.shape) for name, x in given.items() if x.dtype == np.float64}

    def total(namespace, arrays):
        rng = np.random.default_rng(1)
        results = [x for x in leaves(evaluate(call, namespace, arrays)) if x.dtype.kind == "f"]
        return sum((namespace.where(x == x, x, 0) * rng.normal(size=x.shape)).sum() for x in results)

    with far.GradientTape() as tape:
        tape.watch(sources := [given[name] for name in directions])
        target = total(fnp, given)
    if isinstance(target, far.Tensor) and sources:
        pairs = zip(tape.gradient(target, sources), directions.values(), strict=True)
        found = sum((gradient.numpy() * own).sum() for gradient, own in pairs if gradient is not None)
        above, below = (
            total(
                np,
                {name: ARRAYS[name] + h * directions[name] if name in directions else ARRAYS[name] for name in given},
            )
            for h in (1e-6, -1e-6)
        )
        assert found == pytest.approx((above - below) / 2e-6, rel=1e-4, abs=1e-6)


@pytest.mark.parametrize("step", STEPS)
def test_their_gradients(step):
    # Without narrow dtypes, which a difference cannot resolve, and without results that are NaN or infinite.
    cases = valid(
        sorted({*COMPOSED} - {"allclose", "isin"}),
        r"\b[OWFH]\w?\b|'f4'|int\b|\* 0|\* 1e-16|'[if][12]'|ddof=[34]|=np.nan|std.*(where|[ZK]|\(\))",
        step,
    )
    finite = [(call,) for call, results in cases if all(np.isfinite(x).all() for x in results) or "np.nan" in call]
    for_each(finite, check_gradient)


def test_the_gradients_of_elementwise_functions():
    for_each([(call.strip(),) for call in re.split(r"[;\n]", ELEMENTWISE.strip())], check_gradient)


@pytest.mark.parametrize("step", STEPS)
def test_bfloat16_goes_wherever_float16_does(step):
    def check(call, _):
        half, brain = (
            leaves(evaluate(call, fnp, arguments(call) | {"A": fnp.asarray(coarse, dtype)}))
            for dtype in (np.float16, fnp.bfloat16)
        )
        for found, right in zip(brain, half, strict=True):
            if isinstance(right, far.Tensor):
                assert found.dtype in (right.dtype, *[fnp.bfloat16, np.float32] * (right.dtype == np.float16)), (
                    found.dtype
                )
                np.testing.assert_allclose(found.astype(complex), right.astype(complex), 0.1, 0.1)

    def takes_float16(call):
        with contextlib.suppress(TypeError, ValueError):
            evaluate(call, np, {name: ARRAYS[name].copy() for name in names_in(call)} | {"A": coarse.astype("f2")})
            return "A" in names_in(call)

    coarse = (ARRAYS["A"] * 16).round() / 16  # which both hold exactly
    skipped = r"spacing|nextafter|bytes|byteswap|\.view|dumps|histogram|\.dtype|vectorize|i0|float_power\."
    for_each([case for case in valid(CASES, skipped, step) if takes_float16(case[0])], check)
