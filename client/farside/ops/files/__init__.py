"""Files on a device. `annotating`, `kernels`, `reads` and `zarr_writes` have the ops.

A `Store` holds the bytes, and `formats` says what they mean.
"""

from farside.ops.files import annotating, kernels, reads, zarr_writes
from farside.ops.files.data_dir import check_data_dir

__all__ = ["annotating", "check_data_dir", "kernels", "reads", "zarr_writes"]
