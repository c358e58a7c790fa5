"""A grid search of a random forest, whose fits run on the workers. Needs `pip install scikit-learn`."""

import joblib
from sklearn.datasets import load_digits
from sklearn.ensemble import RandomForestClassifier
from sklearn.model_selection import GridSearchCV

import farside as far
import farside.joblib


def main() -> None:
    X, y = load_digits(return_X_y=True)
    grid = {"max_depth": [3, 6, None], "max_features": ["sqrt", 0.3]}
    search = GridSearchCV(RandomForestClassifier(30, random_state=0), grid, cv=3, n_jobs=-1)
    with far.LocalCluster(2) as cluster, far.connect(cluster), joblib.parallel_config(backend="farside"):
        search.fit(X, y)
    print(f"Best of {len(search.cv_results_['params'])}: {search.best_params_}, accuracy {search.best_score_:.3f}")


if __name__ == "__main__":
    main()
