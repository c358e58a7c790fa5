"""The state of a generator, which lives on the client and is lent to one op at a time."""

from __future__ import annotations

import copy
import hashlib
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np

import farside.random
from farside.core.dtypes import Array
from farside.core.errors import FarsideError
from farside.numpy.conversion import op
from farside.ops.random_states import BIT_GENERATORS, bits_of, new_generator, packed, restore
from farside.ops.sampling import DRAW
from farside.ops.table import Attrs
from farside.runtime import SCOPE, Device, DeviceLike, Handle, apply

# A traced loop counts its iterations in the low bits of a key, so a component's index goes above them.
_COMPONENT_SHIFT = 40


class Stream(farside.random.Generator):
    """Holds one of NumPy's generators. To a trace it is a stream whose draws are numbered by that generator."""

    def __init__(self, rng: Any, made_in: object = None) -> None:
        """`made_in` is the token of the trace in which it was made from a seed."""
        self._seed, self._draws, self._made_in, self._parallel = 0, 0, made_in, None
        self._rng, self._legacy = rng, isinstance(rng, np.random.RandomState)
        self._turn = threading.RLock()
        # The state that the last op gives, and the one that the generator has until that is fetched.
        self._lent: tuple[Handle, Array] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        with self._turn:
            return Stream, (copy.deepcopy(self.settled()),)

    @property
    def bits(self) -> Any:
        """The bit generator, whose state may be out of date."""
        return bits_of(self._rng)

    @property
    def travels(self) -> bool:
        """Whether workers have its kind of bit generator."""
        kind = type(self.bits)
        return kind.__name__ in BIT_GENERATORS and kind is getattr(np.random, kind.__name__)

    def settled(self) -> Any:
        """NumPy's generator, in the state that the last draw left."""
        with self._turn:
            if self._lent is not None:
                after, meanwhile = self._lent
                # Whoever else holds the bit generator may have drawn from it or set its state, and that stands.
                if np.array_equal(packed(self._rng), meanwhile) and (words := _fetched(after)) is not None:
                    restore(self._rng, words)
                self._lent = None
            return self._rng

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        """One of NumPy's methods, here on the client."""
        with self._turn:
            return getattr(self.settled(), name)(*args, **kwargs)

    def reset(self, name: str, /, *args: Any) -> None:
        """A method that replaces the state, and so need not wait for it."""
        with self._turn:
            getattr(self._rng, name)(*args)
            self._lent = None

    def issue(self, operands: Sequence[Any], attrs: Attrs, device: DeviceLike | None) -> Handle:
        """A draw that goes on from the state. If it never ends, the stream goes on from a digest of that state."""
        with self._turn:
            before, kind = packed(self.settled()), type(self.bits).__name__
            values, after = apply(DRAW, (before, *operands), {**attrs, "bits": kind, "legacy": self._legacy}, device)
            digest = int.from_bytes(hashlib.sha256(before.astype("<i8").tobytes()).digest())
            meanwhile = packed(new_generator(kind, self._legacy, digest))
            restore(self._rng, meanwhile)
            self._lent = after, meanwhile
            return values

    def issue_keyed(
        self, operands: Sequence[Any], attrs: Attrs, device: DeviceLike | None, parallel: Device | None
    ) -> Handle:
        """A draw from a new generator, which this one seeds for each call of a trace and for each component."""
        key = self._next_key(device)[1]
        if parallel is not None:
            index = op("component_index", device=parallel)
            key = op("bitwise_xor", op("bitwise_left_shift", index, _COMPONENT_SHIFT), key, device=parallel)
        return apply(DRAW, (key, *operands), {**attrs, "bits": "PCG64", "legacy": self._legacy}, device)[0]

    def _advance(self) -> int:
        with self._turn:
            self._draws = int(np.random.Generator(bits_of(self.settled())).integers(1 << 62))
            return self._draws


def trace_token() -> object:
    """None unless a function is being traced."""
    return SCOPE.get().last_interceptor()._stream_token


def _fetched(state: Handle) -> Array | None:
    """Its value, or None if it will never have one. Only running out of time raises."""
    try:
        return state.read() if all(map(_computed, state.parts or (state,))) else None
    except FarsideError as error:
        if isinstance(error, TimeoutError) and not isinstance(error, ConnectionError):
            raise
        return None


def _computed(handle: Handle) -> bool:
    """Wait for a value. Unlike `Handle.wait`, this leaves a failure unseen, so that the user still hears of it."""
    if (epoch := handle.epoch) is not None:
        lifetime = epoch.services.lifetime
        lifetime.check_open()
        epoch.services.roster.flush()
        epoch.sequencer.signal.wait_until(
            lambda: handle.debug_info().state != "pending", lifetime.deadline(None), "the last random draw"
        )
    return handle.debug_info().state == "ready"
