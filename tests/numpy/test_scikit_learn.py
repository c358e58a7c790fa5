"""scikit-learn gives NumPy's answers for arrays on a worker and on a mesh, and downloads only what it says it does.

SciPy reads SCIPY_ARRAY_API once, when it is imported, so the checks run in another process: this file, as a script.
"""

import contextlib
import importlib
import json
import os
import re
import subprocess
import sys
import traceback
import warnings
from pathlib import Path

import numpy as np
import pytest
from support.doc_blocks import ROOT, run_python
from support.meshes import splitting_mesh

import farside as far
from farside.array_api import downloads
from farside.array_api.storage import Storage

WORKER = "/job:worker/task:0"

_rng = np.random.default_rng(0)
X = _rng.random((240, 12)) + 0.1
TARGET = X @ _rng.random(12) + _rng.random(240)
LABELS = (np.median(TARGET) < TARGET).astype(int)
CLASSES = np.digitize(TARGET, np.quantile(TARGET, [1 / 3, 2 / 3]))
GAPS = np.where(X < 0.15, np.nan, X)
CODES = (X * 3).astype(int)

# The first line of each list is run by `make test`, together with all that the manual says stay on the device.
ESTIMATORS = """
    RandomForestClassifier(3); KMeans(3, n_init=1); Lasso(0.01); SimpleImputer(); LinearRegression(); RobustScaler()
    Ridge(); RidgeCV(); RidgeClassifier(); RidgeClassifierCV(); LogisticRegression(max_iter=5)
    PoissonRegressor(max_iter=5)
    Ridge(solver="cholesky"); LogisticRegression(solver="liblinear"); ElasticNet(0.01); SGDClassifier(); Lars()
    Ridge(positive=True)
    LinearDiscriminantAnalysis(); LinearDiscriminantAnalysis(solver="eigen"); GaussianNB(); MultinomialNB()
    DecisionTreeRegressor(); GradientBoostingRegressor(n_estimators=3); HistGradientBoostingClassifier(max_iter=2)
    SVC(); LinearSVC(); KNeighborsClassifier(); MLPClassifier(4, max_iter=3); DBSCAN(0.8); AgglomerativeClustering()
    GaussianMixture(2); GaussianMixture(2, init_params="random_from_data", max_iter=3)
    PCA(3); PCA(3, svd_solver="randomized"); PCA(3, svd_solver="arpack"); TruncatedSVD(); NMF(2, max_iter=5)
    Nystroem(n_components=5); GaussianRandomProjection(3); SelectKBest(chi2, k=3)
    StandardScaler(); MinMaxScaler(); MaxAbsScaler(); Normalizer(); Binarizer(); PolynomialFeatures()
    OneHotEncoder(); OrdinalEncoder(); KNNImputer(); make_union(PCA(2), SimpleImputer())
    make_pipeline(StandardScaler(), PCA(3), Ridge()); make_pipeline(StandardScaler(), SVC())
    make_pipeline(SimpleImputer(), LogisticRegression()); make_pipeline(SimpleImputer(), Lars())
    make_column_transformer((StandardScaler(), [0, 1]), (SimpleImputer(), [2]))
"""
CALLS = """
    searched(logistic, "roc_auc", C=[1e-3, 10]); searched(forest, "roc_auc", max_depth=[1, 4])
    searched(logistic, "f1", C=[10]); searched(logistic, "neg_log_loss", C=[10])
    searched(forest, "average_precision", max_depth=[1, 4]); searched(forest, "accuracy", max_depth=[1, 4])
    searched(logistic, "roc_auc", y=LABELS, C=[1e-3, 10])
    searched(GaussianNB(), "roc_auc_ovr", y=classes, var_smoothing=[1e-9])
    train_test_split(x, labels, random_state=0); train_test_split(x, labels, stratify=labels, random_state=0)
    cross_val_score(Ridge(), x, target, cv=2); cross_val_score(forest, x, labels, cv=2, scoring="matthews_corrcoef")
    cross_val_predict(Ridge(), x, target, cv=2); cross_val_predict(forest, x, labels, cv=2, method="predict_proba")
    forest.fit(X=x, y=labels, sample_weight=target).predict(x); roc_auc_score(labels, X[:, 0])
    LabelEncoder().fit_transform(classes); LabelBinarizer().fit_transform(classes)
    accuracy_score(labels, guesses); f1_score(labels, guesses); confusion_matrix(labels, guesses)
    log_loss(labels, scores); roc_curve(labels, scores); roc_auc_score(labels, scores)
    average_precision_score(labels, scores); matthews_corrcoef(labels, guesses); silhouette_score(x, labels)
    permutation_importance(logistic.fit(x[:, :2], labels), x[:, :2], labels, n_repeats=1, random_state=0).importances
    compute_sample_weight("balanced", labels)
    r2_score(target, scores); mean_squared_error(target, scores); mean_absolute_error(target, scores)
"""


