"""The ops that have a torch kernel, and the dtypes for which each has one."""

from __future__ import annotations

import enum
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from farside.core.dtypes import SUPPORTED, Category

_FunctionT = TypeVar("_FunctionT", bound=Callable[..., Any])


class Cast(enum.Enum):
    """What the inputs are converted to before the kernel runs. torch's own promotion is never relied on."""

    NONE = enum.auto()
    RESULT = enum.auto()  # the dtype of the first output
    COMMON = enum.auto()  # NumPy's promotion of them all
    FLOATING = enum.auto()  # that, or float64 for integers
    UFUNC = enum.auto()  # those of the loop that the op's NumPy ufunc would choose


@dataclass(frozen=True)
class Native:
    """`function` takes tensors and the op's attributes. Its results are converted to the dtypes of the op's rule."""

    function: Callable[..., Any]
    cast: Cast = Cast.NONE
    cast_inputs: slice | None = None  # which are converted, if not all
    dtypes: Category = SUPPORTED  # of the first converted input; NumPy runs the others
    cuda_dtypes: Category | None = None  # where CUDA has fewer
    inplace: Callable[..., Any] | None = None  # writes the result into the first tensor, once nothing more can fail
    numbers: slice | None = None  # inputs that it reads in Python, so a single number among them stays on the host
    demand: Callable[..., int] | None = None  # the bytes that it allocates, if NumPy's kernel would give a view
    widen: bool = False  # 16-bit floats are worked on as float32
    empties: bool = False  # it copes with tensors that have no elements
    creates: bool = False  # it takes `like`, an empty tensor with the dtype and device of its result


KERNELS: dict[str, Native] = {}


def native(names: str, cast: Cast = Cast.NONE, **traits: Any) -> Callable[[_FunctionT], _FunctionT]:
    def register(function: _FunctionT) -> _FunctionT:
        KERNELS.update(dict.fromkeys(names.split(), Native(function, cast, **traits)))
        return function

    return register
