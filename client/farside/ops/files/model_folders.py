"""Models as Hugging Face stores them: a folder with one safetensors file, or with several and a JSON index."""

from __future__ import annotations

import json
from collections.abc import Sequence

from farside.core.errors import InvalidArgumentError
from farside.ops.files.contents import Contents, corrupt, decoding
from farside.ops.files.stores import OpenFile, Parts

_INDEX = ".index.json"
_MOST_INDEX_BYTES = 100_000_000


def weights_among(names: Sequence[str]) -> str | None:
    """The file to load from a folder, if it is a model's."""
    for ending in (f".safetensors{_INDEX}", ".safetensors"):
        found = [name for name in names if name.endswith(ending) and not name.startswith(".")]
        if usual := [name for name in (f"model{ending}", "model.safetensors") if name in names]:
            return usual[0]
        if len(found) > 1:
            raise InvalidArgumentError(f"it holds several checkpoints; name one of them: {found!s:.500}")
        if found:
            return found[0]
    return None


def is_index(name: str, head: bytes) -> bool:
    return name.endswith(_INDEX) or (name.endswith(".json") and b'"weight_map"' in head)


@decoding()
def parse_index(parts: Parts, file: OpenFile) -> Contents:
    if file.size > _MOST_INDEX_BYTES:
        raise InvalidArgumentError(f"an index has at most {_MOST_INDEX_BYTES:,} bytes, and this has {file.size:,}")
    files = json.loads(file.stream.read())["weight_map"]
    if not files or not all(isinstance(name, str) for name in files.values()):
        raise corrupt("its weight_map does not name files")
    # The folder is the one that the path names: in a cache, the index itself is a link to a blob.
    folder, shards = "/".join(parts[:-1]) or ".", dict.fromkeys(files.values(), "")
    return Contents(names=list(files), parts=shards, folder=folder, extras={"weight_map": files})
