"""The op suite's table: for every op and every public function, how to draw arguments and what NumPy makes of them.

A case is named after its op, or after its function where that is composed of other ops. `draw(d)` gives the inputs, as
NumPy arrays, and the keyword arguments. `call(xp, *inputs, **keywords)` runs on NumPy for the expected result and on
Farside for the actual one. Draws may be invalid: where NumPy raises, Farside has to raise at the call.
"""

import functools
import warnings
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

import farside as far
from farside.array_api import keys
from support.op_draws import ALL, INTEGER, LAPACK, REAL, Draws


class Example(NamedTuple):
    function: Callable  # takes one tensor for each input, and gives a list of tensors
    inputs: list
    keywords: dict
    expected: list | None  # None where the call is invalid


@dataclass(frozen=True)
class Case:
    name: str
    draw: Callable
    call: Callable
    reference: Callable  # takes the inputs and keywords, as NumPy's own function does

    def examples(self, count):
        for number in range(count):
            inputs, keywords = self.draw(Draws([zlib.crc32(self.name.encode()), number]))
            with warnings.catch_warnings(action="ignore"):
                try:
                    expected = [np.asarray(x) for x in _listed(self.reference(*inputs, **keywords))]
                except (TypeError, ValueError, IndexError):
                    expected = None
            yield Example(functools.partial(self._run, keywords), inputs, keywords, expected)

    def _run(self, keywords, *tensors):
        return _listed(self.call(far, *tensors, **keywords))


def _listed(result):
    return list(result) if isinstance(result, list | tuple) else [result]


def _by_name(name):
    return lambda xp, *inputs, **keywords: functools.reduce(getattr, name.split("."), xp)(*inputs, **keywords)


CASES = {}


def case(names, call=None, reference=None):
    def register(draw):
        for name in names.split():
            run = call or _by_name(name)
            CASES[name] = Case(name, draw, run, reference or functools.partial(run, np))
        return draw

    return register


def _execute(name):
    return lambda xp, *inputs, **attrs: xp.execute(name, *inputs, **attrs)


# Elementwise


@case("""abs acos acosh asin asinh atan atanh bitwise_invert ceil conj cos cosh exp floor imag isfinite isinf
    isnan log log1p log2 log10 logical_not negative positive real reciprocal round sign signbit sin sinh sqrt square tan
    tanh trunc""")
def _(d):
    return [d.array(special=True)], {}


@case("""add atan2 copysign divide equal floor_divide greater greater_equal hypot less less_equal logaddexp logical_and
    logical_or logical_xor maximum minimum multiply nextafter not_equal remainder subtract broadcast_arrays""")
def _(d):
    shape = d.shape()
    return [d.array(shape, special=True), d.array(d.pick(*[d.narrower(shape)] * 5, d.shape()), special=True)], {}


@case("bitwise_and bitwise_left_shift bitwise_or bitwise_right_shift bitwise_xor")
def _(d):
    shape = d.shape()
    return [d.array(d.narrower(shape), [*INTEGER, "bool", "float32"]), d.array(shape, INTEGER)], {}


@case("expm1")
def _(d):
    return [d.pick(d.array(dtypes=REAL, special=True), d.array())], {}


@case("pow")
def _(d):
    shape = d.shape()
    return [d.array(shape), d.array(d.narrower(shape), [name for name in ALL if not name.startswith("int")])], {}


@case("where")
def _(d):
    shape = d.shape()
    return [d.array(shape, ["bool"]), d.array(d.narrower(shape)), d.array(d.narrower(shape))], {}


@case("clip")
def _(d):
    x = d.array(dtypes=[*INTEGER, "float32", "float64"], special=True)
    return [x], {"min": d.pick(None, 1, -300), "max": d.pick(None, 3, 300)}


@case("astype", lambda xp, x, dtype: xp.astype(x, dtype))
def _(d):
    return [np.asarray(abs(d.array()))], {"dtype": d.dtype()}


@case("to_device", _execute("to_device"), np.copy)
@case("asarray nonzero unique_all unique_counts unique_inverse fft.fftshift fft.ifftshift")
@case("unique_values", reference=lambda x: np.unique(x, equal_nan=False))
def _(d):
    return [d.array(d.shape(1), special=True)], {}


# Creation


