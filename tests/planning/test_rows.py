"""Rows with gaps, indices out of range, padding, and data that the model was not made for."""

import numpy as np
import pytest
from onnx import TensorProto

from onnxfit.errors import InvalidSpec
from onnxfit.runtime.batches import BatchedModule
from tests import models
from tests.jobs import predict
from tests.models import model_of, node, random, value

INT64 = TensorProto.INT64


def test_dropping_rows_with_gaps_equals_training_without_them(bench):
    model, data = models.mlp(), models.regression()
    gappy = {name: column.copy() for name, column in data.items()} | {"unused": np.full(100, np.nan)}
    gappy["X"][3, 2] = gappy["target"][[3, 50]] = np.nan
    job = bench.train(model, gappy, missing="drop", epochs=2)

    whole_rows = {name: np.delete(column, [3, 50], 0) for name, column in data.items()}
    assert job.result.improved
    assert job.model == bench.train(model, whole_rows, epochs=2).model
    assert "2 of 100 rows" in job.warnings["rows_dropped"]
    gappy["X"][70, 0] = np.inf
    with pytest.raises(InvalidSpec, match="'X', row 71: inf"):
        bench.check(model, gappy, missing="drop")


@pytest.mark.parametrize(("kind", "bad"), [(TensorProto.UINT8, 300), (INT64, 1.5), (TensorProto.FLOAT16, 1e5)])
def test_a_cast_that_would_lose_a_value_is_refused(bench, kind, bad):
    nodes = [node("Cast", ["X"], ["a"], to=TensorProto.FLOAT), node("MatMul", ["a", "W"], ["Y"])]
    model = model_of(nodes, [value("X", ["N", 1], kind)], {"Y": ["N", 1]}, {"W": random(0, 1, 1)})

    with pytest.raises(InvalidSpec, match=f"'X', row 3: {float(bad)} does not fit"):
        bench.check(model, {"X": [1.0, 2, bad], "target": [1.0, 2, 3]})


@pytest.mark.parametrize("bad", [5, -1])
@pytest.mark.parametrize("picked", [False, True])
def test_an_index_outside_its_table_is_refused_at_submission(bench, bad, picked):
    first = node("Gather", ["X", "one"], ["id"], axis=1) if picked else node("Identity", ["X"], ["id"])
    stored = {"table": random(0, 5, 2), "one": [1]}
    model = model_of(
        [first, node("Gather", ["table", "id"], ["Y"])],
        [value("X", ["N", 1 + picked], INT64)],
        {"Y": ["N", 1, 2]},
        stored,
    )
    table = ({"user": np.arange(100)} if picked else {}) | {"item": np.arange(100) % 5, "target": random(1, 100, 2)}

    bench.check(model, table)
    table["item"][80] = bad
    with pytest.raises(InvalidSpec, match=f"'item', row 81: {bad} is outside the table 'table'"):
        bench.check(model, table)


@pytest.mark.parametrize("heeds_the_mask", [True, False])
def test_batches_lose_their_padding_only_where_that_changes_nothing(bench, monkeypatch, heeds_the_mask):
    nodes = [
        node("Gather", ["table", "input_ids"], ["vectors"]),
        node("Cast", ["attention_mask"], ["mask"], to=TensorProto.FLOAT),
        node("Add", ["mask", "leak"], ["kept"]),
        node("Einsum", ["vectors", "kept"], ["Y"], equation="btd,bt->bd"),
    ]
    inputs = [value(name, ["N", "T"], INT64) for name in ("input_ids", "attention_mask")]
    model = model_of(nodes, inputs, {"Y": ["N", 2]}, {"table": random(0, 9, 2), "leak": np.float32(not heeds_the_mask)})
    generator, lengths, forward = np.random.default_rng(0), set(), BatchedModule.forward
    data = {"input_ids": generator.integers(9, size=(40, 64)), "target": random(1, 40, 2)}
    data["attention_mask"] = (np.arange(64) < generator.integers(1, 17, size=(40, 1))).astype(int)

    def watched(self, given, *rest):
        lengths.update([given["input_ids"].shape[1]] if self.training else [])
        return forward(self, given, *rest)

    monkeypatch.setattr(BatchedModule, "forward", watched)
    job = bench.train(model, data, batch_size=20, optimizer={"learning_rate": 0.01})

    assert lengths == {16 if heeds_the_mask else 64}
    assert job.result.after.loss == pytest.approx(np.mean((predict(job.model, data) - data["target"]) ** 2), rel=1e-5)


@pytest.mark.parametrize(("sizes", "data"), [((10, 1), models.regression()), ((10, 3), models.classification())])
def test_inputs_on_another_scale_get_a_warning(bench, sizes, data):
    assert "inputs_may_need_scaling" not in bench.train(models.mlp(sizes), data, epochs=1).warnings
    assert "inputs_may_need_scaling" in bench.train(models.mlp(sizes), data | {"X": 255 * data["X"]}, epochs=1).warnings
