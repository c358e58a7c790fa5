"""What `Context.memory` gives."""

from __future__ import annotations

import html
from collections.abc import Iterator

from farside.core.units import format_bytes
from farside.runtime.context.state import ContextState
from farside.runtime.execution.holdings import Holding

_HEADINGS = ("Bytes", "Count", "Kind", "Line or name", "Source")
_MOST_ROWS = 20  # that are shown for each worker


class MemoryReport:
    """What holds memory on each worker. `rows` has each worker's in turn, largest first."""

    def __init__(self, context: ContextState, timeout: float | None) -> None:
        deadline = context.lifetime.deadline(timeout)
        workers = context.roster.workers
        up = [worker for worker in workers if not worker.status.outage]
        found = dict(zip(up, context.holdings(up, deadline), strict=True))
        self.rows: list[Holding] = [row for rows in found.values() for row in rows]
        self._tables: list[tuple[str, list[tuple[str, ...]]]] = []
        for worker in workers:
            rows = found.get(worker, [])
            held, limit = format_bytes(sum(row.nbytes for row in rows)), format_bytes(worker.welcome.memory_limit)
            title = f"{worker.task} holds {held} of {limit}" if worker in found else worker.status.outage
            self._tables.append((title or worker.task, list(_cells(rows))))

    def __repr__(self) -> str:
        everything = [_HEADINGS, *[row for _, rows in self._tables for row in rows]]
        widths = [max(map(len, column)) for column in zip(*everything, strict=True)]
        lines = []
        for title, rows in self._tables:
            lines.append(title)
            for row in [_HEADINGS, *rows] if rows else ():
                cells = [f"{x:{'>' if n < 2 else '<'}{widths[n]}}" for n, x in enumerate(row)]
                lines.append("  ".join(["", *cells]).rstrip())
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        def line(tag: str, row: tuple[str, ...]) -> str:
            sides = ["right"] * 2 + ["left"] * 3
            cells = [f'<{tag} style="text-align:{y}">{html.escape(x)}</{tag}>' for x, y in zip(row, sides, strict=True)]
            return f"<tr>{''.join(cells)}</tr>"

        body = [
            f'<tr><th colspan="5" style="text-align:left">{html.escape(title)}</th></tr>'
            + "".join(line("td", row) for row in rows)
            for title, rows in self._tables
        ]
        return f"<table><thead>{line('th', _HEADINGS)}</thead><tbody>{''.join(body)}</tbody></table>"


def _cells(rows: list[Holding]) -> Iterator[tuple[str, ...]]:
    for row in rows[:_MOST_ROWS]:
        where = repr(row.where) if row.kind == "published" else row.where
        yield format_bytes(row.nbytes), f"{row.count:,}" if row.count else "", row.kind, where, row.source
    if rest := rows[_MOST_ROWS:]:
        nbytes, count = sum(row.nbytes for row in rest), sum(row.count for row in rest)
        yield format_bytes(nbytes), f"{count:,}", "", f"{len(rest)} more rows", ""
