"""A draw from one of NumPy's own generators, as an op that takes the state and gives the values and the state after.

The list of methods is fixed. Nothing on it takes a callable, a path, an address or a pickle.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from farside.core.dtypes import EXACT, Array, as_dtype
from farside.core.errors import DTypeError, InvalidArgumentError
from farside.core.tensor_spec import TensorSpec
from farside.ops.environment import Environment
from farside.ops.mesh.draws import BLOCK, NarrowIntegers, Skip, Source, dropping, fill, jumping, stretch
from farside.ops.random_states import BIT_GENERATORS, bits_of, new_generator, packed, restore, state_length
from farside.ops.shapes import (
    INDEX,
    broadcast,
    check_broadcasts_to,
    choice,
    elements,
    flag,
    integer,
    integers,
    replaced,
)
from farside.ops.table import define

_REAL = """
    beta chisquare dirichlet exponential f gamma gumbel laplace logistic lognormal multivariate_normal
    noncentral_chisquare noncentral_f normal pareto power random random_sample rayleigh standard_cauchy
    standard_exponential standard_gamma standard_normal standard_t triangular uniform vonmises wald weibull"""
_DISCRETE = """
    binomial choice geometric hypergeometric integers logseries multinomial multivariate_hypergeometric
    negative_binomial permutation poisson randint tomaxint zipf"""
# The dtype of each method's values, unless it takes one. "choice" and "permutation" give positions in a population.
METHODS = {**dict.fromkeys(_REAL.split(), "float64"), **dict.fromkeys(_DISCRETE.split(), "int64")}
# The arguments that are attributes. Any other is an operand.
OPTIONS = ("check_valid", "dtype", "endpoint", "method", "population", "replace", "shuffle", "tol")
# The parameters of which a single sample needs whole axes, with their number.
_RANKS = {
    "choice": {"p": 1},
    "dirichlet": {"alpha": 1},
    "multinomial": {"pvals": 1},
    "multivariate_hypergeometric": {"colors": 1},
    "multivariate_normal": {"mean": 1, "cov": 2},
}
# These use as much of the stream whatever their parameters, so any that are valid serve for numbers that are dropped.
STEADY: dict[str, tuple[int, ...]] = {
    **dict.fromkeys(["exponential", "gumbel", "laplace", "logistic", "lognormal", "normal", "rayleigh", "uniform"], ()),
    "pareto": (1,),
    "power": (1,),
    "triangular": (0, 1, 2),
    "wald": (1, 1),
}


class Request:
    """A method with its options and the specs of its parameters. It gives a `sample` for each place in `batch`."""

    def __init__(
        self, method: str, specs: Mapping[str, TensorSpec], options: Any, size: Any, own: bool = False
    ) -> None:
        """With `own`, the parameters are those of one part of the draw, and so need not broadcast to `size`."""
        choice(method, "method", *METHODS)
        self.method, self.specs, self.options, self.ranks = method, specs, dict(options), _RANKS.get(method, {})
        if self.options.keys() - OPTIONS or specs.keys() & {*OPTIONS, "out", "size"}:
            raise InvalidArgumentError(f"{method} cannot be given {[*specs, *self.options]!r:.200}")
        self.dtype = as_dtype(self.options.get("dtype", METHODS[method]))
        self.population = integer(self.options.pop("population", 0), "the population")
        self.sample = self._sample()
        self.needed = broadcast(*[self.leading(name) for name in specs])
        self.batch: Any = self.needed if size is None else integers(size, "size")
        if not own:
            check_broadcasts_to(self.needed, self.batch, "a parameter")
        self.result = TensorSpec((*self.batch, *self.sample), self.dtype)

    def _sample(self) -> tuple[Any, ...]:
        lengths: list[Any] = [self.population] if self.method in ("choice", "permutation") else []
        for name, rank in self.ranks.items():
            if name not in self.specs and name == "p":
                continue
            spec = self.specs[name]
            if spec.ndim < rank or (spec.ndim > rank and name != "pvals"):
                raise InvalidArgumentError(f"{name} must be {rank}-dimensional, and has the shape {spec.shape}")
            lengths += spec.shape[-rank:]
        if len(set(lengths) - {None}) > 1:
            raise InvalidArgumentError(f"the parameters of {self.method} must have one length, and have {lengths}")
        return () if self.method == "choice" else tuple(lengths[:1])

    def leading(self, name: str) -> tuple[Any, ...]:
        """The axes of a parameter that broadcast against the batch."""
        spec = self.specs[name]
        return spec.shape[: spec.ndim - self.ranks.get(name, 0)]

    @property
    def narrow(self) -> bool:
        return self.method in ("integers", "randint") and self.dtype.itemsize < 4

    @property
    def divisible(self) -> bool:
        """Whether drawing a piece at a time gives the same numbers."""
        whole = not self.options.get("replace", True) or self.options.get("method") == "count"
        return bool(self.batch) and not whole and not (self.narrow and self.needed)

    @property
    def block(self) -> int:
        """The samples to draw at a time. NumPy goes through all the weights or covariances in each call."""
        fixed = [elements(spec) for name, spec in self.specs.items() if name in self.ranks and not self.leading(name)]
        return max(1, max([BLOCK, *fixed]) // max(1, math.prod(self.sample)))

    def workspace(self, legacy: bool) -> int:
        """The bytes of NumPy's temporaries, but for those of an ordinary block."""
        held = [spec for name, spec in self.specs.items() if name in self.ranks or not self.divisible]
        words, count = 8 * sum(map(elements, held)), elements(self.result)
        if not self.options.get("replace", True):
            words += 4 * count + self.population * (legacy or count > self.population // 50)
        elif self.divisible and self.sample and self.sample[0] > BLOCK:
            words += 2 * self.sample[0]
        return 8 * words

    def draw(self, rng: Any, parameters: Mapping[str, Array], size: Any) -> Any:
        given = {name: x if x.ndim else x[()] for name, x in parameters.items()}
        if self.method == "choice":
            return rng.choice(self.population, size, **given, **self.options)
        if self.method != "permutation":
            return getattr(rng, self.method)(**given, **self.options, size=size)
        if size == ():
            return rng.permutation(self.population)
        rows = np.tile(np.arange(self.population), (size, 1))
        return rng.permuted(rows, axis=1, out=rows)


def request_of(specs: Any, *, method: str, names: Any, options: Any, size: Any, own: Any = False, **_: Any) -> Request:
    return Request(method, dict(zip(names, specs, strict=True)), options, size, flag(own, "own"))


def _rule(
    state: TensorSpec, /, *specs: TensorSpec, bits: Any, legacy: Any, part: Any = None, last: Any = True, **attrs: Any
) -> list[TensorSpec]:
    """`state` has the words of a generator on the bit generator `bits`, or is a scalar that seeds one.

    `names` are those of the other inputs. A `part` is an axis with a start and a stop along it. Unless it is the
    `last`, it gives no words for the state after, and either way they lie along that axis.
    """
    choice(bits, "bits", *BIT_GENERATORS)
    length, request = state_length(bits, flag(legacy, "legacy")), request_of(specs, **attrs)
    if state.dtype != INDEX or state.shape not in ((), (length,)):
        raise InvalidArgumentError(f"the state must be an int64 scalar or {length} of them, not {state}")
    if request.dtype not in EXACT if METHODS[request.method] == "int64" else request.dtype not in (np.float32, float):
        raise DTypeError(f"{request.method} cannot draw {request.dtype}")
    if part is None:
        return [request.result, TensorSpec((length * flag(last, "last"),), INDEX)]
    axis, start, stop = integers(part, "a part")
    if not (request.divisible and 0 <= axis < len(request.batch) and 0 <= start <= stop <= request.batch[axis]):
        raise InvalidArgumentError(f"{part} is not a part in which {request.method} of {request.result} can be drawn")
    values = TensorSpec(replaced(request.result.shape, axis, stop - start), request.dtype)
    return [values, TensorSpec((*[1] * axis, length * flag(last, "last")), INDEX)]


def _source(request: Request, rng: Any, parameters: Mapping[str, Array], shape: Any) -> Source:
    if request.narrow:
        bounds = [int(parameters[name]) for name in ("low", "high") if name in parameters]
        low, high = [0, *bounds][-2:]
        legacy, count = request.method == "randint", high - low + request.options.get("endpoint", False)
        request.draw(new_generator("PCG64", legacy), parameters, 1)  # for its checks
        return NarrowIntegers(np.random.Generator(bits_of(rng)), low, count, request.dtype, masked=legacy)

    def piece(name: str, x: Array, position: int, size: int) -> Array:
        if not request.leading(name):
            return x
        own = request.sample if name in request.ranks else ()
        width = math.prod(own)
        return stretch(x, (*shape, *own), position * width, size * width).reshape(size, *own)

    def source(position: int, size: int) -> Any:
        return request.draw(rng, {name: piece(name, x, position, size) for name, x in parameters.items()}, size)

    return source


def _renumbered(source: Source) -> Source:
    """For parameters that cover one part only, where a position counts the numbers that have been kept."""
    kept = 0

    def renumbered(position: int, size: int) -> Array:
        nonlocal kept
        kept += size
        return source(kept - size, size)

    return renumbered


def _skip(env: Environment, request: Request, rng: Any, source: Source, own: bool) -> Skip:
    uniform = request.method in ("random", "random_sample", "uniform") and request.dtype == np.float64
    if uniform and isinstance(bits_of(rng), np.random.PCG64 | np.random.PCG64DXSM):
        return jumping(bits_of(rng))
    if own:
        return dropping(env, lambda position, size: getattr(rng, request.method)(*STEADY[request.method], size=size))
    return dropping(env, source, request.block)


def _draw(env: Environment, *inputs: Any, **attrs: Any) -> list[Array]:
    state, *arrays = map(np.asarray, inputs)
    specs = [TensorSpec(x.shape, x.dtype) for x in (state, *arrays)]
    result, after = _rule(*specs, **attrs)
    request, parameters = request_of(specs[1:], **attrs), dict(zip(attrs["names"], arrays, strict=True))
    rng = new_generator(attrs["bits"], attrs["legacy"], 0 if state.ndim else int(state) % 2**64)
    if state.ndim:
        restore(rng, state)
    shape: Any = result.shape
    if request.divisible:
        out, batch, own = env.empty(shape, result.dtype), request.batch, attrs.get("own", False)
        source = _source(request, rng, parameters, shape[: len(batch)] if own else batch)
        skip, (axis, start, _) = _skip(env, request, rng, source, own), attrs.get("part") or (0, 0, 0)
        reached = fill(env, out, batch, axis, start, _renumbered(source) if own else source, skip, request.block)
        if after.nbytes and elements(request.result):
            skip(reached, math.prod(batch))
    else:
        if request.options.get("method") == "count":  # NumPy lists every item
            env.reserve(8 * int(parameters["colors"].sum(dtype=np.float64)) + (result.nbytes or 0))
        out = np.asarray(request.draw(rng, parameters, request.batch), result.dtype).reshape(shape)
        out = out.copy() if request.method == "choice" else out  # It may be a view of the whole population.
    return [out, packed(rng)[: after.shape[-1]].reshape(after.shape)]


def _workspace(state: TensorSpec, /, *specs: TensorSpec, **attrs: Any) -> int:
    return request_of(specs, **attrs).workspace(attrs["legacy"])


DRAW = define("numpy.draw", _rule, _draw, stateful=True, workspace=_workspace)
