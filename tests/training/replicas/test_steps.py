"""Real replicas take the steps that one process does, decide together, and go on from checkpoints."""

import numpy as np
import pytest
import torch
from onnx import TensorProto, helper

from onnxfit.errors import InvalidSpec, TrainingFailed
from tests import jobs, models
from tests.launchers.spawning_task import SpawnReplicas
from tests.training import plain_torch
from tests.training.cuda.samples import looked_up, noisy, padded, taking_strings
from tests.training.replicas import samples

pytestmark = pytest.mark.usefixtures("forking")

SGD = {"kind": "sgd", "learning_rate": 0.05}
ADAM = {"kind": "adam", "learning_rate": 0.01}
SPEC = {"optimizer": SGD, "epochs": 3, "batch_size": 16}
OWN_LOSS = {"kind": "output", "output": "loss"}
CASES = {
    "a last batch with fewer rows than replicas": ((models.mlp(), models.regression(65)), {"optimizer": ADAM}),
    "batches with fewer rows than replicas": ((models.mlp(), models.regression(9)), {"batch_size": 2}),
    "sample weights": (samples.weighted(), {"sample_weight": "w", "shuffle": False, "optimizer": ADAM}),
    "ignored labels": (samples.tagged(), {"shuffle": False, "losses": [{"class_weights": [1, 2, 3]}]}),
    "a sparse table": (looked_up(65), {"optimizer": {"kind": "adagrad", "learning_rate": 0.1}, "clip_norm": 0.3}),
    "a lazily updated table": (looked_up(65), {"optimizer": ADAM | {"sparse": True}, "accumulation": 2}),
    "batch statistics": (samples.normalised(67), {}),
    "batch statistics of one row": (samples.normalised(65), {"accumulation": 3}),
    "a fixed batch size": (samples.normalised(64 + 4, declared=4), {}),
    "clipping and accumulation": (
        (models.mlp(), models.regression(65)),
        {"clip_norm": 0.5, "clip_value": 0.2, "accumulation": 2, "penalty": {"l1": 0.01, "l2": 0.02}},
    ),
    "a summed loss": ((models.mlp(), models.regression(65)), {"losses": [{"reduction": "sum", "weight": 0.05}]}),
    "a sum in the graph": (samples.with_its_own_loss("ReduceSum"), {"losses": [OWN_LOSS | {"weight": 0.05}]}),
    "a mean in the graph": (samples.with_its_own_loss("ReduceMean"), {"losses": [OWN_LOSS | {"reduction": "sum"}]}),
    "a sum that is zero on the first rows": (samples.with_a_hinge(0.5), {"losses": [OWN_LOSS | {"weight": 0.05}]}),
    "branches": (samples.branching_by_row(), {"batch_size": 4, "optimizer": ADAM}),
    "padding": (padded(np.arange(65) % 20 + 1), {}),
    "strings": (taking_strings(), {}),
    "an absent class": ((models.mlp((10, 8, 4)), models.classification(65)), {"optimizer": ADAM}),
    "pulls towards the start": ((models.mlp(), models.regression(65)), {"preserve": {"weights": 0.1, "outputs": 0.5}}),
    "folds": ((models.mlp(), models.regression(65)), {"validation": {"folds": 2}, "keep_best": True, "back_off": True}),
    "the automatic rate, from scratch": (
        (models.mlp(), models.regression(65)),
        {"optimizer": {"kind": "sgd"}, "epochs": 20, "init": "glorot", "validation": {"fraction": 0.2}},
    ),
}


def assert_close(job, alone, tolerance=2e-5):
    plain_torch.assert_same(job, models.initializers(alone.model), tolerance=tolerance)
    for ours, theirs in ((job.curves, alone.curves), (job.step_curves, alone.step_curves)):
        assert ours.keys() == theirs.keys()
        for name, values in theirs.items():
            np.testing.assert_allclose(ours[name], values, rtol=1e-4, atol=tolerance, err_msg=name)


@pytest.mark.parametrize("case", CASES)
def test_three_replicas_take_the_steps_of_one(bench, case):
    (model, data), spec = CASES[case]

    alone, job = (bench.train(model, data, replicas=count, **SPEC | spec) for count in (1, 3))

    assert_close(job, alone)
    assert job.result.after.loss == pytest.approx(alone.result.after.loss, rel=1e-3)
    assert job.warnings.keys() - alone.warnings.keys() == ({"replicas_idle"} if "batches with" in case else set())


