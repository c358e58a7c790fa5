from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Spec(_message.Message):
    __slots__ = ("dtype", "shape")
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    dtype: str
    shape: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, dtype: _Optional[str] = ..., shape: _Optional[_Iterable[int]] = ...) -> None: ...

class Failure(_message.Message):
    __slots__ = ("kind", "message", "op", "device", "executor", "op_id", "traceback", "call_site")
    KIND_FIELD_NUMBER: _ClassVar[int]
    MESSAGE_FIELD_NUMBER: _ClassVar[int]
    OP_FIELD_NUMBER: _ClassVar[int]
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    EXECUTOR_FIELD_NUMBER: _ClassVar[int]
    OP_ID_FIELD_NUMBER: _ClassVar[int]
    TRACEBACK_FIELD_NUMBER: _ClassVar[int]
    CALL_SITE_FIELD_NUMBER: _ClassVar[int]
    kind: str
    message: str
    op: str
    device: str
    executor: int
    op_id: int
    traceback: str
    call_site: str
    def __init__(self, kind: _Optional[str] = ..., message: _Optional[str] = ..., op: _Optional[str] = ..., device: _Optional[str] = ..., executor: _Optional[int] = ..., op_id: _Optional[int] = ..., traceback: _Optional[str] = ..., call_site: _Optional[str] = ...) -> None: ...

class Value(_message.Message):
    __slots__ = ("spec", "data", "failure", "missed")
    SPEC_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    FAILURE_FIELD_NUMBER: _ClassVar[int]
    MISSED_FIELD_NUMBER: _ClassVar[int]
    spec: Spec
    data: bytes
    failure: Failure
    missed: int
    def __init__(self, spec: _Optional[_Union[Spec, _Mapping]] = ..., data: _Optional[bytes] = ..., failure: _Optional[_Union[Failure, _Mapping]] = ..., missed: _Optional[int] = ...) -> None: ...

class Attr(_message.Message):
    __slots__ = ("boolean", "integer", "real", "complex", "text", "blob", "dtype", "items", "big_integer")
    class Items(_message.Message):
        __slots__ = ("items",)
        ITEMS_FIELD_NUMBER: _ClassVar[int]
        items: _containers.RepeatedCompositeFieldContainer[Attr]
        def __init__(self, items: _Optional[_Iterable[_Union[Attr, _Mapping]]] = ...) -> None: ...
    class Complex(_message.Message):
        __slots__ = ("real", "imag")
        REAL_FIELD_NUMBER: _ClassVar[int]
        IMAG_FIELD_NUMBER: _ClassVar[int]
        real: float
        imag: float
        def __init__(self, real: _Optional[float] = ..., imag: _Optional[float] = ...) -> None: ...
    BOOLEAN_FIELD_NUMBER: _ClassVar[int]
    INTEGER_FIELD_NUMBER: _ClassVar[int]
    REAL_FIELD_NUMBER: _ClassVar[int]
    COMPLEX_FIELD_NUMBER: _ClassVar[int]
    TEXT_FIELD_NUMBER: _ClassVar[int]
    BLOB_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    ITEMS_FIELD_NUMBER: _ClassVar[int]
    BIG_INTEGER_FIELD_NUMBER: _ClassVar[int]
    boolean: bool
    integer: int
    real: float
    complex: Attr.Complex
    text: str
    blob: bytes
    dtype: str
    items: Attr.Items
    big_integer: bytes
    def __init__(self, boolean: bool = ..., integer: _Optional[int] = ..., real: _Optional[float] = ..., complex: _Optional[_Union[Attr.Complex, _Mapping]] = ..., text: _Optional[str] = ..., blob: _Optional[bytes] = ..., dtype: _Optional[str] = ..., items: _Optional[_Union[Attr.Items, _Mapping]] = ..., big_integer: _Optional[bytes] = ...) -> None: ...

class Endpoint(_message.Message):
    __slots__ = ("task", "address", "session", "queue", "guest_key")
    TASK_FIELD_NUMBER: _ClassVar[int]
    ADDRESS_FIELD_NUMBER: _ClassVar[int]
    SESSION_FIELD_NUMBER: _ClassVar[int]
    QUEUE_FIELD_NUMBER: _ClassVar[int]
    GUEST_KEY_FIELD_NUMBER: _ClassVar[int]
    task: str
    address: str
    session: bytes
    queue: int
    guest_key: bytes
    def __init__(self, task: _Optional[str] = ..., address: _Optional[str] = ..., session: _Optional[bytes] = ..., queue: _Optional[int] = ..., guest_key: _Optional[bytes] = ...) -> None: ...

