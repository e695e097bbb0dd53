"""Linear models are solved to convergence, whatever their scales, and drawn towards the old weights."""

import numpy as np
import pytest
from sklearn.decomposition import TruncatedSVD
from sklearn.linear_model import (
    Lasso,
    LinearRegression,
    LogisticRegression,
    PoissonRegressor,
    Ridge,
    RidgeClassifier,
    SGDClassifier,
)
from sklearn.metrics import mean_poisson_deviance
from sklearn.multiclass import OneVsRestClassifier
from sklearn.neural_network import MLPRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import PolynomialFeatures, StandardScaler

from onnxfit.planning import validation
from onnxfit.training.solving import model as solved_model
from onnxfit.training.solving import rows as solved_rows
from onnxfit.training.solving import solver
from tests import models
from tests.jobs import predict, without_numbers
from tests.models import model_of, node, random
from tests.training.solving.estimators import (
    COUNTS,
    NUMBERS,
    THREE,
    TWO,
    UNITS,
    converted,
    fitted_before_the_drift,
    outputs,
    quality,
    rows,
    scaled,
)

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

EXACTLY = {"optimizer": {"kind": "lbfgs", "learning_rate": 1}}
LOGISTIC = LogisticRegression(solver="newton-cholesky")


def unpenalised_logistic(**options):
    return scaled(LogisticRegression(C=1e12, tol=1e-10, max_iter=10_000, **options))


def test_least_squares_is_solved_with_features_and_a_target_of_any_scale(bench):
    new = rows(NUMBERS, 300, seed=1)

    job = bench.train(fitted_before_the_drift(Ridge(), NUMBERS), new, **EXACTLY)

    best = LinearRegression(tol=0).fit(np.float64(new["X"] / UNITS), new["target"]).predict(new["X"] / UNITS)
    np.testing.assert_allclose(predict(job.model, new).ravel(), best, atol=1e-4 * best.std())
    assert (job.spec.optimizer.pull, job.result.measured_on) == (0, "train")


@pytest.mark.parametrize("task", [TWO, THREE])
def test_logistic_regression_with_weights_for_rows_and_classes_is_solved(bench, task):
    new, weights = rows(task, 400, seed=1), np.random.default_rng(0).uniform(0, 2, 400)
    by_class = [1.0, 3.0, 0.5][: new["target"].max() + 1]
    spec = {"sample_weight": "w", "losses": [{"class_weights": by_class}], **EXACTLY}

    job = bench.train(fitted_before_the_drift(LOGISTIC, task), new | {"w": weights}, **spec)

    best = unpenalised_logistic(class_weight=dict(enumerate(by_class)))
    best.fit(np.float64(new["X"]), new["target"], logisticregression__sample_weight=weights)
    np.testing.assert_allclose(outputs(job.model, new["X"])[1], best.predict_proba(new["X"]), atol=1e-3)


@pytest.mark.parametrize("intercept", [-2e4, -3e9])
def test_an_intercept_far_below_zero_is_no_mask(bench, intercept):
    model = models.mlp((10, 1))
    model.graph.initializer[1].raw_data = np.float32([intercept]).tobytes()

    assert [weight.trainable for weight in bench.inspect(model).description.weights] == [True, True]


def test_an_exponential_output_is_solved_as_a_poisson_regression(bench):
    new = rows(COUNTS, 400, seed=1)

    job = bench.train(fitted_before_the_drift(scaled(PoissonRegressor()), COUNTS), new, **EXACTLY)

    best = scaled(PoissonRegressor(alpha=0, tol=1e-10)).fit(np.float64(new["X"]), new["target"]).predict(new["X"])
    np.testing.assert_allclose(predict(job.model, new).ravel(), best, rtol=1e-3)
    assert job.spec.losses[0].kind == "poisson"
    assert job.result.after.loss == pytest.approx(mean_poisson_deviance(new["target"], best), rel=1e-4)


