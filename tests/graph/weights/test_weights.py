"""Weights are told from constants by how they are used."""

import numpy as np
import pytest
from onnx import TensorProto
from skl2onnx import to_onnx
from sklearn.decomposition import PCA
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline

from tests import models
from tests.models import model_of, node, random

POSITIONS = np.arange(4)[:, None] / 100 ** (np.arange(2) / 2)
CONSTANTS = {
    "mask": ("Add", np.triu(np.full((4, 4), -1e9), 1)),
    "infinite mask": ("Add", np.triu(np.full((4, 4), -np.inf), 1)),
    "keep mask": ("Mul", np.tril(np.ones((4, 4)))),
    "anchors": ("Add", np.arange(16).reshape(4, 4) + 0.5),
    "sines": ("Add", np.hstack([np.sin(POSITIONS), np.cos(POSITIONS)])),
    "priors": ("Add", np.tile((np.arange(2) + 0.5) / 7, (4, 2)).T),
    "variances": ("Mul", np.array([0.1, 0.1, 0.2, 0.2])),
    "filter bank": ("MatMul", np.triu(np.tril(np.abs(random(0, 4, 4)), 1))),
    "scalar": ("Mul", np.array(0.37)),
    "factor": ("Mul", np.array([0.37])),
    "deviation": ("Div", 1 + random(0, 4) ** 2),
}
WEIGHTS = {
    "position table": ("Add", random(0, 4, 4)),
    "layer scale": ("Mul", random(0, 4)),
    "fresh gain": ("Mul", np.ones(4)),
    "fresh bias": ("Add", np.zeros(4)),
    "table once in half precision": ("Add", np.tile(random(0, 2, dtype=np.float16), (4, 2))),
    "fresh matrix": ("MatMul", np.eye(4)),
    "slope": ("PRelu", np.array([0.25])),
}


def around_a_layer(operator, values, first=False):
    layer = [node("MatMul", ["a", "W"], ["product"]), node("Tanh", ["product"], ["b"])]
    ends = [node(operator, ["X", "held"], ["a"]), node("Identity", ["b"], ["Y"])]
    if not first:
        ends = [node("Identity", ["X"], ["a"]), node(operator, ["b", "held"], ["Y"])]
    stored = {"W": random(1, 4, 4), "held": values.astype(np.float32)}
    return model_of([ends[0], *layer, ends[1]], {"X": ["N", 4, 4]}, {"Y": ["N", 4, 4]}, stored)


def guess(bench, model):
    return next(weight for weight in bench.inspect(model).description.weights if weight.name == "held")


@pytest.mark.parametrize("kind", CONSTANTS)
def test_a_constant_is_shown_as_fixed_with_the_reason(bench, kind):
    held = guess(bench, around_a_layer(*CONSTANTS[kind]))

    assert not held.trainable
    assert held.reason


@pytest.mark.parametrize("kind", WEIGHTS)
def test_a_weight_in_plain_arithmetic_is_trainable(bench, kind):
    assert guess(bench, around_a_layer(*WEIGHTS[kind])).trainable


@pytest.mark.parametrize("operator", ["Sub", "Mul"])
def test_scaling_of_the_input_is_fixed(bench, operator):
    assert not guess(bench, around_a_layer(operator, random(0, 4), first=True)).trainable


def test_train_overrules_a_guess_only_when_it_aims_at_it(bench):
    model, data = around_a_layer(*CONSTANTS["sines"]), {"X": random(0, 8, 4, 4), "target": random(1, 8, 4, 4)}

    assert bench.train(model, data, train=["*"], validation=None).result.trained_weights == ["W"]
    job = bench.train(model, data, train=["*", "hel?"], validation=None)
    assert job.result.trained_weights == ["W", "held"]
    assert not np.array_equal(models.initializers(job.model)["held"], models.initializers(model)["held"])


def test_principal_components_in_front_of_a_model_are_fixed(bench):
    data = models.classification()
    model = to_onnx(make_pipeline(PCA(3), LogisticRegression()).fit(data["X"], data["target"]), data["X"][:1])

    assert bench.train(model, data, validation=None).result.trained_weights == [
        "LinearClassifier.coefficients",
        "LinearClassifier.intercepts",
    ]


@pytest.mark.parametrize("init", ["keep", "normal"])
def test_a_token_stored_once_for_each_row_of_a_fixed_batch_stays_one_token(bench, init):
    nodes = [node("Concat", ["token", "X"], ["both"], axis=1), node("MatMul", ["both", "W"], ["Y"])]
    stored = {"token": np.tile(random(0, 1, 2), (4, 1)), "W": random(1, 12, 1)}
    model = model_of(nodes, {"X": [4, 10]}, {"Y": [4, 1]}, stored)
    job = bench.train(model, models.regression(), init=init, optimizer={"learning_rate": 0.01}, epochs=2)

    token = models.initializers(job.model)["token"]
    assert (token == token[0]).all()
    assert (token != stored["token"]).all()


def test_a_model_s_only_table_is_a_weight_whatever_it_holds(bench):
    inputs, stored = (
        [models.value("id", ["N"], TensorProto.INT64)],
        {"held": np.arange(8, dtype=np.float32).reshape(4, 2)},
    )

    assert guess(bench, model_of([node("Gather", ["held", "id"], ["Y"])], inputs, {"Y": ["N", 2]}, stored)).trainable