class Signature(_message.Message):
    __slots__ = ("op", "inputs", "attrs", "reuse", "peers", "step_of", "open")
    class Input(_message.Message):
        __slots__ = ("spec", "inline", "nbytes", "cut")
        SPEC_FIELD_NUMBER: _ClassVar[int]
        INLINE_FIELD_NUMBER: _ClassVar[int]
        NBYTES_FIELD_NUMBER: _ClassVar[int]
        CUT_FIELD_NUMBER: _ClassVar[int]
        spec: Spec
        inline: bool
        nbytes: int
        cut: str
        def __init__(self, spec: _Optional[_Union[Spec, _Mapping]] = ..., inline: bool = ..., nbytes: _Optional[int] = ..., cut: _Optional[str] = ...) -> None: ...
    class AttrsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: Attr
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[Attr, _Mapping]] = ...) -> None: ...
    OP_FIELD_NUMBER: _ClassVar[int]
    INPUTS_FIELD_NUMBER: _ClassVar[int]
    ATTRS_FIELD_NUMBER: _ClassVar[int]
    REUSE_FIELD_NUMBER: _ClassVar[int]
    PEERS_FIELD_NUMBER: _ClassVar[int]
    STEP_OF_FIELD_NUMBER: _ClassVar[int]
    OPEN_FIELD_NUMBER: _ClassVar[int]
    op: str
    inputs: _containers.RepeatedCompositeFieldContainer[Signature.Input]
    attrs: _containers.MessageMap[str, Attr]
    reuse: bool
    peers: _containers.RepeatedCompositeFieldContainer[Endpoint]
    step_of: str
    open: bool
    def __init__(self, op: _Optional[str] = ..., inputs: _Optional[_Iterable[_Union[Signature.Input, _Mapping]]] = ..., attrs: _Optional[_Mapping[str, Attr]] = ..., reuse: bool = ..., peers: _Optional[_Iterable[_Union[Endpoint, _Mapping]]] = ..., step_of: _Optional[str] = ..., open: bool = ...) -> None: ...

class Segment(_message.Message):
    __slots__ = ("queue", "code", "more", "issued", "awaited")
    QUEUE_FIELD_NUMBER: _ClassVar[int]
    CODE_FIELD_NUMBER: _ClassVar[int]
    MORE_FIELD_NUMBER: _ClassVar[int]
    ISSUED_FIELD_NUMBER: _ClassVar[int]
    AWAITED_FIELD_NUMBER: _ClassVar[int]
    queue: int
    code: bytes
    more: bool
    issued: int
    awaited: bool
    def __init__(self, queue: _Optional[int] = ..., code: _Optional[bytes] = ..., more: bool = ..., issued: _Optional[int] = ..., awaited: bool = ...) -> None: ...

class Fetch(_message.Message):
    __slots__ = ("request", "queue", "tensor", "spec_only", "leftover")
    REQUEST_FIELD_NUMBER: _ClassVar[int]
    QUEUE_FIELD_NUMBER: _ClassVar[int]
    TENSOR_FIELD_NUMBER: _ClassVar[int]
    SPEC_ONLY_FIELD_NUMBER: _ClassVar[int]
    LEFTOVER_FIELD_NUMBER: _ClassVar[int]
    request: int
    queue: int
    tensor: int
    spec_only: bool
    leftover: bool
    def __init__(self, request: _Optional[int] = ..., queue: _Optional[int] = ..., tensor: _Optional[int] = ..., spec_only: bool = ..., leftover: bool = ...) -> None: ...

class Send(_message.Message):
    __slots__ = ("queue", "tensor", "to", "op_id", "leftover")
    QUEUE_FIELD_NUMBER: _ClassVar[int]
    TENSOR_FIELD_NUMBER: _ClassVar[int]
    TO_FIELD_NUMBER: _ClassVar[int]
    OP_ID_FIELD_NUMBER: _ClassVar[int]
    LEFTOVER_FIELD_NUMBER: _ClassVar[int]
    queue: int
    tensor: int
    to: Endpoint
    op_id: int
    leftover: bool
    def __init__(self, queue: _Optional[int] = ..., tensor: _Optional[int] = ..., to: _Optional[_Union[Endpoint, _Mapping]] = ..., op_id: _Optional[int] = ..., leftover: bool = ...) -> None: ...

