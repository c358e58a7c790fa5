"""`Generator` and `RandomState`. Their distributions take their names and signatures from NumPy's classes."""

from __future__ import annotations

import inspect
import math
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from farside.array_api.tensor import Tensor, known_size, plain
from farside.core.errors import DTypeError, InvalidArgumentError
from farside.numpy.conversion import Arr, as_array, axis_of, downloaded, first_tensor, op
from farside.numpy.random.drawing import is_keyed, is_numeric, issued, on_client, parameter, placed, planned, sample
from farside.numpy.random.stream import Stream, trace_token
from farside.ops.sampling import METHODS

_NUMBERS = frozenset({int, float, np.int64, np.float64})


class _Base:
    _stream: Stream

    if TYPE_CHECKING:  # The distributions are added below.

        def __getattr__(self, name: str) -> Any: ...

    def _start(self, rng: Any, seed: Any) -> None:
        """A traced function that makes a generator from a seed starts from that seed in every call."""
        seeded = seed is not None and not isinstance(seed, np.random.Generator | np.random.RandomState)
        self._stream = Stream(rng, trace_token() if seeded else None)

    @property
    def _bit_generator(self) -> Any:
        self._stream.settled()
        return self._stream.bits

    def __str__(self) -> str:
        return f"{type(self).__name__}({type(self._stream.bits).__name__})"

    def __repr__(self) -> str:
        return f"{self} at 0x{id(self):X}"

    def bytes(self, length: Any) -> Any:
        """Random bytes, which are made on the client."""
        return on_client(self._stream, "bytes", plain(length))

    def _order(self, length: int, like: Any = None) -> Arr:
        if request := planned(self._stream, "permutation", {}, {"population": max(0, length)}, None, like):
            return issued(self._stream, request, {}, None, like)
        return placed(on_client(self._stream, "permutation", length), like)

    def _permutation(self, x: Any, **axis: Any) -> Any:
        x = plain(x) if isinstance(x, Tensor) and not x.ndim else x
        if isinstance(x, int | np.integer):
            return self._order(int(x))
        if (array := _on_device(x)) is None:
            return placed(on_client(self._stream, "permutation", x, **axis))
        along = axis_of(axis.get("axis", 0), array.ndim)
        return op("take", array, self._order(known_size(array, along), array), axis=along)

    def _shuffle(self, x: Any, **axis: Any) -> None:
        if not isinstance(x, Tensor):
            on_client(self._stream, "shuffle", x, **axis)
        elif not x.ndim:
            raise DTypeError("an array with no dimensions cannot be shuffled")
        elif not as_array(x).flags.writeable:
            raise InvalidArgumentError("array is read-only")
        elif x.size != 0:
            x[...] = self._permutation(x, **axis)

    def _choice(self, a: Any, size: Any, p: Any, axis: Any, **options: Any) -> Any:
        """Positions are drawn, and then taken from the population."""
        stream, size, items = self._stream, plain(size), parameter(a)
        weights, like = {} if p is None else {"p": parameter(p)}, items if isinstance(items, Tensor) else None
        request, rest = None, options if stream._legacy else {**options, "axis": axis}
        if not items.ndim:
            a, like = plain(a), None
            count = a
        elif items.ndim > 1 and stream._legacy:
            raise InvalidArgumentError("a must be 1-dimensional")
        else:
            count = known_size(items, axis := axis_of(axis, items.ndim))
        if is_numeric(items) and isinstance(count, int):
            request = planned(stream, "choice", weights, {**options, "population": count}, size, like)
        if request is None and like is None:
            return placed(on_client(stream, "choice", a, size, p=downloaded(p, "choice"), **rest))
        if request is None:
            positions = on_client(stream, "choice", count, size, p=downloaded(p, "choice"), **options)
        else:
            if not options["replace"] and math.prod(request.batch) > count:
                raise InvalidArgumentError("cannot take a larger sample than the population when replace is False")
            positions = issued(stream, request, weights, size, like)
        return as_array(items, None, positions).take(positions, axis) if items.ndim else positions


def _on_device(x: Any) -> Arr | None:
    """`x` as an array, unless NumPy can rearrange it on the client, where it is."""
    if first_tensor([x]) is None and not is_keyed():
        return None
    return as_array(x) if is_numeric(x := parameter(x)) else None


