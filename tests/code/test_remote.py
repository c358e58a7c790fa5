"""`remote`: a Python function as an op."""

import collections
import enum
import functools
import importlib
import os
import pickle
import sys
import threading

import numpy as np
import pytest
from support.harness import W0, W1, eventually, in_thread

import farside as far
import farside.numpy as fnp
from farside import errors
from farside.ops.code.kernels import CALL, RUN, TASKS
from farside.runtime import Call, LocalHandle, dispatch_call, resolve_device

MIB = 1 << 20
SCALE = 2.0
Pair = collections.namedtuple("Pair", "low high")


def same(x):
    return x


@far.remote(infer=same)
def scaled(x, shift=0.0):
    return x * SCALE + shift


@far.remote
def where_and_what(x):
    return {"pid": os.getpid(), "writable": x.flags.writeable, "ends": Pair(x[:1], [x[-1]])}


def test_it_runs_where_its_tensors_are_and_gives_nested_tensors(context):
    results = [where_and_what(far.arange(4.0, device=device)) for device in (W0, W1, "/job:localhost")]
    assert len({int(result["pid"]) for result in results}) == 3 and int(results[2]["pid"]) == os.getpid()
    assert str(results[1]["pid"].device) == W1 and not results[0]["writable"]
    assert results[0]["ends"].low.tolist() == [0] and results[0]["ends"].high[0].item() == 3
    assert type(results[0]["ends"]) is Pair
    with far.device(W1):
        assert str(scaled(np.ones(2)).device) == str(far.remote(lambda: 1)().device) == W1
    assert type(scaled(fnp.ones(2, device=W0))) is fnp.ndarray


def test_it_sees_its_globals_and_captured_tensors_as_they_are_at_each_call(context, monkeypatch):
    x, weights = far.ones(2, device=W0), far.Variable(far.ones(MIB, device=W1))
    weighted = far.remote(lambda x, *, more: x * weights[0] + more["y"][0] + len(more["text"]))
    before = context.traffic().bytes_received
    for value in (1.0, 5.0):
        monkeypatch.setitem(globals(), "SCALE", value)
        weights[0] = value
        assert scaled(x).tolist() == [value] * 2
        assert weighted(x, more={"y": [x[::-1]], "text": "abc"}).tolist() == [value + 4] * 2
    assert context.traffic().bytes_received - before < MIB


@pytest.mark.parametrize(
    "infer",
    [
        lambda x, k: far.TensorSpec((k,), x.dtype),
        lambda k, x: far.TensorSpec((k,), x.dtype),
        lambda spec, count: far.TensorSpec((count,), spec.dtype),
        lambda spec, *, k, step: far.TensorSpec((k * step,), spec.dtype),
        lambda spec: far.TensorSpec((None,), spec.dtype),
        lambda *specs: far.TensorSpec((None,), specs[0].dtype),
    ],
)
def test_infer_gets_specs_and_the_other_arguments_that_it_asks_for(context, infer):
    first = far.remote(lambda x, k, step=1: x[:k], infer=infer)
    assert first(far.arange(5, device=W0), 3).tolist() == [0, 1, 2]


def test_with_infer_a_call_does_not_wait(context, door):
    held = door()
    y = far.remote(held, infer=same)(far.ones(3, device=W0)) + 1
    held.wait_until_entered()
    assert y.shape == (3,) and far.debug_info(y).state == "pending"
    held.open()
    assert y.tolist() == [2] * 3


def test_nothing_is_copied_and_no_result_can_be_changed_behind_its_tensor(context):
    def address(x):
        return x.__array_interface__["data"][0]

    x = far.ones(MIB, device=W0)
    alias = far.remote(same, infer=same)(x)
    assert int(far.remote(address)(x)) == int(far.remote(address)(alias))
    alias += 1
    assert float(x.max()) == 1 and float(alias.min()) == 2

    def reusing(x, value):
        buffer = vars(sys).setdefault("buffer_of_a_test", np.zeros(2))
        buffer[:] = value
        return buffer

    assert [y.tolist() for y in [far.remote(reusing)(x, n) for n in (1, 2)]] == [[1, 1], [2, 2]]


