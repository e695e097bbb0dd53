"""Models whose rows affect each other are refused, and the field that the refusal names makes them train."""

import json
import re

import numpy as np
import onnxruntime
import pytest
from onnx import helper

from onnxfit.errors import InvalidSpec
from tests import quantised
from tests.models import model_of, node, random, value
from tests.streaming import networks
from tests.streaming.networks import evaluation, sequences

SPEC = {"optimizer": {"kind": "adam", "learning_rate": 0.02}, "epochs": 3, "batch_size": 4}
# Each goes from `a` to `b`, both [time, 4].
OVER_THE_FIRST_AXIS = {
    "mean": [node("ReduceMean", ["a"], ["mean"], axes=[0]), node("Add", ["a", "mean"], ["b"])],
    "softmax": [node("Softmax", ["a"], ["shares"], axis=0), node("Mul", ["a", "shares"], ["b"])],
    "cumulative sum": [node("CumSum", ["a", "first"], ["b"])],
    "sum of what follows": [node("CumSum", ["a", "first"], ["b"], reverse=1)],
    "count": [
        node("Shape", ["a"], ["rows"], end=1),
        node("Cast", ["rows"], ["count"], to=1),
        node("Div", ["a", "count"], ["b"]),
    ],
    "a limit that is seldom reached": [
        node("ReduceMax", ["a"], ["top"]),
        node("Max", ["top", "limit"], ["by"]),
        node("Div", ["a", "by"], ["b"]),
    ],
    "convolution": [
        node("Transpose", ["a"], ["across"]),
        node("Unsqueeze", ["across", "zero"], ["signal"]),
        node("Conv", ["signal", "kernel"], ["filtered"], pads=[1, 1]),
        node("Squeeze", ["filtered", "zero"], ["channels"]),
        node("Transpose", ["channels"], ["b"]),
    ],
    "attention": [
        node("Transpose", ["a"], ["keys"]),
        node("MatMul", ["a", "keys"], ["scores"]),
        node("Softmax", ["scores"], ["attention"]),
        node("MatMul", ["attention", "a"], ["b"]),
    ],
    "LSTM": [
        node("Unsqueeze", ["a", "one"], ["frames"]),
        node("LSTM", ["frames", "W", "R"], ["states"], hidden_size=4),
        node("Reshape", ["states", "flat"], ["b"]),
    ],
}
STORED = {"first": np.int64(0), "zero": [0], "one": [1], "flat": [-1, 4], "kernel": random(0, 4, 4, 3)}
STORED |= {"limit": np.float32(4)}
STORED |= {"W": random(1, 1, 16, 4), "R": random(2, 1, 16, 4), "encoder": random(3, 4, 4), "head": random(4, 4, 2)}


def mixing(kind, leading=("N",)):
    nodes = [node("MatMul", ["x", "encoder"], ["a"]), *OVER_THE_FIRST_AXIS[kind], node("MatMul", ["b", "head"], ["y"])]
    stored = {name: values for name, values in STORED.items() if any(name in each.input for each in nodes)}
    return model_of(nodes, {"x": [*leading, 4]}, {"y": [*leading, 2]}, stored)


def frames():
    return {name: values.reshape(-1, values.shape[-1]) for name, values in sequences().items()}


def loss_row_by_row(model, data, shape=(-1, 4), **constants):
    session = onnxruntime.InferenceSession(model.SerializeToString())
    results = [session.run(["y"], {"x": row.reshape(shape), **constants})[0] for row in data["x"]]
    return np.mean((np.reshape(results, data["target"].shape) - data["target"]) ** 2)


def field_in(refusal):
    return json.loads("{" + re.search(r'"state": \{.*?\}', refusal.value.detail)[0] + "}")


@pytest.mark.parametrize("kind", OVER_THE_FIRST_AXIS)
def test_a_job_and_an_evaluation_are_refused_and_the_field_mends_them(bench, kind):
    model = mixing(kind)
    with pytest.raises(InvalidSpec, match="affect each other"):
        evaluation(bench, model, frames())
    with pytest.raises(InvalidSpec, match="affect each other") as refusal:
        bench.check(model, frames())
    assert field_in(refusal) == {"state": {}}

    for size in (1, 32):
        found = evaluation(bench, model, frames(), batch_size=size, state={})
        assert found.scores.loss == pytest.approx(loss_row_by_row(model, frames()), rel=1e-4)


