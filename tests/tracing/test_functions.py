"""Traced functions: when they trace, what they capture, where they run and how they fail."""

import collections
import gc
import sys
import warnings
import weakref

import numpy as np
import pytest
from support.gated_ops import Gate
from support.harness import W0, W1, eventually

import farside as far
from farside import errors
from farside.tracing.function import MAX_TRACES

PS = "/job:ps/replica:0/task:0/device:CPU:0"
CLIENT = "/job:localhost/replica:0/task:0/device:CPU:0"


def variable(value, device, **options):
    with far.device(device):
        return far.Variable(value, **options)


def ops_executed(context, action):
    def counts():
        far.wait()
        return np.array([context.worker_status(task).ops_executed for task in (W0, W1, PS)])

    before = counts()
    action()
    return (counts() - before).tolist()


def test_a_trace_is_keyed_by_shapes_dtypes_devices_and_python_arguments(context):
    traces = []

    @far.function
    def scaled(x, factor=1):
        traces.append(factor)
        return x * factor

    x = far.ones(2, device=W0)
    calls = [(x,), (x[:1],), (x.astype("float32"),), (x.to_device(W1),), (x, 1), (x, 1.0), (x, 0.0), (x, -0.0)]
    with pytest.warns(UserWarning, match="scaled keeps being retraced") as caught:
        results = [scaled(*arguments) for arguments in calls * 2]
    assert len(traces) == len(calls) and [warning.filename for warning in caught] == [__file__]
    assert str(results[3].device) == W1 and np.signbit(results[-1].numpy()).all()
    with far.device(W1):
        assert str(scaled(x).device) == W1
    assert [scaled(x, np.float64(n)).tolist() for n in (2, 3)] == [[2, 2], [3, 3]] and len(traces) == len(calls) + 2
    with pytest.raises(TypeError, match="set is not"):
        scaled(x, {1})


def test_the_cache_is_bounded_and_keeps_what_is_in_use():
    traces = collections.Counter()
    function = far.function(lambda n: traces.update([n]))
    with warnings.catch_warnings(action="ignore"):
        for n in [*range(1, 2 * MAX_TRACES), 1]:
            function(0)
            function(n)
    assert (traces[0], traces[1], len(function._traces)) == (1, 2, MAX_TRACES)


def test_arguments_and_results_nest(context):
    Pair = collections.namedtuple("Pair", "low high")

    @far.function
    def swap(pair, *, extra):
        return {"pair": Pair(pair.high, pair.low + extra["by"][0]), "note": [None, "text", 3], "made": np.ones(1)}

    result = swap(Pair(far.asarray(1.0, device=W0), far.asarray(2.0, device=W1)), extra={"by": [np.array(10.0)]})
    assert (float(result["pair"].low), float(result["pair"].high), str(result["pair"].low.device)) == (2, 11, W1)
    assert result["note"] == [None, "text", 3] and result["made"].tolist() == [1]


@pytest.mark.parametrize("device", [CLIENT, W0])
def test_tensors_are_frozen_and_variables_live(context, device):
    small, large = np.ones(1), np.ones(10_000)
    tensor, v = far.ones(2, device=device), variable(1.0, device)
    view = tensor[:1]
    tensor += 0
    function = far.function(lambda: far.sum(view * small * large) + v.assign_add(1))
    assert float(function()) == 10_002
    small[:], large[:], tensor[:] = 0, 0, 5
    assert (float(function()), float(v), view.tolist()) == (10_003, 3, [5])


def test_variables_can_be_arguments(context):
    traces = []
    bump = far.function(lambda v, w: traces.append(1) or v.assign_add(1) + w)
    a, b = variable(0.0, W0), variable(10.0, W0)
    assert [float(bump(*pair)) for pair in ((a, b), (b, a))] == [11, 12] and len(traces) == 1
    assert float(bump(a, a)) == 4


def test_a_change_in_place_reaches_an_argument_and_is_refused_for_a_capture(context):
    @far.function
    def clear(x):
        x[0] = 0

    whole, array = far.ones((2, 2), device=W0), np.ones(2)
    clear(whole[1])
    clear(array)
    assert (whole.tolist(), array.tolist()) == ([[1, 1], [0, 1]], [0, 1])
    clear(whole)
    with pytest.raises(errors.FailedPreconditionError, match="make that tensor a Variable"):
        far.function(lambda: clear(whole))()
    assert whole.tolist() == [[0, 0], [0, 1]]


def test_random_streams_advance_as_they_do_eagerly(context):
    def drawer(rng):
        inner = lambda: rng.integers(0, 1000, 2, device=W0)  # noqa: E731
        return inner, lambda inner: [rng.normal(size=2, device=W0), inner(), far.random.default_rng(1).random(2)]

    inner, eager = drawer(far.random.default_rng(0))
    expected = [[x.tolist() for x in eager(inner)] for _ in range(3)]
    inner, traced = map(far.function, drawer(far.random.default_rng(0)))
    assert [[x.tolist() for x in traced(inner)] for _ in range(3)] == expected and expected[0][:2] != expected[1][:2]


