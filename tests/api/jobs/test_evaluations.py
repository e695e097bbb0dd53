"""Scores are held against scikit-learn's own, on the estimator that the file was made from."""

import numpy as np
import onnx
import onnxruntime
import pytest
from onnxruntime.quantization import CalibrationDataReader, quantize_static
from skl2onnx import to_onnx
from sklearn import metrics
from sklearn.ensemble import GradientBoostingClassifier, RandomForestClassifier, RandomForestRegressor
from sklearn.linear_model import LogisticRegression

from tests import models
from tests.service import expect, refusal


def post(service, model, data, route="evaluations", **spec):
    ids = {"model_id": service.upload_model(model)["id"], "dataset_id": service.upload_dataset(data)["id"]}
    return service.http.post(f"/v1/{route}", json=ids | spec)


@pytest.mark.parametrize(
    ("estimator", "names", "zipmap"),
    [
        (LogisticRegression(), ["owl", "cat", "emu"], True),
        (RandomForestClassifier(20, max_depth=2, random_state=0), ["owl", "cat", "emu"], False),
        (GradientBoostingClassifier(n_estimators=5, random_state=0), ["yes", "no"], True),
    ],
    ids=lambda each: type(each).__name__,
)
def test_classifier_scores_as_in_scikit_learn_even_if_it_cannot_train(service, estimator, names, zipmap):
    old, new = (models.classification(150, classes=len(names), seed=seed) for seed in (0, 1))
    old["target"], new["target"] = (np.array(names)[each["target"]] for each in (old, new))
    model = to_onnx(estimator.fit(old["X"], old["target"]), old["X"][:1], options={"zipmap": zipmap})

    found = expect(post(service, model, new), 200).json()

    true, predicted = new["target"], estimator.predict(new["X"])
    assert found["scores"]["loss"] == pytest.approx(metrics.log_loss(true, estimator.predict_proba(new["X"])), rel=1e-4)
    assert found["scores"]["accuracy"] == pytest.approx(metrics.accuracy_score(true, predicted))
    assert found["scores"]["f1"] == pytest.approx(metrics.f1_score(true, predicted, average="macro"))
    assert found["confusion"] == metrics.confusion_matrix(true, predicted).tolist()
    assert [each["name"] for each in found["per_class"]] == found["spec"]["classes"] == sorted(names)
    assert (found["rows"], found["predictions"], found["warnings"]) == (150, None, [])


def test_regression_is_measured_on_every_row_and_shows_real_pairs(service):
    data = models.regression(10_500)
    forest = RandomForestRegressor(3, max_depth=4, random_state=0).fit(data["X"][:300], data["target"][:300, 0])
    true, predicted = data["target"][:, 0], forest.predict(data["X"])

    found = expect(post(service, to_onnx(forest, data["X"][:1]), data, batch_size=1000), 200).json()

    assert found["rows"] == 10_500
    assert found["scores"]["loss"] == pytest.approx(metrics.mean_squared_error(true, predicted), rel=1e-5)
    assert found["scores"]["r2"] == pytest.approx(metrics.r2_score(true, predicted), rel=1e-5)
    pairs = np.array([found["predictions"]["true"], found["predictions"]["predicted"]]).T
    apart = np.abs(pairs[:, None] - np.stack([true, predicted], axis=1)).max(axis=2)
    assert apart.min(axis=1).max() < 1e-5
    assert len(set(apart.argmin(axis=1))) == 200


def test_quantised_softmax_is_not_taken_for_logits(service, tmp_path):
    class Rows(CalibrationDataReader):
        def get_next(self):
            return next(rows, None)

    data = models.classification(200, classes=40)
    rows, file = iter([{"X": data["X"]}]), tmp_path / "int8.onnx"
    quantize_static(models.mlp((10, 40), "Softmax"), file, Rows())
    (probabilities,) = onnxruntime.InferenceSession(file).run(None, {"X": data["X"]})

    found = expect(post(service, onnx.load(file), data), 200).json()

    assert found["spec"]["losses"][0]["output_kind"] == "probabilities"
    assert found["scores"]["accuracy"] == pytest.approx(np.mean(probabilities.argmax(1) == data["target"]))


def test_evaluation_agrees_with_a_jobs_result_and_stores_nothing(service, model_id, dataset_id, holdings):
    job, _ = service.train(model_id, dataset_id, epochs=1, validation=None)
    before = holdings()

    for side, id in {"before": model_id, "after": job["result"]["model_id"]}.items():
        found = expect(
            service.http.post("/v1/evaluations", json={"model_id": id, "dataset_id": dataset_id}), 200
        ).json()
        assert found["scores"] == pytest.approx(job["result"][side], rel=1e-5)
    assert found["predictions"]["true"] == job["result"]["predictions"]["true"]
    assert holdings() == before


@pytest.mark.parametrize(
    ("spec", "named"),
    [({"epochs": 3}, "epochs: no such field"), ({"target": "price"}, "'price'"), ({"metrics": ["auc"]}, "'auc'")],
)
def test_spec_that_does_not_fit_is_refused(service, model_id, dataset_id, spec, named):
    answer = service.http.post("/v1/evaluations", json={"model_id": model_id, "dataset_id": dataset_id} | spec)

    assert named in refusal(answer)["detail"]


def test_operator_that_nothing_can_run_is_named(service):
    nodes = [models.node("Wobble", ["X"], ["y"], domain="vendor")]
    model = models.model_of(nodes, {"X": ["N", 10]}, {"y": ["N", 1]}, domains={"vendor": 1})

    assert "Wobble" in refusal(post(service, model, models.regression()))["detail"]


def test_plan_is_the_job_that_would_be_queued(service, model_id, dataset_id, holdings):
    spec, before = {"model_id": model_id, "dataset_id": dataset_id, "epochs": 1, "compile": "off"}, holdings()

    plan = expect(service.http.post("/v1/plans", json=spec), 200).json()

    assert holdings() == before
    job = expect(service.http.post("/v1/jobs", json=spec), 202).json()
    service.wait(job["id"])
    assert plan == {key: job[key] for key in ("spec", "warnings", "progress")}
    assert refusal(service.http.post("/v1/plans", json=spec | {"target": "price"}))["code"] == "unknown_column"
