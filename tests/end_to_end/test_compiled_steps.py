"""The compiled step on the CPU against plain torch, in jobs that each combine several kinds of step.

To find the kind at fault, run the tests that take the fixture `mode`.
"""

import numpy as np
import pytest
import torch
from onnx import TensorProto, numpy_helper
from torch.nn import functional as F

from onnxfit.losses import CLASSES_BY_KIND
from onnxfit.planning.planner import make_plan
from onnxfit.runtime.tape.instructions import TorchCall
from onnxfit.spec.losses import LOSS_KINDS
from onnxfit.training.execution.tapes import StepArguments
from tests import models
from tests.models import model_of, node, random, value
from tests.text import test_retrieval as retrieval
from tests.text import tiny
from tests.training import plain_torch
from tests.training.cuda.samples import noisy

IN_ORDER = {"optimizer": {"kind": "sgd", "learning_rate": 0.05}, "epochs": 3, "shuffle": False}
ON_TEXTS = {"contrastive": ("query", "passage"), "cosent": ("sentence1", "sentence2", "score")}


def sgd(weights):
    return torch.optim.SGD(weights.values(), 0.05)


@pytest.fixture
def compiled(bench):
    """Trains with the compiled step. A job that fell back to eager steps would give the right weights too."""

    def train(model, data, **spec):
        job = bench.train(model, data, compile="on", **IN_ORDER | spec)
        assert job.progress.compiled, job.warnings
        assert "not_compiled" not in job.warnings
        return job

    return train


@pytest.fixture
def kernels(monkeypatch):
    """The names of the operators that the job's tapes leave to torch."""
    names, record = set(), StepArguments.record

    def noting_kernels(arguments):
        stages = record(arguments)
        names.update(str(stage.operator).split(".")[1] for stage in stages if isinstance(stage, TorchCall))
        return stages

    monkeypatch.setattr(StepArguments, "record", noting_kernels)
    return names


def test_every_optimizer_with_accumulation_clipping_penalties_pruning_and_pulls(compiled):
    optimizers = [
        (torch.optim.SGD, {"momentum": 0.9, "nesterov": True}),
        (torch.optim.Adam, {"weight_decay": 0.1}),
        (torch.optim.AdamW, {"amsgrad": True, "betas": (0.9, 0.5)}),
        (torch.optim.RMSprop, {"alpha": 0.9, "momentum": 0.5, "centered": True}),
        (torch.optim.Adagrad, {"lr_decay": 0.1, "initial_accumulator_value": 0.1}),
    ]
    model, data = models.mlp((10, *[10] * (len(optimizers) - 1), 1)), models.regression()
    is_kept = np.random.default_rng(0).random((10, 10)) > 0.8
    model.graph.initializer[0].CopyFrom(numpy_helper.from_array(random(0, 10, 10) * is_kept, "W0"))
    start = {name: torch.tensor(each).double() for name, each in models.initializers(model).items()}

    def loss(weights, batch):
        output = plain_torch.forward(weights | {"W0": weights["W0"] * torch.tensor(is_kept)}, batch["X"])
        return F.mse_loss(output, batch["target"]) + 0.7 * F.mse_loss(output, plain_torch.forward(start, batch["X"]))

    def penalty(weights):
        return sum(
            0.001 * weight.abs().sum() + 0.003 * weight.square().sum() + 0.2 * (weight - start[name]).square().sum()
            for name, weight in weights.items()
        )

    def one_for_each_layer(weights):
        return [
            kind([weights[f"W{layer}"], weights[f"b{layer}"]], 0.01, **options)
            for layer, (kind, options) in enumerate(optimizers)
        ]

    def schedule_and_clip(made, epoch, _):
        groups = [optimizer.param_groups[0] for optimizer in made]
        for group in groups:
            group["lr"] = 0.01 * 0.8 ** (epoch - 1)
        weights = [weight for group in groups for weight in group["params"]]
        torch.nn.utils.clip_grad_value_(weights, 0.2)
        torch.nn.utils.clip_grad_norm_(weights, 0.5)

    first, *others = [{"kind": kind.__name__.lower(), "learning_rate": 0.01, **rest} for kind, rest in optimizers]
    job = compiled(
        model,
        data,
        optimizer=first,
        groups=[{"match": [f"?{layer}"], "optimizer": each} for layer, each in enumerate(others, start=1)],
        schedule={"kind": "exponential", "gamma": 0.8},
        batch_size=16,
        accumulation=2,
        clip_value=0.2,
        clip_norm=0.5,
        penalty={"l1": 0.001, "l2": 0.003},
        preserve={"weights": 0.2, "outputs": 0.7},
    )

    wanted, _ = plain_torch.train(model, data, loss, one_for_each_layer, penalty=penalty, before_step=schedule_and_clip)
    plain_torch.assert_same(job, wanted)
    assert np.array_equal(models.initializers(job.model)["W0"] != 0, is_kept)


