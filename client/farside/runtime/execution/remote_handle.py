"""A handle to a value on a worker."""

from __future__ import annotations

import time
from collections.abc import Callable
from types import MethodType

from farside.core.dtypes import Array
from farside.core.errors import UnavailableError
from farside.core.tensor_spec import TensorSpec
from farside.core.waiting import Deadline
from farside.core.wire.codec import cached_spec, decode_spec, decode_value
from farside.core.wire.protocol import pack_word
from farside.runtime.execution.epoch import Epoch
from farside.runtime.handles import DebugInfo, Handle
from farside.runtime.workers.device import RemoteDevice
from farside_protos import worker_pb2 as pb

_SOON = 16  # ops


class RemoteHandle(Handle):
    # The finaliser is a slot, filled with a C callable that appends a release to the queue. A finaliser written in
    # Python would swallow any KeyboardInterrupt that arrived while it ran, and skip the release.
    __slots__ = ("__del__", "epoch", "id", "last_use", "picks", "rows")

    id: int
    epoch: Epoch
    last_use: int  # of a kept copy: the id of the last op that was given it
    # These two are set only for masks and what they select. They share a list, which gets the count once that is known.
    picks: list[int]
    rows: list[int]
    __del__: Callable[[], None]

    @staticmethod
    def make(epoch: Epoch, tensor: int, spec: TensorSpec) -> RemoteHandle:
        handle = RemoteHandle()
        handle.spec = spec
        handle.copies = None
        handle.id = tensor
        handle.epoch = epoch
        handle.__del__ = MethodType(epoch.append, pack_word(-tensor))
        return handle

    @property
    def device(self) -> RemoteDevice:
        return self.epoch.device

    def check(self) -> None:
        """Raise if the value is known to be out of reach."""
        epoch = self.epoch
        if self.id > epoch.good:
            epoch.services.lifetime.check_open()
            raise epoch.explain(self.id)
        epoch.queue.check_reachable()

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
        epoch = self.epoch
        deadline = epoch.services.lifetime.deadline(timeout)
        self.check()
        epoch.services.roster.flush()
        epoch.sequencer.signal.wait_until(lambda: epoch.state_of(self.id) != "pending", deadline, "a tensor")
        self.check()

    def debug_info(self) -> DebugInfo:
        return DebugInfo(self.epoch.state_of(self.id), self.spec.nbytes, self.device.name)

    def _fetch(self, deadline: Deadline, *, spec_only: bool) -> pb.Value:
        self.check()
        queue, services = self.epoch.queue, self.epoch.services
        services.roster.flush(but=queue.worker)
        try:
            value = queue.worker.fetch(queue.session, queue.id, self.id, spec_only, deadline)
        except UnavailableError:
            self.check()
            raise
        if value.HasField("failure"):
            self.check()  # the progress that came with the reply has told the epoch
            cause = services.causes.of(value.failure)
            cause.seen = True
            raise cause.error()
        return value