def test_two_replicas_end_where_plain_torch_does_and_share_the_rows(bench):
    model, data = models.mlp(), models.regression(101)

    job = bench.train(model, data, replicas=2, optimizer=SGD, epochs=3, shuffle=False)

    wanted = plain_torch.train(model, data, plain_torch.mse, lambda weights: torch.optim.SGD(weights.values(), 0.05))
    plain_torch.assert_same(job, *wanted)
    assert [(each.rank, each.device, each.rows) for each in job.ranks] == [(0, "cpu", 3 * 51), (1, "cpu", 3 * 50)]


@pytest.mark.parametrize("case", ["batch statistics of one row", "ignored labels"])
@pytest.mark.slow
def test_compiled_replicas_take_the_steps_of_one(bench, case):
    (model, data), spec = CASES[case]
    spec = SPEC | spec | {"optimizer": ADAM, "accumulation": 1}

    alone, job = bench.train(model, data, **spec), bench.train(model, data, replicas=2, compile="on", **spec)

    assert job.progress.compiled, job.warnings
    assert_close(job, alone, tolerance=1e-4)


@pytest.mark.slow
def test_replicas_that_are_spawned_as_for_gpus_end_like_forked_ones(bench, monkeypatch):
    model, data = models.mlp(), models.regression(65)
    forked = bench.train(model, data, replicas=2, **SPEC)

    monkeypatch.setattr(jobs, "Replicate", SpawnReplicas)

    assert bench.train(model, data, replicas=2, **SPEC).path.read_bytes() == forked.path.read_bytes()


def test_replicas_with_a_sparse_table_say_why_they_run_eagerly(bench):
    job = bench.train(*looked_up(), replicas=2, compile="on", **SPEC)

    assert "sparse table" in job.warnings["not_compiled"]


def test_replicas_in_half_precision_agree_on_the_loss_scale(bench):
    model, data = models.mlp(), models.regression(65)
    data["target"][-1] = 300  # so that only one replica's gradients overflow

    alone, job = (bench.train(model, data, replicas=n, precision="fp16", clip_norm=1, **SPEC) for n in (1, 2))

    plain_torch.assert_same(job, models.initializers(alone.model), tolerance=5e-3)


def test_a_loss_that_needs_the_whole_batch_is_warned_of_at_submission(bench):
    checked = bench.check(*samples.with_its_own_loss("ReduceMax"), replicas=2, losses=[OWN_LOSS])

    assert "replicas_differ" in [each.code for each in checked.warnings]


@pytest.mark.parametrize("reduce", ["ReduceSum", "ReduceMean"])
def test_noise_does_not_hide_whether_a_loss_is_a_sum_or_a_mean(bench, reduce):
    model, data = samples.with_its_own_loss(reduce, noise=20)
    spec = {"losses": [OWN_LOSS], "batch_size": 35, "epochs": 20, "optimizer": SGD | {"learning_rate": 1e-9}}

    alone, job = (bench.train(model, data, replicas=count, **spec) for count in (1, 2))

    assert np.mean(job.curves["train/loss"]) == pytest.approx(np.mean(alone.curves["train/loss"]), rel=0.2)


def test_a_loss_that_is_always_zero_is_refused_at_submission(bench):
    with pytest.raises(InvalidSpec, match="a sum or a mean"):
        bench.check(*samples.with_a_hinge(2), replicas=2, losses=[OWN_LOSS])


@pytest.mark.parametrize("place", ["in a branch", "read by one branch"])
def test_statistics_that_replicas_could_not_share_are_refused_at_submission(bench, place):
    model, data = noisy()
    norm = model.graph.node[0]
    before, within = ([], norm) if place == "in a branch" else ([norm], models.node("Abs", ["a"], ["inner"]))
    inner = helper.make_graph([within], "inner", [], [models.value(within.output[0], ["N", 10])])
    other = helper.make_graph([models.node("Neg", ["X"], ["n"])], "other", [], [models.value("n", ["N", 10])])
    nodes = [
        *before,
        models.node("ReduceSum", ["X"], ["sum"], keepdims=0),
        models.node("Cast", ["sum"], ["which"], to=TensorProto.BOOL),
        models.node("If", ["which"], ["b"], then_branch=inner, else_branch=other),
        model.graph.node[-1],
    ]
    model = models.model_of(nodes, {"X": ["N", 10]}, {"Y": ["N", 1]}, models.initializers(model))

    with pytest.raises(InvalidSpec, match="`batch_norm` to `fixed`"):
        bench.check(model, data, replicas=2)
    assert bench.check(model, data, replicas=2, batch_norm="fixed").spec.replicas == 2


