"""The gradient tape: what it follows, what it refuses, where it computes and what it keeps."""

import numpy as np
import pytest
from support.harness import W0, W1, eventually

import farside as far
from farside import errors
from farside.autodiff.registry import GRADIENTS, Gradient
from farside.ops.table import define

PS = "/job:ps/replica:0/task:0/device:CPU:0"

define("test.no_rule", lambda x: x, np.copy)
define("test.cube", lambda x: x, lambda x: x**3, version="tests 1")


def gradient(function, *values, traced=False):
    """`traced` is "inside" for a tape in a function, and "under" for a function under a tape."""
    function = far.function(function) if traced == "under" else function

    def differentiate(*xs):
        with far.GradientTape() as tape:
            tape.watch(xs)
            y = function(*xs)
        return tape.gradient(y, xs)

    results = (far.function(differentiate) if traced == "inside" else differentiate)(*map(far.asarray, values))
    return [result if result is None else result.tolist() for result in results]


every_way = pytest.mark.parametrize("traced", [False, "inside", "under"])


def test_sources_nest_and_one_that_is_not_used_gives_none():
    model = {"layers": [far.Variable([1.0, 2.0]), (far.Variable(3.0),)], "unused": far.Variable(0.0)}
    constant = far.asarray(5.0)
    with far.GradientTape() as tape:
        loss = far.sum(model["layers"][0] ** 2) * model["layers"][1][0] * constant + model["layers"][0][1]
    gradients, for_constant = tape.gradient(loss, [model, constant])
    assert gradients["layers"][0].tolist() == [30, 61] and float(gradients["layers"][1][0]) == 25
    assert gradients["unused"] is None and for_constant is None


def test_a_tape_gives_one_gradient_unless_it_is_persistent():
    x = far.Variable(3.0)
    with far.GradientTape(persistent=True) as kept, far.GradientTape() as once:
        y = x * x
        z = y * y
    assert [float(kept.gradient(*pair)) for pair in ((z, x), (y, x), (z, y), (x, x))] == [108, 6, 18, 1]
    assert float(kept.gradient([y, z], x, [2.0, np.float64(1)])) == 120
    once.gradient(z, x)
    with pytest.raises(RuntimeError, match="persistent=True"):
        once.gradient(z, x)


def test_a_gradient_is_for_the_value_that_was_used():
    v, shared = far.Variable([2.0]), np.array([3.0])
    x = far.asarray(shared, copy=False)
    with far.GradientTape() as tape:
        tape.watch(x)
        y = v * v * x
        v.assign([10.0])
        x += 1
        y = y + v
    assert [g.tolist() for g in tape.gradient(y, [v, x])] == [[13], [4]]


def test_logaddexp_shares_its_gradient_between_large_inputs():
    a, b = np.float32([1e8, -1e6, np.inf, -np.inf]), np.float32([1e8, -1e6 + 1, 0, 0])
    for_a, for_b = gradient(far.logaddexp, a, b)
    assert for_a == pytest.approx([0.5, 1 / (1 + np.e), 1, 0])
    assert for_b == pytest.approx([0.5, np.e / (1 + np.e), 0, 1])


def test_more_ties_than_float16_can_count_share_the_gradient():
    (shares,) = gradient(far.max, np.ones(2**17, np.float16))
    assert set(shares) == {2**-17}


def test_gradients_are_independent_tensors_of_the_sources_dtype():
    a, b = far.Variable(np.ones(2, np.float32)), far.Variable(np.ones(2, np.float32))
    with far.GradientTape() as tape:
        y = far.mean((a + b) * np.ones(2))
    for_a, for_b = tape.gradient(y, [a, b])
    for_a[0] = 7
    assert (for_a.dtype, for_a.tolist(), for_b.tolist()) == (np.float32, [7, 0.5], [0.5, 0.5])


def test_an_indexed_read_of_a_variable_has_a_dense_gradient(context):
    with far.device(PS):
        table = far.Variable(np.ones((3, 1)))
    with far.GradientTape() as tape, far.device(W0):
        y = far.sum(table[[0, 0]]) + far.sum(far.take(table, [2], axis=0) * 5)
    assert tape.gradient(y, table).tolist() == [[2], [0], [5]]


@every_way
def test_what_has_no_gradient_raises_by_name_only_if_it_is_needed(traced):
    with pytest.raises(errors.UnimplementedError, match=r"test\.no_rule has no gradient"):
        gradient(lambda x: far.execute("test.no_rule", x), 1.0, traced=traced)
    with pytest.raises(errors.UnimplementedError, match=r"linalg\.svdvals does not cover complex"):
        gradient(far.linalg.svdvals, [[1j]], traced=traced)
    assert gradient(lambda x: x * far.execute("test.no_rule", far.stop_gradient(x)), 2.0, traced=traced) == [2]
    assert gradient(lambda x, y: (far.execute("test.no_rule", x), y * 2)[1], 1.0, 1.0, traced=traced) == [None, 2]


def test_bad_arguments_are_explained():
    with far.GradientTape() as tape:
        with pytest.raises(TypeError, match="not int64"):
            tape.watch(far.asarray(1))
        with pytest.raises(TypeError, match="not ndarray"):
            tape.watch(np.ones(1))
        with pytest.raises(RuntimeError, match="recording already"), tape:
            pass
    x = far.ones(2)
    with pytest.raises(TypeError, match="real floating-point dtype, not int64"):
        tape.gradient(far.argmax(x), x)
    with pytest.raises(ValueError, match=r"has shape \(3,\)"):
        tape.gradient(x, x, np.ones(3))


