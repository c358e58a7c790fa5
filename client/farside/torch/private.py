"""All that the client uses of torch's private names, and each thing of torch's that it replaces.

A tensor on a worker is a plain `torch.Tensor` with the dispatch key that torch keeps for other people's devices. Its
storage has a size and an address of its own, but no memory.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import signal
import threading
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

from farside.core.errors import FailedPreconditionError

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
    _swap_address(storage, _storage_at(_next_address(), storage.device, nbytes))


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


# ---- Backward passes ----


class _Held(threading.local):
    error: BaseException | None = None


_held = _Held()
_quiet_type = itertools.repeat(_TYPE).__next__


def _type_during_backward() -> Any:
    """torch asks for the type while it unwinds from a hook that raised, and aborts if the error is still set."""
    try:
        max((0,), key=int)  # any call that Python checks
    except SystemError as error:
        _held.error = error.__cause__
    return _TYPE


class _Guard(_DeviceGuard):  # type: ignore[misc,valid-type]
    # torch calls this where no exception may pass. No signal's handler runs within a function that is written in C.
    type_: Any = staticmethod(_quiet_type)


class _Interruption(threading.local):
    """Signals that came within that function. Their handlers run with the next signal's, or when the pass ends."""

    pending: tuple[Any, ...] = ()

    def deliver(self) -> None:
        while self.pending:
            (handler, *arguments), self.pending = self.pending[0], self.pending[1:]
            handler(*arguments)


_interruption = _Interruption()


@contextlib.contextmanager
def _signals_kept_from_the_guard() -> Iterator[None]:
    def relay(handler: Any, number: int, frame: Any) -> None:
        caller = frame
        while caller is not None and caller.f_code is relay.__code__:
            caller = caller.f_back
        _interruption.pending += ((handler, number, frame),)
        if caller is None or caller.f_code is not _type_during_backward.__code__:
            _interruption.deliver()

    on_main = threading.current_thread() is threading.main_thread()
    numbers = [signal.SIGINT, signal.SIGTERM, signal.SIGALRM] if on_main else []
    handlers = {number: handler for number in numbers if callable(handler := signal.getsignal(number))}
    try:
        for number, handler in handlers.items():
            signal.signal(number, functools.partial(relay, handler))
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        _interruption.deliver()


class _Engine:
    """Runs a backward pass on the thread that asks for it.

    torch would use a thread for each device, but it counts only one of ours, and there no user's line could be found.
    """

    def __init__(self, in_use: Callable[[], bool]) -> None:
        self._in_use = in_use
        self._passes: list[None] = []

    def __getattr__(self, name: str) -> Any:
        return getattr(_engine, name)

    def run_backward(self, *args: Any, **kwargs: Any) -> Any:
        if not self._in_use():
            return _engine.run_backward(*args, **kwargs)
        with _signals_kept_from_the_guard(), torch.autograd.set_multithreading_enabled(False):
            try:
                self._passes.append(None)
                _Guard.type_ = staticmethod(_type_during_backward)
                return _engine.run_backward(*args, **kwargs)
            except SystemError:
                if _held.error is None:
                    raise
                raise _held.error from _held.error.__cause__
            finally:
                _held.error = None
                self._passes.pop()
                if not self._passes:
                    _Guard.type_ = staticmethod(_quiet_type)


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


_Generator = torch.Generator


class _SeedSource(_Generator):  # type: ignore[misc,valid-type]
    """A generator on the CPU that says it is on a worker. An op that is given one draws its seed from it."""

    device: Any = None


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


def register_device(module: ModuleType) -> None:
    _setup(NAME, backend_module=module, device_guard=_Guard())
    torch.autograd.Variable._execution_engine = _Engine(module.is_initialized)
    torch.UntypedStorage.__new__ = staticmethod(_new_storage)
    torch.Generator = Generator
