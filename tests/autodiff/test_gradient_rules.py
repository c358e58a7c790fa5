"""Every gradient rule against finite differences, to second order."""

import numpy as np
import pytest
from support import op_cases_training  # noqa: F401 (it adds to the cases)
from support.gradient_cases import CASES
from support.harness import W0
from support.meshes import laid_out_at_random, splitting_mesh
from support.op_cases import CASES as OP_CASES

import farside as far
from farside.autodiff.registry import GRADIENTS
from farside.ops.table import OPS
from farside.runtime import Interceptor, scopes
from farside.runtime.dispatch.entry import dispatch_call


def as_number(function):
    """A function whose gradient involves that of every output of `function`, and is not constant."""

    def number(*xs):
        outputs, total = function(*xs), 0
        for n, y in enumerate(outputs if isinstance(outputs, list | tuple) else [outputs]):
            weights = far.cos(far.execute("backward.positions", y) * 1.7 + n)
            for part in (far.real(y), far.imag(y) * 0.7) if y.dtype.kind == "c" else (y,):
                total = total + far.sum(far.sin(part * 0.3 + weights))
        return total

    return number


def gradient_of(function):
    def gradient(*xs):
        with far.GradientTape() as tape:
            tape.watch(xs)
            y = function(*xs)
        return tape.gradient(y, list(xs))

    return gradient


def differences(function, inputs, step=1e-6):
    results = [np.zeros_like(x) for x in inputs]
    for position, x in enumerate(inputs):
        for index in np.ndindex(x.shape):
            for unit in (1, 1j) if x.dtype.kind == "c" else (1,):
                values = []
                for sign in (1, -1):
                    moved = [np.array(x) for x in inputs]
                    moved[position][index] += sign * step * unit
                    values.append(float(function(*map(far.asarray, moved))))
                results[position][index] += unit * (values[0] - values[1]) / (2 * step)
    return results


def assert_equal(gradients, expected, tolerance):
    for gradient, wanted in zip(gradients, expected, strict=True):
        assert (gradient.shape, gradient.dtype) == (wanted.shape, wanted.dtype)
        np.testing.assert_allclose(gradient.numpy(), wanted, rtol=tolerance, atol=tolerance, equal_nan=False)


@pytest.mark.parametrize("name", CASES)
def test_finite_differences_agree_to_second_order(name):
    function, inputs = CASES[name]
    for _ in range(2):
        number = as_number(function)
        function = gradient_of(number)
        gradients = function(*map(far.asarray, inputs))
        gradients = [far.zeros_like(x) if g is None and _ else g for g, x in zip(gradients, inputs, strict=True)]
        assert_equal(gradients, differences(number, inputs), 2e-6)


@pytest.mark.parametrize("unit", [1.0, 1 + 2j])
def test_det_has_a_gradient_at_singular_matrices(unit):
    stack = np.array([[[1, 2, 3], [2, 4, 6], [1, 0, 5]], np.ones((3, 3)), np.zeros((3, 3)), np.eye(3) + 1]) * unit
    number = as_number(far.linalg.det)
    for x in (stack, stack[0], np.zeros((1, 1)) * unit):
        assert_equal(gradient_of(number)(far.asarray(x)), differences(number, [x]), 2e-6)


def test_rules_give_the_same_on_a_worker_and_run_nothing_elsewhere(context):
    for function, inputs in CASES.values():
        gradient = gradient_of(as_number(function))
        expected = [g.numpy() for g in gradient(*map(far.asarray, inputs))]
        gradients = gradient(*[far.asarray(x, device=W0) for x in inputs])
        assert {str(g.device) for g in gradients} == {W0}
        assert_equal(gradients, expected, 1e-9)


@pytest.mark.parametrize("first", [0, *[pytest.param(n, marks=pytest.mark.thorough) for n in (1, 2, 3)]])
def test_rules_give_the_same_on_a_mesh(context, first):
    mesh, rng = splitting_mesh(3), np.random.default_rng(0)
    for name, (function, inputs) in list(CASES.items())[first::4]:
        gradient = gradient_of(as_number(function))
        expected = [g.numpy() for g in gradient(*map(far.asarray, inputs))]
        try:
            gradients = gradient(*[laid_out_at_random(np.asarray(x), mesh, rng) for x in inputs])
            assert {g.device for g in gradients} == {mesh}
            assert_equal(gradients, expected, 1e-9)
        except BaseException as error:
            error.add_note(f"in {name}")
            raise


@pytest.mark.thorough
def test_rules_give_the_same_in_a_function_and_through_one():
    for name, (function, inputs) in CASES.items():
        number, tensors = as_number(function), list(map(far.asarray, inputs))
        expected = [g.numpy() for g in gradient_of(number)(*tensors)]
        try:
            assert_equal(far.function(gradient_of(number))(*tensors), expected, 1e-9)
            assert_equal(gradient_of(far.function(number))(*tensors), expected, 1e-9)
        except BaseException as error:
            error.add_note(f"in {name}")
            raise


def test_rules_work_or_say_so_where_dimensions_are_unknown():
    refused = set()
    for name, (function, inputs) in CASES.items():
        gradient = gradient_of(as_number(function))
        try:
            graph = far.function(gradient).trace(*[far.TensorSpec([None] * x.ndim, x.dtype) for x in inputs])
        except far.errors.UnimplementedError:
            refused.add(name.split()[0].rstrip(","))
        else:
            assert_equal(graph(*inputs), [g.numpy() for g in gradient(*map(far.asarray, inputs))], 1e-9)
    assert {name for name in refused if "fft" not in name} == {"cumulative_prod", "cross", "svd", "qr"}


def test_every_rule_is_checked():
    seen = set()

    class Spy(Interceptor):
        def _intercept(self, call):
            seen.add(call.op.name)
            return dispatch_call(call)

    with scopes.within(scopes.SCOPE.get().replace(interceptors=(Spy(),))):
        for function, inputs in CASES.values():
            function(*map(far.asarray, inputs))
    ours = {name for name, entry in GRADIENTS.items() if entry.rule and "autodiff" in entry.rule.__module__}
    ours = {name for name in ours if not name.startswith("numpy.")}  # which are checked with that namespace
    assert {name for name in ours if not OPS[name].stateful} - seen == {"mesh.join", "mesh.shard"}


def test_every_differentiable_op_has_a_rule():
    def inexact(arrays):
        return any(x.dtype.kind in "fc" for x in arrays or ())

    differentiable = {
        name
        for name in OP_CASES.keys() & OPS.keys()
        if any(inexact(example.inputs) and inexact(example.expected) for example in OP_CASES[name].examples(12))
    }
    assert len(differentiable) > 100 and differentiable - GRADIENTS.keys() == set()
