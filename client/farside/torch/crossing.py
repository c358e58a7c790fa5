"""Elements on their way into and out of torch storages. They leave as a snapshot, which no later op can change."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from farside.array_api.tensor import Tensor, wrap
from farside.array_api.variable import Variable
from farside.core.dtypes import ALL_NAMES, BY_NAME, NAMES, DType
from farside.core.errors import DTypeError, InvalidArgumentError
from farside.core.wire.protocol import pack_word
from farside.ops.aten import ADOPT, SNAPSHOT
from farside.ops.aten.calls import to_text
from farside.ops.aten.switches import warn_of_switches
from farside.ops.aten.views import DTYPES, View, c_strides, dtype_name
from farside.ops.state import TO_DEVICE
from farside.runtime import SCOPE, Call, Handle, LocalHandle, RemoteDevice, RemoteHandle, copy_to, within
from farside.torch.issuing import handle_of, literal, maker_of
from farside.torch.places import check_runs_torch, device_at, devices_in_use, pinned_for
from farside.torch.private import NAME

_BYTE = BY_NAME["uint8"]


def _snapshot(tensor: torch.Tensor, view: View, shape: tuple[int, ...], dtype: DType) -> RemoteHandle:
    handle = handle_of(tensor)
    attrs = {"view": to_text(view.encode()), "shape": shape, "dtype": dtype}
    call = Call(SNAPSHOT, (handle, literal(pack_word(tensor.storage_offset()))), attrs)
    return pinned_for(handle.device).run(call, handle.device)[0]  # type: ignore[no-any-return]


def _bytes_of(tensor: torch.Tensor) -> tuple[RemoteHandle, View]:
    """A snapshot that keeps the order of the elements if they are dense, and the view that reads them."""
    own, dense = View.of(tensor), View.dense_like(tensor)
    if own.is_dense:
        own = own._replace(shape=(tensor.numel(),), strides=(1,))
    return _snapshot(tensor, own, (dense.nbytes,), _BYTE), dense


def _adopt(handle: Handle, view: View, index: int) -> torch.Tensor:
    device = device_at(index)
    check_runs_torch(device)
    pinned = pinned_for(device)
    if not handle.literal:  # explicitly, so that the worker keeps no copy
        (handle,) = pinned.run(Call(TO_DEVICE, (handle,), {}), device)
    spec = view.spec
    (storage,) = pinned.run(Call(ADOPT, (handle,), {"shape": spec.shape, "dtype": spec.dtype}), device)
    return maker_of(view, torch.device(NAME, index))(storage)


def download(tensor: torch.Tensor) -> torch.Tensor:
    warn_of_switches()  # A switch may have been set after the ops' first calls, which alone look.
    snapshot, view = _bytes_of(tensor)
    data = snapshot.read()
    result = view.empty("cpu")
    if len(data):
        result.as_strided((result.numel(),), (1,)).view(torch.uint8).copy_(torch.from_numpy(data))
    return result


def upload(tensor: torch.Tensor, index: int) -> torch.Tensor:
    tensor = tensor.detach().cpu().resolve_conj().resolve_neg()
    view = View.dense_like(tensor)
    dtype_name(view.dtype)
    flat = (tensor if view.strides == tensor.stride() else tensor.contiguous()).as_strided((tensor.numel(),), (1,))
    data = flat.view(torch.uint8) if view.nbytes else torch.empty(0, dtype=torch.uint8, device="cpu")
    # Through DLPack, since torch forbids for good the resizing of a storage that `numpy()` has been called on.
    return _adopt(LocalHandle(np.from_dlpack(data), literal=True), view, index)


def move(tensor: torch.Tensor, index: int) -> torch.Tensor:
    """A copy on another device. Between workers it travels directly."""
    if handle_of(tensor).device.context is not device_at(index).context:
        return upload(download(tensor), index)
    return _adopt(*_bytes_of(tensor), index)


def from_tensor(t: Tensor | Variable, /) -> torch.Tensor:
    """A torch tensor with a copy of the elements of a Farside tensor, made without passing through the client.

    It is on the torch device that stands for the tensor's device, or else on one of the same worker, or else on
    `farside:0`.
    """
    if not isinstance(t, Tensor | Variable):
        raise DTypeError(f"from_tensor takes a Farside tensor, not {type(t).__name__}")
    handle: Any = t._handle()
    if handle.trace is not None:
        raise InvalidArgumentError("a traced function cannot hand its tensors to torch; call from_tensor outside it")
    device_at(0)
    devices, source = devices_in_use(), handle.device
    near = [
        n for n, device in enumerate(devices) if isinstance(source, RemoteDevice) and device.worker is source.worker
    ]
    index = devices.index(source) if source in devices else [*near, 0][0]
    spec = handle.known_spec()
    if type(handle) is not RemoteHandle or source.context is not devices[index].context:
        with within(SCOPE.get().bare()):
            handle = copy_to(handle, devices[index])
    return _adopt(handle, View(DTYPES[NAMES[spec.dtype]], spec.shape, c_strides(spec.shape)), index)


def to_tensor(t: torch.Tensor, /) -> Tensor:
    """A Farside tensor with a copy of the elements that a torch tensor has now, on the same device of its worker."""
    if not isinstance(t, torch.Tensor):
        raise DTypeError(f"to_tensor takes a torch tensor, not {type(t).__name__}")
    if t.device.type != NAME:
        raise InvalidArgumentError(
            f"to_tensor takes a tensor on a worker, not on {t.device}; call .to('farside') first"
        )
    if (name := dtype_name(t.dtype)) not in ALL_NAMES:
        raise DTypeError(f"Farside has no dtype {name}; convert the tensor with .to() first")
    return wrap(_snapshot(t, View.of(t), tuple(t.shape), BY_NAME[name]))