@far.custom_gradient
def softplus(x, scale):
    grown = far.exp(x)
    return far.log1p(grown) * scale, lambda g: g * scale * (1 - 1 / (1 + grown))


@every_way
def test_a_custom_gradient_replaces_the_ops_own_and_can_be_differentiated(traced):
    assert gradient(lambda x: softplus(x, 3), 1000.0, traced=traced) == [3]
    inner = far.function(softplus) if traced else softplus

    def slope(x):
        with far.GradientTape() as tape:
            tape.watch(x)
            y = inner(x, 4)
        return tape.gradient(y, x)

    assert gradient(slope, 0.0, traced=traced) == [1]


@every_way
def test_a_custom_gradient_may_not_hide_a_source(traced):
    def hiding(x, w):
        return far.custom_gradient(lambda x: (x * w, lambda g: g))(x)

    with pytest.raises(errors.InvalidArgumentError, match="not one of its arguments"):
        gradient(hiding, 1.0, 2.0, traced=traced)
    assert gradient(lambda x, w: hiding(x, far.stop_gradient(w)), 1.0, 2.0, traced=traced) == [1, None]


@every_way
def test_a_custom_gradient_gets_zeros_for_a_result_that_was_not_used(traced):
    both = far.custom_gradient(lambda x: ((x, x), lambda first, second: first * 2 + second * 3))
    assert gradient(lambda x: both(x)[1], 1.0, traced=traced) == [3]


@every_way
def test_a_custom_gradient_may_update_a_variable(traced):
    seen = far.Variable(0.0)
    logged = far.custom_gradient(lambda x: (x, lambda g: (seen.assign_add(g), g)[1]))
    assert gradient(lambda x: logged(x) * 3, 1.0, traced=traced) == [3] and float(seen) == 3


def test_a_registered_rule_is_used_and_checked():
    register = far.register_gradient("test.cube")
    register(lambda op, g: g * 3 * op.inputs[0] ** 2)
    assert gradient(lambda x: far.execute("test.cube", x), [1.0, 2.0]) == [[3, 12]]
    for rule, complaint in ((lambda op, g: [g, g], "gave 2 values"), (lambda op, g: g[0], r"has shape \(\)")):
        register(rule)
        with pytest.raises(errors.InvalidArgumentError, match=complaint):
            gradient(lambda x: far.execute("test.cube", x), [1.0, 2.0])
    with pytest.raises(errors.AlreadyExistsError):
        far.register_gradient("sin")(rule)


def test_the_rule_gets_none_for_outputs_that_were_not_used(monkeypatch):
    seen = []
    spy = Gradient(lambda op, *gradients: seen.extend(gradients) or [None] * 3)
    monkeypatch.setitem(GRADIENTS, "nn.fused_batch_norm", spy)
    gradient(lambda x: far.nn.fused_batch_norm(x, x[0], x[1]).variance, np.eye(2))
    assert [g is None for g in seen] == [True, True, False, True, True]


@pytest.mark.parametrize("traced", [False, True])
def test_each_backward_op_runs_where_its_forward_op_ran(context, traced):
    with far.device(PS):
        first, second = (far.Variable(far.full((300, 300), 0.001)) for _ in range(2))
    x = far.ones((400, 300), device=W0)

    def model(x):
        with far.device(W0):
            hidden = far.tanh(x @ first)
        with far.device(W1):
            return far.sum(hidden @ second)

    before = context.traffic()
    with far.GradientTape() as tape:
        loss = (far.function(model) if traced else model)(x)
    with far.device(PS), far.placement_policy("explicit"):
        gradients = tape.gradient(loss, [first, second])
    far.wait()
    after = context.traffic()
    assert after.bytes_sent + after.bytes_received - before.bytes_sent - before.bytes_received < 20_000
    assert [str(g.device) for g in gradients] == [W0, W1]
    np.testing.assert_allclose(gradients[1].numpy(), 400 * np.tanh(0.3))


def test_an_explicit_copy_sends_its_gradient_back(context):
    x = far.ones(2, device=W0)
    with far.GradientTape() as tape:
        tape.watch(x)
        y = x.to_device(W1) * 3
    result = tape.gradient(y, x)
    assert (str(result.device), result.tolist()) == (W0, [3, 3])


def test_a_tape_keeps_only_what_rules_read_and_frees_it_as_it_goes(context):
    size, held = 1 << 20, []

    def megabytes():
        far.wait()
        return context.worker_status(W0).live_bytes // size

    @far.custom_gradient
    def probe(x):
        return x, lambda g: held.append(megabytes()) or g

    y = x = far.ones(size // 8, device=W0)
    start = megabytes()
    with far.GradientTape() as tape:
        tape.watch(x)
        for step in range(20):
            y = far.tanh((probe(y) if step in (0, 10) else y) + 1 - 1)
    assert megabytes() - start <= 21
    result = tape.gradient(y, x)
    assert held[0] - start <= 15 and held[1] - start <= 5
    del y, result
    eventually(lambda: megabytes() == start, "the tape's tensors to be freed")
