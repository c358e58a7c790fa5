"""Seeded garbage against the session logic, with no network: the worker lives, and a bystander notices nothing."""

import logging
import random
import struct
import threading
from unittest import mock

import numpy as np
import pytest
from support.harness import eventually

from farside.core.errors import FarsideError
from farside.core.wire import protocol
from farside.core.wire.attrs import encode_attr
from farside.core.wire.codec import decode_value, encode_value
from farside.ops.table import OPS
from farside.transport.grpc.calls import IncomingCall
from farside.transport.grpc.channels import Dialer
from farside.transport.grpc.chunks import encode_chunks
from farside_protos import worker_pb2 as pb
from farside_server.config import Config
from farside_server.insight.queries import answer
from farside_server.rpc.transfers import Transfers
from farside_server.rpc.transports import Transports
from farside_server.sessions.worker import Worker

NUMBERS = [0, 1, 2, 3, 4, 8, 9, -1, -2, 255, 1 << 20, 1 << 40, (1 << 63) - 1, -(1 << 63)]
ATTRS = [None, 0, -1, 5, 1 << 70, 0.5, True, "x", b"x", (), (0, 0), (1 << 40, 1 << 40), ((),), np.dtype("int8")]
NAMES = ["axis", "shape", "dtype", "index", "keepdims", "axes", "k", "n", "graph", "junk"]


class Client:
    def __init__(self, worker, number):
        self.id = number.to_bytes(16)
        hello = pb.Hello(protocol=protocol.VERSION, session=self.id, create=True, job="worker", heartbeat_timeout=1)
        self.session = worker.attach(hello)[1].session

    def message(self, code=b"", controls=()):
        segments = [pb.Segment(code=code)]
        return pb.ClientMessage(number=self.session.replies.received + 1, segments=segments, controls=controls)

    def send(self, code=b"", controls=()):
        self.session.take_in(self.message(code, controls).SerializeToString())

    def fetch(self, tensor):
        self.send(controls=[pb.Control(fetch=pb.Fetch(request=1, tensor=tensor))])
        return eventually(lambda: self.session.replies.ready, "a reply").pop().value


def serve(worker, method, requests):
    """The worker's answers to a call of these messages."""
    answers = []
    getattr(Transfers(worker, Transports()), method)(IncomingCall(iter(requests), mock.Mock(), answers.append))
    return answers


def words(*values):
    return struct.pack(f"<{len(values)}q", *values)


def define(opcode, op, *inputs, **attrs):
    signature = pb.Signature(
        op=op,
        inputs=[pb.Signature.Input(spec=spec, inline=inline) for spec, inline in inputs],
        attrs={name: encode_attr(value) for name, value in attrs.items()},
    )
    return protocol.define_instruction(opcode, signature.SerializeToString())


PAIR = pb.Spec(dtype="int64", shape=[2])
UPLOAD = define(8, "to_device", (PAIR, True)) + words(8, 1, 20, 30)
ADD = define(9, "add", (PAIR, False), (PAIR, False))


def random_spec(rng):
    if rng.random() < 0.7:
        return PAIR
    dtype = rng.choice(["int64", "float32", "bool", "object", "", "V8"])
    return pb.Spec(dtype=dtype, shape=rng.choices(NUMBERS, k=rng.choice([0, 1, 2, 70])))


def random_code(rng, op_id):
    if rng.random() < 0.25:
        return random_open_code(rng, op_id)
    if rng.random() < 0.15:
        return words(*rng.choices(NUMBERS, k=rng.randrange(8))) + bytes(rng.choice([0, 0, 3]))
    inputs = [(random_spec(rng), False) for _ in range(rng.randrange(4))]
    attrs = {name: rng.choice(ATTRS) for name in rng.sample(NAMES, rng.choice([0, 0, 1, 2]))}
    op = rng.choice([name for name in sorted(OPS) if not name.startswith("test.")] + ["", "nothing"])
    ids = [rng.choice([1, 1, 1, op_id - 10, 77]) for _ in inputs]
    return words(protocol.RESUME, op_id) + define(10, op, *inputs, **attrs) + words(10, op_id, *ids)


