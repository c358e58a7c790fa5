"""Where a draw is made: by NumPy on the client if it is small and has no tensor, and otherwise by an op."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from farside.array_api.tensor import Tensor, plain, plain_attrs, wrap
from farside.core.dtypes import BY_NAME
from farside.core.errors import DTypeError, FarsideError, InvalidArgumentError, UnimplementedError
from farside.core.tensor_spec import TensorSpec
from farside.numpy.array_type import ndarray
from farside.numpy.conversion import Arr, as_array, beside, boxed, downloaded, first_tensor, uploaded
from farside.numpy.random.stream import Stream, trace_token
from farside.ops.random_states import new_generator
from farside.ops.sampling import OPTIONS, Request
from farside.runtime import SCOPE, Device

SMALL = 1 << 15  # elements, which cost less to upload than the state costs to fetch
_DTYPES = frozenset(BY_NAME.values())


def parallel_device(*values: Any) -> Device | None:
    """The device with components that is in scope, or that holds one of the values."""
    if (device := SCOPE.get().device) is not None and device._has_components():
        return device
    for x in values:
        if isinstance(x, Tensor) and x.device._has_components():
            return x.device
    return None


def is_keyed(*values: Any) -> bool:
    """Whether one draw has to stand for many: one for each call of a trace, or for each component."""
    return trace_token() is not None or parallel_device(*values) is not None


def is_numeric(x: Any) -> bool:
    return isinstance(x, Tensor) or (isinstance(x, np.ndarray) and x.dtype.newbyteorder("=") in _DTYPES)


def on_client(stream: Stream, name: str, /, *args: Any, **kwargs: Any) -> Any:
    """NumPy's own result, as it is."""
    if trace_token() is not None:
        raise UnimplementedError(
            f"with these arguments {name} runs on the client, so a trace would keep one result for good; "
            "give it arrays of numbers on a device, or call it outside the traced function"
        )
    return stream.call(name, *args, **kwargs)


def placed(result: Any, like: Any = None) -> Any:
    """Scalars stay on the client, and so do arrays of strings and other objects."""
    return uploaded(result, None, beside(like)) if is_numeric(result) else result


def parameter(x: Any) -> Any:
    """A tensor, or one of NumPy's arrays."""
    if first_tensor([x]) is not None:
        return as_array(x, None, first_tensor([x]))
    x = np.asarray(x)
    return x.astype(np.float64) if x.dtype == object and x.shape == () and x.item() == 2**64 else x


def sample(stream: Stream, method: str, arguments: dict[str, Any], like: Any = None) -> Any:
    """One of the distributions, made beside `like`. `arguments` are those that the caller gave, by name."""
    out = arguments.get("out")
    if isinstance(out, Tensor) or (out is not None and (is_keyed() or first_tensor([*arguments.values()]) is not None)):
        return _into(arguments.pop("out"), stream, method, arguments)
    size = arguments["size"] = plain(arguments.get("size"))
    given = {name: x for name, x in arguments.items() if name not in ("size", "out")}
    if out is not None:
        return on_client(stream, method, **arguments)
    parameters = {
        name: parameter(x) for name, x in given.items() if name not in OPTIONS and not (x is None and name == "high")
    }
    options = {name: np.dtype(x) if name == "dtype" else x for name, x in given.items() if name in OPTIONS}
    if request := planned(stream, method, parameters, options, size, like):
        return issued(stream, request, parameters, size, like)
    result = on_client(stream, method, **downloaded(arguments, method))
    return placed(result, first_tensor([like, *parameters.values()]))


def planned(
    stream: Stream, method: str, parameters: Mapping[str, Any], options: Any, size: Any, like: Any
) -> Request | None:
    """None if the draw is for NumPy on the client, which is also who says what is wrong with plain arguments."""
    values = parameters.values()
    keyed = is_keyed(like, *values)
    must = keyed or any(isinstance(x, Tensor) for x in values)
    if not (all(map(is_numeric, values)) and (keyed or stream.travels)):
        return None
    try:
        specs = {name: TensorSpec(x.shape, x.dtype) for name, x in parameters.items()}
        request = Request(method, specs, plain_attrs(options), size)
    except FarsideError:
        if must:
            raise
        return None
    if must:
        return request
    shape: Any = request.result.shape
    return request if math.prod(shape) + request.workspace(stream._legacy) // 64 > SMALL else None


def issued(stream: Stream, request: Request, parameters: Mapping[str, Any], size: Any, like: Any = None) -> Arr:
    _rehearse(request, parameters, stream._legacy)
    options = (*request.options.items(), ("population", request.population))
    attrs = {"method": request.method, "names": tuple(parameters), "options": options, "size": size}
    operands, device = list(parameters.values()), beside(like)
    if is_keyed(like, *operands):
        handle = stream.issue_keyed(operands, attrs, device, parallel_device(like, *operands))
    else:
        handle = stream.issue(operands, attrs, device)
    return wrap(handle, ndarray) if size is None else boxed(wrap(handle, ndarray))


def _rehearse(request: Request, parameters: Mapping[str, Any], legacy: bool) -> None:
    """Have NumPy check what is known here, by a draw of one sample or none.

    A tensor is stood in for by an empty array, which has its dtype and passes any check of values.
    """
    plain_only = not any(isinstance(x, Tensor) for x in parameters.values())
    if request.method == "permutation" or (request.ranks and (request.needed or not plain_only)):
        return
    rng = new_generator("PCG64", legacy)
    if request.method == "choice":
        if request.population < 1 and all(request.batch):
            raise InvalidArgumentError("a must be a positive integer or not be empty, unless no samples are taken")
        rng.choice(request.population, 0, **parameters)
    elif request.ranks:
        request.draw(rng, parameters, 0)
    elif plain_only and not request.needed:
        request.draw(rng, parameters, 1)
    else:
        empty = {
            name: np.empty(0, x.dtype) if isinstance(x, Tensor) else x[..., None] for name, x in parameters.items()
        }
        request.draw(rng, empty, (*np.broadcast_shapes(*[x.shape[:-1] for x in empty.values()]), 0))


def _into(out: Any, stream: Stream, method: str, arguments: dict[str, Any]) -> Any:
    """NumPy fills `out` in the order of its memory."""
    target, dtype = as_array(out) if isinstance(out, Tensor) else out, np.dtype(arguments.get("dtype", float))
    if not (target.flags.forc and target.flags.writeable):
        raise InvalidArgumentError("out must be contiguous and writable")
    if target.dtype != dtype:
        raise DTypeError(f"out has the dtype {target.dtype}, but the draw has {dtype}")
    if (size := plain(arguments.get("size"))) not in (None, target.shape) and (size,) != target.shape:
        raise InvalidArgumentError(f"size must match the shape of out, which is {target.shape}, and is {size}")
    target = target.T if target.flags.fnc else target
    values = sample(stream, method, {**arguments, "size": target.shape}, out)
    target[...] = values if isinstance(out, Tensor) else downloaded(values, "writing to a NumPy array")
    return out