def layer(features=10):
    return model_of(
        [node("MatMul", ["X", "W"], ["Y"])], {"X": ["N", features]}, {"Y": ["N", 1]}, {"W": random(0, 10, 1)}
    )


@pytest.mark.parametrize(
    ("penalty", "best"),
    [({"l2": 0.3}, Ridge(30, fit_intercept=False)), ({"l1": 0.4}, Lasso(0.2, fit_intercept=False, tol=1e-9))],
    ids=["l2", "l1"],
)
def test_a_penalty_gives_scikit_learns_solution(bench, penalty, best):
    data = models.regression(100)

    job = bench.train(layer(), data, penalty=penalty, **EXACTLY)

    expected = best.fit(data["X"], data["target"].ravel()).coef_
    np.testing.assert_allclose(models.initializers(job.model)["W"].ravel(), expected, atol=2e-3)
    assert job.curves[f"train/penalty/{next(iter(penalty))}"][-1] > 0


def test_a_penalty_on_weights_of_very_different_sizes_is_solved_too(bench):
    data, units = models.regression(100), np.float32(10.0 ** np.arange(-5, 5))
    data["X"] *= units

    job = bench.train(layer(), data, penalty={"l2": 0.3}, **EXACTLY)

    features = np.float64(data["X"])
    best = features @ np.linalg.solve(features.T @ features + 30 * np.eye(10), features.T @ data["target"])
    np.testing.assert_allclose(predict(job.model, data), best, atol=1e-3)


def test_preserve_pulls_by_the_weights_own_distance(bench):
    data, start = models.regression(100), random(0, 10, 1)

    job = bench.train(layer(), data, preserve={"weights": 0.5}, **EXACTLY)

    change = Ridge(50, fit_intercept=False).fit(data["X"], data["target"] - data["X"] @ start).coef_
    np.testing.assert_allclose(models.initializers(job.model)["W"].ravel(), start.ravel() + change.ravel(), atol=1e-4)


@pytest.mark.parametrize("frozen", ["W0", "b0"])
def test_a_frozen_weight_keeps_its_bytes_and_the_other_is_solved(bench, frozen):
    model, data = models.mlp((10, 1)), models.regression(100)

    job = bench.train(model, data, freeze=[frozen], **EXACTLY)

    before, after = models.initializers(model), models.initializers(job.model)
    errors = predict(job.model, data) - data["target"]
    assert after[frozen].tobytes() == before[frozen].tobytes()
    np.testing.assert_allclose(errors.mean() if frozen == "W0" else data["X"].T @ errors / 100, 0, atol=1e-4)


@pytest.mark.parametrize(
    "estimator", [Ridge(), MLPRegressor(hidden_layer_sizes=(8,), solver="lbfgs", random_state=0)], ids=["ridge", "mlp"]
)
def test_other_units_give_the_same_model(bench, estimator):
    old, new, test = (rows(NUMBERS, 300, seed, drift) for seed, drift in [(0, 0), (1, 1), (2, 1)])
    estimator.fit((old["X"] / UNITS) - 5, (old["target"] - 50_000) / 10_000)
    layers = estimator.coefs_ if hasattr(estimator, "coefs_") else [estimator.coef_[:, None]]
    biases = estimator.intercepts_ if hasattr(estimator, "coefs_") else [np.array([estimator.intercept_])]
    scores = []
    for units, target_unit in [(UNITS, 1.0), (UNITS[::-1] * 64, 2.0**-20)]:
        stored = {f"{kind}{at}": each for kind, part in (("W", layers), ("b", biases)) for at, each in enumerate(part)}
        stored["b0"], stored["W0"] = stored["b0"] - 5 * stored["W0"].sum(0), stored["W0"] / units[:, None]
        last = len(layers) - 1
        stored[f"W{last}"] = stored[f"W{last}"] * 10_000 * target_unit
        stored[f"b{last}"] = (stored[f"b{last}"] * 10_000 + 50_000) * target_unit
        nodes = [node("Gemm", ["X", "W0", "b0"], ["sum0"])]
        nodes += [node("Relu", ["sum0"], ["hidden"]), node("Gemm", ["hidden", "W1", "b1"], ["sum1"])] * last
        model = model_of(
            nodes, {"X": ["N", 5]}, {f"sum{last}": ["N", 1]}, {k: np.float32(v) for k, v in stored.items()}
        )
        data, unseen = (
            {"X": each["X"] / UNITS * units, "target": each["target"] * target_unit} for each in (new, test)
        )
        job = bench.train(model, data)
        assert job.spec.optimizer.kind == "lbfgs"
        scores.append(quality(job.model, unseen))

    assert scores[0] == pytest.approx(scores[1], abs=0.01 if last else 1e-4)
    assert scores[0] > (0.8 if last else 0.65)