def focal(output, target):
    losses = F.cross_entropy(output, target, reduction="none")
    return (1 - torch.exp(-losses)) ** 2 * losses


def poisson_deviance(output, target):
    return 2 * (torch.xlogy(target, target) - target * output + output.exp() - target)


def dice(output, target):
    found, true = (torch.stack([1 - each, each], 1) for each in (output.sigmoid(), target))
    by_class = 1 - 2 * (found * true).sum(2) / (found + true).sum(2)
    return (by_class * true.any(2)).sum(1) / true.any(2).sum(1)


# For each kind: its target, the operator that ends its head, and its unreduced losses from that operator's input.
HEADS = {
    "mse": ("numbers", "Identity", lambda output, target: (output - target).square()),
    "mae": ("numbers", "Identity", lambda output, target: (output - target).abs()),
    "huber": ("numbers", "Identity", lambda *pair: F.huber_loss(*pair, reduction="none")),
    "cosine": ("numbers", "Identity", lambda *pair: 1 - F.cosine_similarity(*pair)),
    "poisson": ("counts", "Exp", poisson_deviance),
    "cross_entropy": ("labels", "Softmax", lambda *pair: F.cross_entropy(*pair, reduction="none")),
    "binary_cross_entropy": (
        "bits",
        "Sigmoid",
        lambda *pair: F.binary_cross_entropy_with_logits(*pair, reduction="none"),
    ),
    "focal": ("labels", "Identity", focal),
    "dice": ("bits", "Sigmoid", dice),
    "output": (None, "Softplus", lambda output, _: F.softplus(output)),
    "onnx": ("numbers", "Identity", lambda output, target: (output - target).cosh().log()),
}


def test_every_loss_with_sample_weights_and_decay(bench, compiled):
    traceable = {kind for kind in LOSS_KINDS if not CLASSES_BY_KIND[kind].why_not_traceable}
    assert {*HEADS, "next_token", *ON_TEXTS} == traceable, "give a new kind of loss a head"
    nodes, stored, losses = [], {}, {}
    for seed, (kind, (target, ending, _)) in enumerate(HEADS.items()):
        nodes += [node("MatMul", ["X", f"W_{kind}"], [f"raw_{kind}"]), node(ending, [f"raw_{kind}"], [f"Y_{kind}"])]
        stored[f"W_{kind}"] = random(seed, 4, 3)
        losses[kind] = {"kind": kind, "output": f"Y_{kind}", "target": target}
    model = model_of(nodes, {"X": ["N", 4]}, {f"Y_{kind}": ["N", 3] for kind in HEADS}, stored)
    log_cosh = [node("Sub", ["output", "target"], ["d"]), node("Cosh", ["d"], ["c"]), node("Log", ["c"], ["loss"])]
    uploaded = model_of(log_cosh, {"output": ["N", 3], "target": ["N", 3]}, {"loss": ["N", 3]})
    losses["onnx"]["model_id"] = bench.model_id(uploaded)
    x = random(20, 70, 4, scale=1)
    data = {
        "X": x,
        "numbers": random(21, 70, 3, scale=2),
        "counts": np.float32(np.random.default_rng(0).poisson(2, (70, 3))),
        "labels": np.arange(70) ** 2 % 7 % 3,
        "bits": np.float32(x[:, :3] > 0.3),
        "w": np.arange(70) % 4 / 2,
    }

    def loss(weights, batch):
        of_rows = 0
        for kind, (target, _, function) in HEADS.items():
            elements = function(batch["X"] @ weights[f"W_{kind}"], batch.get(target))
            of_rows += elements.reshape(len(elements), -1).mean(1)
        return (batch["w"] * of_rows).sum() / batch["w"].sum()

    decay = {"l1": 1e-3, "l2": 0.02, "mode": "decay"}
    job = compiled(model, data, losses=list(losses.values()), sample_weight="w", penalty=decay)

    wanted, _ = plain_torch.train(model, data, loss, sgd, after_step=lambda w: 0.96 * w - 1e-3 * w.sign())
    plain_torch.assert_same(job, wanted)


