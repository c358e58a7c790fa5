"""The client's end of one queue: its unsent instructions and its signature table."""

from __future__ import annotations

import itertools
import struct
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

from farside.core.errors import ResourceExhaustedError, UnavailableError
from farside.core.tensor_spec import TensorSpec
from farside.core.wire import protocol
from farside.core.wire.attrs import encode_attr
from farside.core.wire.codec import encode_spec
from farside.ops.state import RECEIVE
from farside.ops.table import Attrs, Op, infer_outputs
from farside.runtime.call import Role
from farside.runtime.lifetime import Lifetime
from farside.runtime.workers.device import RemoteDevice
from farside_protos import worker_pb2 as pb

_LIGHT_SIGNATURE = 1024  # smaller ones are held in check by the bound on ops alone
_NOTABLE_BYTES = 64 << 10
_NOTABLE_OPS = 512
_SCALARS = 64  # bytes


@dataclass(frozen=True, slots=True)
class Signature:
    op: Op
    specs: Sequence[TensorSpec]
    inline: Sequence[bool]
    attrs: Attrs
    reuse: bool = False
    peers: Sequence[Queue] = ()
    role: Role | None = None
    cuts: Sequence[str] = ()  # one for each input, if the signature is open

    def encode(self) -> bytes:
        return pb.Signature(
            op=self.op.name,
            inputs=[
                pb.Signature.Input(spec=encode_spec(x), inline=inline, nbytes=x.nbytes if inline else None, cut=cut)
                for x, inline, cut in itertools.zip_longest(self.specs, self.inline, self.cuts)
            ],
            attrs={name: encode_attr(value) for name, value in self.attrs.items()},
            reuse=self.reuse,
            peers=[peer.endpoint for peer in self.peers],
            step_of=self.role.name if self.role else "",
            open=bool(self.cuts),
        ).SerializeToString()


@dataclass(frozen=True, slots=True)
class Definition:
    """A signature that the worker has been given."""

    opcode: int
    name: str
    outputs: tuple[TensorSpec, ...]
    pack: Callable[..., bytes]  # opcode, op id, inputs
    counted: bool  # False for a receive, which is not an op, and for the steps of an op before its last
    step: bool = False  # of an op that fails as one, on however many devices
    small: bool = False  # its signature is open
    carried: int = 0  # bytes of the client's arrays that ride in each instruction, if they are more than scalars
    moves: bool = False  # it carries some, or has peers
    notable: bool = False  # its results are large


class Queue:
    """The ordered instructions of one executor for one device, within one session.

    `code` is only ever appended to by one atomic call, and emptied from the front by the session. So a finaliser needs
    no lock, an interrupted call leaves no half instruction, and a release follows every use of its tensor. The
    signature table is guarded by the executor's lock.
    """

    def __init__(self, executor: int, device: RemoteDevice, lifetime: Lifetime) -> None:
        self.id = protocol.queue_id(executor, device.index)
        self.device = device
        self.worker = device.worker
        self.session = self.worker.session
        self.inherits = self.worker.welcome.abilities.keeps_data
        self.code = bytearray()
        self.forgotten = 0  # ops that have left the logs of its epochs
        self.definitions: dict[Hashable, Definition] = {}
        self.kept: dict[int, Any] = {}  # the handles of the implicit copies that it holds, by id
        # The log's entries for the latest large ops that have left it, whose results the worker may still hold.
        self.notable: deque[tuple[Any, ...]] | None = None
        self.moves = False  # whether any of its definitions ever has
        self.unbilled = 0  # bytes of signatures that no op has yet counted as in flight
        self._lifetime = lifetime
        self._signature_bytes = 0
        self._name = self.session.id + protocol.pack_word(self.id)

    @property
    def key(self) -> bytes:
        """All that a signature depends on when it names this queue as a peer."""
        return self._name + self.worker.peer_address.encode()

    @property
    def endpoint(self) -> pb.Endpoint:
        worker = self.worker
        return pb.Endpoint(task=worker.task, address=worker.peer_address, session=self.session.id, queue=self.id)

    @property
    def reachable(self) -> bool:
        return self.session.lost is None and self.worker.status.outage is None

    def check_reachable(self) -> None:
        """Raise unless the tensors of this queue can be had."""
        if self.session.lost is not None:
            self._lifetime.check_open()
            raise UnavailableError(f"this tensor was lost: {self.session.lost}", device=self.device.name)
        if reason := self.worker.status.outage:
            raise UnavailableError(reason, device=self.device.name)

    def is_full(self) -> bool:
        too_large = self._signature_bytes > protocol.MAX_SIGNATURE_BYTES // 2
        return too_large or len(self.definitions) >= protocol.MAX_SIGNATURES

    def forget(self) -> None:
        self.definitions = {}
        self.code += protocol.pack_word(protocol.FORGET)
        self._signature_bytes = 0

    def define(self, key: Hashable, signature: Signature) -> Definition:
        """Check a signature and register it."""
        op = signature.op
        outputs, _ = infer_outputs(op, signature.specs, signature.attrs)
        self.device._check_able((op,), [spec.dtype for spec in (*signature.specs, *outputs)])
        encoded = signature.encode()
        if len(encoded) > protocol.MAX_SIGNATURE_BYTES // 2:
            limit = protocol.MAX_SIGNATURE_BYTES // 2
            raise ResourceExhaustedError(f"the attributes take {len(encoded)} bytes; the limit is {limit}", op=op.name)
        layout = "".join(
            f"{protocol.padded(spec.nbytes or 0)}s" if inline else "q"
            for spec, inline in zip(signature.specs, signature.inline, strict=True)
        )
        opcode = protocol.FIRST_OPCODE + len(self.definitions)
        name, counted = signature.role or (op.name, op is not RECEIVE)
        pack = struct.Struct(f"<qq{layout}").pack
        sizes = [spec.nbytes or 0 for spec in itertools.compress(signature.specs, signature.inline)]
        carried = sum(size for size in sizes if size > _SCALARS)
        step, small, moves = signature.role is not None, bool(signature.cuts), bool(carried or signature.peers)
        notable = any(spec.nbytes is None or spec.nbytes >= _NOTABLE_BYTES for spec in outputs)
        definition = Definition(opcode, name, outputs, pack, counted, step, small, carried, moves, notable)
        if notable and self.notable is None:
            self.notable = deque(maxlen=_NOTABLE_OPS)
        self.moves |= moves
        self._signature_bytes += len(encoded)
        self.unbilled += len(encoded) if len(encoded) > _LIGHT_SIGNATURE else 0
        self.code += protocol.define_instruction(opcode, encoded)
        self.definitions[key] = definition
        return definition
