"""The README's chart: panels of bars for the figures between machines, and then for those on one host."""

from __future__ import annotations

from pathlib import Path

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.transforms import Bbox

from benchmarks.runner.catalog import PEERS, system_of
from benchmarks.runner.comparisons import BETWEEN_MACHINES, ONE_HOST, Row, path_of
from benchmarks.runner.report import number
from benchmarks.runner.results import Results

# The title of each section, a line to go under it, and its rows.
_SECTIONS = (
    (
        "Between machines",
        "Every system is held to TCP, and Farside uses its data port. Measured over loopback, with no real network.",
        [row for row in BETWEEN_MACHINES if row.ours == "farside-tcp"],
    ),
    (
        "On one host",
        "Every system takes its default path, which is named in brackets.",
        [row for row in ONE_HOST if row.figure not in ("up", "down")],
    ),
)
_OURS, _THEIRS, _INK, _FAINT = "#2563eb", "#b6bdc8", "#1f2937", "#6b7280"
# The salt makes the file the same for the same results.
_STYLE = {"font.size": 9, "text.color": _INK, "ytick.labelcolor": _INK, "svg.hashsalt": "farside"}
# In inches.
_WIDTH, _MARGIN, _LABELS, _BAR, _PANEL_HEADING, _SECTION_HEADING = 9.0, 0.15, 2.4, 0.2, 0.55, 0.7


def draw(results: Results, path: Path) -> None:
    with matplotlib.rc_context(_STYLE):
        page = _Page(results)
        for title, caption, rows in _SECTIONS:
            if measured := [row for row in rows if _bars(row, results)]:
                page.add_section(title, caption, measured)
        if not page.figure.axes:
            raise ValueError("these results hold no row of the peers' table")
        path.parent.mkdir(parents=True, exist_ok=True)
        page.save(path)


def _bars(row: Row, results: Results) -> dict[str, float]:
    return {peer: value for peer, value in row.values(results).items() if peer != "numpy"}  # it is not remote


def _label(row: Row, peer: str) -> str:
    name = "torch Gloo" if (peer, row.figure) == ("torch", "all_reduce") else PEERS[system_of(peer)]
    path = path_of(peer, row.figure)
    return f"{name} ({path})" if path and row in ONE_HOST else name


class _Page:
    """Laid out downwards from zero, in inches, so that every bar is as thick as every other."""

    def __init__(self, results: Results) -> None:
        self.figure = Figure(figsize=(1, 1), facecolor="white")  # so that a share of the figure is an inch
        self._results = results
        self._top = 0.0

    def add_section(self, title: str, caption: str, rows: list[Row]) -> None:
        self._top -= _SECTION_HEADING
        self.figure.text(_MARGIN, self._top + 0.22, title, fontweight="bold", fontsize=14)
        self.figure.text(_MARGIN, self._top + 0.02, caption, color=_FAINT)
        for index in range(0, len(rows), 2):
            self._top -= _PANEL_HEADING
            pair = enumerate(rows[index : index + 2])
            self._top -= max(self._add_panel(row, _MARGIN + column * _WIDTH / 2) for column, row in pair)

    def save(self, path: Path) -> None:
        box = Bbox.from_extents(0, self._top - _MARGIN, _WIDTH, -_MARGIN)
        metadata = {"Date": None, "Creator": None} if path.suffix == ".svg" else None
        self.figure.savefig(path, bbox_inches=box, metadata=metadata)

    def _add_panel(self, row: Row, left: float) -> float:
        """Give the panel's height."""
        values = _bars(row, self._results)
        better = "lower" if row.lower_is_better else "higher"
        self.figure.text(left, self._top + 0.22, row.title, fontweight="bold", fontsize=10)
        self.figure.text(left, self._top + 0.06, f"{row.unit(self._results)}, {better} is better", color=_FAINT)
        height, width = _BAR * len(values), _WIDTH / 2 - _LABELS - 2 * _MARGIN
        _draw_bars(self.figure.add_axes((left + _LABELS, self._top - height, width, height)), row, values)
        return height


def _draw_bars(axes: Axes, row: Row, values: dict[str, float]) -> None:
    peers = sorted(values, key=values.__getitem__, reverse=not row.lower_is_better)
    bars = axes.barh(
        [_label(row, peer) for peer in peers],
        [values[peer] for peer in peers],
        height=0.7,
        color=[_OURS if peer == row.ours else _THEIRS for peer in peers],
    )
    axes.bar_label(bars, [number(values[peer]) for peer in peers], padding=3)
    axes.set(xlim=(0, 1.3 * max(values.values())), ylim=(len(peers) - 0.5, -0.5), xticks=[])
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)