class Delivery(_message.Message):
    __slots__ = ("queue", "op_id", "slot", "value")
    QUEUE_FIELD_NUMBER: _ClassVar[int]
    OP_ID_FIELD_NUMBER: _ClassVar[int]
    SLOT_FIELD_NUMBER: _ClassVar[int]
    VALUE_FIELD_NUMBER: _ClassVar[int]
    queue: int
    op_id: int
    slot: int
    value: Value
    def __init__(self, queue: _Optional[int] = ..., op_id: _Optional[int] = ..., slot: _Optional[int] = ..., value: _Optional[_Union[Value, _Mapping]] = ...) -> None: ...

class Adopt(_message.Message):
    __slots__ = ("ticket", "queue", "op_id")
    TICKET_FIELD_NUMBER: _ClassVar[int]
    QUEUE_FIELD_NUMBER: _ClassVar[int]
    OP_ID_FIELD_NUMBER: _ClassVar[int]
    ticket: int
    queue: int
    op_id: int
    def __init__(self, ticket: _Optional[int] = ..., queue: _Optional[int] = ..., op_id: _Optional[int] = ...) -> None: ...

class Halt(_message.Message):
    __slots__ = ("queue", "epoch", "after", "cause", "finish")
    QUEUE_FIELD_NUMBER: _ClassVar[int]
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    AFTER_FIELD_NUMBER: _ClassVar[int]
    CAUSE_FIELD_NUMBER: _ClassVar[int]
    FINISH_FIELD_NUMBER: _ClassVar[int]
    queue: int
    epoch: int
    after: int
    cause: Failure
    finish: bool
    def __init__(self, queue: _Optional[int] = ..., epoch: _Optional[int] = ..., after: _Optional[int] = ..., cause: _Optional[_Union[Failure, _Mapping]] = ..., finish: bool = ...) -> None: ...

class PeerLost(_message.Message):
    __slots__ = ("queue", "task", "through", "reason")
    QUEUE_FIELD_NUMBER: _ClassVar[int]
    TASK_FIELD_NUMBER: _ClassVar[int]
    THROUGH_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    queue: int
    task: str
    through: int
    reason: str
    def __init__(self, queue: _Optional[int] = ..., task: _Optional[str] = ..., through: _Optional[int] = ..., reason: _Optional[str] = ...) -> None: ...

class GiveUp(_message.Message):
    __slots__ = ("copies",)
    class Copy(_message.Message):
        __slots__ = ("queue", "tensor")
        QUEUE_FIELD_NUMBER: _ClassVar[int]
        TENSOR_FIELD_NUMBER: _ClassVar[int]
        queue: int
        tensor: int
        def __init__(self, queue: _Optional[int] = ..., tensor: _Optional[int] = ...) -> None: ...
    COPIES_FIELD_NUMBER: _ClassVar[int]
    copies: _containers.RepeatedCompositeFieldContainer[GiveUp.Copy]
    def __init__(self, copies: _Optional[_Iterable[_Union[GiveUp.Copy, _Mapping]]] = ...) -> None: ...

class Control(_message.Message):
    __slots__ = ("fetch", "send", "delivery", "adopt", "halt", "peer_lost", "give_up")
    FETCH_FIELD_NUMBER: _ClassVar[int]
    SEND_FIELD_NUMBER: _ClassVar[int]
    DELIVERY_FIELD_NUMBER: _ClassVar[int]
    ADOPT_FIELD_NUMBER: _ClassVar[int]
    HALT_FIELD_NUMBER: _ClassVar[int]
    PEER_LOST_FIELD_NUMBER: _ClassVar[int]
    GIVE_UP_FIELD_NUMBER: _ClassVar[int]
    fetch: Fetch
    send: Send
    delivery: Delivery
    adopt: Adopt
    halt: Halt
    peer_lost: PeerLost
    give_up: GiveUp
    def __init__(self, fetch: _Optional[_Union[Fetch, _Mapping]] = ..., send: _Optional[_Union[Send, _Mapping]] = ..., delivery: _Optional[_Union[Delivery, _Mapping]] = ..., adopt: _Optional[_Union[Adopt, _Mapping]] = ..., halt: _Optional[_Union[Halt, _Mapping]] = ..., peer_lost: _Optional[_Union[PeerLost, _Mapping]] = ..., give_up: _Optional[_Union[GiveUp, _Mapping]] = ...) -> None: ...