def entries(text):
    return re.split(r"; |\n +", text.strip())


def listed():
    """What the manual says stays on the device."""
    section = (ROOT / "docs" / "scikit-learn.md").read_text().split("## What stays on the device")[1].split("\n## ")[0]
    return {name for row in section.splitlines() if row.startswith("|") for name in re.findall("`([^`]+)`", row)}


def label(setting):
    """As the manual has it: the name, with the option that chooses an algorithm."""
    option = re.search(r'\w+=("\w+"|True)', setting)
    name = setting.split("(")[0]
    return f"{name}({option[0]})" if option and name[0].isupper() else name


SETTINGS = entries(ESTIMATORS) + entries(CALLS)
FIRST = [setting for text in (ESTIMATORS, CALLS) for setting in entries(text.strip().splitlines()[0])]
FIRST_SEARCH = entries(CALLS)[0]
# Whether these stay depends on the estimators that they are given.
COMPOSITE = ("make_", "searched", "cross_val", "forest", "permutation", "roc_auc_score(labels, X")


# In the other process


def scikit_learn_names():
    modules = """
        cluster compose decomposition discriminant_analysis ensemble feature_selection impute inspection
        kernel_approximation linear_model metrics mixture model_selection naive_bayes neighbors neural_network
        pipeline preprocessing random_projection svm tree utils"""
    return {name: x for m in modules.split() for name, x in vars(importlib.import_module(f"sklearn.{m}")).items()}


def results_of(setting, names, put):
    from sklearn.base import is_regressor

    given = {"x": X, "target": TARGET, "labels": LABELS, "classes": CLASSES}
    given |= {"scores": X[:, 0] / 1.2, "guesses": (X[:, 0] > 0.6).astype(int)}
    if re.match(r"\w+Imputer", setting):
        given["x"] = GAPS
    elif re.match(r"\w+Encoder", setting):
        given["x"] = CODES
    needed = {"x", "labels", "target", *re.findall(r"\w+", setting)}
    given = {name: put(array) for name, array in given.items() if name in needed}
    x = given["x"]

    def searched(estimator, scoring, y=given["labels"], **grid):
        search = names["GridSearchCV"](estimator, grid, scoring=scoring, cv=2).fit(x, y)
        return [search.predict_proba(x), search.cv_results_["mean_test_score"], search.best_index_]

    forest = names["RandomForestClassifier"](3, random_state=0)
    given |= {"searched": searched, "forest": forest, "logistic": names["LogisticRegression"](max_iter=2)}
    made = eval(setting, {**names, **given, "X": X, "LABELS": LABELS})
    if not hasattr(made, "fit"):
        return list(made) if isinstance(made, list | tuple) else [made]
    made.set_params(**{name: 0 for name in made.get_params() if name.endswith("random_state")})
    y = given["target" if is_regressor(made) else "labels"]
    methods = [name for name in ("predict", "predict_proba", "transform") if hasattr(made, name)]
    if not methods:
        return [made.fit_predict(x)]
    made.fit(x, y)
    return [getattr(made, name)(x) for name in methods] + ([made.score(x, y)] if hasattr(made, "score") else [])


def dense(x):
    return x.numpy() if isinstance(x, far.Tensor) else x.toarray() if hasattr(x, "toarray") else x


@contextlib.contextmanager
def sizes_read():
    sizes, read = [0], Storage._read

    def counted(self, *args, **kwargs):
        array = read(self, *args, **kwargs)
        sizes.append(0 if self.device.is_local else array.nbytes)
        return array

    Storage._read = counted
    try:
        yield sizes
    finally:
        Storage._read = read


def outcome(setting, names, put, expected):
    with sizes_read() as sizes:
        results = results_of(setting, names, put)
    for result, wanted in zip(results, expected, strict=True):
        np.testing.assert_allclose(dense(result), dense(wanted), rtol=1e-4, atol=1e-5, equal_nan=False)
    if setting in entries(ESTIMATORS) or re.search(r"\(x\b|, x,|^searched", setting):
        little = max(sizes) < 2 * LABELS.nbytes and (sum(sizes) < X.nbytes / 2 or "searched" in setting)  # labels
    else:
        little = sum(sizes) < LABELS.nbytes / 2
    device = put(X[:1]).device
    scores = not np.ndim(expected[0]) or setting.startswith("cross_val_score")
    there = scores or getattr(results[0], "device", None) == device
    return "stays" if little and there else "downloads"


