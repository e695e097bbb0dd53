"""A job whose rate is `auto` is judged on rows that it never saw, and the uploaded weights compete."""

import numpy as np
import pytest
import torch

from onnxfit.errors import InvalidSpec, TrainingFailed
from onnxfit.planning.planner import make_plan
from onnxfit.runtime.values import CPU
from onnxfit.training.objective.module import build_module
from onnxfit.training.trials.statistics import settle_statistics
from tests import models
from tests.jobs import predict
from tests.models import model_of, node, random
from tests.training import plain_torch

MODEL = models.mlp()
SGD = {"kind": "sgd", "learning_rate": 0.05}


def own_outputs(rows, noise, seed=0, model=MODEL):
    """Rows on which the model is already the best there is."""
    x = models.regression(rows, seed=seed)["X"]
    return {"X": x, "target": predict(model, {"X": x}) + random([seed, 3], rows, 1, scale=noise)}


def error(model, data):
    return np.mean((predict(model, data) - data["target"]) ** 2)


def assert_has_the_uploaded_weights(job, model=MODEL):
    assert (job.result.kept_original, job.result.improved, job.result.trained_weights) == (True, False, [])
    assert job.result.after == job.result.before
    assert list(job.model.graph.initializer) == list(model.graph.initializer)


def reposted(job):
    return job.spec.model_dump(mode="json", exclude={"model_id", "dataset_id"})


def with_batch_norm(last=1.0):
    matrix = random(0, 4, 8, scale=1)
    stored = {"A": matrix, "gain": np.ones(8, np.float32), "shift": random(1, 8, scale=0.1)}
    stored |= {"mean": random(2, 8, scale=0.01), "variance": (matrix**2).sum(0), "W": last * random(3, 8, 1, scale=1)}
    nodes = [
        node("MatMul", ["X", "A"], ["product"]),
        node("BatchNormalization", ["product", "gain", "shift", "mean", "variance"], ["normal"]),
        node("Tanh", ["normal"], ["hidden"]),
        node("MatMul", ["hidden", "W"], ["output"]),
    ]
    return model_of(nodes, {"X": ["N", 4]}, {"output": ["N", 1]}, stored)


@pytest.mark.parametrize(("rows", "noise"), [(20, 0.5), (100, 0), (100, 0.3), (3000, 0.3)])
def test_the_uploaded_weights_come_back_when_nothing_beats_them(bench, rows, noise):
    job = bench.train(MODEL, own_outputs(rows, noise))

    assert_has_the_uploaded_weights(job)
    assert job.result.measured_on == ("validation" if rows == 3000 else "cross_validation")


def test_keeping_the_original_misses_a_required_gain_but_not_a_bound(bench):
    data = own_outputs(100, 0)

    assert bench.train(MODEL, data, require=[{"metric": "r2", "at_least": 0.9}]).result.kept_original
    with pytest.raises(TrainingFailed, match="Nothing beat the uploaded weights") as failure:
        bench.train(MODEL, data, require=[{"metric": "loss"}])
    assert failure.value.code == "requirement_not_met"


def test_a_gain_within_the_noise_of_few_rows_does_not_count(bench):
    """The same weights are a little better on both sets of rows, but only the many show that it is no luck."""
    spec = {"optimizer": {"kind": "sgd", "learning_rate": 0.01}, "train": ["b2"], "keep_best": True, "epochs": 5}
    shifted = {rows: own_outputs(rows, 1.0, seed=4) for rows in (400, 12, 20_000)}
    for data in shifted.values():
        data["target"] += 0.15 - (data["target"] - predict(MODEL, data)).mean()

    few, many = (
        bench.train(MODEL, shifted[400], validation={"dataset_id": bench.dataset_id(shifted[rows])}, **spec)
        for rows in (12, 20_000)
    )

    assert min(few.curves["validation/loss"]) < few.result.before.loss
    assert_has_the_uploaded_weights(few)
    assert many.result.improved


def test_cross_validation_scores_each_row_by_weights_that_never_saw_it(bench):
    data = models.regression(60) | {"site": np.arange(60) % 3}
    job = bench.train(MODEL, data, optimizer=SGD, epochs=3, shuffle=False, validation={"folds": 3, "group_by": "site"})

    def trained_on(rows):
        part = {name: data[name][rows] for name in ("X", "target")}
        return plain_torch.train(MODEL, part, plain_torch.mse, lambda each: torch.optim.SGD(each.values(), 0.05))[0]

    errors = []
    for site in range(3):
        held = data["site"] == site
        weights = {name: torch.tensor(each) for name, each in trained_on(~held).items()}
        errors.append(
            plain_torch.forward(weights, torch.tensor(data["X"][held]).double()).numpy() - data["target"][held]
        )
    assert job.result.measured_on == "cross_validation"
    assert job.result.after.loss == pytest.approx(np.mean(np.square(errors)), rel=1e-4)
    assert job.result.before.loss == pytest.approx(error(MODEL, data), rel=1e-5)
    plain_torch.assert_same(job, trained_on(np.arange(60)))


