"""`farside demo`: a ridge regression across two workers, checked against NumPy, then an error and the way past it."""

from __future__ import annotations

import time

import click
import numpy as np

import farside as far

FIRST, SECOND = "/job:worker/task:0", "/job:worker/task:1"
ROWS, FEATURES, PENALTY = 20_000, 64, 0.1


def run() -> None:
    """Run the demo. It fails with a non-zero status if any of its checks does."""
    started = time.perf_counter()
    rng = np.random.default_rng(0)
    features = rng.normal(size=(ROWS, FEATURES))
    targets = features @ rng.normal(size=(FEATURES, 1)) + rng.normal(scale=0.1, size=(ROWS, 1))

    _step("1. Start two worker processes and connect to them")
    with far.LocalCluster(2) as cluster, far.connect(cluster):
        for index, address in cluster.cluster["worker"].items():
            _say(f"/job:worker/task:{index} listens on {address}")

        _step(f"2. Fit a ridge regression to {ROWS:,} rows, half of them on each worker")
        grams, moments = [], []
        for task, rows in ((FIRST, slice(ROWS // 2)), (SECOND, slice(ROWS // 2, None))):
            with far.device(task):
                x, y = far.asarray(features[rows]), far.asarray(targets[rows])
                grams.append(x.T @ x)
                moments.append(x.T @ y)
            _say(f"x.T @ x has shape {grams[-1].shape} and lives on {grams[-1].device}")
        with far.device(FIRST):
            gram = grams[0] + grams[1] + PENALTY * far.eye(FEATURES)
            weights = far.linalg.solve(gram, moments[0] + moments[1])
        _say("Task 1 sends its sums straight to task 0, which solves for the weights. No call has waited for a result.")

        _step("3. Fetch the weights and check them against NumPy")
        expected = np.linalg.solve(features.T @ features + PENALTY * np.eye(FEATURES), features.T @ targets)
        _compare("weights", weights.numpy(), expected)

        _step(f"4. Make a mistake: ask for row 99999 of {FEATURES} weights, then use the answer")
        try:
            with far.device(FIRST):
                picked = far.take(weights, far.asarray([99999]), axis=0)
                (picked * 2).numpy()
        except far.errors.OutOfRangeError as error:
            _say(f"{type(error).__name__}: {error.message}")
            _say(f"  op:        {error.op}\n     device:    {error.device}\n     issued at: {error.call_site}")
        else:
            raise click.ClickException("the bad index raised no error")

        _step("5. Clear the error and go on")
        report = far.clear_error()
        if report is None:
            raise click.ClickException("there was no error to clear")
        discarded = sum(report.discarded.values())
        _say(f"far.clear_error() reports the failed {report.error.op}; later ops discarded: {discarded}")
        _say("Earlier results are intact, so task 1 can use the weights to predict its rows.")
        with far.device(SECOND):
            predictions = x @ weights
        _compare("predictions", predictions.numpy(), features[ROWS // 2 :] @ expected)

    click.echo(f"\nDone in {time.perf_counter() - started:.1f} s. Both workers have stopped.")


def _compare(what: str, actual: np.ndarray, expected: np.ndarray) -> None:
    difference = float(np.max(np.abs(actual - expected)))
    if not difference < 1e-9:
        raise click.ClickException(f"the {what} differ from NumPy's by {difference:.1e}")
    _say(f"The {what} match NumPy's: the largest difference is {difference:.1e}.")


def _step(title: str) -> None:
    click.secho(f"\n{title}", bold=True)


def _say(text: str) -> None:
    click.echo(f"   {text}")
