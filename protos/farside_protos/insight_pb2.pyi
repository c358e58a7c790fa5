from farside_protos import worker_pb2 as _worker_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class DescribeRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Description(_message.Message):
    __slots__ = ("version", "protocol", "clock", "job", "task", "draining", "devices", "status", "queue_depth", "bytes_sent", "bytes_received", "paths", "delivered", "ops", "failures", "discards")
    class DeliveredEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    class OpsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    class FailuresEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    VERSION_FIELD_NUMBER: _ClassVar[int]
    PROTOCOL_FIELD_NUMBER: _ClassVar[int]
    CLOCK_FIELD_NUMBER: _ClassVar[int]
    JOB_FIELD_NUMBER: _ClassVar[int]
    TASK_FIELD_NUMBER: _ClassVar[int]
    DRAINING_FIELD_NUMBER: _ClassVar[int]
    DEVICES_FIELD_NUMBER: _ClassVar[int]
    STATUS_FIELD_NUMBER: _ClassVar[int]
    QUEUE_DEPTH_FIELD_NUMBER: _ClassVar[int]
    BYTES_SENT_FIELD_NUMBER: _ClassVar[int]
    BYTES_RECEIVED_FIELD_NUMBER: _ClassVar[int]
    PATHS_FIELD_NUMBER: _ClassVar[int]
    DELIVERED_FIELD_NUMBER: _ClassVar[int]
    OPS_FIELD_NUMBER: _ClassVar[int]
    FAILURES_FIELD_NUMBER: _ClassVar[int]
    DISCARDS_FIELD_NUMBER: _ClassVar[int]
    version: str
    protocol: int
    clock: float
    job: str
    task: int
    draining: bool
    devices: _containers.RepeatedCompositeFieldContainer[_worker_pb2.Welcome.Device]
    status: _worker_pb2.Status
    queue_depth: int
    bytes_sent: int
    bytes_received: int
    paths: _containers.RepeatedCompositeFieldContainer[Path]
    delivered: _containers.ScalarMap[str, int]
    ops: _containers.ScalarMap[str, int]
    failures: _containers.ScalarMap[str, int]
    discards: int
    def __init__(self, version: _Optional[str] = ..., protocol: _Optional[int] = ..., clock: _Optional[float] = ..., job: _Optional[str] = ..., task: _Optional[int] = ..., draining: bool = ..., devices: _Optional[_Iterable[_Union[_worker_pb2.Welcome.Device, _Mapping]]] = ..., status: _Optional[_Union[_worker_pb2.Status, _Mapping]] = ..., queue_depth: _Optional[int] = ..., bytes_sent: _Optional[int] = ..., bytes_received: _Optional[int] = ..., paths: _Optional[_Iterable[_Union[Path, _Mapping]]] = ..., delivered: _Optional[_Mapping[str, int]] = ..., ops: _Optional[_Mapping[str, int]] = ..., failures: _Optional[_Mapping[str, int]] = ..., discards: _Optional[int] = ...) -> None: ...

class Path(_message.Message):
    __slots__ = ("other", "name", "reason")
    OTHER_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    other: str
    name: str
    reason: str
    def __init__(self, other: _Optional[str] = ..., name: _Optional[str] = ..., reason: _Optional[str] = ...) -> None: ...