def test_a_function_is_sent_once_for_each_worker_and_again_after_a_restart(daemons):
    context, (_, second) = daemons(2, "--devices", 2)
    table = np.random.default_rng(0).random(MIB // 8)
    look_up = far.remote(lambda x: table[: len(x)], infer=same)

    def sent(work):
        before = context.traffic().bytes_sent
        work()
        far.wait()
        return round((context.traffic().bytes_sent - before) / MIB)

    assert sent(lambda: [look_up(far.ones(n, device=W0)) for n in range(1, 9)]) == 1
    assert sent(lambda: look_up(far.ones(1, device="/job:worker/task:0/device:CPU:1"))) == 0
    both = far.ParallelDevice([W0, W1])
    assert sent(lambda: [look_up(far.ones(2, device=both)) for _ in range(4)]) == 1
    traced = far.function(lambda x: look_up(x) + 1)
    assert sent(lambda: [traced(far.ones(n, device=W1)) for n in (2, 2, 3)]) == 0
    assert context.worker_status(W0).live_tensors == 0
    second.kill()
    eventually(lambda: not context.check_alive(W1), "the worker to be missed")
    second.restart()
    eventually(lambda: context.check_alive(W1), "the worker to rejoin")
    assert sent(lambda: [look_up(far.ones(2, device=W1)) for _ in range(3)]) == 1
    assert look_up(far.ones(2, device=W1)).tolist() == table[:2].tolist()


def test_the_cache_of_functions_is_bounded(context, monkeypatch):
    monkeypatch.setattr("farside.code.packing._MOST_FUNCTIONS", 4)
    x = far.zeros((), device=W0)
    assert [float(far.remote(lambda x, n=n: x + n)(x)) for n in [*range(9), 0]] == [*range(9), 0]
    queue = x._h.epoch.queue
    assert len(context._state.functions) == len(queue.kept) == 4


def test_a_module_beside_the_script_travels_with_its_classes(context, tmp_path, monkeypatch):
    (tmp_path / "beside").mkdir()
    (tmp_path / "beside/__init__.py").write_text("from beside import inner\n")
    text = "import beside\nRATE = {}\nclass Box:\n    def grow(self, x):\n        return x * RATE\n"
    (tmp_path / "beside/inner.py").write_text(text.format(3))
    monkeypatch.syspath_prepend(tmp_path)
    beside, x = importlib.import_module("beside"), far.ones((), device=W0)
    try:
        grown, method = far.remote(lambda x: beside.inner.Box().grow(x)), beside.inner.Box.grow
        assert float(grown(x)) == float(grown(x.to_device("/job:localhost"))) == 3
        with far.Pool([W0]) as pool:
            assert type(pool.submit(beside.inner.Box).result()) is beside.inner.Box
        assert beside.inner.Box.grow is method
        (tmp_path / "beside/inner.py").write_text(text.format(40))
        importlib.reload(beside.inner)
        assert float(grown(x)) == 40
        with pytest.raises(errors.FailedPreconditionError, match=r"'beside'.*install it there"):
            far.remote(lambda x: importlib.import_module("beside"))(x)
        far.clear_error()
        monkeypatch.setattr(
            "farside.ops.code.own_modules._is_installed", lambda package, file: package != "test_remote"
        )
        with pytest.raises(errors.FailedPreconditionError, match=r"task:0.*lacks the module 'beside'; install"):
            grown(x)
        far.clear_error()
    finally:
        del sys.modules["beside"], sys.modules["beside.inner"]


@pytest.mark.parametrize("infer", [None, same])
@pytest.mark.parametrize("traced", [False, True])
def test_a_failure_names_the_function_and_its_lines(context, infer, traced):
    scope = {}
    source = "def explode(x):\n    return x[7]  # only the client has this line\n"
    sys.modules["linecache"].cache["<cell>"] = (0, None, source.splitlines(True), "<cell>")
    exec(compile(source, "<cell>", "exec"), scope)
    explode = far.remote(scope["explode"], infer=infer)
    if traced and infer is None:
        with pytest.raises(errors.FailedPreconditionError, match=r"explode.*infer="):
            far.function(explode)(far.ones(2, device=W0))
        return
    with pytest.raises(errors.OutOfRangeError, match="only the client has this line") as caught:
        (far.function(explode) if traced else explode)(far.ones(2, device=W0)).wait()
    assert (caught.value.op, caught.value.device) == ("explode", W0) and __file__ in caught.value.call_site
    far.clear_error()


@pytest.mark.parametrize(
    ("function", "infer", "kind", "complaint"),
    [
        (lambda x: "text", None, errors.DTypeError, "returned a str.*Pool"),
        (lambda x: None, same, errors.DTypeError, "returned a NoneType"),
        (lambda x: np.array(["a"]), None, errors.DTypeError, "no tensor can hold"),
        (lambda x: x[:1], same, errors.InvalidArgumentError, r"\(1,\).*promised.*\(2,\)"),
        (lambda x: (x, x), same, errors.InvalidArgumentError, "promised"),
        (same, lambda x: x.shape, errors.DTypeError, "has to give a farside.TensorSpec"),
        (lambda x: sys.exit(3), same, errors.UnknownError, "SystemExit: 3"),
        (lambda x: x.fill(0), None, errors.InvalidArgumentError, "read-only"),
    ],
)
def test_a_wrong_result_is_refused_and_the_worker_lives(context, function, infer, kind, complaint):
    x = far.ones(2, device=W0)
    with pytest.raises(kind, match=complaint):
        far.remote(function, infer=infer)(x).wait()
    far.clear_error()
    assert scaled(x).tolist() == [2, 2]


def test_what_cannot_be_pickled_is_named(context):
    settings, x = {"guard": threading.Lock()}, far.ones(2, device=W0)

    def guarded(x):
        return x + len(settings)

    with pytest.raises(errors.DTypeError, match=r"settings\['guard'\] \(which guarded uses\).*a lock cannot be"):
        far.remote(guarded)(x)
    with pytest.raises(errors.DTypeError, match=r"argument shift \(of scaled\).*generator"):
        scaled(x, shift=(n for n in ()))


def test_what_it_prints_has_come_back_by_the_time_it_is_done(context, capsys):
    def chatty(x):
        print("naïve", x.shape, "\udc80")
        print("no end", end="", file=sys.stderr)
        return x

    far.remote(chatty, infer=same)(far.ones(2, device=W0)).wait()
    assert tuple(capsys.readouterr()) == ("naïve (2,) \\udc80\n", "no end")


@pytest.mark.parametrize("function", [scaled, far.remote(scaled)], ids=["infer", "waiting"])
@pytest.mark.parametrize("on_mesh", [False, True])
def test_it_has_only_the_gradient_that_it_is_given(context, function, on_mesh):
    @far.custom_gradient
    def doubled(x):
        return function(x), lambda upstream: function(upstream)

    x = far.shard(np.ones(4), far.Mesh([W0, W1])) if on_mesh else far.ones(4, device=W0)
    with far.GradientTape(persistent=True) as tape:
        tape.watch(x)
        good, bad = far.sum(doubled(x)), far.sum(function(x) + x)
    assert tape.gradient(good, x).tolist() == [2] * 4
    with pytest.raises(errors.UnimplementedError, match="scaled has no gradient"):
        tape.gradient(bad, x)


def test_with_infer_it_is_traced_and_runs_on_each_component(context):
    both = far.ParallelDevice([W0, W1])
    step = far.function(lambda x: far.cond(x[0] > 0, lambda: scaled(x, shift=1.0), lambda: x))
    assert [step(far.full(2, value, device=W0)).tolist() for value in (1.0, -1.0)] == [[3, 3], [-1, -1]]
    x = both.pack([np.ones(1), np.ones(2)])
    for function in (scaled, far.function(scaled)):
        assert [part.tolist() for part in both.unpack(function(x))] == [[2], [2, 2]]
    with pytest.raises(errors.FailedPreconditionError, match="infer="):
        where_and_what(x)
    assert far.function(scaled)(far.shard(np.ones(3), far.Mesh([W0, W1]))).tolist() == [2] * 3


def test_no_stored_graph_holds_code(context, monkeypatch):
    @far.custom_gradient
    def hidden(x):
        return x, scaled

    for function in (scaled, hidden):
        graph = far.function(lambda x, function=function: function(x)).trace(far.ones(2, device=W0))
        with pytest.raises(errors.UnimplementedError, match="remote function"):
            graph.to_bytes()
        with monkeypatch.context() as patch:
            patch.setattr("farside.tracing.saving._refuse_code", lambda program: None)
            data = graph.to_bytes()
        with pytest.raises(errors.UnimplementedError, match="remote function"):
            far.Graph.from_bytes(data)


@pytest.mark.parametrize("function", [scaled, far.remote(scaled)], ids=["infer", "waiting"])
def test_on_a_mesh_it_follows_gather(context, function):
    x = far.ones(2 * MIB, device=far.Mesh([W0, W1]))
    with pytest.warns(errors.DataMovementWarning):
        y = function(x)
    assert y.device is x.device and float(y.sum()) == 4 * MIB
    with pytest.raises(errors.FailedPreconditionError, match="gather='refuse'"):
        function(x.to_device(far.Mesh([W0, W1], gather="refuse")))


def test_threads_and_synchronous_executors_call_it_side_by_side(context):
    def work(n):
        with far.Executor(asynchronous=bool(n % 2)), far.placement_policy("explicit"):
            x = far.full(3, float(n), device=W0)
            return [float(far.remote(np.sum)(scaled(x[1:], step))) for step in range(10)]

    threads = [in_thread(lambda n=n: work(n)) for n in range(4)]
    assert [thread.result() for thread in threads] == [[4 * n + 2 * step for step in range(10)] for n in range(4)]


def test_results_count_against_the_memory_limit(daemons):
    context, _ = daemons(1, "--memory-limit", "32MiB")
    make, x = (lambda x: np.ones(20 * MIB, np.uint8)), far.ones(1, device=W0)
    for infer in (None, lambda x: far.TensorSpec((None,), "uint8"), lambda x: far.TensorSpec((20 * MIB,), "uint8")):
        kept = far.remote(make, infer=infer)(x).wait()
        assert context.worker_status(W0).live_bytes // MIB == 20
        with pytest.raises(errors.ResourceExhaustedError):
            far.remote(make, infer=infer)(x).wait()
        far.clear_error()
        del kept
    with far.Pool() as pool, pytest.raises(errors.ResourceExhaustedError):
        pool.submit(np.ones, 40 * MIB, np.uint8).result()


class Trap:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_a_worker_without_the_flag_says_so_and_unpickles_nothing(fleet, tmp_path):
    context = fleet.connect(fleet.worker())
    for attempt in (lambda: scaled(far.ones(1, device=W0)), lambda: far.Pool().submit(int)):
        with pytest.raises(errors.UnimplementedError, match=r"task:0.*--allow-code"):
            attempt()
    abilities = context._state.roster.workers[0].abilities
    abilities._runs_code, python = True, abilities._python
    abilities._python = "cpython 3.7"
    with pytest.raises(errors.UnimplementedError, match=r"runs cpython 3\.7.*one Python"):
        scaled(far.ones(1, device=W0))
    abilities._python, trap = python, pickle.dumps(Trap(tmp_path / "mark"))
    for op, attrs in ((CALL, {"name": "f", "outputs": (((), np.dtype("f8")),)}), (RUN, {"name": "f"}), (TASKS, {})):
        for data in (trap, bytes(4) + trap):
            inputs = (LocalHandle(np.frombuffer(data, np.uint8), literal=True),) * 2
            with pytest.raises(errors.PermissionDeniedError, match="--allow-code"):
                dispatch_call(Call(op, inputs, {**attrs, "captured": 0}, resolve_device(W0)))[0].wait()
            far.clear_error()
    assert not (tmp_path / "mark").exists()


def test_the_flag_needs_a_token(monkeypatch):
    from farside_server import Server

    monkeypatch.delenv("FARSIDE_TOKEN", raising=False)
    with pytest.raises(errors.PermissionDeniedError, match="--allow-code needs a token"):
        Server(listen="127.0.0.1:0", allow_code=True, insecure=True)


def test_each_call_gets_its_own_function_and_classes_as_they_were_sent(context):
    class Settings:
        rate = 0

    Mode, seen = enum.Enum("Mode", "FAST SLOW"), []

    def trial(mode):
        seen.append(mode)
        return Settings.rate, len(seen), mode is Mode.SLOW, mode

    with far.Pool() as pool:
        futures = [pool.submit(trial, Mode.SLOW) for Settings.rate in [1, 2] * 10]
        assert [future.result() for future in futures] == [(rate, 1, True, Mode.SLOW) for rate in [1, 2] * 10]
    with far.device(W0):
        assert [int(far.remote(lambda: Settings.rate)()) for Settings.rate in (1, 2, 1)] == [1, 2, 1]


@functools.cache
def fibonacci(n):
    return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)


