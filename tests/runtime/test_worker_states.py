"""A `RemoteWorker` alone. The tests play its connection, so there is no network and no thread."""

import itertools
import random
from types import SimpleNamespace

import numpy as np
import pytest

from farside import errors
from farside.core.waiting import Deadline
from farside.runtime.lifetime import Lifetime
from farside.runtime.workers.session import QueueEnd
from farside.runtime.workers.status import MOVES, State
from farside.runtime.workers.worker import RemoteWorker
from farside.transport.faults import Broken, Fault
from farside_protos import worker_pb2 as pb

JOINING, UP, DRAINING, DOWN, REFUSED, RETIRED = State
NO_WAIT = Deadline(0)


class Watcher:
    """A worker's listener and its transfers. It notes each call, and fails if the worker's lock is held."""

    def __init__(self):
        self.heard = []
        self.lifetime = Lifetime()
        self.during_transfer = lambda: None
        self.worker = RemoteWorker("job", 1, "host:1", self.lifetime, self, self)

    def note(self, *news):
        assert not self.worker._lock._is_owned()
        self.heard.append(news)

    def on_new_session(self, worker):
        self.note("new session", worker.status.state)

    def on_status(self, worker):
        self.note("status", worker.status.state)

    def on_outage(self, worker, reason):
        self.note("outage", reason)

    def on_undelivered(self, undelivered):
        self.note("undelivered")

    def abort(self):
        self.note("abort")

    def run(self, what, nbytes, address, work, deadline):
        address()
        self.during_transfer()
        raise Broken(Fault.OTHER, "reset")


def tell(worker, **fields):
    worker.on_message(pb.WorkerMessage(number=worker.session.received + 1, **fields))


# Each event that has a reason gives its own name as that.
EVENTS = {
    "welcome": lambda worker: worker.on_welcome(pb.Welcome()),
    "drain": lambda worker: tell(worker, draining=True),
    "down": lambda worker: worker.on_down("down"),
    "refuse": lambda worker: worker.on_refusal(errors.FailedPreconditionError("refuse")),
    "lose": lambda worker: worker.on_session_lost("lose"),
    "retire": lambda worker: worker.retire("retire"),
}
OUTAGES = ["down", "refuse", "lose", "retire"]

# After these events, the state that each further one leads to. None: the move is refused, and nobody is told.
# fmt: off
TABLE = {
    #                       welcome   drain     down  refuse   lose  retire
    "":                    (UP,       None,     DOWN, REFUSED, DOWN, RETIRED),
    "welcome":             (None,     DRAINING, DOWN, REFUSED, DOWN, RETIRED),
    "welcome drain":       (None,     None,     DOWN, REFUSED, DOWN, RETIRED),
    "down":                (UP,       DRAINING, DOWN, REFUSED, DOWN, RETIRED),
    "refuse":              (UP,       DRAINING, DOWN, REFUSED, DOWN, RETIRED),
    "welcome down":        (UP,       DRAINING, DOWN, REFUSED, DOWN, RETIRED),
    "welcome drain down":  (DRAINING, DRAINING, DOWN, REFUSED, DOWN, RETIRED),
    "welcome drain lose":  (UP,       DRAINING, DOWN, REFUSED, DOWN, RETIRED),
    "retire":              (None,     None,     None, None,    None, None),
    "welcome retire":      (None,     None,     None, None,    None, None),
}
# fmt: on
CASES = [(past, event, state) for past, row in TABLE.items() for event, state in zip(EVENTS, row, strict=True)]


def after(past):
    """A worker that has been through these events, and its watcher, which has heard nothing yet."""
    watcher = Watcher()
    for event in past.split():
        EVENTS[event](watcher.worker)
    watcher.heard.clear()
    return watcher.worker, watcher


def once_woken(worker, action):
    """Act where the sender would, which is after a request is posted and before its caller waits."""
    actions = [action]
    worker.wakeups = SimpleNamespace(put=lambda _: actions and actions.pop()())


