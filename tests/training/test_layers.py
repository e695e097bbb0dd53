"""Layers that act differently in training, and files that take a fixed number of rows."""

import numpy as np
import pytest
import torch
from onnx import TensorProto
from torch._subclasses import FakeTensorMode
from torch.nn import functional as F

from onnxfit.graph.lowering import lower
from onnxfit.runtime.interpreter import RunOptions
from onnxfit.runtime.module import OnnxModule
from onnxfit.runtime.values import Known
from tests import models
from tests.jobs import predict, without_numbers
from tests.models import model_of, node, random
from tests.training import plain_torch

SPEC = {"optimizer": {"kind": "sgd", "learning_rate": 0.05}, "epochs": 3, "shuffle": False}
IMAGES = {"X": random(0, 70, 2, 6, 6, scale=1) + 5, "target": random(1, 70, 3)}


def convolutional(declared="N", reshaped=-1):
    nodes = [
        node("Conv", ["X", "kernel"], ["a"]),
        node("BatchNormalization", ["a", "gain", "shift", "mean", "variance"], ["b"], momentum=0.8),
        node("Reshape", ["b", "flat"], ["c"]),
        node("Gemm", ["c", "W"], ["Y"]),
    ]
    stored = {"kernel": random(2, 2, 2, 3, 3), "gain": 1 + random(3, 2), "shift": random(4, 2), "mean": random(5, 2)}
    stored |= {"variance": 1 + random(6, 2) ** 2, "W": random(7, 32, 3, scale=0.1), "flat": [reshaped, 32]}
    return model_of(nodes, {"X": [declared, 2, 6, 6]}, {"Y": [declared, 3]}, stored)


def in_torch(training, trained=("kernel", "gain", "shift", "W"), data=IMAGES, **options):
    def loss(w, batch):
        statistics = (w["mean"].detach(), w["variance"].detach())
        normal = F.batch_norm(F.conv2d(batch["X"], w["kernel"]), *statistics, w["gain"], w["shift"], training, 0.2)
        return F.mse_loss(normal.flatten(1) @ w["W"], batch["target"])

    return plain_torch.train(
        convolutional(), data, loss, lambda w: torch.optim.SGD([w[n] for n in trained], 0.05), **options
    )


def test_batch_norm_statistics_follow_the_data_as_in_torch(bench, mode):
    job = bench.train(convolutional(), IMAGES, compile=mode, **SPEC)

    plain_torch.assert_same(job, *in_torch(training=True))
    assert job.result.trained_weights == ["kernel", "gain", "shift", "W"]
    alone = predict(job.model, {"X": IMAGES["X"][:1]})
    np.testing.assert_allclose(alone, predict(job.model, IMAGES)[:1], atol=1e-5)


@pytest.mark.parametrize(
    ("spec", "trained"),
    [({"batch_norm": "fixed"}, ["kernel", "gain", "shift", "W"]), ({"freeze": ["gain", "shift"]}, ["kernel", "W"])],
)
def test_batch_norm_statistics_stay_when_fixed_or_frozen_with_their_layer(bench, spec, trained):
    data = IMAGES | {"X": IMAGES["X"] - 5}
    job = bench.train(convolutional(), data, **SPEC, **spec)

    plain_torch.assert_same(job, *in_torch(False, trained, data))
    assert job.model.graph.initializer[3:5] == convolutional().graph.initializer[3:5]


def test_a_last_batch_of_one_row_passes_batch_norm(bench):
    nodes = [node("BatchNormalization", ["X", "g", "s", "m", "v"], ["a"]), node("MatMul", ["a", "W"], ["Y"])]
    stored = {name: 1 + random(seed, 10, scale=0.1) for seed, name in enumerate("gsmv")} | {"W": random(5, 10, 1)}

    model = model_of(nodes, {"X": ["N", 10]}, {"Y": ["N", 1]}, stored)

    assert bench.train(model, models.regression(33), optimizer={"learning_rate": 0.01}).result.improved


@pytest.mark.parametrize(("declared", "reshaped"), [(1, 1), ("N", 1), (2, 2)])
def test_a_baked_in_batch_size_trains_as_a_free_one(bench, mode, declared, reshaped):
    model = convolutional(declared, reshaped)
    job = bench.train(model, IMAGES, compile=mode, **SPEC)

    plain_torch.assert_same(job, *in_torch(training=True))
    assert without_numbers(job.model) == without_numbers(model)
    assert job.warnings.keys() - {"no_better_than_constant"} == {"not_validated"}


