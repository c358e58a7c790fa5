"""An `ExecutorState` with no network and no thread. The tests say what the workers report, and in which order."""

import random
from collections import Counter, deque
from dataclasses import dataclass

import pytest
from support.offline import NO_WAIT, Offline, fates

from farside import errors
from farside.core.wire import protocol
from farside.runtime.execution import executor_state
from farside.runtime.execution.epoch import Phase
from farside_protos import worker_pb2 as pb


@pytest.fixture
def rig():
    return Offline()


def halts(rig):
    """For each device, the ids after which it has been told to halt."""
    return [[halt.after for halt in rig.orders(device, "halt")] for device in rig.devices]


def test_a_failure_halts_the_busy_queues_and_stops_all_issuing(rig):
    handles = [rig.issue(device) for device in (rig.b, rig.c, rig.a, rig.c, rig.a)]
    rig.report(rig.b, 1)
    rig.report(rig.a, 5, good=0, failed=3)
    assert halts(rig) == [[3], [], [3]] and rig.c.worker.urgent
    assert fates(*handles) == "ready pending failed pending discarded"
    with pytest.raises(errors.InvalidArgumentError, match=r"(?s)op 3 failed.*clear_error"):
        rig.issue(rig.b)


@pytest.mark.parametrize(("order", "told"), [((1, 2), [1]), ((2, 1), [2, 1])])
def test_the_earliest_failure_is_the_root_whichever_is_heard_first(rig, order, told):
    handles = [rig.issue(device) for device in rig.devices]
    for op_id in order:
        rig.report(rig.devices[op_id - 1], op_id, good=0, failed=op_id)
    assert halts(rig)[2] == told
    rig.report(rig.c, 3, good=0)
    for op_id, handle in enumerate(handles[:2], 1):
        with pytest.raises(errors.InvalidArgumentError, match=f"^op {op_id} failed"):
            handle.check()
    report = rig.clear()
    assert [error.message for error in (report.error, *report.other_errors)] == ["op 1 failed", "op 2 failed"]


@pytest.mark.parametrize(
    ("executor", "cleared", "fate", "told"),
    [(0, False, "discarded", 1), (1, False, "failed", 2), (0, True, "failed", 2)],
    ids=["its own", "another executor's", "its own, but cleared"],
)
def test_a_failure_that_a_queue_passes_on(rig, executor, cleared, fate, told):
    rig.issue(rig.a)
    if cleared:
        rig.report(rig.a, 1, good=0, failed=1)
        rig.clear()
    user, _ = rig.issue(rig.b), rig.issue(rig.c)
    rig.report(rig.b, 2, good=0, failed=2, failure=rig.failure(rig.a, 1, executor))
    assert (fates(user), halts(rig)[2]) == (fate, [told])


def test_an_error_is_raised_and_cleared_only_when_no_other_can_follow(rig):
    rig.issue(rig.c), rig.issue(rig.a)
    rig.report(rig.a, 2, good=0, failed=2)
    for wait in (rig.executor.wait, rig.executor.clear):
        with pytest.raises(errors.DeadlineExceededError):
            wait(NO_WAIT)
    rig.report(rig.c, 1)
    for _ in range(2):
        with pytest.raises(errors.InvalidArgumentError, match="op 2 failed"):
            rig.executor.wait(NO_WAIT)
    assert rig.clear().error.message == "op 2 failed"
    assert rig.clear() is None


def test_clearing_starts_a_new_epoch_on_each_queue_that_was_told_to_halt(rig):
    handles = [rig.issue(device, writes=(f"v{n}",)) for n, device in enumerate((rig.b, rig.c, rig.a, rig.a), 1)]
    rig.report(rig.b, 1)
    rig.report(rig.a, 4, good=0, failed=3)
    rig.report(rig.c, 2)
    report = rig.clear()
    assert (report.discarded, report.missed_updates, report.unknown_ops) == ({rig.a.name: 1}, ["v3", "v4"], [])
    epochs = [rig.executor.epochs[device] for device in rig.devices]
    resume = protocol.pack_pair(protocol.RESUME, 1)
    assert [(epoch.number, epoch.code.endswith(resume)) for epoch in epochs] == [(1, True), (0, False), (1, True)]
    assert [rig.executor.accepts(handle.epoch) for handle in handles] == [True, False, False, False]

    handles.append(rig.issue(rig.a))
    rig.report(rig.a, 5, epoch=0, good=0, failed=3)
    assert (fates(*handles), rig.executor.errors) == ("ready ready failed discarded pending", None)