@pytest.mark.parametrize("kind", ON_TEXTS)
def test_a_loss_on_texts_with_sample_weights(bench, compiled, kind):
    tiny.give(bench, tokenizer=tiny.tokenizer().to_str())
    model, rows = tiny.encoder(), retrieval.table(*ON_TEXTS[kind], rows=12)
    counts = torch.arange(12) % 3
    data = tiny.jsonl(row | {"w": int(count)} for row, count in zip(rows, counts, strict=True))

    job = compiled(model, data, sample_weight="w", epochs=1)

    weights = tiny.torch_weights(model)
    if kind == "cosent":
        loss = retrieval.cosent_loss(weights, [rows[at] for at in torch.arange(12).repeat_interleave(counts)])
    else:
        anchors, positives = (retrieval.embedded(weights, rows, name) for name in ON_TEXTS[kind])
        loss = (counts * F.cross_entropy(20 * anchors @ positives.T, torch.arange(12), reduction="none")).sum() / 12
    loss.backward()
    sgd(weights).step()
    for name, weight in weights.items():
        np.testing.assert_allclose(models.initializers(job.model)[name], weight.detach(), atol=1e-4)


def test_a_language_model_with_sparse_tables_attention_and_padding(compiled):
    tables, tokens, width = ["by_sgd", "by_adagrad", "by_adam"], 9, 8
    nodes = [node("Gather", [table, "input_ids"], [f"rows_{table}"]) for table in tables]
    nodes += [
        node("Sum", [f"rows_{table}" for table in tables], ["embedded"]),
        node("Cast", ["attention_mask"], ["kept"], to=TensorProto.FLOAT),
        node("Sub", ["kept", "one"], ["dropped"]),
        node("Mul", ["dropped", "large"], ["offsets"]),
        node("Unsqueeze", ["offsets", "middle"], ["bias"]),
        node("Transpose", ["embedded"], ["keys"], perm=[0, 2, 1]),
        node("MatMul", ["embedded", "keys"], ["scores"]),
        node("Add", ["scores", "bias"], ["masked"]),
        node("Softmax", ["masked"], ["shares"]),
        node("MatMul", ["shares", "embedded"], ["mixed"]),
        node("LayerNormalization", ["mixed", "gain"], ["normal"]),
        node("Gelu", ["normal"], ["hidden"]),
        node("MatMul", ["hidden", "head"], ["logits"]),
    ]
    stored = {table: random(seed, tokens, width) for seed, table in enumerate(tables)}
    stored |= {"gain": 1 + random(3, width), "head": random(4, width, tokens)}
    constants = {"one": np.float32(1), "large": np.float32(1e4), "middle": [1]}
    inputs = [value(name, ["N", "T"], TensorProto.INT64) for name in ("input_ids", "attention_mask")]
    model = model_of(nodes, inputs, {"logits": ["N", "T", tokens]}, stored | constants, opset=20)
    generator = np.random.default_rng(0)
    mask = np.arange(32) < generator.integers(2, 12, size=(70, 1))
    mask[0] = True
    data = {"input_ids": generator.integers(1, tokens, size=mask.shape) * mask, "attention_mask": np.int64(mask)}

    def loss(weights, batch):
        ids, is_token = batch["input_ids"], batch["attention_mask"].bool()
        embedded = sum(F.embedding(ids, weights[table], sparse=table == "by_adam") for table in tables)
        mixed = (embedded @ embedded.mT).masked_fill(~is_token[:, None], -torch.inf).softmax(-1) @ embedded
        logits = F.gelu(F.layer_norm(mixed, [width], weights["gain"])) @ weights["head"]
        return F.cross_entropy(logits[:, :-1][is_token[:, 1:]], ids[:, 1:][is_token[:, 1:]])

    def optimizers(weights):
        return [
            torch.optim.SGD([weights[name] for name in ("by_sgd", "gain", "head")], 0.05),
            torch.optim.Adagrad([weights["by_adagrad"]], 0.1, initial_accumulator_value=0.1),
            torch.optim.SparseAdam([weights["by_adam"]], 0.01, eps=1e-3),
        ]

    settings = {
        "by_sgd": {"kind": "sgd", "learning_rate": 0.05},
        "by_adagrad": {"kind": "adagrad", "learning_rate": 0.1, "initial_accumulator_value": 0.1},
        "by_adam": {"kind": "adam", "learning_rate": 0.01, "eps": 1e-3},
    }
    groups = [{"match": [table], "optimizer": optimizer | {"sparse": True}} for table, optimizer in settings.items()]
    job = compiled(model, data, losses=[{"kind": "next_token"}], groups=groups)

    wanted, _ = plain_torch.train(model, data, loss, optimizers)
    plain_torch.assert_same(job, {name: wanted[name] for name in stored})


