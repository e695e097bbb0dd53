"""A table's cells mean what was typed, whatever type their column was read as."""

import numpy as np
import pytest
from onnx import TensorProto

from onnxfit.errors import InvalidSpec
from tests import models
from tests.jobs import predict
from tests.models import model_of, node, random, value

ADAM = {"optimizer": {"learning_rate": 0.2}, "epochs": 20}


def table(labels, kept=None):
    """Each label has its own corner, so a model can learn them all."""
    rows = [",".join([*map(str, corner), label]) for corner, label in zip(np.eye(3), labels, strict=False)][:kept]
    return "\n".join(["a,b,c,target", *rows * 8]).encode()


@pytest.mark.parametrize("labels", [["yes", "no"], ["True", "False"], ["yes", "no", "None"], ["02", "01", "10"]])
def test_labels_match_the_classes_of_their_own_spelling(bench, labels):
    job = bench.train(models.mlp((3, len(labels))), table(labels), classes=labels, **ADAM)

    found = predict(job.model, {"X": np.eye(3, dtype=np.float32)[: len(labels)]})
    assert found.argmax(axis=1).tolist() == list(range(len(labels)))


@pytest.mark.parametrize("classes", [["True", "False"], ["no", "yes"]])
def test_truth_values_match_the_classes_that_name_them(bench, classes):
    data = {"X": np.eye(2, dtype=np.float32)[[0, 0, 0, 1]], "target": np.array([True, True, True, False])}

    job = bench.train(models.mlp((2, 2)), data, classes=classes, **ADAM)

    truth = "True" if "True" in classes else "yes"
    assert classes[predict(job.model, data)[0].argmax()] == truth
    assert [each.rows for each in job.result.per_class] == [3 if name == truth else 1 for name in classes]


@pytest.mark.parametrize("labels", [["yes", "no", "maybe"], ["1", "2", "3+"]])
def test_a_validation_file_with_only_some_classes_keeps_their_places(bench, labels):
    validation = {"dataset_id": bench.dataset_id(table(labels, kept=2))}

    assert bench.train(models.mlp((3, 3)), table(labels), validation=validation, **ADAM).result.after.accuracy == 1


@pytest.mark.parametrize(
    ("labels", "classes"), [(["0", "1", "2"], ["1", "2", "3"]), (["true", "false"], ["yes", "no"])]
)
def test_labels_that_are_almost_the_classes_are_refused(bench, labels, classes):
    with pytest.raises(InvalidSpec, match="is not among the model's classes"):
        bench.check(models.mlp((3, len(classes))), table(labels), classes=classes)


@pytest.mark.parametrize("codes", [["007", "44"], ["+44", "1"], ["Yes", "No"]])
def test_a_string_input_gets_the_very_text(bench, codes):
    encoder = node("LabelEncoder", ["code"], ["a"], domain="ai.onnx.ml", keys_strings=codes, values_floats=[1.0, 2.0])
    inputs = [value("code", ["N", 1], TensorProto.STRING)]
    nodes, stored = [encoder, node("MatMul", ["a", "W"], ["Y"])], {"W": random(0, 1, 1)}
    model = model_of(nodes, inputs, {"Y": ["N", 1]}, stored, domains={"ai.onnx.ml": 2})
    job = bench.train(model, f"code,target\n{codes[0]},0.5\n{codes[1]},0.5\n".encode(), epochs=1)

    assert job.result.before.loss == pytest.approx(
        np.mean((np.array([1, 2]) * stored["W"].item() - 0.5) ** 2), rel=1e-5
    )


def test_long_ids_stay_apart_beside_an_empty_cell(bench):
    rows = [f"{1234567890123456700 + at},{at},1.5" for at in range(10)]
    content = "\n".join(["id,X,target", *rows, ",3,1.5"]).encode()
    spec = {"missing": "drop", "validation": {"fraction": 0.2, "group_by": "id"}, "batch_size": 1, "epochs": 1}

    assert bench.check(models.mlp((1, 1)), content, optimizer={"kind": "adam"}, **spec).progress.steps == 8


def test_y_is_a_coordinate_where_there_is_a_class(bench):
    spec = bench.check(models.mlp((2, 1), "Sigmoid"), b"x,y,class\n0.5,0.25,0\n0.25,0.75,1\n").spec

    assert (spec.inputs, spec.target) == ({"X": ["x", "y"]}, "class")


def test_an_ignored_column_is_no_target_in_whatever_case_it_is_named(bench):
    spec = bench.check(models.mlp((1, 1)), b"Label,x,y\n17,0.5,0.25\n18,0.25,0.75\n", ignore=["label"]).spec

    assert (spec.inputs, spec.target) == ({"X": "x"}, "y")
