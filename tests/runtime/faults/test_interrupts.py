"""Ctrl-C at every call boundary of the paths that run only the first time."""

import gc
import itertools

import numpy as np
import pytest
from support.harness import W0, W1, eventually
from support.interrupts import at_boundary

import farside as far
from farside.core.wire import protocol
from farside.runtime.scopes import SCOPE

LARGE = np.ones(300_000, np.uint8)


def interrupt():
    raise KeyboardInterrupt


def value(x):
    return (x.device.unpack(x)[1] if isinstance(getattr(x, "device", None), far.ParallelDevice) else x).tolist()


def writing_through_a_view(x):
    view, other = x[:1], x[1:]

    def act():
        view[...] = 5
        return x

    return act, lambda: view.tolist() + other.tolist() == x.tolist() in ([5, 2], [1, 2])


def downloading(x):
    large = far.ones(len(LARGE), dtype=far.uint8, device=W1)
    return lambda: large.numpy()[:2]


def recovering(x):
    def act():
        far.take(x, np.array([9]))
        far.clear_error()
        return x + 0

    return act


def cancelling(x):
    def act():
        (x + 1).wait()
        SCOPE.get().executors[0].cancel()
        far.clear_error()
        return x + 0

    return act


def taped(x):
    with far.GradientTape(persistent=True) as tape:
        tape.watch(x)
        y = x * x
    return lambda: tape.gradient(y, x)


def on_both(x):
    parallel = far.ParallelDevice([W0, W1])
    with far.Executor():
        both = x.to_device(parallel)
    return lambda: far.all_reduce(both)


def with_a_variable(x):
    with far.device(W1):
        variable = far.Variable(np.zeros(2))
    return lambda: variable.assign(x) + 0


# Each gives the call to interrupt, or that and a check. After it comes the call's result.
PATHS = {
    "first op": (lambda x: lambda: far.full(2, 7, device=W1), [7, 7]),
    "input of another executor": (lambda x: lambda: x + 1, [2, 3]),
    "copy": (lambda x: lambda: far.execute("negative", x, device=W1), [-1, -2]),
    "upload": (lambda x: lambda: far.asarray(LARGE, device=W1)[:2], [1, 1]),
    "download": (downloading, [1, 1]),
    "view": (writing_through_a_view, [5, 2]),
    "mask": (lambda x: lambda: x[x > 1] + 1, [3]),
    "variable": (with_a_variable, [1, 2]),
    "clear_error": (recovering, [1, 2]),
    "cancel": (cancelling, [1, 2]),
    "gradient": (taped, [2, 4]),
    "collective": (on_both, [2, 4]),
    "trace": (lambda x: lambda: far.function(lambda x: (-x).to_device(W1))(x), [-1, -2]),
}


@pytest.mark.parametrize(
    ("path", "asynchronous"), [*[(path, True) for path in PATHS], ("first op", False), ("view", False)]
)
@pytest.mark.thorough
def test_an_interrupt_anywhere_in_a_first_call_loses_nothing(context, monkeypatch, path, asynchronous):
    monkeypatch.setattr(protocol, "MAX_INLINE_UPLOAD_BYTES", 1000)
    prepare, expected = PATHS[path]
    before = sum(context.worker_status(task).live_tensors for task in (W0, W1))
    old, executors = [far.arange(3, device=device) for device in (W0, W1)], []
    for boundary in itertools.chain([1 << 30], itertools.count()):  # first a whole run, for what it imports
        x = far.asarray([1.0, 2.0], device=W0)
        executors.append(far.Executor(asynchronous))  # kept, so that the next has new queues too
        with executors[-1]:
            act, whole = prepared if isinstance(prepared := prepare(x), tuple) else (prepared, lambda: True)
            scope, point, interrupted = SCOPE.get(), at_boundary(boundary, interrupt), None
            try:
                with point:
                    act()
            except KeyboardInterrupt as error:
                interrupted = error  # as a notebook keeps it
            assert SCOPE.get() is scope and point.reached == (interrupted is not None), boundary
            report = far.clear_error(timeout=20)
            assert report is None or path in ("clear_error", "cancel"), boundary
            assert whole() and value(act()) == expected, boundary
        if interrupted is None and boundary < 1 << 30:
            break
    assert boundary > 50
    assert [x.tolist() for x in old] == [[0, 1, 2]] * 2
    del old, x, act, whole, prepared
    gc.collect()
    eventually(lambda: sum(context.worker_status(task).live_tensors for task in (W0, W1)) <= before, "no leak")
