"""Whole jobs on quantised files: their scores, their check against onnxruntime, and their other settings."""

import json

import numpy as np
import onnx
import pytest
import torch
from onnx import TensorProto, helper
from onnxruntime.quantization import QuantType
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch.nn import functional

from onnxfit.errors import TrainingFailed
from onnxfit.planning.planner import make_plan
from onnxfit.runtime import registry
from onnxfit.runtime.values import CPU
from onnxfit.training import trunk
from onnxfit.training.evaluation.levels import first_beyond_a_level
from onnxfit.training.objective.module import build_module
from tests.jobs import predict, without_numbers
from tests.models import initializers, model_of, node, random, value
from tests.quantised import CLASSES, convolutional, dense, dynamic, integer_operators, quantised, rows_for, static

QUICK = {"optimizer": {"learning_rate": 0.01}, "epochs": 4, "batch_size": 64}


def loss_of(model, rows):
    """Each row runs alone, since dynamic quantisation would take one scale for a batch."""
    by_row = {name: values for name, values in rows.items() if values.ndim}
    alone = (rows | {name: by_row[name][at : at + 1] for name in by_row} for at in range(len(rows["target"])))
    scores = np.concatenate([predict(model, row) for row in alone])
    return functional.cross_entropy(torch.from_numpy(scores), torch.from_numpy(rows["target"])).item()


@pytest.mark.parametrize("form", ["operators of 7 bits", "dynamic convolutions", "4 bits with zero points"])
def test_scores_and_the_best_epoch_are_onnxruntimes_on_the_file(bench, form):
    model = quantised(form)
    held = rows_for(model, 64, seed=1)
    validation = {"dataset_id": bench.dataset_id(held)}
    job = bench.train(model, rows_for(model), validation=validation, keep_best=True, **QUICK | {"epochs": 20})

    curve = job.curves["validation/loss"]
    assert job.result.best_epoch == 1 + np.argmin(curve)
    assert min(curve) == job.result.after.loss == pytest.approx(loss_of(job.model, held), rel=2e-3)
    assert job.result.before.loss == pytest.approx(loss_of(model, held), rel=2e-3)


@pytest.mark.parametrize("form", ["pairs", "dynamic"])
def test_a_frozen_trunk_is_computed_once_and_validated_by_onnxruntime(bench, monkeypatch, form):
    monkeypatch.setattr(trunk, "LEAST_WORK_SAVED", 0)
    model = quantised(form)
    validation = {"dataset_id": bench.dataset_id(rows_for(model, 64, seed=1))}
    job = bench.train(model, rows_for(model), head={"kind": "add"}, freeze=["*"], validation=validation, **QUICK)

    with safe_open(job.checkpoint, "pt") as file:
        assert json.loads(file.metadata()["onnxfit"])["outline"]["cached_trunk"]
    assert job.curves["validation/loss"][-1] == pytest.approx(job.result.after.loss, rel=1e-6)


def test_rows_that_teach_nothing_give_the_file_back(bench):
    model = bench.train(quantised("operators"), rows_for(dense(), 1024)).model
    rows = rows_for(model, 200, seed=2)
    rows["target"] = predict(model, rows).argmax(axis=1)
    job = bench.train(model, rows, optimizer={"learning_rate": 3.0}, keep_best=True, validation={"fraction": 0.3})

    assert job.result.kept_original
    old, new = initializers(model), initializers(job.model)
    assert all(np.array_equal(old[name], new[name]) for name in old)


def deep(layers=24, width=128):
    """So many roundings that torch and onnxruntime drift apart by far more than a level."""
    nodes, stored, last = [], {}, "X"
    for layer in range(layers):
        shape = (40 if layer == 0 else width, CLASSES if layer == layers - 1 else width)
        stored[f"W{layer}"] = random(layer, *shape, scale=2.2 / shape[0] ** 0.5)
        nodes.append(node("MatMul", [last, f"W{layer}"], [f"product{layer}"], f"layer{layer}"))
        nodes.append(node("Tanh", [f"product{layer}"], [last := f"hidden{layer}"], f"tanh{layer}"))
    nodes.append(node("Identity", [last], ["Y"]))
    return model_of(nodes, {"X": ["N", 40]}, {"Y": ["N", CLASSES]}, stored)