def test_scores_are_not_those_of_rows_that_were_learned_by_heart(bench):
    model, x = models.mlp((10, 64, 2)), models.regression(60)["X"]
    labels = np.random.default_rng(0).integers(2, size=60)
    data = {"X": np.tile(x, (5, 1)), "target": np.tile(labels, 5)}

    job = bench.train(model, data, optimizer={"learning_rate": 0.03}, epochs=40, validation={"folds": 4})

    assert np.mean(predict(job.model, {"X": x}).argmax(1) == labels) > 0.95
    assert job.result.after.accuracy < 0.7
    assert "no_better_than_constant" in job.warnings


def test_a_model_that_nearly_fits_gets_a_rate_that_is_small_enough(bench):
    teacher = models.mlp()
    for tensor in teacher.graph.initializer:
        values = np.frombuffer(tensor.raw_data, np.float32)
        tensor.raw_data = (values * (1 + random(9, len(values), scale=0.001))).tobytes()

    job = bench.train(MODEL, own_outputs(200, 0, model=teacher))

    unseen = own_outputs(1000, 0, seed=1, model=teacher)
    assert error(job.model, unseen) < 0.2 * error(MODEL, unseen)


def test_the_length_follows_how_much_there_is_to_learn(bench):
    shifted = own_outputs(200, 1.0)
    shifted["target"] += 1

    little, much = (bench.train(MODEL, data) for data in (shifted, models.regression(200)))

    assert little.spec.epochs < much.spec.epochs
    assert error(much.model, models.regression(1000, seed=1)) < 0.05 * error(MODEL, models.regression())


@pytest.mark.parametrize("batch_norm", ["fixed", "update"])
def test_statistics_move_only_if_that_helps(bench, batch_norm):
    x = random(5, 256, 4, scale=1)
    if batch_norm == "fixed":  # these rows lie in a corner of what the model knows
        data = {"X": 1 + x / 3, "target": predict(with_batch_norm(1.1), {"X": 1 + x / 3})}
    else:  # the gauges have moved
        data = {"X": 30 + 4 * x, "target": predict(with_batch_norm(), {"X": x})}

    job = bench.train(with_batch_norm(), data, mismatch="train", epochs=10)

    moved = not np.array_equal(*(models.initializers(each)["mean"] for each in (job.model, with_batch_norm())))
    assert (job.spec.batch_norm, moved) == (batch_norm, batch_norm == "update")
    assert error(job.model, data) < 0.2 * error(with_batch_norm(), data)
    assert bench.train(with_batch_norm(), data, **reposted(job)).path.read_bytes() == job.path.read_bytes()


def test_a_short_trial_is_judged_with_the_statistics_that_the_job_would_reach(bench):
    data = {"X": 3 + random(5, 32, 4, scale=2), "target": random(6, 32, 1)}
    short, whole = (
        bench.train(with_batch_norm(), data, optimizer={"learning_rate": 0}, epochs=each) for each in (3, 20)
    )
    plan = make_plan(short.spec, bench.files, bench.scratch())
    module = build_module(plan, CPU)
    for name in ("mean", "variance"):
        module.weights[name].copy_(torch.tensor(models.initializers(short.model)[name]))

    settle_statistics(plan, module, 3, 20)

    for name in ("mean", "variance"):
        np.testing.assert_allclose(module.weights[name], models.initializers(whole.model)[name], rtol=1e-4)


@pytest.mark.parametrize(
    ("data", "spec"),
    [
        (models.regression(100), {}),
        (models.regression(300), {"validation": {"fraction": 0.2}}),
        (models.regression(100), {"validation": None}),
        (own_outputs(50, 0.5), {}),
    ],
    ids=["folds", "held out", "none", "kept"],
)
def test_the_resolved_spec_gives_the_same_model_and_result(bench, data, spec):
    job = bench.train(MODEL, data, **spec)
    again = bench.train(MODEL, data, **reposted(job))

    assert "auto" not in str(reposted(job))
    assert (again.path.read_bytes(), again.result, again.curves) == (job.path.read_bytes(), job.result, job.curves)


