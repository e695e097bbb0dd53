"""Tree ensembles keep their splits and get new leaf values."""

import numpy as np
import pytest
from catboost import CatBoostClassifier, CatBoostRegressor
from lightgbm import LGBMClassifier, LGBMRegressor
from sklearn import ensemble
from sklearn.calibration import CalibratedClassifierCV
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.tree import DecisionTreeRegressor
from xgboost import XGBClassifier, XGBRegressor

from onnxfit.errors import InvalidSpec
from onnxfit.training.solving import solver
from onnxfit.training.solving.parts import leaves
from tests.jobs import without_numbers
from tests.training.solving.estimators import (
    COUNTS,
    NUMBERS,
    THREE,
    TWO,
    attributes,
    converted,
    fitted_before_the_drift,
    outputs,
    quality,
    rows,
    scaled,
    trees_of,
    with_the_newer_operator,
)

FEW = {"n_estimators": 15, "random_state": 0}
FOREST = ensemble.RandomForestClassifier(min_samples_leaf=3, **FEW)
BOOSTED, BOOSTED_NUMBERS = ensemble.GradientBoostingClassifier(**FEW), ensemble.GradientBoostingRegressor(**FEW)
XGBOOST, LIGHTGBM = {"n_jobs": 1, "max_depth": 4, **FEW}, {"n_jobs": 1, "verbose": -1, **FEW}
CATBOOST = {"verbose": 0, "allow_writing_files": False, "thread_count": 1, "depth": 4, **FEW}
CLASSIFIERS = {
    "forest": FOREST,
    "extra trees": ensemble.ExtraTreesClassifier(**FEW),
    "boosted": BOOSTED,
    "xgboost": XGBClassifier(**XGBOOST),
    "lightgbm": LGBMClassifier(**LIGHTGBM),
    "catboost": CatBoostClassifier(**CATBOOST),
    "calibrated": CalibratedClassifierCV(FOREST, cv=2),
    "isotonic": CalibratedClassifierCV(BOOSTED, cv=2, method="isotonic"),
    "stack": ensemble.StackingClassifier([("trees", FOREST), ("line", scaled(LogisticRegression()))], cv=2),
}
REGRESSORS = {
    "forest": (scaled(ensemble.RandomForestRegressor(**FEW)), NUMBERS, {}),
    "boosted": (ensemble.HistGradientBoostingRegressor(max_iter=15), NUMBERS, {}),
    "xgboost": (XGBRegressor(**XGBOOST), NUMBERS, {}),
    "xgboost, one row at a time": (XGBRegressor(**XGBOOST), NUMBERS, {"batch": 1}),
    "xgboost, poisson": (XGBRegressor(objective="count:poisson", **XGBOOST), COUNTS, {}),
    "lightgbm, in parts": (LGBMRegressor(**LIGHTGBM), NUMBERS, {"split": 6}),
    "catboost": (CatBoostRegressor(**CATBOOST), NUMBERS, {}),
    "stack": (ensemble.StackingRegressor([("trees", BOOSTED_NUMBERS), ("line", scaled(Ridge()))], cv=2), NUMBERS, {}),
}


def splits_of(model):
    found = [attributes(node) for node in trees_of(model)]
    return [{name: value for name, value in each.items() if name.startswith("nodes_")} for each in found]


def refreshed(bench, upload, task, **spec):
    job = bench.train(upload, rows(task, 400, seed=1), **spec)
    assert without_numbers(job.model) == without_numbers(upload)
    assert splits_of(job.model) == splits_of(upload)
    return job


def far_and_wide(features):
    """Rows for leaves that the new data never reached."""
    return np.float32(features * np.random.default_rng(0).lognormal(0, 0.5, features.shape))


@pytest.mark.parametrize("task", [TWO, THREE])
@pytest.mark.parametrize("kind", CLASSIFIERS)
def test_a_classifier_learns_the_drift_and_its_probabilities_stay_probabilities(bench, kind, task):
    upload, test = fitted_before_the_drift(CLASSIFIERS[kind], task), rows(task, 1500, seed=2)

    job = refreshed(bench, upload, task)

    labels, probabilities = outputs(job.model, far_and_wide(test["X"]))
    assert quality(job.model, test) > quality(upload, test) + 0.1
    assert 0 <= probabilities.min() <= probabilities.max() <= 1 + 1e-6
    np.testing.assert_allclose(probabilities.sum(axis=1), 1, atol=1e-5)
    np.testing.assert_allclose(probabilities[np.arange(1500), labels.ravel()], probabilities.max(axis=1), atol=1e-6)


