from farside_protos import worker_pb2 as _worker_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Program(_message.Message):
    __slots__ = ("version", "inputs", "constants", "nodes", "outputs", "variables")
    class Attribute(_message.Message):
        __slots__ = ("name", "value")
        NAME_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        name: str
        value: _worker_pb2.Attr
        def __init__(self, name: _Optional[str] = ..., value: _Optional[_Union[_worker_pb2.Attr, _Mapping]] = ...) -> None: ...
    class Node(_message.Message):
        __slots__ = ("op", "inputs", "attrs", "outputs", "call_site", "plugin_version", "device", "writes")
        OP_FIELD_NUMBER: _ClassVar[int]
        INPUTS_FIELD_NUMBER: _ClassVar[int]
        ATTRS_FIELD_NUMBER: _ClassVar[int]
        OUTPUTS_FIELD_NUMBER: _ClassVar[int]
        CALL_SITE_FIELD_NUMBER: _ClassVar[int]
        PLUGIN_VERSION_FIELD_NUMBER: _ClassVar[int]
        DEVICE_FIELD_NUMBER: _ClassVar[int]
        WRITES_FIELD_NUMBER: _ClassVar[int]
        op: str
        inputs: _containers.RepeatedScalarFieldContainer[int]
        attrs: _containers.RepeatedCompositeFieldContainer[Program.Attribute]
        outputs: int
        call_site: str
        plugin_version: str
        device: str
        writes: _containers.RepeatedScalarFieldContainer[int]
        def __init__(self, op: _Optional[str] = ..., inputs: _Optional[_Iterable[int]] = ..., attrs: _Optional[_Iterable[_Union[Program.Attribute, _Mapping]]] = ..., outputs: _Optional[int] = ..., call_site: _Optional[str] = ..., plugin_version: _Optional[str] = ..., device: _Optional[str] = ..., writes: _Optional[_Iterable[int]] = ...) -> None: ...
    VERSION_FIELD_NUMBER: _ClassVar[int]
    INPUTS_FIELD_NUMBER: _ClassVar[int]
    CONSTANTS_FIELD_NUMBER: _ClassVar[int]
    NODES_FIELD_NUMBER: _ClassVar[int]
    OUTPUTS_FIELD_NUMBER: _ClassVar[int]
    VARIABLES_FIELD_NUMBER: _ClassVar[int]
    version: int
    inputs: _containers.RepeatedCompositeFieldContainer[_worker_pb2.Spec]
    constants: _containers.RepeatedCompositeFieldContainer[_worker_pb2.Value]
    nodes: _containers.RepeatedCompositeFieldContainer[Program.Node]
    outputs: _containers.RepeatedScalarFieldContainer[int]
    variables: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, version: _Optional[int] = ..., inputs: _Optional[_Iterable[_Union[_worker_pb2.Spec, _Mapping]]] = ..., constants: _Optional[_Iterable[_Union[_worker_pb2.Value, _Mapping]]] = ..., nodes: _Optional[_Iterable[_Union[Program.Node, _Mapping]]] = ..., outputs: _Optional[_Iterable[int]] = ..., variables: _Optional[_Iterable[int]] = ...) -> None: ...

class SavedGraph(_message.Message):
    __slots__ = ("name", "program", "arguments", "results", "captures", "streams", "changed")
    class Nest(_message.Message):
        __slots__ = ("kind", "python", "items", "keys")
        class Kind(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
            __slots__ = ()
            TENSOR: _ClassVar[SavedGraph.Nest.Kind]
            PYTHON: _ClassVar[SavedGraph.Nest.Kind]
            TUPLE: _ClassVar[SavedGraph.Nest.Kind]
            LIST: _ClassVar[SavedGraph.Nest.Kind]
            DICT: _ClassVar[SavedGraph.Nest.Kind]
        TENSOR: SavedGraph.Nest.Kind
        PYTHON: SavedGraph.Nest.Kind
        TUPLE: SavedGraph.Nest.Kind
        LIST: SavedGraph.Nest.Kind
        DICT: SavedGraph.Nest.Kind
        KIND_FIELD_NUMBER: _ClassVar[int]
        PYTHON_FIELD_NUMBER: _ClassVar[int]
        ITEMS_FIELD_NUMBER: _ClassVar[int]
        KEYS_FIELD_NUMBER: _ClassVar[int]
        kind: SavedGraph.Nest.Kind
        python: _worker_pb2.Attr
        items: _containers.RepeatedCompositeFieldContainer[SavedGraph.Nest]
        keys: _containers.RepeatedCompositeFieldContainer[_worker_pb2.Attr]
        def __init__(self, kind: _Optional[_Union[SavedGraph.Nest.Kind, str]] = ..., python: _Optional[_Union[_worker_pb2.Attr, _Mapping]] = ..., items: _Optional[_Iterable[_Union[SavedGraph.Nest, _Mapping]]] = ..., keys: _Optional[_Iterable[_Union[_worker_pb2.Attr, _Mapping]]] = ...) -> None: ...
    class Capture(_message.Message):
        __slots__ = ("tensor", "variable", "stream", "device")
        TENSOR_FIELD_NUMBER: _ClassVar[int]
        VARIABLE_FIELD_NUMBER: _ClassVar[int]
        STREAM_FIELD_NUMBER: _ClassVar[int]
        DEVICE_FIELD_NUMBER: _ClassVar[int]
        tensor: _worker_pb2.Value
        variable: _worker_pb2.Value
        stream: int
        device: str
        def __init__(self, tensor: _Optional[_Union[_worker_pb2.Value, _Mapping]] = ..., variable: _Optional[_Union[_worker_pb2.Value, _Mapping]] = ..., stream: _Optional[int] = ..., device: _Optional[str] = ...) -> None: ...
    NAME_FIELD_NUMBER: _ClassVar[int]
    PROGRAM_FIELD_NUMBER: _ClassVar[int]
    ARGUMENTS_FIELD_NUMBER: _ClassVar[int]
    RESULTS_FIELD_NUMBER: _ClassVar[int]
    CAPTURES_FIELD_NUMBER: _ClassVar[int]
    STREAMS_FIELD_NUMBER: _ClassVar[int]
    CHANGED_FIELD_NUMBER: _ClassVar[int]
    name: str
    program: Program
    arguments: SavedGraph.Nest
    results: SavedGraph.Nest
    captures: _containers.RepeatedCompositeFieldContainer[SavedGraph.Capture]
    streams: _containers.RepeatedScalarFieldContainer[int]
    changed: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, name: _Optional[str] = ..., program: _Optional[_Union[Program, _Mapping]] = ..., arguments: _Optional[_Union[SavedGraph.Nest, _Mapping]] = ..., results: _Optional[_Union[SavedGraph.Nest, _Mapping]] = ..., captures: _Optional[_Iterable[_Union[SavedGraph.Capture, _Mapping]]] = ..., streams: _Optional[_Iterable[int]] = ..., changed: _Optional[_Iterable[int]] = ...) -> None: ...
