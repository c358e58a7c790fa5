"""The ATen ops that are not simply sent: views, sizes, copies between devices, and what gives Python values."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from farside.core.errors import OutOfRangeError
from farside.ops.aten.operators import operator_named
from farside.torch import private
from farside.torch.crossing import download, move, upload
from farside.torch.issuing import Kernel, TorchArgumentError, handle_of, kernel_for
from farside.torch.places import device_at
from farside.torch.private import NAME

aten = torch.ops.aten
_MASKS = (torch.bool, torch.uint8)

# These read no element, so the CPU's own kernels serve.
_AS_ON_THE_CPU = """
    _reshape_alias as_strided is_set_to set_.source_Storage set_.source_Storage_storage_offset set_.source_Tensor unfold
    view view_as_complex view_as_real
"""
KERNELS: dict[str, Kernel] = {name: private.cpu_kernel(name) for name in _AS_ON_THE_CPU.split()}


def _kernel(name: str) -> Callable[[Kernel], Kernel]:
    return functools.partial(KERNELS.setdefault, name)


def _sent(name: str) -> Kernel:
    return kernel_for(operator_named(name))


def is_ours(tensor: Tensor) -> bool:
    return bool(tensor.device.type == NAME)


def _is_on(tensor: Tensor, index: int) -> bool:
    return is_ours(tensor) and tensor.get_device() == index and handle_of(tensor).device is device_at(index)


def _brought(tensor: Tensor, index: int) -> Tensor:
    return tensor if _is_on(tensor, index) else (move if is_ours(tensor) else upload)(tensor, index)


# ---- Storages ----

_cpu_resize = private.cpu_kernel("resize_")


@_kernel("resize_")
def _resize(tensor: Tensor, size: list[int], *, memory_format: Any = None) -> Tensor:
    storage = tensor.untyped_storage()
    needed = (tensor.storage_offset() + math.prod(size)) * tensor.element_size()
    if min(size, default=1) > 0 and needed > storage.nbytes() and list(tensor.shape) != list(size):
        old = tensor.new_empty(0, dtype=torch.uint8).set_(storage)
        grown = handle_of(aten.constant_pad_nd(old, (0, needed - len(old))))
        if len(old):  # A shape cannot be taken back later. An empty `out=` has nothing to lose, and need not wait.
            grown.wait()
        storage.handle = grown
        private.regrow(storage, needed)
    return _cpu_resize(tensor, size, memory_format=memory_format)


@_kernel("set_")
def _set_empty(tensor: Tensor) -> Tensor:
    return tensor.set_(tensor.new_empty(0))


@_kernel("_has_compatible_shallow_copy_type")
def _may_replace_data(tensor: Tensor, other: Tensor) -> bool:
    """So `Module.to` keeps each parameter the object that it was, for the modules and optimizers that share it."""
    return all(x.layout is torch.strided and (is_ours(x) or x.is_cpu or x.is_cuda) for x in (tensor, other)) and all(
        type(x).__torch_dispatch__ is Tensor.__torch_dispatch__ for x in (tensor, other)
    )


@_kernel("_efficientzerotensor")
def _zeros(size: list[int], **options: Any) -> Tensor:
    return aten.zeros(size, **options)


_empty_strided = _sent("empty_strided")


@_kernel("empty_strided")
def _empty_with_gaps(size: list[int], stride: list[int], **options: Any) -> Tensor:
    """A new storage is always dense, so gaps and overlaps are a view of one."""
    if len(size) != len(stride) or min([0, *size, *stride]) < 0:
        raise TorchArgumentError(f"the strides {stride} do not suit the shape {size}")
    count = 0 if 0 in size else 1 + sum((n - 1) * step for n, step in zip(size, stride, strict=True))
    if count == math.prod(size) and (tensor := _empty_strided(size, stride, **options)).stride() == tuple(stride):
        return tensor
    return KERNELS["as_strided"](_empty_strided([count], [1], **options), size, stride)


# ---- Between devices ----

_convert, _copy = _sent("_to_copy"), _sent("copy_")


@_kernel("_to_copy")
def _to_copy(tensor: Tensor, *, device: Any = None, non_blocking: bool = False, **options: Any) -> Tensor:
    if options.get("layout") not in (None, torch.strided) or tensor.layout is not torch.strided:
        raise NotImplementedError("a tensor on a worker cannot be sparse")
    options = {name: value for name in ("dtype", "memory_format") if (value := options.get(name)) is not None}
    as_it_is = options.get("dtype", tensor.dtype) is tensor.dtype and (
        options.get("memory_format", torch.preserve_format) == torch.preserve_format
    )
    if device is None or (device == tensor.device and is_ours(tensor)):
        return _convert(tensor, **options)
    if device.type == "meta":
        return torch.empty_like(tensor, device=device, **options)
    if device.type != NAME:
        return download(tensor if as_it_is else _convert(tensor, **options)).to(device)
    if _is_on(tensor, device.index or 0):
        return _convert(tensor, **options)
    return _brought(tensor if as_it_is else aten._to_copy(tensor, **options), device.index or 0)


@_kernel("copy_")
def _copy_into(target: Tensor, source: Any, non_blocking: bool = False) -> Tensor:
    if not is_ours(target):
        return target.copy_(download(source))
    if not isinstance(source, Tensor):
        return target.fill_(source)
    if (source.ndim or not source.is_cpu) and not (is_ours(source) and _together(source, target)):
        source = _brought(source, target.get_device())
    return _copy(target, source)


def _together(first: Tensor, second: Tensor) -> bool:
    return handle_of(first).device is handle_of(second).device


@_kernel("_local_scalar_dense")
def _item(tensor: Tensor) -> Any:
    return download(tensor).item()


@_kernel("equal")
def _equal(first: Tensor, second: Tensor) -> bool:
    return bool(first.shape == second.shape and (first == second).all())


# ---- Indices, which may be on the CPU ----


def _on_its_device(tensor: Tensor, indices: list[Tensor | None]) -> list[Tensor | None]:
    if not is_ours(tensor):
        raise TorchArgumentError(f"indices on a worker cannot index a tensor on {tensor.device}; move one with .to()")
    return [x if x is None or is_ours(x) else upload(x, tensor.get_device()) for x in indices]


def _positions(tensor: Tensor, indices: list[Tensor | None]) -> list[Tensor | None]:
    """With the positions of each mask in its place, so that the result's shape is known."""
    found: list[Tensor | None] = []
    for index in indices:
        if index is None or index.dtype not in _MASKS:
            found.append(index)
        elif index.shape != tensor.shape[len(found) : len(found) + index.ndim]:
            raise OutOfRangeError(
                f"a mask of shape {tuple(index.shape)} does not match the shape {tuple(tensor.shape)} at {len(found)}"
            )
        else:
            found += index.nonzero().unbind(1)
    return _on_its_device(tensor, found)