@pytest.mark.parametrize(("past", "event", "state"), CASES)
def test_a_move(past, event, state):
    worker, watcher = after(past)
    before = worker.status
    EVENTS[event](worker)
    assert [news for news in watcher.heard if news[0] == "status"] == ([("status", state)] if state else [])
    assert worker.status.state is state if state else worker.status is before


def test_the_table_makes_every_legal_move():
    made = {(after(past)[0].status.state, state) for past, _, state in CASES if state}
    assert made == {(old, new) for old in State for new in MOVES[old]}


@pytest.mark.parametrize(
    ("past", "event", "heard"),
    [
        ("", "welcome", [("new session", JOINING), ("status", UP)]),
        ("", "down", [("status", DOWN)]),
        ("welcome", "welcome", []),
        ("welcome", "drain", [("status", DRAINING)]),
        ("welcome", "down", [("status", DOWN), ("outage", "down"), ("abort",)]),
        ("welcome", "refuse", [("status", REFUSED), ("outage", "refuse"), ("abort",)]),
        ("welcome", "retire", [("status", RETIRED), ("outage", "retire"), ("abort",)]),
        ("welcome drain", "lose", [("status", DOWN), ("outage", "lose"), ("abort",)]),
        ("welcome down", "lose", [("status", DOWN)]),
        ("welcome down", "welcome", [("status", UP)]),
        ("welcome drain down", "welcome", [("status", DRAINING)]),
        ("welcome lose", "welcome", [("new session", DOWN), ("status", UP)]),
        ("retire", "welcome", []),
        ("welcome retire", "lose", []),
    ],
)
def test_what_the_listener_hears(past, event, heard):
    worker, watcher = after(past)
    EVENTS[event](worker)
    assert watcher.heard == heard


def test_only_the_first_welcome_of_a_session_describes_the_worker():
    worker, _ = after("")
    for event, replica, kept in [("down", 1, 1), ("down", 2, 1), ("lose", 3, 3)]:
        EVENTS[event](worker)
        worker.on_welcome(pb.Welcome(replica=replica))
        assert (worker.welcome.replica, worker.task) == (kept, f"/job:job/replica:{kept}/task:1")


def test_retiring_twice_keeps_the_first_reason_and_finishes_the_job():
    worker, watcher = after("welcome")

    def interrupt(worker):
        raise KeyboardInterrupt

    watcher.on_status = interrupt
    with pytest.raises(KeyboardInterrupt):
        worker.retire("first")
    worker.retire("second")
    assert watcher.heard == [("outage", "first"), ("abort",)]
    assert (worker.status.reason, worker.session.lost) == ("first", "first")
    assert worker.session.closing and worker.urgent


def test_a_forks_child_retires_the_worker_without_telling_anyone():
    worker, watcher = after("welcome")
    worker.disown("forked")
    assert (worker.status.state, worker.session.lost, watcher.heard) == (RETIRED, "forked", [])
    assert not worker.session.has_work()


def test_a_message_that_is_sent_again_counts_once():
    worker, watcher = after("welcome")
    worker.session.attach(QueueEnd(7, bytearray(), int, lambda progress: watcher.note("done", progress.done), list))
    for number in (1, 1, 2, 1):
        progress = pb.Progress(queue=7, done=number)
        worker.on_message(pb.WorkerMessage(number=number, progress=[progress], undelivered=[pb.Undelivered()]))
    assert watcher.heard == [("done", 1), ("undelivered",), ("done", 2), ("undelivered",)]


@pytest.mark.parametrize(
    ("fields", "urgent", "answers"), [({}, False, 0), ({"draining": True}, True, 0), ({"wanted": 1}, True, 1)]
)
def test_a_message_confirms_what_was_sent_and_may_need_an_answer_at_once(fields, urgent, answers):
    worker, _ = after("welcome")
    session = worker.session
    session.outbox.add(pb.ClientMessage())
    tell(worker, received=1, **fields)
    assert (session.outbox.confirmed, worker.urgent, len(session.controls)) == (1, urgent, answers)


