"""What cannot work is refused at submission, by name."""

import numpy as np
import pytest
from pydantic import ValidationError

from onnxfit.errors import InvalidSpec
from onnxfit.spec import JobSpec
from tests import models

DATA = models.regression(20)


def with_cell(column, value):
    changed = DATA[column].astype(np.float64)
    changed[4, 0] = value
    return DATA | {column: changed}


@pytest.mark.parametrize(
    ("data", "spec", "words"),
    [
        (DATA, {"target": "price"}, "'price'.*It has 'X', 'target'"),
        ({"x1": DATA["X"], "price": DATA["target"]}, {}, "^No column is called 'target'.*shape"),
        ({"x1": DATA["X"], "price": with_cell("target", np.nan)["target"]}, {}, "^No column is called.*is missing"),
        (DATA, {"ignore": ["id"]}, "`ignore` names the column 'id'"),
        (DATA, {"inputs": {"features": "X"}}, "'features'.*inputs are 'X'"),
        (DATA, {"freeze": ["nothing*"]}, r"'nothing\*' in `freeze`"),
        (DATA, {"freeze": ["*"]}, "nothing would be trained"),
        (DATA, {"losses": [{"output": "logits"}]}, "no output 'logits'"),
        (DATA, {"losses": [{"kind": "cross_entropy"}]}, "binary_cross_entropy"),
        (DATA, {"losses": [{"kind": "binary_cross_entropy"}]}, "outside 0 to 1"),
        (DATA, {"classes": ["a", "b"]}, "`mse`, which takes no `classes`"),
        (DATA, {"ignore": ["X"]}, "Nothing feeds the model's input 'X'"),
        (DATA, {"inputs": {"X": "X"}, "ignore": ["X"]}, "both `inputs` and `ignore`"),
        (DATA | {"note": np.full(20, "a")}, {"target": ["target", "note"]}, "does not fit the target"),
        (DATA, {"metrics": ["accuracy"]}, "accuracy"),
        ({"X": DATA["X"], "price": DATA["target"]}, {}, "with `target`"),
        (DATA | {"X": DATA["X"][:, :7]}, {}, r"'X' has the shape \['N', 10\].*\[7\]"),
        (DATA | {"target": DATA["X"][:, :2]}, {}, r"rows of shape \[1\].*rows of shape \[2\]"),
        (DATA | {"X": DATA["X"].astype(str)}, {}, "'X' holds text"),
        (with_cell("X", np.nan), {}, "'X', row 5: a value is missing"),
        (with_cell("X", 1e300), {}, "'X', row 5: 1e.300 does not fit"),
        (with_cell("target", np.inf), {}, "'target', row 5: inf"),
    ],
)
def test_a_spec_that_does_not_fit_is_refused(bench, data, spec, words):
    with pytest.raises(InvalidSpec, match=words):
        bench.check(models.mlp(), data, **spec)


@pytest.mark.parametrize(("label", "words"), [(3, "row 2: 3.0 is not a class"), (0.5, "row 2: 0.5 does not fit")])
def test_a_label_that_is_no_class_is_named(bench, label, words):
    data = models.classification()
    data["target"] = data["target"].astype(float)
    data["target"][1] = label

    with pytest.raises(InvalidSpec, match=words):
        bench.check(models.mlp((10, 3)), data)


def test_a_fault_in_the_validation_dataset_says_so(bench):
    validation = {"dataset_id": bench.dataset_id({"X": DATA["X"]})}

    with pytest.raises(InvalidSpec, match=r"validation dataset.*'target'"):
        bench.check(models.mlp(), DATA, validation=validation)


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"replicas": 2, "device": "cuda:1"}, "a GPU of its own"),
        ({"optimizer": {"kind": "sgd", "nesterov": True}}, "needs a momentum"),
        ({"optimizer": {"kind": "adam", "momentum": 0.9}}, "momentum"),
        ({"require": [{"metric": "top_0_accuracy"}]}, "require.0.metric"),
        ({"losses": [{"weight": 0}]}, "weight of 0"),
        ({"early_stopping": {}, "validation": None}, "needs validation"),
        ({"early_stopping": {}, "validation": {"folds": 3}}, "needs validation with a fraction"),
        ({"optimizer": {"kind": "adamw", "sparse": True}}, "cannot apply weight_decay"),
        ({"losses": [{"kind": "mse", "label_smoothing": 0.1}]}, "mse takes no label_smoothing"),
        ({"schedule": {"kind": "constant", "power": 2}}, "power"),
        ({"validation": {"fraction": 0.1, "group_by": "a", "order_by": "b"}}, "only one of"),
        ({"validation": {"fraction": 0.1, "folds": 3}}, "only one of fraction, folds and dataset_id"),
    ],
)
def test_a_field_is_never_ignored(fields, words):
    with pytest.raises(ValidationError, match=words):
        JobSpec.model_validate({"model_id": "model_1", "dataset_id": "data_1"} | fields)
