"""Choosing how an op runs on a torch device: by a torch kernel, or by NumPy's on the host."""

from __future__ import annotations

import copy
import functools
import logging
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import numpy as np
import torch

from farside.core.dtypes import BOOLEAN, BY_NAME, FLOATING, DType
from farside.core.errors import DTypeError, InternalError, SingularMatrixError
from farside.core.tensor_spec import TensorSpec
from farside.ops.binding import bind
from farside.ops.table import Attrs, Kernel, Op
from farside_server.backends.protocol import DeviceFullError, DeviceMemory, Retry
from farside_server.backends.torch import aten, cuda, elementwise, indexing, linalg, manipulation, nn, reductions
from farside_server.backends.torch.exhaustion import exhaustion
from farside_server.backends.torch.table import KERNELS, Cast, Native
from farside_server.backends.torch.values import TORCH_HALF, Value, to_tensor, torch_dtype

__all__ = ["TorchBackend", "elementwise", "indexing", "linalg", "manipulation", "nn", "reductions"]

_log = logging.getLogger("farside.worker")

IDENTITIES = ("to_device", "stop_gradient")
_KEEPERS = ("variable.create", "variable.assign")  # an input of theirs becomes the value of a variable
_HOST = torch.device("cpu")
_MAX_RANK = 16  # CUDA kernels refuse many more
# CUDA runs behind the thread that feeds it. An op this large is waited for, so that "computed" means so.
_AWAITED_BYTES = 1 << 20


