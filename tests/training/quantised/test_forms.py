"""Each form of quantisation trains, and comes back as it came but for its numbers."""

import numpy as np
import onnx
import pytest

from tests.jobs import predict, without_numbers
from tests.models import initializers, mlp, node
from tests.quantised import FORMS, dynamic, integer_operators, quantised, rows_for, static

SETTINGS = {"optimizer": {"learning_rate": 0.01}, "epochs": 12, "batch_size": 64}


def accuracy(model, rows):
    return (predict(model, rows).argmax(axis=1) == rows["target"]).mean()


@pytest.mark.parametrize("form", FORMS)
def test_every_layer_trains_and_only_numbers_change(bench, form):
    model = quantised(form)
    job = bench.train(model, rows_for(model, 768), **SETTINGS)

    unseen = rows_for(model, seed=1)
    assert accuracy(model, unseen) < 0.5
    assert accuracy(job.model, unseen) > 0.72
    assert set(job.warnings) == {"not_validated"}
    assert without_numbers(job.model) == without_numbers(model)
    old, new = initializers(model), initializers(job.model)
    assert [name for name in old if old[name].size > 150 and np.array_equal(old[name], new[name])] == []


@pytest.mark.parametrize("form", FORMS)
def test_a_rate_too_small_to_matter_leaves_every_level_as_it_was(bench, form):
    model = quantised(form)
    job = bench.train(model, rows_for(model, 64, seed=9), optimizer={"learning_rate": 1e-12}, epochs=1)

    old, new = initializers(model), initializers(job.model)
    for name in (name for name in old if old[name].size > 150):
        np.testing.assert_allclose(new[name].astype(np.float64), old[name].astype(np.float64), 0, 1e-4, err_msg=name)
    assert job.result.after.loss == pytest.approx(job.result.before.loss, rel=5e-3)


@pytest.mark.parametrize("form", FORMS)
def test_a_new_head_is_quantised_as_the_old_one_was(bench, form):
    model = quantised(form)
    rows, unseen = rows_for(model, 768), rows_for(model, seed=1)
    for part in (rows, unseen):
        part["target"] = part["target"].clip(max=2)
    job = bench.train(model, rows, head={}, **SETTINGS)

    onnx.checker.check_model(job.model)
    assert predict(job.model, unseen).shape == (256, 3)
    assert accuracy(job.model, unseen) > 0.72
    assert sorted(each.op_type for each in job.model.graph.node) == sorted(each.op_type for each in model.graph.node)
    assert {each.data_type for each in job.model.graph.initializer} == {
        each.data_type for each in model.graph.initializer
    }


@pytest.mark.parametrize("quantise", [static, integer_operators, dynamic])
def test_a_last_layer_that_is_rounded_before_its_bias_is_replaced(bench, quantise):
    """Keras and scikit-learn write a MatMul and an Add."""
    model = quantise(mlp((40, 48, 4), "Softmax"))
    rows, unseen = rows_for(model, 768), rows_for(model, seed=1)
    for part in (rows, unseen):
        part["target"] = part["target"].clip(max=2)
    job = bench.train(model, rows, head={}, **SETTINGS)

    assert job.spec.head.kind == "replace"
    assert accuracy(job.model, unseen) > 0.72


def test_a_new_head_takes_the_place_of_zero_points_that_the_graph_fills_in(bench):
    """As torch exports a bias."""
    model = quantised("pairs, unsigned")
    (bias,) = (each for each in model.graph.node if each.input[0] == "b2_quantized")
    bias.input[2] = "filled"
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.array([4]), "four"))
    zero = onnx.numpy_helper.from_array(np.zeros(1, np.int32))
    model.graph.node.insert(0, node("ConstantOfShape", ["four"], ["filled"], value=zero))
    rows = rows_for(model, 768)
    rows["target"] = rows["target"].clip(max=2)

    assert accuracy(bench.train(model, rows, head={}, **SETTINGS).model, rows) > 0.72