def test_a_lost_worker_fails_what_was_pending_once(rig):
    handles = [rig.issue(device, load=1) for device in (rig.a, rig.b, rig.a, rig.c)]
    rig.report(rig.a, 1)
    rig.a.worker.on_down("gone")
    assert fates(*handles) == "lost lost lost pending"
    assert [told[-1] for told in halts(rig)] == [0, 0, 2]
    assert [(notice.task, notice.through) for notice in rig.orders(rig.c, "peer_lost")] == [(rig.a.worker.task, 4)]
    rig.executor.on_worker_lost(rig.a.worker, "gone again")

    rig.a.worker.on_welcome(pb.Welcome())
    rig.report(rig.a, 3)
    rig.report(rig.c, 4, good=0)
    assert (fates(*handles), rig.executor.sequencer.load) == ("ready lost lost discarded", 0)
    report = rig.clear()
    assert (report.error.message, report.error.device, report.other_errors) == ("gone", rig.b.name, [])
    assert [op.device for op in report.unknown_ops] == [rig.b.name, rig.a.name]


def test_a_worker_lost_after_it_halted_leaves_nothing_unknown(rig):
    handles = [rig.issue(rig.a) for _ in range(3)]
    rig.report(rig.a, 1, good=0, failed=1)
    rig.a.worker.on_down("gone")
    report = rig.clear()
    assert fates(*handles) == "failed discarded discarded"
    assert (report.other_errors, report.discarded, report.unknown_ops) == ([], {rig.a.name: 2}, [])


@pytest.mark.parametrize(("outage", "fate"), [("on_down", "ready"), ("on_session_lost", "lost")])
def test_an_idle_worker_that_is_lost_leaves_no_error_state(rig, outage, fate):
    old = rig.issue(rig.a)
    old.epoch.scope = "open"
    rig.report(rig.a, 1)
    getattr(rig.a.worker, outage)("gone")
    with pytest.raises(errors.UnavailableError, match="gone"):
        rig.issue(rig.a)
    assert (fates(old), old.epoch.scope, rig.executor.errors) == ("lost", None, None)
    rig.a.worker.on_welcome(pb.Welcome())
    new = rig.issue(rig.a)
    assert (fates(old), new.epoch is old.epoch) == (fate, fate == "ready")


def test_a_draining_worker_finishes_its_ops_and_takes_no_more(rig):
    handle = rig.issue(rig.a)
    rig.a.worker.on_message(pb.WorkerMessage(number=1, draining=True))
    with pytest.raises(errors.UnavailableError, match="is shutting down"):
        rig.issue(rig.a)
    rig.report(rig.a, 1)
    assert (fates(handle), rig.clear()) == ("ready", None)


def test_cancelling_discards_what_has_not_started(rig):
    handles = [rig.issue(device) for device in (rig.c, rig.b, rig.a, rig.a)]
    rig.report(rig.c, 1)
    rig.report(rig.b, 2)
    assert (rig.executor.cancel(), halts(rig)[0][-1], rig.executor.unseen()) == ([rig.a.worker], 0, None)
    rig.report(rig.a, 4, good=3)
    assert fates(*handles) == "ready ready ready discarded"
    assert isinstance(rig.clear().error, errors.CancelledError)


def test_cancelling_comes_after_the_failure_of_any_op_issued_before_it(rig):
    rig.issue(rig.a)
    rig.executor.cancel()
    rig.report(rig.a, 1, good=0, failed=1)
    report = rig.clear()
    assert (report.error.message, *map(type, report.other_errors)) == ("op 1 failed", errors.CancelledError)
    assert report.discarded == {}


