"""A learning rate of `auto`."""

from itertools import groupby

import numpy as np
import pytest

from onnxfit.training.execution.engine import Engine
from onnxfit.training.step.batches import Feeder
from onnxfit.training.trials import budget
from onnxfit.training.trials.trial import Trials
from tests import models
from tests.jobs import Job, predict
from tests.models import node


def test_trials_leave_no_trace_so_the_reported_spec_gives_the_same_bytes(bench, mode):
    model, data = models.mlp(), models.regression(320)
    model.graph.node[0].input[0] = "dropped"
    model.graph.node.insert(0, node("Dropout", ["X"], ["dropped"]))
    job = bench.train(model, data, init="glorot", epochs=20, compile=mode)

    assert job.spec.schedule.kind == "cosine"
    again = bench.train(model, data, **job.spec.model_dump(mode="json", exclude={"model_id", "dataset_id"}))
    assert (again.path.read_bytes(), again.curves) == (job.path.read_bytes(), job.curves)


def test_the_trials_of_a_long_job_take_at_most_a_third_of_its_steps(bench, monkeypatch):
    steps, run = [], Engine.run
    monkeypatch.setattr(Engine, "run", lambda self, *given: steps.append(len(given[1])) or run(self, *given))
    monkeypatch.setattr(budget, "_FREE_SECONDS", 0)  # which is all that a short job's trials take
    job = bench.train(models.mlp(), models.regression(3200), epochs=30)

    assert job.progress.steps <= sum(steps) <= 1.33 * job.progress.steps
    assert job.result.improved


def test_trials_and_folds_show_their_progress(bench):
    job, reports = Job(bench.check(models.mlp(), models.regression()).spec, {}), []
    job.send = reports.append
    bench.attempt(job)

    runs = [each.activity for each in reports if each.activity]
    phases = ["trial" if each.trial else "fold" if each.fold else "none" for each in runs]
    assert [phase for phase, _ in groupby(phases)] == ["none", "trial", "none", "fold", "none"]
    assert all(0 < each.run_step <= each.run_steps for each in runs if each.trial or each.fold)


def test_trials_take_the_rows_in_order_if_the_job_does(bench, monkeypatch):
    taken, batches = [], Feeder.batches
    monkeypatch.setattr(Feeder, "batches", lambda self, *given: taken.append(given[1]) or batches(self, *given))
    bench.train(models.mlp(), models.regression(), shuffle=False, epochs=3)

    assert len(taken) > 30
    assert all((np.diff(rows.reshape(-1)) > 0).all() for rows in taken)


@pytest.mark.parametrize("kind", ["sgd", "adam", "adamw", "rmsprop", "adagrad"])
@pytest.mark.parametrize("scale", [0.01, 1, 300])
def test_the_rate_suits_the_optimizer_and_the_scale_of_the_inputs(bench, kind, scale):
    model, data = models.mlp((10, 1)), models.regression(640)
    job = bench.train(model, data | {"X": data["X"] * scale}, optimizer={"kind": kind}, epochs=20)

    # On tiny inputs, plain descent can only learn the bias: a rate that moved the matrix would blow that up.
    assert job.result.after.loss < job.result.before.loss * (1 if scale < 1 else 0.05)


def test_a_wide_model_that_already_fits_is_not_ruined(bench):
    model, data = models.mlp((200, 300, 300, 1)), models.regression(640, features=200)
    for tensor in model.graph.initializer:
        tensor.raw_data = (np.frombuffer(tensor.raw_data, np.float32) * 0.15).tobytes()
    data["target"] = predict(model, data) + 0.1
    job = bench.train(model, data, validation={"fraction": 0.2})

    assert job.spec.optimizer.learning_rate < 1e-3
    assert job.result.after.loss < job.result.before.loss / 2


def test_a_group_with_its_own_rate_keeps_it(bench):
    groups = [{"match": ["W0"], "optimizer": {"kind": "sgd", "learning_rate": 0}}]
    model = models.mlp()
    job = bench.train(model, models.regression(320), groups=groups, epochs=3)

    assert (job.spec.groups[0].optimizer.learning_rate, job.spec.groups[0].schedule.kind) == (0, "constant")
    assert job.spec.optimizer.learning_rate > 0
    assert job.model.graph.initializer[0] == model.graph.initializer[0]


@pytest.mark.parametrize("spec", [{"lora": {"match": ["W0"]}}, {"precision": "fp16"}, {"groups": [{"match": ["*"]}]}])
def test_the_reported_spec_has_no_auto_left_and_repeats_the_run(bench, spec):
    model, data = models.mlp(), models.regression(320)
    job = bench.train(model, data, epochs=3, **spec)
    reported = job.spec.model_dump(mode="json", exclude={"model_id", "dataset_id"})

    assert "auto" not in str(reported)
    assert bench.train(model, data, **reported).model == job.model


def test_longer_trials_look_below_a_rate_whose_upper_neighbour_did_worse(bench, monkeypatch):
    """The losses are by rung, for each length in turn. The second length favours a high rate by luck."""
    by_length = [{-1: 0.9, 0: 0.6, 1: 0.2, 2: 0.12, 3: 0.15}, {2: 0.08, 3: 0.07, 4: 0.05, 5: 0.2}]
    of_longer_trials, lengths, tried = {1: 0.006, 2: 0.001, 3: 0.002, 4: 0.006, 5: 0.1}, [], []

    def loss(trials, recipe):
        if recipe.steps not in lengths:
            lengths.append(recipe.steps)
        at = lengths.index(recipe.steps)
        tried.append((at, recipe.rung))
        return trials.untrained_loss * (by_length[at] if at < 2 else of_longer_trials).get(recipe.rung, 1)

    monkeypatch.setattr(Trials, "loss", loss)
    bench.train(models.mlp(), models.regression(960))

    assert [rung for at, rung in tried if at == 1] == [2, 3, 4, 5]
    assert [rung for at, rung in tried if at == 2][:3] == [4, 3, 2]
