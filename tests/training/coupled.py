"""A loss whose rows affect each other, models for it, and plain torch's step on all the rows at once."""

from dataclasses import dataclass, field, replace
from unittest.mock import patch

import numpy as np
import torch
from onnx import TensorProto
from torch.nn import functional as F

from onnxfit.data.feeds import ColumnFeed
from onnxfit.launchers.local import LocalRanks
from onnxfit.launchers.relay import relay
from onnxfit.losses.base import CLASSES_BY_KIND, LossFunction, on_values
from onnxfit.random_streams import Stream, torch_seed
from onnxfit.schemas.tasks import Replicate
from tests import models
from tests.models import model_of, node, random, value
from tests.training import plain_torch

RATE, EPOCHS, ROWS = 0.05, 2, 49
LOSS = {"kind": "cosine", "output": "output", "target": ["positive", "topic"], "name": "pairs"}
SPEC = {
    "losses": [LOSS],
    "inputs": {"X": "anchor"},
    "optimizer": {"kind": "sgd", "learning_rate": RATE},
    "epochs": EPOCHS,
    "shuffle": False,
}


def ranking_losses(anchors, positives, topics):
    """Each anchor must pick its own positive. Other rows of its topic are no negatives."""
    places = torch.arange(len(anchors), device=anchors.device)
    is_left_out = (topics[:, None] == topics) & (places[:, None] != places)
    return F.cross_entropy((anchors @ positives.T).masked_fill(is_left_out, -1e4), places, reduction="none")


class OtherTopicsAsNegatives(LossFunction):
    """It takes numbers, so that any small model can stand for an encoder."""

    couples_rows = True

    @classmethod
    def fit(cls, term, pair):
        ((name, feed),) = pair.output.probe.binding.rows.items()
        topics = ColumnFeed(("topic",), np.dtype(np.int64), ())
        return replace(on_values(term), target=topics, views=({name: replace(feed, columns=("positive",))},))

    def elements(self, output, target):
        return ranking_losses(output[:, 0], output[:, 1], target)

    def elements_per_row(self):
        return 1


def with_the_loss():
    """The spec's list of kinds is fixed when it is imported, so the class borrows a name that is on it."""
    return patch.dict(CLASSES_BY_KIND, cosine=OtherTopicsAsNegatives)


class ReplicasWithTheLoss(Replicate):
    def run(self, channel):
        with with_the_loss():  # the ranks are forked from this process
            return relay(LocalRanks(self.assignment, self.scratch), channel)


def pairs(rows=ROWS):
    anchors = random(0, rows, 10, scale=1)
    return {"anchor": anchors, "positive": anchors + random(1, rows, 10, scale=0.5), "topic": np.arange(rows) % 7}


def loss_of(encode, row_weights=None):
    """The oracle's loss, on all the rows of a step."""

    def loss(weights, batch):
        losses = ranking_losses(encode(weights, batch["anchor"]), encode(weights, batch["positive"]), batch["topic"])
        if row_weights:
            return (losses * batch[row_weights]).sum() / batch[row_weights].sum()
        return losses.mean()

    return loss


def in_plain_torch(model, data, loss, rows_per_step, **options):
    def sgd(weights):
        return torch.optim.SGD(weights.values(), RATE)

    return plain_torch.train(model, data, loss, sgd, epochs=EPOCHS, batch_size=rows_per_step, **options)


@dataclass
class Case:
    """A job, and the same for plain torch."""

    model: object
    data: dict
    loss: object
    spec: dict = field(default_factory=dict)
    penalty: object = None
    has_the_same_curve: bool = True  # the job's `train/loss` has no pull in it

    def assert_trained(self, job, rows_per_step):
        losses = []

        def noted(weights, batch):
            losses.append(self.loss(weights, batch))
            return losses[-1]

        wanted, _ = in_plain_torch(self.model, self.data, noted, rows_per_step, penalty=self.penalty)
        plain_torch.assert_same(job, wanted)
        if self.has_the_same_curve:
            np.testing.assert_allclose(job.step_curves["train/loss"], [each.item() for each in losses], 1e-4, 1e-6)


def dense():
    return Case(models.mlp((10, 6, 4)), pairs(), loss_of(plain_torch.forward))


def weighted():
    """One batch of 4 rows has no weight, but its rows are still negatives."""
    row_weights = np.resize(np.float32([0.5, 1, 2, 5, 0]), ROWS)
    row_weights[4:8] = 0
    loss = loss_of(plain_torch.forward, "w")
    return replace(dense(), data=pairs() | {"w": row_weights}, loss=loss, spec={"sample_weight": "w"})


