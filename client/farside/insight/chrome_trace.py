"""A profile in Chrome's trace event format: a process for each task, and a track for each device."""

from __future__ import annotations

import gzip
import json
import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from farside.core.errors import translate
from farside.insight.spans import CLIENT, Span


def write_trace(path: str | os.PathLike[str], spans: Sequence[Span], began: float, notes: Sequence[str]) -> None:
    name = os.path.expanduser(os.fsdecode(path))
    try:
        os.makedirs(os.path.dirname(name) or os.curdir, exist_ok=True)
        with (gzip.open if name.endswith(".gz") else open)(name, "wt", encoding="ascii") as file:
            file.write(f'{{"displayTimeUnit": "ms", "otherData": {json.dumps({"notes": notes})}, "traceEvents": [')
            for number, event in enumerate(_events(spans, min([began, *(span.start for span in spans)]))):
                file.write(("," if number else "") + "\n" + json.dumps(event))
            file.write("\n]}\n")
    except OSError as error:
        raise type(translate(error))(f"cannot save the profile as {name}: {error.strerror}") from None


def _natural(name: str) -> list[str]:
    return [part.zfill(20) if part.isdigit() else part for part in re.split(r"([0-9]+)", name)]


def _events(spans: Sequence[Span], origin: float) -> Iterator[dict[str, Any]]:
    owners: dict[str, dict[str, list[Span]]] = defaultdict(lambda: defaultdict(list))
    for span in spans:
        owners[span.owner][span.track].append(span)
    tid = len(owners)  # viewers treat a thread whose id is a process's as its main one
    for pid, owner in enumerate(sorted(owners, key=lambda name: (name != CLIENT, _natural(name))), 1):
        # Perfetto takes a name that starts with a slash for a path, and shows only its last part.
        yield {"ph": "M", "name": "process_name", "pid": pid, "args": {"name": owner.removeprefix("/")}}
        yield {"ph": "M", "name": "process_sort_index", "pid": pid, "args": {"sort_index": pid}}
        for track in sorted(owners[owner], key=lambda name: ("/device:" not in name, _natural(name))):
            for number, row in enumerate(_rows(owners[owner][track]), 1):
                tid += 1
                name = track if number == 1 else f"{track} ({number})"
                yield {"ph": "M", "name": "thread_name", "pid": pid, "tid": tid, "args": {"name": name}}
                for span in row:
                    yield {"ph": "X", "pid": pid, "tid": tid, **_slice(span, origin)}


def _slice(span: Span, origin: float) -> dict[str, Any]:
    start, end = round((span.start - origin) * 1e9), round((span.end - origin) * 1e9)
    args = {
        "shapes": span.shapes,
        "output_shapes": span.outputs,
        "call_site": span.call_site,
        "device": "/device:" in span.track and span.track,
        "bytes": span.nbytes,
        "failed": span.failed,
        "fused_group": span.group,
    }
    shown = {name: value for name, value in args.items() if value}
    return {"name": span.name, "cat": span.kind, "ts": start / 1000, "dur": (end - start) / 1000, "args": shown}


def _rows(spans: list[Span]) -> list[list[Span]]:
    """Viewers lose spans that overlap on a track, as those of two executors can, so these get further rows."""
    rows: list[list[Span]] = []
    for span in sorted(spans, key=lambda span: span.start):
        for row in rows:
            if row[-1].end <= span.start:
                row.append(span)
                break
        else:
            rows.append([span])
    return rows
