"""The module is held against onnxruntime, and the scores are those of the file as its callers run it."""

import json

import numpy as np
import pytest
from onnx import TensorProto, helper

from onnxfit.errors import TrainingFailed
from onnxfit.runtime import registry
from onnxfit.runtime.batches import BatchedModule
from onnxfit.schemas.tasks import Evaluate, Predict
from onnxfit.spec import EvaluationSpec
from tests import models
from tests.graph.weights.networks_with_constants import fourier_basis
from tests.jobs import predict, without_numbers
from tests.models import model_of, node, random

SPEC = {"optimizer": {"kind": "adam", "learning_rate": 1e-3}, "epochs": 2, "validation": None}
SIZE = 400
# Most bins of a pure tone hold nothing but rounding errors.
TONES = {"X": np.float32(np.sin(np.arange(SIZE) * np.linspace(0.1, 1, 8)[:, None])), "target": random(0, 8, 2)}


def log_spectrum(transform, batch="N", in_a_branch=False):
    if transform == "STFT":
        nodes = [node("Reshape", ["X", "shape"], ["x"]), node("STFT", ["x", "hop", "window"], ["z"])]
        stored = {"shape": [0, -1, 1], "hop": SIZE, "window": np.float32(np.hanning(SIZE)), "axis": [3]}
    else:
        nodes = [node("MatMul", ["X", "basis"], ["flat"]), node("Reshape", ["flat", "shape"], ["z"])]
        stored = {"basis": np.float32(fourier_basis(SIZE).T), "shape": [0, 2, -1], "axis": [1]}
    nodes += [
        node("Mul", ["z", "z"], ["squares"], "square"),
        node("ReduceSum", ["squares", "axis"], ["sums"]),
        node("Flatten", ["sums"], ["power"]),
        node("Add", ["power", "floor"], ["floored"]),
        node("Log", ["floored"], ["features"]),
    ]
    if in_a_branch:
        nodes[-1].output[0] = "inner"
        branch = helper.make_graph(nodes, "branch", [], [models.value("inner", None)])
        nodes = [node("If", ["yes"], ["features"], then_branch=branch, else_branch=branch)]
    nodes += [node("MatMul", ["features", "W"], ["product"]), node("Softsign", ["product"], ["Y"], "activation")]
    stored |= {"floor": np.float32(1e-14), "yes": True, "W": random(1, SIZE // 2 + 1, 2, scale=0.002)}
    return model_of(nodes, {"X": [batch, SIZE]}, {"Y": [batch, 2]}, stored)


def replace_operator(monkeypatch, name, function):
    monkeypatch.setitem(registry._OPERATORS, ("", name), {})
    registry.operator(name)(function)


@pytest.mark.parametrize("form", [("STFT", "N"), ("STFT", 1), ("MatMul", 1), ("MatMul", "N", True)], ids=str)
def test_rounding_that_a_logarithm_magnifies_is_no_mismatch(bench, monkeypatch, form):
    # The right product, but certain to round otherwise than onnxruntime's.
    replace_operator(monkeypatch, "MatMul", lambda a, b: (a.double() @ b.double()).float())
    job = bench.train(log_spectrum(*form), TONES, **SPEC)

    assert job.result.trained_weights == ["W"]


@pytest.mark.parametrize(
    ("name", "wrong", "named"),
    [("Softsign", lambda x: 1.002 * x / (1 + x.abs()), "activation"), ("Mul", lambda a, b: a * b * 1.0005, "square")],
)
def test_a_wrong_operator_is_named_though_rounding_differs_by_more(bench, monkeypatch, name, wrong, named):
    replace_operator(monkeypatch, name, wrong)

    with pytest.raises(TrainingFailed, match=f"first to differ is node '{named}'") as failure:
        bench.train(log_spectrum("STFT"), TONES, **SPEC)

    assert failure.value.code == "onnxruntime_mismatch"


def test_a_fault_that_shows_only_in_a_batch_is_caught(bench, monkeypatch):
    forward = BatchedModule.forward
    monkeypatch.setattr(
        BatchedModule, "forward", lambda *given: {name: 1.01 * each for name, each in forward(*given).items()}
    )

    with pytest.raises(TrainingFailed, match="agree on each node by itself"):
        bench.train(models.mlp(), models.regression(), **SPEC)


X = random(1, 2000, 4, scale=1) + 3
ROWS = {"X": X, "target": X @ random(0, 4, 3)}


def in_training_mode(layer, switch_is_an_input=False):
    inputs, stored = [models.value("X", ["N", 4])], {"W": random(0, 4, 3)}
    if layer == "Dropout":
        last = node("Dropout", ["product", "ratio", "training"], ["Y"])
        stored["ratio"] = np.float32(0.3)
        if switch_is_an_input:
            inputs.append(models.value("training", [], TensorProto.BOOL))
        else:
            stored["training"] = True
    else:
        stored |= {name: 1 + random(at, 3, scale=0.1) for at, name in enumerate(("gain", "bias", "mean", "variance"))}
        last = node("BatchNormalization", ["product", *list(stored)[1:]], ["Y", "m", "v"], training_mode=1)
    return model_of([node("MatMul", ["X", "W"], ["product"]), last], inputs, {"Y": ["N", 3]}, stored)


def predicted(bench, model, **inputs):
    request = bench.scratch() / "request"
    request.write_text(json.dumps({"inputs": inputs}))
    answer = Predict(bench.inspect(model).path, request, 2**24, bench.scratch()).run()
    return np.array(json.loads(answer.read_text())["outputs"]["Y"])


@pytest.mark.parametrize(("layer", "tolerance"), [("Dropout", 0.15), ("BatchNormalization", 1e-4)])
def test_a_training_mode_export_is_scored_as_it_runs(bench, layer, tolerance):
    model = in_training_mode(layer)
    job = bench.train(model, ROWS, batch_size=len(X), **SPEC)
    ids = {"model_id": bench.model_id(model), "dataset_id": bench.dataset_id(ROWS)}
    evaluation = Evaluate(EvaluationSpec(**ids, batch_size=len(X)), bench.files, bench.scratch()).run()

    before, after = (np.mean((predict(each, ROWS) - ROWS["target"]) ** 2) for each in (model, job.model))
    assert without_numbers(job.model) == without_numbers(model)
    assert job.result.before.loss == pytest.approx(before, rel=tolerance)
    assert job.result.after.loss == pytest.approx(after, rel=tolerance)
    assert evaluation.scores.loss == pytest.approx(before, rel=tolerance)
    error = np.mean((predicted(bench, model, X=X.tolist()) - ROWS["target"]) ** 2)
    assert error == pytest.approx(before, rel=tolerance)


def test_the_scores_of_a_model_that_draws_are_repeatable(bench):
    first, second = (bench.train(in_training_mode("Dropout"), ROWS, **SPEC).result for _ in range(2))

    assert (first.before, first.after) == (second.before, second.after)


def test_an_input_that_sets_the_mode_is_off_unless_it_is_given(bench):
    model = in_training_mode("Dropout", switch_is_an_input=True)

    assert bench.train(model, ROWS, **SPEC).result.before.loss < 1e-10
    assert np.allclose(predicted(bench, model, X=X.tolist()), ROWS["target"], atol=1e-5)
    assert np.mean(predicted(bench, model, X=X.tolist(), training=True) == 0) == pytest.approx(0.3, abs=0.03)


def test_a_training_mode_export_takes_a_new_head(bench):
    model = models.mlp((10, 8, 2))
    model.graph.node[3].input[0] = "dropped"
    model.graph.node.insert(3, node("Dropout", ["hidden1", "", "training"], ["dropped"]))
    model.graph.initializer.append(helper.make_tensor("training", TensorProto.BOOL, [], [True]))
    data = models.classification()

    assert predict(bench.train(model, data, head={}, **SPEC).model, data).shape == (120, 3)