@case("zeros ones")
@case("empty", reference=np.zeros)
def _(d):
    return [], {"shape": d.pick(d.shape(), d.shape(), 3, -1), "dtype": d.pick(None, d.dtype())}


@case("full", lambda xp, fill, shape, dtype: xp.full(shape, fill, dtype=dtype))
def _(d):
    return [np.asarray(abs(d.array(())))], {"shape": d.shape(), "dtype": d.pick(None, d.dtype())}


@case("zeros_like ones_like")
@case("empty_like", reference=np.zeros_like)
def _(d):
    return [d.array()], {"dtype": d.pick(None, d.dtype())}


@case("full_like")
def _(d):
    return [d.array(), np.asarray(abs(d.array(())))], {"dtype": d.pick(None, d.dtype())}


@case("arange", lambda xp, start, **rest: xp.arange(start, **rest))
def _(d):
    stop, step = d.pick(None, d.int(-9, 9), 7.3), d.pick(1, 2, -1, -3, 0.1, -0.7)
    return [], {"start": d.int(-5, 5), "stop": stop, "step": step, "dtype": d.pick(None, None, np.dtype("float32"))}


@case("linspace", lambda xp, start, stop, **rest: xp.linspace(start, stop, **rest))
def _(d):
    ends = {"start": d.pick(-1, 0.5, 1j), "stop": d.pick(3, -2.5)}
    return [], {**ends, "num": d.int(-1, 6), "endpoint": d.flag(), "dtype": d.pick(None, np.dtype("complex64"))}


@case("eye", lambda xp, n_rows, n_cols, **rest: xp.eye(n_rows, n_cols, **rest))
def _(d):
    return [], {"n_rows": d.int(0, 4), "n_cols": d.pick(None, d.int(-1, 4)), "k": d.int(-5, 5), "dtype": d.dtype()}


@case("tril triu")
def _(d):
    return [d.array(d.shape(2))], {"k": d.int(-6, 6)}


@case("meshgrid")
def _(d):
    return [d.array(d.shape(1, 1)) for _ in range(d.int(1, 3))], {"indexing": d.pick("xy", "ij")}


# Manipulation


@case("reshape", lambda xp, x, shape: xp.reshape(x, shape))
def _(d):
    x = d.array()
    return [x], {"shape": d.pick(x.shape[::-1], (-1,), (*x.shape[1:], -1), (1, x.size), (2, -1))}


@case("permute_dims")
def _(d):
    x = d.array()
    return [x], {"axes": d.axes(x.ndim, d.pick(x.ndim, x.ndim, 1))}


@case("moveaxis", lambda xp, x, source, destination: xp.moveaxis(x, source, destination))
def _(d):
    x = d.array(d.shape(1, 4))
    count = d.int(0, x.ndim)
    return [x], {"source": d.axes(x.ndim, count), "destination": d.axes(x.ndim, count)}


@case("expand_dims")
def _(d):
    return [d.array()], {"axis": d.int(-3, 2)}


@case("squeeze")
def _(d):
    x = d.array(d.narrower((1, 2, 1, 1)) or (1,))
    return [x], {"axis": d.pick(d.axis(x.ndim), d.axes(x.ndim))}


@case("broadcast_to")
def _(d):
    shape = d.shape()
    return [d.array(d.pick(d.narrower(shape), d.narrower(shape), d.shape()))], {"shape": shape}


@case("concat", lambda xp, *arrays, axis: xp.concat(arrays, axis=axis))
def _(d):
    shape = d.shape(1)
    axis = d.int(0, len(shape) - 1)
    arrays = [d.array((*shape[:axis], d.int(0, 3), *shape[axis + 1 :])) for _ in range(d.int(1, 3))]
    return arrays, {"axis": d.pick(axis, axis - len(shape), None, 0)}


@case("stack", lambda xp, *arrays, axis: xp.stack(arrays, axis=axis))
def _(d):
    shape = d.shape()
    return [d.array(d.pick(*[shape] * 7, (2,))) for _ in range(d.int(1, 3))], {"axis": d.axis(len(shape) + 1)}


@case("unstack")
def _(d):
    x = d.array(d.shape(1))
    return [x], {"axis": d.axis(x.ndim)}


