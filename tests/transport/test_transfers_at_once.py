"""Several tensors on their way from one worker to another."""

import contextlib
import threading
from unittest import mock

import numpy as np
import pytest
from support.harness import DATA_PORT, GRPC, W0, W1, choose_transport, eventually

import farside as far
from farside.core.traffic import TrafficMeter
from farside.transport.grpc.channels import Dialer
from farside.transport.transfer import Transfer
from farside_protos import worker_pb2 as pb
from farside_server.execution.outflow import Item, Outflow
from farside_server.sessions.peers import PeerSender
from farside_server.sessions.schedule import AT_ONCE, Schedule

MIB = 1 << 20


def has_arrived(x):
    return far.debug_info(x).state == "ready"


def test_large_copies_go_at_once_and_smaller_ones_pass_them(fleet, monkeypatch):
    choose_transport(monkeypatch, DATA_PORT)
    fleet.transport = DATA_PORT
    first, second = fleet.workers(2)
    context, link = fleet.connect(first, second), fleet.link(second)
    context._state.roster.workers[1].peer_address = link.address
    link.warm(W0, W1)
    link.data.hold_after = 2 * MIB

    def copy(nbytes, value):
        with far.Executor():
            return far.full(nbytes, value, dtype=np.uint8, device=W0).to_device(W1)

    large = []
    while len(link.data.held) < AT_ONCE:  # a copy may end on gRPC, before a data connection has been dialled for it
        held = len(link.data.held)
        large.append(copy(32 * MIB, len(large)))
        eventually(lambda held=held: len(link.data.held) > held or has_arrived(large[-1]), "the copy to stop")
    large.append(copy(32 * MIB, len(large)))
    for nbytes in (8, 200_000, MIB // 2):
        assert np.array_equal(copy(nbytes, 9).numpy(), np.full(nbytes, 9))
    assert len(link.data.held) == AT_ONCE
    link.data.release()
    for value, tensor in enumerate(large):
        assert (tensor.numpy() == value).all()


def test_a_small_copy_passes_a_large_one_on_grpc_too(fleet, monkeypatch):
    choose_transport(monkeypatch, GRPC)
    first, second = fleet.workers(2)
    context, proxy = fleet.connect(first, second), fleet.proxy(second)
    context._state.roster.workers[1].peer_address = proxy.address
    proxy.hold_after = 4 * MIB
    with far.Executor():
        large = far.ones(32 * MIB, dtype=np.uint8, device=W0).to_device(W1)
    eventually(lambda: proxy.held, "the large copy to be under way")
    assert far.arange(3, device=W0).to_device(W1).tolist() == [0, 1, 2]
    proxy.release()
    assert large.numpy().all()


def item(queue, op_id, nbytes=MIB):
    return Item(queue, op_id, 0, np.broadcast_to(np.uint8(0), nbytes), None)


def scheduled(*items):
    schedule = Schedule()
    for each in items:
        schedule.add(each)
    return schedule


def test_tensors_for_one_queue_find_room_in_the_order_of_their_ops():
    late, early, other = item(1, 8), item(1, 5), item(2, 9)
    schedule = scheduled(late, early, other)
    assert list(iter(schedule.start_next, None)) == [early, other]
    schedule.found_room(early)
    assert schedule.start_next() is late
    schedule.add(earliest := item(1, 2))
    assert schedule.start_next() is earliest  # though `late` has no room, since that may be waiting for this one


@pytest.mark.parametrize(("nbytes", "starts"), [(4 * MIB, False), (MIB + 1, False), (MIB, True)])
def test_only_a_much_smaller_tensor_starts_beside_a_full_set(nbytes, starts):
    schedule = scheduled(*(item(queue, 1, 4 * MIB) for queue in range(AT_ONCE)), last := item(99, 1, nbytes))
    started = list(iter(schedule.start_next, None))
    assert started[AT_ONCE:] == [last] * starts
    schedule.finish(started[0])
    assert schedule.start_next() is (None if starts else last)


def test_withdrawing_takes_only_what_has_not_started():
    first, second = item(1, 1), item(1, 2)
    schedule = scheduled(first, second)
    assert (schedule.start_next(), schedule.withdraw(), schedule.busy) == (first, [second], True)
    schedule.finish(first)
    assert not schedule.busy


def test_a_thread_that_could_not_start_fails_only_its_own_tensor(monkeypatch):
    sent, undelivered, outflow = [], [], Outflow()
    monkeypatch.setattr(Transfer, "put", lambda self, header, *_: sent.append(header.op_id))
    to, dialer = pb.Endpoint(task=W1, address="127.0.0.1:1"), Dialer(None, None, heartbeat_timeout=15)
    sender = PeerSender(W0, to, dialer, TrafficMeter(), outflow, undelivered.append, lambda *_: None)
    with contextlib.closing(sender):
        with mock.patch.object(threading.Thread, "start", side_effect=RuntimeError("can't start new thread")):
            sender.add(item(1, 1))
        sender.add(item(1, 2))
        eventually(lambda: not sender.busy, "the second tensor to leave")
    assert sent == [2]
    assert [each.delivery.op_id for each in undelivered] == [1]
    assert not outflow
