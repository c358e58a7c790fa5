"""What the namespace can do, for libraries that ask."""

from __future__ import annotations

from typing import Any

from farside.array_api.data_types import isdtype
from farside.core.dtypes import BY_NAME, DType
from farside.core.tensor_spec import MAX_RANK
from farside.runtime import Device, DeviceLike, all_devices, default_device, resolve_device


class Info:
    """Every device has the same dtypes and defaults."""

    def capabilities(self) -> dict[str, Any]:
        return {"boolean indexing": True, "data-dependent shapes": True, "max dimensions": MAX_RANK}

    def default_device(self) -> Device:
        return default_device()

    def devices(self) -> list[Device]:
        return list(dict.fromkeys([*all_devices(), default_device()]))  # which may be a mesh

    def default_dtypes(self, *, device: DeviceLike | None = None) -> dict[str, DType]:
        dtypes = self.dtypes(device=device)
        return {
            "real floating": dtypes["float64"],
            "complex floating": dtypes["complex128"],
            "integral": dtypes["int64"],
            "indexing": dtypes["int64"],
        }

    def dtypes(
        self, *, device: DeviceLike | None = None, kind: str | tuple[str, ...] | None = None
    ) -> dict[str, DType]:
        """The standard's dtypes, which do not include float16 or bfloat16."""
        if device is not None:
            resolve_device(device)
        return {
            name: dtype
            for name, dtype in BY_NAME.items()
            if name != "float16" and (kind is None or isdtype(dtype, kind))
        }


def __array_namespace_info__() -> Info:
    return Info()
