import numpy as np
import pytest

from onnxfit.planning.planner import make_plan
from onnxfit.runtime.reference import reference_runner_for
from onnxfit.runtime.values import CPU
from onnxfit.training.evaluation.joined_batches import steps_to_join
from onnxfit.training.evaluation.scoring import evaluate_file, evaluate_module, steps_known_to_join
from onnxfit.training.objective.module import build_module
from tests import models
from tests.jobs import predict
from tests.models import node

ROWS = 5003


def planned(bench, model, data, **spec):
    plan = make_plan(bench.check(model, data, validation=None, **spec).spec, bench.files, bench.scratch())
    return plan, build_module(plan, CPU)


def measured(bench, model, data, **spec):
    """The scores of the file and of the module, and how often onnxruntime ran."""
    plan, module = planned(bench, model, data, **spec)
    judge, calls = reference_runner_for(plan.model, plan.readings), []
    run = judge.run
    judge.run = lambda feeds: calls.append(1) or run(feeds)
    both = evaluate_file(plan, module, judge, plan.train), evaluate_module(plan, module, plan.train)
    return [each.scores for each in both], len(calls)


@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_joined_steps_give_the_loss_of_the_jobs_own_steps(bench, reduction):
    model, data = models.mlp(), models.regression(ROWS)
    data["weight"] = np.linspace(0, 2, ROWS, dtype=np.float32)
    squares = (predict(model, data) - data["target"])[:, 0].astype(float) ** 2
    steps = np.split(squares * data["weight"], range(30, ROWS, 30))
    by_steps = np.average([step.sum() for step in steps], weights=[len(step) for step in steps])
    expected = by_steps if reduction == "sum" else np.average(squares, weights=data["weight"])
    losses = [{"kind": "mse", "reduction": reduction}]

    both, calls = measured(bench, model, data, batch_size=10, accumulation=3, losses=losses, sample_weight="weight")

    assert calls < 10
    for scores in both:
        assert (scores["loss"], scores["rmse"]) == pytest.approx((expected, squares.mean() ** 0.5), rel=1e-5)


def test_model_whose_rows_affect_each_other_is_measured_in_the_jobs_batches(bench, unnoticed_mixing):
    nodes = [
        node("ReduceMean", ["X"], ["mean"], axes=[0]),
        node("Sub", ["X", "mean"], ["centred"]),
        node("MatMul", ["centred", "W"], ["output"]),
    ]
    model = models.model_of(nodes, {"X": ["N", 10]}, {"output": ["N", 1]}, {"W": models.random(0, 10, 1)})
    data = models.regression(203)
    outputs = np.concatenate([predict(model, {"X": x}) for x in np.split(data["X"], range(10, 203, 10))])

    both, _ = measured(bench, model, data, batch_size=10)

    assert [each["loss"] for each in both] == pytest.approx([np.mean((outputs - data["target"]) ** 2)] * 2, rel=1e-5)


def test_rows_with_large_values_are_not_joined(bench):
    plan, module = planned(bench, models.mlp((10, 10_000, 1)), models.regression(1000), batch_size=100)

    assert steps_to_join(plan, module, plan.train) == 1


@pytest.mark.parametrize(("mixes_rows", "weight", "joined"), [(False, 1, 20), (True, 1, 1), (True, 0, None)])
def test_rows_are_known_to_join_only_if_the_weights_can_show_it(bench, unnoticed_mixing, mixes_rows, weight, joined):
    nodes = [
        node("ReduceMean", ["X"], ["mean"], axes=[0 if mixes_rows else 1]),
        node("Sub", ["X", "mean"], ["centred"]),
        node("MatMul", ["centred", "W"], ["output"]),
    ]
    model = models.model_of(nodes, {"X": ["N", 10]}, {"output": ["N", 1]}, {"W": models.random(0, 10, 1)})
    plan, module = planned(bench, model, models.regression(203), batch_size=10)
    module.weights["W"].detach().mul_(weight)

    assert steps_known_to_join(plan, module) == joined
    scores = evaluate_module(plan, module, plan.train, joined).scores
    assert scores == pytest.approx(evaluate_module(plan, module, plan.train, 1).scores, rel=1e-5)
