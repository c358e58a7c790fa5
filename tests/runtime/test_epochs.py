"""An `Epoch` alone: its phases, and how a handle's fate follows from its id."""

import pytest
from support.offline import Offline, fates

from farside import errors
from farside.core.wire.protocol import NEVER
from farside.runtime.execution.epoch import MOVES, Phase
from farside.runtime.execution.errors import Cause, ErrorState

RUNNING, HALTING, HALTED, CUT_OFF, LOST = Phase


@pytest.fixture
def rig():
    return Offline()


def failed_state(rig, op_id):
    state = ErrorState()
    state.add(op_id, Cause(rig.failure(rig.a, op_id), None))
    return state


def after(rig, past):
    """The epoch of four ops and their handles, after the first has run and then these events have come."""
    handles = [rig.issue(rig.a) for _ in range(4)]
    epoch, state = handles[0].epoch, failed_state(rig, 3)
    events = {
        "order": epoch.on_halt_ordered,
        "halt": lambda: epoch.on_halted(state, good=2),
        "fail": lambda: epoch.on_halted(state, good=2, failed=3, cause=state.root),
        "lose": lambda: epoch.on_worker_lost(state, state.root),
    }
    epoch.advance(1)
    for event in past.split():
        events[event]()
    return epoch, handles


# After these events, the phase that each further one leads to.
# fmt: off
EVENTS =         ("order",  "halt",  "lose")
TABLE = {
    "":          (HALTING, HALTED,  LOST),
    "order":     (HALTING, HALTED,  LOST),
    "halt":      (HALTED,  HALTED,  CUT_OFF),
    "halt lose": (CUT_OFF, CUT_OFF, CUT_OFF),
    "lose":      (LOST,    LOST,    LOST),
}
# fmt: on
CASES = [(past, event, phase) for past, row in TABLE.items() for event, phase in zip(EVENTS, row, strict=True)]


@pytest.mark.parametrize(("past", "event", "phase"), CASES)
def test_a_move(rig, past, event, phase):
    assert after(rig, f"{past} {event}")[0].phase is phase


def test_the_table_starts_from_every_phase_and_makes_every_move():
    made = {(after(Offline(), past)[0].phase, phase) for past, _, phase in CASES}
    assert {old for old, _ in made} == set(Phase)
    assert {(old, new) for old, new in made if old is not new} == {(old, new) for (old, _), new in MOVES.items()}


@pytest.mark.parametrize(
    ("past", "may_run", "hears", "expected"),
    [
        ("", True, True, "ready pending pending pending"),
        ("order", True, True, "ready pending pending pending"),
        ("order halt", False, True, "ready pending discarded discarded"),
        ("fail", False, True, "ready pending failed discarded"),
        ("lose", False, False, "ready lost lost lost"),
        # The first event that stops an epoch settles the fates.
        ("fail halt", False, True, "ready pending failed discarded"),
        ("fail lose", False, False, "ready pending failed discarded"),
        ("lose fail", False, False, "ready lost lost lost"),
    ],
)
def test_a_fate_follows_from_the_id(rig, past, may_run, hears, expected):
    epoch, handles = after(rig, past)
    assert (epoch.may_run, epoch.hears(0), epoch.hears(1), fates(*handles)) == (may_run, hears, False, expected)


@pytest.mark.parametrize(
    ("past", "op_id", "ending"),
    [
        ("fail", 3, "failed with that error"),
        ("fail", 4, "was discarded because of that error"),
        ("halt", 3, "was discarded because of that error"),
        ("lose", 2, "failed, because it was still pending"),
    ],
)
def test_a_handle_explains_its_fate(rig, past, op_id, ending):
    _, handles = after(rig, past)
    handles[0].check()
    with pytest.raises(errors.InvalidArgumentError, match=f"^op 3 failed; this tensor {ending}"):
        handles[op_id - 1].check()


def test_the_op_that_a_failed_receive_was_for_fails_too(rig):
    handles = [rig.receive(rig.a), rig.receive(rig.a), rig.issue(rig.a), rig.receive(rig.a), rig.issue(rig.a)]
    epoch = handles[0].epoch
    epoch.on_halted(failed_state(rig, 1), good=0, failed=1)
    assert fates(*handles) == "failed failed failed discarded discarded"
    assert (epoch.count_after(0), epoch.count_after(3), len(epoch.ops_after(0))) == (2, 1, 2)


def test_ops_that_ran_are_forgotten_and_all_that_settle_give_back_their_load(rig):
    epoch = rig.executor.epoch_for(rig.a)
    for load in (1, 2, 4, 8):
        rig.issue(rig.a, load=load, writes=("variable",))

    def advance(done):
        return epoch.advance(done), epoch.done, epoch.in_flight, len(epoch.writes), epoch.busy

    assert advance(1) == (1, 1, 3, 3, True)
    assert advance(0) == (0, 1, 3, 3, True)
    epoch.on_halted(failed_state(rig, 3), good=2, failed=3)
    assert advance(3) == (6, 3, 2, 2, True)
    assert advance(4) == (8, 4, 2, 2, False)
    assert epoch.queue.forgotten == 2


def test_a_successor_starts_afresh_where_the_queue_stopped(rig):
    epoch, _ = after(rig, "fail")
    epoch.advance(4)
    new = epoch.successor()
    assert (new.queue, new.number, new.phase, new.good) == (epoch.queue, 1, RUNNING, NEVER)
    assert (new.done, new.last, new.in_flight) == (4, 4, 0)