class TorchBackend:
    small_ops_are_quick = False  # a kernel's first call may load a library, and a GPU may be busy
    fuses = False
    torch_version = str(torch.__version__)

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.memory: DeviceMemory | None = cuda.CudaMemory(device) if device.type == "cuda" else None
        self._retry: Retry = lambda attempt: attempt()
        self._announced: set[str] = set()
        if device.type == "cuda":  # or cuBLAS may add up the parts of a 16-bit product in 16 bits
            torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = False
            torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False

    def retrying(self, retry: Retry) -> TorchBackend:
        own = copy.copy(self)
        own._retry = retry
        return own

    def bind(
        self, op: Op, specs: Sequence[TensorSpec], attrs: Attrs, outputs: Sequence[TensorSpec], multiple: bool
    ) -> Kernel:
        if op in aten.OPS:
            kernel, repeatable = aten.bind(op, self.device, attrs, outputs)
            return self.guarded(op, specs, kernel, repeatable=repeatable)
        if op.stateful:
            # It cannot be run twice. Each of the kernels that it is made of can, and so can the copy of a value.
            kernel = self._stateful(op, specs, bind(op, specs, attrs, outputs, multiple), multiple)
            return self.guarded(op, specs, kernel, repeatable=False)
        if op.name in IDENTITIES:
            kernel = self._adopt
        elif (dtypes := self.working_dtypes(op, specs, outputs)) is not None:
            kernel = self._native(op, KERNELS[op.name], dtypes, attrs, outputs, multiple)
            return self._awaited(op, specs, outputs, self.guarded(op, specs, kernel))
        else:
            if op.name not in self._announced:
                self._announced.add(op.name)
                _log.debug("%s of %s runs through NumPy on the host", op.name, specs)
            kernel = self._on_host(bind(op, specs, attrs, outputs, multiple), multiple)
        return self.guarded(op, specs, kernel)

    def inplace(self, op: Op, specs: Sequence[TensorSpec]) -> Kernel | None:
        if (by_numpy := op.inplace) is None:
            return None

        def on_host(*values: Any, **attrs: Any) -> None:
            by_numpy(*map(np.asarray, values), **attrs)

        if (dtypes := self.working_dtypes(op, specs, specs[:1])) is None:
            is_on_host = self.device.type == "cpu" or torch_dtype(specs[0].dtype) is None
            return self.guarded(op, specs, on_host) if is_on_host else None
        write, convert = KERNELS[op.name].inplace, _converter(KERNELS[op.name], dtypes)
        if write is None or dtypes[0] != specs[0].dtype:
            return None

        def run(*values: Any, **attrs: Any) -> None:
            if type(values[0]) is Value:
                write(*convert(values, values[0].tensor.device), **attrs)
            else:
                on_host(*values, **attrs)

        return self._awaited(op, specs, (), self.guarded(op, specs, run))

    def demand(self, op: Op) -> Callable[..., int] | None:
        """The op table's function would need the inputs on the host, so it serves only those that are there."""
        entry, by_numpy = KERNELS.get(op.name), op.demand
        if entry is None or (own := entry.demand) is None or by_numpy is None:
            return None
        return lambda x, **attrs: own(x.tensor, **attrs) if type(x) is Value else by_numpy(x, **attrs)

    def accept(self, value: Any) -> Any:
        """Each kernel brings its inputs here by the shortest way."""
        return value

    def working_dtypes(self, op: Op, specs: Sequence[TensorSpec], outputs: Sequence[TensorSpec]) -> list[DType] | None:
        """What each input is converted to for the op's torch kernel, or None if NumPy has to run the op."""
        entry = KERNELS.get(op.name)
        if entry is None:
            return None
        for spec in (*specs, *outputs):
            if torch_dtype(spec.dtype) is None or spec.ndim > _MAX_RANK or (spec.nbytes == 0 and not entry.empties):
                return None
        dtypes, chosen = [spec.dtype for spec in specs], entry.cast_inputs or slice(None)
        dtypes[chosen] = converted = _converted(entry.cast, op, dtypes[chosen], outputs)
        covered = (entry.cuda_dtypes if self.device.type == "cuda" else None) or entry.dtypes
        if (converted and converted[0] not in covered) or any(torch_dtype(dtype) is None for dtype in converted):
            return None
        return dtypes

    def _adopt(self, value: Any) -> Any:
        if isinstance(value, np.ndarray | Value) and torch_dtype(value.dtype) is not None:
            tensor = to_tensor(value, self.device)
            return value if type(value) is Value and value.tensor is tensor else Value(tensor)
        return value

    def _stateful(self, op: Op, specs: Sequence[TensorSpec], kernel: Kernel, multiple: bool) -> Kernel:
        """These take values of any kind, and compute by way of `Environment.bind`."""
        adopt, keeps_inputs = self.guarded(op, specs, self._adopt), op.name in _KEEPERS

        def run(env: Any, *values: Any) -> Any:
            result = kernel(env, *(map(adopt, values) if keeps_inputs else values))
            return list(map(adopt, result)) if multiple else adopt(result)

        return run

    def _on_host(self, kernel: Kernel, multiple: bool) -> Kernel:
        def run(*values: Any) -> Any:
            result = kernel(*map(np.asarray, values))
            return list(map(self._adopt, result)) if multiple else self._adopt(result)

        return run

    def _native(
        self, op: Op, entry: Native, dtypes: list[DType], attrs: Attrs, outputs: Sequence[TensorSpec], multiple: bool
    ) -> Kernel:
        device, function, widen = self.device, entry.function, entry.widen
        convert = _converter(entry, dtypes)
        promised = [(spec, torch_dtype(spec.dtype)) for spec in outputs]
        if entry.creates:
            attrs = {**attrs, "like": torch.empty(0, dtype=promised[0][1], device=device)}

        def run(*values: Any) -> Any:
            tensors = convert(values, device)
            if widen:
                tensors = [_as(x, torch.float32) if x.dtype in TORCH_HALF else x for x in tensors]
            result = function(*tensors, **attrs)
            results = []
            for tensor, (spec, dtype) in zip(result if multiple else (result,), promised, strict=True):
                if tensor.shape != spec.shape and not spec.accepts(tuple(tensor.shape), spec.dtype):
                    raise InternalError(f"torch gave shape {tuple(tensor.shape)} for {op.name}, not {spec.shape}")
                results.append(Value(tensor.to(dtype).detach()))  # or a view would keep its base, and never be alone
            return results if multiple else results[0]

        return run

    def _awaited(self, op: Op, specs: Sequence[TensorSpec], outputs: Sequence[TensorSpec], kernel: Kernel) -> Kernel:
        if self.device.type != "cuda" or sum(spec.nbytes or 0 for spec in (*specs, *outputs)) < _AWAITED_BYTES:
            return kernel

        def run(*values: Any, **attrs: Any) -> Any:
            result = kernel(*values, **attrs)
            torch.cuda.current_stream(self.device).synchronize()
            return result

        return self.guarded(op, specs, run, repeatable=False)

    def guarded(self, op: Op, specs: Sequence[TensorSpec], kernel: Kernel, *, repeatable: bool = True) -> Kernel:
        """A kernel that raises our errors for torch's. Every kernel that calls torch has to pass through here.

        One is `repeatable` if it has changed nothing when it fails for lack of memory. It is then run again, each time
        that some has been freed. Any other fails, after all has been freed that can be, for the user's next try.
        """
        device, on_cuda = self.device, self.device.type == "cuda"

        def once(*values: Any, **attrs: Any) -> Any:
            try:
                if on_cuda:
                    cuda.load_linalg(device)
                return kernel(*values, **attrs)
            except RuntimeError as error:
                if (ours := self._translate(error, op, specs)) is None:
                    raise
            try:  # from here, so that the tensors in the frames of torch's error are freed
                if not repeatable and isinstance(ours, DeviceFullError):
                    self._retry(functools.partial(_refuse, ours.message, ours.wanted))
                raise ours
            finally:
                del ours  # or it would keep the values alive in a cycle

        def run(*values: Any, **attrs: Any) -> Any:
            try:
                return once(*values, **attrs)
            except DeviceFullError:
                pass
            return self._retry(functools.partial(once, *values, **attrs))

        return run if repeatable else once

    def _translate(self, error: RuntimeError, op: Op, specs: Sequence[TensorSpec]) -> Exception | None:
        if type(error).__module__.startswith("farside"):
            return None
        if full := exhaustion(error, self.device):
            return full
        text = str(error).partition("\n")[0]
        if op.version:
            return None
        if isinstance(error, torch.linalg.LinAlgError):
            return SingularMatrixError(text)
        if "not implemented for '" in text and op not in aten.OPS:
            dtypes = " and ".join(dict.fromkeys(str(spec.dtype) for spec in specs))
            return DTypeError(
                f"torch {torch.__version__} lacks {op.name} for {dtypes} on {self.device}; "
                "convert with astype, or use a device with the NumPy back end"
            )
        return None


