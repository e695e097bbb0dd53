"""Which scores of two jobs may be held against each other."""

import pytest

from onnxfit.schemas.descriptions import Scores
from onnxfit.schemas.resources import Result
from onnxfit.store.jobs import comparison, queue

LABELS = {"kind": "cross_entropy", "target": "y", "name": "label", "classes": ["a", "b"]}
USUAL = {"inputs": {"X": ["p", "q"]}, "losses": [LABELS], "validation": {"fraction": 0.2}}
FOLDS, IN_TIME = {"validation": {"folds": 4}}, {"validation": {"fraction": 0.2, "by_time": True}}


def loss(**options):
    return {"losses": [LABELS | options]}


def succeeded(bench, scores, data=b"data", **spec):
    id = bench.submit(dataset_id=bench.dataset(data), **USUAL | spec)
    split = bench.job(id).spec.split
    measured_on = "train" if not split else "cross_validation" if split.folds or split.refit else "validation"
    result = Result(
        before=None, after=Scores(**scores), measured_on=measured_on, improved=True, trained_weights=[], model_id="m"
    )
    bench.do(queue.succeed, bench.claim(), result)
    return id


# The two jobs' specs, then what keeps their losses apart, and what their accuracies.
CASES = [
    ({}, {"optimizer": {"learning_rate": 1}, "batch_size": 7, "penalty": {"l2": 1}}, "", ""),
    ({}, loss(output="other", name="other", classes=["b", "a"], class_weights=[1, 1]), "", ""),
    ({}, {"validation": {"fraction": 0.2, "every_epochs": 3, "refit": True}}, "", ""),
    (loss(class_weights=[1, 3]), loss(class_weights=[3, 1], classes=["b", "a"]), "", ""),
    (loss(classes=None), loss(classes=[0, 1]), "", ""),
    (FOLDS, {"validation": {"folds": 5}, "seed": 1, "inputs": {"X": "p"}}, "", ""),
    (IN_TIME, IN_TIME | {"seed": 1}, "", ""),
    ({"validation": None}, {"validation": None, "seed": 1}, "", ""),
    ({}, loss(kind="binary_cross_entropy"), "losses", ""),
    ({}, loss(label_smoothing=0.1), "losses", ""),
    ({}, loss(weight=2), "losses", ""),
    (loss(reduction="sum"), loss(reduction="sum") | {"batch_size": 7}, "losses", ""),
    ({}, loss(class_weights=[1, 3]), "class_weights", ""),
    ({}, {"sample_weight": "w"}, "sample_weights", ""),
    (FOLDS, FOLDS | loss(target="z"), "targets", "targets"),
    ({}, loss(classes=["a", "b", "c"]), "targets", "targets"),
    ({}, {"data": b"other"}, "rows", "rows"),
    ({}, {"seed": 1}, "rows", "rows"),
    ({}, {"validation": {"fraction": 0.3}}, "rows", "rows"),
    ({}, {"inputs": {"X": "p"}}, "rows", "rows"),
    ({}, IN_TIME, "rows", "rows"),
    (FOLDS, {"validation": None}, "rows", "rows"),
    (FOLDS | {"missing": "drop"}, FOLDS | {"missing": "drop", "inputs": {"X": "p"}}, "rows", "rows"),
]


def test_a_best_is_named_only_where_nothing_but_the_model_differs(bench):
    for first, second, *causes in CASES:
        worse = succeeded(bench, {"loss": 2, "accuracy": 0.5}, **first)
        better = succeeded(bench, {"loss": 1, "accuracy": 0.9}, **second)

        scores = bench.do(comparison.compare, [worse, better]).scores

        for name, cause in zip(("loss", "accuracy"), causes, strict=True):
            found = [each.code for each in scores[name].differences], [g.best_job_ids for g in scores[name].groups]
            expected = ([f"different_{cause}"], [[], []]) if cause else ([], [[better]])
            assert found == expected, (name, first, second)


def test_jobs_that_can_be_compared_have_a_best_among_themselves(bench):
    ids = [succeeded(bench, {"loss": value}, seed=seed) for value, seed in ((3, 0), (1, 1), (2, 0), (1, 1), (None, 0))]
    queued = bench.submit()

    found = bench.do(comparison.compare, [*ids, "job_gone", queued, ids[0]])

    groups = [(each.job_ids, each.best_job_ids) for each in found.scores["loss"].groups]
    assert groups == [([ids[0], ids[2]], [ids[2]]), ([ids[1], ids[3]], [])]
    assert ([job.id for job in found.jobs], found.missing) == ([*ids, queued], ["job_gone"])


def test_score_of_one_loss_among_several_goes_by_that_loss(bench):
    def job(value, price):
        names = ("loss", "loss/label", "loss/price", "mae", "mae/price", "accuracy", "accuracy/label")
        return succeeded(bench, dict.fromkeys(names, value), losses=[LABELS, {"name": "price"} | price])

    ids = job(1, {"kind": "mse", "target": "euros"}), job(2, {"kind": "mse", "target": "cents"})

    scores = bench.do(comparison.compare, ids).scores
    assert {name for name in scores if not scores[name].differences} == {"loss/label", "accuracy", "accuracy/label"}


@pytest.mark.parametrize("name", ["loss", "loss/a", "mae", "rmse/a", "perplexity", "accuracy", "f1", "auc", "r2"])
def test_better_means_what_it_does_in_training(name):
    from onnxfit.planning import metrics, plan  # they import torch, which the store must do without

    winner = "low" if metrics.gain(name, before=2, after=1) > 0 else "high"
    assert comparison._contest(name, {"low": 1, "high": 2}).best_job_ids == [winner]
    assert comparison._MOST_TRAINING_ROWS_MEASURED == plan.MOST_TRAINING_ROWS_MEASURED
