"""Fill values and scale factors on a device. xarray's own functions for them would download."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from farside.core.dtypes import DType
from farside.numpy.conversion import Arr

# xarray leaves masked integers as integers only if their units are those of a time, and gives them the bits of NaT.
_MISSING = {"f": np.nan, "c": complex(np.nan, np.nan), "i": np.iinfo(np.int64).min}


def decoded(x: Arr, dtype: DType, encoding: Mapping[Any, Any]) -> Arr:
    """Do on the device what xarray has moved from the attributes to the encoding, and in place if the dtype allows."""
    fills = {key: np.ravel(encoding[key]) for key in ("_FillValue", "missing_value") if key in encoding}
    if kind := {("i", "true"): "u", ("u", "false"): "i"}.get((x.dtype.kind, str(encoding.get("_Unsigned")))):
        x = x.astype(f"{kind}{x.itemsize}")
        if "_FillValue" in fills:
            fills["_FillValue"] = fills["_FillValue"].astype(x.dtype)
    x = x.astype(dtype, copy=False)
    for fill in {fill for own in fills.values() if own.dtype.kind in "iufc" for fill in own if not np.isnan(fill)}:
        if dtype.kind in _MISSING:
            x[x == fill] = _MISSING[dtype.kind]
    if (scale := encoding.get("scale_factor")) is not None:
        x *= np.asarray(scale).item() if np.ndim(scale) else scale
    if (offset := encoding.get("add_offset")) is not None:
        x += np.asarray(offset).item() if np.ndim(offset) else offset
    return x
