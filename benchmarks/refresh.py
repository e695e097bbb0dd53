"""A job with no settings against a refit from scratch, on drifted tables: `refresh.py [FOLDER] [--seeds N]`.

Each model is fitted on old rows and exported. onnxfit gets that file and the new rows as CSV, and the refit gets the
new rows and the old model's settings. XGBoost's `refresh` and LightGBM's `refit`, which also keep the splits, get the
old booster. All are scored on further new rows. It fails if a case is over 0.03 behind the better of the old model and
the refit, or if the mean is behind the refit's.

FOLDER holds two tables of the UCI repository: `winequality-red.csv` (Cortez and others, 2009), and the hours of Bike
Sharing (Fanaee-T and Gama, 2013) as `bike-sharing.csv`. Without it, only scikit-learn's own tables are used.
"""

import argparse
import sys
import tempfile
import warnings
from functools import partial
from pathlib import Path

import _drift as drift
import numpy as np
import xgboost
from _harness import run_job
from lightgbm import LGBMClassifier, LGBMModel, LGBMRegressor
from sklearn import ensemble
from sklearn.base import clone
from sklearn.compose import make_column_transformer
from sklearn.linear_model import LogisticRegression, PoissonRegressor, Ridge
from sklearn.neural_network import MLPClassifier, MLPRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

BEHIND = 0.03
LOGISTIC = LogisticRegression(max_iter=5000)
NETWORK = MLPRegressor(hidden_layer_sizes=(32, 16), learning_rate_init=0.01, random_state=0)
BOOSTED = ensemble.GradientBoostingRegressor(max_depth=5, random_state=0)
FOREST = {"n_estimators": 40, "min_samples_leaf": 5, "random_state": 0}
XGBOOST, LIGHTGBM = {"max_depth": 4, "learning_rate": 0.1, "n_jobs": 1}, {"verbose": -1, "n_jobs": 1}


def scaled(estimator):
    return make_pipeline(StandardScaler(), estimator)


def one_hot(estimator):
    encoder = OneHotEncoder(handle_unknown="ignore", sparse_output=False)
    return make_pipeline(make_column_transformer((encoder, ["hour", "weather"]), remainder=StandardScaler()), estimator)


def bundled_cases():
    def split(name, change=None):
        return partial(drift.in_thirds, drift.bundled(name), drift=change)

    def dearer(rows):
        return rows.assign(target=1.4 * rows.target + 400_000 * rows.x2)

    tumours, digits = split("breast_cancer", drift.miscalibrated(1.25)), split("digits", drift.moved_by_a_pixel)
    costs = drift.bundled("diabetes").assign(target=lambda rows: 1000 * rows.target)
    yield "Tumours, logistic", LOGISTIC, tumours
    yield "Tumours, scaled logistic", scaled(LOGISTIC), tumours
    yield "Tumours, forest", ensemble.RandomForestClassifier(**FOREST), tumours
    yield "Tumours, XGBoost", xgboost.XGBClassifier(**XGBOOST), tumours
    yield "Tumours, LightGBM", LGBMClassifier(**LIGHTGBM), tumours
    yield "Cultivars, logistic", LOGISTIC, split("wine", drift.miscalibrated(1.25))
    yield "Cultivars with no drift, logistic", LOGISTIC, split("wine")
    yield "Digits, logistic", LOGISTIC, digits
    yield "Digits, network", MLPClassifier((64,), max_iter=300, random_state=0), digits
    yield "Costs in the 100,000s, ridge", scaled(Ridge()), partial(drift.in_thirds, costs, drift=dearer)