def test_an_interrupted_job_ends_as_an_undisturbed_one(bench):
    data = models.regression(100)
    job, stopped = bench.train(MODEL, data, epochs=30), bench.train(MODEL, data, epochs=30, stop_at=50)
    assert stopped.result is None

    stopped.stop_at = None
    assert (bench.attempt(stopped).model, stopped.result) == (job.model, job.result)


def test_going_on_from_an_automatic_job_takes_over_its_choices(bench):
    data = models.regression(300)
    stopped = bench.train(MODEL, data, validation={"fraction": 0.3}, stop_at=20)
    whole = bench.train(MODEL, data, validation={"fraction": 0.3})

    resumed = bench.train(MODEL, data, resume_from=bench.job_id(stopped))

    assert resumed.spec.validation == whole.spec.validation
    assert resumed.model == whole.model


def test_going_on_with_the_same_rows_keeps_the_folds(bench):
    data = models.regression(100)
    stopped, whole = (bench.train(MODEL, data, epochs=30, stop_at=at) for at in (20, None))

    for spec in ({}, reposted(stopped)):
        resumed = bench.train(MODEL, data, **spec | {"resume_from": bench.job_id(stopped)})
        assert (resumed.model, resumed.result) == (whole.model, whole.result)


@pytest.mark.parametrize("spec", [{}, {"validation": {}}])
def test_going_on_with_other_rows_scores_the_returned_weights(bench, spec):
    """Folds would start from the uploaded weights, and so miss what the earlier job did to them."""
    data, unseen = models.regression(100), models.regression(1000, seed=1)
    misled = bench.job_id(bench.train(MODEL, data | {"target": 5 - data["target"]}, epochs=30, mismatch="train"))

    job = bench.train(MODEL, data, resume_from=misled, epochs=31, **spec)

    assert job.result.measured_on == "validation"
    assert error(job.model, unseen) <= error(MODEL, unseen)
    with pytest.raises(InvalidSpec, match="each fold starts from the uploaded weights"):
        bench.check(MODEL, data, resume_from=misled, epochs=31, validation={"folds": 4})


@pytest.mark.parametrize("sites", [5, 60])
def test_a_clear_gain_counts_however_few_groups_are_held_out(bench, sites):
    data = models.regression(300) | {"site": np.arange(300) % sites}

    assert bench.train(MODEL, data, validation={"group_by": "site", "fraction": 0.2}, epochs=10).result.improved


def test_with_a_given_rate_early_stopping_counts_the_start(bench):
    data = own_outputs(100, 0.1)
    validation = {"dataset_id": bench.dataset_id(data)}
    shifted = data | {"target": data["target"] + 1}

    job = bench.train(MODEL, shifted, optimizer=SGD, validation=validation, early_stopping={"patience": 3}, epochs=50)

    assert (len(job.curves["validation/loss"]), job.result.best_epoch) == (3, 0)
    assert_has_the_uploaded_weights(job)


def test_a_given_rate_does_what_it_says_even_if_that_is_worse(bench):
    data = own_outputs(100, 0)
    job = bench.train(MODEL, data, optimizer={"learning_rate": 0.1})

    assert (job.spec.validation, job.spec.epochs, job.result.measured_on) == (None, 10, "train")
    assert job.result.after.loss == pytest.approx(error(job.model, data), rel=1e-4)
    assert not job.result.kept_original
    assert "got_worse" in job.warnings


def test_rates_that_groups_give_for_all_weights_are_given_rates(bench):
    groups = [{"match": ["W*"], "optimizer": SGD}, {"match": ["b*"], "optimizer": SGD}]

    spec = bench.check(MODEL, models.regression(), groups=groups).spec

    assert (spec.validation, spec.keep_best, spec.back_off, spec.epochs) == (None, False, False, 10)


def test_a_useful_model_is_not_called_a_constant(bench):
    job = bench.train(models.mlp((10, 3)), models.classification(), optimizer=SGD, validation={"fraction": 0.3})

    assert "no_better_than_constant" not in job.warnings


def test_trials_grow_longer_while_learning_has_yet_to_begin(bench):
    """No single feature says anything of this target, so the first steps gain nothing."""
    x = models.regression(3000, features=3)["X"]
    data = {"X": x, "target": np.int64(x.prod(axis=1) > 0)}

    assert bench.train(models.mlp((3, 24, 2)), data).result.after.accuracy > 0.85
