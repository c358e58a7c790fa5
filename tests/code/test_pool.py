"""`Pool`, and the joblib back end that is built on it."""

import asyncio
import concurrent.futures as cf
import itertools
import os
import signal
import sys
import threading

import joblib
import numpy as np
import pytest
from support.harness import W0, W1, eventually

import farside as far
import farside.joblib
from farside import errors

MIB = 1 << 20


@pytest.fixture
def pool(context):
    with far.Pool([W0, W1]) as pool:
        yield pool
    eventually(lambda: "farside pool" not in {thread.name for thread in threading.enumerate()}, "its threads to end")


def test_it_works_with_the_standard_librarys_functions(pool):
    futures = [pool.submit(pow, n, exp=2) for n in range(6)]
    assert not cf.wait(futures).not_done
    assert sorted(future.result() for future in cf.as_completed(futures)) == [n * n for n in range(6)]
    assert list(pool.map(divmod, range(2000), itertools.repeat(7))) == [divmod(n, 7) for n in range(2000)]

    async def awaited():
        return await asyncio.wrap_future(pool.submit(lambda: {"any": object}))

    assert asyncio.run(awaited()) == {"any": object}
    pool.shutdown()
    with pytest.raises(RuntimeError, match="shut down"):
        pool.submit(int)


def test_a_task_goes_to_a_free_device_and_can_be_cancelled_until_then(pool, door, tmp_path):
    assert sum(pool.map(abs, range(500))) == 124_750
    doors = [door(), door()]
    first = pool.submit(doors[0], 1)
    doors[0].wait_until_entered()
    assert len({pool.submit(os.getpid).result() for _ in range(5)}) == 1
    second = pool.submit(doors[1], 2)
    doors[1].wait_until_entered()
    waiting = [pool.submit(os.mkdir, tmp_path / f"ran{n}") for n in range(3)]
    results = pool.map(os.mkdir, [tmp_path / "ran by map"], timeout=0)
    with pytest.raises(TimeoutError):
        next(results)
    assert first.running() and not first.cancel() and waiting[1].cancel()
    for own in doors:
        own.open()
    pool.shutdown()
    assert (first.result(), second.result()) == (1, 2)
    assert sorted(path.name for path in tmp_path.glob("ran*")) == ["ran0", "ran2"]


def test_a_slow_task_among_quick_ones_is_run_once_like_all_the_others(pool, tmp_path):
    def mark(n, path=str(tmp_path / "marks")):
        import time

        time.sleep(0.06 * (n == 700))  # longer than a batch may take
        with open(path, "a") as file:
            file.write(f"{n}\n")
        return n

    assert list(pool.map(mark, range(1500))) == list(range(1500))
    assert sorted(map(int, (tmp_path / "marks").read_text().split())) == list(range(1500))


class Diverged(ArithmeticError):
    def __init__(self, step, *, loss):
        super().__init__(f"at step {step}")
        self.loss, self.guard = loss, threading.Lock()


def diverge():
    raise Diverged(3, loss=1e9)


def test_a_failure_comes_back_as_itself_and_touches_nothing_else(pool):
    x = far.ones(2, device=W0)
    futures = [pool.submit(task) for task in (diverge, sys.exit, threading.Lock, lambda: __import__("absent"), int)]
    error = futures[0].exception()
    assert (type(error), str(error), error.loss) == (Diverged, "at step 3", 1e9)
    assert "raise Diverged(3, loss=1e9)" in error.__notes__[0] and "/job:worker" in error.__notes__[0]
    assert type(futures[1].exception()) is SystemExit
    assert "result, a lock, cannot be pickled" in str(futures[2].exception())
    assert "install it there" in futures[3].exception().__notes__[0]
    assert futures[4].result() == 0 and x.tolist() == [1, 1]
    with far.Executor() as executor:
        broken = far.linalg.cholesky(-far.eye(2, device=W0))
        assert isinstance(pool.submit(len, broken).exception(), errors.SingularMatrixError)
        executor.clear_error()
    assert pool.submit(len, x).result() == 2
    with pytest.raises(errors.InvalidArgumentError, match="unpack"):
        pool.submit(len, far.ones(2, device=far.ParallelDevice([W0, W1])))


