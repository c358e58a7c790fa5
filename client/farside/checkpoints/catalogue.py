"""What is stored at a path, and in which files, as workers describe it."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterable
from typing import Any, NamedTuple

from farside.checkpoints.file_ops import FileOps, encode_path, has_op
from farside.core.dtypes import BFLOAT16, named_dtype
from farside.core.errors import (
    DataLossError,
    FarsideError,
    InvalidArgumentError,
    NotFoundError,
    PermissionDeniedError,
    UnavailableError,
    error_class,
)
from farside.core.tensor_spec import TensorSpec
from farside.ops.files import kernels, reads
from farside.ops.files.contents import unholdable
from farside.ops.shapes import replaced
from farside.runtime import Device, RemoteDevice


@dataclasses.dataclass(eq=False)
class File:
    path: bytes
    found: Any  # its description
    holder: Device  # which described it
    seen: dict[Device, bool] = dataclasses.field(default_factory=dict)


class Piece(NamedTuple):
    file: File
    key: str
    spec: TensorSpec


class Stored(NamedTuple):
    """An array, whose pieces follow each other along `axis`."""

    spec: TensorSpec
    pieces: list[Piece]
    axis: int = 0
    components: bool = False  # Its first axis runs over those of a parallel device.


class Catalogue:
    def __init__(self, file_ops: FileOps, path: bytes, reader: Device) -> None:
        self._file_ops = file_ops
        self.shown = repr(path.decode(errors="surrogateescape"))
        self.root = self._describe(reader, path)
        self.bare: bool = self.root.found["bare"]
        self.in_own_parts = any(self.root.found["parts"].values())  # which may each be on another worker's disk
        self.arrays: dict[str, Stored] = {}
        self.streams: dict[str, Any] = {}
        self._refused: dict[str, File] = {}

    def _describe(self, device: Device, path: bytes) -> File:
        op = reads.inspect if has_op(device, reads.inspect) else reads.describe
        try:
            return File(path, self._file_ops.ask(op, device, path=path), device)
        except (DataLossError, InvalidArgumentError) as error:
            if op is reads.inspect:
                raise
            raise type(error)(
                f"{device} is of a release that reads only safetensors, .npy and .npz files; for any other format, "
                f"upgrade Farside there. It says: {error.message}"
            ) from None

    def is_replaced(self) -> bool:
        return bool(self._describe(self.root.holder, self.root.path).found != self.root.found)

    def read_index(self) -> None:
        """Fill in `arrays` and `streams`."""
        found, pieces = self.root.found, {}
        files = {part: self._part(part, writer) for part, writer in found["parts"].items()} or {"": self.root}
        try:
            extras = found.get("extras", {})
            homes = extras.get("weight_map")  # A model's shard may hold more than its index says.
            for part, file in files.items():
                self._refused |= {key: file for key in file.found["refused"] if not homes or homes.get(key) == part}
                for key, (shape, dtype) in file.found["tensors"].items():
                    if not homes or homes.get(key) == part:
                        pieces[key] = Piece(file, key, TensorSpec(shape, named_dtype(dtype)))
            self.streams = dict(extras.get("streams", {}))
            for name in found["names"]:
                if (split := extras.get("split", {}).get(name)) is not None:
                    self.arrays[name] = _joined(
                        [pieces[key] for key in split["keys"]], split["axis"], split["parallel"]
                    )
                elif name not in self._refused:
                    self.arrays[name] = Stored(pieces[name].spec, [pieces[name]])
        except KeyError as error:
            raise self._corrupt(f"no part holds {error!s:.200}") from None
        except (TypeError, ValueError, LookupError, AttributeError):
            raise self._corrupt("its index of parts is malformed") from None

    def _corrupt(self, why: str) -> DataLossError:
        return DataLossError(f"cannot load {self.shown}: it is corrupt, since {why}")

    def _part(self, name: str, writer: str) -> File:
        """Describe a part, on a worker that has it. Where workers share no storage, only one does."""
        if self.in_own_parts and not kernels.is_part_name(name):
            raise self._corrupt(f"it names a part {name!r:.200}")
        path = encode_path(f"{self.root.found['folder']}/{name}")
        try:
            return self._describe(self.root.holder, path)
        except NotFoundError as error:
            if not writer:
                raise NotFoundError(f"{error.message}. That file is part of {self.shown}; fetch it too") from None
            missing = error
        context = self._file_ops.context
        workers = {device.worker.task: device for device in context.devices} if context else {}
        for task in sorted(workers, key=lambda task: task != writer):
            with contextlib.suppress(NotFoundError, PermissionDeniedError, UnavailableError):
                return self._describe(workers[task], path)
        raise NotFoundError(
            f"{missing.message}. That is the part of {self.shown} that {writer} wrote; "
            "put it in the data directory of a worker that is up"
        )

    def wanted(self, names: Iterable[str] | None) -> list[str]:
        """These names, or else all. Raises unless each can be loaded."""
        good = [*self.arrays, *self.streams]
        names = [*good, *self._refused] if names is None else list(dict.fromkeys(names))
        others = f"pass names= to load only some of the others: {good!s:.1000}" if good else "it holds nothing else"
        if refused := [name for name in names if name in self._refused]:
            more = f". Nor can {refused[1:]!s:.300} be loaded" * (len(refused) > 1)
            error = self._refusal(refused[0])
            raise type(error)(f"cannot load {self.shown}: {error.message}{more}. Otherwise, {others}")
        if absent := set(names) - set(good):
            listed = ", ".join(sorted(map(repr, absent)))
            has = "is a lone array, which has no name" if self.bare else f"has {good!s:.1000}"
            raise NotFoundError(f"{self.shown} has no tensor named {listed:.500}; it {has}")
        return names

    def _refusal(self, name: str) -> FarsideError:
        file = self._refused[name]
        reason = file.found["refused"][name]
        if reason == unholdable(name, "BF16").message and isinstance(file.holder, RemoteDevice):
            file.holder._check_able((), [named_dtype(BFLOAT16)])
        return error_class(file.found.get("kinds", {}).get(name, "DTypeError"))(reason)

    def sees(self, device: Device, file: File, *, needed: bool = False) -> bool:
        """Whether a device has the very same file. If that is `needed`, it raises instead of saying no."""
        if device is file.holder or file.seen.get(device):
            return True
        if device not in file.seen or needed:
            why = "has another file of that name"
            try:
                found = {} if device.is_local else self._describe(device, file.path).found
            except (NotFoundError, PermissionDeniedError, ValueError, RuntimeError) as error:
                if needed and not isinstance(error, NotFoundError | PermissionDeniedError):
                    raise
                found, why = {}, f"does not see it ({error.message if isinstance(error, FarsideError) else error})"
            file.seen[device] = all(found.get(key) == file.found[key] for key in ("stamp", "tensors"))
            if needed and not file.seen[device]:
                raise NotFoundError(
                    f"cannot load {self.shown} onto a mesh: each device reads its own part from the file that "
                    f"{file.holder} has, and {device} {why}; share a data directory, or load it on one worker and use "
                    "shard"
                )
        return file.seen[device]


def _joined(pieces: list[Piece], axis: int, components: bool) -> Stored:
    specs: Any = [piece.spec for piece in pieces]
    (frame,) = {TensorSpec(replaced(spec.shape, range(spec.ndim).index(axis), 0), spec.dtype) for spec in specs}
    shape = replaced(frame.shape, axis, sum(spec.shape[axis] for spec in specs))
    return Stored(TensorSpec(shape, frame.dtype), pieces, axis, bool(components))
