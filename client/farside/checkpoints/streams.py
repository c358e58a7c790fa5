"""Random streams as they stand in a checkpoint: a few values of JSON."""

from __future__ import annotations

import importlib
import sys
from typing import Any

import numpy as np

import farside.random
from farside.core.errors import DataLossError, DTypeError
from farside.ops.random_states import BIT_GENERATORS, bits_of, new_generator, packed, restore
from farside.runtime import Device

_OURS = "farside.numpy.random"


def state_of(name: str, value: Any) -> dict[str, Any] | None:
    """None unless the value is a random stream."""
    if isinstance(value, farside.random.Generator):
        return {"kind": "farside", "seed": value._seed, "draws": value._draws, "parallel": value._parallel is not None}
    ours = sys.modules.get(_OURS)
    if ours and isinstance(value, ours.Generator | ours.RandomState):
        kind, value = "farside.numpy", value._stream.settled()
    elif type(value).__module__.startswith("numpy.random") and hasattr(value, "_bit_generator"):
        kind = "numpy"
    else:
        return None
    if (bits := type(bits_of(value)).__name__) not in BIT_GENERATORS:
        raise DTypeError(f"cannot save {name!r}, whose bit generator {bits} is not one of NumPy's")
    legacy = isinstance(value, np.random.RandomState)
    return {"kind": kind, "bits": bits, "legacy": legacy, "words": packed(value).tolist()}


def stream_from(name: str, state: Any, device: Device) -> Any:
    """`device` is where the load was asked to put it."""
    try:
        if state["kind"] == "farside":
            stream = farside.random.Generator()
            stream._seed, stream._draws = int(state["seed"]), int(state["draws"])
            stream._parallel = device if state["parallel"] and device._has_components() else None
            return stream
        rng = new_generator(BIT_GENERATORS[BIT_GENERATORS.index(state["bits"])], state["legacy"])
        restore(rng, np.array(state["words"], np.int64))
        if state["kind"] == "numpy":
            return rng
    except (TypeError, ValueError, LookupError, OverflowError):
        raise DataLossError(f"cannot load the random stream {name!r:.200}: its state is corrupt") from None
    ours = importlib.import_module(_OURS)
    generator = object.__new__(ours.RandomState if state["legacy"] else ours.Generator)
    generator._start(rng, None)
    return generator
