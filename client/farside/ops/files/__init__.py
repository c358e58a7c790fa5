"""Files on a device. `kernels` has the ops; a `Store` holds the bytes, and `formats` says what they mean."""

from farside.ops.files import kernels
from farside.ops.files.data_dir import check_data_dir

__all__ = ["check_data_dir", "kernels"]
