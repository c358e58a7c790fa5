"""All that the client uses of torch's private names, and each thing of torch's that it replaces.

A tensor on a worker is a plain `torch.Tensor` with the dispatch key that torch keeps for other people's devices. Its
storage has a size and an address of its own, but no memory.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import _thread
import contextlib
import ctypes
import functools
import itertools
import signal
import threading
from collections.abc import Callable
from types import FrameType, ModuleType
from typing import Any

from farside.core.errors import FailedPreconditionError, UnimplementedError

try:
    import torch
except ImportError as error:
    raise ImportError("farside.torch needs PyTorch; pip install torch") from error

NAME = "farside"
KEY, AUTOGRAD_KEY, AUTOCAST_KEY = "PrivateUse1", "AutogradPrivateUse1", "AutocastPrivateUse1"
_TESTED = "2.13"

try:
    _setup = torch.utils.backend_registration._setup_privateuseone_for_python_backend
    _first_device_tensor = torch._C._acc.create_empty_tensor
    _storage_at = torch._C._construct_storage_from_data_pointer
    _swap_address = torch.UntypedStorage._swap_data_ptr_
    _reinterpret = torch._C._dynamo.guards._reinterpret_tensor
    _wrapper = torch.Tensor._make_wrapper_subclass
    _get_kernel = torch.library.get_kernel
    _engine = torch.autograd.Variable._execution_engine
    _TYPE = torch._C._autograd.DeviceType.PrivateUse1
    _DeviceGuard = torch._C._acc.DeviceGuard
except AttributeError as error:
    raise FailedPreconditionError(
        f"torch {torch.__version__} lacks a hook that farside.torch needs ({error}); install torch {_TESTED}"
    ) from None

if (_taken := torch._C._get_privateuse1_backend_name()) != "privateuseone":
    raise FailedPreconditionError(f"torch has room for one more device type, and {_taken!r} has taken it")

# ---- Tensors without memory ----

# No processor maps these, so code that takes one for real stops at once. Libraries tell storages apart by them.
_next_address = itertools.count(1 << 60, 1 << 16).__next__


class _Shell(torch.Tensor):  # type: ignore[misc]
    """Only a subclass can be made on a device with an index above 0. A view of it is a plain tensor."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, *call: Any, **more: Any) -> Any:
        return NotImplemented


def tensor_maker(
    device: torch.device, dtype: torch.dtype, shape: tuple[int, ...], strides: tuple[int, ...], nbytes: int
) -> Callable[[Any], torch.Tensor]:
    """What makes such a tensor for a handle, which its storage then holds as `handle`."""
    first = device.index == 0
    as_it_comes = first and _first_device_tensor(shape, dtype).stride() == strides

    def make(handle: Any) -> torch.Tensor:
        if first:
            tensor = _first_device_tensor(shape, dtype)
        else:
            tensor = _wrapper(_Shell, shape, strides, 0, None, dtype, torch.strided, device)
        storage = tensor.untyped_storage()
        _swap_address(storage, _storage_at(_next_address(), device, nbytes))
        storage.handle = handle
        return tensor if as_it_comes else _reinterpret(tensor, shape, strides, 0)

    return make


def regrow(storage: torch.UntypedStorage, nbytes: int) -> None:
    for size in (0, nbytes):  # torch swaps only with an equal size, or with none
        _swap_address(storage, _storage_at(_next_address(), storage.device, size))


# ---- The dispatcher ----

_library = torch.library.Library("aten", "IMPL")
_fallbacks = torch.library.Library("_", "IMPL")
_CPU = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_AUTOCAST = torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastPrivateUse1)


def op_names() -> list[str]:
    return [name[6:] for name in torch._C._dispatch_get_all_op_names() if name.startswith("aten::")]


def register(name: str, kernel: Callable[..., Any], key: str = KEY) -> None:
    """`Library.impl` looks for its caller's line, which for a thousand ops would take longer than the rest."""
    _library.m.impl(f"aten::{name}", key, kernel, key == AUTOCAST_KEY)