def beside_others():
    """With a second loss, weights for both, and a penalty."""
    case = dense()

    def loss(weights, batch):
        errors = plain_torch.forward(weights, batch["anchor"]) - batch["target"]
        return 0.5 * case.loss(weights, batch) + 2 * errors.square().mean()

    def penalty(weights):
        return 0.1 * sum((weights[name] - start).square().sum() for name, start in _starting_weights(case).items())

    second = {"kind": "mse", "output": "output", "target": "target", "name": "errors", "weight": 2}
    spec = {"losses": [second, LOSS | {"weight": 0.5}], "preserve": {"weights": 0.1}}
    return Case(case.model, pairs() | {"target": random(2, ROWS, 4)}, loss, spec, penalty)


def held_to_its_outputs():
    case = dense()

    def loss(weights, batch):
        texts = torch.cat([batch["anchor"], batch["positive"]])
        moved = plain_torch.forward(weights, texts) - plain_torch.forward(_starting_weights(case), texts)
        return case.loss(weights, batch) + 0.5 * moved.square().mean()

    return replace(case, loss=loss, spec={"preserve": {"outputs": 0.5}}, has_the_same_curve=False)


def looked_up():
    nodes = [
        node("Gather", ["table", "X"], ["a"]),
        node("Flatten", ["a"], ["b"]),
        node("MatMul", ["b", "W"], ["output"]),
    ]
    stored = {"table": random(0, 50, 4), "W": random(1, 12, 4)}
    model = model_of(nodes, [value("X", ["N", 3], TensorProto.INT64)], {"output": ["N", 4]}, stored)
    anchors, positives = np.random.default_rng(0).integers(40, size=(2, ROWS, 3))
    loss = loss_of(lambda weights, ids: weights["table"][ids].flatten(1) @ weights["W"])
    spec = {"optimizer": SPEC["optimizer"] | {"sparse": True}}
    return Case(model, pairs() | {"anchor": anchors, "positive": positives}, loss, spec)


def _starting_weights(case):
    return {name: torch.tensor(each).double() for name, each in models.initializers(case.model).items()}


CASES = [dense, weighted, beside_others, held_to_its_outputs, looked_up]


def with_state(batch_size, replicas=1, dropout=0.0, rows=ROWS):
    """With BatchNorm, and perhaps dropout. The oracle runs each batch once, and keeps the graphs of all of them."""
    nodes = [
        node("MatMul", ["X", "W0"], ["a"]),
        node("BatchNormalization", ["a", "gain", "shift", "mean", "variance"], ["b"], momentum=0.75),
        node("Dropout", ["b", "ratio"], ["c"]) if dropout else node("Identity", ["b"], ["c"]),
        node("MatMul", ["c", "W1"], ["output"]),
    ]
    stored = {name: 1 + random(at, 6, scale=0.1) for at, name in enumerate(["gain", "shift", "mean", "variance"])}
    stored |= {"W0": random(4, 10, 6), "W1": random(5, 6, 4, scale=0.2)}
    if dropout:
        stored["ratio"] = np.float32(dropout)
    model = model_of(nodes, {"X": ["N", 10]}, {"output": ["N", 4]}, stored)
    steps = iter(range(10**6))

    def encode(weights, x, generators):
        statistics = weights["mean"].data, weights["variance"].data
        x = F.batch_norm(x @ weights["W0"], *statistics, weights["gain"], weights["shift"], len(x) > 1, 0.25)
        shares = zip(x.tensor_split(replicas), generators, strict=True)
        kept = [torch.empty(share.shape).bernoulli_(1 - dropout, generator=own) for share, own in shares]
        return (x * torch.cat(kept) / (1 - dropout)) @ weights["W1"]

    def loss(weights, batch):
        step, ranks = next(steps), [(), *((rank,) for rank in range(1, replicas))]
        generators = [torch.Generator().manual_seed(torch_seed(0, Stream.MODEL_DRAWS, step, *rank)) for rank in ranks]
        batches = zip(batch["anchor"].split(batch_size), batch["positive"].split(batch_size), strict=True)
        vectors = [[encode(weights, x, generators) for x in both] for both in batches]
        return ranking_losses(*map(torch.cat, zip(*vectors, strict=True)), batch["topic"]).mean()

    return Case(model, pairs(rows), loss, {"batch_size": batch_size})
