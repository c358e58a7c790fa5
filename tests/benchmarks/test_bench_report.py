"""The benchmarks' judgements: ratios, verdicts and checks of values. Nothing here is timed."""

import pytest
from click.testing import CliRunner

from benchmarks import training
from benchmarks.job import Figure
from benchmarks.runner.catalog import WORKLOADS
from benchmarks.runner.cli import main
from benchmarks.runner.environments import ROOT
from benchmarks.runner.report import report
from benchmarks.runner.results import Outcome, Results
from benchmarks.tools.timing import expect


def results_of(name, unit, **samples):
    outcomes = [Outcome(name, peer, [Figure(name, unit, values)], 1, None) for peer, values in samples.items()]
    return Results("a machine", False, outcomes)


def test_a_rate_is_set_against_the_fastest_peer_by_medians():
    results = results_of("chain", "ops/s", farside=[1, 400, 900], tensorflow=[5], torch=[4], ray=[10], dask=[1])
    text = report(results, markdown=True)
    assert "| Ray, the best | 40x | 50x | NO |" in text
    assert "| TensorFlow | 80x | 30x | yes |" in text


def test_a_time_is_better_when_lower_and_absent_peers_are_admitted():
    text = report(results_of("start", "s", farside=[1], ray=[8], dask=[4]), markdown=True)
    assert "| Dask, the best of those run | 4x | 3x | yes |" in text


@pytest.mark.parametrize(("value", "verdict"), [(0.8, "NO"), (1.0, "yes"), (1.2, "NO")])
def test_a_figure_is_held_to_both_of_its_bounds(value, verdict):
    figure = Figure("Bytes", "x", [value], at_least=0.9, at_most=1.1)
    assert f"| {verdict} |" in report(Results("", False, [Outcome("w", "farside", [figure], 1, None)]), markdown=True)


def test_a_later_run_replaces_a_failed_job(tmp_path):
    first = results_of("chain", "ops/s", farside=[600])
    first.outcomes.append(Outcome("chain", "ray", [], 1, "exit status 1"))
    first.save(tmp_path / "first.json")
    results_of("chain", "ops/s", ray=[10]).save(tmp_path / "second.json")
    alone = CliRunner().invoke(main, ["--load", tmp_path / "first.json"])
    assert (alone.exit_code, "exit status 1" in alone.output) == (1, True)
    both = CliRunner().invoke(main, ["--load", tmp_path / "first.json", "--load", tmp_path / "second.json"])
    assert (both.exit_code, "60x" in both.output) == (0, True)


@pytest.mark.parametrize("tolerance", [0, 1e-3])
@pytest.mark.parametrize("actual", [[1, 1.01], [1, float("nan")], [1], 1])
def test_a_wrong_value_fails(actual, tolerance):
    with pytest.raises(AssertionError, match="wrong value"):
        expect(actual, [1, 1], "ones", tolerance)


def test_training_that_skips_a_step_fails():
    training.check(50, training.by_hand(50))
    with pytest.raises(AssertionError, match="wrong value"):
        training.check(50, training.by_hand(49))


def test_the_method_of_every_workload_is_documented():
    page = (ROOT / "benchmarks" / "README.md").read_text()
    assert [name for name in WORKLOADS if f"`{name}`" not in page and f"## The {name}" not in page] == []
