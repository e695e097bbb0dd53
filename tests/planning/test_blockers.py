"""What cannot train is said at upload, and what needs no gradient blocks nothing."""

import numpy as np
import pytest
from onnx import TensorProto, helper
from skl2onnx import to_onnx
from sklearn.ensemble import RandomForestRegressor

from onnxfit.errors import InvalidSpec
from tests import models
from tests.jobs import predict
from tests.models import model_of, node, random, value

DATA = models.regression(features=4)
ENDS = ({"X": ["N", 4]}, {"Y": ["N", 1]})


def forest(source, result):
    fitted = RandomForestRegressor(3, max_depth=3, random_state=0).fit(DATA["X"], DATA["target"].ravel())
    trees = next(each for each in to_onnx(fitted, DATA["X"][:1]).graph.node if "Tree" in each.op_type)
    trees.input[0], trees.output[0], trees.name = source, result, "forest"
    return trees


def problems(bench, model):
    described = bench.inspect(model).description
    assert not described.trainable
    assert not any(weight.trainable for weight in described.weights)
    return [(problem.code, problem.detail) for problem in described.problems]


def test_every_unknown_operator_is_named_at_once(bench):
    model = models.mlp()
    model.opset_import.add(domain="vendor", version=1)
    first, second = (each for each in model.graph.node if each.op_type == "Tanh")
    first.op_type, first.domain, first.name = "Secret", "vendor", "one"
    second.op_type, second.name = "NotInTheStandard", "two"

    (_, one), (_, two) = problems(bench, model)
    assert "'one' (vendor.Secret)" in one
    assert "'two' (NotInTheStandard)" in two


def test_a_model_that_gives_only_whole_numbers_says_to_export_the_scores(bench):
    nodes = [node("MatMul", ["X", "W"], ["scores"]), node("Cast", ["scores"], ["Y"], to=TensorProto.INT64)]
    model = model_of(nodes, ENDS[0], [value("Y", ["N", 3], TensorProto.INT64)], {"W": random(0, 4, 3)})

    assert [code for code, _ in problems(bench, model)] == ["no_gradient"]


def test_trees_stay_as_they_are_beside_gradient_steps(bench):
    nodes = [
        forest("X", "feature"),
        node("Concat", ["X", "feature"], ["all"], axis=1),
        node("MatMul", ["all", "W"], ["Y"]),
    ]
    model = model_of(nodes, *ENDS, {"W": random(0, 5, 1)}, domains={"ai.onnx.ml": 1})
    job = bench.train(model, DATA, optimizer={"learning_rate": 0.05}, compile="on")

    assert np.mean((predict(job.model, DATA) - DATA["target"]) ** 2) < job.result.before.loss / 2
    assert "'forest'" in job.warnings["not_compiled"]
    assert "'forest.target_weights'" in job.warnings["weights_unreached"]


def test_what_feeds_trees_stays_and_their_leaves_train(bench):
    nodes = [node("MatMul", ["X", "first"], ["a"]), forest("a", "Y")]
    job = bench.train(model_of(nodes, *ENDS, {"first": random(0, 4, 4, scale=1)}, domains={"ai.onnx.ml": 1}), DATA)

    assert job.result.trained_weights == ["forest.target_weights"]


def test_trees_that_take_the_largest_value_cannot_train_but_may_feed_a_layer(bench):
    alone, feeding = forest("X", "Y"), forest("X", "feature")
    for trees in (alone, feeding):
        trees.attribute.append(helper.make_attribute("aggregate_function", "MAX"))
    nodes = [feeding, node("MatMul", ["feature", "W"], ["Y"])]

    ((code, detail),) = problems(bench, model_of([alone], *ENDS, domains={"ai.onnx.ml": 1}))
    job = bench.train(model_of(nodes, *ENDS, {"W": random(0, 1, 1)}, domains={"ai.onnx.ml": 1}), DATA)

    assert (code, "MAX" in detail) == ("unsupported_operator", True)
    assert job.result.trained_weights == ["W"]


def test_weights_behind_an_operator_with_no_gradient_must_be_frozen_by_name(bench):
    opaque = node("Inverse", ["squares"], ["inverses"], "opaque", domain="com.microsoft")
    nodes = [node("MatMul", ["X", "first"], ["a"]), node("Reshape", ["a", "two_by_two"], ["squares"]), opaque]
    nodes += [node("Flatten", ["inverses"], ["b"]), node("MatMul", ["b", "last"], ["Y"])]
    stored = {"first": np.eye(4, dtype=np.float32), "two_by_two": np.array([-1, 2, 2]), "last": random(0, 4, 1)}
    model = model_of(nodes, *ENDS, stored, domains={"com.microsoft": 1})

    assert "'opaque'" in bench.inspect(model).description.problems[0].detail
    with pytest.raises(InvalidSpec, match=r"'first'.*'opaque'.*`freeze`"):
        bench.check(model, DATA)
    assert bench.train(model, DATA, freeze=["first"]).result.improved


def test_a_part_that_the_loss_does_not_read_need_not_run(bench):
    model = models.mlp((4, 1))
    model.opset_import.add(domain="vendor", version=1)
    model.graph.initializer.append(model_of([], {}, {}, {"other": random(0, 4, 2)}).graph.initializer[0])
    model.graph.node.extend(
        [node("MatMul", ["X", "other"], ["side"]), node("Secret", ["side"], ["Z"], domain="vendor")]
    )
    model.graph.output.append(value("Z", ["N", 2]))
    job = bench.train(model, DATA)

    assert job.result.trained_weights == ["W0", "b0"]
    assert "'other'" in job.warnings["weights_unreached"]


def test_the_reference_evaluator_judges_what_onnxruntime_cannot_load(bench):
    model = models.mlp(dtype=np.float64)
    for each in model.graph.node:
        each.op_type = each.op_type.replace("Tanh", "Softsign")  # onnxruntime has no kernel for it in double precision
    job = bench.train(model, models.regression(), epochs=2)

    assert job.result.improved
    assert "judged_by_reference" in job.warnings
