"""What is chosen when the spec is silent, and what is said about it."""

import numpy as np
import pytest

from onnxfit.errors import InvalidSpec
from tests import models
from tests.jobs import predict
from tests.models import model_of, node, random

X = random(0, 30, 10, scale=1)
LABELS = np.arange(30) % 3
BITS = np.arange(30) % 2


@pytest.mark.parametrize(
    ("width", "ending", "target", "kind", "warning"),
    [
        (1, None, X[:, 0], "mse", None),
        (1, None, LABELS, "mse", None),
        (1, "Relu", BITS, "mse", None),
        (1, "Sigmoid", np.linspace(0, 1, 30), "mse", None),
        (1, "Sigmoid", BITS, "binary_cross_entropy", None),
        (1, "Sigmoid", BITS + 1, "binary_cross_entropy", "classes_guessed"),
        (1, "Sigmoid", 2 * BITS - 1, "binary_cross_entropy", "classes_guessed"),
        (1, None, np.array(["no", "yes"])[BITS], "binary_cross_entropy", "classes_guessed"),
        (1, None, BITS.astype(float), "binary_cross_entropy", "loss_guessed"),
        (3, None, LABELS, "cross_entropy", None),
        (3, None, LABELS[:, None].astype(float), "cross_entropy", None),
        (3, None, LABELS + 1, "cross_entropy", "classes_guessed"),
        (3, None, np.eye(3)[LABELS], "cross_entropy", "loss_guessed"),
        (3, "Softmax", 0.1 + 0.7 * np.eye(3)[LABELS], "cross_entropy", None),
        (3, "Sigmoid", X[:, :3] > 0, "binary_cross_entropy", None),
    ],
)
def test_the_loss_follows_from_the_graph_and_the_target(bench, width, ending, target, kind, warning):
    checked = bench.check(models.mlp((10, width), ending), {"X": X, "target": target})

    assert checked.spec.losses[0].kind == kind
    assert {each.code for each in checked.warnings} - {"not_validated"} == ({warning} if warning else set())


@pytest.mark.parametrize(
    ("width", "ending", "target", "loss", "words"),
    [
        (1, "Sigmoid", LABELS, {}, "row 3: 2 is outside 0 to 1"),
        (1, "Sigmoid", np.where(BITS, 1, -100), {}, "only `cross_entropy` can"),
        (3, "Softmax", np.eye(4)[np.arange(30) % 4, :3], {}, "must sum to 1"),
        (3, None, LABELS, {"output_kind": "probabilities"}, "does not suit"),
        (3, "Softmax", LABELS, {"output_kind": "values"}, "does not suit"),
    ],
)
def test_a_target_that_the_output_cannot_mean_is_refused(bench, width, ending, target, loss, words):
    with pytest.raises(InvalidSpec, match=words):
        bench.check(models.mlp((10, width), ending), {"X": X, "target": target}, losses=[loss])


def test_joined_sigmoids_are_probabilities(bench):
    nodes = [node("MatMul", ["X", name], [f"{name}1"]) for name in "ab"]
    nodes += [
        *(node("Sigmoid", [f"{name}1"], [f"{name}2"]) for name in "ab"),
        node("Concat", ["a2", "b2"], ["Y"], axis=1),
    ]
    model = model_of(nodes, {"X": ["N", 10]}, {"Y": ["N", 2]}, {"a": random(1, 10, 1), "b": random(2, 10, 1)})
    data = {"X": X, "target": X[:, :2] > 0}

    found = predict(model, data)
    wanted = -np.log(np.where(data["target"], found, 1 - found)).mean()
    assert bench.train(model, data).result.before.loss == pytest.approx(wanted, rel=1e-5)


def square_scores(*ending):
    """A model from `a`, which has its classes last, to `Y`, which has them on axis 1; and rows that it gets right."""
    nodes = [node("MatMul", ["X", "W"], ["a"]), *ending]
    model = model_of(nodes, {"X": ["N", 4, 2]}, {"Y": ["N", 4, 4]}, {"W": random(1, 2, 4)})
    data = {"X": random(0, 30, 4, 2)}
    return model, data | {"target": predict(model, data).argmax(axis=1)}


