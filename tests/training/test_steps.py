"""Every way to run a step ends where a hand-written torch loop does."""

import numpy as np
import pytest
import torch

from tests import models
from tests.training import plain_torch

IN_ORDER = {"epochs": 3, "batch_size": 32, "shuffle": False}
SGD = {"kind": "sgd", "learning_rate": 0.05}


def sgd(weights):
    return torch.optim.SGD(weights.values(), 0.05)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (torch.optim.SGD, {}),
        (torch.optim.SGD, {"momentum": 0.8, "weight_decay": 0.1}),
        (torch.optim.SGD, {"momentum": 0.9, "nesterov": True}),
        (torch.optim.SGD, {"momentum": 0.9, "dampening": 0.5}),
        (torch.optim.AdamW, {}),
        (torch.optim.AdamW, {"amsgrad": True, "betas": (0.9, 0.5), "weight_decay": 0.5}),
        (torch.optim.RMSprop, {}),
        (torch.optim.RMSprop, {"alpha": 0.9, "momentum": 0.5, "centered": True, "weight_decay": 0.1}),
        (torch.optim.Adagrad, {}),
        (torch.optim.Adagrad, {"lr_decay": 0.1, "initial_accumulator_value": 0.1, "weight_decay": 0.1}),
        (torch.optim.Adam, {}),
        (torch.optim.Adam, {"betas": (0.7, 0.9), "eps": 1e-3, "weight_decay": 0.1}),
    ],
)
def test_optimizers_follow_torch(bench, mode, kind, options):
    model, data = models.mlp(), models.regression()
    optimizer = {"kind": kind.__name__.lower(), "learning_rate": 0.01, **options}
    job = bench.train(model, data, optimizer=optimizer, compile=mode, **IN_ORDER)

    wanted = plain_torch.train(model, data, plain_torch.mse, lambda weights: kind(weights.values(), 0.01, **options))
    plain_torch.assert_same(job, *wanted)
    assert job.progress.compiled == (mode == "on")


def test_inverse_scaling_divides_the_rate_by_a_power_of_the_epoch(bench, mode):
    def set_rate(optimizers, epoch, _):
        optimizers[0].param_groups[0]["lr"] = 0.05 / epoch**0.5

    model, data = models.mlp(), models.regression()
    schedule = {"kind": "inverse_scaling", "power": 0.5}
    job = bench.train(model, data, optimizer=SGD, schedule=schedule, compile=mode, **IN_ORDER)

    plain_torch.assert_same(job, *plain_torch.train(model, data, plain_torch.mse, sgd, before_step=set_rate))
    np.testing.assert_allclose(job.curves["learning_rate"], 0.05 / np.sqrt([1, 2, 3]))


def test_penalty_in_the_loss_is_minimised_but_has_its_own_curves(bench, mode):
    def penalty(weights):
        return sum(0.01 * each.abs().sum() + 0.03 * each.square().sum() for each in weights.values())

    model, data = models.mlp(), models.regression()
    job = bench.train(model, data, optimizer=SGD, penalty={"l1": 0.01, "l2": 0.03}, compile=mode, **IN_ORDER)

    plain_torch.assert_same(job, *plain_torch.train(model, data, plain_torch.mse, sgd, penalty=penalty))
    start = np.concatenate([each.ravel() for each in models.initializers(model).values()])
    assert job.step_curves["train/penalty/l1"][0] == pytest.approx(0.01 * np.abs(start).sum(), rel=1e-5)
    assert job.step_curves["train/penalty/l2"][0] == pytest.approx(0.03 * np.square(start).sum(), rel=1e-5)


def test_penalty_as_decay_follows_each_update(bench, mode):
    model, data = models.mlp(), models.regression()
    penalty = {"l1": 1e-3, "l2": 0.02, "mode": "decay"}
    job = bench.train(model, data, optimizer=SGD, penalty=penalty, compile=mode, **IN_ORDER)

    wanted = plain_torch.train(model, data, plain_torch.mse, sgd, after_step=lambda w: 0.96 * w - 1e-3 * w.sign())
    plain_torch.assert_same(job, *wanted)