def survey(connect, kind, cases):
    import sklearn

    names, found = scikit_learn_names(), []
    expected = {setting: results_of(setting, names, np.array) for setting in {s for case in cases for s in case[2]}}
    for place, dispatch, settings in cases:
        with connect(), sklearn.config_context(array_api_dispatch=dispatch):
            put = putter(kind, WORKER if place == "worker" else splitting_mesh(2))
            found.append({})
            for setting in settings:
                try:
                    found[-1][setting] = outcome(setting, names, put, expected[setting])
                except Exception:
                    found[-1][setting] = traceback.format_exc()
    return found


def putter(kind, device):
    return lambda array: importlib.import_module(kind).asarray(far.asarray(array, device=device))


def largest_under_refusal(connect, kinds, settings):
    """The most that any setting reads at once, where the limit is one column."""
    import sklearn

    names, downloads.FREE_BYTES, free = scikit_learn_names(), LABELS.nbytes, downloads.FREE_BYTES
    with connect(downloads="refuse"), sklearn.config_context(array_api_dispatch=True), sizes_read() as sizes:
        refusals = {}
        for kind, setting in [(kind, setting) for kind in kinds for setting in settings]:
            try:
                results_of(setting, names, putter(kind, WORKER))
            except Exception as error:
                refusals[setting] = str(error)
    downloads.FREE_BYTES = free
    return {"largest": max(sizes), "refusals": refusals}


def own_estimators(connect):
    import pickle

    import sklearn
    from sklearn.base import BaseEstimator, TransformerMixin
    from sklearn.pipeline import make_pipeline
    from sklearn.tree import DecisionTreeClassifier

    class Doubler(TransformerMixin, BaseEstimator):
        def fit(self, x, y=None):
            return self

        def transform(self, x):
            return 2 * x

    class Tree(DecisionTreeClassifier):
        pass

    with connect(), sklearn.config_context(array_api_dispatch=True):
        x, y = far.asarray(X, device=WORKER), far.asarray(LABELS, device=WORKER)
        assert make_pipeline(Doubler(), Doubler()).fit_transform(x).device == x.device
        assert Tree().fit(x, y).score(x, y) == 1
        predict = pickle.loads(pickle.dumps(DecisionTreeClassifier().fit(x, y).predict))
        np.testing.assert_array_equal(predict(x), LABELS)
        with pytest.raises(ValueError, match="inconsistent numbers of samples"):
            sklearn.metrics.r2_score(y, y[1:])
    return True


def in_two_processes(connect):
    import sklearn
    from sklearn.linear_model import Lasso, Ridge
    from sklearn.model_selection import cross_val_score

    x = np.random.default_rng(0).random((22_000, 50))
    y = x[:, 0] + x[:, 1] ** 2
    for kind, dispatch, model in [
        ("farside", True, Lasso(0.01)),
        ("farside.numpy", True, Ridge()),
        ("farside", False, Ridge()),
    ]:
        expected = cross_val_score(model, x, y, cv=2)
        warns = pytest.warns(far.errors.DataMovementWarning, match="pickling downloads.*n_jobs=1")
        with sklearn.config_context(array_api_dispatch=dispatch), connect(), warns:
            put = putter(kind, WORKER if dispatch else splitting_mesh(2))
            np.testing.assert_allclose(cross_val_score(model, put(x), put(y), cv=2, n_jobs=2), expected)
    with connect(downloads="refuse"), sizes_read() as sizes, pytest.raises(Exception) as raised:
        cross_val_score(Ridge(), far.asarray(x, device=WORKER), y, cv=2, n_jobs=2)
    assert "downloads='refuse'" in "".join(traceback.format_exception(raised.value))
    return max(sizes)


def main():
    cluster, token, jobs = json.load(sys.stdin)
    warnings.simplefilter("ignore")

    def connect(**options):
        return far.connect(cluster, token=token, **options)

    print(json.dumps([globals()[name](connect, *args) for name, *args in jobs]))


# In pytest's process


