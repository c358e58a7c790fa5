"""scikit-learn and SciPy on a worker and on a mesh.

SciPy reads SCIPY_ARRAY_API once, when it is imported, so the checks run in another process: this file, as a script.
"""

import json
import os
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import farside as far

WORKER = "/job:worker/replica:0/task:0/device:CPU:0"
EXAMPLE = Path(__file__).parents[2] / "examples" / "sklearn_on_a_worker.py"


def fitted(estimator, x, y, method, *attributes):
    estimator.fit(x, y)
    return [getattr(estimator, method)(x), *[getattr(estimator, name) for name in attributes]]


def uses():
    from scipy import fft, stats
    from sklearn.decomposition import PCA
    from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
    from sklearn.linear_model import Ridge
    from sklearn.metrics import pairwise_distances
    from sklearn.mixture import GaussianMixture
    from sklearn.preprocessing import StandardScaler

    mixture = {"reg_covar": 1, "init_params": "random_from_data", "random_state": 0, "tol": 1}
    return {
        "PCA": lambda x, y: fitted(PCA(10, svd_solver="full"), x, y, "transform", "components_"),
        "PCA by covariance": lambda x, y: fitted(PCA(10), x, y, "transform", "explained_variance_"),
        "Ridge": lambda x, y: fitted(Ridge(solver="svd"), x, y, "predict", "coef_"),
        "LDA": lambda x, y: fitted(LinearDiscriminantAnalysis(), x, y, "predict_proba", "coef_", "means_"),
        "StandardScaler": lambda x, y: fitted(StandardScaler(), x, y, "transform", "scale_"),
        "GaussianMixture": lambda x, y: fitted(GaussianMixture(3, **mixture), x, y, "predict", "covariances_"),
        "threads": lambda x, y: [pairwise_distances(x[:64], x[64:128], n_jobs=8) for _ in range(10)],
        "zscore": lambda x, y: [stats.zscore(x, axis=1)],
        "rfft": lambda x, y: [fft.rfft(x)],
    }


def compare(cluster, token):
    import sklearn
    from sklearn.datasets import load_digits

    x, y = load_digits(return_X_y=True)
    sklearn.set_config(array_api_dispatch=False)
    expected = {name: use(x, y) for name, use in uses().items()}
    sklearn.set_config(array_api_dispatch=True)
    for asynchronous in (True, False):
        with far.connect(cluster, token=token, asynchronous=asynchronous):
            for name, use in uses().items():
                results = use(far.asarray(x, device=WORKER), far.asarray(y, device=WORKER))
                for result, wanted in zip(results, expected[name], strict=True):
                    assert str(result.device) == WORKER, name
                    np.testing.assert_allclose(result.numpy(), wanted, rtol=1e-6, atol=1e-7, err_msg=name)
                print(name)
    with far.connect(cluster, token=token):
        mesh = far.Mesh(gather="refuse")
        mesh._gathered = watched(mesh._gathered)
        for name, use in uses().items():
            with mesh:
                results = use(far.asarray(x), far.shard(y))
            for result, wanted in zip(results, expected[name], strict=True):
                assert result.device is mesh, name
                np.testing.assert_allclose(result.numpy(), wanted, rtol=1e-6, atol=1e-7, err_msg=name)
            print(name)


def watched(gather):
    """The data is below the size from which a mesh refuses to gather, so this refuses whatever is split."""

    def refuse(call):
        assert all(x.layout is None or x.layout.axis is None for x in call.inputs), call.op.name
        return gather(call)

    return refuse


@pytest.fixture(scope="module")
def printed(cluster):
    """The lines of the example, and then those of `compare`."""
    environment = {**os.environ, "OMP_NUM_THREADS": "1", "WORKERS": json.dumps([cluster.cluster, cluster.token])}
    environment.pop("SCIPY_ARRAY_API", None)
    done = subprocess.run([sys.executable, __file__], env=environment, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()


@pytest.mark.thorough
def test_estimators_give_numpys_numbers_under_both_executors_and_on_a_mesh(printed):
    assert len(printed[2:]) == 27


@pytest.mark.thorough
def test_the_example_moves_little_of_200_mb(printed):
    digits, pca = printed[:2]
    assert float(digits.split()[1].rstrip("%")) > 85
    assert digits.endswith(WORKER)
    assert pca.startswith("PCA of 200 MB")
    assert float(pca.split(": ")[1].split()[0]) < 1000


if __name__ == "__main__":
    runpy.run_path(str(EXAMPLE), run_name="__main__")  # first, so that it has to set SCIPY_ARRAY_API itself
    compare(*json.loads(os.environ["WORKERS"]))
