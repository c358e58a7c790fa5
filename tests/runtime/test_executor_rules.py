"""The eight rules of the executor, one race at a time."""

import gc
import subprocess
import sys
import threading

import numpy as np
import pytest
from support.gated_ops import fail
from support.harness import W0, W1, eventually, in_thread

import farside as far
from farside import errors
from farside.runtime.execution import executor_state


def state(tensor):
    return far.debug_info(tensor).state


def here():
    return f"{__file__}:{sys._getframe(1).f_lineno}"


def test_mistakes_raise_at_the_call_and_leave_the_executor_healthy(pair):
    x = far.ones(3, device=W0)
    with pytest.raises(ValueError, match="broadcast") as caught:
        _ = x + far.ones(4, device=W0)
    assert (caught.value.op, caught.value.device) == ("add", W0)
    with pytest.raises(TypeError):
        _ = x & x
    with pytest.raises(errors.InvalidArgumentError, match="no op named"):
        far.execute("ad", x, x)
    with pytest.raises(errors.InvalidArgumentError, match="nonsense"):
        far.execute("sum", x, nonsense=1)
    with pytest.raises(OverflowError):
        _ = far.ones(3, dtype=far.int8, device=W0) + 1000
    assert far.clear_error() is None
    assert (x + x).tolist() == [2, 2, 2]


def test_a_failure_on_the_client_raises_at_the_call_and_leaves_no_error_state(pair):
    with pytest.raises(errors.OutOfRangeError) as caught:
        far.take(far.ones(3), far.asarray([7]))
    assert caught.value.call_site.startswith(__file__)
    assert caught.value.device.startswith("/job:localhost")
    assert far.clear_error() is None


def test_a_synchronous_executor_raises_at_the_call_and_keeps_an_in_place_target(pair):
    with far.Executor(asynchronous=False) as executor:
        x = far.arange(4, device=W0)
        with pytest.raises(errors.OutOfRangeError):
            x[far.asarray([9], device=W0)] = 5
        assert executor.error is None
        assert state(x + 1) == "ready"
        assert x.tolist() == [0, 1, 2, 3]
        assert executor.clear_error() is None


def test_the_root_error_is_the_earliest_in_issue_order_not_the_first_to_arrive(pair, gate):
    a, b, slow = far.ones(2, device=W0), far.ones(2, device=W1), gate()
    before = b + 1
    site, first = here(), far.execute("test.gate", a, path=slow.path, fail="first")
    second = fail(b, "second")
    eventually(lambda: state(second) == "failed", "the later failure")
    slow.open()
    with pytest.raises(errors.OutOfRangeError, match="first") as caught:
        far.wait()
    assert (caught.value.op, caught.value.device, caught.value.call_site) == ("test.gate", W0, site)
    report = far.clear_error()
    assert [error.message for error in report.other_errors] == ["second"]
    assert state(first) == "failed"
    assert before.tolist() == [2, 2]


def test_earlier_ops_run_everywhere_and_later_ones_are_discarded(pair, gate):
    a, b, holds_a, holds_b = far.ones(2, device=W0), far.ones(2, device=W1), gate(), gate()
    earlier = holds_b(b) + 1
    bad = holds_a(a, fail="boom")
    later_a = [a + 1, a + 2, a + 3]
    later_b = [b + 1, b + 2]
    holds_a.open()
    eventually(lambda: state(bad) == "failed", "the failure")
    pair.check_alive(W1)  # its answer follows the halt
    holds_b.open()
    report = far.clear_error()
    assert report.discarded == {W0: 3, W1: 2}
    assert earlier.tolist() == [2, 2]
    assert {state(tensor) for tensor in later_a + later_b} == {"discarded"}
    assert "discarded 3 ops" in str(report)


def test_a_later_op_that_already_ran_on_another_device_keeps_its_result(pair, gate):
    a, b, slow = far.ones(2, device=W0), far.ones(2, device=W1), gate()
    slow(a, fail="boom")
    ran = b + 1
    ran.wait()
    slow.open()
    assert far.clear_error().discarded == {}
    assert ran.tolist() == [2, 2]


