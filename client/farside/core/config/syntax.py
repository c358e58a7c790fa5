"""From a configuration file's bytes to plain dicts and lists: encodings, the five syntaxes, and the limits on both."""

from __future__ import annotations

import contextlib
import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from farside.core.errors import InvalidArgumentError, NotFoundError, PermissionDeniedError

MAX_BYTES = 4 << 20
MAX_DEPTH = 32
MAX_YAML_VALUES = 1_000_000  # with aliases written out

SYNTAX_BY_SUFFIX = {
    ".json": "JSON",
    ".yaml": "YAML",
    ".yml": "YAML",
    ".toml": "TOML",
    **dict.fromkeys((".pbtxt", ".txtpb", ".textproto", ".prototxt"), "text"),
}

# Every binary message that lists a task has one of these. Text has them only as part of a wide character.
_CONTROL_BYTE = re.compile(rb"[\x01-\x08\x0e-\x19]")
_PROTO_TOKEN = re.compile(r"""#[^\n]*|"(?:[^"\\\n]|\\.)*+"?|'(?:[^'\\\n]|\\.)*+'?|\w+|[{}<>]""")
_YAML_WORDS = {"true": True, "false": False, "null": None, "~": None, "": None}


def read_limited(path: Path) -> bytes:
    """A small file's bytes. Errors name the file."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except FileNotFoundError:
        raise NotFoundError(f"{path}: there is no such file; check the path") from None
    except PermissionError:
        raise PermissionDeniedError(f"{path}: this user may not read the file; check its permissions") from None
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or error
        raise InvalidArgumentError(f"{path}: cannot be read ({reason}); give the path of a file") from None
    if len(data) > MAX_BYTES:
        raise InvalidArgumentError(
            f"{path}: is over the limit of {MAX_BYTES >> 20} MiB; check that it is the right file"
        )
    return data


def _decode_text(data: bytes, encoding: str) -> str:
    """The text that `data` holds, with plain line ends."""
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InvalidArgumentError(
            f"line {line} is not valid {error.encoding.upper()}; save the file as UTF-8"
        ) from None
    return re.sub(r"\r+\n|\r", "\n", text).replace("\xa0", " ").lstrip("\ufeff").rstrip("\x1a")


def parse_bytes(data: bytes, suffix: str) -> Any:
    """The document in a file. A ServerDef or ClusterDef message comes out as its JSON form would."""
    encoding = json.detect_encoding(data)
    if _CONTROL_BYTE.search(data):
        # This comes first, because a message whose first field is empty or 0 begins as UTF-16 does.
        if (document := _parse_binary(data)) is not None:
            return document
        if encoding == "utf-8":
            raise InvalidArgumentError(
                "is neither text nor a whole binary ServerDef or ClusterDef; write the file again"
            )
    text = _decode_text(data, encoding)
    return parse_text(text, SYNTAX_BY_SUFFIX.get(suffix.lower()) or _guess_syntax(text))


def parse_text(text: str, syntax: str) -> Any:
    """The document in `text`, whose syntax is one of the values of `SYNTAX_BY_SUFFIX`."""
    if len(text) > MAX_BYTES:
        raise InvalidArgumentError(f"is over the limit of {MAX_BYTES >> 20} MiB; check that it describes a cluster")
    if not text.strip():
        raise InvalidArgumentError('is empty; describe a cluster, like {"worker": ["localhost:2222"]}')
    parse = {"JSON": _parse_json, "YAML": _parse_yaml, "TOML": _parse_toml, "text": _parse_text_proto}[syntax]
    try:
        document = parse(text)
    except RecursionError:
        raise _too_deep() from None
    _check_depth(document, 0)
    return document


def _guess_syntax(text: str) -> str:
    body = "\n".join(line for line in map(str.strip, text.splitlines()) if line and not line.startswith("#"))
    if re.match(r"""\[[\w."' -]+\]|[\w."'-]+ *=""", body):
        return "TOML"
    if body.startswith(("{", "[")):
        return "JSON"
    return "text" if re.search(r"^\w+ *[{<]|\bjob *:? *[{<]\s*(name|tasks)\b", body, re.MULTILINE) else "YAML"


def _too_deep() -> InvalidArgumentError:
    return InvalidArgumentError(f"is nested more than {MAX_DEPTH} levels deep; check that it describes a cluster")


def _check_depth(value: object, depth: int) -> None:
    if isinstance(value, dict | list):
        if depth >= MAX_DEPTH:
            raise _too_deep()
        for child in value.values() if isinstance(value, dict) else value:
            _check_depth(child, depth + 1)


def _malformed(syntax: str, problem: object, cure: str = "correct the syntax there") -> InvalidArgumentError:
    return InvalidArgumentError(f"is not valid {syntax}: {' '.join(str(problem).split()):.300}; {cure}")


def _unique_keys(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    mapping: dict[str, Any] = {}
    for key, value in pairs:
        key = key.strip()
        if key in mapping:
            raise InvalidArgumentError(f"the key {key!r:.80} is given twice; remove or rename one")
        mapping[key] = value
    return mapping


def _parse_json(text: str) -> Any:
    try:
        return json.loads(text, object_pairs_hook=_unique_keys)
    except json.JSONDecodeError as error:
        problem = f"line {error.lineno}, column {error.colno}: {error.msg}"
        raise _malformed("JSON", problem, "use double quotes, with no comments or trailing commas") from None
    except InvalidArgumentError:
        raise
    except ValueError as error:
        raise _malformed("JSON", error) from None


def _parse_toml(text: str) -> Any:
    import tomllib

    # tomllib takes quadratic time over one dotted key, so its depth is checked beforehand.
    if re.search(rf"""^[ \t\[]*+(?:(?:[\w-]++|"[^"\n]*+"|'[^'\n]*+')[ \t]*+\.[ \t]*+){{{MAX_DEPTH}}}""", text, re.M):
        raise _too_deep()
    try:
        return tomllib.loads(text)
    except ValueError as error:
        raise _malformed("TOML", error) from None


def _parse_yaml(text: str) -> Any:
    import yaml

    try:
        return _YamlBuilder(yaml.parse(text, getattr(yaml, "CBaseLoader", yaml.BaseLoader))).document()
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else "?"
        cure = "indent with spaces, and put quotes around an address like '[::1]:2222'"
        raise _malformed("YAML", f"line {line}: {error.problem}", cure) from None
    except yaml.YAMLError as error:
        raise _malformed("YAML", error) from None


class _YamlBuilder:
    """Builds a document from the parser's events, so that limits hold before anything is expanded.

    Keys and numbers stay strings: YAML's own typing would make the job `no` a boolean and the task `010` an eight.
    """

    def __init__(self, events: Iterator[Any]) -> None:
        self._events = events
        self._anchors: dict[str, tuple[Any, int]] = {}
        self._values = 0

    def document(self) -> Any:
        starts = (event for event in self._events if type(event).__name__ == "DocumentStartEvent")
        documents = [document for _ in starts if (document := self._value(next(self._events), 0)) is not None]
        if len(documents) > 1:
            raise InvalidArgumentError("holds several YAML documents; keep only the one that describes the cluster")
        return documents[0] if documents else None

    def _value(self, event: Any, depth: int) -> Any:
        if depth > MAX_DEPTH:
            raise _too_deep()
        kind, before = type(event).__name__, self._values
        if kind == "AliasEvent":
            if event.anchor not in self._anchors:
                raise _malformed("YAML", f"line {event.start_mark.line + 1}: *{event.anchor} names no finished anchor")
            value, size = self._anchors[event.anchor]
            self._count(size)
            return value
        self._count(1)
        if kind == "ScalarEvent":
            value = event.value if event.style else _YAML_WORDS.get(event.value.lower(), event.value)
        elif kind == "SequenceStartEvent":
            value = [self._value(item, depth + 1) for item in self._children()]
        else:
            value = self._mapping(depth)
        if event.anchor:
            self._anchors[event.anchor] = value, self._values - before
        return value

    def _mapping(self, depth: int) -> dict[str, Any]:
        own = _unique_keys((self._key(key), self._value(next(self._events), depth + 1)) for key in self._children())
        bases = own.pop("<<", [])
        for base in bases if isinstance(bases, list) else [bases]:
            if not isinstance(base, dict):
                raise _malformed("YAML", "'<<' merges something that is not a mapping")
            own.update({key: value for key, value in base.items() if key not in own})
        return own

    def _key(self, event: Any) -> str:
        if type(event).__name__ != "ScalarEvent":
            cure = "put quotes around an address like '[::1]:2222'"
            raise _malformed("YAML", f"line {event.start_mark.line + 1}: a key is not plain text", cure)
        return str(event.value)

    def _children(self) -> Iterator[Any]:
        while not type(event := next(self._events)).__name__.endswith("EndEvent"):
            yield event

    def _count(self, values: int) -> None:
        self._values += values
        if self._values > MAX_YAML_VALUES:
            raise InvalidArgumentError(f"expands to over {MAX_YAML_VALUES:,} values; use fewer YAML aliases")


def _parse_binary(data: bytes) -> Any:
    """None if `data` is neither a ServerDef nor a ClusterDef."""
    from google.protobuf import json_format, message

    from farside_protos.server_def_pb2 import ClusterDef, ServerDef

    # Either message may parse as the other. But a ServerDef read as a ClusterDef has no tasks, so that is tried first.
    with contextlib.suppress(message.DecodeError, UnicodeDecodeError):
        cluster = ClusterDef.FromString(data)
        if any(job.tasks for job in cluster.job):
            return json_format.MessageToDict(cluster)
    with contextlib.suppress(message.DecodeError, UnicodeDecodeError):
        if (server := ServerDef.FromString(data)).HasField("cluster"):
            return json_format.MessageToDict(server, preserving_proto_field_name=True)
    return None


def _parse_text_proto(text: str) -> Any:
    from google.protobuf import json_format, text_format

    from farside_protos.server_def_pb2 import ServerDef

    strict_part, task_entries = _without_session_config(text)
    parsed = ServerDef()
    target = parsed.cluster if re.match(r"(?:\s|#.*)*+job\b", text) else parsed
    try:
        text_format.Parse(strict_part, type(target)())
        text_format.Parse(text, target, allow_unknown_field=True)
    except (text_format.ParseError, ValueError) as error:
        problem = re.sub(r"^(\d+):(\d+) :", r"line \1, column \2:", str(error))
        raise _malformed(f"{target.DESCRIPTOR.name} text", problem, "correct the spelling or syntax there") from None
    kept = sum(len(job.tasks) for job in parsed.cluster.job)
    if task_entries > kept + sum(len(job.tasks) for job in parsed.cluster_device_filters.jobs):
        raise InvalidArgumentError("two `tasks` of one job have the same key (none means 0); give each its own `key`")
    return {"cluster": {}, **json_format.MessageToDict(parsed, preserving_proto_field_name=True)}


def _without_session_config(text: str) -> tuple[str, int]:
    """The text with the session config's body blanked, and the number of `tasks` entries in the rest.

    That body is the one place where unknown fields are expected; anywhere else one is a misspelling.
    """
    pieces: list[str] = []
    depth = copied = task_entries = 0
    in_config = False
    for match in _PROTO_TOKEN.finditer(text):
        token = match.group()
        if token in ("{", "<"):
            depth += 1
            if depth > MAX_DEPTH:
                raise _too_deep()
            if in_config and depth == 1:
                pieces.append(text[copied : match.end()])
                copied = match.end()
        elif token in ("}", ">"):
            depth -= 1
            if in_config and depth == 0:
                pieces.append(re.sub(r"[^\n]", " ", text[copied : match.start()]))
                copied, in_config = match.start(), False
        elif token == "default_session_config" and depth == 0:
            in_config = True
        elif token == "tasks" and not in_config:
            task_entries += 1
    return "".join(pieces) + text[copied:], task_entries