def _refuse(message: str, wanted: int) -> NoReturn:
    raise DeviceFullError(message, wanted)


def _as(x: torch.Tensor, dtype: torch.dtype | None) -> torch.Tensor:
    """A broadcast tensor stays one, since at its full size it may be far larger than any limit."""
    if x.dtype is dtype:
        return x
    if 0 not in x.stride():
        return x.to(dtype)
    return x[tuple([slice(None if stride else 1) for stride in x.stride()])].to(dtype).expand(x.shape)


def _converter(entry: Native, dtypes: list[DType]) -> Callable[[Sequence[Any], torch.device], list[torch.Tensor]]:
    """What makes the tensors that a kernel takes. To read a number back from a GPU, it would wait for the stream."""
    numbers = range(len(dtypes))[entry.numbers or slice(0)]
    inputs = [(torch_dtype(dtype), n in numbers and dtype not in BOOLEAN) for n, dtype in enumerate(dtypes)]

    def convert(values: Sequence[Any], device: torch.device) -> list[torch.Tensor]:
        return [
            _as(to_tensor(x, _HOST if is_read and not x.shape and type(x) is not Value else device), dtype)
            for x, (dtype, is_read) in zip(values, inputs, strict=True)
        ]

    return convert


def _converted(cast: Cast, op: Op, dtypes: list[DType], outputs: Sequence[TensorSpec]) -> list[DType]:
    if cast is Cast.NONE or not dtypes:
        return dtypes
    if cast is Cast.UFUNC:
        return list(getattr(np, op.name).resolve_dtypes((*dtypes, None))[:-1])
    dtype = outputs[0].dtype if cast is Cast.RESULT else np.result_type(*dtypes)
    return [BY_NAME["float64"] if cast is Cast.FLOATING and dtype not in FLOATING else dtype] * len(dtypes)
