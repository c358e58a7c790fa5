"""A handle to a value on a worker."""

from __future__ import annotations

import time
from collections.abc import Callable
from types import CodeType, FrameType, MethodType

from farside.core.call_site import user_frame
from farside.core.dtypes import Array
from farside.core.errors import UnavailableError
from farside.core.tensor_spec import TensorSpec
from farside.core.waiting import Deadline
from farside.core.wire.codec import cached_spec, decode_spec, decode_value
from farside.core.wire.protocol import NEVER, pack_word
from farside.runtime.execution.epoch import Epoch
from farside.runtime.execution.wait_bar import WaitBar
from farside.runtime.handles import DebugInfo, Handle
from farside.runtime.workers.device import RemoteDevice
from farside_protos import worker_pb2 as pb

_SOON = 16  # ops


class RemoteHandle(Handle):
    # The finaliser is a slot, filled with a C callable that appends a release to the queue. A finaliser written in
    # Python would swallow any KeyboardInterrupt that arrived while it ran, and skip the release.
    __slots__ = ("__del__", "at", "code", "epoch", "id", "last_use", "picks", "rows", "since")

    id: int
    epoch: Epoch
    # Where the tensor was made, as in the log. `at` is set last.
    code: CodeType
    at: int
    since: int  # only of the result of a write: the id of the tensor's first value, or 0 if that was in another queue
    last_use: int  # of a kept copy: the id of the last op that was given it
    # These two are set only for masks and what they select. They share a list, which gets the count once that is known.
    picks: list[int]
    rows: list[int]
    __del__: Callable[[], None]

    @staticmethod
    def make(epoch: Epoch, tensor: int, spec: TensorSpec, frame: FrameType | None = None) -> RemoteHandle:
        handle = RemoteHandle()
        handle.spec = spec
        handle.copies = None
        handle.id = tensor
        handle.epoch = epoch
        handle.__del__ = MethodType(epoch.append, pack_word(-tensor))
        frame = frame or user_frame()
        handle.code, handle.at = frame.f_code, frame.f_lasti
        return handle

    @property
    def device(self) -> RemoteDevice:
        return self.epoch.device

    def check(self) -> None:
        """Raise if the value is known to be out of reach."""
        epoch = self.epoch
        if self.id > epoch.good:
            epoch.services.lifetime.check_open()
            raise epoch.explain(self.id, self.has_leftover())
        epoch.queue.check_reachable()

    def has_leftover(self) -> bool:
        """Whether it is a write that did not run, to a tensor that had a value."""
        epoch = self.epoch
        return getattr(self, "since", NEVER) <= epoch.good < self.id and epoch.state_of(self.id) != "lost"

    def known_spec(self, timeout: float | None = None) -> TensorSpec:
        if self.spec.nbytes is None:
            if rows := getattr(self, "rows", []):
                self.check()
                self.spec = cached_spec((rows[0], *self.spec.shape[1:]), self.spec.dtype)
            else:
                self.spec = decode_spec(
                    self._fetch(self.epoch.services.lifetime.deadline(timeout), spec_only=True).spec
                )
                rows.extend(self.spec.shape[:1])
        return self.spec

    def selected_by(self, mask: RemoteHandle) -> None:
        """Note that its first axis is what a mask selects, so only one such tensor is asked for its size."""
        self.rows = mask.picks = getattr(mask, "picks", [])

    def read(self, timeout: float | None = None) -> Array:
        queue, services, began = self.epoch.queue, self.epoch.services, time.perf_counter()
        deadline, mark = services.lifetime.deadline(timeout), object()
        try:
            queue.session.reads.add(mark)
            value = self._fetch(deadline, spec_only=False)
            if self.spec.nbytes is None:
                self.spec = decode_spec(value.spec)
            if value.HasField("data"):
                array = decode_value(value)
            else:
                array = queue.worker.download(queue.session, queue.id, self.id, value.spec, deadline)
        finally:
            queue.session.reads.discard(mark)
        if not array.ndim:
            self.epoch.sequencer.waiting_until = self.epoch.sequencer.last_id + _SOON
        for on_transfer in services.on_transfer:
            on_transfer("download", self, began)
        return array

    def wait(self, timeout: float | None = None) -> None:
        self.settle(timeout)
        self.check()

    def settle(self, timeout: float | None = None) -> None:
        """Wait until it is computed, or known never to be."""
        epoch = self.epoch
        deadline, bar = epoch.services.lifetime.deadline(timeout), WaitBar((epoch,), self.id)
        epoch.services.roster.flush()
        try:
            epoch.sequencer.signal.wait_until(
                lambda: epoch.state_of(self.id) != "pending", deadline, "a tensor", bar.show
            )
        finally:
            bar.erase()

    def debug_info(self) -> DebugInfo:
        return DebugInfo(self.epoch.state_of(self.id), self.spec.nbytes, self.device.name)

    def _fetch(self, deadline: Deadline, *, spec_only: bool) -> pb.Value:
        self.check()
        queue, services = self.epoch.queue, self.epoch.services
        services.roster.flush(but=queue.worker)
        fetch, bar = pb.Fetch(queue=queue.id, tensor=self.id, spec_only=spec_only), WaitBar((self.epoch,), self.id)
        try:
            value = queue.worker.fetch(queue.session, fetch, deadline, bar.show)
        except UnavailableError:
            self.check()
            raise
        finally:
            bar.erase()
        if value.HasField("failure"):
            self.check()  # the progress that came with the reply has told the epoch
            cause = services.causes.of(value.failure)
            cause.seen = True
            raise cause.error()
        return value
