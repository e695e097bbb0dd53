"""Probabilities, their sums and their labels survive any number of refreshes, and a file that loses them is found."""

import numpy as np
import pytest
from skl2onnx import to_onnx
from sklearn.base import clone
from sklearn.calibration import CalibratedClassifierCV
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.ensemble import BaggingClassifier, StackingClassifier, VotingClassifier
from sklearn.linear_model import LogisticRegression, RidgeClassifier, SGDClassifier
from sklearn.multiclass import OneVsRestClassifier
from sklearn.neural_network import MLPClassifier
from sklearn.svm import LinearSVC

from onnxfit.errors import TrainingFailed
from onnxfit.graph.files import open_model
from onnxfit.planning.planner import make_plan
from onnxfit.training.evaluation.output_invariants import broken_invariants
from tests import models
from tests.jobs import predict
from tests.models import model_of, node, random

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

LOGISTIC = LogisticRegression()
WITH_PROBABILITIES = {
    "logistic": LOGISTIC,
    "sgd": SGDClassifier("log_loss", alpha=0.1, random_state=0),
    "lda": LinearDiscriminantAnalysis(),
    "one vs rest": OneVsRestClassifier(LOGISTIC),
    "mlp": MLPClassifier([8], max_iter=50, random_state=0),
    "calibrated": CalibratedClassifierCV(LinearSVC(), cv=2),
    "voting": VotingClassifier(
        [("a", LOGISTIC), ("b", LogisticRegression(C=0.1))], voting="soft", flatten_transform=False
    ),
    "stacking": StackingClassifier([("a", LOGISTIC), ("b", LogisticRegression(C=0.1))], cv=2),
    "bagging": BaggingClassifier(LOGISTIC, 2, random_state=0),
}
WITH_MARGINS = {
    "hinge": SGDClassifier(alpha=0.1, random_state=0),
    "ridge": RidgeClassifier(),
    "svm": LinearSVC(),
    "one vs rest of svms": OneVsRestClassifier(LinearSVC()),
}
OPTIMIZERS = [
    {"kind": "adam", "learning_rate": 0.1},
    {"kind": "sgd", "learning_rate": 0.5, "momentum": 0.9, "weight_decay": 0.01},
    {"kind": "adamw", "learning_rate": 0.1},
]


def month(number, classes=2):
    x = random(number, 120, 5, scale=1)
    return {"X": x, "target": (x @ (random(50, 5, classes) + random([number, 1], 5, classes, scale=0.2))).argmax(1)}


def exported(estimator, classes=2):
    data = month(0, classes)
    fitted = clone(estimator).fit(data["X"], data["target"])
    return to_onnx(fitted, data["X"][:1])


def outputs(model, data):
    labels, scores = (predict(model, data, each.name) for each in model.graph.output)
    return labels, np.array([list(row.values()) for row in scores]) if isinstance(scores, list) else scores


def coefficients(model):
    return next(each for each in model.graph.node[0].attribute if each.name == "coefficients").floats


@pytest.mark.parametrize("classes", [2, 3])
@pytest.mark.parametrize("name", WITH_PROBABILITIES | WITH_MARGINS)
def test_scikit_learns_classifiers_keep_their_structure_over_refreshes(bench, name, classes):
    model = exported((WITH_PROBABILITIES | WITH_MARGINS)[name], classes)
    for number, optimizer in enumerate(OPTIMIZERS, start=1):
        data = month(number, classes)
        job = bench.train(model, data, optimizer=optimizer, epochs=10)
        model = job.model

        labels, scores = outputs(model, data)
        assert job.result.after.accuracy == np.mean(labels == data["target"]) > 0.85
        assert broken_invariants(make_plan(job.spec, bench.files, bench.scratch()), open_model(job.path)) == []
        if name in WITH_PROBABILITIES:
            np.testing.assert_allclose(scores.sum(axis=1), 1, atol=1e-5)
            assert scores.min() >= 0
            assert labels.tolist() == scores.argmax(axis=1).tolist()


@pytest.mark.parametrize(("estimator", "drift"), [(LOGISTIC, 1e-6), (LOGISTIC, 0.5), (LinearSVC(), 1e-4)])
def test_rows_that_an_earlier_retraining_let_drift_are_mended(bench, estimator, drift):
    model = exported(estimator)
    coefficients(model)[0] += drift

    rows = np.reshape(coefficients(bench.train(model, month(1), optimizer=OPTIMIZERS[0]).model), (2, -1))

    assert rows[0].tolist() == (-rows[1]).tolist()


def test_two_sigmoids_that_were_never_mirrored_train_apart(bench):
    model = exported(LOGISTIC)
    model.producer_name = "another"
    coefficients(model)[0] += 0.5

    rows = np.reshape(coefficients(bench.train(model, month(1), optimizer={"learning_rate": 1e-4}).model), (2, -1))

    assert rows[:, 0].sum() == pytest.approx(0.5, abs=0.02)


