from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Census(_message.Message):
    __slots__ = ("queues", "tensors", "sizes", "variables", "twins", "unlisted", "others", "published", "in_transit")
    class Twin(_message.Message):
        __slots__ = ("of", "queue", "tensor")
        OF_FIELD_NUMBER: _ClassVar[int]
        QUEUE_FIELD_NUMBER: _ClassVar[int]
        TENSOR_FIELD_NUMBER: _ClassVar[int]
        of: int
        queue: int
        tensor: int
        def __init__(self, of: _Optional[int] = ..., queue: _Optional[int] = ..., tensor: _Optional[int] = ...) -> None: ...
    class Share(_message.Message):
        __slots__ = ("count", "nbytes")
        COUNT_FIELD_NUMBER: _ClassVar[int]
        NBYTES_FIELD_NUMBER: _ClassVar[int]
        count: int
        nbytes: int
        def __init__(self, count: _Optional[int] = ..., nbytes: _Optional[int] = ...) -> None: ...
    class PublishedEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: Census.Share
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[Census.Share, _Mapping]] = ...) -> None: ...
    QUEUES_FIELD_NUMBER: _ClassVar[int]
    TENSORS_FIELD_NUMBER: _ClassVar[int]
    SIZES_FIELD_NUMBER: _ClassVar[int]
    VARIABLES_FIELD_NUMBER: _ClassVar[int]
    TWINS_FIELD_NUMBER: _ClassVar[int]
    UNLISTED_FIELD_NUMBER: _ClassVar[int]
    OTHERS_FIELD_NUMBER: _ClassVar[int]
    PUBLISHED_FIELD_NUMBER: _ClassVar[int]
    IN_TRANSIT_FIELD_NUMBER: _ClassVar[int]
    queues: _containers.RepeatedScalarFieldContainer[int]
    tensors: _containers.RepeatedScalarFieldContainer[int]
    sizes: _containers.RepeatedScalarFieldContainer[int]
    variables: _containers.RepeatedScalarFieldContainer[bool]
    twins: _containers.RepeatedCompositeFieldContainer[Census.Twin]
    unlisted: Census.Share
    others: Census.Share
    published: _containers.MessageMap[str, Census.Share]
    in_transit: int
    def __init__(self, queues: _Optional[_Iterable[int]] = ..., tensors: _Optional[_Iterable[int]] = ..., sizes: _Optional[_Iterable[int]] = ..., variables: _Optional[_Iterable[bool]] = ..., twins: _Optional[_Iterable[_Union[Census.Twin, _Mapping]]] = ..., unlisted: _Optional[_Union[Census.Share, _Mapping]] = ..., others: _Optional[_Union[Census.Share, _Mapping]] = ..., published: _Optional[_Mapping[str, Census.Share]] = ..., in_transit: _Optional[int] = ...) -> None: ...

class Part(_message.Message):
    __slots__ = ("name", "version", "index", "count", "device", "axis", "gather", "ndarray", "shape", "dtype")
    NAME_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    INDEX_FIELD_NUMBER: _ClassVar[int]
    COUNT_FIELD_NUMBER: _ClassVar[int]
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    AXIS_FIELD_NUMBER: _ClassVar[int]
    GATHER_FIELD_NUMBER: _ClassVar[int]
    NDARRAY_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    name: str
    version: int
    index: int
    count: int
    device: int
    axis: int
    gather: str
    ndarray: bool
    shape: _containers.RepeatedScalarFieldContainer[int]
    dtype: str
    def __init__(self, name: _Optional[str] = ..., version: _Optional[int] = ..., index: _Optional[int] = ..., count: _Optional[int] = ..., device: _Optional[int] = ..., axis: _Optional[int] = ..., gather: _Optional[str] = ..., ndarray: bool = ..., shape: _Optional[_Iterable[int]] = ..., dtype: _Optional[str] = ...) -> None: ...

class Errand(_message.Message):
    __slots__ = ("kind", "part", "queue", "tensor", "oldest", "ticket")
    class Kind(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        LIST: _ClassVar[Errand.Kind]
        KEEP: _ClassVar[Errand.Kind]
        WITHDRAW: _ClassVar[Errand.Kind]
        BORROW: _ClassVar[Errand.Kind]
    LIST: Errand.Kind
    KEEP: Errand.Kind
    WITHDRAW: Errand.Kind
    BORROW: Errand.Kind
    KIND_FIELD_NUMBER: _ClassVar[int]
    PART_FIELD_NUMBER: _ClassVar[int]
    QUEUE_FIELD_NUMBER: _ClassVar[int]
    TENSOR_FIELD_NUMBER: _ClassVar[int]
    OLDEST_FIELD_NUMBER: _ClassVar[int]
    TICKET_FIELD_NUMBER: _ClassVar[int]
    kind: Errand.Kind
    part: Part
    queue: int
    tensor: int
    oldest: int
    ticket: int
    def __init__(self, kind: _Optional[_Union[Errand.Kind, str]] = ..., part: _Optional[_Union[Part, _Mapping]] = ..., queue: _Optional[int] = ..., tensor: _Optional[int] = ..., oldest: _Optional[int] = ..., ticket: _Optional[int] = ...) -> None: ...

class Parts(_message.Message):
    __slots__ = ("parts",)
    PARTS_FIELD_NUMBER: _ClassVar[int]
    parts: _containers.RepeatedCompositeFieldContainer[Part]
    def __init__(self, parts: _Optional[_Iterable[_Union[Part, _Mapping]]] = ...) -> None: ...
