"""Constants keep their bytes whichever operator reads them, and weights are found however they start."""

import io
import warnings

import numpy as np
import onnx
import pytest
import torch
from skl2onnx import to_onnx
from sklearn.calibration import CalibratedClassifierCV
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression

from onnxfit.graph.lowering import lower
from onnxfit.graph.weights import find_weights
from tests import models
from tests.graph.weights.networks_with_constants import NETWORKS, mel_bank
from tests.models import model_of, node, random

ADAM = {"kind": "adam", "learning_rate": 0.01}


def exported(network, dynamo=False):
    example = (torch.ones(1, *network.shape),)
    with warnings.catch_warnings(action="ignore"):
        if dynamo:
            return torch.onnx.export(network.eval(), example, input_names=["X"], verbose=False).model_proto
        torch.onnx.export(network, example, file := io.BytesIO(), input_names=["X"], dynamo=False)
    return onnx.load_from_string(file.getvalue())


def learned(model):
    return {name: each.stored.read() for name, each in find_weights(lower(model)).items() if not each.fixed_because}


def numbers_in(arrays):
    return np.sort(np.concatenate([each.ravel() for each in arrays]))


@pytest.mark.parametrize("dynamo", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("kind", NETWORKS)
def test_the_weights_are_what_torch_would_train(kind, dynamo):
    torch.manual_seed(0)
    network = NETWORKS[kind]()
    parameters = [each.detach().numpy() for each in network.parameters() if each.requires_grad]

    found = learned(exported(network, dynamo))

    assert np.array_equal(numbers_in(found.values()), numbers_in(parameters)), {n: v.shape for n, v in found.items()}


def test_a_job_changes_the_head_and_leaves_the_front_end(bench):
    model = exported(NETWORKS["MFCC"]())
    data = {"X": random(0, 8, 1, 256), "target": random(1, 8, 7, 3)}

    before, after = (models.initializers(each) for each in (model, bench.train(model, data, optimizer=ADAM).model))

    assert sorted(before[name].shape for name in before if before[name].tobytes() != after[name].tobytes()) == [
        (3,),
        (6, 3),
    ]


@pytest.mark.parametrize("signed", [False, True])
def test_scattered_numbers_are_a_filter_bank_unless_they_are_a_sparse_layer(signed):
    bank = mel_bank().astype(np.float32).ravel()
    (places,) = np.nonzero(bank)
    nodes = [
        node("ConstantOfShape", ["size"], ["zeros"]),
        node("ScatterElements", ["zeros", "places", "held"], ["flat"]),
        node("Reshape", ["flat", "shape"], ["bank"]),
        node("MatMul", ["X", "bank"], ["bands"]),
        node("MatMul", ["bands", "W"], ["Y"]),
    ]
    stored = {"size": [bank.size], "places": places, "shape": [33, 10], "W": random(0, 10, 2)}
    stored["held"] = random(1, len(places)) if signed else bank[places]

    assert ("held" in learned(model_of(nodes, {"X": ["N", 33]}, {"Y": ["N", 2]}, stored))) == signed


def pruned(values, share=0.8):
    return values * (np.abs(values) > np.quantile(np.abs(values), share))


STARTS = {
    "orthogonal": lambda noise: np.linalg.qr(noise)[0],
    "zeros": np.zeros_like,
    "constant": lambda noise: np.full_like(noise, 1 / len(noise)),
    "identity": lambda noise: np.eye(len(noise)) / 2,
    "positive": np.abs,
    "pruned": pruned,
    "pruned and positive": lambda noise: pruned(np.abs(noise)),
    "pruned by whole units": lambda noise: np.abs(noise) * (noise[0] > 0) * (noise[:, :1] > 0),
    "triangular": np.triu,
    "of low rank": lambda noise: noise[:, :1] @ noise[:1],
    "with one huge row": lambda noise: np.vstack([1e5 * noise[:1], noise[1:]]),
    "once in half precision": lambda noise: noise.astype(np.float16),
}


def three_layers(first, middle, activation="Relu", bias=None):
    size = len(first)
    nodes = [
        node("Sub", ["X", "mean"], ["centred"]),
        node("MatMul", ["centred", "first"], ["a"]),
        node(activation, ["a"] * (2 if activation == "Mul" else 1), ["b"]),
        node("Gemm", ["b", "middle"] + ["bias"] * (bias is not None), ["c"]),
        node("Tanh", ["c"], ["d"]),
        node("MatMul", ["d", "last"], ["Y"]),
    ]
    stored = {"mean": random(0, size), "first": first, "middle": middle, "last": random(1, size, 2)}
    stored |= {} if bias is None else {"bias": bias}
    stored = {name: each.astype(np.float32) for name, each in stored.items()}
    return model_of(nodes, {"X": ["N", size]}, {"Y": ["N", 2]}, stored)


@pytest.mark.parametrize("size", [8, 32])
@pytest.mark.parametrize("kind", STARTS)
def test_a_matrix_is_a_weight_however_it_starts(kind, size):
    for seed in range(20):
        start = STARTS[kind](random(seed, size, size))

        assert set(learned(three_layers(start, start))) == {"first", "middle", "last"}, seed


def test_a_square_as_the_activation_makes_no_front_end():
    assert "first" in learned(three_layers(random(2, 8, 8), random(3, 8, 8), activation="Mul"))


def test_a_learned_bias_shows_that_a_matrix_of_signs_is_a_layer():
    signs = np.sign(random(3, 8, 8))

    assert "middle" in learned(three_layers(random(2, 8, 8), signs, bias=random(4, 8)))
    assert "middle" not in learned(three_layers(random(2, 8, 8), signs))


def test_matrices_that_were_all_typed_in_are_the_weights():
    nodes = [node("MatMul", ["X", "A"], ["a"]), node("Relu", ["a"], ["b"]), node("MatMul", ["b", "B"], ["Y"])]
    stored = {"A": np.float32([[0.1, 0.2], [0.3, 0.4]]), "B": np.float32([[1], [-1]])}

    assert set(learned(model_of(nodes, {"X": ["N", 2]}, {"Y": ["N", 1]}, stored))) == {"A", "B"}


@pytest.mark.parametrize("estimator", [LogisticRegression(), RandomForestClassifier(3)])
def test_the_tables_of_an_isotonic_calibration_are_no_weights(bench, estimator):
    data = models.classification(classes=2)
    calibrated = CalibratedClassifierCV(estimator, method="isotonic", cv=2).fit(data["X"], data["target"])

    described = bench.inspect(to_onnx(calibrated, data["X"][:1])).description

    assert described.trainable
    assert all(weight.trainable == ("Classifier" in weight.name) for weight in described.weights)
