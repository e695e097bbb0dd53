"""With accumulation, a loss whose rows affect each other still sees all the rows of a step."""

import pytest
import torch

from onnxfit.training.objective.objective import Objective
from onnxfit.training.step.step import Step
from tests import models
from tests.training import coupled, plain_torch
from tests.training.coupled import SPEC


@pytest.fixture(autouse=True)
def loss():
    with coupled.with_the_loss():
        yield


@pytest.mark.parametrize("make_case", coupled.CASES)
def test_accumulated_batches_take_the_step_of_one_large_batch(bench, mode, make_case):
    case = make_case()

    job = bench.train(case.model, case.data, batch_size=4, accumulation=5, compile=mode, **SPEC | case.spec)

    case.assert_trained(job, rows_per_step=20)  # the last step has batches of 4, 4 and 1 rows
    assert job.progress.compiled == (mode == "on"), job.warnings


def test_statistics_move_once_for_each_batch(bench, mode):
    case = coupled.with_state(batch_size=4, rows=50)

    job = bench.train(case.model, case.data, accumulation=5, compile=mode, **SPEC | case.spec)

    case.assert_trained(job, rows_per_step=20)
    assert job.progress.compiled == (mode == "on"), job.warnings


def test_both_passes_of_a_batch_drop_the_same_values_so_the_step_is_not_compiled(bench):
    case = coupled.with_state(batch_size=4, dropout=0.25, rows=50)

    job = bench.train(case.model, case.data, accumulation=5, compile="on", **SPEC | case.spec)

    case.assert_trained(job, rows_per_step=20)
    assert "random draws twice" in job.warnings["not_compiled"]


def test_a_scaled_loss_in_half_precision_takes_the_same_steps(bench):
    case = coupled.dense()
    spec = SPEC | {"precision": "fp16"}

    whole = bench.train(case.model, case.data, batch_size=20, **spec)
    job = bench.train(case.model, case.data, batch_size=4, accumulation=5, **spec)

    plain_torch.assert_same(job, models.initializers(whole.model), tolerance=1e-3)
    plain_torch.assert_same(job, coupled.in_plain_torch(case.model, case.data, case.loss, 20)[0], tolerance=2e-3)


@pytest.mark.parametrize(
    ("accumulation", "wanted"),
    [(1, ["graph", "backward"]), (3, ["no graph", "no graph", *["graph", "backward"] * 3])],
)
def test_a_step_holds_one_batch_s_graph_at_a_time_and_repeats_all_batches_but_one(
    bench, monkeypatch, accumulation, wanted
):
    events, compared, backward, eager = [], Objective.compared, Step._backward, Step.eager

    def noting(method, note):
        return lambda *arguments: (note(), method(*arguments))[1]

    def note_pass():
        events.append("graph" if torch.is_grad_enabled() else "no graph")

    def step(*arguments):
        events.clear()
        measures = eager(*arguments)
        steps.append(list(events))
        return measures

    steps, case = [], coupled.dense()
    monkeypatch.setattr(Objective, "compared", noting(compared, note_pass))
    monkeypatch.setattr(Step, "_backward", noting(backward, lambda: events.append("backward")))
    monkeypatch.setattr(Step, "eager", step)

    bench.train(case.model, case.data, batch_size=4, accumulation=accumulation, max_steps=2, compile="off", **SPEC)

    assert steps == [wanted, wanted]
