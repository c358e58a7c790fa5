"""The constants and limits of the wire protocol. `Segment` in worker.proto describes the instruction format."""

from __future__ import annotations

import struct
import sys

VERSION = 1
PYTHON = f"{sys.implementation.name} {sys.version_info.major}.{sys.version_info.minor}"  # that pickled code needs

MIB = 1 << 20
MAX_MESSAGE_BYTES = 32 * MIB
# A message is closed once it holds this much. It is sent again whole after a break, so it should not be large.
BATCH_BYTES = 256 << 10
# A tensor up to this size rides in a reply or a parcel; a larger one goes in chunks beside the stream.
MAX_INLINE_VALUE_BYTES = 256 << 10
# An upload up to this size is copied into its instruction, so the call need not wait for the network.
MAX_INLINE_UPLOAD_BYTES = 4 * MIB
# How long an arriving tensor waits for memory. Its sender's later tensors wait behind it, and the op that would make
# room may need one of those, so this is what breaks such a deadlock.
ROOM_SECONDS = 10.0
# The signature table of one queue. The client empties it when either bound is reached.
MAX_SIGNATURES = 2048
MAX_SIGNATURE_BYTES = 128 * MIB

# The words that each letter of a cut takes in an instruction.
CUT_WORDS = {"i": 1, "s": 2, "t": 3, ":": 0, "n": 0}
MAX_OPEN_ELEMENTS = 1 << 20  # of each input and of the result of an op whose signature is open

MAX_QUEUES = 4096  # of one session
MAX_NAME_BYTES = 1024  # of a published tensor

DEFINE, FORGET, RESUME, INHERIT = 0, 1, 2, 3
FIRST_OPCODE = 8
WORD = 8
NEVER = 1 << 62  # above every op id

_DEVICE_BITS = 16
_DEVICE_IDS = 1 << _DEVICE_BITS

pack_word = struct.Struct("<q").pack
pack_pair = struct.Struct("<qq").pack
pack_triple = struct.Struct("<qqq").pack


def padded(nbytes: int) -> int:
    """A size rounded up to whole words."""
    return -(-nbytes // WORD) * WORD


def define_instruction(opcode: int, signature: bytes) -> bytes:
    return struct.pack(f"<qqq{padded(len(signature))}s", DEFINE, opcode, len(signature), signature)


def queue_id(executor: int, device: int) -> int:
    return executor << _DEVICE_BITS | device


def split_queue_id(queue: int) -> tuple[int, int]:
    """The executor and the device."""
    return divmod(queue, _DEVICE_IDS)


def task_name(job: str, index: int, replica: int = 0) -> str:
    return f"/job:{job}/replica:{replica}/task:{index}"