def test_loss_weight_and_sum_reduction_scale_the_loss(bench, mode):
    def loss(weights, batch):
        return 0.01 * (plain_torch.forward(weights, batch["X"]) - batch["target"]).square().sum()

    model, data = models.mlp(), models.regression()
    losses = [{"kind": "mse", "weight": 0.01, "reduction": "sum", "name": "price"}]
    job = bench.train(model, data, optimizer=SGD, losses=losses, compile=mode, **IN_ORDER)

    plain_torch.assert_same(job, *plain_torch.train(model, data, loss, sgd))
    np.testing.assert_allclose(job.curves["train/loss/price"], 100 * np.array(job.curves["train/loss"]))


@pytest.mark.parametrize("ending", [None, "Softmax", "LogSoftmax"])
def test_cross_entropy_is_the_same_whatever_ends_the_graph(bench, mode, ending):
    model, data = models.mlp((10, 8, 3), ending), models.classification()
    job = bench.train(model, data, optimizer=SGD, compile=mode, **IN_ORDER)

    plain_torch.assert_same(job, *plain_torch.train(model, data, plain_torch.cross_entropy, sgd))
    kinds = {None: "logits", "Softmax": "probabilities", "LogSoftmax": "log_probabilities"}
    assert (job.spec.losses[0].kind, job.spec.losses[0].output_kind) == ("cross_entropy", kinds[ending])


@pytest.mark.parametrize("ending", [None, "Sigmoid"])
def test_binary_cross_entropy_is_taken_on_the_logits(bench, mode, ending):
    def loss(weights, batch):
        logits = plain_torch.forward(weights, batch["X"])[:, 0]
        return torch.nn.functional.binary_cross_entropy_with_logits(logits, batch["target"].double())

    model, data = models.mlp((10, 8, 1), ending), models.classification(classes=2)
    job = bench.train(model, data, optimizer=SGD, compile=mode, **IN_ORDER)

    plain_torch.assert_same(job, *plain_torch.train(model, data, loss, sgd))


def test_a_saturated_softmax_still_has_a_gradient(bench):
    model, data = models.mlp((10, 3), "Softmax"), models.classification()
    data["X"] *= 1000
    job = bench.train(model, data, optimizer={"kind": "sgd", "learning_rate": 1e-5}, **IN_ORDER)

    wanted = plain_torch.train(model, data, plain_torch.cross_entropy, lambda w: torch.optim.SGD(w.values(), 1e-5))
    plain_torch.assert_same(job, *wanted)
    assert job.result.before.loss > 100


def test_a_loss_inside_the_graph_trains_as_the_same_loss_outside(bench, mode):
    model, data = models.mlp(), models.regression()
    wanted = plain_torch.train(model, data, plain_torch.mse, sgd)
    model.graph.input.append(models.value("label", ["N", 1]))
    model.graph.output.append(models.value("loss", []))
    model.graph.node.extend(
        [
            models.node("Sub", ["output", "label"], ["error"]),
            models.node("Mul", ["error", "error"], ["square"]),
            models.node("ReduceMean", ["square"], ["loss"], keepdims=0),
        ]
    )
    job = bench.train(model, {"X": data["X"], "label": data["target"]}, optimizer=SGD, compile=mode, **IN_ORDER)

    plain_torch.assert_same(job, *wanted)
    assert job.spec.losses[0].kind == "output"


def test_frozen_weights_keep_their_bytes(bench, mode):
    model, data = models.mlp(), models.regression()
    job = bench.train(model, data, optimizer=SGD, train=["layers.[01].*"], freeze=["b1"], compile=mode, **IN_ORDER)

    trained = ["W0", "b0", "W1"]
    wanted = plain_torch.train(model, data, plain_torch.mse, lambda weights: sgd({n: weights[n] for n in trained}))
    plain_torch.assert_same(job, *wanted)
    assert job.result.trained_weights == trained
    for before, after in zip(model.graph.initializer, job.model.graph.initializer, strict=True):
        assert (before == after) == (before.name not in trained)