def broken_by(bench, model, data, change, **spec):
    """What is said of the file in which `change` has replaced each trained weight."""
    checked = bench.check(model, data, optimizer={"learning_rate": 0.1}, **spec)
    plan = make_plan(checked.spec, bench.files, bench.scratch())
    weights = {name: change(plan.model.program.stored[name].read()) for name in plan.trained_in_file}
    return broken_invariants(plan, open_model(plan.source.write_back(weights, {}, bench.scratch())))


def test_a_sum_that_is_no_longer_one_is_told(bench):
    (sentence,) = broken_by(bench, exported(LOGISTIC), month(1), lambda weights: weights + 1)

    assert "'output_probability' summed to 1, and now sum to between" in sentence


def test_a_label_that_parts_from_its_score_is_told(bench):
    (sentence,) = broken_by(bench, exported(LinearSVC()), month(1), lambda weights: weights + 1)

    assert "'label' named the class with the highest score in 'probabilities', and now names another" in sentence


def test_a_calibration_table_that_leaves_its_range_is_told(bench):
    nodes = [
        node("MatMul", ["X", "W"], ["z"]),
        node("Sub", ["z", "knots"], ["offsets"]),
        node("Abs", ["offsets"], ["distances"]),
        node("ArgMin", ["distances"], ["nearest"], axis=1),
        node("Gather", ["table", "nearest"], ["Y"]),
    ]
    stored = {"W": random(0, 5, 1), "knots": np.float32([-1, 0, 1]), "table": np.float32([0.013, 0.527, 0.981])}
    model = model_of(nodes, {"X": ["N", 5]}, {"Y": ["N", 1]}, stored)

    (sentence,) = broken_by(bench, model, month(1), lambda weights: 1.1 * weights, train=["table"])

    assert sentence == "The output 'Y' held probabilities, and now has numbers from 0.0143 to 1.08."


def test_a_softmax_that_overflows_is_told_under_a_fixed_batch(bench):
    nodes = [node("MatMul", ["X", "W"], ["z"]), node("Exp", ["z"], ["e"])]
    nodes += [node("ReduceSum", ["e", "axes"], ["sum"]), node("Div", ["e", "sum"], ["Y"])]
    model = model_of(nodes, {"X": [7, 5]}, {"Y": [7, 3]}, {"W": random(0, 5, 3), "axes": [1]})

    assert broken_by(bench, model, month(1, 3), lambda weights: 2 * weights) == []
    assert "now has NaN" in broken_by(bench, model, month(1, 3), lambda weights: 1000 * weights)[0]


def test_an_accident_of_the_rows_is_no_promise(bench):
    nodes, data = [node("Gemm", ["X", "W", "b"], ["z"])], month(1)
    ends, opposite = ({"X": ["N", 5]}, {"Y": ["N", 2]}), random(0, 5, 1) * np.float32([1, -1])
    shares = model_of(
        [*nodes, node("Identity", ["z"], ["Y"])], *ends, {"W": 0.1 * opposite, "b": np.float32([0.5, 0.5])}
    )
    fresh = model_of([*nodes, node("Sigmoid", ["z"], ["Y"])], *ends, {"W": 0 * opposite, "b": np.float32([0, 0])})
    np.testing.assert_allclose([predict(each, data).sum(axis=1) for each in (shares, fresh)], 1, atol=1e-6)

    for model in (shares, fresh):
        assert broken_by(bench, model, data | {"target": random(1, 120, 2) > 0}, lambda weights: weights + 1) == []


def test_a_new_head_and_an_output_with_an_unbound_input_are_no_obstacle(bench):
    model = models.mlp((5, 4, 2), "Softmax")
    model.graph.input.append(models.value("other", ["N", 4]))
    model.graph.node.extend([node("Add", ["hidden1", "other"], ["side"]), node("Sigmoid", ["side"], ["gate"])])
    model.graph.output.append(models.value("gate", ["N", 4]))
    spec = {"head": {"output": "output"}}

    assert broken_by(bench, model, month(1, 3), np.negative, **spec) == []
    assert "'output'" in broken_by(bench, model, month(1, 3), lambda weights: np.nan * weights, **spec)[0]


def test_a_file_that_breaks_a_promise_is_never_returned(bench):
    """The rows ask for more than a probability can give, and the gain that could give it was freed."""
    nodes = [node("MatMul", ["X", "W"], ["z"]), node("Sigmoid", ["z"], ["p"]), node("Mul", ["p", "gain"], ["Y"])]
    model = model_of(nodes, {"X": ["N", 5]}, {"Y": ["N", 1]}, {"W": random(0, 5, 1), "gain": np.float32([1])})
    data = {"X": month(1)["X"], "target": np.full((120, 1), 3, np.float32)}
    spec = {"train": ["gain"], "losses": [{"kind": "mse"}], "optimizer": {"learning_rate": 0.1}, "mismatch": "train"}

    with pytest.raises(TrainingFailed, match="held probabilities, and now has") as failure:
        bench.train(model, data, **spec)
    job = bench.train(model, data, keep_best=True, **spec)

    assert failure.value.code == "structure_broken"
    assert "held probabilities" in job.warnings["kept_original"]
    np.testing.assert_equal(models.initializers(job.model), models.initializers(model))