def test_a_task_runs_beside_its_tensors_and_gets_the_values_that_they_had(pool):
    x, seen = far.zeros(3, device=W1), []
    for _ in range(6):
        x += 1
        seen.append(pool.submit(lambda box: (os.getpid(), box[0].sum(), box[0].flags.writeable), [x[1:]]))
    pid = int(far.remote(lambda x: os.getpid())(x))
    assert [future.result() for future in seen] == [(pid, 2 * n, False) for n in range(1, 7)]


def moved(context, work):
    """MiB from the client, to it, and between workers."""

    def totals():
        traffic, tasks = context.traffic(), context._state.roster.workers
        between = sum(context.worker_status(worker.task).peer_bytes_sent for worker in tasks)
        return np.array([traffic.bytes_sent, traffic.bytes_received, between])

    far.wait()
    before = totals()
    work()
    return ((totals() - before) / MIB).round().tolist()


def test_what_many_tasks_share_moves_to_each_worker_at_most_once(context):
    array, mesh = np.ones(2 * MIB, np.uint8), far.Mesh([W0, W1])
    with far.Pool([device for device in context.devices() if "worker" in device.name]) as pool:

        def share(x):
            assert set(pool.map(lambda x, n: int(x.sum()), itertools.repeat(x), range(40))) == {2 * MIB}

        for x, most in (
            (array, [4, 0, 0]),
            (far.asarray(array), [4, 0, 0]),
            (far.asarray(array, device="/job:ps"), [0, 0, 4]),
            (far.shard(array, mesh), [0, 0, 2]),
            (far.shard(array, mesh, None), [0, 0, 0]),
        ):
            assert np.minimum(found := moved(context, lambda x=x: share(x)), most).tolist() == found
        assert next(pool.map(np.isfortran, [array.reshape(2, -1).T]))
        assert list(pool.map(lambda x: x.fill(7) or x[0], [array, array])) == [7, 7] and array[0] == 1


def test_a_lost_worker_fails_only_what_it_was_running(daemons, door):
    context, workers = daemons(2)
    doors, x = [door(), door()], far.ones(1, device=W1)
    with far.Pool() as pool:
        running = [pool.submit(own, far.zeros(1, device=device)) for own, device in zip(doors, (W0, W1), strict=True)]
        for own in doors:
            own.wait_until_entered()
        waiting, bound = [pool.submit(os.getpid) for _ in range(4)], pool.submit(len, x)
        workers[1].kill()
        assert isinstance(running[1].exception(), errors.UnavailableError)
        doors[0].open()
        assert {future.result() for future in waiting} == {workers[0].process.pid}
        assert running[0].result() == [0] and isinstance(bound.exception(), errors.UnavailableError)
        workers[1].restart()
        eventually(lambda: context.check_alive(W1), "the worker to rejoin")
        assert pool.submit(lambda x: os.getpid(), far.ones(1, device=W1)).result() == workers[1].process.pid
        for worker in workers:
            worker.kill()
        assert all(isinstance(pool.submit(int).exception(), errors.UnavailableError) for _ in range(3))


def test_ctrl_c_cancels_what_waits_and_closing_the_context_fails_it(cluster, door):
    held = door()
    with far.connect(cluster):
        with pytest.raises(KeyboardInterrupt), far.Pool([W0]) as pool:
            running, waiting = pool.submit(held, 1), pool.submit(int)
            held.wait_until_entered()
            raise KeyboardInterrupt
        assert waiting.cancelled() and running.running()
        held.open()
        assert running.result() == 1
        second = door()
        with pytest.raises(KeyboardInterrupt), far.Pool([W0]) as pool:
            _, waiting = pool.submit(second), pool.submit(int)
            (thread,) = pool._threads.values()
            thread.join = lambda timeout: signal.raise_signal(signal.SIGINT)
        assert waiting.cancelled()
        second.open()
        pool = far.Pool([W0])
    with pytest.raises(errors.FailedPreconditionError, match="closed"):
        pool.submit(int)


