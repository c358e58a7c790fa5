"""Plug-ins and files together with variables, the tape, traced functions and parallel devices."""

import numpy as np
import pytest
from support.harness import W0, W1

import farside as far
from farside import errors

pytestmark = pytest.mark.usefixtures("workers")


def cube(x):
    return far.execute("sample.cube", x, scale=2.0)


def slope(function, x):
    with far.GradientTape() as tape:
        tape.watch(x)
        total = far.sum(function(x))
    return tape.gradient(total, x)


def test_an_attribute_may_be_called_self():
    assert far.execute("sample.echo", self=1, device=W0).numpy().tobytes() == b"[('self', 1)]"


def test_a_plugins_gradient_has_a_gradient():
    x = far.asarray([1.0, -2.0], device=W0)
    assert slope(cube, x).tolist() == [6, 24]
    assert slope(lambda x: slope(cube, x), x).tolist() == [12, -24]
    assert slope(lambda x: far.execute("sample.split", x)[0], x).tolist() == [1, -1]


def test_an_op_without_a_gradient_says_how_to_give_it_one():
    with pytest.raises(errors.FarsideError, match=r"sample\.scratch.*register_gradient"):
        slope(lambda x: far.execute("sample.scratch", x), far.ones(3, device=W0))


def test_a_plugin_op_in_a_traced_function():
    traced = far.function(lambda x: far.execute("sample.positives", cube(x)) + 1)
    x = far.asarray([1.0, -2.0, 3.0], device=W0)
    assert traced(x).tolist() == [3, 55]
    graph = far.Graph.from_bytes(traced.trace(far.TensorSpec((None,), far.float64)).to_bytes())
    assert graph(x[:2]).tolist() == [3]
    assert slope(far.function(cube), x).tolist() == [6, 24, 54]
    assert far.function(lambda x: slope(cube, x))(x).tolist() == [6, 24, 54]


@pytest.mark.parametrize(("how", "complaint"), [("raise", "in _deep_inside"), ("shape", "its rule promised")])
def test_a_kernel_is_held_to_account_in_a_traced_function(how, complaint):
    traced = far.function(lambda x: far.execute("sample.misbehave", x, how=how) + 1)
    with pytest.raises(errors.FarsideError, match=complaint) as caught:
        traced(far.ones(3, device=W0)).wait()
    assert caught.value.op == "sample.misbehave"
    far.clear_error()


def test_a_traced_function_is_refused_at_the_call_by_a_worker_without_its_plugin(cluster):
    with far.connect(cluster):
        with pytest.raises(errors.UnimplementedError, match="--plugin"):
            far.function(cube)(far.ones(3, device=W0))
        assert far.clear_error() is None


def test_a_plugin_op_on_a_parallel_device():
    with far.ParallelDevice([W0, W1]) as both:
        x = both.pack([np.array([1.0]), np.array([2.0])])
        results = [cube(x), slope(cube, x), far.function(cube)(x)]
    assert [[part.item() for part in both.unpack(result)] for result in results] == [[2, 16], [6, 24], [2, 16]]


def test_variables_are_saved_in_order_with_their_updates(data):
    state = {"a": far.Variable(far.zeros(2, device=W0)), "b": far.Variable(far.zeros(2, device=W1))}
    for _ in range(100):
        state["a"].assign_add(1.0)
        state["b"].assign_sub(state["a"])
    with far.GradientTape():
        far.save("state", state)
    state["a"].assign(0.0)
    for name, value in far.load("state", device={name: v.device for name, v in state.items()}).items():
        state[name].assign(value)
    assert (state["a"].tolist(), state["b"].tolist()) == ([100, 100], [-5050, -5050])


def test_what_has_no_one_value_is_not_saved(data):
    both = far.ParallelDevice([W0, W1])
    x = both.pack([np.ones(1), np.zeros(2)])
    with pytest.raises(errors.InvalidArgumentError, match="unpack"):
        far.save("state", {"x": x})
    with pytest.raises(errors.InvalidArgumentError, match="traced"):
        far.function(lambda x: far.save("state", {"x": x}))(far.ones(1, device=W0))
    assert not list(data.iterdir())
    with both:
        far.save("state", dict(zip("ab", both.unpack(x), strict=True)))
        assert far.load("state")["a"].device is both
        with pytest.raises(errors.InvalidArgumentError, match="device="):
            far.files.listdir()
        assert far.load("state", device=W1)["a"].item() == 1


def test_a_traced_function_captures_what_it_loads(data):
    np.save(data / "table.npy", np.arange(3.0))
    traced = far.function(lambda x: x + far.load("table.npy", device=W0))
    assert traced(far.ones(3, device=W0)).tolist() == [1, 2, 3]