def test_a_stream_that_is_made_inside_and_kept_advances():
    kept = []
    draw = far.function(lambda: (kept.append(far.random.default_rng(0)), kept[0].random())[1])
    assert float(draw()) != float(draw())


def test_a_call_is_one_op_on_each_device_also_nested_and_under_a_tape(context):
    w, x = variable(np.eye(2), PS), far.ones(2, device=W0)
    layer = far.function(lambda x: far.tanh(x @ w))

    @far.function
    def model(x):
        with far.device(W0):
            hidden = layer(layer(x))
        with far.device(W1):
            return far.sum(layer(hidden))

    def differentiate():
        with far.GradientTape() as tape:
            y = model(x)
        return tape.gradient(y, w)

    assert ops_executed(context, lambda: [model(x) for _ in range(5)]) == [5, 5, 5]
    assert ops_executed(context, differentiate) == [2, 3, 1]  # W1 also makes the 1 that the gradient starts from
    assert float(model(x)) == pytest.approx(2 * np.tanh(np.tanh(np.tanh(1))))
    before = context.traffic().bytes_sent
    for _ in range(100):
        model(x)
    far.wait()
    assert context.traffic().bytes_sent - before < 100 * 300


def test_values_pass_back_and_forth_between_workers_and_the_client(context):
    count = variable(0.0, CLIENT)

    @far.function
    def relay(x):
        for device in (W0, W1, W0, CLIENT, PS, W1, CLIENT):
            x = x[x > 1].to_device(device) + count.assign_add(1)
        return x

    assert [relay(far.asarray([1.0, 2.0])).tolist() for _ in range(2)] == [[30], [79]]


def test_the_placement_policy_applies_to_each_op(context):
    x = far.ones(2, device=W0)
    with far.placement_policy("explicit"):
        assert far.function(lambda x: x.to_device(W1) + np.ones(10_000)[:, None])(x).numpy().sum() == 40_000
        with pytest.raises(errors.InvalidArgumentError, match="forbids copying"):
            far.function(lambda x: x.to_device(W1) + x)(x)


@pytest.mark.parametrize("first, second", [(CLIENT, CLIENT), (W0, W0), (W0, PS)])
def test_a_failure_names_the_inner_op_and_keeps_earlier_writes(context, first, second):
    before, after = variable(0.0, first), variable(0.0, second, shared_name="after")

    @far.function
    def pick(x, position):
        before.assign_add(1)
        after.assign_add(far.take(x, position))

    x = far.ones(2, device=first)
    with pytest.raises(errors.OutOfRangeError) as caught:
        pick(x, np.int64(2))
        far.wait()
    line = pick.__wrapped__.__code__.co_firstlineno + 3
    assert (caught.value.op, caught.value.device, caught.value.call_site) == ("take", first, f"{__file__}:{line}")
    report = far.clear_error()
    assert first == CLIENT or (after.name in [v.name for v in report.missed_updates] and not report.other_errors)
    pick(x, np.int64(1))
    assert (float(before), float(after)) == (2, 1)


def test_misuse_of_a_traced_value_says_what_to_write(context):
    x, leaked = far.ones((), device=W0), []
    for misuse in (lambda x: 1 if x > 0 else 2, float, np.asarray, lambda x: x.numpy()):
        with pytest.raises(TypeError, match=r"farside\.cond.*farside\.while_loop"):
            far.function(misuse)(x)
    with pytest.raises(errors.FailedPreconditionError, match="make the variable outside"):
        far.function(far.Variable)(x)
    assert "is being traced" in far.function(repr)(far.ones(5000, device=W0))
    line = sys._getframe().f_lineno + 1
    far.function(lambda x: leaked.append(x + 1))(x)
    (escaped,) = leaked
    for use in (lambda y: y + x, lambda y: x * y, float, lambda y: y.to_device(W1), far.function(abs), far.Variable):
        with pytest.raises(errors.FailedPreconditionError, match=f"made at {__file__}:{line}.*return it"):
            use(escaped)
    assert "escaped" in repr(escaped) and far.clear_error() is None


def test_a_method_has_traces_for_each_instance_and_does_not_keep_it_alive():
    class Model:
        def __init__(self, value):
            self.weight = far.Variable(value)

        @far.function
        def __call__(self, x):
            return self.weight * x

    model = Model(2.0)
    assert [float(each(far.asarray(3.0))) for each in (model, Model(5.0), Model(7.0), model)] == [6, 15, 21, 6]
    assert model.__call__.trace(far.TensorSpec((None,), "float64"))([1.0]).tolist() == [2]
    weight = weakref.ref(model.weight._resource.array)
    del model
    gc.collect()
    assert weight() is None


