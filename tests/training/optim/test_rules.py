"""A new optimizer needs only its pure function. The rules here take the place of a kind whose options they share."""

import pytest
import torch

from onnxfit.errors import InvalidSpec
from onnxfit.spec.optimizers import UPDATE_RULE_KINDS
from onnxfit.training.execution import engine
from onnxfit.training.optim.rules.base import RULES_BY_KIND, UpdateRule
from tests import models
from tests.training import plain_torch
from tests.training.cuda import samples
from tests.training.cuda.stand_in import StandInGpu

MODEL, DATA = models.mlp(), models.regression()
IN_ORDER = {"epochs": 3, "shuffle": False}


class AdamaxRule(UpdateRule):
    is_elementwise = True

    def slots(self):
        return {"exp_avg": 0.0, "exp_inf": 0.0}

    def factors(self, rate, step):
        return [rate / (1 - self.options.betas[0] ** step)]

    def update(self, weight, gradient, slots, factors):
        beta1, beta2 = self.options.betas
        gradient = self.with_weight_decay(gradient, weight)
        mean = beta1 * slots["exp_avg"] + (1 - beta1) * gradient
        largest = torch.maximum(beta2 * slots["exp_inf"], gradient.abs() + self.options.eps)
        return weight - factors[0] * mean / largest, {"exp_avg": mean, "exp_inf": largest}


class NormalisedRule(UpdateRule):
    """It is not elementwise: each weight moves by the rate, whatever the size of its gradient."""

    def update(self, weight, gradient, slots, factors):
        return weight - factors[0] * gradient / gradient.norm(), {}


@pytest.fixture(params=["for the CPU", "for a GPU"])
def updates(request, monkeypatch):
    if request.param == "for a GPU":
        monkeypatch.setattr(engine, "gpu_for", StandInGpu)


def test_each_kind_in_the_spec_has_a_rule_in_a_module_of_its_name():
    modules = {kind: rule.__module__.rpartition(".")[2] for kind, rule in RULES_BY_KIND.items()}

    assert modules == {kind: kind for kind in UPDATE_RULE_KINDS}


@pytest.mark.usefixtures("updates")
def test_a_rule_with_only_its_pure_function_equals_torch(bench, mode, monkeypatch):
    monkeypatch.setitem(RULES_BY_KIND, "adam", AdamaxRule)
    options = {"betas": (0.8, 0.9), "weight_decay": 0.1}
    optimizer = {"kind": "adam", "learning_rate": 0.01, **options}
    job = bench.train(MODEL, DATA, optimizer=optimizer, compile=mode, **IN_ORDER)

    wanted = plain_torch.train(MODEL, DATA, plain_torch.mse, lambda w: torch.optim.Adamax(w.values(), 0.01, **options))
    plain_torch.assert_same(job, *wanted)
    assert job.progress.compiled == (mode == "on")


@pytest.mark.usefixtures("updates")
def test_a_rule_that_is_not_elementwise_sees_each_weight_whole_and_alone(bench, mode, monkeypatch):
    def normalise(optimizers, *_):
        for weight in optimizers[0].param_groups[0]["params"]:
            weight.grad /= weight.grad.norm()

    monkeypatch.setitem(RULES_BY_KIND, "sgd", NormalisedRule)
    job = bench.train(MODEL, DATA, optimizer={"kind": "sgd", "learning_rate": 0.05}, compile=mode, **IN_ORDER)

    wanted = plain_torch.train(
        MODEL, DATA, plain_torch.mse, lambda w: torch.optim.SGD(w.values(), 0.05), before_step=normalise
    )
    plain_torch.assert_same(job, *wanted)


def test_a_rule_that_is_not_elementwise_refuses_sparse_rows(bench, monkeypatch):
    monkeypatch.setitem(RULES_BY_KIND, "sgd", NormalisedRule)

    with pytest.raises(InvalidSpec, match="Set `sparse` to false"):
        bench.train(*samples.looked_up(), optimizer={"kind": "sgd", "learning_rate": 0.05, "sparse": True})


def test_the_trials_find_a_rate_for_a_new_rule(bench, monkeypatch):
    monkeypatch.setitem(RULES_BY_KIND, "adam", AdamaxRule)
    job = bench.train(MODEL, DATA, optimizer={"kind": "adam"}, epochs=10)

    assert job.spec.optimizer.learning_rate > 0
    assert job.result.after.loss < job.result.before.loss / 2
