"""Training beside frozen quantised matrices, which stay in their few bits."""

import gc

import numpy as np
import onnx
import pytest
import torch

from onnxfit.errors import InvalidSpec
from onnxfit.graph.files import open_model
from onnxfit.runtime.interpreter import RunOptions
from onnxfit.runtime.module import OnnxModule
from onnxfit.runtime.quantised import compact
from tests.jobs import predict, without_numbers
from tests.models import initializers
from tests.quantised import FORMS, dense, in_blocks, quantised, rows_for

SETTINGS = {"optimizer": {"learning_rate": 0.01}, "epochs": 8, "batch_size": 64}
LORA = {"match": ["W0*", "W1*"], "rank": 4}


@pytest.fixture(autouse=True)
def all_are_compact(monkeypatch):
    monkeypatch.setattr(compact, "FEWEST_NUMBERS", 1)


def accuracy(model):
    unseen = rows_for(model, seed=1)
    return (predict(model, unseen).argmax(axis=1) == unseen["target"]).mean()


@pytest.mark.parametrize("form", FORMS)
def test_compact_matrices_give_the_results_and_gradients_of_float_ones(bench, monkeypatch, form):
    model = quantised(form)
    program = open_model(bench.inspect(model).path).program
    name = model.graph.input[0].name
    x = torch.from_numpy(rows_for(model, 8)[name])
    x.requires_grad_(x.is_floating_point())

    def run():
        module = OnnxModule(program, options=RunOptions(widen_halves=True)).fused()
        y = module({name: x})["Y"]
        return len(module.compact), y, x.requires_grad and torch.autograd.grad(y.square().sum(), x)[0]

    count, *small = run()
    monkeypatch.setattr(compact, "FEWEST_NUMBERS", 2**30)
    none, *floats = run()
    assert count > none == 0
    torch.testing.assert_close(small, floats)


def test_no_float_copy_of_a_frozen_matrix_waits_for_the_backward_pass(bench):
    program = open_model(bench.inspect(quantised("4 bits")).path).program
    x = torch.ones(2, 40, requires_grad=True)
    y = OnnxModule(program).fused()({"X": x})["Y"]

    gc.collect()
    assert y.requires_grad
    assert not compact._origins


@pytest.mark.parametrize("form", ["pairs, unsigned", "operators of 7 bits", "dynamic", "4 bits", "pairs in blocks"])
def test_lora_is_merged_into_the_levels(bench, mode, form):
    model = quantised(form)
    job = bench.train(model, rows_for(model, 768), lora=LORA, compile=mode, **SETTINGS)

    assert without_numbers(job.model) == without_numbers(model)
    assert [name[:2] for name in sorted(job.result.trained_weights)] == ["W0", "W1"]
    assert accuracy(job.model) > 0.75


def test_lora_on_convolutions_and_tables_is_merged_too(bench):
    for model in map(quantised, ("operators per channel", "4-bit table")):
        job = bench.train(model, rows_for(model, 768), lora={"match": ["*"]}, **SETTINGS | {"epochs": 12})
        assert accuracy(job.model) > 0.72


def test_most_of_an_update_below_half_a_level_survives_the_merge_and_the_job_tells_of_the_rest(bench):
    """Rounding to the nearest level would leave none of it."""
    model = in_blocks(dense(width=512), is_symmetric=True)
    rows = rows_for(model, 512)
    spec = {"optimizer": {"learning_rate": 5e-4}, "epochs": 2, "batch_size": 64}
    merged, nodes = (bench.train(model, rows, lora=LORA | {"merge": merge}, **spec) for merge in (True, False))

    added = initializers(nodes.model)
    update = 4 * added["W1_Q4.lora_down"] @ added["W1_Q4.lora_up"]
    assert np.abs(update).max() < 0.5 * np.median(np.abs(added["W1_scales"]))
    gains = [each.result.before.loss - each.result.after.loss for each in (merged, nodes)]
    assert gains[0] > 0.5 * gains[1] > 0
    assert "`lora.merge` to false" in merged.warnings["lost_in_merging"]
    assert "lost_in_merging" not in nodes.warnings


@pytest.mark.parametrize(
    "form", ["float", "pairs, unsigned", "dynamic", "dynamic, fused", "4 bits", "4 bits in half precision"]
)
def test_lora_as_nodes_leaves_every_matrix_as_it_was_and_trains_again(bench, form):
    model = dense() if form == "float" else quantised(form)
    lora = {"match": ["W*"], "merge": False}
    job = bench.train(model, rows_for(model, 768), lora=lora, **SETTINGS)

    onnx.checker.check_model(job.model)
    old, new = initializers(model), initializers(job.model)
    assert all(np.array_equal(old[name], new[name]) for name in old if old[name].size > 150)
    assert (job.model.graph.input, job.model.graph.output) == (model.graph.input, model.graph.output)
    assert accuracy(job.model) > 0.75

    other = rows_for(model, 768)
    other["target"] = 3 - other["target"]
    again = bench.train(job.model, other, train=["*.lora_*"], **SETTINGS)
    assert again.result.trained_weights == job.result.trained_weights
    assert again.result.after.accuracy > 0.75


def test_lora_cannot_be_nodes_beside_a_layer_that_gives_integers(bench):
    model = quantised("operators of 7 bits")
    with pytest.raises(InvalidSpec, match="its result is in integers"):
        bench.check(model, rows_for(model), lora=LORA | {"merge": False})


def test_lora_as_nodes_follows_the_rules_of_merged_lora(bench):
    model, lora = quantised("4 bits"), {"match": ["W0*"], "merge": False}
    groups = [{"match": ["W0_Q4"], "optimizer": {"learning_rate": 0.02}}]
    job = bench.train(model, rows_for(model), lora=lora, train=["*"], groups=groups, **SETTINGS)
    assert "W0_Q4" not in job.result.trained_weights
    assert {"W0_Q4.lora_up", "W1_Q4"} <= set(job.result.trained_weights)

    again = bench.train(job.model, rows_for(model), lora=lora, **SETTINGS)
    assert again.result.trained_weights == ["W0_Q4.lora_down_2", "W0_Q4.lora_up_2"]

    ruinous = {"optimizer": {"learning_rate": 50.0}, "keep_best": True, "validation": {"fraction": 0.3}}
    kept = bench.train(model, rows_for(model), lora=lora, **ruinous)
    assert kept.result.kept_original
    assert without_numbers(kept.model) == without_numbers(model)