@pytest.mark.parametrize("task", [TWO, THREE])
def test_a_refreshed_forest_can_be_refreshed_again(bench, task):
    first = refreshed(bench, fitted_before_the_drift(FOREST, task), task).model
    test = rows(task, 1500, seed=4, drift=-1)

    second = bench.train(first, rows(task, 400, seed=3, drift=-1)).model

    probabilities = outputs(second, far_and_wide(test["X"]))[1]
    assert quality(second, test) > quality(first, test) + 0.1
    assert 0 <= probabilities.min() <= probabilities.max() <= 1 + 1e-6
    np.testing.assert_allclose(probabilities.sum(axis=1), 1, atol=1e-5)


@pytest.mark.parametrize("kind", REGRESSORS)
def test_a_regressor_learns_the_drift(bench, kind):
    estimator, task, options = REGRESSORS[kind]
    upload, test = fitted_before_the_drift(estimator, task, **options), rows(task, 1500, seed=2)

    job = refreshed(bench, upload, task)

    assert quality(upload, test) < 0.05
    assert quality(job.model, test) > (0.3 if task == COUNTS else 0.65)


@pytest.mark.parametrize("kind", ["forest", "xgboost", "lightgbm", "catboost", "calibrated", "stack"])
def test_the_solvers_own_loss_is_that_of_the_written_file(bench, kind):
    upload = fitted_before_the_drift(CLASSIFIERS[kind], TWO)

    job = refreshed(bench, upload, TWO, optimizer={"kind": "lbfgs", "learning_rate": 1, "pull": 1})

    assert job.curves["train/loss"][-1] == pytest.approx(job.result.after.loss, rel=1e-4)


@pytest.mark.parametrize(
    ("estimator", "task", "scores"),
    [(ensemble.RandomForestRegressor(**FEW), NUMBERS, 1), (FOREST, TWO, 1), (FOREST, THREE, 3)],
    ids=["numbers", "two classes", "three classes"],
)
def test_the_newer_operator_is_refreshed_too(bench, estimator, task, scores):
    upload, test = with_the_newer_operator(fitted_before_the_drift(estimator, task), scores), rows(task, 1500, seed=2)

    job = refreshed(bench, upload, task)

    truth = np.eye(3)[test["target"]] if scores == 3 else test["target"][:, None]
    before, after = (np.square(outputs(model, test["X"])[0] - truth).mean() for model in (upload, job.model))
    assert after < 0.6 * before
    if task != NUMBERS:
        (probabilities,) = outputs(job.model, far_and_wide(test["X"]))
        assert 0 <= probabilities.min() <= probabilities.max() <= 1 + 1e-6
        assert scores == 1 or np.allclose(probabilities.sum(axis=1), 1, atol=1e-5)


def test_many_rows_go_through_samples_and_the_kernels_to_the_same_loss(bench, monkeypatch):
    upload, new = fitted_before_the_drift(REGRESSORS["xgboost"][0], NUMBERS), rows(NUMBERS, 6000, seed=1)
    spec = {"optimizer": {"kind": "lbfgs", "learning_rate": 1, "pull": 1}}
    plain = bench.train(upload, new, **spec)
    monkeypatch.setattr(leaves, "_WORTH_KERNELS", 0)
    monkeypatch.setattr(solver, "_MOST_SAMPLED", 300)

    job = bench.train(upload, new, **spec)

    assert job.curves["train/loss"][-1] == pytest.approx(job.result.after.loss, rel=1e-4)
    assert job.result.after.loss == pytest.approx(plain.result.after.loss, rel=0.03)


def test_with_no_pull_a_single_trees_leaves_become_the_means_of_their_rows(bench):
    old, new = rows(NUMBERS, 600, seed=0, drift=0), rows(NUMBERS, 600, seed=1)
    tree = DecisionTreeRegressor(max_depth=3, random_state=0).fit(*old.values())

    job = bench.train(converted(tree, old["X"]), new, optimizer={"kind": "lbfgs", "learning_rate": 1})

    reached = tree.apply(new["X"])
    means = np.bincount(reached, new["target"])[reached] / np.bincount(reached)[reached]
    np.testing.assert_allclose(outputs(job.model, new["X"])[0].ravel(), means, atol=0.02 * new["target"].std())