def test_the_class_axis_is_followed_through_a_transpose(bench):
    model, data = square_scores(node("Transpose", ["a"], ["Y"], perm=[0, 2, 1]))
    checked = bench.check(model, data | {"target": np.arange(120).reshape(30, 4) % 4})

    assert (checked.spec.losses[0].class_axis, [each.code for each in checked.warnings]) == (1, [])


def test_a_class_axis_that_the_graph_hides_is_the_one_that_fits_or_is_pointed_out(bench):
    model, data = square_scores(node("Einsum", ["a"], ["Y"], equation="ntc->nct"))
    unrelated = data | {"target": random(2, 30, 4, 4).argmax(axis=1)}

    job = bench.train(model, data, epochs=2)
    assert (job.result.before.accuracy, "class_axis_guessed" in job.warnings) == (1, False)
    assert "class_axis_guessed" in bench.train(model, unrelated, epochs=2).warnings
    assert bench.check(model, unrelated, losses=[{"class_axis": 1}]).spec.losses[0].class_axis == 1


def test_a_grey_image_s_channel_is_never_taken_for_the_batch(bench):
    model = model_of(
        [node("Conv", ["X", "W"], ["Y"])], {"X": [None, 1, "H", "W"]}, {"Y": [None] * 4}, {"W": random(0, 1, 1, 3, 3)}
    )
    images = random(1, 6, 1, 8, 8)
    data = {"X": images.reshape(6, 8, 8, 1), "target": predict(model, {"X": images})}

    assert bench.train(model, data, epochs=2).result.before.loss < 1e-12
    with pytest.raises(InvalidSpec, match=r"rows of shape \[3, 8, 8\]"):
        bench.check(model, data | {"X": random(1, 6, 3, 8, 8)})


def test_a_column_that_happens_to_be_called_like_the_input_is_one_of_many(bench):
    table = dict(zip("abcdefghix", X.T, strict=True)) | {"target": X[:, 0]}

    assert bench.check(models.mlp(), table).spec.inputs == {"X": list("abcdefghix")}


def test_a_recorded_input_never_includes_the_target(bench):
    table = dict(zip("abc", X.T, strict=False)) | {"target": X[:, 5]}
    trained = bench.train(models.mlp((3, 1)), table).model

    with pytest.raises(InvalidSpec, match="lacks 'c', or the spec makes it a target"):
        bench.check(trained, table, target="c")


def test_a_summed_loss_in_the_graph_is_reported_as_it_is(bench):
    nodes = [node("MatMul", ["X", "W"], ["a"]), node("ReduceSumSquare", ["a"], ["loss"], keepdims=0)]
    model = model_of(nodes, {"X": ["N", 10]}, {"loss": []}, {"W": random(1, 10, 1)})
    job = bench.train(model, {"X": X}, losses=[{"kind": "output", "reduction": "sum"}], epochs=2)

    assert job.result.before.loss == pytest.approx(predict(model, {"X": X}), rel=1e-5)


def test_a_model_with_no_layer_trains_its_elementwise_weights(bench):
    nodes = [node("Mul", ["X", "a"], ["m"]), node("Add", ["m", "b"], ["Y"])]
    model = model_of(nodes, {"X": ["N", 1]}, {"Y": ["N", 1]}, {"a": random(1, 1), "b": random(2, 1)})

    assert bench.train(model, {"X": X[:, 0], "target": 2 * X[:, 0]}, epochs=5).result.trained_weights == ["a", "b"]


def test_a_tensor_that_is_both_a_gain_and_a_variance_stays_with_a_warning(bench):
    nodes = [
        node("MatMul", ["X", "W"], ["a"]),
        node("BatchNormalization", ["a", "ones", "zeros", "zeros", "ones"], ["Y"]),
    ]
    stored = {"W": random(1, 10, 2), "ones": np.ones(2, np.float32), "zeros": np.zeros(2, np.float32)}
    job = bench.train(model_of(nodes, {"X": ["N", 10]}, {"Y": ["N", 2]}, stored), {"X": X, "target": X[:, :2]})

    assert job.result.trained_weights == ["W"]
    assert "'ones', 'zeros'" in job.warnings["weights_shared"]