@pytest.mark.parametrize("target", [W0, W1])
def test_an_op_fails_with_the_cause_of_its_input_on_another_executor(pair, gate, target):
    slow, other = gate(), far.Executor()
    x = far.ones(2, device=W0)
    site, bad = here(), far.execute("test.gate", x, path=slow.path, fail="boom")
    with other, far.device(target):
        user = bad + 1
        after = user + 1
    slow.open()
    report = other.clear_error()
    assert (report.error.message, report.error.op, report.error.call_site) == ("boom", "test.gate", site)
    assert (state(user), state(after), report.discarded) == ("failed", "discarded", {target: 1})
    assert far.clear_error().error.message == "boom"


def test_a_failure_that_crosses_devices_is_reported_once(pair, gate):
    slow = gate()
    copy = slow(far.ones(2, device=W0), fail="boom").to_device(W1) + 1
    slow.open()
    report = far.clear_error()
    assert (report.error.device, report.other_errors, state(copy)) == (W0, [], "discarded")


def test_the_error_state_refuses_new_ops_but_not_reads_or_other_executors(pair):
    good, local = far.arange(4, device=W0), far.ones(2)
    for _ in range(3):
        good + good  # so that the fast path knows this op
    with pytest.raises(errors.OutOfRangeError):
        fail(good).wait()
    for attempt in (lambda: good + good, lambda: good[0], lambda: local + 1, lambda: far.ones(1, device=W1), far.wait):
        with pytest.raises(errors.OutOfRangeError, match="injected"):
            attempt()
    assert good.numpy().tolist() == [0, 1, 2, 3]
    assert "[0 1 2 3]" in str(good)
    with far.Executor():
        assert (good * 2).tolist() == [0, 2, 4, 6]
    assert in_thread(lambda: (good + 1).tolist()).result() == [1, 2, 3, 4]
    far.clear_error()
    assert (good + good).tolist() == [0, 2, 4, 6]


def test_outputs_of_failed_and_discarded_ops_raise_before_and_after_clearing(pair, gate):
    slow = gate()
    x = far.ones(2, device=W0)
    rebound = x + 0
    bad = slow(x, fail="boom")
    skipped = x + x
    rebound += 1
    slow.open()
    for _ in range(2):
        for tensor, word in ((bad, "failed"), (skipped, "discarded"), (rebound, "discarded")):
            with pytest.raises(errors.OutOfRangeError, match=f"boom; this tensor (was )?{word}") as caught:
                tensor.numpy()
            assert (caught.value.op, caught.value.device) == ("test.gate", W0)
        far.clear_error()
    for _ in range(3):
        x + x
    for use in (lambda: skipped + x, lambda: x + bad, lambda: bad.to_device(W1), lambda: -bad, lambda: bad * 2):
        with pytest.raises(errors.OutOfRangeError, match="boom"):
            use()
    assert far.clear_error() is None


def test_a_discarded_implicit_copy_is_made_again(pair, gate):
    a, b, slow = far.ones(2, device=W0), far.ones(2, device=W1), gate()
    slow(b, fail="boom")
    with far.device(W1):
        a + b
        slow.open()
        far.clear_error()
        assert (a + b).tolist() == [2, 2]


def test_clear_error_waits_for_a_failure_that_has_not_happened_yet(pair, gate):
    slow = gate()
    slow(far.ones(2, device=W0), fail="late")
    with pytest.raises(TimeoutError):
        far.clear_error(timeout=0.02)
    slow.open()
    assert far.clear_error().error.message == "late"
    assert far.clear_error() is None


def test_an_error_in_a_finished_thread_is_raised_once_by_the_context(pair):
    x = far.ones(2, device=W0)
    in_thread(lambda: fail(x, "unseen") is None).result()
    in_thread(lambda: (x + 1).tolist()).result()
    with pytest.raises(errors.OutOfRangeError, match="unseen"):
        pair.wait()
    pair.wait()