def test_map_shows_its_progress(pool, door, monkeypatch):
    held, shown = door(), []
    monkeypatch.setattr("farside.code.pool.ProgressBar.is_due", lambda bar: True)
    monkeypatch.setattr(
        "farside.code.pool.ProgressBar._line",
        lambda bar, done, text: shown.append(text) or (done == 2 and held.open()) or "",
    )
    assert list(pool.map(lambda n: n or held(0), range(3))) == [0, 1, 2]
    assert "2/3 tasks" in shown


def test_joblib_runs_on_the_workers_and_sends_a_shared_array_once(context):
    array, x, found = np.ones(2 * MIB, np.uint8), far.ones(2 * MIB, dtype=far.uint8, device=W0), []

    def work(value):
        found.extend(joblib.Parallel()(joblib.delayed(lambda x: (os.getpid(), x.sum()))(value) for _ in range(50)))

    with joblib.parallel_config(backend="farside"):
        assert np.less_equal(moved(context, lambda: work(array)), [6, 0, 0]).all()
        assert np.less_equal(moved(context, lambda: work(x)), [0, 0, 4]).all()
        with pytest.raises(Diverged):
            joblib.Parallel(-1)(joblib.delayed(diverge)() for _ in range(30))
        with pytest.raises(errors.DTypeError, match="a lock cannot be pickled"):
            joblib.Parallel(2)(joblib.delayed(id)(threading.Lock() if n == 20 else n) for n in range(30))
    assert os.getpid() not in {pid for pid, _ in found} and {total for _, total in found} == {2 * MIB}


@pytest.mark.thorough
@pytest.mark.parametrize("on_worker", [False, True])
def test_scikit_learn_searches_on_the_workers(context, on_worker):
    from sklearn.ensemble import RandomForestClassifier
    from sklearn.model_selection import GridSearchCV, cross_val_score

    X = np.random.default_rng(0).random((60, 4000))
    y, forest = X[:, 0] > 0.5, RandomForestClassifier(3, random_state=0)
    data, found = far.asarray(X, device=W0) if on_worker else X, []

    def search(data):
        grid = GridSearchCV(forest, {"max_depth": [1, 3]}, n_jobs=-1, cv=2, refit=False).fit(data, y)
        return [*grid.cv_results_["mean_test_score"], *cross_val_score(forest, data, y, cv=3, n_jobs=-1)]

    with joblib.parallel_config(backend="farside"):
        assert moved(context, lambda: found.extend(search(data)))[1] == 0
    with joblib.parallel_config(backend="sequential"):
        assert found == search(X)


def test_a_pool_outlives_a_callback_that_exits_and_a_worker_that_is_replaced(daemons, fleet, door):
    (context, workers), held = daemons(2), door()
    x = far.shard(np.ones(4), far.Mesh(), None)
    with far.Pool([W1]) as pool:
        pool.submit(held).add_done_callback(sys.exit)
        held.open()
        assert pool.submit(os.getpid).result() == workers[1].process.pid
        new = fleet.worker("--allow-code", FARSIDE_TOKEN="secret")
        context.update([workers[0].address, new.address])
        assert pool.submit(lambda x: (os.getpid(), x.sum()), x).result() == (new.process.pid, 4)


def test_under_a_memory_limit_copies_give_way_and_a_large_result_fails_alone(daemons):
    daemons(2, "--memory-limit", "48MiB")
    x = far.ones(16 * MIB, dtype=far.uint8, device=far.Mesh(gather="allow"))
    with far.Pool([W0]) as pool:
        assert pool.submit(len, x).result() == 16 * MIB
        assert far.ones(30 * MIB, dtype=far.uint8, device=W0).wait().size == 30 * MIB
        results = pool.map(lambda n: bytes(30 * MIB) if n == 150 else n, range(200))
        assert list(itertools.islice(results, 150)) == list(range(150))
        with pytest.raises(errors.ResourceExhaustedError, match="the task's result"):
            next(results)
