"""A new kind of loss needs only its class and its entry, even one as unusual as a contrastive loss."""

from dataclasses import replace

import pytest
import torch
from torch.nn import functional as F

from onnxfit.losses.base import CLASSES_BY_KIND, LossFunction, on_values
from onnxfit.spec.losses import LOSS_KINDS
from tests import models
from tests.training import plain_torch
from tests.training.plain_torch import forward


class InBatchNegatives(LossFunction):
    """The target is a second view of each row, and the other rows' second views are its negatives."""

    couples_rows = True

    @classmethod
    def fit(cls, term, pair):
        ((name, feed),) = pair.output.probe.binding.rows.items()
        return replace(on_values(term), views=({name: replace(feed, columns=tuple(pair.columns))},))

    def elements(self, output, target):
        places = torch.arange(output.shape[0], device=output.device)
        return F.cross_entropy(output[:, 0] @ output[:, 1].T, places, reduction="none")

    def elements_per_row(self):
        return 1


@pytest.fixture
def contrastive(monkeypatch):
    """The spec's list of kinds is fixed when it is imported, so the new class borrows a name that is on it."""
    monkeypatch.setitem(CLASSES_BY_KIND, "cosine", InBatchNegatives)
    return {"losses": [{"kind": "cosine", "target": "positive"}], "inputs": {"X": "anchor"}}


def pairs(rows):
    anchors = models.random(0, rows, 10, scale=1)
    return {"anchor": anchors, "positive": anchors + models.random(1, rows, 10, scale=0.3)}


def in_batch_loss(weights, batch):
    scores = forward(weights, batch["anchor"]) @ forward(weights, batch["positive"]).T
    return F.cross_entropy(scores, torch.arange(len(scores)))


def test_every_kind_in_the_spec_has_its_class():
    assert CLASSES_BY_KIND.keys() == LOSS_KINDS.keys()


def test_a_loss_on_two_views_trains_and_is_measured_as_in_torch(bench, mode, contrastive):
    model, data = models.mlp((10, 6, 4)), pairs(160)
    spec = {"optimizer": {"kind": "sgd", "learning_rate": 0.05}, "epochs": 3, "shuffle": False, "batch_size": 8}

    job = bench.train(model, data, compile=mode, **spec, **contrastive)

    def sgd(weights):
        return torch.optim.SGD(weights.values(), 0.05)

    wanted, _ = plain_torch.train(model, data, in_batch_loss, sgd, batch_size=8)
    plain_torch.assert_same(job, wanted)
    # All measured rows are each other's negatives, so that the score does not depend on the batch size.
    weights = {name: torch.tensor(each) for name, each in wanted.items()}
    all_rows = {name: torch.tensor(each).double() for name, each in data.items()}
    assert job.result.after.loss == pytest.approx(in_batch_loss(weights, all_rows).item(), rel=1e-4)


def test_replicas_need_no_warning_since_they_share_their_negatives(bench, contrastive):
    checked = bench.check(models.mlp((10, 6, 4)), pairs(64), replicas=2, **contrastive)

    assert "replicas_differ" not in [each.code for each in checked.warnings]
