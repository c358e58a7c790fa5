"""`farside demo`: a ridge regression on a mesh of two workers, checked by NumPy, then an error and the way on."""

from __future__ import annotations

import time

import click
import numpy as np

import farside as far

ROWS, FEATURES, PENALTY = 20_000, 64, 0.1


def run() -> None:
    """Run the demo. It fails with a non-zero status if any of its checks does."""
    started = time.perf_counter()
    rng = np.random.default_rng(0)
    features = rng.normal(size=(ROWS, FEATURES))
    targets = features @ rng.normal(size=(FEATURES, 1)) + rng.normal(scale=0.1, size=(ROWS, 1))

    _step("1. Start two worker processes, and make one device of them")
    with far.LocalCluster(2) as cluster, far.connect(cluster), far.Mesh():
        for index, address in cluster.cluster["worker"].items():
            _say(f"/job:worker/task:{index} listens on {address}")

        _step(f"2. Fit a ridge regression to {ROWS:,} rows, half of them on each worker")
        x, y = far.asarray(features), far.asarray(targets)
        gram = x.T @ x + PENALTY * far.eye(FEATURES)
        weights = far.linalg.solve(gram, x.T @ y)
        _say(f"x is one array of shape {x.shape}, with {far.layout(x)}")
        _say(f"x.T @ x is small, so each worker gets all of it: {far.layout(gram)}")
        _say("The workers send their sums straight to each other. No call has waited for a result.")

        _step("3. Fetch the weights and check them against NumPy")
        expected = np.linalg.solve(features.T @ features + PENALTY * np.eye(FEATURES), features.T @ targets)
        _compare("weights", weights.numpy(), expected)

        _step(f"4. Make a mistake: ask for row 99999 of {ROWS:,}, then use the answer")
        try:
            picked = far.take(x, far.asarray([99999]), axis=0)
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
        _say("Earlier results are intact, so each worker can use the weights to predict its rows.")
        _compare("predictions", (x @ weights).numpy(), features @ expected)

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
