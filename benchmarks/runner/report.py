"""Results as tables, for a terminal or as Markdown."""

from __future__ import annotations

import statistics
from collections.abc import Iterator
from dataclasses import dataclass

from benchmarks.job import Figure
from benchmarks.runner.catalog import PEERS, system_of
from benchmarks.runner.comparisons import (
    AVERAGED,
    BETWEEN_MACHINES,
    KEPT_WITH_DELAY,
    MEAN_LEAD,
    ONE_HOST,
    OWN,
    PROGRAMS,
    PYTORCH,
    ROWS,
    Program,
    Row,
    path_of,
)
from benchmarks.runner.results import Results

_COMPARED = {row.figure for row in (*ROWS, *PROGRAMS)}


@dataclass(frozen=True)
class Table:
    title: str
    header: list[str]
    rows: list[list[str]]

    def markdown(self) -> str:
        lines = [f"| {' | '.join(cells)} |" for cells in (self.header, *self.rows)]
        return "\n".join([f"### {self.title}", "", lines[0], "|---" * len(self.header) + "|", *lines[1:]])

    def text(self) -> str:
        widths = [max(map(len, column)) for column in zip(self.header, *self.rows, strict=True)]
        rule = ["-" * min(width, 40) for width in widths]
        lines = ["  ".join(map(str.ljust, cells, widths)).rstrip() for cells in (self.header, rule, *self.rows)]
        return "\n".join([self.title, "", *lines])


def number(value: float) -> str:
    """Three significant digits, but whole numbers in full."""
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def report(results: Results, markdown: bool) -> str:
    tables = [
        _peers("Between machines: every peer over TCP, on loopback", BETWEEN_MACHINES, results),
        _peers("On one host: every peer on its default path", ONE_HOST, results),
        _peers("Your own data and code, on two single-threaded workers", OWN, results),
        _peers("PyTorch, with a worker on the CPU of the same host", PYTORCH, results),
        _kept(results),
        _leads(results),
        _programs(results),
        _mean_lead(results),
        _alone(results),
        _forms(results),
        _failures(results),
    ]
    parts = [table.markdown() if markdown else table.text() for table in tables if table.rows]
    warning = ["A quick run: sizes are cut and nothing is repeated, so it shows only that the workloads work."]
    return "\n\n".join([results.setting, *parts, *(warning if results.quick else [])])


def _peers(title: str, rows: tuple[Row, ...], results: Results) -> Table:
    measured = {
        row: {system_of(peer): _cell(row, peer, value) for peer, value in row.values(results).items()} for row in rows
    }
    columns = [peer for peer in PEERS if any(peer in cells for cells in measured.values())]
    lines = [
        [f"{row.title}, {row.unit(results)}", *(cells.get(peer, "") for peer in columns)]
        for row, cells in measured.items()
        if cells
    ]
    return Table(title, ["Workload", *(PEERS[peer] for peer in columns)], lines)


def _cell(row: Row, peer: str, value: float) -> str:
    path = path_of(peer, row.figure)
    return f"{number(value)} ({path})" if path and row in ONE_HOST else number(value)


def _kept(results: Results) -> Table:
    direct, delayed = (row.values(results) for row in PYTORCH[-2:])
    rows = []
    for peer in [peer for peer in delayed if peer in direct]:
        kept = 100 * delayed[peer] / direct[peer]
        target = [f"{KEPT_WITH_DELAY}%", _verdict(kept >= KEPT_WITH_DELAY)] if peer == PYTORCH[0].ours else ["", ""]
        rows.append([PEERS[peer], f"{number(kept)}%", *target])
    return Table("PyTorch: the rate of training that is kept with delay", ["Peer", "Kept", "Target", "Reached"], rows)


def _leads(results: Results) -> Table:
    rows = []
    for row in ROWS:
        for goal in row.goals:
            if lead := row.lead(results, goal):
                peer, times = lead
                complete = len(results.medians(row.figure, goal.peers)) == len(goal.peers)
                against = PEERS[peer] + (
                    "" if len(goal.peers) == 1 else ", the best" + " of those run" * (not complete)
                )
                paths = dict.fromkeys(path_of(each, row.figure) or "" for each in (row.ours, peer))
                target = ["", ""] if goal.times is None else [f"{number(goal.times)}x", _verdict(times >= goal.times)]
                rows.append([row.title, " against ".join(paths), against, f"{number(times)}x", *target])
    return Table("Farside's lead", ["Workload", "Path", "Against", "Lead", "Target", "Reached"], rows)


