"""The mesh's table, and the programs and tuned kernels behind it. Nothing here is timed."""

import numpy as np
import pytest

from benchmarks import programs
from benchmarks.job import Figure, Job
from benchmarks.programs import blocks
from benchmarks.runner.catalog import WORKLOADS
from benchmarks.runner.comparisons import PROGRAMS
from benchmarks.runner.report import report
from benchmarks.runner.results import Outcome, Results

JOB = Job("numpy", quick=True, soak_seconds=0, seed=0)


def table_of(name, **samples):
    figures = {peer: Figure(name, "ms", values, lowest=True) for peer, values in samples.items()}
    outcomes = [Outcome(name, peer, [figure], 1, None) for peer, figure in figures.items()]
    return report(Results("a machine", False, outcomes), markdown=True)


@pytest.mark.parametrize(("ours", "ending"), [(11, "1.1x | 0.55x | 1.15x peer | yes |"), (12, "1.15x peer | NO |")])
def test_the_best_time_is_set_against_the_best_distributed_peer(ours, ending):
    assert ending in table_of("jacobi", farside=[50, ours, 60], numpy=[20], dask=[30], heat=[10])


def test_the_sort_is_held_to_numpy_too_and_has_no_time_for_dask():
    text = table_of("sort", farside=[30], numpy=[10], heat=[60])
    assert "| 30 | 10 |  | 60 | 0.5x | 3x | 1.15x peer, 2x NumPy | NO |" in text


def test_small_ops_must_be_five_times_faster():
    assert "| 0.2x peer | NO |" in table_of("small_ops", farside=[1], numpy=[1], dask=[90], heat=[4])


def test_no_target_is_reached_while_a_peer_is_missing():
    assert "| not all were run |" in table_of("jacobi", farside=[1], numpy=[20], dask=[30])


@pytest.mark.parametrize("row", PROGRAMS, ids=lambda row: row.figure)
def test_every_row_has_a_workload_that_gives_its_figure(row):
    assert set(WORKLOADS[row.figure.replace("_", "-")].peers) == {"farside", "numpy", *row.peers}
    problem = programs.pose(row.figure, JOB)
    figure = programs.measure(JOB, problem, {"plain": lambda: problem.solve(np, *problem.arrays)}, np.asarray)
    assert figure.name == row.figure


@pytest.mark.parametrize("name", ["jacobi", "conjugate_gradients", "logistic", "k_means", "small_ops"])
def test_a_form_that_skips_a_step_fails(name):
    problem = programs.pose(name, JOB)
    forms = {"short": lambda: problem.program(np, *problem.arrays, problem.counts[0] - 1)}
    with pytest.raises(AssertionError, match="wrong value"):
        programs.measure(JOB, problem, forms, np.asarray)


@pytest.mark.parametrize("rows", [1, 7, 100])
def test_sweeps_in_strips_equal_plain_sweeps(rows):
    grid = np.random.default_rng(0).random((30, 9))
    np.testing.assert_array_equal(blocks.sweeps(np, rows, 4, grid), programs.jacobi(np, grid, 4))


def mesh_report(times):
    """`times` has each peer's time for each program."""
    outcomes = [
        Outcome(name, peer, [Figure(name, "ms", [time])], 1, None)
        for name, peers in times.items()
        for peer, time in peers.items()
    ]
    return report(Results("a machine", False, outcomes), markdown=True)


@pytest.mark.parametrize(("jacobi", "ending"), [(64, "| 2x | 1.6x | yes |"), (1, "| 1x | 1.6x | NO |")])
def test_the_mean_lead_is_geometric_and_leaves_out_the_sort_and_the_adds(jacobi, ending):
    times = {row.figure: {"farside": 1, "numpy": 0.1, "dask": 99, "heat": 1} for row in PROGRAMS}
    times["jacobi"] |= {"dask": jacobi, "heat": 99}
    times["sort"]["heat"] = times["small_ops"]["heat"] = 50
    assert f"| 6 of 6 {ending}" in mesh_report(times)


@pytest.mark.parametrize(("missing", "count"), [("heat", 6), ("farside", 5)])
def test_the_mean_lead_has_no_verdict_while_a_job_is_missing(missing, count):
    times = {row.figure: {"farside": 1, "dask": 2, "heat": 2} for row in PROGRAMS}
    del times["k_means"][missing]
    assert f"| {count} of 6 | 2x | 1.6x | not all were run |" in mesh_report(times)
