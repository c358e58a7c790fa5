"""The ops that run a client's functions. Nothing is unpickled before `Environment.running_code` has allowed it.

Their first two inputs are bytes: the function's bundle and that of its arguments. The function's is a tensor that the
client keeps on the worker, as it does any implicit copy. Each op unpickles it afresh, so no call sees what another did.
"""

from __future__ import annotations

import contextlib
import functools
import pickle
import sys
import time
import traceback
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from farside.core import nest
from farside.core.dtypes import Array, as_dtype
from farside.core.errors import (
    DTypeError,
    FailedPreconditionError,
    InvalidArgumentError,
    ResourceExhaustedError,
    UnknownError,
    translate,
)
from farside.core.tensor_spec import TensorSpec
from farside.core.units import format_bytes
from farside.ops.binding import is_exclusive
from farside.ops.environment import Environment, Resource, buffer_of
from farside.ops.table import VIEW, define

_BYTES = TensorSpec((None,), np.uint8)
_NO_BYTES = TensorSpec((0,), np.uint8)
_BATCH_SECONDS = 0.05  # after which the tasks that have not begun are handed back
_SMALL_RESULT_BYTES = 16 << 10  # A larger one is reserved for, and ends its batch.
_IMPORT_CURE = "install it there. A module of your own travels with the function if that does not import it in its body"

_FUNCTIONS: dict[int, int] = {}


def bundles_held() -> dict[int, int]:
    """The size of each function's bundle, by its id. They are not counted among a worker's tensors."""
    return _FUNCTIONS.copy()


def _pickles() -> Any:
    from farside.ops.code import pickles  # which imports cloudpickle

    return pickles


def _read_only(value: Any) -> Array:
    view = np.asarray(value).view()
    view.flags.writeable = False
    return view


def _opening(env: Environment, function_bundle: Any) -> Any:
    if id(function_bundle) not in _FUNCTIONS:
        weakref.finalize(function_bundle, _FUNCTIONS.pop, id(function_bundle), None).atexit = False
        _FUNCTIONS[id(function_bundle)] = function_bundle.nbytes
    return _pickles().Opening(at_home=env.is_the_clients)


def _opened(env: Environment, opening: Any, data: Any, inputs: Sequence[Array]) -> Any:
    try:
        return opening.open(np.asarray(data), inputs)
    except ModuleNotFoundError as error:
        raise FailedPreconditionError(
            f"the worker of {env.device_name} lacks the module {error.name!r}; install it for {sys.executable} there"
        ) from error
    except Exception as error:
        raise FailedPreconditionError(
            f"the worker of {env.device_name} cannot unpickle what it was sent ({type(error).__name__}: {error}); "
            "give it the client's versions of the libraries"
        ) from error


@contextlib.contextmanager
def _running(env: Environment) -> Iterator[None]:
    with env.running_code(), np.errstate(divide="warn", over="warn", invalid="warn"):
        yield


def _from_the_function(error: BaseException, opening: Any) -> BaseException:
    """Without the frames of this module, and with a cure for a module that is missing."""
    opening.reveal_sources()
    frames = error.__traceback__
    while frames is not None and frames.tb_frame.f_code.co_filename == __file__:
        frames = frames.tb_next
    if isinstance(error, ModuleNotFoundError):
        error.add_note(f"The worker lacks the module {error.name!r}; {_IMPORT_CURE}.")
    return error.with_traceback(frames)


# ---- A function as an op ----


def _invoke(env: Environment, inputs: Sequence[Any], name: str, captured: int) -> tuple[list[Any], nest.Layout, Any]:
    """The leaves of the result, their layout, and the one that `infer` gave."""
    arrays = list(map(_read_only, inputs[2:]))
    with _running(env):
        opening = _opening(env, inputs[0])
        function = _opened(env, opening, inputs[0], arrays[:captured])
        args, kwargs, promised = _opened(env, opening, inputs[1], arrays)
        try:
            return *nest.flatten(function(*args, **kwargs)), promised
        except BaseException as error:
            if isinstance(error, KeyboardInterrupt) and env.is_the_clients:
                raise
            _from_the_function(error, opening)
            if isinstance(error, ModuleNotFoundError):
                raise FailedPreconditionError(f"{error}; {_IMPORT_CURE}", op=name) from error
            raise type(translate(error))(f"{name} raised {type(error).__name__}: {error}", op=name) from error


def _arrays(leaves: list[Any], inputs: Sequence[Any], name: str) -> tuple[list[Array], int]:
    """Empties `leaves`. Gives arrays that nothing else can change, and how many of their bytes are new."""
    arrays, new, given = [], 0, {id(buffer_of(value)) for value in inputs}
    while leaves:
        kind = type(leaves[0])
        if not issubclass(kind, np.ndarray | np.generic | int | float | complex) or issubclass(kind, np.ma.MaskedArray):
            called = f"{kind.__module__}.{kind.__name__}".removeprefix("builtins.")
            raise DTypeError(
                f"{name} returned a {called}, and has to return NumPy arrays or numbers, alone or in lists, "
                "tuples and dicts; for other results use a Pool",
                op=name,
            )
        holder = [np.asarray(leaves.pop(0))]
        try:
            holder[0] = holder[0].astype(as_dtype(holder[0].dtype), copy=False)
        except DTypeError as error:
            raise DTypeError(f"{name} returned an array that no tensor can hold: {error.message}", op=name) from None
        if id(buffer_of(holder[0])) in given:
            arrays.append(holder[0])
        else:
            arrays.append(holder[0] if is_exclusive(holder, owners=0) else holder[0].copy())
            new += buffer_of(arrays[-1]).nbytes
    return arrays, new