def register_fallbacks(kernel: Callable[[str], Any]) -> None:
    _fallbacks.fallback(lambda op, *args, **kwargs: kernel(op.__name__.removesuffix(".default")), KEY)
    _fallbacks.fallback(torch.library.fallthrough_kernel, AUTOCAST_KEY)


def cpu_kernel(name: str) -> Callable[..., Any]:
    """For an op that reads no element, the CPU's serves any device."""
    return functools.partial(_get_kernel(f"aten::{name}", "CPU").call_boxed, _CPU)


def composed(op: Any, *args: Any, **kwargs: Any) -> Any:
    """Run an op as torch composes it of others."""
    return op._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


def past_autocast(op: Any, keys: Any, *args: Any, **kwargs: Any) -> Any:
    """Run an op as if it had no kernel for autocast. Such a kernel is given `keys` before its arguments."""
    return op.redispatch(keys - _AUTOCAST, *args, **kwargs)


def without_autocast() -> contextlib.AbstractContextManager[Any]:
    return torch._C._ExcludeDispatchKeyGuard(_AUTOCAST)  # type: ignore[no-any-return]


def is_plain_autograd() -> bool:
    """Whether neither forward-mode differentiation nor a transform of `torch.func` is at work."""
    return torch.autograd.forward_ad._current_level < 0 and not torch._C._are_functorch_transforms_active()


def prefers_math_attention() -> bool:
    return not (torch._C._get_flash_sdp_enabled() or torch._C._get_mem_efficient_sdp_enabled())


# ---- The device guard ----
#
# torch asks the guard for the device's type where no exception may pass, and aborts the process if one does. That
# happens in two ways. It asks while it unwinds from a hook that raised, with that error still set. And looking up the
# method runs the handlers of signals, so Ctrl-C may raise there.


class _Asking(threading.local):
    now = False  # between the lookup of `type_` and the end of its call
    error: BaseException | None = None  # that was set when torch asked


_asking = _Asking()
_handler_of, _set_handler = _signal.getsignal, _signal.signal
_unguarded = [True]  # until the handlers have been wrapped


class _Again:
    """Subscripting it sends a signal again. After a call, Python would run the handler at once."""

    __getitem__ = staticmethod(_thread.interrupt_main)


_again: Any = _Again()


class _Patient:
    """A signal's handler, which waits while torch is asking the guard."""

    def __init__(self, handler: Callable[..., Any]) -> None:
        self.handler = handler

    def __call__(self, number: int, frame: FrameType | None) -> Any:
        if _asking.now or (frame is not None and frame.f_code in _GUARDS_CODE):
            return _again[number]
        return self.handler(number, frame)


def _plain(handler: Any) -> Any:
    return handler.handler if type(handler) is _Patient else handler


def _wrap_handlers() -> None:
    """Those that are set and those that will be, while `signal` goes on showing the program its own."""

    def set_handler(number: int, handler: Any) -> Any:
        return _plain(_set_handler(number, _Patient(handler) if callable(handler) else handler))

    _signal.signal, _signal.getsignal = set_handler, lambda number: _plain(_handler_of(number))
    for number in signal.valid_signals():
        if callable(handler := _plain(_handler_of(number))):
            set_handler(number, handler)
    _unguarded.clear()


def _type() -> Any:
    _asking.now = False
    return _TYPE


def _look_up_type(guard: Any, raise_if_set: Callable[[], Any] = ctypes.pythonapi.PyErr_Occurred) -> Callable[[], Any]:
    try:
        raise_if_set()  # first, and by a local name, since little works while an error is set
    except BaseException as error:
        _asking.error = error
    _asking.now = True
    if _unguarded and threading.current_thread() is threading.main_thread():
        _wrap_handlers()
    return _type


_GUARDS_CODE = (_type.__code__, _look_up_type.__code__, _Patient.__call__.__code__)


class _Guard(_DeviceGuard):  # type: ignore[misc,valid-type]
    type_ = property(_look_up_type)


