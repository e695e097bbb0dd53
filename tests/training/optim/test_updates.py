"""Schedules, groups, clipping, accumulation, precision and sparse tables, against plain torch."""

import numpy as np
import pytest
import torch
from onnx import helper
from torch.nn import functional as F
from torch.optim import lr_scheduler

from onnxfit.errors import InvalidSpec
from tests import models
from tests.models import model_of, node, random, value
from tests.training import plain_torch

IN_ORDER = {"epochs": 3, "shuffle": False}
SGD = {"kind": "sgd", "learning_rate": 0.05}
MODEL, DATA = models.mlp(), models.regression()


def sgd(weights):
    return torch.optim.SGD(weights.values(), 0.05)


def torch_rates(scheduler, count, losses=None):
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], 0.05)
    made, rates = scheduler(optimizer), []
    for at in range(count):
        rates.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        made.step(*([losses[at]] if losses else []))
    return rates


@pytest.mark.parametrize(
    ("schedule", "scheduler"),
    [
        ({"kind": "step", "step_size": 2, "gamma": 0.5}, lambda each: lr_scheduler.StepLR(each, 2, 0.5)),
        ({"kind": "exponential", "gamma": 0.8}, lambda each: lr_scheduler.ExponentialLR(each, 0.8)),
    ],
)
def test_schedules_that_advance_each_epoch(bench, schedule, scheduler):
    job = bench.train(MODEL, DATA, optimizer=SGD, schedule=schedule, epochs=5)

    np.testing.assert_allclose(job.step_curves["learning_rate"], np.repeat(torch_rates(scheduler, 5), 4))


@pytest.mark.parametrize(
    ("schedule", "scheduler"),
    [
        ({"kind": "cosine"}, lambda each: lr_scheduler.CosineAnnealingLR(each, 16)),
        ({"kind": "linear", "end_factor": 0.1}, lambda each: lr_scheduler.LinearLR(each, 1, 0.1, 16)),
    ],
)
def test_schedules_that_advance_each_step_after_a_warm_up(bench, mode, schedule, scheduler):
    def set_rate(optimizers, _, step):
        optimizers[0].param_groups[0]["lr"] = rates[step]

    rates = [0.0125, 0.025, 0.0375, 0.05, *torch_rates(scheduler, 16)]
    schedule = schedule | {"warmup_steps": 4}
    job = bench.train(MODEL, DATA, optimizer=SGD, schedule=schedule, epochs=5, shuffle=False, compile=mode)

    np.testing.assert_allclose(job.step_curves["learning_rate"], rates)
    plain_torch.assert_same(job, *plain_torch.train(MODEL, DATA, plain_torch.mse, sgd, epochs=5, before_step=set_rate))


def test_plateau_follows_the_validation_loss(bench):
    validation = {"dataset_id": bench.dataset_id(DATA | {"target": -DATA["target"]})}
    job = bench.train(
        MODEL, DATA, optimizer=SGD, schedule={"kind": "plateau", "patience": 1, "factor": 0.5}, validation=validation
    )

    wanted = torch_rates(
        lambda each: lr_scheduler.ReduceLROnPlateau(each, factor=0.5, patience=1), 10, job.curves["validation/loss"]
    )
    np.testing.assert_allclose(job.curves["learning_rate"], wanted)
    assert wanted[-1] < 0.01


def test_each_weight_follows_the_first_group_that_matches_it(bench, mode):
    def optimizers(w):
        rest = [w["W0"], w["W1"]]
        return [
            torch.optim.SGD(rest, 0.05),
            torch.optim.Adam([w["W2"], w["b2"]], 0.01),
            torch.optim.SGD([w["b0"], w["b1"]], 0.05),
        ]

    def set_rate(made, epoch, _):
        made[2].param_groups[0]["lr"] = 0.05 * 0.5 ** (epoch - 1)

    def penalty(w):
        return 0.1 * (w["b0"].square().sum() + w["b1"].square().sum())

    groups = [
        {"match": ["layers.2.*"], "optimizer": {"kind": "adam", "learning_rate": 0.01}},
        {"match": ["b?"], "schedule": {"kind": "exponential", "gamma": 0.5}, "penalty": {"l2": 0.1}},
    ]
    job = bench.train(MODEL, DATA, optimizer=SGD, groups=groups, compile=mode, **IN_ORDER)

    wanted = plain_torch.train(MODEL, DATA, plain_torch.mse, optimizers, penalty=penalty, before_step=set_rate)
    plain_torch.assert_same(job, *wanted)
    assert job.curves["learning_rate/1"] == [0.05, 0.025, 0.0125]


