"""Fill values and scale factors on a device. xarray's own functions for them would download."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from farside.core.dtypes import COMPLEX, NUMERIC, REAL_FLOATING, SIGNED, UNSIGNED, DType
from farside.numpy.conversion import Arr

# xarray leaves masked integers as integers only if their units are those of a time, and gives them the bits of NaT.
_MISSING = ((REAL_FLOATING, np.nan), (COMPLEX, complex(np.nan, np.nan)), (SIGNED, np.iinfo(np.int64).min))
_OTHER_SIGN = {"true": (SIGNED, "u"), "false": (UNSIGNED, "i")}  # by `_Unsigned`


def decoded(x: Arr, dtype: DType, encoding: Mapping[Any, Any]) -> Arr:
    """Do on the device what xarray has moved from the attributes to the encoding, and in place if the dtype allows."""
    fills = {key: np.ravel(encoding[key]) for key in ("_FillValue", "missing_value") if key in encoding}
    if (change := _OTHER_SIGN.get(str(encoding.get("_Unsigned")))) and x.dtype in change[0]:
        x = x.astype(f"{change[1]}{x.itemsize}")
        if "_FillValue" in fills:
            fills["_FillValue"] = fills["_FillValue"].astype(x.dtype)
    x = x.astype(dtype, copy=False)
    for fill in {fill for own in fills.values() if own.dtype in NUMERIC for fill in own if not np.isnan(fill)}:
        for missing in (value for category, value in _MISSING if dtype in category):
            x[x == fill] = missing
    if (scale := encoding.get("scale_factor")) is not None:
        x *= np.asarray(scale).item() if np.ndim(scale) else scale
    if (offset := encoding.get("add_offset")) is not None:
        x += np.asarray(offset).item() if np.ndim(offset) else offset
    return x
