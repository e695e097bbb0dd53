"""Each loss and each way of weighting it, against plain torch."""

import numpy as np
import pytest
import torch
from onnx import TensorProto
from torch.nn import functional as F
from torchvision.ops import sigmoid_focal_loss

from onnxfit.errors import InvalidSpec
from tests import models
from tests.models import model_of, node, random, value
from tests.training import plain_torch
from tests.training.plain_torch import forward

SPEC = {"optimizer": {"kind": "sgd", "learning_rate": 0.05}, "epochs": 3, "shuffle": False}
X = random(0, 70, 10, scale=1)
TARGETS = {"numbers": random(1, 70, 3, scale=2), "labels": np.arange(70) ** 2 % 7 % 3, "bits": 1.0 * (X[:, :3] > 0.3)}
WEIGHTS = torch.tensor([0.5, 2.0, 1.0], dtype=torch.double)


def sgd(weights):
    return torch.optim.SGD(weights.values(), 0.05)


def weighted_bits(output, target):
    weights = torch.where(target > 0, 3.0, 1.0)
    return (
        weights * F.binary_cross_entropy_with_logits(output, 0.8 * target + 0.1, reduction="none")
    ).sum() / weights.sum()


def softmax_focal(output, target, gamma=2, weights=None):
    losses = F.cross_entropy(output, target, reduction="none")
    weights = torch.ones(len(target)) if weights is None else weights[target]
    return (weights * (1 - torch.exp(-losses)) ** gamma * losses).sum() / weights.sum()


LOSSES = {
    "focal": ({"kind": "focal"}, "labels", softmax_focal),
    "mild focal, class weights": (
        {"gamma": 0.5, "class_weights": [0.5, 2, 1]},
        "labels",
        lambda *pair: softmax_focal(*pair, 0.5, WEIGHTS),
    ),
    "focal with no discount, smoothed": (
        {"kind": "focal", "gamma": 0, "label_smoothing": 0.2, "class_weights": [0.5, 2, 1]},
        "labels",
        lambda *pair: F.cross_entropy(*pair, WEIGHTS, label_smoothing=0.2),
    ),
    "focal bits": ({"kind": "focal"}, "bits", lambda *pair: sigmoid_focal_loss(*pair, alpha=-1, reduction="mean")),
    "mae": ({"kind": "mae"}, "numbers", F.l1_loss),
    "huber": ({"kind": "huber"}, "numbers", F.huber_loss),
    "narrow huber": ({"delta": 0.3}, "numbers", lambda *pair: F.huber_loss(*pair, delta=0.3)),
    "cosine": ({"kind": "cosine"}, "numbers", lambda *pair: F.cosine_embedding_loss(*pair, torch.ones(len(pair[0])))),
    "smoothed": ({"label_smoothing": 0.2}, "labels", lambda *pair: F.cross_entropy(*pair, label_smoothing=0.2)),
    "class weights": ({"class_weights": [0.5, 2, 1]}, "labels", lambda *pair: F.cross_entropy(*pair, WEIGHTS)),
    "named class weights, smoothed": (
        {"class_weights": {"0": 0.5, "1": 2}, "label_smoothing": 0.1},
        "labels",
        lambda *pair: F.cross_entropy(*pair, WEIGHTS, label_smoothing=0.1),
    ),
    "weighted bits": ({"class_weights": [1, 3], "label_smoothing": 0.2}, "bits", weighted_bits),
}


@pytest.mark.parametrize("name", LOSSES)
def test_a_loss_trains_and_is_measured_as_in_torch(bench, mode, name):
    loss, target, function = LOSSES[name]
    model, data = models.mlp((10, 6, 3)), {"X": X, "target": TARGETS[target]}
    job = bench.train(model, data, losses=[loss], compile=mode, **SPEC)

    wanted, _ = plain_torch.train(model, data, lambda w, batch: function(forward(w, batch["X"]), batch["target"]), sgd)
    plain_torch.assert_same(job, wanted)
    output = forward({name: torch.tensor(each) for name, each in wanted.items()}, torch.tensor(X).double())
    truth = torch.tensor(data["target"], dtype=torch.long if target == "labels" else torch.double)
    assert job.result.after.loss == pytest.approx(function(output, truth).item(), rel=1e-4)


@pytest.mark.parametrize(("ending", "target"), [("Softmax", "labels"), ("Sigmoid", "bits")])
def test_focal_stays_finite_where_the_model_is_certain(bench, ending, target):
    nodes = [node("MatMul", ["X", "W"], ["scores"]), node(ending, ["scores"], ["output"])]
    model = model_of(nodes, {"X": ["N", 10]}, {"output": ["N", 3]}, {"W": random(0, 10, 3, scale=200)})

    job = bench.train(model, {"X": X, "target": TARGETS[target]}, losses=[{"gamma": 0.3}], mismatch="train", **SPEC)

    assert job.result.after.loss < job.result.before.loss


def test_focal_takes_one_hot_rows_as_it_takes_labels(bench):
    model, labels = models.mlp((10, 6, 3)), TARGETS["labels"]

    by_label, one_hot = (
        bench.train(model, {"X": X, "target": each}, losses=[{"kind": "focal"}], **SPEC)
        for each in (labels, np.eye(3)[labels])
    )

    plain_torch.assert_same(one_hot, models.initializers(by_label.model))


