"""The workloads `one-worker` and `op-rates` on real workers: their targets and checks, and not their figures."""

import dataclasses

import numpy as np
import pytest
from support.harness import W0

import farside as far
from benchmarks import programs
from benchmarks.job import Job
from benchmarks.programs import on_numexpr
from benchmarks.runner.comparisons import PROGRAMS
from benchmarks.workloads import one_worker, op_rates

JOB = Job("farside", quick=True, soak_seconds=0, seed=0)


def evaluate(expression, local_dict, out):
    """As numexpr's, which only the benchmarks' environment has."""
    out[...] = eval(expression, {name: getattr(np, name) for name in ("exp", "log", "sqrt", "where")}, local_dict)


def test_every_form_for_numexpr_gives_the_programs_prices():
    problem = programs.pose("black_scholes", JOB)
    expected = problem.solve(np, *problem.arrays)
    for solve in on_numexpr.forms(evaluate, *problem.arrays).values():
        one_worker.checked_time(JOB, expected, solve)
    with pytest.raises(AssertionError, match="wrong value"):
        one_worker.checked_time(JOB, expected * (1 + 1e-8), solve)


def test_every_large_program_of_the_mesh_is_run():
    assert {"black_scholes", *one_worker.OTHERS} == {row.figure for row in PROGRAMS} - {"small_ops"}


@pytest.mark.thorough
def test_black_scholes_reports_its_peak_with_and_without_the_result():
    lead, *others, counted, uncounted, _, _ = one_worker.black_scholes(JOB, evaluate)
    assert [figure.at_least for figure in (lead, *others)] == [2.5, None, None, None]
    assert (counted.at_most, uncounted.at_most) == (50, 50)
    assert counted.value - uncounted.value == pytest.approx(100_000 * 8 / 2**20)


@pytest.mark.thorough
def test_jacobi_takes_turns_with_numpy():
    figure = one_worker.other(JOB, "jacobi")
    assert (figure.at_least, "ms against" in figure.note) == (1.5, True)


@pytest.mark.parametrize("kind", op_rates.NAMESPACES)
@pytest.mark.parametrize("statement", [op_rates.ADD, *op_rates.STATEMENTS], ids=lambda statement: statement.text)
def test_each_statement_is_checked_and_runs_on_the_worker_with_its_type(context, statement, kind):
    xp = op_rates.NAMESPACES[kind]
    with far.device(W0):
        result = statement.loop(xp).run(3)
        assert (type(result).__name__, result.device.is_local) == (kind, False)
        statement.loop(xp).rate(70)
        wrong = dataclasses.replace(statement, expected=lambda count: statement.expected(count) + 1)
        with pytest.raises(AssertionError, match="wrong value"):
            wrong.loop(xp).rate(3)
