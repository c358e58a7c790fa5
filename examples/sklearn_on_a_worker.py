"""scikit-learn, unchanged, on data that lives on a worker. Needs `pip install scikit-learn`."""

import os

os.environ["SCIPY_ARRAY_API"] = "1"  # SciPy reads this when it is first imported.

import sklearn
from sklearn.datasets import load_digits
from sklearn.decomposition import PCA
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import farside as far

WORKER = "/job:worker/task:0"


def classify_digits() -> None:
    images, labels = load_digits(return_X_y=True)
    x, y = far.asarray(images, device=WORKER), far.asarray(labels, device=WORKER)
    model = make_pipeline(StandardScaler(), PCA(40, svd_solver="full"), LinearDiscriminantAnalysis())
    predicted = model.fit(x[:1400], y[:1400]).predict(x[1400:])
    print(f"Digits: {(predicted == y[1400:]).mean():.1%} of held-out rows right, predicted on {predicted.device}")


def reduce_data_that_stays_put(context: far.Context) -> None:
    x = far.random.default_rng(0).normal(size=(250_000, 100), device=WORKER)
    before = context.traffic().bytes_received
    PCA(5, svd_solver="covariance_eigh").fit(x).components_.wait()
    moved = context.traffic().bytes_received - before
    print(f"PCA of {x.size * 8 / 1e6:.0f} MB made on the worker: {moved / 1e3:.1f} kB came to the client")


if __name__ == "__main__":
    sklearn.set_config(array_api_dispatch=True)
    with far.LocalCluster(1) as cluster, far.connect(cluster) as context:
        classify_digits()
        reduce_data_that_stays_put(context)
