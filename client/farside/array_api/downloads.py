"""The check on a download that the program did not ask for in so many words."""

from __future__ import annotations

import warnings

from farside.array_api.storage import Storage
from farside.core.call_site import program_frame
from farside.core.dtypes import Array
from farside.core.errors import DataMovementWarning, FailedPreconditionError
from farside.core.units import format_bytes
from farside.ops.shapes import product
from farside.runtime import RemoteDevice

FREE_BYTES = 8 << 20


def read_implicitly(tensor: Storage, cause: str, cure: str) -> Array:
    """The elements, if the context's `downloads=` lets them come. `cause` wants them, and `cure` is what to write."""
    members = [device for device in tensor._device()._member_devices() if isinstance(device, RemoteDevice)]
    if members and (context := members[0].context).downloads != "allow":
        shape = tensor._shape()
        nbytes = (product(shape) or 0) * tensor._spec().dtype.itemsize
        if nbytes > FREE_BYTES and tensor._root()._h.trace is None:
            frame = program_frame()
            file, line = frame.f_code.co_filename, frame.f_lineno
            message = (
                f"{cause} downloads {format_bytes(nbytes)} ({nbytes} bytes) of shape {shape} from {tensor._device()}, "
                f"at {file}:{line}; {cure}, or call .numpy() to say that you mean it"
            )
            if context.downloads == "refuse":
                raise FailedPreconditionError(f"{message}. The context has downloads='refuse'")
            if (file, line) not in context.warned:
                warnings.warn_explicit(f"{message}, or connect with downloads='allow'", DataMovementWarning, file, line)
                context.warned.add((file, line))
    return tensor._read()
