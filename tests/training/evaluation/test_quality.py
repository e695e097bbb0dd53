"""Metrics, splits, early stopping, requirements and going on from another job."""

import numpy as np
import pytest
import torch
from scipy.special import softmax
from sklearn import metrics

from onnxfit.data import splits
from onnxfit.errors import InvalidSpec, TrainingFailed
from tests import models
from tests.jobs import predict
from tests.training import plain_torch

MODEL, DATA = models.mlp(), models.regression()
ADAM = {"optimizer": {"learning_rate": 0.01}, "shuffle": False}


def scores(job):
    return job.result.after.model_dump(exclude={"loss"})


def test_a_regressor_s_metrics_are_scikit_learn_s(bench):
    data = DATA | {"target": DATA["X"][:, :2] * [1, 5] + [0, 1000]}
    job = bench.train(models.mlp((10, 2)), data, **ADAM)

    pair = (data["target"], predict(job.model, data))
    wanted = {"mae": metrics.mean_absolute_error(*pair), "rmse": metrics.mean_squared_error(*pair) ** 0.5}
    assert scores(job) == pytest.approx(wanted | {"r2": metrics.r2_score(*pair)}, rel=1e-5)


def test_a_classifier_s_metrics_are_scikit_learn_s(bench):
    data = models.classification(300, classes=7)
    data["X"][:50] = data["X"][50:100]  # tied scores
    wanted_metrics = ["accuracy", "top_2_accuracy", "f1", "auc", "perplexity"]
    job = bench.train(models.mlp((10, 7)), data, epochs=2, metrics=wanted_metrics, **ADAM)

    truth, found = data["target"], softmax(predict(job.model, data).astype(float), axis=1)
    assert scores(job) == pytest.approx(
        {
            "accuracy": metrics.accuracy_score(truth, found.argmax(1)),
            "top_2_accuracy": metrics.top_k_accuracy_score(truth, found, k=2),
            "f1": metrics.f1_score(truth, found.argmax(1), average="macro"),
            "auc": metrics.roc_auc_score(truth, found, multi_class="ovr"),
            "perplexity": np.exp(metrics.log_loss(truth, found)),
        },
        rel=1e-4,
    )
    assert job.result.per_class[3].auc == pytest.approx(metrics.roc_auc_score(truth == 3, found[:, 3]), rel=1e-4)


@pytest.mark.parametrize("width", [1, 3])
def test_yes_or_no_metrics_are_scikit_learn_s(bench, width):
    data = DATA | {"target": DATA["X"][:, :width] > 0.5}
    job = bench.train(models.mlp((10, width), "Sigmoid"), data, epochs=2, **ADAM)

    truth, found = data["target"].squeeze(), predict(job.model, data).squeeze()
    wanted = {"f1": metrics.f1_score(truth, found > 0.5, average="macro"), "auc": metrics.roc_auc_score(truth, found)}
    assert scores(job) == pytest.approx(wanted | {"accuracy": np.mean(truth == (found > 0.5))})


def test_with_several_losses_each_has_its_own_scores(bench):
    losses = [{"kind": "mse", "name": "square"}, {"kind": "mae", "name": "absolute", "weight": 2}]
    job = bench.train(MODEL, DATA, losses=losses, metrics=["mae"], validation={"fraction": 0.2}, **ADAM)

    found = job.result.after.model_dump()
    assert found["loss"] == pytest.approx(found["loss/square"] + 2 * found["loss/absolute"])
    assert found["mae"] == found["mae/square"] == pytest.approx(found["loss/absolute"])
    assert job.curves["validation/loss/square"][-1] == pytest.approx(found["loss/square"], rel=1e-5)


@pytest.mark.parametrize("seed", range(10))
def test_a_group_is_never_on_both_sides(seed):
    groups = np.random.default_rng(seed).zipf(1.8, 500).clip(max=40).astype(str)
    kept, held = splits.hold_out_groups(splits.numbered("patient", groups, "group_by"), 0.2, seed)

    assert not set(groups[kept]) & set(groups[held])
    assert sorted([*kept, *held]) == list(range(500))
    assert 50 <= len(held) <= 150


def test_the_latest_rows_are_held_out_and_a_moment_is_never_divided():
    assert splits.hold_out_latest(np.array([3, 2, 0, 3, 1]), 0.3)[1].tolist() == [0, 3]


def test_a_splitting_column_decides_the_split_and_is_no_input(bench):
    table = dict(zip("abc", DATA["X"].T, strict=False)) | {"day": np.arange(100)[::-1], "target": DATA["target"]}
    job = bench.train(models.mlp((3, 1)), table, validation={"fraction": 0.2, "order_by": "day"}, **ADAM)

    latest = predict(job.model, {"X": DATA["X"][:20, :3].copy()})
    assert job.result.after.loss == pytest.approx(np.mean((latest - DATA["target"][:20]) ** 2), rel=1e-5)


