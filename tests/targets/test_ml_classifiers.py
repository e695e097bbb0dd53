"""Classifiers from scikit-learn are scored and trained by what their label output says."""

import numpy as np
import pytest
from onnx import helper
from skl2onnx import to_onnx
from sklearn.linear_model import LogisticRegression, RidgeClassifier
from sklearn.svm import SVC, LinearSVC, NuSVC

from onnxfit.errors import InvalidSpec
from onnxfit.schemas.tasks import Evaluate
from onnxfit.spec import EvaluationSpec
from tests import models
from tests.jobs import predict

pytestmark = pytest.mark.filterwarnings("ignore:.*`prob(A_|B_|ability)`.* was deprecated")


def labelled(names, seed):
    data = models.classification(60, classes=len(names), seed=seed)
    return data | {"target": np.array(names)[data["target"]]}


def fitted(estimator, names, **options):
    data = labelled(names, seed=0)
    return to_onnx(estimator.fit(data["X"], data["target"]), data["X"][:1], options=options)


def evaluation(bench, model, data, **fields):
    spec = EvaluationSpec(model_id=bench.model_id(model), dataset_id=bench.dataset_id(data), **fields)
    return Evaluate(spec, bench.files, bench.scratch()).run()


def accuracy(bench, model, data, **fields):
    found = evaluation(bench, model, data, **fields)
    assert "labels_differ" not in [warning.code for warning in found.warnings]
    return found.scores.accuracy


@pytest.mark.parametrize("names", [[0, 1], [1, 2], ["cat", "owl"]], ids=str)
@pytest.mark.parametrize("kind", [SVC, LinearSVC, RidgeClassifier])
def test_accuracy_is_that_of_the_models_own_labels(bench, kind, names):
    model, data = fitted(estimator := kind(), names), labelled(names, seed=1)

    assert accuracy(bench, model, data) == pytest.approx(estimator.score(data["X"], data["target"]))


@pytest.mark.parametrize("zipmap", [True, False])
@pytest.mark.parametrize("probability", [True, False])
def test_negated_scores_of_an_svm_are_not_read_backwards(bench, probability, zipmap):
    estimator, data = SVC(probability=probability, random_state=0), labelled(["cat", "owl"], seed=1)
    model = fitted(estimator, ["cat", "owl"], raw_scores=True, zipmap=zipmap)
    labels = (
        estimator.classes_[estimator.predict_proba(data["X"]).argmax(1)]
        if probability
        else estimator.predict(data["X"])
    )

    assert evaluation(bench, model, data).scores.accuracy == pytest.approx(np.mean(labels == data["target"]))


@pytest.mark.parametrize("count", [3, 4])
def test_scores_for_pairs_of_classes_are_refused(bench, count):
    model = fitted(SVC(decision_function_shape="ovo"), range(count), zipmap=False)

    with pytest.raises(InvalidSpec, match="each pair of classes"):
        evaluation(bench, model, labelled(range(count), seed=1))


@pytest.mark.parametrize("batch_size", [1, 7, 100])
def test_label_output_with_another_accuracy_is_told(bench, batch_size):
    estimator, data = NuSVC(probability=True, random_state=0), labelled(["a", "b", "c", "d"], seed=1)
    model = fitted(estimator, ["a", "b", "c", "d"])
    by_scores = np.mean(estimator.classes_[estimator.predict_proba(data["X"]).argmax(1)] == data["target"])

    found = evaluation(bench, model, data, batch_size=batch_size)

    assert found.scores.accuracy == pytest.approx(by_scores)
    assert [warning.code for warning in found.warnings] == ["labels_differ"]
    assert f"accuracy is {estimator.score(data['X'], data['target']):.4g}." in found.warnings[0].detail


def test_scores_that_contradict_the_labels_are_told_whatever_made_them(bench):
    estimator, data = LogisticRegression(), labelled([3, 5, 7], seed=1)
    model = fitted(estimator, [3, 5, 7], raw_scores=True, zipmap=False)
    model.graph.node.append(helper.make_node("Neg", ["probabilities"], ["negated"]))
    model.graph.output[1].name = "negated"

    (warning,) = evaluation(bench, model, data).warnings

    assert f"accuracy is {estimator.score(data['X'], data['target']):.4g}." in warning.detail


def test_renamed_classes_and_a_fixed_batch_do_not_make_labels_differ(bench):
    estimator, data = LogisticRegression(), labelled([3, 5, 7], seed=1)
    model = fitted(estimator, [3, 5, 7], zipmap=False)
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_value = 7

    found = accuracy(bench, model, labelled(["z", "y", "x"], seed=1), classes=["z", "y", "x"])

    assert found == pytest.approx(estimator.score(data["X"], data["target"]))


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
