"""The table of `farside status`."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence

from rich import box
from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.table import Table
from rich.text import Text

from farside.core.units import format_bytes
from farside.insight.observer import Report, State
from farside.transport.grpc.calls import GRPC

_STYLES = {State.UP: "green", State.BUSY: "yellow", State.DRAINING: "yellow", State.REFUSED: "red", State.DOWN: "red"}
_WORDS = ("Task", "Address", "State", "Version", "Devices")
_NUMBERS = ("Clients", "Tensors", "Memory", "Queue")
_RATES = ("Ops/s", "Bytes/s")
_PATH = "Path"
_UNLIMITED = 10_000


def show(rounds: Iterator[list[Report]], watch: bool) -> list[Report]:
    """Print each round, in place of the one before on a terminal. Gives the last."""
    console = Console()
    if not console.is_terminal:
        console = Console(width=_UNLIMITED)  # so that a task stays on one line, for grep
    if watch and console.is_interactive:
        with Live(console=console, auto_refresh=False) as live:
            for reports in rounds:
                live.update(render(reports, watch, console), refresh=True)
    else:
        for reports in rounds:
            console.print(render(reports, watch, console), *[""] * watch)
    return reports


def render(reports: Sequence[Report], rates: bool, console: Console) -> RenderableType:
    headings = [*_WORDS, *_NUMBERS, *(_RATES if rates else ())]
    rows = [[*_cells(report)[: len(headings)], _plain(report.path or "-")] for report in reports]
    headings.append(_PATH)
    table = _table(headings, rows, stacked=False)
    if console.measure(table, options=console.options.update_width(_UNLIMITED)).maximum > console.width:
        table = _table(headings, rows, stacked=True)
    reasons = [
        Text.assemble(_plain(f"{report.task}: ", _STYLES[report.state]), _plain(report.reason))
        for report in reports
        if report.reason
    ]
    return Group(table, *reasons, *_slower_paths(reports))


def _slower_paths(reports: Sequence[Report]) -> list[Text]:
    """A line for each reason why the tasks are not on a faster path from here, and for each connection on gRPC."""
    ends: dict[tuple[bool, str, str], list[str]] = {}
    for report in reports:
        if report.path and report.path_reason:
            ends.setdefault((True, report.path, report.path_reason), []).append(f"here to {report.task}")
        for connection in report.connections or ():
            if connection.path == GRPC:
                reason = connection.reason or "the client has not said why, as one of the first release never does"
                other = connection.to.replace("/replica:0", "")
                pair = f"{report.task} to {other}" if other.startswith("/") else f"{other} to {report.task}"
                ends.setdefault((False, GRPC, reason), []).append(pair)
    return [
        _plain(f"{path} from {first}{f' and {len(rest)} more' if rest else ''}: {reason}", "dim")
        for (_, path, reason), (first, *rest) in ends.items()
    ]


def _table(headings: list[str], rows: list[list[Text]], *, stacked: bool) -> Table:
    """For a narrow terminal, `stacked` gives each task two lines."""
    columns = [[0, 1], [2, 3], [4, 5], [6, 7], [8, -1], [9, 10]] if stacked else [[n] for n in range(len(headings))]
    columns = [column for column in columns if column[-1] < len(headings)]
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for column in columns:
        title = "\n".join(headings[n] for n in column)
        words = headings[column[0]] in (*_WORDS, _PATH)
        table.add_column(title, justify="left" if words else "right", overflow="fold")
    for row in rows:
        table.add_row(*(Text("\n").join(row[n] for n in column) for column in columns))
    return table


def _plain(text: str, style: str = "") -> Text:
    """What a worker or a file says is neither markup nor a terminal's escape."""
    return Text("".join(character if character.isprintable() else " " for character in text), style)


def _number(value: float | None) -> Text:
    return Text("-" if value is None else f"{value:,.0f}")


def _cells(report: Report) -> list[Text]:
    kinds = Counter(device.partition(":")[0] for device in report.devices or ())
    memory = Text("-")
    if report.live_bytes is not None and report.memory_limit:
        full = report.live_bytes >= 0.9 * report.memory_limit
        memory = Text(f"{format_bytes(report.live_bytes)} / {format_bytes(report.memory_limit)}", "red" * full)
    return [
        _plain(report.task),
        _plain(report.address),
        Text(report.state, _STYLES[report.state]),
        _plain(report.version or "-"),
        _plain(", ".join(f"{count} {kind}" for kind, count in kinds.items()) or "-"),
        _number(report.clients),
        _number(report.live_tensors),
        memory,
        _number(report.queue_depth),
        _number(report.ops_per_second),
        Text("-" if report.bytes_per_second is None else format_bytes(round(report.bytes_per_second))),
    ]
