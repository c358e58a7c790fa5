"""Traced functions and Python's own values: which of them share a trace, and the warnings when they change."""

import collections
import contextlib
import dataclasses
import functools
import gc
import logging
import sys
import types
import warnings
import weakref
from decimal import Decimal
from fractions import Fraction

import numpy as np
import pytest

import farside as far

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

SCALE = 2
Pair = collections.namedtuple("Pair", "first second")


@dataclasses.dataclass(frozen=True)
class Frozen:
    value: object

    @functools.cached_property
    def text(self):
        return repr(self.value)


class Slotted:
    __slots__ = ("value",)

    def __init__(self, value):
        self.value = value

    def __eq__(self, other):
        return self.value == other.value

    def __hash__(self):
        return 0

    def __repr__(self):
        return f"Slotted({self.value!r})"


class Layer:
    def __init__(self):
        self.rate = 1

    def __call__(self, x):
        return x * self.rate


class Model:
    training = True

    def __init__(self):
        self.layer, self.layers, self.options = Layer(), [Layer()], {"gain": 1, "steps": 0}
        self.config = types.SimpleNamespace(shift=0, steps=0)
        self.weight, self.bias, self.extras = far.Variable(1.0), far.zeros(()), [far.zeros(())]
        self.steps = self.traces = 0
        self.history, self.layer.parent = [], self

    @property
    def gain(self):
        return self.options["gain"] * self.options.get("boost", 1)

    @far.function
    def __call__(self, x):
        self.traces += 1
        self.history.append(self.traces)
        if not self.training:
            return x * self.steps
        for layer in self.layers:
            x = layer(x)
        return x * self.weight * self.layer.rate * self.gain + self.config.shift + self.bias + sum(self.extras)


@contextlib.contextmanager
def one_warning(text):
    with warnings.catch_warnings(record=True, action="always") as caught:
        yield
    assert [(text in str(w.message), w.filename) for w in caught] == [(True, __file__)], [w.message for w in caught]


EQUALS = [(1, 1.0), (1, True), (0.0, -0.0), (0j, -0j), (Decimal("1.0"), Decimal("1.00")), (Fraction(1, 2), 0.5)]
HOLDERS = [
    lambda x: x,
    Frozen,
    Slotted,
    lambda x: Slotted([x]),
    lambda x: Frozen(Pair(Frozen((x,)), None)),
    lambda x: frozenset([x]),
    lambda x: [{x: "value"}],
    lambda x: {(x, "key"): 1},
    lambda x: slice(x, None),
]


@pytest.mark.parametrize("holder", HOLDERS)
def test_values_that_are_equal_but_differ_have_traces_of_their_own(holder):
    for pair in [*EQUALS, (range(0), range(2, 2)), (range(0, 3, 2), range(0, 4, 2))]:
        traces = []
        function = far.function(lambda x, traces=traces: traces.append(1) or repr(x))
        assert [function(holder(x)) for x in pair * 2] == [repr(holder(x)) for x in pair * 2] and len(traces) == 2


def test_fields_decide_the_dtype_and_sign_of_a_result():
    scale = far.function(lambda x, c: x * c.value if c.text else None)
    x, two = far.ones((), dtype="int8"), Frozen(2)
    assert [scale(x, c).dtype for c in (two, Frozen(2.0), two, Frozen(np.int16(2)))] == ["i1", "f8", "i1", "i2"]
    assert len(scale._traces) == 3
    sign = far.function(lambda number: far.signbit(number))
    assert [bool(sign(float(text))) for text in ("nan", "-nan", "nan")] == [False, True, False]


def test_an_argument_keeps_its_trace_while_fields_that_equality_ignores_change():
    scale, config = far.function(lambda x, c: x * c.value), Frozen(2)
    history = vars(config)["history"] = []
    for _ in range(3):
        history.append(float(scale(far.ones(()), config)))
    assert history == [2, 2, 2] and len(scale._traces) == 1


def test_any_hashable_value_can_be_an_argument():
    web = [Frozen(n) for n in range(200)]
    for node in web:
        vars(node)["neighbours"] = web
    spec = far.TensorSpec((2,), "int8")
    values = [web[0], spec, spec.dtype, far.ones(()).device, Frozen, Layer().__call__, len, int | None, ...]
    for value in values:
        function = far.function(lambda x: 1)
        assert (function(value), function(value), len(function._traces)) == (1, 1, 1)


def test_a_graph_warns_of_an_argument_that_is_only_equal():
    graph = far.function(lambda x, n: x * n).trace(far.ones(()), 2)
    with one_warning("traced with 2, not 2.0"):
        assert float(graph(far.ones(()), 2.0)) == 2


@pytest.mark.parametrize(
    "name, change",
    [
        ("self.training", lambda model: setattr(model, "training", False)),
        ("self.layer.rate", lambda model: setattr(model.layer, "rate", 1.0)),
        ("self.layer.rate", lambda model: setattr(model, "layer", None)),
        ("self.rate", lambda model: setattr(model.layers[0], "rate", 2)),
        ("self.layers", lambda model: model.layers.append(Layer())),
        ("self.options['gain']", lambda model: model.options.update(gain=2)),
        ("self.options['boost']", lambda model: model.options.update(boost=2)),
        ("self.config.shift", lambda model: delattr(model.config, "shift")),
        ("self.weight", lambda model: setattr(model, "weight", far.Variable(2.0))),
        ("self.bias", lambda model: setattr(model, "bias", model.bias + 1)),
        ("self.bias", lambda model: model.bias.__iadd__(1)),
        ("self.extras", lambda model: model.extras.__setitem__(0, far.ones(()))),
    ],
)
def test_a_change_to_what_a_method_read_warns_once(name, change):
    model, inputs = Model(), [far.ones(1), far.ones(2)]
    outer = far.function(lambda x: model(x))
    assert [model(x).tolist() for x in inputs] == [[1], [1, 1]] and outer(inputs[0]).tolist() == [1]
    change(model)
    with one_warning(f"{name} has changed since __call__ was traced"):
        assert [model(x).tolist() for x in inputs * 2] == [[1], [1, 1]] * 2
    with one_warning(f"{name} has changed since <lambda> was traced"):
        outer(inputs[0])