def test_clipping_is_torch_s(bench, mode):
    def clip(made, *_):
        torch.nn.utils.clip_grad_value_(made[0].param_groups[0]["params"], 0.2)
        torch.nn.utils.clip_grad_norm_(made[0].param_groups[0]["params"], 0.5)

    job = bench.train(MODEL, DATA, optimizer=SGD, clip_value=0.2, clip_norm=0.5, compile=mode, **IN_ORDER)

    plain_torch.assert_same(job, *plain_torch.train(MODEL, DATA, plain_torch.mse, sgd, before_step=clip))


def test_accumulated_batches_equal_one_large_batch_even_with_ignored_labels(bench, mode):
    model, data = models.mlp((10, 6, 3)), models.classification(100)
    data["target"][5:24] = -100
    spec = {"optimizer": SGD, "penalty": {"l2": 0.01}, **IN_ORDER}
    job = bench.train(model, data, batch_size=12, accumulation=3, compile=mode, **spec)

    def penalty(weights):
        return 0.01 * sum(each.square().sum() for each in weights.values())

    plain_torch.assert_same(
        job, plain_torch.train(model, data, plain_torch.cross_entropy, sgd, batch_size=36, penalty=penalty)[0]
    )
    large = bench.train(model, data, batch_size=36, **spec)
    np.testing.assert_allclose(job.curves["train/loss"], large.curves["train/loss"], rtol=1e-5)
    assert job.result.after.loss == pytest.approx(large.result.after.loss, rel=1e-5)


@pytest.mark.parametrize(("precision", "tolerance"), [("bf16", 1e-2), ("fp16", 2e-3)])
def test_mixed_precision_comes_near_full_precision(bench, mode, precision, tolerance):
    spec = {"optimizer": SGD, "precision": precision, "compile": mode, **IN_ORDER}
    job = bench.train(MODEL, DATA, **spec)

    wanted, _ = plain_torch.train(MODEL, DATA, plain_torch.mse, sgd)
    plain_torch.assert_same(job, wanted, tolerance=tolerance)
    assert np.abs(models.initializers(job.model)["W0"] - wanted["W0"]).max() > 2e-6


def test_an_fp16_step_that_overflows_changes_nothing_and_lowers_the_scale(bench, mode):
    data = DATA | {"target": DATA["target"] * np.repeat([[1], [3000]], 50, axis=0)}
    spec = {"optimizer": {"kind": "sgd", "learning_rate": 1e-5}, "precision": "fp16", "compile": mode}
    job = bench.train(MODEL, data, batch_size=50, epochs=16, shuffle=False, **spec)

    first, second, *_, last = job.step_curves["train/loss"][1::2]
    assert first == pytest.approx(second, rel=1e-6)
    assert last < 0.9999 * first


def test_fp16_starts_from_a_scale_that_suits_the_loss(bench):
    data = DATA | {"target": 3e5 * DATA["target"]}
    spec = {"optimizer": {"learning_rate": 0.01}, "max_steps": 2, "shuffle": False}
    wanted = models.initializers(bench.train(MODEL, data, **spec).model)

    plain_torch.assert_same(bench.train(MODEL, data, precision="fp16", **spec), {"W2": wanted["W2"]}, tolerance=1e-3)


def looked_up(index=np.int64, dtype=np.float32, batch="N"):
    """Two lookups in one table, so that indices repeat within and between them."""
    kinds = [helper.np_dtype_to_tensor_dtype(np.dtype(each)) for each in (index, dtype)]
    nodes = [node("Gather", ["table", name], [f"{name}_rows"]) for name in "ab"]
    nodes.append(node("Add", ["a_rows", "b_rows"], ["Y"]))
    inputs, outputs = [value(name, [batch], kinds[0]) for name in "ab"], [value("Y", [batch, 4], kinds[1])]
    ids = np.random.default_rng(0).integers(0, 20, size=(2, 70)).astype(index)
    data = {"a": ids[0], "b": ids[1], "target": random(1, 70, 4, dtype=dtype)}
    return model_of(nodes, inputs, outputs, {"table": random(0, 50, 4, dtype=dtype)}), data


