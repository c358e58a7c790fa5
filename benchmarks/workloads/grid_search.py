"""A grid search of a random forest through each system's joblib back end."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import joblib
from sklearn.datasets import make_classification
from sklearn.ensemble import RandomForestClassifier
from sklearn.model_selection import GridSearchCV

from benchmarks import own_code
from benchmarks.job import Figure, Job
from benchmarks.tools.timing import expect, in_turns, middle_turn, ratios, timed

_GRID = {"max_depth": [6, 8, 10, 12], "min_samples_leaf": [1, 4]}
_FOLDS = 3


def searcher(job: Job) -> Callable[[str, int], float]:
    """Gives a function that times the search on a back end, on one or both of its two workers."""
    x, y = make_classification(job.size(4000, 300), n_informative=10, random_state=job.seed)
    forest = RandomForestClassifier(job.size(20, 2), random_state=job.seed)
    scoring = {"accuracy": "accuracy", "pid": lambda *_: os.getpid()}

    def search(n_jobs: int) -> dict[str, Any]:
        grid = GridSearchCV(forest, _GRID, scoring=scoring, n_jobs=n_jobs, refit=False, cv=_FOLDS, error_score="raise")
        results = grid.fit(x, y).cv_results_
        return {name: [results[f"split{fold}_test_{name}"] for fold in range(_FOLDS)] for name in scoring}

    expected = search(1)["accuracy"]

    def measure(backend: str, workers: int) -> float:
        with joblib.parallel_config(backend=backend):
            seconds, scores = timed(search, {1: -2, 2: -1}[workers])  # n_jobs=1 would stay on the client
        expect(scores["accuracy"], expected, "the scores")
        pids = {pid for fold in scores["pid"] for pid in fold}
        if os.getpid() in pids or len(pids) > workers:
            raise AssertionError(f"the fits were meant for {workers} workers, and ran in the processes {pids}")
        return seconds

    return measure


def grid_search(job: Job) -> Iterator[Figure]:
    measure = partial(searcher(job), job.peer)
    with own_code.start(job.peer):
        measure(2)
        if job.peer == "farside":
            one, two = in_turns(job.repeats, partial(measure, 1), partial(measure, 2))
            note = middle_turn(one, two, "{:.2f} s")
            yield Figure("Grid search: speed-up on two workers", "x", ratios(one, two), note, at_least=1.7)
        else:
            two = [measure(2) for _ in range(job.repeats)]
    yield Figure("grid search", "s", two)