class _Engine:
    """Runs a backward pass on the thread that asks for it.

    torch would use a thread for each device, but it counts only one of ours, and there no user's line could be found.
    """

    def __init__(self, in_use: Callable[[], bool]) -> None:
        self._in_use = in_use

    def __getattr__(self, name: str) -> Any:
        return getattr(_engine, name)

    def run_backward(self, *args: Any, **kwargs: Any) -> Any:
        if not self._in_use():
            return _engine.run_backward(*args, **kwargs)
        try:
            with torch.autograd.set_multithreading_enabled(False):
                return _engine.run_backward(*args, **kwargs)
        except SystemError:  # It failed, and found no error to raise.
            if _asking.error is None:
                raise
            raise _asking.error from _asking.error.__cause__
        finally:
            _asking.error = None


# ---- What torch leaves to C++ ----


def _is_ours(device: Any) -> bool:
    return isinstance(device, str | torch.device) and torch.device(device).type == NAME


def _new_storage(cls: Any, *args: Any, **kwargs: Any) -> Any:
    """`deepcopy` and `torch.load` make storages, for which torch would call an allocator that does not exist."""
    if not _is_ours(kwargs.get("device")):
        return torch._C.StorageBase.__new__(cls, *args, **kwargs)
    (content,) = args or (0,)
    make = torch.empty if isinstance(content, int) else torch.tensor
    return make(content, dtype=torch.uint8, device=kwargs["device"]).untyped_storage()


def _write_file(storage: Any, *args: Any) -> Any:
    """For pickling. torch's own would make a second storage at the same address."""
    return torch._C.StorageBase._write_file(storage.cpu() if _is_ours(storage.device) else storage, *args)


def _set_from_file(storage: Any, *args: Any) -> Any:
    if not _is_ours(storage.device):
        return torch._C.StorageBase._set_from_file(storage, *args)
    return storage.copy_(torch.UntypedStorage(storage.nbytes())._set_from_file(*args))


_Generator = torch.Generator


class _SeedSource(_Generator):  # type: ignore[misc,valid-type]
    """A generator on the CPU that says it is on a worker. An op that is given one draws its seed from it."""

    device: Any = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Generator, (self.device,), super().__reduce__()[2]

    def clone_state(self) -> Any:
        return Generator(self.device).set_state(self.get_state())


class _AnyGenerator(type(_Generator)):  # type: ignore[misc]
    def __instancecheck__(cls, instance: Any) -> bool:
        return isinstance(instance, _Generator) if cls is Generator else type.__instancecheck__(cls, instance)


class Generator(_Generator, metaclass=_AnyGenerator):  # type: ignore[misc,valid-type]
    """`torch.Generator`, which also takes our devices."""

    def __new__(cls, device: Any = "cpu") -> Any:
        if not _is_ours(device):
            return _Generator.__new__(_Generator if cls is Generator else cls, device)
        generator = _SeedSource("cpu")
        generator.device = torch.device(device)
        return generator


def _no_memory_figures(index: int) -> None:
    raise UnimplementedError("torch does not count a worker's memory; call memory() on the Farside context")


def _serve_accelerator(module: ModuleType) -> None:
    """`torch.accelerator` would ask allocators that do not exist, and fail an assertion or crash."""
    calls = {
        "synchronizeDevice": module.synchronize,
        "setDeviceIndex": module.set_device,
        "isAllocatorInitialized": lambda: True,
        **dict.fromkeys(["emptyCache", "emptyHostCache"], module.empty_cache),
        **dict.fromkeys(["resetAccumulatedStats", "resetPeakStats"], lambda index: None),
        **dict.fromkeys(["getDeviceStats", "getMemoryInfo"], _no_memory_figures),
    }
    for name, call in calls.items():
        setattr(torch._C, f"_accelerator_{name}", call)


def register_device(module: ModuleType) -> None:
    # Without the first, checkpointing would not save the generator's state. `manual_seed` needs the second.
    vars(module).update(_initialized=True, _is_in_bad_fork=lambda: False)
    _setup(NAME, backend_module=module, device_guard=_Guard())
    torch.autograd.Variable._execution_engine = _Engine(module.is_initialized)
    torch.UntypedStorage.__new__ = staticmethod(_new_storage)
    torch.UntypedStorage.new = lambda storage: torch.UntypedStorage(device=storage.device)
    _serve_accelerator(module)
    torch.UntypedStorage._write_file, torch.UntypedStorage._set_from_file = _write_file, _set_from_file
    torch.Generator = Generator
