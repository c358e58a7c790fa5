"""A handle to a value on a worker."""

from __future__ import annotations

import time
from collections.abc import Callable
from types import MethodType

from farside.core.dtypes import Array
from farside.core.errors import UnavailableError
from farside.core.tensor_spec import TensorSpec
from farside.core.waiting import Deadline
from farside.core.wire.codec import decode_spec, decode_value
from farside.core.wire.protocol import pack_word
from farside.runtime.devices import RemoteDevice
from farside.runtime.handles import DebugInfo, Handle
from farside.runtime.lane import Lane
from farside_protos import worker_pb2 as pb


class RemoteHandle(Handle):
    # The finaliser is a slot, filled with a C callable that appends a release to the queue. A finaliser written in
    # Python would swallow any KeyboardInterrupt that arrived while it ran, and skip the release.
    __slots__ = ("__del__", "id", "lane", "last_use")

    id: int
    lane: Lane
    last_use: int  # of a kept copy: the id of the last op that was given it
    __del__: Callable[[], None]

    @staticmethod
    def make(lane: Lane, tensor: int, spec: TensorSpec) -> RemoteHandle:
        handle = RemoteHandle()
        handle.spec = spec
        handle.copies = None
        handle.id = tensor
        handle.lane = lane
        handle.__del__ = MethodType(lane.append, pack_word(-tensor))
        return handle

    @property
    def device(self) -> RemoteDevice:
        return self.lane.device

    def check(self) -> None:
        """Raise if the value is known to be out of reach."""
        lane = self.lane
        if self.id > lane.good:
            lane.device.cluster.check_open()
            raise lane.explain(self.id)
        lane.queue.check_reachable()

    def known_spec(self, timeout: float | None = None) -> TensorSpec:
        if self.spec.nbytes is None:
            self.spec = decode_spec(self._fetch(self.device.cluster.deadline(timeout), spec_only=True).spec)
        return self.spec

    def read(self, timeout: float | None = None) -> Array:
        queue, cluster, began = self.lane.queue, self.device.cluster, time.perf_counter()
        deadline = cluster.deadline(timeout)
        value = self._fetch(deadline, spec_only=False)
        if self.spec.nbytes is None:
            self.spec = decode_spec(value.spec)
        if value.HasField("data"):
            array = decode_value(value)
        else:
            array = queue.link.bulk.download(queue.session.id, queue.id, self.id, value.spec, deadline)
        for observer in cluster.transfer_observers:
            observer("download", self, began)
        return array

    def wait(self, timeout: float | None = None) -> None:
        lane, cluster = self.lane, self.device.cluster
        deadline = cluster.deadline(timeout)
        self.check()
        cluster.flush()
        lane.pipeline.signal.wait_until(lambda: lane.state_of(self.id) != "pending", deadline, "a tensor")
        self.check()

    def debug_info(self) -> DebugInfo:
        return DebugInfo(self.lane.state_of(self.id), self.spec.nbytes, self.device.name)

    def _fetch(self, deadline: Deadline, *, spec_only: bool) -> pb.Value:
        self.check()
        queue, cluster = self.lane.queue, self.device.cluster
        cluster.flush(but=queue.link)
        try:
            value = queue.link.fetch(queue, self.id, spec_only, deadline)
        except UnavailableError:
            self.check()
            raise
        if value.HasField("failure"):
            self.check()  # the progress that came with the reply has told the lane
            cause = cluster.cause_of(value.failure)
            cause.seen = True
            raise cause.error()
        return value