def random_open_code(rng, op_id):
    cuts = [rng.choice(["", "", "i", "s", "t", "nn:", "x", "s" * 200]) for _ in range(rng.choice([0, 1, 2, 2, 3]))]
    op = rng.choice(["add", "negative", "matmul", "getitem", "gather", "setitem", "pow", "zeros", "real"])
    inputs = [pb.Signature.Input(spec=random_spec(rng), inline=rng.random() < 0.1, cut=cut) for cut in cuts]
    signature = pb.Signature(op=op, inputs=inputs, open=True, reuse=rng.random() < 0.3)
    if op.endswith("etitem"):
        signature.attrs["index"].CopyFrom(encode_attr(("...",)))
    own = [[1, *rng.choices(NUMBERS, k=sum(protocol.CUT_WORDS.get(letter, 0) for letter in cut))] for cut in cuts]
    definition = protocol.define_instruction(10, signature.SerializeToString())
    return words(protocol.RESUME, op_id) + definition + words(10, op_id, *[word for part in own for word in part])


def random_control(rng, own):
    queue, number = rng.choice([0, 0, 0, 1 << 16, 5, 1 << 60]), rng.choice(NUMBERS)
    value = pb.Value(spec=random_spec(rng), data=bytes(rng.choice([0, 5, 16])))
    return rng.choice(
        [
            pb.Control(),
            pb.Control(fetch=pb.Fetch(queue=queue, tensor=number)),
            pb.Control(send=pb.Send(tensor=number, to=pb.Endpoint(session=own, queue=queue), op_id=number)),
            pb.Control(send=pb.Send(tensor=number, to=pb.Endpoint(address="not an address"))),
            pb.Control(delivery=pb.Delivery(queue=queue, op_id=number, value=value)),
            pb.Control(adopt=pb.Adopt(ticket=1, queue=queue, op_id=number)),
            pb.Control(halt=pb.Halt(queue=queue, epoch=abs(number), after=number)),
            pb.Control(peer_lost=pb.PeerLost(queue=queue, through=number)),
        ]
    )


def corrupt(rng, data):
    data = bytearray(data)
    for _ in range(rng.choice([0, 0, 0, 0, 1, 3]) if data else 0):
        data[rng.randrange(len(data))] = rng.randrange(256)
    return bytes(data[: rng.randrange(len(data) + 1)] if rng.random() < 0.05 else data)


def random_transfer(rng, worker, own):
    number = rng.choice(NUMBERS)
    header = pb.PutHeader(session=own, spec=random_spec(rng), ticket=rng.randrange(3), op_id=number)
    chunks = [pb.Chunk(header=header)]
    chunks += [pb.Chunk(offset=rng.choice([0, 8, 99]), data=bytes(rng.choice([8, 16, 40]))) for _ in range(2)]
    serve(worker, "put", [corrupt(rng, chunk.SerializeToString()) for chunk in chunks])
    request = pb.GetRequest(session=own, tensor=number, offset=abs(rng.choice(NUMBERS)))
    serve(worker, "get", [corrupt(rng, request.SerializeToString())])
    parcel = pb.Parcel(session=own, deliveries=[pb.Delivery(op_id=number, value=pb.Value(spec=random_spec(rng)))])
    Transfers(worker, Transports()).deliver(corrupt(rng, parcel.SerializeToString()))


@pytest.fixture
def worker(caplog):
    caplog.set_level(logging.ERROR, "farside.worker")
    before = set(threading.enumerate())
    config = Config(None, 0, 0, devices=1, memory_limit=64 << 20, max_clients=1000)
    worker = Worker(config, Dialer(None, None, 1), answer)
    yield worker
    for stream in list(worker._streams.values()):
        worker.detach(stream)
    worker.end_all(10)
    assert worker.status().live_tensors == 0
    eventually(lambda: set(threading.enumerate()) <= before, "the worker's threads to end")


