"""Downloads for the parts of scikit-learn that take only NumPy's arrays. Nothing here imports scikit-learn first.

With its dispatch on, scikit-learn stops converting arrays to NumPy's even in the estimators that need them, and hands
tensors to compiled code that wants their memory. No method of a tensor can satisfy that, so the download has to come
before the call. With dispatch off, or with no tensor among the arguments, a call goes through as it is.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Sequence
from types import FunctionType, MethodType
from typing import Any

from farside.array_api.downloads import read_implicitly
from farside.array_api.import_hooks import when_imported
from farside.array_api.tensor import Tensor

# These pass their arguments on to other estimators, or compute on the device although their tags do not say so.
_UNAIDED = """
    FrozenEstimator FunctionTransformer GaussianRandomProjection GridSearchCV LabelBinarizer MaxAbsScaler PCA Pipeline
    RandomizedSearchCV RidgeClassifier
""".split()  # noqa: SIM905
# These download what they need of a `Tensor` by themselves, and programs count on the tensors that they return.
_UNAIDED_WITH_TENSOR = """
    ARDRegression CategoricalNB FixedThresholdClassifier GenericUnivariateSelect Lars LassoLars
    OrthogonalMatchingPursuit RFE RFECV RobustScaler SelectFdr SelectFpr SelectFromModel SelectFwe SelectKBest
    SelectPercentile SelfTrainingClassifier SequentialFeatureSelector TruncatedSVD TunedThresholdClassifierCV
""".split()  # noqa: SIM905
# Solvers that are SciPy's or compiled, whatever the estimator's tags say.
_NUMPY_SOLVERS = ("arpack", "cholesky", "eigen", "lsqr", "sag", "saga", "sparse_cg")


def _dispatching() -> bool:
    return bool(sys.modules["sklearn"].get_config().get("array_api_dispatch"))


def _tensors(args: Sequence[Any], kwargs: dict[str, Any]) -> list[Tensor]:
    return [x for x in (*args, *kwargs.values()) if isinstance(x, Tensor)]


def _on_the_client(function: Any, args: Sequence[Any], kwargs: dict[str, Any], cause: str, cure: str) -> Any:
    def here(x: Any) -> Any:
        return read_implicitly(x, cause, cure) if isinstance(x, Tensor) else x

    args, kwargs = [here(x) for x in args], {name: here(x) for name, x in kwargs.items()}
    with sys.modules["sklearn"].config_context(array_api_dispatch=False):
        return function(*args, **kwargs)


def _takes(estimator: Any, data: Any, tensors: list[Tensor]) -> bool:
    """Whether an estimator can be left with these tensors. The others follow `data`, as is scikit-learn's rule."""
    name = next(kind.__name__ for kind in type(estimator).__mro__ if kind.__module__.startswith("sklearn."))
    if any(vars(estimator).get(option) in _NUMPY_SOLVERS for option in ("solver", "svd_solver", "algorithm")):
        return False
    if name.startswith("Ridge") and vars(estimator).get("positive"):  # which implies such a solver
        return False
    if name in _UNAIDED or type(estimator).__name__.startswith("_"):  # A private one is a part of some other.
        return True
    if not isinstance(data, Tensor):
        return False
    if name == "FeatureUnion":  # It cannot join NumPy's arrays to tensors.
        parts = [x for x in estimator.get_params().values() if hasattr(x, "fit")]
        return all(_takes(x, data, tensors) for x in parts if type(x).__module__.startswith("sklearn."))
    if name in _UNAIDED_WITH_TENSOR and all(type(x) is Tensor for x in tensors):
        return True
    return bool(sys.modules["sklearn.utils"].get_tags(estimator).array_api_support)


@functools.lru_cache(1024)
def _aided_method(method: Any) -> Callable[..., Any]:
    @functools.wraps(method)
    def aided(estimator: Any, /, *args: Any, **kwargs: Any) -> Any:
        tensors = _tensors(args, kwargs)
        if not tensors or _takes(estimator, args[0] if args else kwargs.get("X", tensors[0]), tensors):
            return method(estimator, *args, **kwargs)
        cause = f"{type(estimator).__name__}.{method.__name__}, which runs on the client,"
        cure = "to stay on the device, give tensors to an estimator that has Array API support"
        return _on_the_client(method, (estimator, *args), kwargs, cause, cure)

    return aided


def _aid_estimators(base: Any) -> None:
    """Cover the public methods that scikit-learn wrote. Those of `sklearn.base` only call the estimator's others."""
    if not hasattr(sys.modules.get("sklearn.utils"), "get_tags") or not hasattr(base, "BaseEstimator"):
        return

    def __getattribute__(self: Any, name: str) -> Any:
        value = super(base.BaseEstimator, self).__getattribute__(name)
        if type(value) is MethodType and value.__self__ is self and not name.startswith(("_", "get_", "set_")):
            home = getattr(value, "__module__", None) or ""
            if home.startswith("sklearn.") and home != "sklearn.base" and _dispatching():
                return MethodType(_aided_method(value.__func__), self)
        return value

    base.BaseEstimator.__getattribute__ = __getattribute__


def _aided_function(function: Any) -> Callable[..., Any]:
    @functools.wraps(function)
    def aided(*args: Any, **kwargs: Any) -> Any:
        if not (_tensors(args, kwargs) and _dispatching()):
            return function(*args, **kwargs)
        try:
            return function(*args, **kwargs)
        except (AttributeError, TypeError, ValueError):
            pass  # If the arguments are at fault, the next call says so.
        cause = f"{function.__name__}, which could not take these arrays where they are,"
        return _on_the_client(function, args, kwargs, cause, "use a function that has Array API support, on one device")

    return aided


def _aid_functions(module: Any) -> None:
    """A function has no tags, but these change none of their arguments, so they can be tried on the device first.

    Scorers and programs already hold the public functions. What is replaced is the function that each of those calls
    once it has validated its parameters.
    """
    for public in vars(module).values():
        if type(public) is FunctionType and hasattr(public, "__wrapped__"):
            for name, cell in zip(public.__code__.co_freevars, public.__closure__ or (), strict=True):
                if name == "func" and cell.cell_contents is public.__wrapped__:
                    cell.cell_contents = _aided_function(public.__wrapped__)


def install() -> None:
    when_imported("sklearn.base", _aid_estimators)
    for name in ("feature_selection", "inspection", "metrics", "utils.class_weight"):
        when_imported(f"sklearn.{name}", _aid_functions)