@functools.singledispatch
def size_of(value):
    return 1


size_of.register(list, len)


class Lazy:
    @functools.cached_property
    def value(self):
        return size_of([1, 2]) + size_of(None)


def test_what_functools_decorates_and_a_module_with_a_lock_travel(context, tmp_path, monkeypatch):
    (tmp_path / "my-packages/space").mkdir(parents=True)
    (tmp_path / "my-packages/space/pillow.py").write_text("import threading\nGUARD = threading.Lock()\nSIZE = 4\n")
    monkeypatch.syspath_prepend(tmp_path / "my-packages")
    space = __import__("space.pillow")
    try:
        with far.Pool([W0]) as pool:
            assert pool.submit(lambda: (fibonacci(50), Lazy().value, space.pillow.SIZE)).result() == (12586269025, 3, 4)
            assert "'GUARD', which could not be pickled" in str(pool.submit(lambda: space.pillow.GUARD).exception())
    finally:
        del sys.modules["space"], sys.modules["space.pillow"]


def test_a_failure_keeps_no_input_alive(daemons):
    context, _ = daemons(1)
    x = far.ones(MIB, device=W0)
    with far.Pool() as pool:
        assert isinstance(pool.submit(lambda x: 1 / 0, x).exception(), ZeroDivisionError)
    with pytest.raises(errors.UnknownError):
        far.remote(lambda x: 1 / 0)(x)
    far.clear_error()
    del x
    eventually(lambda: context.worker_status(W0).live_bytes < MIB, "the input to be freed")