@pytest.mark.parametrize("kind", OVER_THE_FIRST_AXIS)
def test_whole_sequences_train_each_alone(bench, kind):
    model, data = mixing(kind), sequences()
    with pytest.raises(InvalidSpec, match="If each row is a sequence") as refusal:
        bench.check(model, data)
    job = bench.train(model, data, **SPEC, **field_in(refusal))

    assert job.result.before.loss == pytest.approx(loss_row_by_row(model, data), rel=1e-4)
    assert job.result.after.loss == pytest.approx(loss_row_by_row(job.model, data), rel=1e-4)
    assert job.result.after.loss < job.result.before.loss


def test_time_before_a_batch_is_noticed_where_no_name_shows_it(bench):
    model, data = mixing("cumulative sum", (None, None)), sequences()
    with pytest.raises(InvalidSpec, match="affect each other"):
        evaluation(bench, model, data)

    found = evaluation(bench, model, data, state={})
    assert found.scores.loss == pytest.approx(loss_row_by_row(model, data, (-1, 1, 4)), rel=1e-4)


def test_a_fixed_number_of_frames_is_no_batch_either(bench):
    model = mixing("convolution", (9,))
    with pytest.raises(InvalidSpec, match="affect each other"):
        evaluation(bench, model, frames())

    found = evaluation(bench, model, sequences(), state={})
    assert found.scores.loss == pytest.approx(loss_row_by_row(model, sequences()), rel=1e-4)


def test_a_state_that_is_fed_constants_is_named_with_its_outputs(bench):
    model, zeros = networks.time_first(), {"inputs": {"h": {"value": 0}}}
    with pytest.raises(InvalidSpec, match="affect each other") as refusal:
        evaluation(bench, model, frames(), **zeros)
    assert field_in(refusal) == {"state": {"h": "hn"}}

    found = evaluation(bench, model, frames(), **zeros, **field_in(refusal))
    assert found.scores.loss == pytest.approx(loss_row_by_row(model, frames(), h=np.zeros((1, 1, 5), "f4")), rel=1e-4)


def test_rows_that_start_alike_do_not_hide_it(bench):
    data = frames()
    data["x"][:50] = 0
    with pytest.raises(InvalidSpec, match="affect each other"):
        evaluation(bench, mixing("mean"), data)


def test_a_branch_that_the_batch_picks_gets_a_warning_and_the_same_field(bench):
    branches = {
        f"{side}_branch": helper.make_graph([node(operator, ["a"], [side])], side, [], [value(side, ["N", 4])])
        for side, operator in (("then", "Tanh"), ("else", "Relu"))
    }
    nodes = [node("MatMul", ["x", "encoder"], ["a"]), node("ReduceMax", ["x"], ["top"], keepdims=0)]
    nodes += [node("Greater", ["top", "limit"], ["is_loud"]), node("If", ["is_loud"], ["b"], **branches)]
    stored = {"encoder": STORED["encoder"], "head": STORED["head"], "limit": np.float32(2)}
    model = model_of([*nodes, node("MatMul", ["b", "head"], ["y"])], {"x": ["N", 4]}, {"y": ["N", 2]}, stored)

    assert [each.code for each in evaluation(bench, model, frames()).warnings] == ["branch_by_batch"]
    alone = evaluation(bench, model, frames(), state={})
    assert (alone.scores.loss, alone.warnings) == (pytest.approx(loss_row_by_row(model, frames()), rel=1e-4), [])


def test_a_dynamically_quantised_models_score_does_not_depend_on_the_batch_size(bench):
    nodes = [node("MatMul", ["x", "encoder"], ["a"]), node("Relu", ["a"], ["b"]), node("MatMul", ["b", "head"], ["y"])]
    stored = {name: STORED[name] for name in ("encoder", "head")}
    model, data = quantised.dynamic(model_of(nodes, {"x": ["N", 4]}, {"y": ["N", 2]}, stored)), frames()
    data["x"][::30] *= 30  # in a batch, these would take all the levels

    for size in (1, 7, 200):
        found = evaluation(bench, model, data, batch_size=size)
        assert found.scores.loss == pytest.approx(loss_row_by_row(model, data), rel=1e-5)


def test_an_output_that_keeps_only_a_batchs_first_rows_is_refused(bench):
    nodes = [node("MatMul", ["X", "W"], ["all"]), node("Slice", ["all", "start", "end"], ["Y"])]
    stored = {"W": random(0, 4, 3), "start": np.int64([0]), "end": np.int64([5])}
    model = model_of(nodes, {"X": ["N", 4]}, {"Y": ["N", 3]}, stored)

    with pytest.raises(InvalidSpec) as refusal:
        bench.check(model, {"X": random(1, 40, 4), "target": random(2, 40, 3)}, **SPEC)

    assert refusal.value.code == "rows_affect_each_other"