def cases_from(folder):
    wine = drift.red_wine(folder)
    in_other_units = partial(drift.in_thirds, wine, drift=lambda rows: rows.assign(alcohol=10 * rows.alcohol))
    good = partial(drift.in_thirds, wine.assign(target=1 * (wine.target >= 6)), drift=drift.miscalibrated(1.15))
    yield "Wine in other units, ridge", scaled(Ridge()), in_other_units
    yield "Good wine, boosted trees", ensemble.GradientBoostingClassifier(random_state=0), good
    yield "Good wine, forest", ensemble.RandomForestClassifier(**FOREST), good
    yield "Good wine, XGBoost", xgboost.XGBClassifier(**XGBOOST), good
    yield "Good wine, LightGBM", LGBMClassifier(**LIGHTGBM), good
    for rows in (100, 2000):
        hires, name = partial(drift.bike_hires, folder, new_rows=rows), f"Bike hires, {rows:,} rows"
        yield f"{name}, ridge", one_hot(Ridge()), hires
        yield f"{name}, network", one_hot(NETWORK), hires
        yield f"{name}, boosted trees", one_hot(BOOSTED), hires
        yield f"{name}, XGBoost", xgboost.XGBRegressor(**XGBOOST), partial(hires, as_text=False)
        yield f"{name}, LightGBM", LGBMRegressor(**LIGHTGBM), partial(hires, as_text=False)
    yield f"{name}, Poisson", one_hot(PoissonRegressor(alpha=0.01)), hires
    yield f"{name}, forest", one_hot(ensemble.RandomForestRegressor(**FOREST)), hires


def by_the_library(fitted, new, test):
    """The skill after the library's own refresh of the leaves, with its defaults. NaN where it has none."""
    features, others = drift.features_of(new), drift.features_of(test)
    if isinstance(fitted, xgboost.XGBModel):
        settings = fitted.get_xgb_params() | {"process_type": "update", "updater": "refresh", "refresh_leaf": True}
        old = fitted.get_booster()
        refreshed = xgboost.train(
            settings, xgboost.DMatrix(features, new.target), old.num_boosted_rounds(), xgb_model=old
        )
        found = refreshed.predict(xgboost.DMatrix(others))
    elif isinstance(fitted, LGBMModel):
        found = fitted.booster_.refit(features, new.target).predict(others)
    else:
        return np.nan
    return drift.skill(np.stack([1 - found, found], axis=1) if hasattr(fitted, "classes_") else found, test)


def skills(estimator, split, seed, folder):
    """Of the old model, onnxfit's, the refit, and the library's refresh."""
    old, new, test = split(seed)
    fitted, refitted = (clone(estimator).fit(drift.features_of(rows), rows.target.to_numpy()) for rows in (old, new))
    upload, refit = (drift.as_onnx(each, drift.features_of(old)) for each in (fitted, refitted))
    (folder / "old.onnx").write_bytes(upload)
    new.to_csv(folder / "new.csv", index=False)
    ours = run_job(folder / "old.onnx", folder / "new.csv", folder, checked=True).model
    found = [drift.skill(drift.predictions_of(model, test), test) for model in (upload, ours, refit)]
    return [*found, by_the_library(fitted, new, test)]


def line(name, figures):
    return " | ".join([f"| {name}", *("" if np.isnan(each) else f"{each:.3f}" for each in figures)]) + " |"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, nargs="?")
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--first-seed", type=int, default=200)
    given = parser.parse_args()
    seeds, table = range(given.first_seed, given.first_seed + given.seeds), []
    print("| case | old model | onnxfit | refit | the library's refresh |\n| --- | --- | --- | --- | --- |")
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        for name, estimator, split in [*bundled_cases(), *(cases_from(given.folder) if given.folder else ())]:
            table.append(np.mean([skills(estimator, split, seed, Path(folder)) for seed in seeds], axis=0))
            print(line(name, table[-1]), flush=True)
    table = np.array(table).clip(min=0)  # one hopeless old model would swamp its mean
    boosters = ~np.isnan(table[:, 3])
    for name, part in (("scikit-learn", table[~boosters]), ("XGBoost and LightGBM", table[boosters])):
        print(line(f"Mean of the {len(part)} cases of {name}", part.mean(axis=0)))
    old, ours, refit, _ = table.T
    sys.exit(int((ours < np.maximum(old, refit) - BEHIND).any() or ours.mean() < refit.mean()))


if __name__ == "__main__":
    main()
