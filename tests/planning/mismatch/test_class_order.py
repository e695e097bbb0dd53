"""Classes that a model does not name take the order that its outputs support."""

import numpy as np
import pytest

from onnxfit.schemas.tasks import Evaluate
from onnxfit.spec import EvaluationSpec
from tests import models
from tests.jobs import predict
from tests.models import model_of, node, random
from tests.planning.mismatch.cases import RATE

NAMES = ["stay", "churn", "pause"]


def scorer(count, ending="Softmax", shape=(6,), bias=0):
    nodes = [node("MatMul", ["X", "W"], ["p"]), node("Add", ["p", "b"], ["z"]), node(ending, ["z"], ["y"])]
    stored = {"W": random(0, 6, count, scale=2), "b": np.full(count, bias, np.float32)}
    return model_of(nodes, {"X": ["N", *shape]}, {"y": ["N", *shape[:-1], count]}, stored)


def labelled(model, names, rows=300, shape=(6,), seed=1):
    """Rows with the model's own answers, a tenth of which are replaced at random."""
    x, draw = random(seed, rows, *shape, scale=1), np.random.default_rng(seed)
    scores = predict(model, {"X": x})
    answers = scores.argmax(axis=-1) if scores.shape[-1] > 1 else (scores[..., 0] > 0.5).astype(int)
    noisy = np.where(draw.random(answers.shape) < 0.1, draw.permutation(answers), answers)
    return {"X": x, "label": np.array(names)[noisy]}


@pytest.mark.parametrize(
    ("model", "names"),
    [
        (scorer(3), NAMES),
        (scorer(3), sorted(NAMES)),
        (scorer(3, "Identity"), [3, 1, 2]),
        (scorer(6, "LogSoftmax"), [8, 3, 4, 5, 7, 6]),
        (scorer(9), list("qwertzuio")),
        (scorer(1, "Sigmoid"), ["stay", "churn"]),
        (scorer(1, "Sigmoid", bias=-3), ["stay", "churn"]),
        (scorer(1, "Sigmoid"), ["ham", "spam"]),
    ],
)
def test_classes_take_the_order_of_the_outputs(bench, model, names):
    checked = bench.check(model, labelled(model, names), **RATE)

    assert checked.spec.classes == checked.spec.losses[0].classes == names
    assert "classes_guessed" not in {each.code for each in checked.warnings}


def test_labels_for_each_position_take_it_too(bench):
    model = scorer(3, shape=(5, 6))

    assert bench.check(model, labelled(model, NAMES, 40, (5, 6)), **RATE).spec.classes == NAMES


def test_a_class_with_few_rows_among_many_is_placed(bench):
    model, names = scorer(4), ["d", "c", "b", "a"]
    data = labelled(model, names, 20_000)
    is_rare = np.isin(data["label"], ["a", "b"])
    kept = ~is_rare | (is_rare.cumsum() <= 12)

    assert bench.check(model, {name: rows[kept] for name, rows in data.items()}, **RATE).spec.classes == names


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("outputs", [1, 3])
def test_an_untrained_model_gets_sorted_order_and_a_warning(bench, seed, outputs):
    names = NAMES[: max(outputs, 2)]
    data = labelled(scorer(len(names)), names)

    checked = bench.check(models.mlp((6, outputs), seed=seed + 1), data, **RATE)

    assert checked.spec.classes == sorted(names)
    assert "classes_guessed" in {each.code for each in checked.warnings}


def test_the_specs_order_and_numbers_from_0_stand(bench):
    model = scorer(3)

    assert bench.check(model, labelled(model, NAMES), classes=sorted(NAMES), **RATE).spec.classes == sorted(NAMES)
    assert bench.check(model, labelled(model, [2, 0, 1]), **RATE).spec.classes is None


def test_outputs_keep_their_meaning_and_validation_gets_the_order_of_training(bench):
    model = scorer(3)
    data, other = labelled(model, NAMES), labelled(model, NAMES[::-1], seed=2)

    job = bench.train(model, data, epochs=2, validation={"dataset_id": bench.dataset_id(other)}, **RATE)

    assert np.mean(predict(job.model, data).argmax(axis=1) == predict(model, data).argmax(axis=1)) > 0.95
    answers = np.array(NAMES)[predict(model, other).argmax(axis=1)]
    assert job.result.before.accuracy == pytest.approx(np.mean(answers == other["label"]))


def test_an_evaluation_finds_the_same_order(bench):
    model = scorer(3)
    data = labelled(model, NAMES)
    spec = EvaluationSpec(model_id=bench.model_id(model), dataset_id=bench.dataset_id(data))

    found = Evaluate(spec, bench.files, bench.scratch()).run()

    assert found.spec.classes == NAMES
    answers = np.array(NAMES)[predict(model, data).argmax(axis=1)]
    assert found.scores.accuracy == pytest.approx(np.mean(answers == data["label"]))
