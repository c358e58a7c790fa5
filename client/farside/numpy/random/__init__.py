"""`numpy.random` for arrays on devices. A seed gives the numbers that it gives in NumPy, on any device."""

from __future__ import annotations

import typing as _typing

import numpy as _np
from numpy.random import MT19937, PCG64, PCG64DXSM, SFC64, BitGenerator, Philox, SeedSequence  # noqa: F401

from farside.numpy.random.generators import Generator, RandomState, default_rng  # noqa: F401

__all__ = list(_np.random.__all__)

_rand: _typing.Any = RandomState()
globals().update({name: getattr(_rand, name) for name in __all__ if hasattr(RandomState, name) and name != "seed"})
ranf = sample = _rand.random_sample


def seed(seed: _typing.Any = None) -> None:
    """Seed the generator behind this module's functions, which is not the one behind NumPy's."""
    kind = type(_rand._stream.bits)
    if kind is MT19937:
        _rand.seed(seed)
    else:
        _rand.set_state(kind(seed).state)


def get_bit_generator() -> BitGenerator:
    return _rand._bit_generator  # type: ignore[no-any-return]


def set_bit_generator(bitgen: BitGenerator) -> None:
    _rand._stream.reset("__init__", bitgen)
