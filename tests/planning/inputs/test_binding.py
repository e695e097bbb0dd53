"""Columns, constants and classes find their place in the model."""

import json

import numpy as np
import pytest
from onnx import TensorProto
from skl2onnx import to_onnx
from skl2onnx.common.data_types import FloatTensorType, StringTensorType
from sklearn.compose import ColumnTransformer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

from onnxfit.errors import InvalidSpec
from tests import models
from tests.jobs import predict, without_numbers
from tests.models import model_of, node, random, value

ADAM = {"optimizer": {"learning_rate": 0.05}, "epochs": 20}
NAMES = np.array(["pear", "apple", "fig"])


def test_a_single_input_takes_the_other_columns_and_the_next_job_finds_them_by_name(bench):
    model, data = models.mlp((3, 1)), models.regression(features=3)
    table = {"id": np.arange(100), **dict(zip("abc", data["X"].T, strict=True)), "Target": data["target"][:, 0]}
    first = bench.train(model, table, ignore=["id"], **ADAM)
    assert first.spec.inputs == {"X": ["a", "b", "c"]}
    from_arrays = bench.train(model, data, **ADAM)
    np.testing.assert_equal(models.initializers(first.model), models.initializers(from_arrays.model))

    assert bench.train(first.model, dict(reversed(table.items())), **ADAM).result.before == first.result.after
    with pytest.raises(InvalidSpec, match="lacks 'b'"):
        bench.check(first.model, {"d": table.pop("b"), **table})


def with_state():
    nodes = [node("MatMul", ["X", "W"], ["p"]), node("Add", ["p", "state"], ["s"]), node("Mul", ["s", "gain"], ["Y"])]
    return model_of(nodes, {"X": ["N", 10], "state": ["N", 1], "gain": []}, {"Y": ["N", 1]}, {"W": random(0, 10, 1)})


def test_an_input_with_no_source_is_refused_and_never_zeroed(bench):
    with pytest.raises(InvalidSpec, match="Nothing feeds the model's input 'state'"):
        bench.check(with_state(), models.regression(), inputs={"gain": {"value": 2}})


def test_a_constant_fills_its_input_for_every_batch(bench, mode):
    model, data = with_state(), models.regression()
    job = bench.train(model, data, inputs={"gain": {"value": 2}, "st*": {"value": 0.5}}, compile=mode, validation=None)

    feeds = data | {"gain": np.float32(2), "state": np.full((100, 1), 0.5, np.float32)}
    assert job.result.after.loss == pytest.approx(np.mean((predict(job.model, feeds) - data["target"]) ** 2), rel=1e-5)


def test_a_decoder_gets_an_empty_cache_and_positions_that_follow_its_mask(bench, mode):
    nodes = [
        node("Gather", ["words", "input_ids"], ["word"]),
        node("Gather", ["places", "position_ids"], ["place"]),
        node("Add", ["word", "place"], ["new"]),
        node("Concat", ["past_key_values.0.key", "new"], ["present.0.key"], axis=1),
        node("Cast", ["attention_mask"], ["keep"], to=TensorProto.FLOAT),
        node("Einsum", ["present.0.key", "keep"], ["Y"], equation="btd,bt->bd"),
    ]
    inputs = [value(name, ["N", "T"], TensorProto.INT64) for name in ("input_ids", "attention_mask", "position_ids")]
    inputs.append(value("past_key_values.0.key", ["N", "past", 2]))
    stored = {"words": random(0, 9, 2), "places": random(1, 4, 2)}
    model = model_of(nodes, inputs, {"Y": ["N", 2], "present.0.key": ["N", "all", 2]}, stored)
    data = {
        "input_ids": [[0, 0, 3, 4], [5, 6, 7, 8]],
        "attention_mask": [[0, 0, 1, 1], [1] * 4],
        "target": random(2, 2, 2),
    }
    job = bench.train(model, data, compile=mode)

    feeds = data | {
        "position_ids": [[0, 0, 0, 1], [0, 1, 2, 3]],
        "past_key_values.0.key": np.zeros((2, 0, 2), np.float32),
    }
    assert job.result.after.loss == pytest.approx(np.mean((predict(job.model, feeds) - data["target"]) ** 2), rel=1e-5)


