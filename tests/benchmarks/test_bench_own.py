"""The group `own` on real workers: its targets and checks, and not its figures."""

import numpy as np
import pytest

import farside as far
from benchmarks.job import Figure, Job
from benchmarks.runner.report import report
from benchmarks.runner.results import Outcome, Results
from benchmarks.tools.timing import quickest
from benchmarks.workloads import no_copy, tasks

JOB = Job("farside", quick=True, soak_seconds=0, seed=0)


@pytest.mark.parametrize(
    ("figure", "verdict"), [("zarr", "Dask | 1.5x | 1x | yes"), ("mapped tasks", "Ray, the best | 0.5x | 1x | NO")]
)
def test_a_time_is_held_to_the_fastest_of_its_peers(figure, verdict):
    times = {"farside": 2, "ray": 1, "dask": 3}
    outcomes = [Outcome("w", peer, [Figure(figure, "ms", [time])], 1, None) for peer, time in times.items()]
    assert f"| {verdict} |" in report(Results("", False, outcomes), markdown=True)


def test_the_quickest_form_is_measured_afresh():
    figure = quickest(JOB, "work", {"slow": lambda: 3, "quick": iter([4, 1, 2]).__next__})
    assert (figure.samples, figure.note) == ([2000], "quick (also tried: slow 3,000 ms)")


def test_every_form_of_the_pool_is_checked(context):
    from benchmarks.own_code import on_farside  # which imports joblib

    with far.Pool() as pool:
        peer = on_farside.tasks_on(pool)
        for form in (*peer.mapped.values(), *peer.submitted.values(), *peer.one_by_one.values()):
            tasks.checked_time(peer, form, 5)
    with pytest.raises(AssertionError, match="wrong value"):
        tasks.checked_time(peer, list, 5)


@pytest.mark.thorough
def test_a_zarr_load_is_checked_and_has_its_targets(tmp_path):
    from benchmarks.workloads import zarr_load

    expected = zarr_load.write(path := tmp_path / "a.zarr", 2048, seed=0)
    assert [figure.at_most for figure in zarr_load.on_farside(JOB, path, expected)] == [None, 1.3, 1000]
    expected[-1, -1] += 1
    with pytest.raises(AssertionError, match="wrong value"):
        list(zarr_load.on_farside(JOB, path, expected))


@pytest.mark.thorough
@pytest.mark.parametrize("copies", [False, True])
def test_a_copy_on_the_worker_misses_the_target(monkeypatch, copies):
    _, infer = no_copy.CASES["its sum"]
    monkeypatch.setitem(no_copy.CASES, "its sum", (lambda x: np.array(x, copy=copies).sum(), infer))
    growth, traffic = no_copy.cost(JOB, "its sum")
    assert (growth.value > growth.at_most, traffic.value > traffic.at_most) == (copies, False)


@pytest.mark.thorough
def test_a_search_that_stays_on_the_client_fails():
    from benchmarks.workloads import grid_search

    assert [figure.at_least for figure in grid_search.grid_search(JOB)] == [1.7, None]
    with pytest.raises(AssertionError, match="ran in the processes"):
        grid_search.searcher(JOB)("threading", 2)
