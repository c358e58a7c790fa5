"""What `save` is given, as values on real devices."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from farside.checkpoints import streams
from farside.checkpoints.file_ops import FileOps
from farside.core.errors import DTypeError, InvalidArgumentError
from farside.core.tensor_spec import TensorSpec
from farside.ops.files import kernels
from farside.ops.files.safetensors_format import METADATA
from farside.ops.shapes import replaced
from farside.ops.state import TO_DEVICE
from farside.ops.table import OPS
from farside.runtime import Call, Handle, LocalHandle, RemoteHandle, context_of_inputs, to_handles


class Saved(NamedTuple):
    """An array, whose pieces follow each other along `axis`."""

    pieces: list[Handle]
    axis: int = 0
    components: bool = False  # The pieces are those of a parallel device, and differ.

    @property
    def spec(self) -> TensorSpec:
        first, sizes = self.pieces[0].spec, (piece.spec.shape[self.axis] or 0 for piece in self.pieces)
        return TensorSpec(replaced(first.shape, self.axis, sum(sizes)), first.dtype) if first.ndim else first


def gather(tensors: Mapping[str, Any]) -> tuple[dict[str, Saved], dict[str, Any]]:
    """The arrays, once they are computed, and the states of the random streams."""
    if not isinstance(tensors, Mapping):
        raise DTypeError(f"save takes a dict of tensors by name, such as {{'x': x}}, not {type(tensors).__name__}")
    handles, states = {}, {}
    for name, value in tensors.items():
        if not isinstance(name, str):
            raise DTypeError(f"the name of a tensor is a string, not {name!r:.80}")
        if name == METADATA or name.encode(errors="replace").decode() != name:
            raise InvalidArgumentError(f"safetensors cannot hold a tensor named {name!r:.80}; choose another name")
        if (state := streams.state_of(name, value)) is not None:
            states[name] = state
        else:
            handles[name] = _handle(name, value)
    for handle in handles.values():
        handle.wait()
        handle.known_spec()
    arrays = {name: _saved(name, handle) for name, handle in handles.items()}
    context_of_inputs([piece for saved in arrays.values() for piece in saved.pieces])
    return arrays, states


def _handle(name: str, tensor: Any) -> Handle:
    if isinstance(tensor, Mapping):
        raise DTypeError(f"cannot save {name!r}, which is a dict; flatten it, with names such as '{name}/weights'")
    try:
        (handle,) = to_handles(TO_DEVICE, (tensor,), keep=False)  # A variable's value, in order with its updates.
    except DTypeError as error:
        if error.op is not None:
            raise
        raise DTypeError(f"cannot save {name!r}: {error.message}") from None
    if not all(isinstance(part, LocalHandle | RemoteHandle) for part in handle.parts or (handle,)):
        raise InvalidArgumentError(
            f"cannot save {name!r}, which has no value on a real device; "
            "call save outside a traced function, and unpack a tensor whose components are parallel too"
        )
    return handle


def _saved(name: str, handle: Handle) -> Saved:
    if not (parts := list(handle.parts)):
        return Saved([handle])
    if handle.layout is not None and handle.layout.axis is None:
        return Saved([min(parts, key=lambda part: part.debug_info().state == "lost")])
    if handle.layout is not None:
        return Saved([part for part in parts if part.spec.nbytes] or parts, handle.layout.axis)
    if len(shapes := {part.known_spec() for part in parts}) > 1:
        raise InvalidArgumentError(
            f"cannot save {name!r}, whose components have {len(shapes)} different shapes; "
            "save what unpack gives, or join that on a mesh"
        )
    with FileOps(parts[0].device) as file_ops:
        if len(set(file_ops.ask_all([Call(kernels.digest, (part,), {}, part.device) for part in parts]))) == 1:
            return Saved(parts[:1])
        rows = file_ops.run([Call(OPS["expand_dims"], (part,), {"axis": 0}, part.device) for part in parts])
    return Saved([row for (row,) in rows], 0, True)