def test_rows_that_fill_up_a_fixed_batch_do_not_count(bench):
    model, data = models.mlp(), models.regression(50)
    for end in (model.graph.input[0], model.graph.output[0]):
        end.type.tensor_type.shape.dim[0].dim_value = 8
    job = bench.train(model, data, batch_size=13, **SPEC)

    wanted = plain_torch.train(model, data, plain_torch.mse, lambda w: torch.optim.SGD(w.values(), 0.05), batch_size=13)
    plain_torch.assert_same(job, *wanted)


@pytest.mark.parametrize("shape", [[5, "N", 2], [5, 1, 2], [5, 2]])
def test_rows_need_not_lie_along_the_first_axis(bench, shape):
    def loss(weights, batch):
        return F.mse_loss(batch["X"].sum(1) @ weights["W"], batch["target"])

    nodes = [node("ReduceSum", ["X", "time"], ["a"], keepdims=0), node("MatMul", ["a", "W"], ["Y"])]
    model = model_of(nodes, {"X": shape}, {"Y": [*shape[1:-1], 3]}, {"W": random(0, 2, 3), "time": [0]})
    data = {"X": random(1, 40, 5, 2), "target": random(2, 40, 3)}
    job = bench.train(model, data, **SPEC)

    plain_torch.assert_same(job, *plain_torch.train(model, data, loss, lambda w: torch.optim.SGD(w.values(), 0.05)))


@pytest.mark.parametrize("exported_for_training", [False, True])
def test_dropout_is_active_in_training_and_where_the_file_has_it_on(bench, mode, exported_for_training):
    nodes = [node("Dropout", ["X", "ratio", "on"], ["a"]), node("MatMul", ["a", "W"], ["Y"])]
    stored = {"ratio": np.float32(0.5), "on": exported_for_training, "W": np.ones((1, 1), np.float32)}
    model = model_of(nodes, {"X": ["N", 1]}, {"Y": ["N", 1]}, stored)
    data = {"X": np.ones((4000, 1), np.float32), "target": np.zeros(4000)}
    spec = {"optimizer": {"kind": "sgd", "learning_rate": 0}, "validation": {"fraction": 0.2}, "epochs": 1}
    job = bench.train(model, data, compile=mode, **spec)

    assert job.curves["train/loss"][0] == pytest.approx(2, rel=0.1)  # half the rows are 0, and the others 2
    assert len(set(job.step_curves["train/loss"])) > 5
    assert job.curves["validation/loss"] == [1]
    assert job.result.after.loss == (pytest.approx(2, rel=0.15) if exported_for_training else 1)  # as the file runs
    assert without_numbers(job.model) == without_numbers(model)


def test_a_model_that_samples_is_checked_with_onnxruntime_s_own_draws(bench):
    model = models.mlp()
    model.graph.node[-1].CopyFrom(node("RandomNormalLike", ["sum2"], ["noise"], scale=0.1))
    model.graph.node.append(node("Add", ["sum2", "noise"], ["output"]))

    assert bench.train(model, models.regression(), optimizer={"learning_rate": 0.02}).result.improved


def test_a_loss_in_the_graph_trains_through_reduce_max(bench):
    def loss(weights, batch):
        return (plain_torch.forward(weights, batch["X"]) - batch["label"]).abs().max()

    model, data = models.mlp(), models.regression()
    data["label"] = data.pop("target")
    model.graph.input.append(models.value("label", ["N", 1]))
    model.graph.output.append(models.value("worst", []))
    nodes = [
        node("Sub", ["output", "label"], ["d"]),
        node("Abs", ["d"], ["a"]),
        node("ReduceMax", ["a"], ["worst"], keepdims=0),
    ]
    model.graph.node.extend(nodes)
    job = bench.train(model, data, losses=[{"kind": "output", "output": "worst"}], **SPEC)

    plain_torch.assert_same(job, *plain_torch.train(model, data, loss, lambda w: torch.optim.SGD(w.values(), 0.05)))


