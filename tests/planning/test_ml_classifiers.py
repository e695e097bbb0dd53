"""Two-class models from scikit-learn are scored and trained by what their label output says."""

import numpy as np
import pytest
from skl2onnx import to_onnx
from sklearn.linear_model import RidgeClassifier
from sklearn.svm import SVC, LinearSVC

from onnxfit.spec import EvaluationSpec
from onnxfit.tasks import evaluate
from tests import models
from tests.jobs import predict

pytestmark = pytest.mark.filterwarnings("ignore:Attribute `prob[AB]_` was deprecated")  # skl2onnx reads them


def labelled(names, seed):
    data = models.classification(60, classes=2, seed=seed)
    return data | {"target": np.array(names)[data["target"]]}


def fitted(estimator, names):
    data = labelled(names, seed=0)
    return to_onnx(estimator.fit(data["X"], data["target"]), data["X"][:1])


def accuracy(bench, model, data):
    spec = EvaluationSpec(model_id=bench.model_id(model), dataset_id=bench.dataset_id(data))
    return evaluate.run(spec, bench.files, bench.scratch()).scores.accuracy


@pytest.mark.parametrize("names", [[0, 1], [1, 2], ["cat", "owl"]], ids=str)
@pytest.mark.parametrize("kind", [SVC, LinearSVC, RidgeClassifier])
def test_accuracy_is_that_of_the_models_own_labels(bench, kind, names):
    model, data = fitted(estimator := kind(), names), labelled(names, seed=1)

    assert accuracy(bench, model, data) == pytest.approx(estimator.score(data["X"], data["target"]))


def test_rows_of_one_class_are_not_taken_for_probabilities(bench):
    model, data = fitted(estimator := LinearSVC(), [1, 2]), labelled([1, 2], seed=1)
    ones = {name: column[data["target"] == 1] for name, column in data.items()}

    assert accuracy(bench, model, ones) == pytest.approx(estimator.score(ones["X"], ones["target"]))


@pytest.mark.parametrize("init", ["keep", "glorot"])
def test_label_follows_the_one_score_that_is_trained(bench, init):
    data = labelled([1, 0], seed=1)  # the opposite of what it has learned

    job = bench.train(fitted(LinearSVC(), [0, 1]), data, optimizer={"learning_rate": 0.3}, init=init)

    labels = predict(job.model, data, "label")
    assert labels.tolist() == (predict(job.model, data, "probabilities")[:, 0] > 0).tolist()
    assert job.result.after.accuracy == pytest.approx(np.mean(labels == data["target"]))
    assert job.result.after.accuracy > 0.9