_index, _index_out, _index_put = _sent("index.Tensor"), _sent("index.Tensor_out"), _sent("index_put_")


@_kernel("index.Tensor")
def _take(tensor: Tensor, indices: list[Tensor | None]) -> Tensor:
    return _index(tensor, _positions(tensor, indices))


@_kernel("index.Tensor_out")
def _take_into(tensor: Tensor, indices: list[Tensor | None], *, out: Tensor) -> Tensor:
    return _index_out(tensor, _positions(tensor, indices), out=out)


@_kernel("index_put_")
@_kernel("_index_put_impl_")
def _put(tensor: Tensor, indices: list[Any], values: Tensor, accumulate: bool = False, unsafe: bool = False) -> Tensor:
    return _index_put(tensor, _on_its_device(tensor, indices), values, accumulate)


@_kernel("index_put")
def _put_in_copy(tensor: Tensor, indices: list[Any], values: Tensor, accumulate: bool = False) -> Tensor:
    return _put(tensor.clone(), indices, values, accumulate)


def _by_way_of(op: Kernel) -> Kernel:
    """The form with `out=` of an op whose result has a size that depends on values."""

    def into(*args: Any, out: Tensor) -> Tensor:
        result = op(*args)
        if result.dtype is not out.dtype:
            raise TorchArgumentError(f"the `out=` tensor should have the dtype {result.dtype}, not {out.dtype}")
        return out.resize_(result.shape).copy_(result)

    return into


KERNELS.update({f"{name}.out": _by_way_of(_sent(name)) for name in ("masked_select", "nonzero")})

# ---- Ranges ----

_arange, _histc = _sent("arange.start_step"), _sent("histc")


@_kernel("histc")
def _count_in_bins(tensor: Tensor, *options: Any) -> Tensor:
    """Only CUDA takes integers, and models give them to any device but the CPU."""
    return (
        _histc(tensor, *options) if tensor.is_floating_point() else _histc(tensor.double(), *options).to(tensor.dtype)
    )


@_kernel("arange.start")
@_kernel("arange.start_step")
def _range(start: Any, end: Any, step: Any = 1, **options: Any) -> Tensor:
    """A model that generates text asks for a later range for each token, and all of one length share a signature."""
    if start and type(start) is type(end) is type(step) is int and options.get("dtype") in (None, torch.int64):
        return _arange(0, end - start, step, **options).add_(start)
    return _arange(start, end, step, **options)