def test_a_synchronous_executor_raises_a_failure_once():
    rig = Offline(asynchronous=False)
    rig.issue(rig.a)
    rig.report(rig.a, 1, good=0, failed=1)
    with pytest.raises(errors.InvalidArgumentError, match="op 1 failed"):
        rig.issue(rig.a)
    assert rig.issue(rig.a).epoch.number == 1


@pytest.mark.parametrize("load", [0, executor_state.MAX_BYTES_IN_FLIGHT // 2], ids=["ops", "bytes"])
def test_issuing_waits_for_room(rig, monkeypatch, load):
    monkeypatch.setattr(executor_state, "MAX_OPS_IN_FLIGHT", 100 if load else 2)
    rig.issue(rig.a, load=load), rig.issue(rig.c, load=load)
    with pytest.raises(errors.DeadlineExceededError, match="room to issue"):
        rig.issue(rig.b, load=load)
    rig.report(rig.a, 1)
    rig.issue(rig.b, load=load)


def test_an_op_larger_than_the_bound_is_admitted_alone(rig):
    rig.issue(rig.a, load=2 * executor_state.MAX_BYTES_IN_FLIGHT)
    with pytest.raises(errors.DeadlineExceededError):
        rig.issue(rig.a)


def test_a_wait_sends_the_ops_and_ends_when_they_have_settled(rig):
    rig.issue(rig.a), rig.issue(rig.c)
    rig.report(rig.c, 2)
    with pytest.raises(errors.DeadlineExceededError, match="issued ops"):
        rig.executor.wait(NO_WAIT)
    assert rig.a.worker.urgent

    def later(ready, deadline, what, meanwhile):
        rig.report(rig.a, 1)
        rig.issue(rig.a)
        assert ready()

    rig.executor.sequencer.signal.wait_until = later
    rig.executor.wait(NO_WAIT)


@pytest.mark.parametrize(
    "stop",
    [
        lambda rig: rig.report(rig.a, 1, good=0, failed=1),
        lambda rig: rig.a.worker.on_down("gone"),
        lambda rig: rig.executor.cancel(),
    ],
    ids=["failure", "lost worker", "cancel"],
)
def test_an_error_wakes_the_waiters_and_keeps_ops_off_the_fast_path(rig, stop):
    sequencer, seen = rig.executor.sequencer, []
    epoch = rig.issue(rig.a).epoch
    epoch.scope = epoch.thread = "open"
    sequencer.signal.notify = lambda: seen.append(rig.executor.errors is not None)
    assert sequencer.admitted
    stop(rig)
    assert (seen, sequencer.admitted) == ([True], 0)
    rig.report(rig.a, 1, good=0)
    rig.clear()
    assert (epoch.scope, epoch.thread, epoch.in_flight) == (None, None, 0)


def test_an_executor_is_adopted_only_with_no_owner_no_work_and_no_unseen_error(rig):
    heir = Offline()
    assert not rig.executor.adopt(heir, True)
    handle = rig.issue(rig.a)
    rig.executor._owner = None
    assert not rig.executor.adopt(heir, True)
    rig.report(rig.a, 1, good=0, failed=1)
    assert not rig.executor.adopt(heir, True)
    with pytest.raises(errors.InvalidArgumentError):
        handle.check()
    assert rig.executor.adopt(heir, True) and rig.executor.errors is None


@dataclass
class Issued:
    handle: object
    load: int
    truth: str = "pending"  # what its worker did with it
    fate: str = "pending"  # what the client last said while that worker was up


class Walk:
    """Queues that run their ops in order, fail at random, and hear of halts and report progress when they please."""

    def __init__(self, seed):
        self.rng, self.rig = random.Random(seed), Offline()
        self.ops, self.uncleared, self.outcomes = [], [], Counter()
        self.waiting, self.progress, self.limits = {}, {}, {}  # by epoch

    def issue(self, device):
        if self.rig.executor.errors is None and device.worker.status.reason is None:
            load = self.rng.randrange(3)
            op = Issued(self.rig.issue(device, load=load, writes=(str(len(self.ops)),)), load)
            self.waiting.setdefault(op.handle.epoch, deque()).append(op)
            self.uncleared.append((str(len(self.ops)), op))
            self.ops.append(op)

    def run(self, device):
        epoch = self.rig.executor.epochs.get(device)
        if self.waiting.get(epoch):
            op, progress = self.waiting[epoch].popleft(), self.progress.setdefault(epoch, {"done": 0})
            stopped = "good" in progress or op.handle.id > self.limits.get(epoch, protocol.NEVER)
            op.truth = "discarded" if stopped else "failed" if self.rng.random() < 0.15 else "ready"
            if op.truth != "ready" and "good" not in progress:
                progress |= {"good": progress["done"], "failed": op.handle.id if op.truth == "failed" else 0}
            progress["done"] = op.handle.id

    def hear(self, device):
        if epoch := self.rig.executor.epochs.get(device):
            afters = [halt.after for halt in self.rig.orders(device, "halt") if halt.epoch == epoch.number]
            self.limits[epoch] = min(afters, default=protocol.NEVER)

    def report(self, device):
        epoch = self.rig.executor.epochs.get(device)
        if epoch in self.progress and not (device.worker.status.outage or epoch.queue.session.lost):
            self.rig.report(device, **self.progress[epoch])

    def lose(self, device):
        self.rng.choice([device.worker.on_down, device.worker.on_session_lost])("gone")

    def rejoin(self, device):
        device.worker.on_welcome(pb.Welcome())

    def cancel(self, device):
        self.rig.executor.cancel()

    def clear(self, device):
        if self.rig.executor.errors is None or self.rig.executor.busy:
            return
        report = self.rig.clear()
        missed = {name: op for name, op in self.uncleared if op.handle.id > op.handle.epoch.good}
        counts = Counter(fates(op.handle) for op in missed.values())
        assert sorted(report.missed_updates) == sorted(missed)
        assert (sum(report.discarded.values()), len(report.unknown_ops)) == (counts["discarded"], counts["lost"])
        failures = [error.message for error in (report.error, *report.other_errors) if error.message.startswith("op")]
        assert failures == [f"op {op.handle.id} failed" for op in missed.values() if fates(op.handle) == "failed"]
        self.uncleared = []
        self.outcomes += counts

    def check(self):
        executor = self.rig.executor
        for op in self.ops[-40:]:
            fate, epoch = fates(op.handle), op.handle.epoch
            assert fate in ("pending", "lost", op.truth) or (fate, op.truth) == ("discarded", "pending")
            if not (epoch.worker.status.outage or epoch.queue.session.lost):
                assert op.fate in ("pending", fate), "a fate is final"
                op.fate = fate
        unsettled = [op for _, op in self.uncleared if op.handle.id > op.handle.epoch.done]
        assert executor.sequencer.load == sum(op.load for op in unsettled)
        assert executor.busy == bool(unsettled)
        for epoch in executor.epochs.values():
            assert not (epoch.busy and epoch.worker.status.outage), "nothing waits for a worker that is down"
            if executor.errors is None:
                assert epoch.phase is Phase.RUNNING
            elif epoch.busy:
                assert epoch.phase is not Phase.RUNNING


@pytest.mark.parametrize("seed", range(10))
def test_a_random_walk(seed):
    walk = Walk(seed)
    steps = {"issue": 30, "run": 25, "hear": 8, "report": 15, "lose": 1, "rejoin": 6, "cancel": 0.3, "clear": 10}
    for step in walk.rng.choices(list(steps), weights=steps.values(), k=1500):
        getattr(walk, step)(walk.rng.choice(walk.rig.devices))
        walk.check()
    assert set(walk.outcomes) == {"failed", "discarded", "lost"}
