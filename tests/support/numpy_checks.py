"""Running a call of `numpy_cases` with NumPy and with Farside, and comparing all that can be seen of the two."""

import builtins
import copy
import functools
import pickle
import warnings

import numpy as np
import pytest

import farside as far
import farside.numpy as fnp


def _arrays():
    rng = np.random.default_rng(0)
    A, A2, T, Q, V = (rng.normal(size=shape) for shape in [(3, 4), (3, 4), (2, 3, 4), (4, 4), 7])
    N, W, S = A.copy(), A.copy(), Q @ Q.T + 2 * np.eye(4)
    N[0, 1] = N[:, 2] = W[0, 1] = np.nan
    W[1, 0], W[2, 3], W[1, 2] = np.inf, -np.inf, 0
    integers = np.array([[3, -2, 0, 7], [1, 1, -5, 4], [2, 6, 3, -1]])
    # P is positive, N has NaNs, and W infinities too. Q is square, and S positive definite. The Os are for out=.
    arrays = {"A": A, "A2": A2, "T": T, "P": abs(A2) + 0.5, "N": N, "W": W, "Q": Q, "S": S, "SS": np.stack([S, S @ S])}
    arrays |= {"B": A2 > -0.6, "I": integers, "U": (integers * 9).astype("u1"), "H": A.astype("f2")}
    arrays |= {"F": A2.astype("f4"), "C": A + 1j * A2, "E": np.zeros((0, 3)), "E1": np.zeros(0)}
    arrays |= {"Z": np.array(1.5), "K": np.float64(0.75), "V": V, "V3": rng.normal(size=3), "V4": rng.normal(size=4)}
    arrays |= {"J": np.array([4, 1, 0, 4, 2, 9, 1]), "J4": np.array([2, 0, 3, 1])}
    arrays |= {"O": np.full((3, 4), 7.0), "OI": np.full((3, 4), 7), "OF": np.full((3, 4), 7, "f4")}
    return arrays | {"O3": np.full(3, 7.0), "O4": np.full(4, 7.0), "O0": np.array(7.0)}


ARRAYS = _arrays()
_TOLERANCES = {2: 1e-2, 4: 2e-5, 8: 1e-10}


@functools.cache
def _compiled(call):
    return compile(call, call, "eval")


def names_in(call):
    def used(code):
        return {*code.co_names}.union(*[used(own) for own in code.co_consts if hasattr(own, "co_names")])

    return sorted(used(_compiled(call)) & ARRAYS.keys())


def evaluate(call, namespace, arrays):
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        return eval(_compiled(call), {"np": namespace, "numpy": np, "pickle": pickle, **arrays})


def leaves(x):
    return [leaf for item in x for leaf in leaves(item)] if isinstance(x, tuple | list) else [x]


def as_ndarray(tensor, value):
    """An array of its own with the elements of `tensor`, which is a scalar if `value` is."""
    array = fnp.asarray(tensor, copy=True)
    return array[()] if isinstance(value, np.generic) else array


def same_values(found, expected):
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape), (
        f"{found.dtype} {found.shape} for {expected.dtype} {expected.shape}"
    )
    if found.tobytes() != expected.tobytes():
        tolerance = _TOLERANCES[expected.real.itemsize] if expected.dtype.kind in "fc" else 0
        close = np.allclose(found, expected, tolerance, tolerance, True) if tolerance else False
        assert close, f"{found.tolist()} for {expected.tolist()}"


def _compare(found, expected, kind, device, given):
    if isinstance(expected, tuple | list):
        assert isinstance(found, tuple if isinstance(expected, tuple) else list), f"a {type(found)}"
        assert (len(found), getattr(found, "_fields", 0)) == (len(expected), getattr(expected, "_fields", 0))
        for pair in zip(found, expected, strict=True):
            _compare(*pair, kind, device, given)
    elif any(found is x for x in given):  # as for out=
        same_values(found.numpy() if isinstance(found, far.Tensor) else np.asarray(found), np.asarray(expected))
    elif isinstance(found, far.Tensor):
        assert type(found) is kind and device in (None, found.device), f"a {type(found)} on {found.device}"
        same_values(found.numpy(), np.asarray(expected))
        assert kind is far.Tensor or found._is_scalar != isinstance(expected, np.ndarray), "array or scalar"
    else:
        assert type(found) is type(expected) is not np.ndarray, f"{found!r} for {expected!r}"
        assert found == expected or np.allclose(found, expected, equal_nan=True), f"{found!r} for {expected!r}"


def check(call, put, namespace=fnp, kind=fnp.ndarray, device=None, prepare=copy.copy):
    """`put` makes an argument from a name and a value. Arrays that come back must be of `kind`, and on `device`."""
    theirs = {name: prepare(ARRAYS[name]) for name in names_in(call)}
    ours = {name: put(name, prepare(ARRAYS[name])) for name in theirs}
    tensors = {name: x for name, x in ours.items() if isinstance(x, far.Tensor)}
    handles = {name: x._handle() for name, x in tensors.items()}
    try:
        expected = evaluate(call, np, theirs)
    except (TypeError, ValueError, IndexError, ArithmeticError, RuntimeError, AttributeError) as error:
        wanted = tuple(own for own in type(error).__mro__[:-3] if own.__name__ in vars(builtins))
        try:
            found = [x.numpy() if isinstance(x, far.Tensor) else x for x in leaves(evaluate(call, namespace, ours))]
            far.wait()
        except wanted:
            return
        finally:
            far.clear_error()
        raise AssertionError(f"{found} for {error!r}") from None
    found = evaluate(call, namespace, ours)
    _compare(found, expected, kind, device, list(ours.values()))
    for name in ours.keys() - tensors.keys():
        same_values(np.asarray(ours[name]), np.asarray(theirs[name]))
    for name, x in tensors.items():
        if x._handle() is not handles[name] or theirs[name].tobytes() != ARRAYS[name].tobytes():
            same_values(x.numpy(), np.asarray(theirs[name]))
        for mine, right in zip(leaves(found), leaves(expected), strict=True):
            if isinstance(mine, far.Tensor) and not mine._is_scalar and mine.size:
                shared = np.may_share_memory(right, theirs[name])
                viewed = mine._root() is x._root() and (shared or fnp.asarray(mine).flags.writeable)
                assert viewed == shared, f"it must {'' if shared else 'not '}be a view of {name}"


def failures(calls, put, **options):
    found = []
    for call in calls:
        try:
            check(call, put, **options)
        except (Exception, pytest.fail.Exception) as error:
            found.append(f"{call}: {type(error).__name__}: {error}")
            far.clear_error()
    return found