def test_replicas_stop_early_together(bench):
    model, data = models.mlp(), models.regression(60) | {"target": models.random(0, 60, 1)}
    spec = SPEC | {"optimizer": ADAM, "epochs": 100, "validation": {"fraction": 0.3}, "early_stopping": {"patience": 2}}

    alone, job = (bench.train(model, data, replicas=count, **spec) for count in (1, 2))

    assert job.progress.epoch == alone.progress.epoch < 100
    assert job.result.best_epoch == alone.result.best_epoch
    assert_close(job, alone)


def test_replicas_diverge_together_and_keep_their_curves(bench):
    curves = []
    for count in (1, 3):
        with pytest.raises(TrainingFailed, match="stopped being finite") as failure:
            bench.train(models.mlp(), models.regression(), replicas=count, optimizer=SGD | {"learning_rate": 1e6})
        curves.append((failure.value.detail, len(bench.job.step_curves["train/loss"])))

    assert curves[0] == curves[1]


def test_a_fault_in_one_replica_s_rows_is_the_job_s_error(bench):
    model, data = looked_up(200)
    model.graph.node.insert(0, models.node("Mul", ["ids", "ids"], ["squares"]))  # so that no check of the data sees it
    model.graph.node[1].input[1] = "squares"
    data["ids"] %= 7
    validation = {"dataset_id": bench.dataset_id({name: each[:20] for name, each in data.items()})}
    data["ids"][127] = 10  # the last row of a batch

    with pytest.raises(TrainingFailed, match="Gather") as failure:
        bench.train(model, data, replicas=2, shuffle=False, optimizer=SGD, validation=validation)

    assert failure.value.code == "model_fails"


def test_replicas_heed_a_stop_within_the_leaders_validation(bench):
    model, data = models.mlp((10, 64, 1)), models.regression(4)
    validation = {"dataset_id": bench.dataset_id(models.regression(6000, seed=1))}
    spec = SPEC | {"replicas": 2, "epochs": 6, "batch_size": 2, "validation": validation}
    calm, job = bench.train(model, data, **spec), bench.train(model, data, stop_at=1, **spec)
    assert job.result is None

    job.stop_at = None
    bench.attempt(job)

    assert (job.path.read_bytes(), job.curves) == (calm.path.read_bytes(), calm.curves)


def test_stopped_replicas_go_on_to_the_same_bytes_with_dropout(bench):
    model, data = noisy(200)
    spec = SPEC | {"replicas": 2, "epochs": 30}
    calm, job = bench.train(model, data, **spec), bench.train(model, data, stop_at=1, **spec)
    assert job.result is None

    job.stop_at = None
    bench.attempt(job)

    assert job.path.read_bytes() == calm.path.read_bytes()
    assert (job.step_curves, job.ranks) == (calm.step_curves, calm.ranks)


@pytest.mark.parametrize(("first", "then"), [(2, 1), (1, 3)])
def test_a_checkpoint_resumes_on_another_number_of_replicas(bench, first, then):
    model, data = samples.normalised()
    spec = SPEC | {"optimizer": ADAM}
    earlier = bench.train(model, data, replicas=first, **spec | {"max_steps": 7})

    job = bench.train(model, data, replicas=then, resume_from=bench.job_id(earlier), **spec)

    plain_torch.assert_same(job, models.initializers(bench.train(model, data, **spec).model), tolerance=1e-4)


def test_small_replicas_are_compiled_unasked_and_keep_in_step(bench):
    model, data = samples.normalised(16 * 50)
    spec = SPEC | {"optimizer": SGD | {"learning_rate": 1e-4}, "epochs": 4}

    alone, job = bench.train(model, data, **spec), bench.train(model, data, replicas=2, compile="auto", **spec)

    assert job.progress.compiled, job.warnings
    plain_torch.assert_same(job, models.initializers(alone.model), tolerance=1e-3)
