"""A tape inside a traced function, given one tensor in two ways: the same gradient as eager, or a refusal."""

import numpy as np
import pytest
from support.harness import W0

import farside as far
from farside import errors

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.fixture(params=["worker", "client", "shared"])
def x(request, context):
    if request.param == "shared":
        return far.asarray(np.array(3.0), copy=False)
    return far.asarray(3.0, device=W0 if request.param == "worker" else None)


def slope(watched, target, source=None):
    with far.GradientTape() as tape:
        tape.watch(watched)
        y = target()
    return tape.gradient(y, watched if source is None else source)


def product(p, q):
    return slope(p, lambda: p * q)


def in_a_branch(p, q):
    return far.cond(p > 0, lambda: product(p, q), lambda: p)


def asks_for_the_other(p, q):
    return slope(p, lambda: p * p, q)


def does_not_use_the_watched(p, q):
    return slope(p, lambda: q * q)


def has_the_other_as_target(p, q):
    return slope(p, lambda: q)


@pytest.mark.parametrize(
    "python", [product, in_a_branch, asks_for_the_other, does_not_use_the_watched, has_the_other_as_target]
)
def test_a_tensor_that_comes_in_twice_has_the_eager_gradient(x, python):
    inner, capturing = far.function(python), far.function(lambda p: python(p, x))
    inner(x + 1, x + 2), capturing(x + 1)  # The calls below find these traces.
    results = {
        "passed twice": inner(x, x),
        "second captured": capturing(x),
        "first captured": far.function(lambda q: python(x, q))(x),
        "nested, passed twice": far.function(lambda p, q: inner(p, q))(x, x),
        "nested, repeated inside": far.function(lambda p: inner(p, p))(x),
        "nested, captured outside": far.function(lambda p: inner(p, x))(x),
        "nested, captured inside": far.function(lambda p: capturing(p))(x),
    }
    expected = 1 if python is has_the_other_as_target else 6
    assert float(python(x, x)) == expected
    assert [name for name, result in results.items() if result is None or float(result) != expected] == []


def test_an_outer_tape_sees_both_uses(x):
    assert float(slope(x, lambda: far.function(product)(x, x))) == 2


def test_other_calls_keep_the_trace(x):
    runs = []
    function, y = far.function(lambda p, q, r: runs.append(1) or slope(p, lambda: p * q * r)), x + 1
    assert float(function(x, y, y)) == 16
    assert float(function(x, far.asarray(x, copy=True), y)) == 12
    assert len(runs) == 1


def test_a_graph_refuses(x):
    graph, capturing = far.function(product).trace(x, x), far.function(lambda p: product(p, x)).trace(x)
    assert (float(graph(x, x + 1)), float(capturing(x + 1))) == (4, 3)
    for call in (lambda: graph(x, x), lambda: capturing(x), lambda: far.function(lambda p, q: graph(p, q))(x, x)):
        with pytest.raises(errors.InvalidArgumentError, match="a tape inside it would take that for two tensors"):
            call()