def signed_operators(model):
    return integer_operators(model, activation_type=QuantType.QInt8)


@pytest.mark.parametrize("quantise", [static, dynamic, integer_operators, signed_operators])
def test_the_check_allows_for_rounding_and_still_catches_a_wrong_operator(bench, monkeypatch, quantise):
    model = quantise(deep())
    spec = {"optimizer": {"learning_rate": 1e-4}, "epochs": 1, "compile": "off"}
    assert bench.train(model, rows_for(model, 64), **spec).result

    monkeypatch.setitem(registry._OPERATORS, ("", "Tanh"), {})
    registry.operator("Tanh")(lambda x: torch.tanh(1.05 * x))
    with pytest.raises(TrainingFailed, match=r"more than a level.*'tanh0'") as failure:
        bench.train(model, rows_for(model, 64), **spec)
    assert failure.value.code == "onnxruntime_mismatch"


@pytest.mark.parametrize("form", ["operators", "pairs", "dynamic"])
def test_a_job_resumes_and_compiles_to_the_same_result(bench, form):
    model = quantised(form)
    rows, spec = rows_for(model, spread=2), QUICK | {"validation": {"fraction": 0.2}, "compile": "on"}
    whole = bench.train(model, rows, **spec)
    stopped = bench.train(model, rows, stop_at=5, **spec)
    assert stopped.result is None
    stopped.stop_at = None

    assert whole.progress.compiled
    assert bench.attempt(stopped).path.read_bytes() == whole.path.read_bytes()
    eager = bench.train(model, rows, **spec | {"compile": "off"})
    assert eager.result.after.loss == pytest.approx(whole.result.after.loss, rel=0.03)


def test_replicas_train_as_one_process_does(bench, forking):
    model = quantised("operators")
    rows, spec = rows_for(model, spread=2), QUICK | {"validation": {"fraction": 0.2}}
    one, two = (bench.train(model, rows, replicas=count, **spec) for count in (1, 2))

    assert "replicas_differ" not in two.warnings
    assert two.result.after.loss == pytest.approx(one.result.after.loss, rel=0.03)


@pytest.mark.parametrize(
    "spec",
    [{"precision": "bf16"}, {"accumulation": 2}, {"preserve": {"outputs": 0.1, "weights": 0.01}}, {"init": "glorot"}],
    ids=str,
)
@pytest.mark.parametrize("form", ["pairs", "4 bits with zero points"])
def test_other_settings_work_too(bench, form, spec):
    model = quantised(form)
    job = bench.train(model, rows_for(model, 768), **QUICK | {"epochs": 10} | spec)

    assert loss_of(job.model, rows_for(model, seed=1)) < 0.9


def test_layers_in_a_branch_train(bench):
    """As in a merged decoder, whose two branches read the same weights."""
    model = dynamic(dense())
    body = list(model.graph.node)

    def branch(side):
        made = {name for each in body for name in each.output}
        nodes = [onnx.NodeProto.FromString(each.SerializeToString()) for each in body]
        for each in nodes:
            each.name = ""
            for names in (each.input, each.output):
                names[:] = [side + name if name in made else name for name in names]
        return helper.make_graph(nodes, side, [], [value(side + "Y", ["N", CLASSES])])

    choice = node("If", ["flag"], ["Y"], then_branch=branch("then"), else_branch=branch("else"))
    del model.graph.node[:], model.graph.value_info[:]
    model.graph.node.append(choice)
    model.graph.input.append(value("flag", [], TensorProto.BOOL))
    rows = rows_for(model, 768)
    job = bench.train(model, rows, inputs={"X": "X", "flag": {"value": 0}}, **QUICK)

    assert without_numbers(job.model) == without_numbers(model)
    assert loss_of(job.model, rows_for(model, seed=1) | {"flag": np.array(True)}) < 0.6


