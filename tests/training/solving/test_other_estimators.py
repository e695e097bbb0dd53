"""Support vector machines and naive Bayes are refreshed, and nearest neighbours are refused."""

import numpy as np
import pytest
from sklearn.ensemble import VotingRegressor
from sklearn.linear_model import Ridge
from sklearn.naive_bayes import BernoulliNB, CategoricalNB, GaussianNB, MultinomialNB
from sklearn.neighbors import KNeighborsClassifier, KNeighborsRegressor, RadiusNeighborsRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import KBinsDiscretizer
from sklearn.svm import SVC, SVR

from onnxfit.errors import InvalidSpec
from tests.jobs import without_numbers
from tests.models import initializers
from tests.training.solving.estimators import (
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
)

pytestmark = pytest.mark.filterwarnings("ignore:.*`prob(A_|B_|ability)`.* was deprecated")

WITH_PROBABILITIES = scaled(SVC(probability=True, random_state=0))
BINNED = make_pipeline(KBinsDiscretizer(4, encode="ordinal", quantile_method="linear"), CategoricalNB())
CASES = {
    "svr": (scaled(SVR(C=20_000)), NUMBERS),
    "svc": (scaled(SVC()), TWO),
    "svc, three classes": (scaled(SVC()), THREE),
    "linear svc, three classes": (scaled(SVC(kernel="linear")), THREE),
    "svc with probabilities": (WITH_PROBABILITIES, TWO),
    "svc with probabilities, three classes": (WITH_PROBABILITIES, THREE),
    "gaussian": (GaussianNB(), THREE),
    "bernoulli": (scaled(BernoulliNB()), THREE),
    "multinomial": (MultinomialNB(), TWO),
    "categorical": (BINNED, TWO),
}


@pytest.mark.parametrize("kind", CASES)
def test_it_is_refreshed_as_well_as_by_a_refit(bench, kind):
    estimator, task = CASES[kind]
    upload, new, test = fitted_before_the_drift(estimator, task), rows(task, 300, seed=1), rows(task, 2000, seed=2)

    job = bench.train(upload, new)

    refit = converted(estimator.fit(*new.values()), new["X"])
    assert without_numbers(job.model) == without_numbers(upload)
    assert quality(job.model, test) > max(quality(upload, test) + 0.05, quality(refit, test) - 0.03)


def test_an_svm_keeps_its_vectors_and_its_label_follows_its_probability(bench):
    upload, test = fitted_before_the_drift(WITH_PROBABILITIES, TWO), rows(TWO, 2000, seed=2)

    job = bench.train(upload, rows(TWO, 300, seed=1))

    before, after = (attributes(next(n for n in each.graph.node if "SVM" in n.op_type)) for each in (upload, job.model))
    labels, probabilities = outputs(job.model, test["X"])
    is_decided = np.abs(probabilities[:, 1] - 0.5) > 0.005
    assert after["support_vectors"] == before["support_vectors"]
    assert (labels == probabilities.argmax(axis=1))[is_decided].all()


@pytest.mark.parametrize("estimator", [GaussianNB(), scaled(BernoulliNB())], ids=["gaussian", "bernoulli"])
def test_the_solvers_own_loss_is_that_of_the_written_naive_bayes(bench, estimator):
    upload = fitted_before_the_drift(estimator, THREE)

    job = bench.train(upload, rows(THREE, 300, seed=1), optimizer={"kind": "lbfgs", "learning_rate": 1})

    assert job.curves["train/loss"][-1] == pytest.approx(job.result.after.loss, rel=1e-3)


def test_gaussian_means_move_and_variances_stay_above_zero_where_a_feature_never_varied(bench):
    old, new = rows(THREE, 600, seed=0, drift=0), rows(THREE, 300, seed=1)
    old["X"][old["target"] == 0, 4] = 5
    upload = converted(GaussianNB().fit(*old.values()), old["X"])

    job = bench.train(upload, new)

    before, after = initializers(upload), initializers(job.model)
    assert (after["theta"] != before["theta"]).all()
    assert after["sigma"].min() > 0
    np.testing.assert_allclose(after["sigma_sum_log"], -np.log(2 * np.pi * after["sigma"]).sum(axis=2) / 2, rtol=1e-4)
    assert quality(job.model, rows(THREE, 2000, seed=2)) > 0.6


@pytest.mark.parametrize("options", [{}, {"optim": "cdist"}], ids=["scan", "cdist"])
@pytest.mark.parametrize(
    ("estimator", "task"),
    [
        (KNeighborsRegressor(), NUMBERS),
        (KNeighborsRegressor(weights="distance"), NUMBERS),
        (RadiusNeighborsRegressor(1e5), NUMBERS),
        (KNeighborsClassifier(), THREE),
    ],
    ids=["regressor", "by distance", "by radius", "classifier"],
)
def test_nearest_neighbours_are_refused_with_the_reason(bench, estimator, task, options):
    upload = fitted_before_the_drift(estimator, task, options=options)

    described = bench.inspect(upload).description

    assert not described.trainable
    assert [problem.code for problem in described.problems] == ["nearest_neighbours"]
    with pytest.raises(InvalidSpec, match="nearest stored rows"):
        bench.check(upload, rows(task, 50, seed=1))


def test_neighbours_beside_a_linear_model_keep_their_rows_and_the_job_says_so(bench):
    voters = [("near", scaled(KNeighborsRegressor())), ("line", scaled(Ridge()))]

    job = bench.train(fitted_before_the_drift(VotingRegressor(voters), NUMBERS), rows(NUMBERS, 200, seed=1))

    assert job.result.trained_weights == ["LinearRegressor.coefficients", "LinearRegressor.intercepts"]
    assert "nearest neighbours" in job.warnings["weights_unreached"]
