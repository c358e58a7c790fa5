"""The op suite's cases with bfloat16 in place of each real floating-point dtype.

What NumPy makes of float16 says whether a call is valid, and which results are bfloat16. What it makes of the same
numbers in float32 gives their values.
"""

import functools
import warnings
import zlib

import numpy as np
import pytest

import farside as far
from farside.core.dtypes import REAL_FLOATING
from support import op_cases_training  # noqa: F401 (it adds to CASES)
from support.op_cases import CASES, _listed
from support.op_draws import Draws


def _is_real(x):
    return isinstance(x, np.dtype) and x in REAL_FLOATING


def _converted(inputs, keywords, dtype):
    inputs = [x.astype(far.bfloat16).astype(dtype) if _is_real(x.dtype) else x for x in inputs]
    return inputs, {name: dtype if _is_real(value) else value for name, value in keywords.items()}


def _reference(case, inputs, keywords, dtype):
    inputs, keywords = _converted(inputs, keywords, dtype)
    with warnings.catch_warnings(action="ignore"):
        return [np.asarray(x) for x in _listed(case.reference(*inputs, **keywords))]


@functools.cache
def _examples(name, count):
    case, found = CASES[name], []
    for number in range(60):
        inputs, keywords = case.draw(Draws([zlib.crc32(name.encode()), number]))
        if len(found) < count and any(map(_is_real, [*[x.dtype for x in inputs], *keywords.values()])):
            try:
                expected = [_reference(case, inputs, keywords, dtype) for dtype in (far.float16, far.float32)]
            except (TypeError, ValueError, IndexError):
                expected = None
            # Where the references, given float16, are known to differ from Farside.
            if name == "backward.cofactors":
                expected = None
            elif expected and name.endswith(("hfft", "irfft", "irfftn", "batch_norm")):
                start = int(name.endswith("batch_norm"))
                expected[0][start:] = expected[1][start:]
            found.append((*_converted(inputs, keywords, far.bfloat16), expected))
    return found


def _check(run, case, inputs, keywords, expected):
    function = functools.partial(case._run, keywords)
    if expected is None:
        with pytest.raises(far.errors.FarsideError):
            run(function, inputs)
        return
    for result, narrow, wide in zip(run(function, inputs), *expected, strict=True):
        actual, dtype = result.numpy(), far.bfloat16 if narrow.dtype == np.float16 else narrow.dtype
        assert (result.shape, result.dtype) == (actual.shape, actual.dtype) == (wide.shape, dtype)
        if actual.tobytes() != wide.astype(dtype).tobytes():
            tolerance = 2**-5 if dtype == far.bfloat16 else 1e-5
            scale = float(np.abs(wide[np.isfinite(wide)]).max(initial=1))
            np.testing.assert_allclose(actual.astype(wide.dtype), wide, tolerance, tolerance * scale)


def check_every_case(run, count):
    problems = []
    for name in sorted(CASES):
        for inputs, keywords, expected in _examples(name, count):
            try:
                _check(run, CASES[name], inputs, keywords, expected)
            except (Exception, pytest.fail.Exception) as error:
                problems.append(f"{name}{[(x.dtype.name, x.shape) for x in inputs]} {keywords}: {error!r:.300}")
    assert not problems, "\n".join(problems)