def test_a_few_new_rows_and_the_old_weights_beat_a_refit(bench):
    generator = np.random.default_rng(0)
    slope = generator.normal(size=30)

    def draw(count, factor):
        x = np.float32(generator.normal(size=(count, 30)))
        return {"X": x, "target": np.float32(factor * (x @ slope + 3) + generator.normal(0, 2, count))}

    old, new, test = draw(2000, 1), draw(45, 1.8), draw(2000, 1.8)
    upload, refit = (converted(Ridge().fit(each["X"], each["target"]), each["X"]) for each in (old, new))

    job = bench.train(upload, new)

    assert quality(job.model, test) > max(quality(upload, test), quality(refit, test)) + 0.03
    assert job.spec.optimizer.pull >= 10


@pytest.mark.parametrize("column", [0, 1, 4])
def test_one_outlier_does_not_stop_the_learning(bench, column):
    upload, new, test = fitted_before_the_drift(scaled(LOGISTIC), TWO), rows(TWO, 400, 1), rows(TWO, 2000, 2)
    clean = bench.train(upload, new)
    new["X"][7, column] = 99_999

    job = bench.train(upload, new, keep_best=False, mismatch="train")

    refit = scaled(LOGISTIC).fit(*new.values()).score(*test.values())
    assert quality(job.model, test) > min(refit, quality(clean.model, test)) - 0.02


@pytest.mark.parametrize("count", [1, 2, 5])
@pytest.mark.parametrize(("estimator", "task"), [(Ridge(), NUMBERS), (LOGISTIC, THREE)], ids=["ridge", "logistic"])
def test_a_handful_of_rows_leaves_the_model_as_it_is(bench, estimator, task, count):
    job = bench.train(fitted_before_the_drift(scaled(estimator), task), rows(task, count, seed=1, drift=0))

    assert job.result.kept_original


def test_rows_with_no_noise_are_fitted_exactly(bench):
    job = bench.train(models.mlp((10, 1)), models.regression(100))

    assert quality(job.model, models.regression(100, seed=1)) > 1 - 1e-6


@pytest.mark.parametrize(
    ("estimator", "task"),
    [
        (make_pipeline(StandardScaler(), PolynomialFeatures(2), Ridge()), NUMBERS),
        (make_pipeline(StandardScaler(), TruncatedSVD(4, random_state=0), LOGISTIC), TWO),
        (scaled(SGDClassifier("log_loss", random_state=0)), THREE),
        (scaled(RidgeClassifier()), THREE),
        (OneVsRestClassifier(scaled(LOGISTIC)), TWO),
        (OneVsRestClassifier(scaled(LOGISTIC)), THREE),
    ],
    ids=["polynomial", "projected", "sgd", "ridge classifier", "one against one", "one against the rest"],
)
def test_pipelines_are_solved_and_level_with_a_refit(bench, estimator, task):
    upload, new, test = fitted_before_the_drift(estimator, task), rows(task, 400, seed=1), rows(task, 2000, seed=2)

    job = bench.train(upload, new)

    assert job.spec.optimizer.kind == "lbfgs"
    assert without_numbers(job.model) == without_numbers(upload)
    assert all("components" not in name and "transform" not in name for name in job.result.trained_weights)
    assert quality(job.model, test) > quality(converted(estimator.fit(*new.values()), new["X"]), test) - 0.03
    assert np.isfinite(outputs(job.model, test["X"])[-1]).all()