def test_globals_cells_and_argument_objects_are_watched(monkeypatch):
    offset, layer, x = 1, Layer(), far.ones(())

    def helper(x):
        return x + offset

    function = far.function(lambda x, layer: helper(x) * SCALE * layer.rate)
    assert float(function(x, layer)) == 4
    offset = 2
    with one_warning("offset has changed"):
        function(x, layer)
    monkeypatch.setitem(globals(), "SCALE", 3)
    with one_warning("SCALE has changed"):
        function(x, layer)
    layer.rate = 5
    with one_warning("layer.rate has changed"):
        assert float(function(x, layer)) == 4


def test_an_ordinary_training_loop_gets_no_warning():
    model, layer = Model(), Layer()
    inner = far.function(layer)

    @far.function
    def with_rate(x):
        layer.rate = 2
        y = inner(x)
        layer.rate = 1
        return y

    for step in range(6):
        assert model(far.ones(1 + step % 2))[0] == 1 + step and with_rate(far.ones(())) == 2
        model.steps += 1
        model.options["steps"] += 1
        model.config = types.SimpleNamespace(shift=0, steps=step)
        model.weight += 1
        model.history.clear()
        layer.rate = step
    assert model.traces == 2


def rebind(state):
    state["w"] = state["w"] + 1


def rebind_attribute(state):
    state.rate = state.rate * 0.5


@pytest.mark.parametrize(
    "name, python, make",
    [
        ("argument 0['w']", rebind, lambda: {"w": far.ones(())}),
        ("argument 0['a'][0]", lambda state: state["a"].reverse(), lambda: {"a": [far.ones(()), far.ones(())]}),
        ("argument 0[0][0]", lambda state: state.__setitem__(0, [-state[0][0]]), lambda: [[far.ones(2)]]),
        ("argument 0[1]", lambda state: state.append(2), lambda: [1]),
        ("argument 0['w']", lambda state: state.pop("w"), lambda: {"w": far.ones(())}),
        ("state.rate", rebind_attribute, Layer),
    ],
)
def test_rebinding_in_an_argument_warns_once(name, python, make):
    function = far.function(python)
    with one_warning(f"sets or deletes {name}, but"):
        function(make())
        function(make())


def test_writing_into_an_entry_is_no_rebinding_but_a_new_tensor_on_self_is():
    @far.function
    def step(state):
        state["w"] += 1

    state = {"w": far.ones(())}
    step(state)
    assert float(state["w"]) == 2

    class Stateful(Layer):
        @far.function
        def step(self, x):
            self.rate = self.rate * x

    with one_warning("sets or deletes self.rate"):
        Stateful().step(far.ones(()))


def test_watching_keeps_no_instance_alive_and_leaves_a_debugger_its_hook():
    def debugger(frame, event, argument):
        events.append(frame.f_code.co_name)

    model, events, previous = Model(), [], sys.gettrace()
    sys.settrace(debugger)
    try:
        model(far.ones(()))
        assert sys.gettrace() is debugger and "gain" in events and sys.getprofile() is None
    finally:
        sys.settrace(previous)
    model.training = False
    with one_warning("self.training has changed"):
        model(far.ones(()))
    model.training = True
    model(far.ones(1))
    reference = weakref.ref(model)
    del model
    gc.collect()
    assert reference() is None and sys.gettrace() is previous


def test_a_long_python_loop_is_followed_only_at_first():
    rates = list(range(3000))

    @far.function
    def function(x):
        total = 0
        for n in range(3000):
            total += rates[n]
        return x + total * SCALE

    assert float(function(far.ones(()))) == 1 + 2999 * 3000
    (entry,) = function._traces.values()
    assert len(entry.watches) < 1010 and "SCALE" in [watch.name for watch in entry.watches]


def test_scratch_state_and_arguments_that_are_returned_get_no_warning():
    @far.function
    def step(params, layer):
        total = 0

        def add(x):
            nonlocal total
            total = total + x

        if not layer.built:
            layer.built, layer.shape = True, params["w"].shape
        layer.input = params["w"]
        add(layer.input)
        params["w"] = params["w"] + total
        return params, total

    params, layer = {"w": far.ones(())}, Layer()
    layer.built = False
    for _ in range(3):
        params, total = step(params, layer)
    assert (float(params["w"]), float(total)) == (8, 4)


def test_what_is_only_printed_or_logged_is_not_watched():
    layer, log, step = Layer(), logging.getLogger(__name__), 0

    @far.function
    def function(x):
        print("tracing at", step, layer.rate)
        log.debug(f"tracing at {step}")
        return layer(x)

    for step in range(2):
        assert float(function(far.asarray(step))) == step
    layer.rate = 2
    with one_warning("self.rate has changed"):
        function(far.asarray(0))
