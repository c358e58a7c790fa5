"""xarray's `engine="farside"`. xarray imports this module whatever it opens, so the rest waits until it is used."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from xarray import Dataset
from xarray.backends import BackendEntrypoint


class Engine(BackendEntrypoint):
    description = "Open Zarr and netCDF-4 in the workers' data directory, and keep the data variables on the workers"

    def guess_can_open(self, filename_or_obj: Any) -> bool:
        return False

    def open_dataset(
        self,
        filename_or_obj: Any,
        *,
        drop_variables: str | Iterable[str] | None = None,
        group: str | None = None,
        mask_and_scale: Any = True,
        decode_times: Any = True,
        decode_timedelta: Any = None,
        decode_coords: Any = True,
        concat_characters: Any = True,
        use_cftime: Any = None,
        consolidated: bool | None = None,  # as the engine "zarr" takes it; such metadata is never used
    ) -> Dataset:
        from farside.xarray_engine.opening import open_group

        dropped = [drop_variables] if isinstance(drop_variables, str) else drop_variables
        return open_group(
            filename_or_obj,
            group or "",
            [] if dropped is None else list(dropped),
            mask_and_scale=mask_and_scale,
            decode_times=decode_times,
            decode_timedelta=decode_timedelta,
            decode_coords=decode_coords,
            concat_characters=concat_characters,
            use_cftime=use_cftime,
        )