def test_a_leaf_that_no_row_reaches_follows_its_neighbours(bench):
    steps = np.float32(np.arange(16))[:, None]
    tree = DecisionTreeRegressor().fit(steps, steps.ravel())
    features = np.tile(np.delete(steps, [2, 13], axis=0), (20, 1))
    # Each half of the tree moves its own way, and the two halves' slopes stay.
    noise = np.random.default_rng(0).normal(0, 0.5, len(features))
    new = {"X": features, "target": features.ravel() + np.where(features.ravel() < 8, 6, -6) + noise}

    job = bench.train(converted(tree, steps), new, validation={"duplicates": "apart"})

    np.testing.assert_allclose(outputs(job.model, steps[[2, 13]])[0].ravel(), [8, 7], atol=2)


def test_missing_values_and_categories_reach_the_leaves_that_they_reach_in_onnxruntime(bench):
    old, new = rows(NUMBERS, 1000, seed=0, drift=0), rows(NUMBERS, 500, seed=1)
    for data in (old, new):
        data["X"][:, 4] = np.arange(len(data["X"])) % 7
        data["target"] += np.float32(20_000 * np.isin(data["X"][:, 4], (1, 4, 5)))
        data["X"][::5, 2] = np.nan
    upload = converted(LGBMRegressor(**LIGHTGBM).fit(*old.values(), categorical_feature=[4]), old["X"])

    job = bench.train(upload, new, optimizer={"kind": "lbfgs", "learning_rate": 1, "pull": 1})

    assert b"BRANCH_EQ" in attributes(trees_of(upload)[0])["nodes_modes"]
    assert job.curves["train/loss"][-1] == pytest.approx(job.result.after.loss, rel=1e-4)
    assert quality(job.model, new) > 0.8


def test_a_forest_keeps_a_class_that_the_new_rows_lack(bench):
    upload, new, test = fitted_before_the_drift(FOREST, THREE), rows(THREE, 600, 1, 0.3), rows(THREE, 3000, 2, 0.3)

    job = bench.train(upload, {name: column[new["target"] < 2] for name, column in new.items()})

    absent = {name: column[test["target"] == 2] for name, column in test.items()}
    assert quality(job.model, absent) > quality(upload, absent) - 0.05


@pytest.mark.parametrize("factor", [1000, 0.001])
@pytest.mark.parametrize("estimator", [BOOSTED_NUMBERS, scaled(BOOSTED_NUMBERS)], ids=["alone", "scaled"])
def test_units_that_have_left_the_splits_behind_are_named(bench, estimator, factor):
    new = rows(NUMBERS, 300, seed=1)
    table = dict(zip("abcde", new["X"].T, strict=True)) | {"target": new["target"]}
    upload = fitted_before_the_drift(estimator, NUMBERS)

    as_before = bench.check(upload, table).warnings
    (warning,) = bench.check(upload, table | {"c": table["c"] * factor}, mismatch="train").warnings[-1:]

    assert "splits_do_not_divide" not in [each.code for each in as_before]
    assert warning.code == "splits_do_not_divide"
    assert "'c' reaches the trees as" in warning.detail


@pytest.mark.parametrize(
    ("spec", "words"),
    [
        ({"optimizer": {"learning_rate": 0.01}}, "take no gradient steps"),
        ({"clip_norm": 1}, "`clip_norm`"),
        ({"init": "glorot"}, "`init`"),
    ],
)
def test_settings_of_gradient_steps_are_refused_by_name(bench, spec, words):
    with pytest.raises(InvalidSpec, match=words):
        bench.check(fitted_before_the_drift(FOREST, TWO), rows(TWO, 100, seed=1), **spec)


def test_a_forest_of_small_fractions_is_no_forest_of_probabilities(bench):
    old, new, test = (rows(NUMBERS, 500, seed, drift) for seed, drift in [(0, 0), (1, 1), (2, 1)])
    for data in (old, new, test):
        data["target"] = np.abs(data["target"]) / 1e8

    job = bench.train(converted(ensemble.RandomForestRegressor(**FEW).fit(*old.values()), old["X"]), new)

    assert quality(job.model, test) > 0.65


def test_a_forest_with_several_label_outputs_is_refused(bench):
    old = rows(THREE, 200, seed=0)
    forest = ensemble.RandomForestClassifier(2).fit(old["X"], np.c_[old["target"] > 0, old["target"] > 1] * 1)

    assert not bench.inspect(converted(forest, old["X"], options={"zipmap": False})).description.trainable


def test_boosting_that_only_counts_votes_is_refused(bench):
    described = bench.inspect(fitted_before_the_drift(ensemble.AdaBoostClassifier(n_estimators=3), TWO)).description

    assert not described.trainable
    assert "a vote" in described.problems[0].detail