@case("flip")
def _(d):
    x = d.array()
    return [x], {"axis": d.any_axes(x.ndim)}


@case("roll")
def _(d):
    x = d.array(d.shape(2))
    return [x], d.pick({"shift": d.int(-7, 7)}, {"shift": 2, "axis": -1}, {"shift": (1, -2), "axis": d.axes(x.ndim, 2)})


@case("tile", lambda xp, x, repetitions: xp.tile(x, repetitions))
def _(d):
    return [d.array()], {"repetitions": d.shape()}


@case(
    "repeat",
    lambda xp, x, counts=None, *, repeats=None, axis: xp.repeat(x, counts if repeats is None else repeats, axis=axis),
)
def _(d):
    x = d.array(d.shape(1))
    axis = d.pick(None, d.axis(x.ndim))
    counts = np.asarray(abs(d.array(d.narrower((x.size if axis is None else x.shape[axis],)), ["int8", "int64"])))
    return d.pick(([x, counts], {"axis": axis}), ([x], {"repeats": d.int(0, 3), "axis": axis}))


# Indexing. The arrays in a key are inputs, and the keyword `key` has "input" in their places.


def _with_key(d, x, advanced):
    key = d.key(x.shape, advanced)
    arrays = [item for item in key if isinstance(item, np.ndarray)]
    return key, arrays, {"key": tuple("input" if isinstance(item, np.ndarray) else item for item in key)}


def _filled(key, arrays):
    arrays = iter(arrays)
    return tuple(next(arrays) if item == "input" else item for item in key)


def indexing_call(name, inputs, key):
    """The operands and attributes that an indexing case comes to."""
    leading = 2 if name == "setitem" else 1
    parsed = keys.parse(_filled(key, inputs[leading:]), inputs[0].shape)
    return [*inputs[:leading], *map(np.asarray, parsed.operands)], {"index": parsed.template}


def _getitem(xp, x, *arrays, key):
    return x[_filled(key, arrays)]


def _setitem(xp, x, value, *arrays, key):
    x = xp.asarray(x, copy=True)
    x[_filled(key, arrays)] = value
    return x


@case("getitem", _getitem)
def _(d):
    x = d.array(d.shape(0, 4))
    return [x], _with_key(d, x, False)[2]


@case("gather", _getitem)
def _(d):
    x = d.array(d.shape(1, 4, min_size=1))
    _, arrays, keywords = _with_key(d, x, True)
    return [x, *arrays], keywords


@case("setitem", _setitem)
def _(d):
    x = d.array(d.shape(0, 4))
    key, arrays, keywords = _with_key(d, x, d.flag())
    return [x, np.asarray(abs(d.array(d.narrower(np.shape(x[key]))))), *arrays], keywords


@case("take")
def _(d):
    x = d.array(d.shape(1, min_size=1))
    axis = d.pick(None, d.axis(x.ndim))
    return [x, d.positions(x.size if axis is None else x.shape[axis], d.shape(0, 2))], {"axis": axis}


@case("take_along_axis")
def _(d):
    x = d.array(d.shape(1, min_size=1))
    axis = d.axis(x.ndim)
    shape = [d.pick(size, 1) for size in x.shape]
    shape[axis] = d.int(0, 4)
    return [x, d.positions(x.shape[axis], shape)], {"axis": axis}


def _edges(x, count):
    for axis, size in enumerate(x.shape):
        x = np.delete(x, range(count + 1, size - count), axis)
    return x


@case("edges", _execute("edges"), _edges)
def _(d):
    return [d.array()], {"count": d.int(0, 2)}


# Reductions, sorting and searching


@case("max min mean all any count_nonzero")
def _(d):
    x = d.array(special=True)
    return [x], {"axis": d.any_axes(x.ndim), "keepdims": d.flag()}


@case("sum prod")
def _(d):
    x = d.array()
    dtype = d.pick(None, None, np.promote_types(x.dtype, d.dtype()))
    return [x], {"axis": d.any_axes(x.ndim), "keepdims": d.flag(), "dtype": dtype}


def _spread(function):
    """With no degrees of freedom the standard asks for NaN, where NumPy may give infinity."""
    return lambda x, **keywords: np.nan_to_num(function(x, **keywords), nan=np.nan, posinf=np.nan)