class Query(_message.Message):
    __slots__ = ("request", "kind", "payload")
    class Kind(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        PING: _ClassVar[Query.Kind]
        STATUS: _ClassVar[Query.Kind]
        INSIGHT: _ClassVar[Query.Kind]
        CENSUS: _ClassVar[Query.Kind]
        PUBLISHED: _ClassVar[Query.Kind]
        PAUSE: _ClassVar[Query.Kind]
    PING: Query.Kind
    STATUS: Query.Kind
    INSIGHT: Query.Kind
    CENSUS: Query.Kind
    PUBLISHED: Query.Kind
    PAUSE: Query.Kind
    REQUEST_FIELD_NUMBER: _ClassVar[int]
    KIND_FIELD_NUMBER: _ClassVar[int]
    PAYLOAD_FIELD_NUMBER: _ClassVar[int]
    request: int
    kind: Query.Kind
    payload: bytes
    def __init__(self, request: _Optional[int] = ..., kind: _Optional[_Union[Query.Kind, str]] = ..., payload: _Optional[bytes] = ...) -> None: ...

class Hello(_message.Message):
    __slots__ = ("protocol", "session", "create", "job", "task", "keep_alive", "heartbeat_timeout", "received", "halts", "locality")
    PROTOCOL_FIELD_NUMBER: _ClassVar[int]
    SESSION_FIELD_NUMBER: _ClassVar[int]
    CREATE_FIELD_NUMBER: _ClassVar[int]
    JOB_FIELD_NUMBER: _ClassVar[int]
    TASK_FIELD_NUMBER: _ClassVar[int]
    KEEP_ALIVE_FIELD_NUMBER: _ClassVar[int]
    HEARTBEAT_TIMEOUT_FIELD_NUMBER: _ClassVar[int]
    RECEIVED_FIELD_NUMBER: _ClassVar[int]
    HALTS_FIELD_NUMBER: _ClassVar[int]
    LOCALITY_FIELD_NUMBER: _ClassVar[int]
    protocol: int
    session: bytes
    create: bool
    job: str
    task: int
    keep_alive: float
    heartbeat_timeout: float
    received: int
    halts: _containers.RepeatedCompositeFieldContainer[Halt]
    locality: bytes
    def __init__(self, protocol: _Optional[int] = ..., session: _Optional[bytes] = ..., create: bool = ..., job: _Optional[str] = ..., task: _Optional[int] = ..., keep_alive: _Optional[float] = ..., heartbeat_timeout: _Optional[float] = ..., received: _Optional[int] = ..., halts: _Optional[_Iterable[_Union[Halt, _Mapping]]] = ..., locality: _Optional[bytes] = ...) -> None: ...

class Abilities(_message.Message):
    __slots__ = ("ops", "dtypes", "transports", "runs_code", "python", "keeps_data")
    OPS_FIELD_NUMBER: _ClassVar[int]
    DTYPES_FIELD_NUMBER: _ClassVar[int]
    TRANSPORTS_FIELD_NUMBER: _ClassVar[int]
    RUNS_CODE_FIELD_NUMBER: _ClassVar[int]
    PYTHON_FIELD_NUMBER: _ClassVar[int]
    KEEPS_DATA_FIELD_NUMBER: _ClassVar[int]
    ops: _containers.RepeatedScalarFieldContainer[str]
    dtypes: _containers.RepeatedScalarFieldContainer[str]
    transports: _containers.RepeatedScalarFieldContainer[str]
    runs_code: bool
    python: str
    keeps_data: bool
    def __init__(self, ops: _Optional[_Iterable[str]] = ..., dtypes: _Optional[_Iterable[str]] = ..., transports: _Optional[_Iterable[str]] = ..., runs_code: bool = ..., python: _Optional[str] = ..., keeps_data: bool = ...) -> None: ...

class Welcome(_message.Message):
    __slots__ = ("protocol", "version", "incarnation", "session_gone", "received", "devices", "replica", "plugin_ops", "device_filters", "allow_soft_placement", "operation_timeout", "memory_limit", "shortcut", "abilities", "stream_key", "guest_key")
    class Device(_message.Message):
        __slots__ = ("kind", "index", "opens", "torch")
        KIND_FIELD_NUMBER: _ClassVar[int]
        INDEX_FIELD_NUMBER: _ClassVar[int]
        OPENS_FIELD_NUMBER: _ClassVar[int]
        TORCH_FIELD_NUMBER: _ClassVar[int]
        kind: str
        index: int
        opens: bool
        torch: str
        def __init__(self, kind: _Optional[str] = ..., index: _Optional[int] = ..., opens: bool = ..., torch: _Optional[str] = ...) -> None: ...
    class PluginOpsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    PROTOCOL_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    INCARNATION_FIELD_NUMBER: _ClassVar[int]
    SESSION_GONE_FIELD_NUMBER: _ClassVar[int]
    RECEIVED_FIELD_NUMBER: _ClassVar[int]
    DEVICES_FIELD_NUMBER: _ClassVar[int]
    REPLICA_FIELD_NUMBER: _ClassVar[int]
    PLUGIN_OPS_FIELD_NUMBER: _ClassVar[int]
    DEVICE_FILTERS_FIELD_NUMBER: _ClassVar[int]
    ALLOW_SOFT_PLACEMENT_FIELD_NUMBER: _ClassVar[int]
    OPERATION_TIMEOUT_FIELD_NUMBER: _ClassVar[int]
    MEMORY_LIMIT_FIELD_NUMBER: _ClassVar[int]
    SHORTCUT_FIELD_NUMBER: _ClassVar[int]
    ABILITIES_FIELD_NUMBER: _ClassVar[int]
    STREAM_KEY_FIELD_NUMBER: _ClassVar[int]
    GUEST_KEY_FIELD_NUMBER: _ClassVar[int]
    protocol: int
    version: str
    incarnation: bytes
    session_gone: bool
    received: int
    devices: _containers.RepeatedCompositeFieldContainer[Welcome.Device]
    replica: int
    plugin_ops: _containers.ScalarMap[str, str]
    device_filters: _containers.RepeatedScalarFieldContainer[str]
    allow_soft_placement: bool
    operation_timeout: float
    memory_limit: int
    shortcut: bytes
    abilities: Abilities
    stream_key: bytes
    guest_key: bytes
    def __init__(self, protocol: _Optional[int] = ..., version: _Optional[str] = ..., incarnation: _Optional[bytes] = ..., session_gone: bool = ..., received: _Optional[int] = ..., devices: _Optional[_Iterable[_Union[Welcome.Device, _Mapping]]] = ..., replica: _Optional[int] = ..., plugin_ops: _Optional[_Mapping[str, str]] = ..., device_filters: _Optional[_Iterable[str]] = ..., allow_soft_placement: bool = ..., operation_timeout: _Optional[float] = ..., memory_limit: _Optional[int] = ..., shortcut: _Optional[bytes] = ..., abilities: _Optional[_Union[Abilities, _Mapping]] = ..., stream_key: _Optional[bytes] = ..., guest_key: _Optional[bytes] = ...) -> None: ...

class Move(_message.Message):
    __slots__ = ("obstacle",)
    OBSTACLE_FIELD_NUMBER: _ClassVar[int]
    obstacle: str
    def __init__(self, obstacle: _Optional[str] = ...) -> None: ...

class ClientMessage(_message.Message):
    __slots__ = ("hello", "number", "received", "controls", "segments", "queries", "close", "shortcut", "keeps", "move")
    HELLO_FIELD_NUMBER: _ClassVar[int]
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    RECEIVED_FIELD_NUMBER: _ClassVar[int]
    CONTROLS_FIELD_NUMBER: _ClassVar[int]
    SEGMENTS_FIELD_NUMBER: _ClassVar[int]
    QUERIES_FIELD_NUMBER: _ClassVar[int]
    CLOSE_FIELD_NUMBER: _ClassVar[int]
    SHORTCUT_FIELD_NUMBER: _ClassVar[int]
    KEEPS_FIELD_NUMBER: _ClassVar[int]
    MOVE_FIELD_NUMBER: _ClassVar[int]
    hello: Hello
    number: int
    received: int
    controls: _containers.RepeatedCompositeFieldContainer[Control]
    segments: _containers.RepeatedCompositeFieldContainer[Segment]
    queries: _containers.RepeatedCompositeFieldContainer[Query]
    close: bool
    shortcut: bool
    keeps: bool
    move: Move
    def __init__(self, hello: _Optional[_Union[Hello, _Mapping]] = ..., number: _Optional[int] = ..., received: _Optional[int] = ..., controls: _Optional[_Iterable[_Union[Control, _Mapping]]] = ..., segments: _Optional[_Iterable[_Union[Segment, _Mapping]]] = ..., queries: _Optional[_Iterable[_Union[Query, _Mapping]]] = ..., close: bool = ..., shortcut: bool = ..., keeps: bool = ..., move: _Optional[_Union[Move, _Mapping]] = ...) -> None: ...

class Progress(_message.Message):
    __slots__ = ("queue", "epoch", "done", "halted", "good", "failed", "failure", "census")
    QUEUE_FIELD_NUMBER: _ClassVar[int]
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    DONE_FIELD_NUMBER: _ClassVar[int]
    HALTED_FIELD_NUMBER: _ClassVar[int]
    GOOD_FIELD_NUMBER: _ClassVar[int]
    FAILED_FIELD_NUMBER: _ClassVar[int]
    FAILURE_FIELD_NUMBER: _ClassVar[int]
    CENSUS_FIELD_NUMBER: _ClassVar[int]
    queue: int
    epoch: int
    done: int
    halted: bool
    good: int
    failed: int
    failure: Failure
    census: bytes
    def __init__(self, queue: _Optional[int] = ..., epoch: _Optional[int] = ..., done: _Optional[int] = ..., halted: bool = ..., good: _Optional[int] = ..., failed: _Optional[int] = ..., failure: _Optional[_Union[Failure, _Mapping]] = ..., census: _Optional[bytes] = ...) -> None: ...

class Status(_message.Message):
    __slots__ = ("live_tensors", "live_bytes", "ops_executed", "memory_limit", "clients", "peer_bytes_sent")
    LIVE_TENSORS_FIELD_NUMBER: _ClassVar[int]
    LIVE_BYTES_FIELD_NUMBER: _ClassVar[int]
    OPS_EXECUTED_FIELD_NUMBER: _ClassVar[int]
    MEMORY_LIMIT_FIELD_NUMBER: _ClassVar[int]
    CLIENTS_FIELD_NUMBER: _ClassVar[int]
    PEER_BYTES_SENT_FIELD_NUMBER: _ClassVar[int]
    live_tensors: int
    live_bytes: int
    ops_executed: int
    memory_limit: int
    clients: int
    peer_bytes_sent: int
    def __init__(self, live_tensors: _Optional[int] = ..., live_bytes: _Optional[int] = ..., ops_executed: _Optional[int] = ..., memory_limit: _Optional[int] = ..., clients: _Optional[int] = ..., peer_bytes_sent: _Optional[int] = ...) -> None: ...

class Reply(_message.Message):
    __slots__ = ("request", "value", "status", "payload")
    REQUEST_FIELD_NUMBER: _ClassVar[int]
    VALUE_FIELD_NUMBER: _ClassVar[int]
    STATUS_FIELD_NUMBER: _ClassVar[int]
    PAYLOAD_FIELD_NUMBER: _ClassVar[int]
    request: int
    value: Value
    status: Status
    payload: bytes
    def __init__(self, request: _Optional[int] = ..., value: _Optional[_Union[Value, _Mapping]] = ..., status: _Optional[_Union[Status, _Mapping]] = ..., payload: _Optional[bytes] = ...) -> None: ...

class Undelivered(_message.Message):
    __slots__ = ("to", "delivery")
    TO_FIELD_NUMBER: _ClassVar[int]
    DELIVERY_FIELD_NUMBER: _ClassVar[int]
    to: Endpoint
    delivery: Delivery
    def __init__(self, to: _Optional[_Union[Endpoint, _Mapping]] = ..., delivery: _Optional[_Union[Delivery, _Mapping]] = ...) -> None: ...

class Printed(_message.Message):
    __slots__ = ("errors", "text")
    ERRORS_FIELD_NUMBER: _ClassVar[int]
    TEXT_FIELD_NUMBER: _ClassVar[int]
    errors: bool
    text: str
    def __init__(self, errors: bool = ..., text: _Optional[str] = ...) -> None: ...

class WorkerMessage(_message.Message):
    __slots__ = ("welcome", "number", "received", "progress", "replies", "undelivered", "draining", "farewell", "wanted", "move", "printed")
    WELCOME_FIELD_NUMBER: _ClassVar[int]
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    RECEIVED_FIELD_NUMBER: _ClassVar[int]
    PROGRESS_FIELD_NUMBER: _ClassVar[int]
    REPLIES_FIELD_NUMBER: _ClassVar[int]
    UNDELIVERED_FIELD_NUMBER: _ClassVar[int]
    DRAINING_FIELD_NUMBER: _ClassVar[int]
    FAREWELL_FIELD_NUMBER: _ClassVar[int]
    WANTED_FIELD_NUMBER: _ClassVar[int]
    MOVE_FIELD_NUMBER: _ClassVar[int]
    PRINTED_FIELD_NUMBER: _ClassVar[int]
    welcome: Welcome
    number: int
    received: int
    progress: _containers.RepeatedCompositeFieldContainer[Progress]
    replies: _containers.RepeatedCompositeFieldContainer[Reply]
    undelivered: _containers.RepeatedCompositeFieldContainer[Undelivered]
    draining: bool
    farewell: Failure
    wanted: int
    move: Move
    printed: _containers.RepeatedCompositeFieldContainer[Printed]
    def __init__(self, welcome: _Optional[_Union[Welcome, _Mapping]] = ..., number: _Optional[int] = ..., received: _Optional[int] = ..., progress: _Optional[_Iterable[_Union[Progress, _Mapping]]] = ..., replies: _Optional[_Iterable[_Union[Reply, _Mapping]]] = ..., undelivered: _Optional[_Iterable[_Union[Undelivered, _Mapping]]] = ..., draining: bool = ..., farewell: _Optional[_Union[Failure, _Mapping]] = ..., wanted: _Optional[int] = ..., move: _Optional[_Union[Move, _Mapping]] = ..., printed: _Optional[_Iterable[_Union[Printed, _Mapping]]] = ...) -> None: ...

class Parcel(_message.Message):
    __slots__ = ("session", "deliveries", "task")
    SESSION_FIELD_NUMBER: _ClassVar[int]
    DELIVERIES_FIELD_NUMBER: _ClassVar[int]
    TASK_FIELD_NUMBER: _ClassVar[int]
    session: bytes
    deliveries: _containers.RepeatedCompositeFieldContainer[Delivery]
    task: str
    def __init__(self, session: _Optional[bytes] = ..., deliveries: _Optional[_Iterable[_Union[Delivery, _Mapping]]] = ..., task: _Optional[str] = ...) -> None: ...

class Receipt(_message.Message):
    __slots__ = ("held", "refusal", "ring")
    HELD_FIELD_NUMBER: _ClassVar[int]
    REFUSAL_FIELD_NUMBER: _ClassVar[int]
    RING_FIELD_NUMBER: _ClassVar[int]
    held: int
    refusal: Failure
    ring: Ring
    def __init__(self, held: _Optional[int] = ..., refusal: _Optional[_Union[Failure, _Mapping]] = ..., ring: _Optional[_Union[Ring, _Mapping]] = ...) -> None: ...

class Ring(_message.Message):
    __slots__ = ("pid", "descriptor", "nonce", "line")
    PID_FIELD_NUMBER: _ClassVar[int]
    DESCRIPTOR_FIELD_NUMBER: _ClassVar[int]
    NONCE_FIELD_NUMBER: _ClassVar[int]
    LINE_FIELD_NUMBER: _ClassVar[int]
    pid: int
    descriptor: int
    nonce: bytes
    line: bytes
    def __init__(self, pid: _Optional[int] = ..., descriptor: _Optional[int] = ..., nonce: _Optional[bytes] = ..., line: _Optional[bytes] = ...) -> None: ...

class Filled(_message.Message):
    __slots__ = ("offset", "slot", "size")
    OFFSET_FIELD_NUMBER: _ClassVar[int]
    SLOT_FIELD_NUMBER: _ClassVar[int]
    SIZE_FIELD_NUMBER: _ClassVar[int]
    offset: int
    slot: int
    size: int
    def __init__(self, offset: _Optional[int] = ..., slot: _Optional[int] = ..., size: _Optional[int] = ...) -> None: ...

class PutHeader(_message.Message):
    __slots__ = ("session", "spec", "ticket", "queue", "op_id", "slot", "locality", "task")
    SESSION_FIELD_NUMBER: _ClassVar[int]
    SPEC_FIELD_NUMBER: _ClassVar[int]
    TICKET_FIELD_NUMBER: _ClassVar[int]
    QUEUE_FIELD_NUMBER: _ClassVar[int]
    OP_ID_FIELD_NUMBER: _ClassVar[int]
    SLOT_FIELD_NUMBER: _ClassVar[int]
    LOCALITY_FIELD_NUMBER: _ClassVar[int]
    TASK_FIELD_NUMBER: _ClassVar[int]
    session: bytes
    spec: Spec
    ticket: int
    queue: int
    op_id: int
    slot: int
    locality: bytes
    task: str
    def __init__(self, session: _Optional[bytes] = ..., spec: _Optional[_Union[Spec, _Mapping]] = ..., ticket: _Optional[int] = ..., queue: _Optional[int] = ..., op_id: _Optional[int] = ..., slot: _Optional[int] = ..., locality: _Optional[bytes] = ..., task: _Optional[str] = ...) -> None: ...

class Chunk(_message.Message):
    __slots__ = ("offset", "data", "header", "refusal", "ring", "shared")
    OFFSET_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    HEADER_FIELD_NUMBER: _ClassVar[int]
    REFUSAL_FIELD_NUMBER: _ClassVar[int]
    RING_FIELD_NUMBER: _ClassVar[int]
    SHARED_FIELD_NUMBER: _ClassVar[int]
    offset: int
    data: bytes
    header: PutHeader
    refusal: Failure
    ring: Ring
    shared: bool
    def __init__(self, offset: _Optional[int] = ..., data: _Optional[bytes] = ..., header: _Optional[_Union[PutHeader, _Mapping]] = ..., refusal: _Optional[_Union[Failure, _Mapping]] = ..., ring: _Optional[_Union[Ring, _Mapping]] = ..., shared: bool = ...) -> None: ...

class GetRequest(_message.Message):
    __slots__ = ("session", "queue", "tensor", "offset", "locality", "shared")
    SESSION_FIELD_NUMBER: _ClassVar[int]
    QUEUE_FIELD_NUMBER: _ClassVar[int]
    TENSOR_FIELD_NUMBER: _ClassVar[int]
    OFFSET_FIELD_NUMBER: _ClassVar[int]
    LOCALITY_FIELD_NUMBER: _ClassVar[int]
    SHARED_FIELD_NUMBER: _ClassVar[int]
    session: bytes
    queue: int
    tensor: int
    offset: int
    locality: bytes
    shared: bool
    def __init__(self, session: _Optional[bytes] = ..., queue: _Optional[int] = ..., tensor: _Optional[int] = ..., offset: _Optional[int] = ..., locality: _Optional[bytes] = ..., shared: bool = ...) -> None: ...

class TicketRequest(_message.Message):
    __slots__ = ("port", "tls", "locality")
    PORT_FIELD_NUMBER: _ClassVar[int]
    TLS_FIELD_NUMBER: _ClassVar[int]
    LOCALITY_FIELD_NUMBER: _ClassVar[int]
    port: int
    tls: bool
    locality: bytes
    def __init__(self, port: _Optional[int] = ..., tls: bool = ..., locality: _Optional[bytes] = ...) -> None: ...

class Ticket(_message.Message):
    __slots__ = ("obstacle", "port", "knock", "secret", "answer", "local")
    OBSTACLE_FIELD_NUMBER: _ClassVar[int]
    PORT_FIELD_NUMBER: _ClassVar[int]
    KNOCK_FIELD_NUMBER: _ClassVar[int]
    SECRET_FIELD_NUMBER: _ClassVar[int]
    ANSWER_FIELD_NUMBER: _ClassVar[int]
    LOCAL_FIELD_NUMBER: _ClassVar[int]
    obstacle: str
    port: int
    knock: bytes
    secret: bytes
    answer: bytes
    local: bool
    def __init__(self, obstacle: _Optional[str] = ..., port: _Optional[int] = ..., knock: _Optional[bytes] = ..., secret: _Optional[bytes] = ..., answer: _Optional[bytes] = ..., local: bool = ...) -> None: ...
