"""The ops behind `farside.numpy` keep within a worker's memory limit, and a bad argument is only an error."""

import contextlib
import random
import re
import tracemalloc

import numpy as np
import pytest
from support.harness import W0
from support.numpy_checks import evaluate, leaves
from support.op_scaling import LAYOUTS, prepared

import farside as far
import farside.numpy as fnp
from farside.numpy import conversion
from farside.ops import blocks, borrowed
from farside.ops.indexing import OPERAND

SLACK = 290_000
# Of a matrix x, and a matrix i of integers below its sizes.
CALLS = """
    np.hypot.reduce(x); np.subtract.reduce(x, 1, where=x > 0, initial=1); np.fmod.reduce(x[None], 0, 'f8')
    np.maximum.accumulate(x, 1); np.hypot.accumulate(i, 0); np.add.reduceat(x, i[0])
    np.add.reduceat(i, i[0], 1, complex)
    np.maximum.at(x, (i, i), x); np.negative.at(x, 0); np.partition(x, 5, 0); np.argpartition(x, (5, 9), 0)
    np.argpartition(x, 5, None); np.insert(x, i[0], 1, 0); np.insert(x, i.ravel(), 1); np.insert(x, 1, x[0], 0)
    np.interp(x, x[0], x[1]); np.interp(x, x[0], x[1] * 1j, period=2); np.interp(x[0], x.ravel(), x.ravel(), period=2)
    np.packbits(i, 0); np.packbits(i > 9, 1); np.unpackbits(i.astype('u1').T, 0); np.polydiv(x[0], x[1, 5:])
    np.ravel_multi_index((i, i), (600, 600)); np.unravel_index(i, (9, 9, 9)); np.unwrap(x)
    np.unwrap(i, period=4, axis=0)
    np.i0(x); np.frexp(x); np.modf(x); np.ldexp(x, i); np.float_power(x, i); np.gcd(i, i); np.round(x * 1j, 1)
    op('numpy.windows', x, axis=0, width=3); op('numpy.view', x, dtype='u1')
    op('numpy.write', x, x.T, steps=(('permute_dims', (('axes', (1, 0)),), 0), ('add', (), 1)))
"""


def issued(dtype, side, monkeypatch):
    """The ops of `farside.numpy` that the calls run, each with its inputs and attributes."""
    found, rng, apply = [], np.random.default_rng(0), conversion.apply

    def recording(op, operands, attrs, *device):
        if op.name.startswith("numpy."):
            found.append((op.name, [np.asarray(x) for x in operands], attrs))
        return apply(op, operands, attrs, *device)

    arrays = {"x": rng.normal(size=(side, side)).astype(dtype), "i": rng.integers(0, side, (side, side), np.int16)}
    with monkeypatch.context() as patch:
        patch.setattr(conversion, "apply", recording)
        for call in re.split(r"[;\n]", CALLS.strip()):
            evaluate(call.strip(), fnp, {"op": conversion.op} | {name: fnp.asarray(x) for name, x in arrays.items()})
    return found


@pytest.mark.parametrize(
    ("dtype", "layout"),
    [("f4", 1), *[pytest.param(*own, marks=pytest.mark.thorough) for own in [("f8", 0), ("f8", 2), ("f2", 3)]]],
)
def test_a_kernel_allocates_no_more_than_is_reserved(dtype, layout, monkeypatch):
    monkeypatch.setattr(blocks, "ELEMENTS", 4096)
    calls, over = issued(dtype, 400, monkeypatch), []
    assert {f"numpy.{name}" for name in borrowed.FUNCTIONS} <= {name for name, *_ in calls}
    for name, inputs, attrs in calls:
        inputs = [LAYOUTS[layout](x) if x.ndim else x for x in inputs]
        kernel, reserved, counted_afterwards = prepared(name, inputs, attrs)
        tracemalloc.start()
        with np.errstate(all="ignore"):
            np.setbufsize(1024)
            results = kernel(*inputs)
        peak = tracemalloc.get_traced_memory()[1] - counted_afterwards * sum(x.nbytes for x in leaves(results))
        tracemalloc.stop()
        if peak > reserved + SLACK:
            over.append(
                f"{name}({[(x.dtype.name, x.shape) for x in inputs]}, {attrs.get('args')}): {peak} > {reserved}"
            )
    assert not over, "\n".join(over)


def test_windows_are_not_copied_to_multiply_them():
    x, kernel = fnp.ones(200_000), fnp.ones(200)
    tracemalloc.start()
    fnp.convolve(x, kernel)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 10 * x.nbytes


def test_a_result_beyond_the_limit_is_refused(fleet):
    with far.connect(fleet.worker("--memory-limit", "64MiB").address), far.device(W0):
        x = fnp.ones((1000, 100))
        for call in [
            "np.add.reduceat(x, np.zeros(10**6, int))",
            "np.insert(x, np.zeros(10**6, int), 1, 0)",
            "np.unpackbits(x.astype('u1'), 1, 10**6)",
            "np.histogram(np.append(np.linspace(0, 1, 999), 1e9), 'fd')",
            "np.maximum.at(x, (np.zeros((10**4, 1), int), np.zeros(10**4, int)), 1)",
        ]:
            with pytest.raises(MemoryError):
                for result in leaves(evaluate(call, fnp, {"x": (own := x.copy())})):
                    (own if result is None else result).wait()
            far.clear_error()
        assert x.sum() == x.size


@pytest.mark.parametrize("changes", [3, pytest.param(30, marks=pytest.mark.thorough)])
def test_a_bad_argument_is_only_an_error(context, changes, monkeypatch):
    rng, calls = random.Random(0), issued("f8", 12, monkeypatch)
    wrong = [None, -1, 0, 99, 2.5, True, "", "O", "matmul", "frexp", "isnat", "load", (), (0, 0), (-9,), OPERAND]
    with far.device(W0):
        kept = fnp.ones(3)
        for name, inputs, attrs in [call for call in calls if "args" in call[2]] * changes:
            args, inputs = list(attrs["args"]), list(inputs)
            if rng.random() < 0.6:
                args[rng.randrange(len(args))] = rng.choice(wrong)
            else:
                x = inputs[place := rng.randrange(len(inputs))]
                inputs[place] = rng.choice([x.ravel()[:0], x * np.int64(-99), x * 1j, x[None], x > 0, x * np.nan])
            with contextlib.suppress(far.errors.FarsideError):
                conversion.ops(name, *inputs, **attrs | {"args": tuple(args)})[0].wait()
            far.clear_error()
        assert kept.sum() == 3