@case("var", reference=_spread(np.var))
@case("std", reference=_spread(np.std))
def _(d):
    x = d.array()
    return [x], {"axis": d.any_axes(x.ndim), "keepdims": d.flag(), "correction": d.pick(0, 0.5, 1)}


@case("argmax argmin")
def _(d):
    x = d.array(d.shape(1), special=True)
    return [x], {"axis": d.pick(None, d.axis(x.ndim)), "keepdims": d.flag()}


@case("cumulative_sum cumulative_prod")
def _(d):
    x = d.array()
    return [x], {"axis": d.pick(None, -1, 0), "include_initial": d.flag(), "dtype": d.pick(None, np.dtype(complex))}


@case("diff", lambda xp, x, *ends, **rest: xp.diff(x, **dict(zip(("append", "prepend"), ends, strict=False)), **rest))
def _(d):
    x = d.array(d.shape(1))
    ends = [d.array(d.pick(x.shape, ())) for _ in range(d.int(0, 2))]
    return [x, *ends], {"axis": d.axis(x.ndim), "n": d.int(bool(ends), 3)}


def _argsort(x, axis, descending):
    ranks = np.unique(x, return_inverse=True)[1].reshape(x.shape)
    return np.argsort(-ranks if descending else ranks, axis, stable=True)


@case("argsort", reference=_argsort)
@case("sort", reference=lambda x, axis, descending: np.take_along_axis(x, _argsort(x, axis, descending), axis))
def _(d):
    x = d.array(d.shape(1), REAL, special=True)
    return [x], {"axis": d.axis(x.ndim), "descending": d.flag()}


@case("searchsorted", lambda xp, x1, x2, sorter=None, *, side: xp.searchsorted(x1, x2, sorter=sorter, side=side))
def _(d):
    x, wanted = d.array(d.shape(1, 1), REAL), d.array(dtypes=REAL)
    return d.pick([np.sort(x), wanted], [x, wanted, np.argsort(x)]), {"side": d.pick("left", "right")}


@case("isin")
def _(d):
    return [d.array(special=True), d.array(special=True)], {"invert": d.flag()}


# Linear algebra


@case("matmul linalg.matmul")
def _(d):
    stack, inner = d.shape(0, 2), d.int(0, 3)
    first = d.pick((inner,), (*stack, d.int(0, 3), inner))
    return [d.array(first), d.array(d.pick((inner,), (*d.narrower(stack), inner, 2), d.shape()))], {}


@case("tensordot linalg.tensordot")
def _(d):
    shared = d.shape(0, 2)
    count = len(shared)
    axes = d.pick(count, (tuple(range(-count, 0)), tuple(range(count))), 1)
    return [d.array((*d.shape(1, 2), *shared)), d.array((*shared, *d.shape(1, 2)))], {"axes": axes}


@case("vecdot linalg.vecdot linalg.cross")
def _(d):
    shape, tail = d.shape(0, 2), d.pick((3,), (3, 2))
    dtypes = [name for name in ALL if name not in ("bool", "float16")]
    return [d.array((*shape, *tail), dtypes), d.array((*d.narrower(shape), *tail), dtypes)], {"axis": -len(tail)}


@case("linalg.outer")
def _(d):
    return [d.array(d.shape(1, 1)), d.array(d.pick(d.shape(1, 1), d.shape()))], {}


@case("matrix_transpose linalg.matrix_transpose linalg.det linalg.slogdet linalg.svdvals")
def _(d):
    return [d.matrices(square=d.int(0, 3), dtypes=[*LAPACK, "int16", "float16"])], {}


@case("linalg.inv linalg.eigh linalg.eigvalsh")
def _(d):
    return [d.positive_definite()], {}


def _as_complex(*arrays):
    return [x.astype(np.result_type(x, 1j)) for x in arrays]


@case("linalg.eig", reference=lambda x: _as_complex(*np.linalg.eig(x)))
@case("linalg.eigvals", reference=lambda x: _as_complex(np.linalg.eigvals(x)))
def _(d):
    return [d.matrices(square=d.int(0, 5) > 0, dtypes=[*LAPACK, "int32"])], {}


@case("linalg.cholesky")
def _(d):
    return [d.positive_definite()], {"upper": d.flag()}


