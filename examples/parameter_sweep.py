"""Gradient descent with several learning rates, one task each. Those that diverge fail alone."""

import concurrent.futures

import numpy as np

import farside as far

RATES = (0.001, 0.01, 0.1, 0.5, 2.0, 5.0)


def train(X: np.ndarray, y: np.ndarray, rate: float) -> float:
    weights = np.zeros(X.shape[1])
    for step in range(100):
        errors = X @ weights - y
        if (loss := float(errors @ errors) / len(y)) > 1e6:
            raise FloatingPointError(f"diverged at step {step}")
        weights -= rate * 2 * X.T @ errors / len(y)
    return loss


def main() -> None:
    with far.LocalCluster(2) as cluster, far.connect(cluster), far.Mesh(), far.Pool() as pool:
        rng = far.random.default_rng(0)
        X = far.shard(rng.normal(size=(5000, 20)), axis=None)  # replicated, so that a task can run on any worker
        y = X @ rng.normal(size=20) + rng.normal(0, 0.1, 5000)
        rates = {pool.submit(train, X, y, rate): rate for rate in RATES}
        for future in concurrent.futures.as_completed(rates):
            print(f"rate {rates[future]}: {future.exception() or f'loss {future.result():.4f}'}")


if __name__ == "__main__":
    main()