@pytest.mark.parametrize(("metric", "best"), [("loss", np.argmin), ("r2", np.argmax)])
def test_early_stopping_returns_the_best_epoch_even_after_an_interruption(bench, metric, best):
    validation = {"dataset_id": bench.dataset_id(DATA | {"target": 0.5 * DATA["target"]})}
    spec = ADAM | {"validation": validation, "early_stopping": {"patience": 3, "metric": metric}, "epochs": 200}
    job = bench.train(MODEL, DATA, **spec)

    curve = job.curves[f"validation/{metric}"]
    assert 1 < job.result.best_epoch == best(curve) + 1 == len(curve) - 3
    shorter = bench.train(MODEL, DATA, epochs=job.result.best_epoch, **ADAM)
    assert job.model == shorter.model

    stopped = bench.train(MODEL, DATA, stop_at=4 * job.result.best_epoch + 1, **spec)
    stopped.stop_at = None
    assert (bench.attempt(stopped).model, stopped.curves) == (job.model, job.curves)


@pytest.mark.parametrize(
    ("required", "words"),
    [
        ({"metric": "loss", "min_gain": 100}, "'loss' went from .* where 100 is required"),
        ({"metric": "r2", "at_least": 0.9999}, "'r2' is .* at least 0.9999"),
        ({"metric": "mae", "at_most": 1e-6}, "'mae' is .* at most 1e-06"),
    ],
)
def test_a_missed_requirement_fails_the_job(bench, required, words):
    assert bench.train(MODEL, DATA, require=[{"metric": required["metric"]}], metrics=[], **ADAM).result.improved

    with pytest.raises(TrainingFailed, match=words) as failure:
        bench.train(MODEL, DATA, require=[required], **ADAM)
    assert failure.value.code == "requirement_not_met"


def test_resuming_keeps_the_optimizer_s_state_and_takes_the_new_rate(bench, mode):
    def set_rate(made, epoch, _):
        made[0].param_groups[0]["lr"] = 0.01 if epoch <= 3 else 0.002

    first = bench.job_id(bench.train(MODEL, DATA, epochs=3, **ADAM))
    job = bench.train(
        MODEL, DATA, epochs=5, shuffle=False, optimizer={"learning_rate": 0.002}, resume_from=first, compile=mode
    )

    wanted, curve = plain_torch.train(
        MODEL, DATA, plain_torch.mse, lambda w: torch.optim.Adam(w.values()), epochs=5, before_step=set_rate
    )
    plain_torch.assert_same(job, wanted, curve[3:])


def test_resuming_on_other_data_goes_on_from_the_next_epoch_at_the_earlier_rate(bench):
    first = bench.job_id(bench.train(MODEL, DATA, epochs=3, **ADAM))
    job = bench.train(MODEL, models.regression(200, seed=1), epochs=5, resume_from=first)

    assert (len(job.curves["train/loss"]), job.spec.optimizer.learning_rate) == (2, 0.01)


@pytest.mark.parametrize(
    ("model", "spec", "words"),
    [
        (models.mlp(seed=1), {}, "another model"),
        (MODEL, {"optimizer": {"kind": "sgd"}}, "same kind of optimizer"),
        (MODEL, {"optimizer": {"amsgrad": True}}, "same kind of optimizer and of state"),
        (MODEL, {"freeze": ["b0"]}, "differs for 'b0'"),
        (MODEL, {"epochs": 3}, "has trained 3 epochs"),
    ],
)
def test_a_resume_that_cannot_work_is_refused_at_submission(bench, model, spec, words):
    first = bench.job_id(bench.train(MODEL, DATA, epochs=3, **ADAM))

    with pytest.raises(InvalidSpec, match=words):
        bench.check(model, DATA, resume_from=first, **spec)


def test_a_resume_that_would_change_what_the_weights_mean_is_refused(bench):
    model, data = models.mlp((3, 2)), models.classification(features=3, classes=2)
    table = dict(zip("abc", data["X"].T, strict=True)) | {"target": np.array(["no", "yes"])[data["target"]]}
    spec = {"classes": ["yes", "no"], "validation": {"fraction": 0.3}, **ADAM}
    spec["resume_from"] = bench.job_id(bench.train(model, table, epochs=1, **spec))

    assert bench.train(model, table, **spec).result.improved
    for change, words in [
        ({"inputs": {"X": ["c", "b", "a"]}}, "fed 'X' with 'a', 'b', 'c'"),
        ({"classes": None}, "had the classes 'yes', 'no'"),
        ({"seed": 1}, "trained on rows that this `validation` would hold out"),
    ]:
        with pytest.raises(InvalidSpec, match=words):
            bench.check(model, table, **spec | change)


def test_a_validation_dataset_never_gets_classes_of_its_own(bench):
    data = models.classification()
    other = bench.dataset_id(data | {"target": data["target"] + 1})

    with pytest.raises(InvalidSpec, match="validation dataset: its labels are 1, 2, 3"):
        bench.check(models.mlp((10, 3)), data, validation={"dataset_id": other})


def test_a_watched_metric_that_the_rows_cannot_define_is_refused(bench):
    data = DATA | {"target": np.arange(100) < 2}

    with pytest.raises(InvalidSpec, match="'auc' is not defined"):
        bench.check(models.mlp(ending="Sigmoid"), data, validation={"fraction": 0.05}, early_stopping={"metric": "auc"})