def test_close_raises_an_unseen_error_and_still_closes(pair):
    x = far.ones(2, device=W0)
    fail(x, "unseen")
    with pytest.raises(errors.OutOfRangeError, match="unseen"):
        pair.close()
    pair.close()
    for use in (x.numpy, lambda: x + x, pair.wait, pair.devices):
        with pytest.raises(errors.FailedPreconditionError, match="closed"):
            use()


def test_an_unseen_error_is_printed_once_at_exit(_gated_workers):
    program = f"""
import farside as far
far.connect("{_gated_workers[0].address}", device="/job:worker")
far.take(far.ones(2), far.asarray([5]))
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.returncode == 0
    assert len(result.stderr.splitlines()) == 1
    assert "OutOfRangeError" in result.stderr
    assert "<string>:4" in result.stderr


def test_cancel_discards_what_has_not_started(pair, gate):
    slow = gate()
    with far.Executor() as executor:
        running = slow(far.ones(2, device=W0))
        waiting = [running + 1, running.to_device(W1) + 1]
        slow.wait_until_entered()
        executor.cancel(timeout=10)
        slow.open()
        with pytest.raises(errors.CancelledError):
            running + 1
        report = executor.clear_error()
        assert isinstance(report.error, errors.CancelledError)
        assert report.discarded[W0] == 1
        assert running.tolist() == [1, 1]
        for tensor in waiting:
            with pytest.raises(errors.CancelledError, match="discarded"):
                tensor.numpy()
        assert (running + 1).tolist() == [2, 2]


def test_work_starts_though_the_client_never_waits(pair, gate):
    slow = gate()
    slow(far.ones(2, device=W0).to_device(W1))
    slow.wait_until_entered()


def test_a_fetch_or_a_send_waits_only_for_its_own_tensor(pair, gate):
    slow = gate()
    x = far.arange(3, device=W0)
    stuck = slow(x)
    assert x.tolist() == [0, 1, 2]
    assert x.to_device(W1).tolist() == [0, 1, 2]
    assert state(stuck) == "pending"
    for wait in (stuck.numpy, stuck.wait, far.wait, pair.wait):
        with pytest.raises(errors.DeadlineExceededError):
            wait(timeout=0.01)
    slow.open()
    assert stuck.tolist() == [0, 1, 2]


@pytest.mark.parametrize("heavy", [False, True])
def test_issuing_blocks_at_the_bound(pair, gate, monkeypatch, heavy):
    monkeypatch.setattr(executor_state, "MAX_OPS_IN_FLIGHT", 100)
    monkeypatch.setattr(executor_state, "MAX_BYTES_IN_FLIGHT", 10 * 8000)
    operand = np.ones(1000) if heavy else 1.0
    slow, executor, issued = gate(), far.Executor(), []

    def issue():
        with executor:
            x = slow(far.zeros(1000, device=W0))
            for count in range(300):
                x = x + operand
                issued.append(count)
            return x

    thread = in_thread(issue)
    eventually(lambda: executor._state.sequencer.signal._waiters, "issuing to block")
    assert len(issued) in (range(9, 11) if heavy else range(95, 101))
    assert pair.worker_status(W0).live_tensors >= 1  # a control message passes the bound
    slow.open()
    assert thread.result().numpy().tolist() == [300] * 1000


def test_large_attributes_count_toward_the_bound(pair, gate, monkeypatch):
    monkeypatch.setattr(executor_state, "MAX_BYTES_IN_FLIGHT", 10 * 8000)
    slow, executor, issued = gate(), far.Executor(), []

    def issue():
        with executor:
            x = slow(far.zeros(1000, device=W0))
            for count in range(40):
                x = far.cond(x[0] >= 0, lambda x=x, count=count: x + np.full(1000, count), lambda x=x: x)
                issued.append(count)
            return x

    thread = in_thread(issue)
    eventually(lambda: executor._state.sequencer.signal._waiters, "issuing to block")
    assert len(issued) <= 11
    slow.open()
    assert thread.result().numpy().tolist() == [780] * 1000


def test_a_large_upload_that_waits_does_not_hold_up_small_ops(pair, gate):
    slow = gate()
    slow(far.zeros(1, device=W0))
    waiting = far.asarray(np.zeros(executor_state.MAX_BYTES_IN_FLIGHT + 1, np.int8), device=W0)
    assert (far.ones(100, device=W1) + np.ones(100)).tolist() == [2] * 100
    assert state(waiting) == "pending"
    slow.open()


def test_a_transfer_fails_if_its_thread_cannot_start(pair, monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    x = far.zeros(1 << 20, device=W0)
    x.wait()
    with monkeypatch.context() as patch, pytest.raises(errors.ResourceExhaustedError, match="start a thread"):
        patch.setattr(threading.Thread, "start", refuse)
        x.numpy()
    assert x.numpy().size == 1 << 20


def test_leaving_with_ops_unfinished_says_so(fleet, gate, capsys, monkeypatch):
    monkeypatch.setattr("farside.runtime.context.context._EXIT_SECONDS", 0.01)
    with pytest.raises(SystemExit), fleet.connect(fleet.worker()):
        gate()(far.ones(1, device=W0), fail="too late")
        sys.exit()
    assert "ops unfinished" in capsys.readouterr().err


def test_an_empty_executor_admits_an_op_above_the_bound(pair, monkeypatch):
    monkeypatch.setattr(executor_state, "MAX_BYTES_IN_FLIGHT", 1000)
    assert float(far.sum(far.asarray(np.ones(5000), device=W0))) == 5000


def test_threads_share_an_executor(pair):
    executor, start = far.Executor(), threading.Barrier(4)
    one = far.ones(2, device=W0)

    def count():
        with executor:
            start.wait()
            x = one
            for _ in range(3000):
                x = x + one
            return x.tolist()

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        assert [thread.result() for thread in [in_thread(count) for _ in range(4)]] == [[3001, 3001]] * 4
    finally:
        sys.setswitchinterval(interval)


def test_short_lived_threads_and_executors_do_not_pile_up_queues(pair):
    kept = []
    for number in range(30):
        kept.append(in_thread(lambda number=number: far.full(2, number, device=W0)).result())
        pair.wait()
        with far.Executor():
            (kept[-1] + 1).wait()
    gc.collect()
    assert len(pair._state.executors.all) <= 4
    assert [int(tensor[0]) for tensor in kept] == list(range(30))


def test_a_cleared_failure_that_comes_back_discards_nothing_issued_before_it(pair, gate):
    x, y, failing, holding = far.ones(2, device=W0), far.ones(2, device=W1), gate(), gate()
    delayed, other = gate(), far.Executor()
    bad = failing(x, fail="old")
    with other:
        tainted = delayed(x) + bad
    failing.open()
    far.clear_error()
    earlier = holding(y) + 1
    user = tainted + 1
    delayed.open()
    eventually(lambda: state(user) == "failed", "the old failure to come back")
    pair.check_alive(W1)
    holding.open()
    assert far.clear_error().error.message == "old"
    assert earlier.tolist() == [2, 2]


def test_each_thread_on_a_synchronous_executor_gets_its_own_errors(pair):
    executor, x, local, done = far.Executor(asynchronous=False), far.ones(2, device=W0), far.ones(2), []

    def bystander():
        with executor:
            while not done:
                local + 1
                executor.wait()

    thread, interval = in_thread(bystander), sys.getswitchinterval()
    sys.setswitchinterval(1e-4)
    try:
        with executor:
            for _ in range(100):
                with pytest.raises(errors.OutOfRangeError):
                    fail(x)
    finally:
        done.append(True)
        sys.setswitchinterval(interval)
    thread.result()


def test_a_second_failure_is_not_hidden_by_seeing_the_first(pair, gate):
    a, b, slow = far.ones(2, device=W0), far.ones(2, device=W1), gate()
    first, second = slow(a, fail="first"), fail(b, "second")
    eventually(lambda: state(second) == "failed", "the later failure")
    slow.open()
    with pytest.raises(errors.OutOfRangeError, match="first"):
        first.numpy()
    with pytest.raises(errors.OutOfRangeError, match="second"):
        pair.close()
