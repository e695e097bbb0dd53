"""A target from 0 to 1, or a mask of 0 and 255, may be probabilities for logits, or numbers for a regression."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from onnxfit.errors import InvalidSpec
from onnxfit.schemas.tasks import CheckSpec
from tests.jobs import predict
from tests.models import model_of, node, random

ADAM = {"optimizer": {"learning_rate": 0.1}, "epochs": 15}
X, W = random(0, 200, 4, scale=1), random(1, 4, 1, scale=1)
UNIT = X @ W / (X @ W).std()
IMAGES = random(2, 24, 1, 6, 6, scale=1)
WHITE = IMAGES[:, 0] > 0


def linear(weights, bias=0.0, name="Y"):
    stored = {"W": np.float32(weights), "b": np.full(weights.shape[1], bias, np.float32)}
    return model_of([node("Gemm", ["X", "W", "b"], [name])], {"X": ["N", 4]}, {name: ["N", weights.shape[1]]}, stored)


def giving(spread, middle=0.0, name="Y"):
    """A model whose outputs are `middle + spread * UNIT`."""
    return linear(W * spread / (X @ W).std(), middle, name)


def segmenter(kernel, ending="Identity", bias=0.0):
    nodes = [
        node("Conv", ["X", "W", "b"], ["z"]),
        node(ending, ["z"], ["Y"], **({"axis": 1} if ending == "Softmax" else {})),
    ]
    stored = {"W": np.float32(kernel).reshape(-1, 1, 1, 1), "b": np.full(len(kernel), bias, np.float32)}
    return model_of(nodes, {"X": ["N", 1, 6, 6]}, {"Y": ["N", len(kernel), 6, 6]}, stored)


def sigmoid(logits):
    return torch.tensor(logits).sigmoid().numpy()


OTHER = X @ np.linalg.svd(W)[0][:, 1:2]  # which the model's outputs say nothing about
CASES = {
    "logits": (giving(2), sigmoid(2.5 * UNIT + 0.3), "binary_cross_entropy", False),
    "small logits": (giving(0.15, 0.5), sigmoid(0.15 * UNIT + 0.5), "binary_cross_entropy", False),
    "grades": (giving(2), np.round(4 * sigmoid(2 * UNIT + OTHER)) / 4, "binary_cross_entropy", False),
    "logits of another task": (giving(2), sigmoid(2 * OTHER), "binary_cross_entropy", True),
    "fresh logits": (giving(0.1, name="logits"), sigmoid(OTHER), "binary_cross_entropy", True),
    "rare positives": (giving(0.05), OTHER > 1.6, "binary_cross_entropy", True),
    "regression": (giving(0.1, 0.5), 0.5 + 0.12 * UNIT, "mse", False),
    "regression called logits": (giving(0.1, 0.5, "logits"), 0.5 + 0.12 * UNIT, "mse", False),
    "regression on 0 and 1": (giving(0.4, 0.5), UNIT > 0, "mse", False),
    "drifted regression": (giving(0.05, 0.5), 0.62 + 0.05 * UNIT, "mse", True),
    "fresh regression": (giving(0.3), sigmoid(OTHER), "mse", True),
    "regression in other units": (giving(30, 200), 0.5 + 0.12 * UNIT, "mse", True),
}


@pytest.mark.parametrize(("model", "target", "kind", "is_a_guess"), CASES.values(), ids=CASES)
def test_the_models_own_outputs_decide_between_logits_and_a_regression(bench, model, target, kind, is_a_guess):
    checked = bench.check(model, {"X": X, "target": target})

    assert checked.spec.losses[0].kind == kind
    assert ("loss_guessed" in [each.code for each in checked.warnings]) == is_a_guess


@pytest.mark.parametrize(("holds", "kind"), [("logits", "binary_cross_entropy"), ("values", "mse")])
def test_a_given_output_kind_settles_it(bench, holds, kind):
    checked = bench.check(giving(0.1), {"X": X, "target": OTHER > 0}, losses=[{"output_kind": holds}])

    assert (checked.spec.losses[0].kind, [each.code for each in checked.warnings]) == (kind, [])


def test_scores_leave_the_output_logits(bench):
    data = {"X": X, "target": sigmoid(3 * UNIT)}

    np.testing.assert_allclose(predict(bench.train(giving(2), data, **ADAM).model, data), 3 * UNIT, atol=0.1)


def test_rows_that_sum_to_one_are_soft_labels(bench):
    weights = random(3, 4, 3, scale=1)
    logits, target = torch.tensor(X @ weights), torch.tensor(1.5 * X @ weights).softmax(1)

    job = bench.train(linear(weights), {"X": X, "target": target.numpy()}, **ADAM)

    assert job.result.before.loss == pytest.approx(float(F.cross_entropy(logits, target)), rel=1e-5)


def soft_edges():
    return np.where(np.abs(IMAGES[:, 0]) < 0.3, 127 + 400 * IMAGES[:, 0], 255 * WHITE).astype(np.uint8)


MASKS = {
    "bytes": (np.uint8(255) * WHITE, 255),
    "one channel": (255.0 * WHITE[..., None], 255),
    "truth values": (WHITE, 1),
    "soft edges": (soft_edges(), 255),
}


@pytest.mark.parametrize(("mask", "white"), MASKS.values(), ids=MASKS)
@pytest.mark.parametrize(
    ("kernel", "ending"),
    [([-0.2], "Identity"), ([-0.2], "Sigmoid"), ([0.1, -0.1], "Identity"), ([0.1, -0.1], "Softmax")],
)
def test_white_in_a_mask_is_a_probability_of_one(bench, kernel, ending, mask, white):
    job = bench.train(segmenter(kernel, ending), {"X": IMAGES, "target": mask}, **ADAM)

    target = torch.tensor(mask.reshape(IMAGES.shape) / white)
    wanted = F.binary_cross_entropy_with_logits(torch.tensor(-0.2 * IMAGES).double(), target)
    assert job.result.before.loss == pytest.approx(float(wanted), rel=1e-5)
    found = predict(job.model, {"X": IMAGES})
    is_white = found.argmax(1) == 1 if len(kernel) == 2 else found[:, 0] > (0.5 if ending == "Sigmoid" else 0)
    assert np.mean(is_white == WHITE) > 0.95
    assert "classes_guessed" not in job.warnings
    assert CheckSpec(job.spec, bench.files, bench.scratch()).run().spec == job.spec


def test_a_model_that_gives_0_to_255_itself_stays_a_regression(bench):
    checked = bench.check(segmenter([100], bias=128), {"X": IMAGES, "target": 255 * WHITE})

    assert (checked.spec.losses[0].kind, checked.spec.losses[0].target_scale) == ("mse", None)


def test_255_beside_class_numbers_is_not_white(bench):
    with pytest.raises(InvalidSpec, match="255 is not a class"):
        bench.check(segmenter([1, 2]), {"X": IMAGES, "target": np.where(IMAGES > 1, 255, IMAGES > 0)})


def test_classes_that_name_255_keep_their_order(bench):
    job = bench.train(segmenter([1, -1]), {"X": IMAGES, "target": 255 * WHITE}, classes=[255, 0], **ADAM)

    assert job.result.before.accuracy == 1


def test_a_part_of_a_softmax_takes_a_probability_for_each_of_its_numbers(bench):
    model = segmenter([0.1, -0.1], "Softmax")
    model.graph.node.append(node("Gather", ["Y", "second"], ["foreground"], axis=1))
    model.graph.initializer.extend(model_of([], {}, {}, {"second": 1}).graph.initializer)
    model.graph.output[0].CopyFrom(model_of([], {}, {"foreground": ["N", 6, 6]}).graph.output[0])

    job = bench.train(model, {"X": IMAGES, "target": WHITE}, **ADAM)

    found = predict(model, {"X": IMAGES})
    assert job.result.before.loss == pytest.approx(-np.log(np.where(WHITE, found, 1 - found)).mean(), rel=1e-5)
    assert job.result.after.accuracy > 0.95