def test_three_heads_train_with_three_losses(bench, mode):
    def loss(w, batch):
        trunk = (batch["X"] @ w["trunk"]).tanh()
        return (
            0.5 * F.mse_loss(trunk @ w["W_price"], batch["price"])
            + F.cross_entropy(trunk @ w["W_kind"], batch["kind"])
            + 2 * F.binary_cross_entropy_with_logits(trunk @ w["W_sold"], batch["sold"])
        )

    widths = {"price": 1, "kind": 3, "sold": 2}
    nodes = [node("MatMul", ["X", "trunk"], ["a"]), node("Tanh", ["a"], ["b"])]
    nodes += [node("MatMul", ["b", f"W_{name}"], [name]) for name in widths]
    stored = {"trunk": random(0, 4, 5)} | {f"W_{name}": random(width, 5, width) for name, width in widths.items()}
    model = model_of(nodes, {"X": ["N", 4]}, {name: ["N", width] for name, width in widths.items()}, stored)
    data = {"X": random(4, 50, 4), "price": random(5, 50, 1), "kind": np.arange(50) % 3}
    data["sold"] = (random(6, 50, 2) > 0).astype(np.float32)
    losses = [{"output": "price", "weight": 0.5}, {"output": "kind"}, {"output": "sold", "weight": 2}]
    job = bench.train(model, data, losses=losses, compile=mode, **SPEC)

    plain_torch.assert_same(job, *plain_torch.train(model, data, loss, lambda w: torch.optim.SGD(w.values(), 0.05)))
    parts = [np.array(job.curves[f"train/loss/{name}"]) for name in widths]
    np.testing.assert_allclose(0.5 * parts[0] + parts[1] + 2 * parts[2], job.curves["train/loss"])


def test_a_shape_joins_a_weight_on_cuda(monkeypatch):
    """Fake tensors check devices as CUDA would, with no GPU."""
    nodes = [
        node("Shape", ["X"], ["shape"]),
        node("Cast", ["shape"], ["sizes"], to=TensorProto.FLOAT),
        node("Concat", ["sizes", "W"], ["both"], axis=0),
        node("Mul", ["X", "both"], ["Y"]),
    ]
    module = OnnxModule(lower(model_of(nodes, {"X": ["N", 4]}, {"Y": ["N", 4]}, {"W": random(0, 2)})), ["W"])
    cuda, on = torch.device("cuda:0"), Known.on
    module.interpreter = type(module.interpreter)(module.interpreter.graph, RunOptions(cuda))
    module.options = RunOptions(cuda)

    def faked(known, device):
        return (
            torch.empty(known.value.shape, dtype=known.value.dtype, device=cuda)
            if device == cuda
            else on(known, device)
        )

    monkeypatch.setattr(Known, "on", faked)
    with FakeTensorMode():
        found = module({"X": torch.empty(3, 4, device=cuda)}, {"W": torch.empty(2, device=cuda)})["Y"]

    assert (found.device, found.shape) == (cuda, (3, 4))


@pytest.mark.parametrize("pool", [{"kernel_shape": [2, 2]}, {"kernel_shape": [3, 3], "pads": [1] * 4}])
def test_a_convolution_with_pooling_trains_as_in_torch(bench, mode, pool):
    def loss(weights, batch):
        maps = torch.conv2d(batch["X"], weights["K"]).relu()
        pooled = torch.max_pool2d(maps, pool["kernel_shape"], 2, pool.get("pads", [0])[0])
        return (pooled.flatten(1) @ weights["W"] - batch["target"]).square().mean()

    nodes = [
        models.node("Conv", ["X", "K"], ["maps"]),
        models.node("Relu", ["maps"], ["positive"]),
        models.node("MaxPool", ["positive"], ["pooled"], strides=[2, 2], **pool),
        models.node("Flatten", ["pooled"], ["flat"]),
        models.node("MatMul", ["flat", "W"], ["output"]),
    ]
    stored = {"K": models.random(0, 4, 2, 3, 3) / 4, "W": models.random(1, 36, 1) / 6}
    model = models.model_of(nodes, {"X": ["N", 2, 8, 8]}, {"output": ["N", 1]}, stored)
    data = {"X": models.random(2, 65, 2, 8, 8), "target": models.random(3, 65, 1)}
    optimizer = {"kind": "sgd", "learning_rate": 0.02}
    job = bench.train(model, data, optimizer=optimizer, epochs=3, shuffle=False, compile=mode)

    assert job.progress.compiled == (mode == "on")
    plain_torch.assert_same(job, *plain_torch.train(model, data, loss, lambda w: torch.optim.SGD(w.values(), 0.02)))