@pytest.mark.parametrize("draining", [False, True])
def test_a_request_gets_its_own_reply(draining):
    worker, _ = after("welcome")

    def reply():
        request = worker.session.queries[0].request
        tell(worker, draining=draining)
        tell(worker, replies=[pb.Reply(request=request + 1), pb.Reply(request=request, payload=b"mine")])

    once_woken(worker, reply)
    assert worker.query(0, NO_WAIT).payload == b"mine"
    assert not worker._requests


@pytest.mark.parametrize(("past", "event"), list(itertools.product(["welcome", "welcome drain"], OUTAGES)))
def test_an_outage_fails_a_pending_request(past, event):
    worker, _ = after(past)
    once_woken(worker, lambda: EVENTS[event](worker))
    with pytest.raises(errors.UnavailableError, match=f"^{event}$"):
        worker.fetch(worker.session, pb.Fetch(tensor=1), NO_WAIT)
    assert not worker._requests


@pytest.mark.parametrize(("event", "survives"), [("down", True), ("refuse", True), ("lose", False)])
def test_a_worker_that_comes_back_has_its_tensors_unless_it_lost_the_session(event, survives):
    worker, _ = after("welcome")
    session = worker.session
    EVENTS[event](worker)
    EVENTS["welcome"](worker)
    with pytest.raises(errors.DeadlineExceededError if survives else errors.UnavailableError):
        worker.fetch(session, pb.Fetch(tensor=1), NO_WAIT)
    assert (worker.session is session, bool(session.controls)) == (survives, survives)


@pytest.mark.parametrize(
    ("past", "during", "error", "message"),
    [
        ("welcome", "drain", errors.UnavailableError, "host:1 broke off the upload: reset$"),
        ("welcome", "down", errors.UnavailableError, "^down$"),
        ("welcome", "close", errors.FailedPreconditionError, "^closed$"),
        ("welcome lose", "close", errors.UnavailableError, "^lose$"),
    ],
)
def test_a_broken_transfer_gives_the_deepest_reason(past, during, error, message):
    worker, watcher = after(past)
    events = EVENTS | {"close": lambda _: setattr(watcher.lifetime, "closed", "closed")}
    watcher.during_transfer = lambda: events[during](worker)
    with pytest.raises(error, match=message):
        worker.upload(worker.session, 1, np.ones(1), NO_WAIT)


@pytest.mark.parametrize("seed", range(5))
def test_a_random_walk(seed):
    rng = random.Random(seed)
    for _ in range(20):
        worker, watcher = after("")
        for event in rng.choices(list(EVENTS), weights=[12, 3, 4, 2, 3, 1], k=30):
            if event == "drain" and worker.status.outage:
                continue  # a connection passes on no message before the welcome
            before, session = worker.status, worker.session
            watcher.heard.clear()
            EVENTS[event](worker)
            status, kinds = worker.status, [news[0] for news in watcher.heard]

            assert status is before or status.state in MOVES[before.state]
            assert kinds.count("status") == (status is not before)
            assert (status.reason is None) == (status.state is UP)
            assert (status.outage is None) == (status.state in (UP, DRAINING))
            assert (status.refusal is not None) == (status.state is REFUSED)
            cut = event == "retire" or bool(status.outage and not before.outage)
            assert kinds.count("outage") == kinds.count("abort") == cut
            assert (worker.session is not session) == (event == "lose" and before.state is not RETIRED)
            assert bool(session.lost) == (worker.session is not session or status.state is RETIRED)
            if not status.outage:
                assert session.established and bool(session.drain_notice) == (status.state is DRAINING)

            asked = len(worker.session.queries)
            with pytest.raises(errors.UnavailableError if status.outage else errors.DeadlineExceededError):
                worker.query(0, NO_WAIT)
            assert len(worker.session.queries) - asked == (not status.outage)