def test_the_loss_of_a_worker_ends_the_other_parts_wait_and_a_restart_registers_again(fleet, tmp_path):
    first, second = fleet.workers(2)
    context = fleet.connect(first, second, heartbeat_timeout=2)
    traces = []
    double = far.function(lambda x: traces.append(1) or x * 2)
    assert double(far.ones(1, device=W0)).tolist() == [2]

    total, gate = variable(0.0, W1, shared_name="total"), Gate(tmp_path)
    far.function(lambda x: total.assign_add(gate(x)))(far.ones((), device=W0))
    gate.wait_until_entered()
    first.kill()
    report = far.clear_error(timeout=30)
    assert isinstance(report.error, errors.UnavailableError) and [v.name for v in report.missed_updates] == ["total"]
    assert float(total) == 0
    first.restart()

    def works():
        try:
            return context.check_alive(W0) and double(far.ones(1, device=W0)).tolist() == [2]
        except errors.UnavailableError:
            far.clear_error()

    eventually(works, "the worker to rejoin")
    assert len(traces) == 1


def test_intermediates_are_freed_at_last_use_and_count_against_the_limit(fleet):
    fleet.connect(fleet.worker("--memory-limit", "40MiB"))
    v = variable(far.zeros(1 << 19, device=W0), W0)

    @far.function
    def chain(x, keep):
        terms = [x]
        for _ in range(30):
            terms.append(far.cos(terms[-1]))
        return far.sum(sum(reversed(terms)) if keep else terms[-1])

    x = far.ones(1 << 19, device=W0)
    assert float(chain(x, False)) > 0

    def body(i):
        snapshot = far.asarray(v)
        v.assign_add(1)
        return i + 1 + 0 * snapshot[0]

    assert float(far.while_loop(lambda i: i < 30, body, 0.0)) == 30
    with pytest.raises(errors.ResourceExhaustedError):
        chain(x, True).wait()
    far.clear_error()


def test_training_keeps_the_workers_memory_flat(context):
    w, x = variable(np.ones((3, 2)), W0), far.ones((4, 3), device=W0)

    def step(x):
        with far.GradientTape() as tape:
            loss = far.mean(far.tanh(x @ w) ** 2)
        w.assign_sub(0.1 * tape.gradient(loss, w))

    for run in (step, far.function(step)):
        live = []
        for _ in range(2):
            for _ in range(300):
                run(x)
            far.wait()
            live.append(context.worker_status(W0).live_tensors)
        assert live[0] == live[1] < 5


def test_a_function_runs_on_a_parallel_device(context):
    both = far.ParallelDevice([W0, W1])
    with both:
        w = far.Variable(np.ones(1))
    shared = variable(2.0, PS)

    def step(x, factor):
        with far.GradientTape() as tape:
            loss = far.sum(x * w) * factor
        w.assign_sub(far.all_reduce(tape.gradient(loss, w)))

    even, uneven = both.split(np.arange(4.0)), both.split(np.arange(3.0))
    step = far.function(step)
    step(even, 1)
    assert ops_executed(context, lambda: step(even, 1)) == [1, 1, 0]
    step(uneven, 1)
    step(even, shared)
    assert [part.tolist() for part in both.unpack(w)] == [[1 - 6 - 6 - 3 - 12]] * 2

    with far.GradientTape() as tape:
        total = far.function(lambda x: sum(both.unpack(far.sum(both.split(x) * shared))))(far.arange(4.0, device=PS))
    assert (float(total), float(tape.gradient(total, shared))) == (12, 6)
    chosen = far.cond(both.device_ids == 0, lambda: even + 10, lambda: -even)
    assert [part.tolist() for part in both.unpack(chosen)] == [[10, 11], [-2, -3]]


def test_a_variable_that_comes_in_two_ways_is_one_variable():
    v, other = far.Variable(3.0), far.Variable(5.0)

    def slope(function, source):
        with far.GradientTape() as tape:
            y = function()
        gradient = tape.gradient(y, source)
        return far.asarray(-1.0) if gradient is None else gradient

    for python in (
        lambda a, b: slope(lambda: a * b, a),
        lambda a, b: slope(lambda: a * v, v),
        lambda a, b: slope(lambda: a * b, v),
        lambda a, b: far.cond(a > 0, lambda: [v.assign(7.0), a * 1, v.assign(3.0)][1], lambda: a * 1),
    ):
        traced = far.function(python)
        for function in (traced, far.function(lambda a, b, traced=traced: traced(a, b))):
            for pair in ((other, v), (v, other), (v, v), (other, v)):
                assert float(function(*pair)) == float(python(*pair))


def test_a_tensor_that_is_changed_cannot_be_given_twice():
    @far.function
    def bump(a, b):
        a += 1
        b += 1

    x = far.zeros(())
    with pytest.raises(errors.InvalidArgumentError, match="given twice"):
        bump(x, x)
    assert float(x) == 0


def test_a_tape_follows_a_constant_into_branches_and_functions():
    @far.function
    def slope():
        x = far.asarray(3.0)
        with far.GradientTape() as tape:
            tape.watch(x)
            y = x + far.cond(x > 0, lambda: x * x, lambda: x) + far.function(lambda: x**3)()
        return tape.gradient(y, x)

    assert float(slope()) == 1 + 6 + 27


def test_a_tape_follows_a_captured_tensor_that_shares_an_arrays_memory():
    x = far.asarray(np.array([3.0]), copy=False)
    with far.GradientTape() as tape:
        tape.watch(x)
        y = x + far.function(lambda: x * x)()
    assert tape.gradient(y, x).tolist() == [7]