def run(cluster, *jobs):
    environment = {**os.environ, "OMP_NUM_THREADS": "1", "SCIPY_ARRAY_API": "1"}
    environment["PYTHONPATH"] = str(Path(__file__).parents[1])
    asked = json.dumps([cluster.cluster, cluster.token, jobs])
    done = subprocess.run(
        [sys.executable, "-P", __file__], input=asked, env=environment, capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def staying(outcomes):
    """The names of what stayed on the device, after checking that every answer was right."""
    failures = [f"{setting}: {text}" for setting, text in outcomes.items() if text not in ("stays", "downloads")]
    assert not failures, "\n".join(failures)
    return {label(s) for s, text in outcomes.items() if text == "stays" and not s.startswith(COMPOSITE)}


@pytest.fixture(scope="module")
def quick(cluster):
    settings = [setting for setting in SETTINGS if setting in FIRST or label(setting) in listed()]
    return run(
        cluster,
        ["survey", "farside", [["worker", True, settings]]],
        ["largest_under_refusal", ["farside"], ["RandomForestClassifier(3)", "silhouette_score(x, labels)"]],
        ["own_estimators"],
    )


def test_answers_are_numpys_and_what_the_manual_lists_stays_on_the_worker(quick):
    assert staying(quick[0][0]) == listed()


def test_a_refused_download_names_what_wanted_it(quick):
    forest, metric = quick[1]["refusals"].values()
    assert re.match(r"RandomForestClassifier.fit, which runs on the client, downloads .*\.numpy\(\).*'refuse'", forest)
    assert "downloads='refuse'" in metric
    assert quick[1]["largest"] <= LABELS.nbytes


def test_a_programs_own_estimators_keep_their_tensors(quick):
    assert quick[2]


@pytest.mark.thorough
@pytest.mark.parametrize("kind", ["farside", "farside.numpy"])
def test_settings_on_a_worker_and_on_a_mesh_with_dispatch_on_and_off(cluster, kind):
    on_a_mesh = [s for s in SETTINGS if s in FIRST or label(s) in {*listed(), "f1_score", "make_pipeline"}]
    unsearched = [s for s in SETTINGS if s in FIRST or not s.startswith("searched")]
    cases = [
        ["worker", True, SETTINGS],
        ["mesh", True, on_a_mesh],
        ["worker", False, unsearched],
        ["mesh", False, FIRST],
    ]
    ((*on, off, off_on_a_mesh),) = run(cluster, ["survey", kind, cases])
    more = {"f1_score"} if kind == "farside.numpy" else set()  # It has `bincount`.
    for outcomes in on:
        assert staying(outcomes) == listed() | more
        assert outcomes["make_pipeline(StandardScaler(), PCA(3), Ridge())"] == outcomes[FIRST_SEARCH] == "stays"
    assert on[0]["cross_val_score(Ridge(), x, target, cv=2)"] == "stays"
    assert staying(off) | staying(off_on_a_mesh) == {"train_test_split"}


@pytest.mark.thorough
def test_no_download_escapes_the_policy_not_even_to_other_processes(cluster):
    settings = [s for s in SETTINGS if label(s) not in listed() and not s.startswith("searched")]
    job = ["largest_under_refusal", ["farside", "farside.numpy"], settings]
    refused, pickled = run(cluster, job, ["in_two_processes"])
    assert refused["largest"] <= LABELS.nbytes
    assert [setting for setting, text in refused["refusals"].items() if "downloads='refuse'" not in text] == []
    assert pickled <= downloads.FREE_BYTES


@pytest.mark.thorough
def test_scikit_learn_may_be_imported_first():
    program = """
import sklearn
from sklearn.metrics import matthews_corrcoef
from sklearn.tree import DecisionTreeClassifier
import farside as far
sklearn.set_config(array_api_dispatch=True)
x, y = far.asarray([[0.0], [1.0]]), far.asarray([0, 1])
print(DecisionTreeClassifier().fit(x, y).predict(x), matthews_corrcoef(y, y))
"""
    assert run_python(program, SCIPY_ARRAY_API="1") == "[0 1] 1.0\n"


def test_dlpack_follows_the_policy(cluster):
    with far.connect(cluster, downloads="refuse"):
        x = far.zeros(downloads.FREE_BYTES + 1, dtype=far.uint8, device=WORKER)
        with pytest.raises(far.errors.FailedPreconditionError, match="exporting by DLPack downloads"):
            np.from_dlpack(x, device="cpu")
        assert np.from_dlpack(x[:3], device="cpu").tolist() == [0, 0, 0]


def test_diff_and_where_take_what_roc_curve_passes():
    x = far.asarray([1, 0, 4, 0])
    assert far.diff(x, 2).tolist() == [5, -8]
    assert [index.tolist() for index in far.where(x)] == [[0, 2]]
    with pytest.raises(TypeError):
        far.where(x > 0, x)


if __name__ == "__main__":
    main()