class Generator(_Base):
    """NumPy's `Generator`, whose arrays are on the current device, or beside the tensors that it is given."""

    def __init__(self, bit_generator: np.random.BitGenerator) -> None:
        self._start(np.random.Generator(bit_generator), None)

    @property
    def bit_generator(self) -> Any:
        """NumPy's own. Getting it brings its state up to date."""
        return self._bit_generator

    def spawn(self, n_children: int) -> list[Generator]:
        """Generators whose streams are independent of this one and of each other."""
        children = [Generator(bits) for bits in self._stream.bits.spawn(n_children)]
        for child in children:
            child._stream._made_in = self._stream._made_in
        return children

    def choice(
        self, a: Any, size: Any = None, replace: bool = True, p: Any = None, axis: int = 0, shuffle: bool = True
    ) -> Any:
        """A sample of `a` along an axis, or of the integers below it."""
        return self._choice(a, size, p, axis, replace=bool(replace), shuffle=bool(shuffle))

    def permutation(self, x: Any, axis: int = 0) -> Any:
        """A copy of `x` that is shuffled along an axis, or the integers below it in a random order."""
        return self._permutation(x, axis=axis)

    def shuffle(self, x: Any, axis: int = 0) -> None:
        """Shuffle an array or a list in place."""
        self._shuffle(x, axis=axis)

    def permuted(self, x: Any, *, axis: int | None = None, out: Any = None) -> Any:
        """Shuffle each lane along an axis on its own, or else all the elements."""
        array = as_array(x, None, out) if isinstance(out, Tensor) else _on_device(x)
        if array is None:
            result = on_client(self._stream, "permuted", x, axis=axis, out=out)
            return placed(result) if out is None else out
        if out is not None and not (isinstance(out, Tensor | np.ndarray) and np.can_cast(array.dtype, out.dtype)):
            raise DTypeError(f"out must be an array that can hold {array.dtype}")
        if out is not None and out.shape != array.shape:
            raise InvalidArgumentError("out must have the same shape as x")
        if axis is None:  # NumPy shuffles the result in the order of its memory.
            order = (
                "F" if (array if out is None else as_array(out) if isinstance(out, Tensor) else out).flags.fnc else "C"
            )
            result = self._permutation(array.ravel(order)).reshape(array.shape, order=order)
        else:
            result = op("take_along_axis", array, self._lanes(array, axis := axis_of(axis, array.ndim)), axis=axis)
        if out is None:
            return result
        out[...] = result if isinstance(out, Tensor) else downloaded(result, "writing to a NumPy array")
        return out

    def _lanes(self, x: Arr, axis: int) -> Arr:
        """An order for each lane of `x`."""
        size, length = tuple([known_size(x, n) for n in range(x.ndim) if n != axis]), known_size(x, axis)
        if request := planned(self._stream, "permutation", {}, {"population": length}, size, x):
            orders = issued(self._stream, request, {}, size, x)
        else:
            orders = placed(on_client(self._stream, "permuted", np.tile(np.arange(length), (*size, 1)), axis=-1), x)
        return orders.transpose(*range(axis), -1, *range(axis, len(size)))


class RandomState(_Base):
    """NumPy's `RandomState`, whose arrays are on the current device, or beside the tensors that it is given."""

    def __init__(self, seed: Any = None) -> None:
        self._start(np.random.RandomState(downloaded(seed, "seeding")), seed)

    def seed(self, seed: Any = None) -> None:
        self._stream.reset("seed", downloaded(seed, "seeding"))

    def get_state(self, legacy: bool = True) -> Any:
        """The state as NumPy gives it, with NumPy's own arrays."""
        return self._stream.call("get_state", legacy=legacy)

    def set_state(self, state: Any) -> None:
        self._stream.reset("set_state", downloaded(state, "set_state"))

    def rand(self, *args: Any) -> Any:
        """Uniform on [0, 1), with the shape `args`."""
        return self.random_sample(args) if args else self.random_sample()

    def randn(self, *args: Any) -> Any:
        """Standard normal, with the shape `args`."""
        return self.standard_normal(args) if args else self.standard_normal()

    def random_integers(self, low: Any, high: Any = None, size: Any = None) -> Any:
        """Integers from `low` to `high`, or from 1 to `low`, with both ends. NumPy has deprecated it."""
        low, high = (1, low) if high is None else (low, high)
        message = f"This function is deprecated. Please call randint({low}, {high} + 1) instead"
        warnings.warn(message, DeprecationWarning, stacklevel=2)
        return sample(self._stream, "randint", {"low": low, "high": int(high) + 1, "size": size, "dtype": "l"})

    def choice(self, a: Any, size: Any = None, replace: bool = True, p: Any = None) -> Any:
        """A sample of the vector `a`, or of the integers below it."""
        return self._choice(a, size, p, 0, replace=bool(replace))

    def permutation(self, x: Any) -> Any:
        """A copy of `x` with its rows shuffled, or the integers below it in a random order."""
        return self._permutation(x)

    def shuffle(self, x: Any) -> None:
        """Shuffle a list, or the rows of an array, in place."""
        self._shuffle(x)


def default_rng(seed: Any = None) -> Generator:
    """A generator that starts from `seed`, or from the system's entropy. It shares the state of one of NumPy's."""
    if isinstance(seed, Generator):
        return seed
    seed = seed._stream.settled() if isinstance(seed, RandomState) else downloaded(seed, "seeding")
    rng = object.__new__(Generator)
    rng._start(np.random.default_rng(seed), seed)
    return rng


def _distribution(owner: type, name: str) -> Callable[..., Any]:
    theirs = getattr(getattr(np.random, owner.__name__), name)
    signature = inspect.signature(theirs)
    before_size = list(signature.parameters).index("size") - 1

    def method(self: _Base, /, *args: Any, **kwargs: Any) -> Any:
        if not kwargs and len(args) <= before_size and _NUMBERS.issuperset(map(type, args)) and not is_keyed():
            return self._stream.call(name, *args)  # Binding the arguments would cost many times the draw.
        _, *given = signature.bind(self, *args, **kwargs).arguments.items()
        return sample(self._stream, name, dict(given))

    method.__name__, method.__qualname__, method.__doc__ = name, f"{owner.__name__}.{name}", theirs.__doc__
    method.__signature__ = signature  # type: ignore[attr-defined]
    return method


for _owner in (Generator, RandomState):
    for _name in METHODS:
        if hasattr(getattr(np.random, _owner.__name__), _name) and not hasattr(_owner, _name):
            setattr(_owner, _name, _distribution(_owner, _name))