@case("linalg.matrix_power", lambda xp, x, n: xp.linalg.matrix_power(x, n))
def _(d):
    return [d.positive_definite() / 8], {"n": d.int(-3, 6)}


@case("linalg.solve")
def _(d):
    a = d.positive_definite()
    size = a.shape[-1]
    return [a, d.array(d.pick((size,), (*d.narrower(a.shape[:-2]), size, 2), (7,)), [*LAPACK, "int8"])], {}


@case("linalg.qr")
def _(d):
    return [d.matrices()], {"mode": d.pick("reduced", "complete")}


@case("linalg.svd")
def _(d):
    return [d.matrices()], {"full_matrices": d.flag()}


@case("linalg.pinv", lambda xp, x, rtol=None: xp.linalg.pinv(x, rtol=rtol))
@case("linalg.matrix_rank", lambda xp, x, rtol=None: xp.linalg.matrix_rank(x, rtol=rtol))
def _(d):
    x = d.array(d.shape(2, 4, min_size=1), LAPACK)
    return d.pick([x], [x, np.full(d.narrower(x.shape[:-2]), 0.3)]), {}


@case("linalg.diagonal linalg.trace")
def _(d):
    return [d.matrices(dtypes=ALL)], {"offset": d.int(-4, 4)}


@case("linalg.vector_norm")
def _(d):
    x = d.array(d.shape(1, min_size=1), [*LAPACK, "int8"])
    return [x], {"axis": d.any_axes(x.ndim), "keepdims": d.flag(), "ord": d.pick(2, 1, 0, 3, -1, 0.5, np.inf, -np.inf)}


@case("linalg.matrix_norm")
def _(d):
    order = d.pick("fro", "nuc", 1, -1, 2, -2, np.inf, -np.inf, 3)
    return [d.array(d.shape(2, min_size=1), [*LAPACK, "int8"])], {"keepdims": d.flag(), "ord": order}


# Fourier transforms

_SIGNALS = [*LAPACK, "int8", "float32", "float64"]


@case("fft.fft fft.ifft fft.rfft fft.irfft fft.hfft fft.ihfft")
def _(d):
    x = d.array(d.shape(1, min_size=1), _SIGNALS)
    return [x], {"n": d.pick(None, d.int(0, 6)), "axis": d.axis(x.ndim), "norm": d.pick("backward", "ortho", "forward")}


@case("fft.fftn fft.ifftn fft.rfftn fft.irfftn")
def _(d):
    x = d.array(d.shape(1, min_size=1), _SIGNALS)
    axes = d.axes(x.ndim, d.int(1, x.ndim))
    lengths = tuple(d.pick(-1, 1, 2, 5) for _ in axes)
    return [x], {**d.pick({}, {"axes": axes}, {"s": lengths, "axes": axes}), "norm": d.pick("backward", "ortho")}


@case("fft.fftfreq", lambda xp, n, d: xp.fft.fftfreq(n, d=d))
@case("fft.rfftfreq", lambda xp, n, d: xp.fft.rfftfreq(n, d=d))
def _(d):
    return [], {"n": d.int(1, 9), "d": d.pick(1.0, 0.1)}


# Random draws, which a seed and a counter fix for good


def _stream(seed, counter):
    return np.random.default_rng(np.random.SeedSequence(int(seed), spawn_key=[int(counter)]))


def _drawn(method):
    def reference(seed, counter, *bounds, shape, **rest):
        return getattr(_stream(seed, counter), method)(*bounds, size=shape, **rest)

    return case(f"random.{method}", _execute(f"random.{method}"), reference)


def _key(d):
    return [np.array(d.int(0, 2**62)), np.array(d.int(0, 99))]


@_drawn("random")
@_drawn("standard_normal")
def _(d):
    return _key(d), {"shape": d.shape(), "dtype": d.dtype(["float32", "float64", "float64", "int8"])}


@_drawn("integers")
def _(d):
    shape = d.shape()
    bounds = [np.array(1), np.full(d.narrower(shape), 9)]
    return _key(d) + bounds, {"shape": shape, "dtype": d.dtype(INTEGER), "endpoint": d.flag()}


@case("random.permutation", _execute("random.permutation"), lambda *key, n: _stream(*key).permutation(n))
def _(d):
    return _key(d), {"n": d.int(0, 9)}
