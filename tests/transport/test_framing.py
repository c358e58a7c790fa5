"""The frames of a data connection, whatever way the network cuts its bytes up, and wherever it ends."""

import contextlib
import random
import socket
import struct

import numpy as np
import pytest
import trustme
from support.harness import in_thread

from farside.core.wire.protocol import MAX_MESSAGE_BYTES
from farside.errors import InvalidArgumentError
from farside.transport.credentials import TLS
from farside.transport.pipes import Sink
from farside.transport.tcp.pipe import DataPipe
from farside.transport.tcp.secure import SecurePipe
from farside.transport.terms import caller_terms, serving_context

PULSE = "pulse"
SIZES = [0, 1, 3, 4, 5, 19, 20, 21, 1000, 16383, 16384, 16385, 65532, 65536, 70_000, 300_000]


@pytest.fixture(scope="module")
def contexts(tmp_path_factory):
    authority, path = trustme.CA(), tmp_path_factory.mktemp("tls") / "worker.pem"
    authority.issue_cert("worker").private_key_and_cert_chain_pem.write_to_path(path)
    caller = caller_terms(0, TLS(), authority.cert_pem.bytes())
    return serving_context(TLS(cert=path, key=path), None), caller.context


class Choppy(socket.socket):
    """Each call moves a random part of what it could, and no more than `left` bytes are sent."""

    left = 1 << 60

    def _part(self, size):
        return min(size, self.random.choice([1, 2, 3, 7, 100, 5000, 100_000]))

    def send(self, data, flags=0):
        if not self.left:
            self.shutdown(socket.SHUT_WR)
        sent = super().send(data[: min(self.left, self._part(len(data)))], flags)
        self.left -= sent
        return sent

    def recv(self, size, flags=0):
        return super().recv(self._part(size), flags)

    def recv_into(self, room, size=0, flags=0):
        return super().recv_into(room, self._part(len(room)), flags)


@contextlib.contextmanager
def connected(seed, contexts=None):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        ends = [socket.create_connection(listener.getsockname()), listener.accept()[0]]
    ends = [Choppy(fileno=end.detach()) for end in ends]
    for number, end in enumerate(ends):
        end.random = random.Random(2 * seed + number)
    if contexts is None:
        pipes = [DataPipe(end, (20).__gt__) for end in ends]
    else:
        pipes = [SecurePipe(ends[0], (20).__gt__, contexts[0]), SecurePipe(ends[1], (20).__gt__, contexts[1], "worker")]
        shaking = in_thread(pipes[0].shake_hands)
        pipes[1].shake_hands()
        shaking.result()
    with contextlib.closing(pipes[0]), contextlib.closing(pipes[1]):
        yield pipes


def draw_frames(seed):
    """Messages, pulses, and tensors with the offsets from which they are sent. Their bytes often look like frames."""
    draw, rng, frames = random.Random(seed), np.random.default_rng(seed), []
    for _ in range(12):
        data = rng.choice(np.array([0, 1, 0xFE, 0xFF, 0xFF, 0xFF], np.uint8), draw.choice(SIZES))
        array = data[: data.size // 12 * 12].view(draw.choice(["u1", "i2", "u4"])).reshape(-1, 3)
        array = draw.choice([array, array.T, array[::-2], np.broadcast_to(array[:1], array.shape)])
        frames.append(draw.choice([data.tobytes(), PULSE, (array, draw.choice([0, draw.randint(0, array.nbytes)]))]))
    return frames


def send_all(pipe, frames):
    for frame in frames:
        if frame is PULSE:
            pipe.pulse()
        elif isinstance(frame, bytes):
            pipe.send(frame)
        else:
            pipe.send_tensor(*frame, bool)
    pipe.stop()


def receive_all(pipe, frames, draw):
    """Check each frame that comes, and say whether all of them did."""
    for frame in frames:
        if isinstance(frame, bytes):
            if draw.random() < 0.3:
                assert pipe.peek() in (frame, None)
            if (message := pipe.receive()) is None:
                return False
            assert message == frame
        elif frame is not PULSE:
            (array, offset), counts = frame, []
            into = np.full(array.nbytes, 7, np.uint8)
            sink = Sink(into, offset)
            pipe.receive_tensor(sink, counts.append)
            assert sum(counts) == sink.held - offset
            assert into.tobytes() == b"\7" * offset + array.tobytes()[offset : sink.held] + b"\7" * len(sink.room())
            if not sink.full:
                return False
    return True


@pytest.mark.parametrize("secure", [False, True])
def test_frames_arrive_whole_and_in_order_or_the_pipe_ends(contexts, secure):
    whole = []
    for seed in range(80):
        frames, draw, is_cut = draw_frames(seed), random.Random(seed), seed % 2
        with connected(seed, contexts if secure else None) as (sender, receiver):
            if is_cut:
                sender._socket.left = int(10 ** draw.uniform(0, 5.5))
            sending = in_thread(lambda pipe=sender, frames=frames: send_all(pipe, frames))
            whole.append(receive_all(receiver, frames, draw))
            assert whole[-1] or is_cut, seed
            assert receiver.receive() is None, seed
            sending.result()
    assert whole.count(False) > 20


def test_a_frame_past_the_limit_ends_the_pipe_before_it_has_come():
    with connected(0) as (sender, receiver):
        sender._write(struct.pack("<I", MAX_MESSAGE_BYTES + 1))
        assert receiver.receive() is None
        assert (receiver.over, receiver.silent) == (True, False)


@pytest.mark.parametrize(("size", "offset"), [(101, 0), (99, 0), (100, 1)])
def test_a_tensor_frame_that_does_not_fit_writes_nothing(size, offset):
    with connected(0) as (sender, receiver):
        sender.send_tensor(np.ones(size, np.uint8), offset, bool)
        into = np.zeros(100, np.uint8)
        with pytest.raises(InvalidArgumentError, match="0 to 100 are missing"):
            receiver.receive_tensor(Sink(into), bool)
        assert (receiver.over, into.any()) == (True, False)


@pytest.mark.parametrize(
    ("counts", "ends"), [([10] * 3, False), ([4, 5, 6], False), ([4, 0, 4], False), ([4, 4], True)]
)
def test_pulses_end_a_pipe_only_if_they_go_on_missing_the_same_bytes(monkeypatch, counts, ends):
    monkeypatch.setattr("farside.transport.tcp.pipe._UNHEARD_SECONDS", -1)
    with connected(0) as (worker, caller):
        caller.send(b"123456")
        worker._write(b"".join(struct.pack("<IQ", 0xFFFFFFFF, count) for count in counts))
        worker.send(b"reply")
        assert (caller.receive(), caller.silent) == ((None, True) if ends else (b"reply", False))
