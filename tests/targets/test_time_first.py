"""With time first and a fixed batch, every row meets its own target."""

import numpy as np
import pytest

from tests.jobs import predict
from tests.models import model_of, node, random

ROWS = 13  # the last group is short
SPEC = {"optimizer": {"learning_rate": 0.02}, "epochs": 5, "batch_size": 5}


def recurrent(steps, batch, output, with_state=False):
    """The model, and what brings the rows of its output to the front."""
    nodes = [
        node("GRU", ["x", "W", "R", "", "", "h"][: 6 if with_state else 3], ["all", "last"], hidden_size=3),
        node("Reshape", ["all", "flat"], ["merged"]),
        node("Transpose", ["last"], ["turned"], perm=[1, 0, 2]),
    ]
    inputs = {"x": [steps, batch, 4]} | ({"h": [1, batch, 3]} if with_state else {})
    stored = {"W": random(0, 1, 9, 4), "R": random(1, 1, 9, 3), "flat": [-1, 3]}
    rows_first = {
        "all": lambda found: found[:, 0].swapaxes(0, 1),
        "last": lambda found: found[0],
        "merged": lambda found: found.reshape(steps, batch, 3).swapaxes(0, 1),
        "turned": lambda found: found[:, 0],
    }
    return model_of(nodes, inputs, {output: None}, stored), rows_first[output]


def row_by_row(model, rows_first, data, batch):
    """Each row in a batch of its own copies, so that no place in it can be mixed up."""
    inputs = {name: each for name, each in data.items() if name != "target"}
    calls = ({name: np.stack([each[row]] * batch, axis=1) for name, each in inputs.items()} for row in range(ROWS))
    return np.stack([rows_first(predict(model, feeds))[0] for feeds in calls])


@pytest.mark.parametrize("output", ["all", "last", "merged", "turned"])
@pytest.mark.parametrize(("steps", "batch"), [(5, 2), (3, 3), (4, 2)])
def test_the_loss_is_that_of_each_row_alone(bench, steps, batch, output):
    model, rows_first = recurrent(steps, batch, output)
    data = {"x": random(2, ROWS, steps, 4, scale=1)}
    before = row_by_row(model, rows_first, data, batch)
    data["target"] = -before

    job = bench.train(model, data, **SPEC)

    after = row_by_row(job.model, rows_first, data, batch)
    assert job.result.before.loss == pytest.approx(np.mean((2 * before) ** 2), rel=1e-4)
    assert job.result.after.loss == pytest.approx(np.mean((after + before) ** 2), rel=1e-4)


def test_the_steps_are_those_of_the_same_model_for_one_row(bench, mode):
    data = {"x": random(2, ROWS, 3, 4), "h": random(3, ROWS, 1, 3), "target": random(4, ROWS, 3, 3)}
    (three, rows_first), (one, _) = (recurrent(3, batch, "all", with_state=True) for batch in (3, 1))

    in_threes, alone = bench.train(three, data, compile=mode, **SPEC), bench.train(one, data, **SPEC)

    found, wanted = row_by_row(in_threes.model, rows_first, data, 3), row_by_row(alone.model, rows_first, data, 1)
    np.testing.assert_allclose(found, wanted, atol=1e-5)


def test_labels_for_each_step_of_a_model_with_no_recurrent_node(bench):
    nodes = [node("MatMul", ["x", "W"], ["z"]), node("Softmax", ["z"], ["p"])]
    model = model_of(nodes, {"x": [3, 2, 4]}, {"p": [3, 2, 3]}, {"W": random(0, 4, 3)})
    x = random(2, ROWS, 3, 4, scale=1)

    job = bench.train(model, {"x": x, "target": (x @ random(0, 4, 3)).argmax(2)}, **SPEC)

    assert job.result.before.accuracy == 1