class InsightRequest(_message.Message):
    __slots__ = ("kind",)
    class Kind(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        CLOCK: _ClassVar[InsightRequest.Kind]
        METRICS: _ClassVar[InsightRequest.Kind]
        START: _ClassVar[InsightRequest.Kind]
        READ: _ClassVar[InsightRequest.Kind]
        STOP: _ClassVar[InsightRequest.Kind]
        SENDS: _ClassVar[InsightRequest.Kind]
        STOP_SENDS: _ClassVar[InsightRequest.Kind]
    CLOCK: InsightRequest.Kind
    METRICS: InsightRequest.Kind
    START: InsightRequest.Kind
    READ: InsightRequest.Kind
    STOP: InsightRequest.Kind
    SENDS: InsightRequest.Kind
    STOP_SENDS: InsightRequest.Kind
    KIND_FIELD_NUMBER: _ClassVar[int]
    kind: InsightRequest.Kind
    def __init__(self, kind: _Optional[_Union[InsightRequest.Kind, str]] = ...) -> None: ...

class InsightReply(_message.Message):
    __slots__ = ("failure", "clock", "metrics", "page", "sends")
    FAILURE_FIELD_NUMBER: _ClassVar[int]
    CLOCK_FIELD_NUMBER: _ClassVar[int]
    METRICS_FIELD_NUMBER: _ClassVar[int]
    PAGE_FIELD_NUMBER: _ClassVar[int]
    SENDS_FIELD_NUMBER: _ClassVar[int]
    failure: _worker_pb2.Failure
    clock: float
    metrics: str
    page: EventPage
    sends: Sends
    def __init__(self, failure: _Optional[_Union[_worker_pb2.Failure, _Mapping]] = ..., clock: _Optional[float] = ..., metrics: _Optional[str] = ..., page: _Optional[_Union[EventPage, _Mapping]] = ..., sends: _Optional[_Union[Sends, _Mapping]] = ...) -> None: ...

class Sends(_message.Message):
    __slots__ = ("queue", "op_id", "nbytes")
    QUEUE_FIELD_NUMBER: _ClassVar[int]
    OP_ID_FIELD_NUMBER: _ClassVar[int]
    NBYTES_FIELD_NUMBER: _ClassVar[int]
    queue: _containers.RepeatedScalarFieldContainer[int]
    op_id: _containers.RepeatedScalarFieldContainer[int]
    nbytes: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, queue: _Optional[_Iterable[int]] = ..., op_id: _Optional[_Iterable[int]] = ..., nbytes: _Optional[_Iterable[int]] = ...) -> None: ...

class EventPage(_message.Message):
    __slots__ = ("forms", "form", "op_id", "start", "end", "left", "dropped", "sending")
    class Form(_message.Message):
        __slots__ = ("kind", "name", "queue", "shapes", "nbytes", "group")
        KIND_FIELD_NUMBER: _ClassVar[int]
        NAME_FIELD_NUMBER: _ClassVar[int]
        QUEUE_FIELD_NUMBER: _ClassVar[int]
        SHAPES_FIELD_NUMBER: _ClassVar[int]
        NBYTES_FIELD_NUMBER: _ClassVar[int]
        GROUP_FIELD_NUMBER: _ClassVar[int]
        kind: str
        name: str
        queue: int
        shapes: _containers.RepeatedCompositeFieldContainer[_worker_pb2.Spec]
        nbytes: int
        group: int
        def __init__(self, kind: _Optional[str] = ..., name: _Optional[str] = ..., queue: _Optional[int] = ..., shapes: _Optional[_Iterable[_Union[_worker_pb2.Spec, _Mapping]]] = ..., nbytes: _Optional[int] = ..., group: _Optional[int] = ...) -> None: ...
    FORMS_FIELD_NUMBER: _ClassVar[int]
    FORM_FIELD_NUMBER: _ClassVar[int]
    OP_ID_FIELD_NUMBER: _ClassVar[int]
    START_FIELD_NUMBER: _ClassVar[int]
    END_FIELD_NUMBER: _ClassVar[int]
    LEFT_FIELD_NUMBER: _ClassVar[int]
    DROPPED_FIELD_NUMBER: _ClassVar[int]
    SENDING_FIELD_NUMBER: _ClassVar[int]
    forms: _containers.RepeatedCompositeFieldContainer[EventPage.Form]
    form: _containers.RepeatedScalarFieldContainer[int]
    op_id: _containers.RepeatedScalarFieldContainer[int]
    start: _containers.RepeatedScalarFieldContainer[float]
    end: _containers.RepeatedScalarFieldContainer[float]
    left: int
    dropped: int
    sending: bool
    def __init__(self, forms: _Optional[_Iterable[_Union[EventPage.Form, _Mapping]]] = ..., form: _Optional[_Iterable[int]] = ..., op_id: _Optional[_Iterable[int]] = ..., start: _Optional[_Iterable[float]] = ..., end: _Optional[_Iterable[float]] = ..., left: _Optional[int] = ..., dropped: _Optional[int] = ..., sending: bool = ...) -> None: ...