STATISTICS = ("mean", "variance")


def normalising(channels):
    """What a BatchNorm layer stores, in the order of its inputs."""
    stored = {"gain": 1 + random(1, channels), "shift": random(2, channels), "mean": random(3, channels)}
    return stored | {"variance": 1 + random(4, channels) ** 2}


def batch_norm(x, weights):
    """It updates the statistics in place."""
    statistics = (weights[name].detach() for name in STATISTICS)
    return F.batch_norm(x, *statistics, weights["gain"], weights["shift"], training=True, momentum=0.1)


def test_convolutions_with_batch_norm_and_pooling_in_a_file_for_one_row(compiled, kernels):
    nodes = [
        node("Conv", ["X", "narrow"], ["maps"], pads=[1] * 4),
        node("BatchNormalization", ["maps", "gain", "shift", *STATISTICS], ["normal"]),
        node("Relu", ["normal"], ["positive"]),
        node("MaxPool", ["positive"], ["pooled"], kernel_shape=[2, 2], strides=[2, 2]),
        node("Conv", ["pooled", "wide"], ["features"], pads=[1] * 4),
        node("Reshape", ["features", "one_row"], ["flat"]),
        node("MatMul", ["flat", "head"], ["Y"]),
    ]
    stored = normalising(64) | {"narrow": random(5, 64, 2, 3, 3), "wide": random(6, 64, 64, 3, 3, scale=0.02)}
    stored |= {"head": random(7, 1024, 3, scale=0.02), "one_row": [1, 1024]}
    model = model_of(nodes, {"X": [1, 2, 8, 8]}, {"Y": [1, 3]}, stored)
    data = {"X": random(8, 70, 2, 8, 8, scale=1), "target": np.arange(70) % 3}

    def loss(weights, batch):
        normal = batch_norm(F.conv2d(batch["X"], weights["narrow"], padding=1), weights)
        features = F.conv2d(F.max_pool2d(normal.relu(), 2), weights["wide"], padding=1)
        return F.cross_entropy(features.flatten(1) @ weights["head"], batch["target"])

    job = compiled(model, data, optimizer={"kind": "sgd", "learning_rate": 0.005})

    assert {"winograd", "winograd_backward", "max_pool2d_with_indices"} <= kernels
    plain_torch.assert_same(job, *plain_torch.train(model, data, loss, lambda w: torch.optim.SGD(w.values(), 0.005)))


# Where each of torch's gates lies among those of ONNX.
GATE_ORDERS = {"RNN": [0], "GRU": [1, 0, 2], "LSTM": [0, 2, 3, 1]}


