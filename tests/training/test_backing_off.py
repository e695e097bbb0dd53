"""A job that diverges or collapses goes back to earlier weights, and on at a lower rate."""

import numpy as np
import pytest

from onnxfit.errors import TrainingFailed
from tests import models
from tests.jobs import predict

DIVERGING = {"optimizer": {"kind": "sgd", "learning_rate": 30}, "epochs": 30}


def rectified():
    model = models.mlp((10, 10, 1))
    next(each for each in model.graph.node if each.op_type == "Tanh").op_type = "Relu"
    return model


def line(rows, seed=0):
    x = models.regression(rows, seed=seed)["X"]
    return {"X": x, "target": 2 * x[:, :1] + x[:, 1:2]}


def r2(model, data):
    return 1 - np.mean((predict(model, data) - data["target"]) ** 2) / data["target"].var()


def test_a_diverging_job_backs_off_where_it_would_fail(bench, mode):
    model, data = models.mlp((10, 1)), models.regression(320)
    with pytest.raises(TrainingFailed, match="stopped being finite"):
        bench.train(model, data, **DIVERGING)

    job = bench.train(model, data, back_off=True, compile=mode, **DIVERGING)

    assert r2(job.model, models.regression(500, seed=1)) > 0.999
    assert job.step_curves["learning_rate"][-1] < 1
    assert "backed_off" in job.warnings


@pytest.mark.parametrize("validation", [None, {"fraction": 0.1}])
def test_a_network_whose_units_die_is_brought_back(bench, validation):
    """The rate rises for the whole job, so the network first learns and then collapses."""
    spec = {"optimizer": {"learning_rate": 20}, "schedule": {"warmup_steps": 1500}, "epochs": 15}
    spec |= {"validation": validation, "keep_best": bool(validation)}
    if not validation:
        assert r2(bench.train(rectified(), line(3200), **spec).model, line(500, 1)) < 0.1

    job = bench.train(rectified(), line(3200), back_off=True, **spec)

    assert r2(job.model, line(500, 1)) > 0.9
    assert "backed_off" in job.warnings


def test_a_healthy_job_is_left_alone(bench):
    spec = {"optimizer": {"learning_rate": 0.03}, "epochs": 10}

    guarded, plain = (bench.train(rectified(), line(3200), back_off=each, **spec) for each in (True, False))

    assert (guarded.model, guarded.curves) == (plain.model, plain.curves)


def test_an_interruption_does_not_change_where_it_backs_off(bench):
    model, data = models.mlp((10, 1)), models.regression(320)
    job, stopped = (bench.train(model, data, back_off=True, stop_at=at, **DIVERGING) for at in (None, 25))

    stopped.stop_at = None
    assert bench.attempt(stopped).model == job.model


def test_going_on_from_a_job_that_backed_off_keeps_the_lower_rate(bench):
    model, data = models.mlp((10, 1)), models.regression(320)
    earlier = bench.train(model, data, back_off=True, **DIVERGING)

    job = bench.train(model, data, back_off=True, resume_from=bench.job_id(earlier), **DIVERGING | {"epochs": 32})

    assert set(job.step_curves["learning_rate"]) == {earlier.step_curves["learning_rate"][-1]}


@pytest.mark.slow
def test_the_automatic_rate_does_not_collapse_a_long_job(bench):
    job = bench.train(rectified(), line(64_000), epochs=100, validation=None, compile="on")

    assert r2(job.model, line(2000, 1)) > 0.999
