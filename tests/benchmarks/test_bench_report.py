"""The benchmarks' judgements: ratios, verdicts and checks of values. Nothing here is timed."""

import pytest
from click.testing import CliRunner

from benchmarks import training
from benchmarks.job import Figure
from benchmarks.runner.catalog import CHAIN_RIVALS, PEERS, WORKLOADS
from benchmarks.runner.cli import main
from benchmarks.runner.comparisons import BETWEEN_MACHINES, path_of
from benchmarks.runner.environments import ROOT
from benchmarks.runner.report import report
from benchmarks.runner.results import Outcome, Results
from benchmarks.tools import transports
from benchmarks.tools.timing import expect


def results_of(name, unit, **samples):
    outcomes = [Outcome(name, peer, [Figure(name, unit, values)], 1, None) for peer, values in samples.items()]
    return Results("a machine", False, outcomes)


def test_a_rate_is_set_against_the_fastest_peer_by_medians():
    results = results_of("chain", "ops/s", farside=[1, 400, 900], tensorflow=[5], torch=[4], ray=[10], dask=[1])
    text = report(results, markdown=True)
    assert "| Ray, the best of those run | 40x | 15x | yes |" in text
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


@pytest.mark.parametrize("peer", ["ray-compiled", "monarch", "torch-tcp"])
def test_every_peer_of_the_small_ops_can_be_the_best(peer):
    results = results_of("chain", "ops/s", **{**dict.fromkeys(CHAIN_RIVALS, (1,)), "farside": [400], peer: [40]})
    assert f"| {PEERS[peer]}, the best | 10x | 15x | NO |" in report(results, markdown=True)


@pytest.mark.parametrize(("over_tcp", "verdict"), [(0.29, "yes"), (0.31, "NO")])
def test_a_round_trip_over_tcp_may_take_half_as_long_again_as_on_one_host(over_tcp, verdict):
    text = report(results_of("round trip", "ms", **{"farside": [0.2], "farside-tcp": [over_tcp]}), markdown=True)
    assert f"| TCP against Unix socket | Farside | {0.2 / over_tcp:.3g}x | 0.667x | {verdict} |" in text


@pytest.mark.parametrize(("figure", "peer", "name"), [("up", "dask", "Dask"), ("all_reduce", "torch", "torch")])
def test_only_the_data_port_has_a_target_between_machines(figure, peer, name):
    peers = ["farside-tcp", "farside-tls", "farside-grpc", peer]
    text = report(results_of(figure, "units", **{peer: [2] for peer in peers}), markdown=True)
    assert f"over TCP | TCP | {name} | 1x | 1x | yes |" in text
    assert "over TLS | TLS against TCP | Farside, TCP | 1x |  |  |" in text
    assert "gRPC only | gRPC against TCP | Farside, TCP | 1x |  |  |" in text


def test_a_row_on_one_host_names_each_path():
    results = results_of("chain", "ops/s", **{"farside": [9], "ray": [1], "ray-compiled": [3]})
    assert "| 9 (Unix socket) | 1 (TCP) | 3 (shared memory) |" in report(results, markdown=True)


def test_no_peer_between_machines_takes_a_path_of_one_host():
    assert {path_of(peer, row.figure) for row in BETWEEN_MACHINES for peer in row.peers} == {"TCP"}


def test_one_run_of_the_table_measures_every_transport():
    for name in ("chain", "round-trip", "transfer", "all-reduce"):
        assert WORKLOADS[name].group == "table"
        assert set(transports.ENVIRONMENTS) <= set(WORKLOADS[name].peers)


def test_every_peer_is_documented():
    page = (ROOT / "benchmarks" / "README.md").read_text()
    assert [peer for peer in PEERS if f"| `{peer}` |" not in page] == []