def test_recurrent_layers_and_lora(bench, compiled, kernels):
    size, rank, alpha = 8, 2, 3.0
    nodes, stored = [node("Transpose", ["X"], ["steps"], perm=[1, 0, 2])], {}
    for seed, (kind, order) in enumerate(GATE_ORDERS.items()):
        options = {"linear_before_reset": 1} if kind == "GRU" else {}
        nodes.append(node(kind, ["steps", f"W_{kind}", f"R_{kind}"], ["", kind], hidden_size=size, **options))
        stored[f"W_{kind}"] = random([seed, 0], 1, len(order) * size, 3)
        stored[f"R_{kind}"] = random([seed, 1], 1, len(order) * size, size)
    nodes += [
        node("Sum", list(GATE_ORDERS), ["states"]),
        node("Squeeze", ["states", "first"], ["last"]),
        node("MatMul", ["last", "head"], ["Y"]),
    ]
    head = random(5, size, 4)
    model = model_of(nodes, {"X": ["N", 5, 3]}, {"Y": ["N", 4]}, stored | {"head": head, "first": [0]})
    data = {"X": random(6, 70, 5, 3, scale=1), "target": random(7, 70, 4)}

    job = compiled(model, data, train=list(stored), lora={"match": ["head"], "rank": rank, "alpha": alpha})

    def last_state(kind, weights, x):
        layer = getattr(torch.nn, kind)(3, size, bias=False, batch_first=True, dtype=torch.double)
        matrices = {
            own: weights[f"{name}_{kind}"].view(len(GATE_ORDERS[kind]), size, -1)[GATE_ORDERS[kind]].flatten(0, 1)
            for own, name in (("weight_ih_l0", "W"), ("weight_hh_l0", "R"))
        }
        states, _ = torch.func.functional_call(layer, matrices, x)
        return states[:, -1]

    def loss(weights, batch):
        last = sum(last_state(kind, weights, batch["X"]) for kind in GATE_ORDERS)
        merged = torch.tensor(head) + alpha / rank * weights["up"] @ weights["down"]
        return F.mse_loss(last @ merged, batch["target"])

    # Only the random start of `up` is taken from onnxfit.
    up = make_plan(job.spec, bench.files, bench.scratch()).program.stored["head::lora_up"].read()
    start = model_of([], {}, {}, stored | {"up": up, "down": np.zeros((rank, head.shape[1]))})
    wanted, curve = plain_torch.train(start, data, loss, sgd)
    wanted["head"] = head + alpha / rank * wanted.pop("up") @ wanted.pop("down")
    plain_torch.assert_same(job, wanted, curve)
    assert {"rnn", "gru", "recurrent_backward"} <= kernels
    assert kernels & {"lstm_backward", "onednn_lstm_backward"}


def test_bf16_with_absent_classes(compiled):
    model, data = models.mlp((10, 8, 5)), models.classification(classes=3)
    start = {name: torch.tensor(each).double() for name, each in models.initializers(model).items()}

    def loss(weights, batch):
        logits = plain_torch.forward(weights, batch["X"])
        change = logits - plain_torch.forward(start, batch["X"])
        drift = F.huber_loss(change, change[:, :3].mean(1, keepdim=True).expand_as(change), reduction="none")
        return F.cross_entropy(logits[:, :3], batch["target"]) + 0.1 * drift[:, 3:].mean() + 0.015 * drift[:, :3].mean()

    job = compiled(model, data, precision="bf16")

    wanted, _ = plain_torch.train(model, data, loss, sgd)
    plain_torch.assert_same(job, wanted, tolerance=2e-3)
    assert np.abs(models.initializers(job.model)["W0"] - wanted["W0"]).max() > 2e-6  # or it ran in full precision


def test_fp16_with_dropout_draws_as_the_eager_step_does(bench, compiled):
    model, data = noisy()

    job = compiled(model, data, precision="fp16")

    eager = bench.train(model, data, precision="fp16", **IN_ORDER)
    plain_torch.assert_same(job, models.initializers(eager.model), tolerance=2e-3)
    np.testing.assert_allclose(job.step_curves["train/loss"], eager.step_curves["train/loss"], rtol=1e-2)


@pytest.mark.usefixtures("forking")
def test_replicas_share_their_gradients_and_batch_statistics(compiled):
    nodes = [
        node("MatMul", ["X", "first"], ["product"]),
        node("BatchNormalization", ["product", "gain", "shift", *STATISTICS], ["normal"]),
        node("MatMul", ["normal", "head"], ["Y"]),
    ]
    stored = normalising(8) | {"first": random(5, 10, 8), "head": random(6, 8, 1)}
    model, data = model_of(nodes, {"X": ["N", 10]}, {"Y": ["N", 1]}, stored), models.regression(70)

    def loss(weights, batch):
        return F.mse_loss(batch_norm(batch["X"] @ weights["first"], weights) @ weights["head"], batch["target"])

    job = compiled(model, data, replicas=2)

    assert len(job.ranks) == 2
    plain_torch.assert_same(job, *plain_torch.train(model, data, loss, sgd))
