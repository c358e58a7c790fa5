"""Every op and function against NumPy, in every mode."""

import functools
import inspect

import numpy as np
import pytest
from support import op_cases_training  # noqa: F401 (it adds to CASES)
from support.op_cases import CASES, indexing_call
from support.op_modes import MODES

import farside as far
from farside.errors import FarsideError
from farside.ops.table import OPS

# A connection for each case would cost more than the cases do, so a test takes several.
GROUPS = [sorted(CASES)[start : start + 20] for start in range(0, len(CASES), 20)]


@functools.cache
def examples(name):
    """Drawn once, for all modes."""
    return list(CASES[name].examples(max(count for _, count in MODES.values())))


def check(run, example, reordered=False):
    """Where sums are `reordered`, an element may be off by the rounding of the largest."""
    if example.expected is None:
        with pytest.raises(FarsideError):
            run(example.function, example.inputs)
        return
    results = run(example.function, example.inputs)
    assert len(results) == len(example.expected)
    for result, expected in zip(results, example.expected, strict=True):
        actual = result.numpy()
        assert (result.shape, result.dtype) == (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
        if actual.tobytes() == expected.tobytes():  # NumPy's assertions take longer than the op
            continue
        if expected.dtype.kind in "fc":
            tolerance = 32 * float(np.finfo(expected.dtype).eps)
            scale = float(np.abs(expected[np.isfinite(expected)]).max(initial=1)) if reordered else 1
            np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance * scale)
        else:
            np.testing.assert_array_equal(actual, expected)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("names", GROUPS, ids=lambda names: f"{names[0]}..{names[-1]}")
@pytest.mark.parametrize(
    "mode",
    [pytest.param(mode, marks=[pytest.mark.thorough] * (mode[-5:] in ("_of_1", "_of_2", "_of_5"))) for mode in MODES],
)
def test_results_equal_numpys(mode, names, request):
    enter, count = MODES[mode]
    with enter(request) as run:
        for name in names:
            for example in examples(name)[:count]:
                try:
                    check(run, example, mode.startswith("mesh"))
                except BaseException as error:
                    error.add_note(f"in {name}{[(x.dtype.name, x.shape) for x in example.inputs]} {example.keywords}")
                    raise


@pytest.mark.parametrize("name", sorted(CASES.keys() & OPS.keys()))
def test_the_rule_agrees_with_the_kernel_whichever_dimensions_are_unknown(name):
    op, rng = OPS[name], np.random.default_rng(0)
    for example in examples(name):
        if example.expected is None:
            continue
        inputs, attrs = example.inputs, example.keywords
        if "key" in attrs:
            inputs, attrs = indexing_call(name, inputs, attrs["key"])
        before = [x.copy() for x in inputs]
        with np.errstate(all="ignore"):
            outputs = op.kernel(*inputs, **attrs)
        outputs = outputs if isinstance(outputs, list | tuple) else [outputs]
        assert [x.tobytes() for x in inputs] == [x.tobytes() for x in before]
        for unknown in (0, 0.3, 1):
            specs = [far.TensorSpec([None if rng.random() < unknown else n for n in x.shape], x.dtype) for x in inputs]
            inferred = far.infer_shapes(name, *specs, **attrs)
            for spec, output in zip(inferred if isinstance(inferred, tuple) else [inferred], outputs, strict=True):
                assert spec.accepts(output.shape, output.dtype), (specs, attrs, spec, output.shape, output.dtype)
                assert unknown or None not in spec.shape or depends_on_values(name, inputs)
        if op.inplace and (outputs[0].shape, outputs[0].dtype) == (inputs[0].shape, inputs[0].dtype):
            with np.errstate(all="ignore"):
                op.inplace(before[0], *inputs[1:], **attrs)
            np.testing.assert_array_equal(before[0], outputs[0])


def depends_on_values(name, inputs):
    masked = name == "gather" and any(x.dtype == bool for x in inputs[1:])
    return masked or name == "nonzero" or name.startswith("unique") or (name == "repeat" and len(inputs) == 2)


def test_every_op_has_a_case():
    built_in = {
        name for name, op in OPS.items() if not op.version and not name.startswith(("test.", "mesh.", "numpy."))
    }
    assert {name for name in built_in if not OPS[name].stateful} <= CASES.keys()


def test_every_function_of_the_standard_has_a_case():
    tested_elsewhere = ("by_name", "inspection", "from_dlpack", "can_cast", "finfo", "iinfo", "isdtype", "result_type")
    tested_elsewhere += ("broadcast_shapes",)
    names = {f"{module}.{name}" for module in ("linalg", "fft") for name in getattr(far, module).__all__}
    for module, exported in far._EXPORTS.items():
        if module.startswith("array_api.") and not module.endswith(tested_elsewhere):
            names |= {name for name in exported.split() if inspect.isfunction(getattr(far, name))}
    assert names - set(tested_elsewhere) <= CASES.keys()


def test_every_case_has_valid_examples():
    count = MODES["remote"][1]
    assert not [name for name in CASES if all(example.expected is None for example in examples(name)[:count])]