def test_a_new_head_on_a_frozen_trunk_is_solved(bench):
    model, data = models.mlp((10, 24, 5)), models.classification(300, classes=3)
    data["target"][::4] = np.arange(75) % 3  # so that no plane separates the classes

    job = bench.train(model, data, head={}, freeze=["*"], **EXACTLY)
    automatic = bench.check(model, data, head={}, freeze=["*"])

    weights = models.initializers(model)
    features = np.float64(np.tanh(data["X"] @ weights["W0"] + weights["b0"]))
    best = unpenalised_logistic().fit(features, data["target"]).predict_proba(features)
    assert job.result.after.loss == pytest.approx(-np.log(best[np.arange(300), data["target"]]).mean(), rel=1e-4)
    assert automatic.spec.optimizer.kind == "lbfgs"


def test_a_network_with_even_scales_takes_gradient_steps_unless_lbfgs_is_asked_for(bench):
    model, data = models.mlp(), models.regression(200)

    job = bench.train(model, data, optimizer={"kind": "lbfgs"})

    assert bench.check(model, data).spec.optimizer.kind == "adam"
    assert quality(job.model, models.regression(200, seed=1)) > 0.95


def test_rows_that_the_user_holds_out_are_never_fitted(bench):
    model, new = fitted_before_the_drift(Ridge(), NUMBERS), rows(NUMBERS, 200, seed=1) | {"day": np.arange(200)}
    spec = {"validation": {"fraction": 0.25, "order_by": "day"}, "optimizer": {"kind": "lbfgs", "pull": 0}}

    job = bench.train(model, new, **spec)

    earlier = np.float64(new["X"][:150] / UNITS), new["target"][:150]
    best = LinearRegression(tol=0).fit(*earlier).predict(new["X"] / UNITS)
    np.testing.assert_allclose(predict(job.model, new).ravel(), best, atol=1e-4 * best.std())
    assert job.curves["validation/loss"][-1] == pytest.approx(job.result.after.loss, rel=1e-4)


def test_each_fold_is_scored_by_a_fit_that_lacks_it(bench):
    model, new = fitted_before_the_drift(Ridge(), NUMBERS), rows(NUMBERS, 30, seed=1)

    job = bench.train(model, new, validation={"folds": 30}, **EXACTLY)

    features = np.c_[np.float64(new["X"] / UNITS), np.ones(30)]
    hat = features @ np.linalg.pinv(features)
    left_out = (new["target"] - hat @ new["target"]) / (1 - np.diag(hat))
    assert job.result.after.loss == pytest.approx(np.square(left_out).mean(), rel=1e-3)


def test_many_rows_stream_from_a_file_and_all_of_them_are_fitted(bench, monkeypatch):
    for module, name, value in [
        (validation, "_MOST_ROWS_IN_SOLVED_FOLDS", 500),
        (solved_rows, "_MOST_BYTES_IN_MEMORY", 1000),
        (solved_rows, "_MOST_NUMBERS_REUSED", 1000),
        (solved_model, "_BYTES_IN_A_CHUNK", 100_000),
        (solver, "_MOST_SAMPLED", 500),
    ]:
        monkeypatch.setattr(module, name, value)
    new = rows(TWO, 3000, seed=1)

    job = bench.train(fitted_before_the_drift(LOGISTIC, TWO), new, optimizer={"kind": "lbfgs", "pull": 0})

    best = unpenalised_logistic().fit(np.float64(new["X"]), new["target"])
    np.testing.assert_allclose(outputs(job.model, new["X"])[1], best.predict_proba(new["X"]), atol=1e-3)
    assert (job.spec.validation.refit, job.result.measured_on) == (True, "cross_validation")