def table_loss(sparse):
    def loss(w, batch):
        return F.mse_loss(sum(F.embedding(batch[name], w["table"], sparse=sparse) for name in "ab"), batch["target"])

    return loss


@pytest.mark.parametrize(
    ("index", "dtype", "tolerance"),
    [(np.int64, np.float32, 2e-5), (np.int32, np.float64, 1e-12), (np.int32, np.float16, 1e-3)],
)
def test_sparse_adagrad_equals_dense_and_leaves_other_rows_alone(bench, mode, index, dtype, tolerance):
    model, data = looked_up(index, dtype)
    options = {"initial_accumulator_value": 0.1, "eps": 0}
    job = bench.train(
        model, data, optimizer={"kind": "adagrad", "learning_rate": 0.5, **options}, compile=mode, **IN_ORDER
    )

    wanted, _ = plain_torch.train(
        model, data, table_loss(False), lambda w: torch.optim.Adagrad(w.values(), 0.5, **options)
    )
    plain_torch.assert_same(job, wanted, tolerance=tolerance)
    assert job.spec.optimizer.sparse
    assert (
        models.initializers(job.model)["table"][20:45].tobytes() == models.initializers(model)["table"][20:45].tobytes()
    )


@pytest.mark.parametrize("sparse", [True, False])
def test_adagrad_that_leaves_its_accumulator_is_plain_descent(bench, mode, sparse):
    model, data = looked_up()
    options = {"learning_rate": 0.1, "initial_accumulator_value": 4, "eps": 0, "update_slots": False, "sparse": sparse}
    job = bench.train(model, data, optimizer={"kind": "adagrad", **options}, compile=mode, **IN_ORDER)

    plain_torch.assert_same(job, *plain_torch.train(model, data, table_loss(False), sgd))


def test_sparse_adam_is_torch_s_and_only_on_request(bench, mode):
    model, data = looked_up()
    optimizer = {"kind": "adam", "learning_rate": 0.05, "eps": 1e-3}
    job = bench.train(model, data, optimizer=optimizer | {"sparse": True}, batch_size=8, compile=mode, **IN_ORDER)

    wanted = plain_torch.train(
        model, data, table_loss(True), lambda w: torch.optim.SparseAdam(list(w.values()), 0.05, eps=1e-3), batch_size=8
    )
    plain_torch.assert_same(job, *wanted)
    assert bench.check(model, data, optimizer=optimizer).spec.optimizer.sparse is False


def test_sparse_tables_work_with_clipping_accumulation_and_a_fixed_batch(bench, mode):
    def clip(made, *_):
        torch.nn.utils.clip_grad_norm_(made[0].param_groups[0]["params"], 0.05)

    model, data = looked_up(batch=1)
    job = bench.train(
        model, data, optimizer=SGD, clip_norm=0.05, batch_size=16, accumulation=2, compile=mode, **IN_ORDER
    )

    assert (job.spec.optimizer.sparse, job.warnings.keys()) == (True, {"not_validated", "no_better_than_constant"})
    plain_torch.assert_same(job, *plain_torch.train(model, data, table_loss(False), sgd, before_step=clip))


@pytest.mark.parametrize(
    ("spec", "words"),
    [
        ({"optimizer": SGD | {"sparse": True}, "penalty": {"l2": 0.1}}, "cannot apply a `penalty`"),
        ({"groups": [{"match": ["*"]}, {"match": ["table"]}]}, r"`groups\[1\]` has no weights"),
        ({"groups": [{"match": ["nothing"]}]}, r"'nothing' in `groups\[0\].match`"),
    ],
)
def test_what_cannot_work_is_refused(bench, spec, words):
    with pytest.raises(InvalidSpec, match=words):
        bench.check(*looked_up(), **spec)


def test_sparse_needs_a_table(bench):
    with pytest.raises(InvalidSpec, match="`sparse` needs a trained table"):
        bench.check(MODEL, DATA, optimizer=SGD | {"sparse": True})