@pytest.mark.filterwarnings("error::pytest.PytestUnhandledThreadExceptionWarning")
@pytest.mark.parametrize("seed", range(6))
def test_garbage_affects_only_its_sender(worker, seed):
    rng = random.Random(seed)
    bystander = Client(worker, 0)
    bystander.send(UPLOAD + ADD)
    for number in range(1, 80):
        client = Client(worker, number)
        client.send(UPLOAD)
        for step in range(1, 12):
            controls = [random_control(rng, client.id)] if rng.random() < 0.15 else []
            message = client.message(random_code(rng, 10 * step), controls)
            client.session.take_in(corrupt(rng, message.SerializeToString()))
            client.session.replies.collect()
        random_transfer(rng, worker, client.id)
        bystander.send(words(9, number + 1, number, 1))
        assert decode_value(bystander.fetch(number + 1)).tolist() == [20 * (number + 1), 30 * (number + 1)]


@pytest.mark.parametrize(
    ("code", "complaint"),
    [
        (ADD + words(9, 2, 1, 404), "does not exist"),
        (define(9, "nothing") + words(9, 2), "no op named"),
        (define(9, "negative", (PAIR, False), junk=1) + words(9, 2, 1), "junk"),
        (define(9, "negative", (pb.Spec(dtype="int64", shape=[1]), False)) + words(9, 2, 1), "not what its signature"),
        (define(9, "negative", (pb.Spec(dtype="bfloat99", shape=[2]), False)) + words(9, 2, 1), "upgrade"),
        (define(9, "negative", (pb.Spec(dtype="int64", shape=[-2]), False)) + words(9, 2, 1), "negative or too large"),
    ],
)
def test_a_senseless_op_fails_like_any_other(worker, code, complaint):
    client = Client(worker, 0)
    client.send(UPLOAD + code)
    assert complaint in client.fetch(2).failure.message
    assert decode_value(client.fetch(1)).tolist() == [20, 30]


@pytest.mark.parametrize("code", [words(99, 2), words(8, 1, 0, 0), words(8, 2, 0), words(5), b"abc"])
def test_code_that_cannot_be_parsed_ends_the_session(worker, code):
    client = Client(worker, 0)
    client.send(UPLOAD)
    client.send(code)
    assert "could not accept" in eventually(lambda: client.session.farewell, "the session to end").message
    assert worker.sessions() == []


def test_a_shape_that_disagrees_with_its_bytes_is_refused():
    with pytest.raises(FarsideError, match="16 bytes, not 5"):
        decode_value(pb.Value(spec=PAIR, data=bytes(5)))


def test_a_chunk_out_of_place_is_refused(worker):
    client, array = Client(worker, 0), np.arange(400_000)
    header = pb.PutHeader(session=client.id, ticket=1, spec=encode_value(array, with_data=False).spec)
    first, _, third, _ = encode_chunks(array, 0)
    assert pb.Chunk.FromString(third).offset == 2 << 20
    *_, receipt = serve(worker, "put", [pb.Chunk(header=header).SerializeToString(), first, third])
    assert "the next of 3200000 is 1048576" in pb.Receipt.FromString(receipt).refusal.message


@pytest.mark.parametrize("piece", [8, 24, 64])
def test_code_cut_anywhere_runs_as_far_as_it_has_come(worker, piece):
    client, code = Client(worker, 0), UPLOAD + words(protocol.RESUME, 1) + ADD + words(9, 2, 1, 1, -1, 9, 3, 2)
    for start in range(0, len(code), piece):
        message = client.message(code[start : start + piece])
        message.segments[0].more = True
        client.session.take_in(message.SerializeToString())
    client.session.take_in(
        pb.ClientMessage(
            number=client.session.replies.received + 1, controls=[pb.Control(fetch=pb.Fetch(tensor=2))]
        ).SerializeToString()
    )
    assert decode_value(eventually(lambda: client.session.replies.ready, "a reply").pop().value).tolist() == [40, 60]
    client.send(words(2))
    assert decode_value(client.fetch(3)).tolist() == [80, 120]
