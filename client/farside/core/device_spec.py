"""Device names, whole or partial, in TensorFlow's grammar: `/job:worker/replica:0/task:1/device:CPU:0`."""

from __future__ import annotations

import functools
import re
from dataclasses import dataclass

from farside.core.errors import DTypeError, InvalidArgumentError

# These types may be written in any case and without `device:`, as in `cpu:0`.
_SHORT_TYPES = frozenset({"CPU", "GPU", "TPU", "CUSTOM"})
_TYPE = re.compile(r"[A-Za-z]\w*", re.ASCII)
_INDEX = re.compile(r"[0-9]{1,10}")


@dataclass(frozen=True, slots=True)
class DeviceSpec:
    """The fields of a device name. A field that the name leaves open is None."""

    job: str | None = None
    replica: int | None = None
    task: int | None = None
    device_type: str | None = None
    device_index: int | None = None

    @staticmethod
    def parse(text: str) -> DeviceSpec:
        """Read a name such as `/job:worker/task:1` or `cpu:0`. Fields come in any order, and `*` leaves one open."""
        if not isinstance(text, str):
            raise DTypeError(f"a device name is a string such as '/job:worker/task:0', not {type(text).__name__}")
        return _parse(text)

    def merge(self, inner: DeviceSpec | str) -> DeviceSpec:
        """This spec, overridden by every field that `inner` sets."""
        if not isinstance(inner, DeviceSpec):
            inner = DeviceSpec.parse(inner)
        return DeviceSpec(
            self.job if inner.job is None else inner.job,
            self.replica if inner.replica is None else inner.replica,
            self.task if inner.task is None else inner.task,
            self.device_type if inner.device_type is None else inner.device_type,
            self.device_index if inner.device_index is None else inner.device_index,
        )

    def matches(self, full: DeviceSpec) -> bool:
        """Whether `full` has the same value in every field that this spec sets."""
        return (
            self.job in (None, full.job)
            and self.replica in (None, full.replica)
            and self.task in (None, full.task)
            and self.device_type in (None, full.device_type)
            and self.device_index in (None, full.device_index)
        )

    def __str__(self) -> str:
        fields = (("job", self.job), ("replica", self.replica), ("task", self.task))
        name = "".join(f"/{label}:{value}" for label, value in fields if value is not None)
        if self.device_type is None:
            return name
        return f"{name}/device:{self.device_type}:{'*' if self.device_index is None else self.device_index}"


@functools.lru_cache(maxsize=1024)
def _parse(text: str) -> DeviceSpec:
    try:
        fields = _split(text)
        job = fields.get("job")
        if job == "":
            raise ValueError("the job has no name")
        if job and ":" in job:
            raise ValueError(f"the job name {job!r} holds a colon, and parts are separated by '/'")
        device_type, device_index = _device(fields["device"]) if "device" in fields else (None, None)
        return DeviceSpec(
            None if job == "*" else job,
            _index("replica", fields.get("replica", "*")),
            _index("task", fields.get("task", "*")),
            device_type,
            device_index,
        )
    except ValueError as error:
        raise InvalidArgumentError(
            f"{text!r} is not a device name: {error}; write it like '/job:worker/task:0/device:CPU:0', "
            "leaving out any part"
        ) from None


def _split(text: str) -> dict[str, str]:
    fields: dict[str, str] = {}
    for part in filter(None, map(str.strip, text.split("/"))):
        label, _, value = map(str.strip, part.partition(":"))
        if label.upper() in _SHORT_TYPES:
            label, value = "device", part
        elif label not in ("job", "replica", "task", "device"):
            raise ValueError(f"{label!r} is not one of job, replica, task and device")
        if label in fields:
            raise ValueError(f"it gives the {label} twice")
        fields[label] = value
    return fields


def _device(text: str) -> tuple[str, int | None]:
    kind, colon, index = map(str.strip, text.partition(":"))
    if not _TYPE.fullmatch(kind):
        raise ValueError(f"{kind!r} is not a device type")
    return kind.upper() if kind.upper() in _SHORT_TYPES else kind, _index("device", index if colon else "*")


def _index(label: str, text: str) -> int | None:
    if text == "*":
        return None
    if not _INDEX.fullmatch(text):
        raise ValueError(f"the {label} index {text!r} is not a whole number from 0 up")
    return int(text)
