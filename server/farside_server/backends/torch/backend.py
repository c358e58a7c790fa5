"""Choosing how an op runs on a torch device: by a torch kernel, or by NumPy's on the host."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from farside.core.dtypes import BY_NAME, FLOATING, DType
from farside.core.errors import DTypeError, InternalError, ResourceExhaustedError, SingularMatrixError
from farside.core.tensor_spec import TensorSpec
from farside.ops.binding import bind
from farside.ops.environment import Resource
from farside.ops.table import Attrs, Kernel, Op
from farside_server.backends.torch import elementwise, indexing, linalg, manipulation, nn, reductions
from farside_server.backends.torch.table import KERNELS, Cast, Native
from farside_server.backends.torch.values import TORCH_HALF, Value, to_tensor, torch_dtype

__all__ = ["TorchBackend", "elementwise", "indexing", "linalg", "manipulation", "nn", "reductions"]

_log = logging.getLogger("farside.worker")

IDENTITIES = ("to_device", "stop_gradient")
_MAX_RANK = 16  # CUDA kernels refuse many more
# CUDA runs behind the thread that feeds it. An op this large is waited for, so that "computed" means so.
_AWAITED_BYTES = 1 << 20


class TorchBackend:
    small_ops_are_quick = False  # a kernel's first call may load a library, and a GPU may be busy
    fuses = False

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._announced: set[str] = set()
        if device.type == "cuda":  # or cuBLAS may add up the parts of a 16-bit product in 16 bits
            torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = False
            torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False

    def bind(
        self, op: Op, specs: Sequence[TensorSpec], attrs: Attrs, outputs: Sequence[TensorSpec], multiple: bool
    ) -> Kernel:
        if op.stateful:
            kernel = self._stateful(op, bind(op, specs, attrs, outputs, multiple), multiple)
        elif op.name in IDENTITIES:
            kernel = self._adopt
        elif (dtypes := self.working_dtypes(op, specs, outputs)) is not None:
            kernel = self._native(op, KERNELS[op.name], dtypes, attrs, outputs, multiple)
            if self.device.type == "cuda" and sum(s.nbytes or 0 for s in (*specs, *outputs)) >= _AWAITED_BYTES:
                kernel = self._awaited(kernel)
        else:
            if op.name not in self._announced:
                self._announced.add(op.name)
                _log.debug("%s of %s runs through NumPy on the host", op.name, specs)
            kernel = self._on_host(bind(op, specs, attrs, outputs, multiple), multiple)
        return self._translating(op, specs, kernel)

    def inplace(self, op: Op, specs: Sequence[TensorSpec]) -> None:
        """A `Value` never changes."""

    def demand(self, op: Op) -> None:
        """The op table's function would need the inputs on the host."""

    def accept(self, value: Any) -> Any:
        if isinstance(value, Resource) or (type(value) is Value and value.tensor.device == self.device):
            return value
        return np.asarray(value)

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

    def _stateful(self, op: Op, kernel: Kernel, multiple: bool) -> Kernel:
        """These take values of any kind, and compute by way of `Environment.bind`."""
        adopt, keeps_inputs = self._adopt, op.name.startswith("variable.")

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
        inputs = [torch_dtype(dtype) for dtype in dtypes]
        promised = [(spec, torch_dtype(spec.dtype)) for spec in outputs]
        if entry.creates:
            attrs = {**attrs, "like": torch.empty(0, dtype=promised[0][1], device=device)}

        def run(*values: Any) -> Any:
            tensors = [to_tensor(value, device).to(dtype) for value, dtype in zip(values, inputs, strict=True)]
            if widen:
                tensors = [x.float() if x.dtype in TORCH_HALF else x for x in tensors]
            result = function(*tensors, **attrs)
            results = []
            for tensor, (spec, dtype) in zip(result if multiple else (result,), promised, strict=True):
                if tensor.shape != spec.shape and not spec.accepts(tuple(tensor.shape), spec.dtype):
                    raise InternalError(f"torch gave shape {tuple(tensor.shape)} for {op.name}, not {spec.shape}")
                results.append(Value(tensor.to(dtype).detach()))  # or a view would keep its base, and never be alone
            return results if multiple else results[0]

        return run

    def _awaited(self, kernel: Kernel) -> Kernel:
        def run(*values: Any) -> Any:
            result = kernel(*values)
            torch.cuda.current_stream(self.device).synchronize()
            return result

        return run

    def _translating(self, op: Op, specs: Sequence[TensorSpec], kernel: Kernel) -> Kernel:
        def run(*values: Any) -> Any:
            try:
                return kernel(*values)
            except RuntimeError as error:
                if (ours := self._translate(error, op, specs)) is None:
                    raise
            raise ours  # from here, so that the tensors in the frames of torch's error are freed

        return run

    def _translate(self, error: RuntimeError, op: Op, specs: Sequence[TensorSpec]) -> Exception | None:
        if type(error).__module__.startswith("farside"):
            return None
        text = str(error).partition("\n")[0]
        exhausted = ("can't allocate memory", "CUDA error: out of memory", "_ALLOC_FAILED")
        if isinstance(error, torch.OutOfMemoryError) or any(sign in text for sign in exhausted):
            return ResourceExhaustedError(f"{self.device} is out of memory; drop some tensors. torch says: {text}")
        if op.version:
            return None
        if isinstance(error, torch.linalg.LinAlgError):
            return SingularMatrixError(text)
        if "not implemented for '" in text:
            dtypes = " and ".join(dict.fromkeys(str(spec.dtype) for spec in specs))
            return DTypeError(
                f"torch {torch.__version__} lacks {op.name} for {dtypes} on {self.device}; "
                "convert with astype, or use a device with the NumPy back end"
            )
        return None


def _converted(cast: Cast, op: Op, dtypes: list[DType], outputs: Sequence[TensorSpec]) -> list[DType]:
    if cast is Cast.NONE or not dtypes:
        return dtypes
    if cast is Cast.UFUNC:
        return list(getattr(np, op.name).resolve_dtypes((*dtypes, None))[:-1])
    dtype = outputs[0].dtype if cast is Cast.RESULT else np.result_type(*dtypes)
    return [BY_NAME["float64"] if cast is Cast.FLOATING and dtype not in FLOATING else dtype] * len(dtypes)
