"""A profile as tables of plain text."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence

from farside.core.units import format_bytes, format_seconds
from farside.insight.spans import Kind, Span, format_shapes

_NUMBERS = {"Ops", "Count", "Total", "Mean", "Bytes", "Busy", "Share"}
_MAX_SHAPES_WIDTH = 48


class _Text(str):
    """Shows as itself at a prompt and in a notebook, not in quotes."""

    def __repr__(self) -> str:
        return str(self)


def summarize(spans: Sequence[Span], seconds: float, notes: Sequence[str], limit: int | None) -> str:
    ops, transfers, waits = ([span for span in spans if span.kind is kind] for kind in Kind)

    def share(time: float) -> str:
        return f"{time / seconds:.0%}" if seconds else ""

    def device_row(group: list[Span]) -> list[str]:
        busy = _covered(group)
        return [_short(group[0].track), f"{len(group):,}", format_seconds(busy), share(busy)]

    def op_row(group: list[Span]) -> list[str]:
        mean = format_seconds(_total(group) / len(group))
        return [_name(group), _short(group[0].track), *_amounts(group), mean, _shapes(group), _line(group)]

    def fused_row(group: list[Span]) -> list[str]:
        return [group[0].name, _short(group[0].track), *_amounts(group), _line(group)]

    def transfer_row(group: list[Span]) -> list[str]:
        nbytes = sum(span.nbytes for span in group)
        size = format_bytes(nbytes) if nbytes else ""
        return [_short(_name(group)), _short(group[0].owner), *_amounts(group), size, _shapes(group), _line(group)]

    def wait_row(group: list[Span]) -> list[str]:
        what = _short(group[0].name.removeprefix("wait for "))
        return [what, *_amounts(group), share(_covered(group)), _line(group)]

    title = (
        f"Profile of {format_seconds(seconds)}: {_counted(len(ops), 'op')}, {_counted(len(transfers), 'transfer')}; "
        f"the client was waiting for {format_seconds(_covered(waits))}"
    )
    if not ops and not transfers and not notes:
        notes = ["Nothing ran on a worker. Ops on the client's own device are not recorded."]
    tables = [
        (ops, lambda span: span.track, device_row, ["Device", "Ops", "Busy", "Share"]),
        (ops, _origin, op_row, ["Op", "Device", "Count", "Total", "Mean", "Shapes", "Line"]),
        (_fused(ops), _origin, fused_row, ["Fused", "Device", "Count", "Total", "Lines"]),
        (transfers, _origin, transfer_row, ["Transfer", "Task", "Count", "Total", "Bytes", "Shapes", "Line"]),
        (waits, lambda span: (span.name, span.call_site), wait_row, ["Waiting for", "Count", "Total", "Share", "Line"]),
    ]
    return _Text("\n\n".join(["\n".join([title, *notes]), *(_table(*table, limit) for table in tables if table[0])]))


def _fused(ops: list[Span]) -> list[Span]:
    """One span for each group, whose site has all its lines, as in "main.py:3,4 model.py:17"."""
    groups = defaultdict(list)
    for span in sorted([span for span in ops if span.group], key=lambda span: span.start):
        groups[span.track, span.group].append(span)
    spans = []
    for members in groups.values():
        lines: dict[str, dict[str, None]] = defaultdict(dict)
        for file, _, line in [_line([span]).rpartition(":") for span in members]:
            lines[file][line] = None
        site = " ".join(f"{file}:{','.join(own)}" for file, own in lines.items())
        spans.append(members[0]._replace(name=_counted(len(members), "op"), end=members[-1].end, call_site=site))
    return spans


def _table(
    spans: Iterable[Span],
    key: Callable[[Span], Hashable],
    row: Callable[[list[Span]], list[str]],
    headings: list[str],
    limit: int | None,
) -> str:
    grouped = defaultdict(list)
    for span in spans:
        grouped[key(span)].append(span)
    groups = sorted(grouped.values(), key=lambda group: (not group[0].failed, -_total(group)))
    rows = [headings, *map(row, groups[:limit])]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    aligns = [str.rjust if heading in _NUMBERS else str.ljust for heading in headings]
    lines = [
        "  ".join(align(cell, width) for align, cell, width in zip(aligns, cells, widths, strict=True)).rstrip()
        for cells in rows
    ]
    if rest := groups[len(rows) - 1 :]:
        lines.append(f"and {len(rest):,} more, which took {format_seconds(sum(map(_total, rest)))}; pass limit=None")
    return "\n".join(lines)


def _origin(span: Span) -> Hashable:
    return span.name, span.track, span.call_site, span.failed


def _total(group: Iterable[Span]) -> float:
    return sum(span.end - span.start for span in group)


def _covered(spans: Iterable[Span]) -> float:
    """The time in which at least one of them was going on."""
    total, reached = 0.0, float("-inf")
    for start, end in sorted((span.start, span.end) for span in spans):
        total += max(0.0, end - max(start, reached))
        reached = max(reached, end)
    return total


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def _name(group: list[Span]) -> str:
    return group[0].name + " (failed)" * group[0].failed


def _amounts(group: list[Span]) -> list[str]:
    return [f"{len(group):,}", format_seconds(_total(group))]


def _shapes(group: list[Span]) -> str:
    """Those of the one that took longest."""
    longest = max(group, key=lambda span: span.end - span.start)
    text = format_shapes(longest)
    text = text if len(text) <= _MAX_SHAPES_WIDTH else text[: _MAX_SHAPES_WIDTH - 3] + "..."
    return text + " and others" * any(
        (span.shapes, span.outputs) != (longest.shapes, longest.outputs) for span in group
    )


def _short(name: str) -> str:
    return name.replace("/replica:0/", "/")


def _line(group: list[Span]) -> str:
    site = group[0].call_site or ""
    try:
        return site.removeprefix(os.getcwd() + os.sep)
    except OSError:
        return site