@pytest.mark.parametrize("quantise", [static, integer_operators])
def test_a_label_that_is_picked_from_levels_trains(bench, quantise):
    floats = convolutional()
    floats.graph.node.append(node("ArgMax", ["Y"], ["label"], axis=1, keepdims=0))
    floats.graph.output[0].CopyFrom(value("label", ["N"], TensorProto.INT64))
    model = quantise(floats)
    job = bench.train(model, rows_for(model, 768, spread=3), **QUICK | {"epochs": 12})

    unseen = rows_for(model, seed=1, spread=3)
    assert (predict(job.model, unseen) == unseen["target"]).mean() > 0.72


@pytest.mark.parametrize("quantise", [static, integer_operators])
@pytest.mark.parametrize("ending", ["Softmax", "Sigmoid"])
def test_probabilities_that_grow_sure_stay_within_1_and_need_not_sum_to_it(bench, quantise, ending):
    nodes = [node("MatMul", ["X", "W"], ["scores"]), node(ending, ["scores"], ["Y"])]
    model = quantise(model_of(nodes, {"X": ["N", 40]}, {"Y": ["N", 2]}, {"W": random(0, 40, 2, scale=0.05)}))
    rows = rows_for(model, 512)
    rows["target"] = (rows["X"][:, 0] > 0).astype(np.int64)
    job = bench.train(model, rows, optimizer={"learning_rate": 0.3})

    assert 0.99 < predict(job.model, rows).max() < 1 + 1e-6
    assert job.result.after.accuracy > 0.95


def test_statistics_between_quantised_layers_follow_the_data(bench):
    floats = dense()
    statistics = {
        "gain": 1 + random(0, 48),
        "shift": random(1, 48),
        "mean": random(2, 48),
        "var": 1 + random(3, 48) ** 2,
    }
    floats.graph.node[2].CopyFrom(node("BatchNormalization", ["sum", *statistics], ["hidden"]))
    floats.graph.initializer.extend(onnx.numpy_helper.from_array(each, name) for name, each in statistics.items())
    model = dynamic(floats)
    job = bench.train(model, rows_for(model, 768, spread=5), **QUICK)

    assert initializers(job.model)["var"].mean() > 10 * statistics["var"].mean()


def test_a_deep_model_inside_a_function_passes_the_check(bench):
    model = integer_operators(deep())
    stored = [each.name for each in model.graph.initializer]
    model.functions.append(
        helper.make_function("own", "Net", ["X", *stored], ["Y"], model.graph.node, model.opset_import)
    )
    del model.graph.node[:], model.graph.value_info[:]
    model.graph.node.append(node("Net", ["X", *stored], ["Y"], "net", domain="own"))
    model.opset_import.add(domain="own", version=1)
    plan = make_plan(bench.check(model, rows_for(model, 64)).spec, bench.files, bench.scratch())

    assert first_beyond_a_level(plan, build_module(plan, CPU), plan.model, 1e-3) is None


def test_a_checkpoint_from_before_quantised_layers_trained_goes_on_with_its_float_head(bench):
    model = dynamic(dense(), nodes_to_exclude=["last", "last_MatMul"])
    rows, head = rows_for(model), {"train": ["W2*", "b2"]}
    whole, old = (bench.train(model, rows, stop_at=stop, **head, **QUICK) for stop in (None, 5))
    with safe_open(old.checkpoint, "pt") as file:
        metadata = json.loads(file.metadata()["onnxfit"])
    del metadata["trains_quantised_layers"]
    tensors = {name: each.clone() for name, each in load_file(old.checkpoint).items()}
    save_file(tensors, old.checkpoint, {"onnxfit": json.dumps(metadata)})
    old.spec, old.stop_at = old.spec.model_copy(update={"train": ["*"]}), None

    resumed = bench.train(model, rows, resume_from=bench.job_id(old), **QUICK)
    assert resumed.path.read_bytes() == bench.attempt(old).path.read_bytes() == whole.path.read_bytes()
