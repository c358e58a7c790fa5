"""Keeping a late save from replacing a newer one in an object store: an upload that is conditional on a version.

fsspec cannot say what a driver guarantees, so only drivers whose source has been read are here. Each function takes
the version that the object must still have, or "" if there must be none, and publishes nothing if its block fails.
"""

from __future__ import annotations

import contextlib
import io
import threading
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

from farside.core.errors import FailedPreconditionError
from farside.ops.files.stores import Changed

Upload: TypeAlias = Callable[[Any, str, str], contextlib.AbstractContextManager[Any]]

_MEMORY_LOCK = threading.Lock()


@contextlib.contextmanager
def _published_by_closing(file: Any) -> Iterator[Any]:
    try:
        yield file
        file.close()
    except BaseException:
        file.closed = True  # or its finaliser would publish it
        with contextlib.suppress(Exception):
            file.discard()
        raise


def _to_s3(fs: Any, path: str, version: str) -> contextlib.AbstractContextManager[Any]:
    # s3fs drops, without a word, any parameter that its botocore does not know.
    if "IfMatch" not in fs.s3.meta.service_model.operation_model("CompleteMultipartUpload").input_shape.members:
        raise FailedPreconditionError("this botocore has no conditional writes; pip install --upgrade s3fs aiobotocore")
    return _published_by_closing(fs.open(path, "wb", **({"IfMatch": version} if version else {"IfNoneMatch": "*"})))


def _to_gcs(fs: Any, path: str, version: str) -> contextlib.AbstractContextManager[Any]:
    # In a zonal bucket, `fs.open` would give another class, whose bytes show as they are written.
    from gcsfs.core import GCSFile

    # Only the newest gcsfs takes a condition, so the upload is begun here, and the file is told to go on with it.
    bucket, _, name = path.partition("/")
    url = f"{fs._location}/upload/storage/v1/b/{bucket}/o"
    headers, _ = fs.call("POST", url, uploadType="resumable", ifGenerationMatch=version or "0", json={"name": name})
    file = GCSFile(fs, path, "wb", consistency=fs.consistency)
    file.location, file.offset = headers["Location"], 0
    return _published_by_closing(file)


@contextlib.contextmanager
def _to_memory(fs: Any, path: str, version: str) -> Iterator[Any]:
    buffer = io.BytesIO()
    yield buffer
    with _MEMORY_LOCK:
        if version != (str(fs.info(path)["created"]) if fs.exists(path) else ""):
            raise Changed
        fs.pipe_file(path, buffer.getvalue())


# By protocol: the key of an object's version in its `info`, and the function.
UPLOADS: dict[str, tuple[str, Upload]] = {
    "s3": ("ETag", _to_s3),
    "gs": ("generation", _to_gcs),
    "memory": ("created", _to_memory),
}
