"""The protocol of `register_device`."""

import ast
import inspect
import itertools

import numpy as np
import pytest
from support.components import lists
from support.harness import W0, W1

import farside as far
from farside.errors import AlreadyExistsError, DTypeError, InvalidArgumentError, OutOfRangeError

NUMBERS = itertools.count()


class Recorder:
    def __init__(self, target):
        self.target, self.log = target, []

    def execute(self, op, inputs):
        self.log.append(op.name)
        return op.run(inputs, [self.target])

    def copy_on(self, tensor):
        self.log.append("on")
        return [tensor]

    def copy_off(self, parts):
        self.log.append("off")
        return parts[0]


def register(device, **options):
    return far.register_device(f"/device:TEST:{next(NUMBERS)}", device, **options)


@pytest.mark.parametrize("target", [W1, "/job:localhost"])
def test_a_device_sees_its_ops_and_copies(context, target):
    recorder, plain = Recorder(target), far.ones(2, device=W0)
    with register(recorder) as device:
        x = far.arange(2.0)
    y = x + plain
    with far.device(W0):
        z = -y
    assert (y.device, z.device) == (device, plain.device)
    assert recorder.log == ["arange", "on", "add", "off"]
    plain += y
    y += y
    assert (y.tolist(), z.tolist(), plain.tolist(), y.to_device(W0).tolist()) == ([2, 4], [-1, -2], [2, 3], [2, 4])
    assert plain.device is z.device


def test_it_can_be_named_in_short_or_in_full():
    full = str(far.register_device("/device:NAMED:0", Recorder("/job:localhost")))
    assert full == "/job:localhost/replica:0/task:0/device:NAMED:0"
    with far.device("/device:NAMED:0"):
        assert far.ones(1).device is far.ones(1, device=full).device
    with pytest.raises(AlreadyExistsError):
        far.register_device(full, Recorder("/job:localhost"))


def test_a_device_may_run_ops_by_name_or_change_them():
    class Halves(Recorder):
        def execute(self, op, inputs):
            result = far.execute(op.name, *[part for (part,) in inputs], **op.attrs)
            return [[result.astype(far.float16).astype(result.dtype)]]

    with register(Halves("/job:localhost")):
        assert float(far.sum(far.asarray([[1 / 3]]), axis=0)[0]) == float(np.float16(1 / 3))


def test_variables_and_failures(context):
    with register(Recorder(W1)):
        v = far.Variable([1, 2]).assign_add(1)
        v.scatter_add([5], [1])
    report = far.clear_error()
    assert isinstance(report.error, OutOfRangeError)
    assert report.error.device == W1
    assert [variable is v for variable in report.missed_updates] == [True]
    assert v.tolist() == [2, 3]


def test_custom_and_parallel_devices_stack_either_way(context):
    recorder = Recorder(W1)
    outer = far.ParallelDevice([W0, register(recorder)])
    assert lists(far.all_reduce(far.exp(outer.pack([0.0, 0.0])))) == [2, 2]
    assert "exp" in recorder.log

    inner = far.ParallelDevice([W0, W1])
    with register(Recorder(inner)):
        x = inner.device_ids * 1
        y = far.ones(()) * 2
    assert lists(y.to_device(inner) + x.to_device(inner)) == [2, 3]


def test_mistakes_are_explained():
    class Careless(Recorder):
        def execute(self, op, inputs):
            return {"ones": None, "zeros": [far.zeros(1)]}.get(op.name, []) if not inputs else op.run(inputs, [])

    device = register(Careless("/job:localhost"))
    for error, words, mistake in [
        (DTypeError, "lacks execute, copy_on, copy_off", lambda: register(object())),
        (DTypeError, "lacks execute", lambda: far.CustomDevice("/device:BARE:0")),
        (InvalidArgumentError, "devices=", lambda: device.pack([1])),
        (DTypeError, "instance", lambda: register(Recorder)),
        (InvalidArgumentError, "type of its own", lambda: far.register_device("/cpu:3", Recorder(W0))),
        (InvalidArgumentError, "type of its own", lambda: far.register_device("/job:worker", Recorder(W0))),
        (DTypeError, "parts of each output", lambda: far.ones(1, device=device)),
        (DTypeError, "list of tensors", lambda: far.zeros(1, device=device)),
        (InvalidArgumentError, "one part of each input", lambda: far.asarray(1, device=device)),
    ]:
        with pytest.raises(error, match=words):
            mistake()


def test_the_protocol_is_enough_for_a_parallel_device(context):
    class Mirror(Recorder):
        def execute(self, op, inputs):
            self.log.append(op.name)
            return op.run(inputs, [W0, W1])

        def copy_on(self, tensor):
            return [tensor, tensor]

    mirror = Mirror(None)
    with register(mirror, devices=[W0, W1]) as device:
        w, x = far.Variable(1.0), device.pack([[1.0], [2.0, 3.0]])

        @far.function
        def step():
            with far.GradientTape() as tape:
                loss = far.sum(w * x)
            w.assign_sub(far.all_reduce(tape.gradient(loss, w)))

        mirror.log.clear()
        step()
        assert mirror.log == ["function"]
        assert (lists(w), lists(far.all_gather(x))) == ([-5, -5], [[1, 2, 3]] * 2)
        assert len(set(lists(far.random.default_rng(0).random()))) == 2


def test_the_parallel_device_uses_only_public_names_but_for_its_fast_path():
    module = inspect.getmodule(far.ParallelDevice)
    tree = ast.parse(inspect.getsource(module))
    imported = [node for node in tree.body if isinstance(node, ast.ImportFrom) and node.module.startswith("farside")]
    for name in [alias.name for node in imported for alias in node.names]:
        assert getattr(module, name) is getattr(far.errors if name.endswith("Error") else far, name)
    attributes = {node.attr for node in ast.walk(tree) if isinstance(node, ast.Attribute)}
    assert {name for name in attributes if name.startswith("_")} == {"__init__", "_passes_ops_on"}
