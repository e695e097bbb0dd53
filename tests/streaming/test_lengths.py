"""Rows of different lengths, as lists in JSON Lines or Parquet, give what each row does alone."""

import io
import json
from functools import partial

import numpy as np
import onnxruntime
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from torch.nn import functional

from onnxfit.errors import InvalidSpec
from tests.models import initializers, model_of, node, random
from tests.streaming import networks
from tests.streaming.networks import WEIGHTS, evaluation, in_torch, sequences

SPEC = {"optimizer": {"kind": "sgd", "learning_rate": 0.3}, "epochs": 2, "batch_size": 5, "shuffle": False}
LENGTHS = [4, 9, 1, 7, 7, 2, 5, 8, 3, 6, 2, 4]
FORMS = {
    "time first": networks.time_first,
    "batch first": networks.batch_first,
    "cell": partial(networks.cell, "batch"),
    "chunks": partial(networks.batch_first, 3, 1),
}


def uneven():
    return {name: [row[:count] for row, count in zip(rows, LENGTHS, strict=True)] for name, rows in sequences().items()}


def json_lines(columns):
    rows = zip(*columns.values(), strict=True)
    records = (dict(zip(columns, (np.asarray(cell).tolist() for cell in row), strict=True)) for row in rows)
    return "".join(json.dumps(record) + "\n" for record in records).encode()


def parquet(columns):
    content = io.BytesIO()
    pq.write_table(pa.table({name: [row.tolist() for row in rows] for name, rows in columns.items()}), content)
    return content.getvalue()


def assert_equals_each_row_alone(job, rows, targets, loss_of, compared=lambda y: y):
    weights = {name: torch.tensor(values, requires_grad=True) for name, values in WEIGHTS.items()}

    def loss(part):
        results = [compared(in_torch(weights, x[None])[0]) for x in rows[part]]
        return loss_of(torch.cat(results), torch.tensor(np.concatenate(targets[part])))

    assert job.result.before.loss == pytest.approx(loss(slice(None)).item(), rel=1e-4)
    optimizer = torch.optim.SGD(weights.values(), 0.3)
    for start in [0, 5, 10] * 2:
        optimizer.zero_grad()
        loss(slice(start, start + 5)).backward()
        optimizer.step()
    for name, values in weights.items():
        np.testing.assert_allclose(initializers(job.model)[name], values.detach(), atol=2e-5, err_msg=name)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("saved", [json_lines, parquet])
def test_numbers_for_each_step(bench, form, saved):
    data = uneven()
    job = bench.train(FORMS[form](), saved(data), **SPEC, metrics=["rmse"])

    assert_equals_each_row_alone(job, data["x"], data["target"], functional.mse_loss)
    assert job.result.before.rmse == pytest.approx(job.result.before.loss**0.5, rel=1e-4)


@pytest.mark.parametrize("form", ["time first", "cell"])
def test_only_a_far_longer_row_keeps_the_step_from_being_compiled(bench, form):
    data = uneven()
    assert bench.train(FORMS[form](), json_lines(data), **SPEC, compile="on").progress.compiled

    for rows in data.values():
        rows[1] = np.concatenate([rows[1]] * 9)
    job = bench.train(FORMS[form](), json_lines(data), **SPEC)

    assert not job.progress.compiled
    assert_equals_each_row_alone(job, data["x"], data["target"], functional.mse_loss)


@pytest.mark.parametrize("form", ["time first", "cell"])
def test_names_of_classes_for_each_step(bench, form):
    data = uneven()
    labels = [row.argmax(-1) for row in data["target"]]
    named = [np.array(["walk", "run"])[row] for row in labels]
    job = bench.train(FORMS[form](), json_lines(data | {"target": named}), **SPEC, classes=["walk", "run"])

    assert_equals_each_row_alone(job, data["x"], labels, functional.cross_entropy)


@pytest.mark.parametrize("form", ["time first", "cell"])
def test_a_label_for_a_whole_row_meets_its_own_last_step(bench, form):
    data = uneven()
    labels = np.array([row[0].argmax() for row in data["target"]])
    job = bench.train(FORMS[form](), json_lines(data | {"target": labels}), **SPEC)

    assert_equals_each_row_alone(job, data["x"], labels[:, None], functional.cross_entropy, lambda y: y[-1:])


def test_a_model_that_looks_ahead_sees_no_padding(bench):
    nodes = [node("ReduceMean", ["x"], ["mean"], axes=[0]), node("Add", ["x", "mean"], ["sum"])]
    nodes.append(node("MatMul", ["sum", "W"], ["y"]))
    model, data = model_of(nodes, {"x": ["T", 4]}, {"y": ["T", 2]}, {"W": random(0, 4, 2)}), uneven()
    session = onnxruntime.InferenceSession(model.SerializeToString())
    results = np.concatenate([session.run(None, {"x": row})[0] for row in data["x"]])

    for size in (1, 5):
        found = evaluation(bench, model, json_lines(data), state={}, batch_size=size)
        assert found.scores.loss == pytest.approx(np.mean((results - np.concatenate(data["target"])) ** 2), rel=1e-4)


@pytest.mark.parametrize(
    ("column", "cell", "message"),
    [
        ("target", np.zeros((3, 2)), "In row 4, 'x' has 7 steps and 'target' has 3"),
        ("x", np.zeros((7, 3)), "Column 'x', row 4: the steps of a sequence"),
        ("x", np.full((7, 4), "a"), "Column 'x', row 4: the steps of a sequence"),
        ("x", np.full((7, 4), None), "row 4: a value is missing"),
        ("x", np.zeros(0), "row 4: a value is missing"),
    ],
)
def test_a_row_that_does_not_fit_is_named(bench, column, cell, message):
    data = uneven()
    data[column][3] = cell

    with pytest.raises(InvalidSpec, match=message):
        bench.check(networks.cell("batch"), json_lines(data))


def test_rows_with_a_gap_may_be_dropped(bench):
    data = uneven()
    others = {name: rows[1:] for name, rows in data.items()}
    data["x"][0] = np.full((4, 4), None)

    found = evaluation(bench, networks.cell("batch"), json_lines(data), missing="drop")
    assert found.scores == evaluation(bench, networks.cell("batch"), json_lines(others)).scores