def _programs(results: Results) -> Table:
    columns, rows = ("farside", "numpy", "dask", "heat"), []
    for program in PROGRAMS:
        if times := results.medians(program.figure, columns):
            cells = [number(times[peer]) if peer in times else "" for peer in columns]
            rows.append([program.title, *cells, *_judged(program, times)])
    header = ["Program", *(PEERS[peer] for peer in columns), "Over the best peer", "Over NumPy", "At most", "Reached"]
    return Table("The mesh: ms on two single-threaded workers, and Farside's time over the others'", header, rows)


def _judged(program: Program, times: dict[str, float]) -> list[str]:
    """Farside's two ratios, their bounds and a verdict, which is not "yes" while a system is missing."""
    ratios, bounds, missed = [], [], False
    complete = "farside" in times
    for peers, bound, whose in ((program.peers, program.over_peer, "peer"), (("numpy",), program.over_numpy, "NumPy")):
        theirs = [times[peer] for peer in peers if peer in times]
        ratio = times["farside"] / min(theirs) if theirs and "farside" in times else None
        ratios.append("" if ratio is None else f"{number(ratio)}x")
        if bound is not None:
            bounds.append(f"{number(bound)}x {whose}")
            missed |= ratio is not None and ratio > bound
            complete &= len(theirs) == len(peers)
    return [*ratios, ", ".join(bounds), _verdict(not missed) if missed or complete else "not all were run"]


def _mean_lead(results: Results) -> Table:
    leads, complete = [], True
    for program in AVERAGED:
        ours, theirs = results.figure("farside", program.figure), results.medians(program.figure, program.peers)
        if ours and theirs:
            leads.append(min(theirs.values()) / ours.value)
        complete &= ours is not None and len(theirs) == len(program.peers)
    rows = []
    if leads:
        mean = statistics.geometric_mean(leads)
        verdict = _verdict(mean >= MEAN_LEAD) if complete else "not all were run"
        rows.append([f"{len(leads)} of {len(AVERAGED)}", f"{number(mean)}x", f"{number(MEAN_LEAD)}x", verdict])
    title = "The mesh: Farside's lead over the best distributed peer, on the large programs other than the sort"
    return Table(title, ["Programs", "Geometric mean", "Target", "Reached"], rows)


def _alone(results: Results) -> Table:
    rows = [
        [_name(peer, figure), _with_range(figure), *_bound(figure), figure.note]
        for peer, figure in _figures(results)
        if figure.name not in _COMPARED or _bound(figure)[0]
    ]
    return Table("Farside alone", ["Measure", "Figure", "Target", "Reached", "Detail"], rows)


def _with_range(figure: Figure) -> str:
    shown = f"{number(figure.value)} {figure.unit}".replace(" x", "x")
    low, high = min(figure.samples), max(figure.samples)
    return shown if low == high else f"{shown} ({number(low)} to {number(high)})"


def _forms(results: Results) -> Table:
    rows = [
        [f.name, PEERS[peer], f"{number(min(f.samples))} to {number(max(f.samples))} {f.unit}", f.note]
        for peer, f in _figures(results)
        if f.name in _COMPARED and f.note
    ]
    return Table("The forms that were fastest", ["Workload", "Peer", "Range", "Form"], rows)


def _failures(results: Results) -> Table:
    rows = [[outcome.workload, PEERS[outcome.peer], outcome.failure or ""] for outcome in results.failed]
    return Table("Jobs that failed", ["Workload", "Peer", "Failure"], rows)


def _figures(results: Results) -> Iterator[tuple[str, Figure]]:
    return ((outcome.peer, figure) for outcome in results.outcomes for figure in outcome.figures)


def _name(peer: str, figure: Figure) -> str:
    name = figure.name.capitalize() if figure.name in _COMPARED else figure.name
    return name + (PEERS[peer].removeprefix("Farside") if peer.startswith("farside") else f", {PEERS[peer]}")


def _bound(figure: Figure) -> list[str]:
    low, high = figure.at_least, figure.at_most
    words = [f"{side} {number(bound)}" for side, bound in (("at least", low), ("at most", high)) if bound is not None]
    within = (low is None or figure.value >= low) and (high is None or figure.value <= high)
    return [", ".join(words), _verdict(within)] if words else ["", ""]


def _verdict(reached: bool) -> str:
    return "yes" if reached else "NO"
