"""The README's chart: a panel of bars for each row of the peers' table."""

from __future__ import annotations

from pathlib import Path

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks.runner.catalog import PEERS
from benchmarks.runner.comparisons import ROWS, Row
from benchmarks.runner.report import number
from benchmarks.runner.results import Results

_FIGURES = ("chain", "round trip", "eager", "traced", "across", "start", "idle worker")
_OURS, _THEIRS, _INK = "#2563eb", "#b6bdc8", "#1f2937"
# The salt makes the file the same for the same results.
_STYLE = {"font.size": 9, "text.color": _INK, "ytick.labelcolor": _INK, "svg.hashsalt": "farside"}


def draw(results: Results, path: Path) -> None:
    rows = [row for row in ROWS if row.figure in _FIGURES and _bars(row, results)]
    if not rows:
        raise ValueError("these results hold no row of the peers' table")
    pairs = [rows[index : index + 2] for index in range(0, len(rows), 2)]
    heights = [max(len(_bars(row, results)) for row in pair) for pair in pairs]
    with matplotlib.rc_context(_STYLE):
        figure = Figure(figsize=(9, 0.6 * len(pairs) + 0.22 * sum(heights)), facecolor="white")
        figure.set_layout_engine("constrained", h_pad=0.1, w_pad=0.15)
        grid = figure.add_gridspec(len(pairs), 2, height_ratios=heights)
        for index, row in enumerate(rows):
            _panel(figure.add_subplot(grid[index]), row, results, heights[index // 2])
        path.parent.mkdir(parents=True, exist_ok=True)
        figure.savefig(path, metadata={"Date": None, "Creator": None} if path.suffix == ".svg" else None)


def _bars(row: Row, results: Results) -> dict[str, float]:
    return {peer: value for peer, value in row.values(results).items() if peer != "numpy"}  # it is not remote


def _panel(axes: Axes, row: Row, results: Results, height: int) -> None:
    values = _bars(row, results)
    peers = sorted(values, key=values.__getitem__, reverse=not row.lower_is_better)
    bars = axes.barh(
        [PEERS[peer.partition("-")[0]] for peer in peers],
        [values[peer] for peer in peers],
        height=0.7,
        color=[_OURS if peer == row.ours else _THEIRS for peer in peers],
    )
    axes.bar_label(bars, [number(values[peer]) for peer in peers], padding=3)
    better = "lower" if row.lower_is_better else "higher"
    axes.set_title(f"{row.title}\n", loc="left", fontweight="bold", fontsize=10, pad=2)
    axes.text(0, 1.02, f"{row.unit(results)}, {better} is better", transform=axes.transAxes, color="#6b7280")
    axes.set(xlim=(0, 1.2 * max(values.values())), ylim=(height - 0.4, -0.6), xticks=[])
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)
