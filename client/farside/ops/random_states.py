"""The state of one of NumPy's generators, as a vector of words that an op can take and give."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from farside.core.dtypes import Array
from farside.core.errors import InvalidArgumentError

BIT_GENERATORS = ("MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64")


def new_generator(bits: str, legacy: bool, seed: int = 0) -> Any:
    """A `RandomState` if `legacy`, and otherwise a `Generator`."""
    return (np.random.RandomState if legacy else np.random.Generator)(getattr(np.random, bits)(seed))


def bits_of(rng: Any) -> Any:
    return rng._bit_generator


def _state(rng: Any) -> Any:
    return rng.get_state(legacy=False) if isinstance(rng, np.random.RandomState) else rng.bit_generator.state


def _words(value: Any) -> list[Array]:
    if isinstance(value, dict):
        return [words for key in sorted(value) for words in _words(value[key])]
    if isinstance(value, float):
        return [np.array([value]).view(np.uint64)]
    if isinstance(value, int):
        return [np.array(divmod(value % 2**128, 2**64), np.uint64)]
    return [] if isinstance(value, str) else [value.astype(np.uint64)]


def _read(like: Any, words: Array) -> tuple[Any, Array]:
    """A value of the same form as `like`, and the words that are left."""
    if isinstance(like, dict):
        value = {}
        for key in sorted(like):
            value[key], words = _read(like[key], words)
        return value, words
    if isinstance(like, float):
        return words[:1].view(np.float64).item(), words[1:]
    if isinstance(like, int):
        return int(words[0]) << 64 | int(words[1]), words[2:]
    return (like, words) if isinstance(like, str) else (words[: len(like)].astype(like.dtype), words[len(like) :])


def packed(rng: Any) -> Array:
    return np.concatenate(_words(_state(rng))).view(np.int64)


def restore(rng: Any, words: Array) -> None:
    """NumPy would read outside its buffer from a bad position, and never finish some draws from a state of zeros."""
    state, _ = _read(_state(rng), np.ascontiguousarray(words).view(np.uint64))
    inner = state["state"]
    stuck = not inner.get("inc", 1) % 2 or ("pos" in inner and not inner["key"][1:].any())
    if stuck or inner.get("pos", 0) > 624 or state.get("buffer_pos", 0) > 4:
        raise InvalidArgumentError(f"this is not a state that {state['bit_generator']} can be in; seed it again")
    if isinstance(rng, np.random.RandomState):
        rng.set_state(state)
    else:
        rng.bit_generator.state = state


@functools.cache
def state_length(bits: str, legacy: bool) -> int:
    return len(packed(new_generator(bits, legacy)))