def _specs(*inputs: TensorSpec, outputs: Any, **_: Any) -> list[TensorSpec]:
    return [TensorSpec(shape, dtype) for shape, dtype in outputs]


def _call(env: Environment, *inputs: Any, name: str, captured: int, outputs: Any) -> list[Array]:
    """`outputs` has the shape and dtype of each, as `infer` promised them."""
    leaves, layout, promised = _invoke(env, inputs, name, captured)
    order = nest.leaves_as(promised, nest.unflatten(layout, range(len(leaves))))
    specs, (arrays, new) = _specs(outputs=outputs), _arrays(leaves, inputs, name)
    ordered = [arrays[position] for position in order or ()]
    if order is None or not all(spec.accepts(x.shape, x.dtype) for spec, x in zip(specs, ordered, strict=True)):
        found = nest.unflatten(layout, [TensorSpec(x.shape, x.dtype) for x in arrays])
        raise InvalidArgumentError(
            f"{name} returned {found!r:.300}, and its infer promised {nest.unflatten(promised, specs)!r:.300}; "
            "correct one of them",
            op=name,
        )
    if (unforeseen := new - sum(spec.nbytes or 0 for spec in specs)) > 0:
        env.reserve(unforeseen)
    return ordered


class _Results(Resource):
    """What a function with no `infer` has returned, until the client has heard of it and takes it."""

    def __init__(self, arrays: list[Array]) -> None:
        self.array, self.arrays = np.empty(0, np.uint8), arrays


def _run(env: Environment, *inputs: Any, name: str, captured: int) -> tuple[_Results, Array]:
    """The second output has their layout and specs."""
    leaves, layout, _ = _invoke(env, inputs, name, captured)
    arrays, new = _arrays(leaves, inputs, name)
    env.reserve(new)
    for array in arrays:
        env.hold(array)
    described = _pickles().result_bytes((layout, [(array.shape, array.dtype) for array in arrays]))
    return _Results(arrays), np.frombuffer(described, np.uint8)


def _take(env: Environment, results: Any, *, outputs: Any) -> list[Array]:
    arrays = results.arrays if isinstance(results, _Results) else []
    if [TensorSpec(array.shape, array.dtype) for array in arrays] != _specs(outputs=outputs):
        raise InvalidArgumentError("these are not the results that the function gave")
    results.arrays = []
    return arrays


# ---- A pool's tasks ----


def _tasks(env: Environment, *inputs: Any, captured: int) -> Array:
    """The second input lists each task's bundle and the positions of its tensors. Gives a list of their outcomes."""
    arrays, outcomes, until = list(map(_read_only, inputs[2:])), [], time.monotonic() + _BATCH_SECONDS
    with _running(env):
        opening = _opening(env, inputs[0])
        function = functools.cache(lambda: _opened(env, opening, inputs[0], arrays[:captured]))
        for bundle, positions in pickle.loads(np.asarray(inputs[1]).data):
            arguments = functools.partial(
                _opened, env, opening, np.frombuffer(bundle, np.uint8), [arrays[n] for n in positions]
            )
            outcomes.append(_outcome(env, opening, function, arguments))
            if time.monotonic() > until or len(outcomes[-1][1]) > _SMALL_RESULT_BYTES:
                break
    return np.frombuffer(pickle.dumps(outcomes), np.uint8)


def _outcome(env: Environment, opening: Any, function: Any, arguments: Any) -> tuple[bool, bytes]:
    """Whether the task returned, and the bundle of its result or else of its exception."""
    try:
        args, kwargs = arguments()
        return True, _result_bytes(env, function()(*args, **kwargs))
    except BaseException as error:
        text = "".join(traceback.format_exception(_from_the_function(error, opening)))
        try:
            error.add_note(f"On {env.device_name}:\n{text}")
            return False, _pickles().error_bytes(error)
        except Exception:
            return False, _pickles().result_bytes(UnknownError(text))


def _result_bytes(env: Environment, result: Any) -> bytes:
    try:
        data: bytes = _pickles().result_bytes(result)
    except Exception as error:
        what = f"the task's result, a {type(result).__name__}, cannot be pickled ({error!s:.200})"
        raise DTypeError(f"{what}; return plain data instead", device=env.device_name) from None
    if len(data) > _SMALL_RESULT_BYTES:
        try:
            env.reserve(2 * len(data))
        except ResourceExhaustedError as error:
            what = f"the task's result needs twice its {format_bytes(len(data))} to be sent"
            raise ResourceExhaustedError(f"{what}: {error.message}", device=env.device_name) from None
    return data


CALL = define("code.call", _specs, _call, stateful=True, runs_code=True)
RUN = define("code.run", lambda *inputs, **attrs: (_NO_BYTES, _BYTES), _run, stateful=True, runs_code=True)
TAKE = define("code.take", _specs, _take, stateful=True, pinned=True, **VIEW)
TASKS = define("code.tasks", lambda *inputs, **attrs: _BYTES, _tasks, stateful=True, runs_code=True)
