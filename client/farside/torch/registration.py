"""Giving torch's dispatcher a kernel for each op."""

from __future__ import annotations

import contextlib
import functools
from typing import Any, NoReturn

import torch

from farside.core.call_site import current_site
from farside.core.errors import UnimplementedError
from farside.ops.aten.allowed import ALLOWED, family_of
from farside.ops.aten.operators import operator_named, refusal
from farside.torch import autocast, private
from farside.torch.issuing import Kernel, kernel_for
from farside.torch.kernels import KERNELS, is_ours
from farside.torch.layers import LAYERS
from farside.torch.randomness import drawing


def _refuse(name: str) -> NoReturn:
    error = refusal(name)
    error.op, error.call_site = f"aten::{name}", current_site()
    raise error


def _sent(name: str) -> Kernel:
    operator = operator_named(name)
    if not operator.random:
        return kernel_for(operator)
    names = list(operator.parameters)
    return drawing(kernel_for(operator), names.index("generator") if "generator" in names else None)


def _unpinned(tensor: torch.Tensor, device: Any = None) -> torch.Tensor:
    """torch now takes us for the machine's accelerator, and a DataLoader would ask us to pin its batches."""
    return tensor.clone()


_torchs_new, _torchs_new_tensor = torch.Tensor.new, torch.Tensor.new_tensor


def _forgets_index(tensor: torch.Tensor, options: dict[str, Any]) -> bool:
    """Whether torch would ask the device guard where to make a tensor like this one. That always says `farside:0`."""
    return options.get("device") is None and is_ours(tensor) and bool(tensor.device.index)


@functools.wraps(_torchs_new_tensor)
def _new_tensor(self: torch.Tensor, *args: Any, **options: Any) -> Any:
    if _forgets_index(self, options):
        options["device"] = self.device
    return _torchs_new_tensor(self, *args, **options)


@functools.wraps(_torchs_new)
def _new(self: torch.Tensor, *args: Any, **options: Any) -> Any:
    if is_ours(self) and not args and options.keys() <= {"device"}:  # This form ignores even an index that is given.
        return self.new_empty(0, **options)
    if _forgets_index(self, options):
        only = args[0] if len(args) == 1 else options.get("other")
        if torch.is_storage(only):
            return self.new_empty(0).set_(only)
        if not isinstance(only, torch.Tensor):  # of which it makes an alias
            options["device"] = self.device
    return _torchs_new(self, *args, **options)


def register_constructors() -> None:
    torch.Tensor.new, torch.Tensor.new_tensor = _new, _new_tensor


def register_kernels() -> None:
    for name in private.op_names():
        if name in LAYERS:
            private.register(name, LAYERS[name])
            private.register(name, LAYERS[name], private.AUTOGRAD_KEY)
        elif name in KERNELS:
            private.register(name, KERNELS[name])
        elif family_of(name) in ALLOWED:
            with contextlib.suppress(UnimplementedError):
                private.register(name, _sent(name))
        if casting := autocast.kernel_for(name):
            private.register(name, casting, private.AUTOCAST_KEY)
    private.register("_pin_memory", _unpinned, "CPU")
    private.register_fallbacks(_refuse)
    torch.backends.mha.set_fastpath_enabled(False)  # It would give a worker nested tensors.