def test_gamma_belongs_to_focal_alone(bench):
    with pytest.raises(ValueError, match="the loss cross_entropy takes no gamma"):
        bench.check(models.mlp(), models.regression(), losses=[{"kind": "cross_entropy", "gamma": 1}])


def test_balanced_weights_and_the_warning_that_suggests_them(bench):
    model, data = models.mlp((10, 3)), {"X": X, "target": np.repeat([0, 1, 2], [60, 6, 4])}

    assert "classes_imbalanced" in bench.train(model, data, epochs=1).warnings
    job = bench.train(model, data, epochs=1, losses=[{"class_weights": "balanced"}])
    np.testing.assert_allclose(job.spec.losses[0].class_weights, 70 / 3 / np.array([60, 6, 4]))
    assert "classes_imbalanced" not in job.warnings


def test_sample_weights_give_a_weighted_mean_and_a_batch_of_none_is_skipped(bench, mode):
    def loss(w, batch):
        return (batch["w"] * (forward(w, batch["X"]) - batch["target"]).square().mean(1)).sum() / batch["w"].sum()

    model, data = models.mlp((10, 6, 3)), {"X": X, "target": TARGETS["numbers"], "w": np.arange(70) % 4 / 2}
    data["w"][10:20] = 0
    spec = SPEC | {"optimizer": {"learning_rate": 0.01}}
    job = bench.train(model, data, sample_weight="w", batch_size=10, compile=mode, **spec)

    rest = {name: np.delete(column, slice(10, 20), axis=0) for name, column in data.items()}
    wanted, _ = plain_torch.train(model, rest, loss, lambda w: torch.optim.Adam(w.values(), 0.01), batch_size=10)
    plain_torch.assert_same(job, wanted)
    assert len(job.step_curves["train/loss"]) == 18
    whole = loss(*({name: torch.tensor(each).double() for name, each in part.items()} for part in (wanted, data)))
    assert job.result.after.loss == pytest.approx(whole.item(), rel=1e-4)


def test_next_token_shifts_the_labels_and_ignores_padding(bench, mode):
    def loss(w, batch):
        ids, mask = batch["input_ids"], batch["attention_mask"].bool()
        kept = mask[:, :-1] & mask[:, 1:]
        return F.cross_entropy(w["table"][ids][:, :-1][kept], ids[:, 1:][kept])

    inputs = [value("input_ids", ["N", "T"], TensorProto.INT64)]
    nodes = [node("Gather", ["table", "input_ids"], ["logits"])]
    model = model_of(nodes, inputs, {"logits": ["N", "T", 7]}, {"table": random(0, 7, 7)})
    generator = np.random.default_rng(0)
    mask = np.arange(7) < generator.integers(2, 8, size=(40, 1))
    mask[::2] = mask[::2, ::-1]
    data = {"input_ids": generator.integers(1, 7, size=(40, 7)) * mask, "attention_mask": mask.astype(int)}
    job = bench.train(model, data, losses=[{"kind": "next_token"}], compile=mode, **SPEC)

    plain_torch.assert_same(job, plain_torch.train(model, data, loss, sgd)[0])
    assert job.result.after.perplexity == pytest.approx(np.exp(job.result.after.loss))
    assert bench.check(model, data | {"labels": data["input_ids"]}).spec.losses[0].kind == "next_token"


def log_cosh(per_row):
    nodes = [node("Sub", ["output", "target"], ["d"]), node("Cosh", ["d"], ["c"]), node("Log", ["c"], ["each"])]
    nodes.append(
        node("Identity", ["each"], ["loss"]) if per_row else node("ReduceMean", ["each"], ["loss"], keepdims=0)
    )
    return model_of(nodes, {"target": ["N", 1], "output": ["N", 1]}, {"loss": ["N", 1] if per_row else []})


@pytest.mark.parametrize("per_row", [False, True])
def test_an_uploaded_graph_is_a_loss(bench, mode, per_row):
    model, data = models.mlp(), {"X": X, "target": X[:, 0]}
    job = bench.train(
        model, data, losses=[{"kind": "onnx", "model_id": bench.model_id(log_cosh(per_row))}], compile=mode, **SPEC
    )

    wanted = plain_torch.train(
        model, data, lambda w, b: (forward(w, b["X"])[:, 0] - b["target"]).cosh().log().mean(), sgd
    )
    plain_torch.assert_same(job, *wanted)


def test_weights_that_cannot_apply_are_refused(bench):
    model, data = models.mlp(), {"X": X, "target": X[:, 0], "w": np.ones(70)}
    whole_batch = [{"model_id": bench.model_id(log_cosh(per_row=False))}]

    with pytest.raises(InvalidSpec, match="needs a loss for each row"):
        bench.check(model, data, losses=whole_batch, sample_weight="w")
    with pytest.raises(InvalidSpec, match=r"row 1: -1\.0 is negative"):
        bench.check(model, data | {"w": -data["w"]}, sample_weight="w")
    with pytest.raises(InvalidSpec, match="None of the training rows counts"):
        bench.check(model, data | {"w": 0 * data["w"]}, sample_weight="w")
    with pytest.raises(InvalidSpec, match="must take the output and then the target"):
        bench.check(model, data, losses=[{"model_id": bench.model_id(model)}])