@pytest.mark.parametrize(
    ("metadata", "spec", "order"),
    [
        ({}, {}, ["apple", "fig", "pear"]),
        ({"names": "{0: 'fig', 1: 'pear', 2: 'apple'}"}, {}, ["fig", "pear", "apple"]),
        ({"names": "{0: 'fig', 1: 'pear', 2: 'apple'}"}, {"classes": list(NAMES)}, list(NAMES)),
    ],
)
def test_text_classes_follow_the_spec_then_the_model_then_sorted_order(bench, metadata, spec, order):
    model, data = models.mlp((10, 3)), models.classification()
    for key, text in metadata.items():
        model.metadata_props.add(key=key, value=text)
    data["target"] = NAMES[data["target"]]
    job = bench.train(model, data, **ADAM, **spec)

    assert np.mean(np.array(order)[predict(job.model, data).argmax(axis=1)] == data["target"]) > 0.9
    assert job.spec.classes == order
    assert ("classes_guessed" in job.warnings) == (not metadata)
    assert {each.key: each.value for each in job.model.metadata_props}["onnxfit.classes"] == json.dumps(
        {"output": order}
    )
    data["target"][3] = "kiwi"
    with pytest.raises(InvalidSpec, match="row 4: 'kiwi' is not among the model's classes"):
        bench.check(job.model, data)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("labels", [["no", "yes"], [3, 7], ["a", "b", "c"], [10, 20, 30]])
@pytest.mark.parametrize("estimator", [LogisticRegression(), MLPClassifier([6], max_iter=30, random_state=0)], ids=repr)
@pytest.mark.parametrize("zipmap", [True, False])
def test_scikit_learn_classifiers_learn_new_labels_and_still_give_probabilities(bench, estimator, labels, zipmap):
    data = models.classification(classes=len(labels))
    data["target"] = np.array(labels)[data["target"]]
    fitted = estimator.fit(data["X"][:, ::-1], data["target"])
    model = to_onnx(fitted, data["X"][:1], options={"zipmap": zipmap})
    job = bench.train(model, data, **ADAM)

    predicted, found = (predict(job.model, data, output.name) for output in model.graph.output)
    found = np.array([[row[label] for label in labels] for row in found] if zipmap else found)
    np.testing.assert_allclose(found.sum(axis=1), 1, atol=1e-5)
    assert job.result.after.accuracy == np.mean(predicted == data["target"]) > 0.9
    truth = found[np.arange(len(found)), np.searchsorted(labels, data["target"])]
    assert job.result.after.loss == pytest.approx(-np.log(truth).mean(), rel=1e-3)
    assert without_numbers(job.model) == without_numbers(model)


def test_a_pipeline_with_text_and_gaps_trains_only_its_classifier(bench):
    data = models.classification(features=1)
    size, colour = data["X"].copy(), NAMES[data["target"]][:, None]
    size[::7] = np.nan
    steps = [("size", make_pipeline(SimpleImputer(), StandardScaler()), [0]), ("colour", OneHotEncoder(), [1])]
    pipeline = make_pipeline(ColumnTransformer(steps), LogisticRegression())
    pipeline.fit(np.hstack([size.astype(object), colour]), np.arange(120) % 3)
    types = [("size", FloatTensorType([None, 1])), ("colour", StringTensorType([None, 1]))]
    model = to_onnx(pipeline, initial_types=types)
    data = {"size": size, "colour": colour, "target": data["target"]}
    job = bench.train(model, data, **ADAM)

    assert job.result.after.accuracy == np.mean(predict(job.model, data) == data["target"]) == 1
    assert job.result.trained_weights == ["LinearClassifier.coefficients", "LinearClassifier.intercepts"]


def test_where_several_outputs_fit_the_job_asks_which(bench):
    nodes = [node("MatMul", ["X", "A"], ["a"]), node("MatMul", ["X", "B"], ["b"])]
    model = model_of(
        nodes, {"X": ["N", 10]}, {"a": ["N", 1], "b": ["N", 1]}, {"A": random(0, 10, 1), "B": random(1, 10, 1)}
    )

    with pytest.raises(InvalidSpec, match=r"'a', 'b' all fit.*\"output\""):
        bench.check(model, models.regression())
    assert bench.train(model, models.regression(), losses=[{"output": "b"}]).result.trained_weights == ["B"]
