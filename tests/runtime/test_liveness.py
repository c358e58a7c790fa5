"""When broken streams add up to a worker that is down. The times are made up."""

import random

import pytest

from farside.runtime.workers.liveness import Contact, Liveness
from farside.transport.faults import Broken, Fault

REFUSED, SILENT, OTHER = Fault.REFUSED, Fault.SILENT, Fault.OTHER
WELCOME, END = "welcome", "end"
GONE = "its process is gone (connection refused)"


def play(heartbeat, events):
    """A `Liveness` after these events, and its verdict on each break. A break is a time and a fault."""
    liveness, verdicts = Liveness(heartbeat), []
    for event in events:
        if event == WELCOME:
            liveness.on_welcome()
        elif event == END:
            liveness.on_end()
        else:
            now, fault = event
            verdicts.append(liveness.on_break(Broken(fault, fault.name), now))
    return liveness, verdicts


# The heartbeat timeout, the events, and the verdict on the last of them. No earlier one has any.
VERDICTS = {
    "no stream for the timeout": (8, [WELCOME, (10, OTHER), (17.9, OTHER), (18, OTHER)], "silent for 8 s (OTHER)"),
    "silence gets a second": (8, [WELCOME, (10, SILENT), (10.9, OTHER), (11, OTHER)], "silent for 8 s (OTHER)"),
    "or a quarter timeout": (2, [WELCOME, (10, SILENT), (10.4, OTHER), (10.5, SILENT)], "silent for 2 s (SILENT)"),
    "only the first fault sets the time": (8, [WELCOME, (10, OTHER), (11, SILENT), (17, SILENT)], None),
    "a welcome starts the time again": (8, [WELCOME, (10, OTHER), WELCOME, (17, OTHER), (24, OTHER)], None),
    "an end leaves nothing to time": (8, [WELCOME, (10, OTHER), END, (99, OTHER)], None),
    "silence before joining": (8, [(10, SILENT), (99, SILENT)], None),
    "a port that keeps refusing": (8, [WELCOME, (10, REFUSED), (10.39, REFUSED), (10.41, REFUSED)], GONE),
    "refusals before joining": (8, [(10, REFUSED), (10.41, REFUSED)], GONE),
    "refusals outrank silence": (2, [WELCOME, (10, REFUSED), (12, REFUSED)], GONE),
    "another fault ends the refusals": (8, [WELCOME, (10, REFUSED), (10.2, OTHER), (11, REFUSED)], None),
    "a welcome ends the refusals": (8, [(10, REFUSED), WELCOME, (11, REFUSED)], None),
}


@pytest.mark.parametrize(("heartbeat", "events", "verdict"), VERDICTS.values(), ids=VERDICTS)
def test_a_verdict(heartbeat, events, verdict):
    liveness, (*earlier, last) = play(heartbeat, events)
    assert (any(earlier), last, liveness.last_fault) == (False, verdict, events[-1][1].name)


@pytest.mark.parametrize(
    ("events", "now", "contact", "patience"),
    [
        ([], 10, Contact.NONE, 8),
        ([WELCOME], 10, Contact.STREAMING, 8),
        ([WELCOME, END], 10, Contact.NONE, 8),
        ([WELCOME, (10, OTHER)], 13, Contact.RESUMING, 5),
        ([WELCOME, (10, SILENT)], 10, Contact.RESUMING, 1),
        ([WELCOME, (10, OTHER)], 99, Contact.RESUMING, 0.05),
        ([WELCOME, (10, OTHER), (18, OTHER)], 18, Contact.NONE, 8),
    ],
)
def test_the_next_stream_gets_the_time_that_is_left(events, now, contact, patience):
    liveness, _ = play(8, events)
    assert (liveness.contact, liveness.patience(now)) == (contact, patience)


@pytest.mark.parametrize("seed", range(5))
def test_a_verdict_is_neither_hasty_nor_late(seed):
    rng, now, heartbeat = random.Random(seed), 1.0, 2
    liveness, broke_at = Liveness(heartbeat), None
    for _ in range(1000):
        now += rng.choice([0.02, 0.2, 1])
        if rng.random() < 0.2:
            liveness.on_welcome()
            continue
        before = liveness.contact
        broke_at = now if before is Contact.STREAMING else broke_at
        verdict = liveness.on_break(Broken(rng.choice(list(Fault)), "broken"), now)
        if before is Contact.NONE:
            assert verdict in (None, GONE) and liveness.contact is Contact.NONE
        elif verdict:
            assert now - broke_at >= 0.4 and liveness.contact is Contact.NONE
        else:
            assert now < broke_at + heartbeat and liveness.contact is Contact.RESUMING
        assert 0 < liveness.patience(now) <= heartbeat + 1e-9
