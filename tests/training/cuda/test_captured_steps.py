"""Each test runs on a stand-in for CUDA in `make test`, and on a GPU in `make test-gpu`."""

import itertools

import numpy as np
import pytest
import torch

from onnxfit.training import loop
from onnxfit.training.compiling.compilation import Compilation
from onnxfit.training.cuda import updates
from onnxfit.training.cuda.graphs import rounded_length
from onnxfit.training.execution.compile_policy import CompilePolicy, CompileState
from onnxfit.training.execution.engine import Engine
from onnxfit.training.step.step import NotCompilable
from tests import models
from tests.training import plain_torch
from tests.training.cuda import samples
from tests.training.cuda.samples import weights_of

ADAM = {"kind": "adam", "learning_rate": 0.01}
SPEC = {"optimizer": ADAM, "epochs": 3, "batch_size": 16, "schedule": {"kind": "cosine"}}


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (torch.optim.SGD, {}),
        (torch.optim.SGD, {"momentum": 0.9, "nesterov": True, "weight_decay": 0.1}),
        (torch.optim.SGD, {"momentum": 0.9, "dampening": 0.5}),
        (torch.optim.Adam, {"betas": (0.7, 0.9), "eps": 1e-3, "weight_decay": 0.1}),
        (torch.optim.AdamW, {"amsgrad": True, "betas": (0.9, 0.5), "weight_decay": 0.5}),
        (torch.optim.RMSprop, {"alpha": 0.9, "momentum": 0.5, "centered": True}),
        (torch.optim.Adagrad, {"lr_decay": 0.1, "initial_accumulator_value": 0.1}),
    ],
)
def test_replayed_steps_follow_torch_as_the_rate_changes(device, monkeypatch, kind, options):
    def set_rate(optimizers, epoch, _):
        optimizers[0].param_groups[0]["lr"] = 0.01 / epoch

    monkeypatch.setattr(updates, "_MOST_JOINED", 50)  # so that some weights are joined, and others not
    model, data = models.mlp(), models.regression()
    optimizer = {"kind": kind.__name__.lower(), "learning_rate": 0.01, **options}
    schedule = {"kind": "inverse_scaling", "power": 1}
    job = device.train(model, data, optimizer=optimizer, schedule=schedule, epochs=3, shuffle=False)

    made = lambda weights: kind(weights.values(), 0.01, **options)  # noqa: E731
    plain_torch.assert_same(job, *plain_torch.train(model, data, plain_torch.mse, made, before_step=set_rate))
    assert (device.seen["graphs"], device.seen["replays"]) == (1, 7)  # two warm-ups, and three short batches
    assert "not_captured" not in job.warnings


@pytest.mark.parametrize(
    "spec",
    [
        {"optimizer": {"kind": "adagrad", "learning_rate": 0.1, "sparse": True}},
        {"optimizer": ADAM | {"sparse": True}, "clip_norm": 0.1, "accumulation": 2},
        {"penalty": {"l1": 1e-3, "l2": 1e-2, "mode": "decay"}},
        {"groups": [{"match": ["W"], "optimizer": {"kind": "sgd", "learning_rate": 0.2}}], "penalty": {"l2": 0.01}},
    ],
)
def test_tables_groups_and_penalties_train_as_on_the_cpu(device, spec):
    model, data = samples.looked_up()
    wanted = device.train_on_cpu(model, data, **SPEC | spec)
    job = device.train(model, data, **SPEC | spec)

    plain_torch.assert_same(job, weights_of(wanted), wanted.curves["train/loss"])
    assert device.seen["replays"]


def test_a_failed_capture_changes_no_byte_and_says_why(device, monkeypatch):
    def fail(*_):
        raise RuntimeError("it is not permitted")

    captured = device.train(*samples.noisy(), **SPEC)
    assert device.seen["replays"]
    monkeypatch.setattr(device.recorder, "capture", fail)
    uncaptured = device.train(*samples.noisy(), **SPEC)

    assert weights_of(captured).keys() >= {"mean", "variance"}
    np.testing.assert_equal(weights_of(uncaptured), weights_of(captured))
    assert uncaptured.step_curves == captured.step_curves
    assert "it is not permitted" in uncaptured.warnings["not_captured"]


@pytest.mark.parametrize(("objections", "is_captured"), [(2, True), (3, False)])
def test_a_step_that_goes_on_waiting_for_the_host_is_not_captured(device, monkeypatch, objections, is_captured):
    left = ["it waits"] * objections
    monkeypatch.setattr(device.recorder, "warm_up", lambda _, work: work() or (left.pop() if left else None))
    job = device.train(*samples.noisy(), **SPEC)

    assert bool(device.seen["graphs"]) == is_captured == ("not_captured" not in job.warnings)


def test_a_model_that_takes_strings_is_not_captured(device):
    wanted = device.train_on_cpu(*samples.taking_strings(), **SPEC)
    job = device.train(*samples.taking_strings(), **SPEC)

    plain_torch.assert_same(job, weights_of(wanted), wanted.curves["train/loss"])
    assert not device.seen["graphs"]
    assert "takes text" in job.warnings["not_captured"]


def test_a_stopped_job_goes_on_to_the_same_bytes(device, mode):
    model, data = samples.noisy(500)
    spec = SPEC | {"compile": mode, "epochs": 2}
    undisturbed = device.train(model, data, **spec)
    assert device.seen["replays"] == 60
    job = device.train(model, data, stop_at=1, **spec)
    assert job.result is None
    job.stop_at = None
    device.bench.attempt(job)

    assert job.path.read_bytes() == undisturbed.path.read_bytes()
    assert job.step_curves == undisturbed.step_curves


def test_a_job_goes_on_from_the_checkpoint_of_one_on_the_cpu(device):
    model, data = models.mlp(), models.regression()
    spec = {"optimizer": ADAM, "shuffle": False}
    first = device.train_on_cpu(model, data, epochs=1, **spec)
    job = device.train(model, data, epochs=3, resume_from=device.bench.job_id(first), **spec)

    wanted, _ = plain_torch.train(model, data, plain_torch.mse, lambda each: torch.optim.Adam(each.values(), 0.01))
    plain_torch.assert_same(job, wanted)


def test_compiled_and_uncompiled_steps_agree(device, mode):
    model, data = samples.looked_up()
    spec = SPEC | {"optimizer": ADAM | {"sparse": True}}
    wanted = device.train_on_cpu(model, data, **spec)
    job = device.train(model, data, compile=mode, **spec)

    plain_torch.assert_same(job, weights_of(wanted), wanted.curves["train/loss"])
    assert (job.progress.compiled, device.seen["replays"]) == (mode == "on", 16)


def test_a_job_may_change_to_the_compiled_step_and_back(device, mode, monkeypatch):
    run, runs = CompilePolicy.run, itertools.count()

    def changing(policy, *arguments):
        if (at := next(runs)) == 2:
            policy.prepare(lambda: False)
        elif at == 4:
            policy.enter(CompileState.EAGER)
        return run(policy, *arguments)

    model, data = models.mlp(), models.regression(96)
    wanted = device.train_on_cpu(model, data, **SPEC | {"epochs": 6})
    monkeypatch.setattr(CompilePolicy, "run", changing)
    monkeypatch.setattr(Engine, "prepare", lambda *_: None)
    monkeypatch.setattr(loop, "_RUN_SECONDS", 100)
    job = device.train(model, data, compile=mode, **SPEC | {"epochs": 6})

    plain_torch.assert_same(job, weights_of(wanted), wanted.curves["train/loss"])
    assert device.seen["graphs"] == (3 if mode == "on" else 1)


def test_each_replay_draws_anew(device):
    model, data = samples.noisy(16)
    job = device.train(model, data, optimizer={"kind": "sgd", "learning_rate": 0}, epochs=8, shuffle=False)

    assert device.seen["replays"] == 6
    assert len(set(job.step_curves["train/loss"])) == 8


def test_padded_text_has_a_graph_for_each_of_a_few_lengths(device):
    model, data = samples.padded(np.tile(np.repeat([3, 35, 20, 45], 4), 3))
    spec = SPEC | {"batch_size": 4, "shuffle": False}
    wanted = device.train_on_cpu(model, data, **spec)
    job = device.train(model, data, **spec)

    plain_torch.assert_same(job, weights_of(wanted), wanted.curves["train/loss"])
    assert device.seen["graphs"] == 3
    lengths = {length: rounded_length(length) for length in range(1, 513)}
    assert all(length <= rounded <= max(1.5 * length, length + 7) for length, rounded in lengths.items())
    assert len(set(lengths.values())) == 12


@pytest.mark.parametrize("kind", ["adamw", "rmsprop"])
def test_a_step_that_overflows_in_fp16_changes_no_weight(device, kind):
    model, data = models.mlp((10, 1)), models.regression(64)
    data["target"][48:] = 1e9
    spec = {"optimizer": {"kind": kind, "learning_rate": 0.01}, "precision": "fp16", "batch_size": 16, "shuffle": False}
    before, after = (device.train(model, data, max_steps=steps, **spec) for steps in (3, 4))

    assert device.seen["replays"] == 2
    np.testing.assert_equal(weights_of(after), weights_of(before))
    assert not np.array_equal(weights_of(before)["W0"], models.initializers(model)["W0"])


def test_a_compiler_that_ends_with_a_stopped_job_leaves_no_warning(device, monkeypatch):
    def terminated(_):
        device.bench.job.stop_requested = lambda: True  # a service manager sends SIGTERM to every process
        raise NotCompilable("torch's compiler failed: status -15")

    monkeypatch.setattr(Compilation, "load", terminated)
    job = device.train(models.mlp(), models.regression(), compile="on", **SPEC)

    assert job.result is None
    assert "not_compiled" not in job.warnings


def test_a_compiled_step_that_cannot_be_loaded_leaves_the_job_to_the_eager_one(device, monkeypatch):
    def load(_):
        raise OSError("wrong strides")

    monkeypatch.setattr(Compilation, "load", load)
    eager, job = (device.train(models.mlp(), models.regression(), compile=mode, **SPEC) for mode in ("off", "on"))

    assert "wrong strides" in job.warnings["not_compiled"]
    assert not job.progress.compiled
    np.testing.assert_equal(weights_of(job), weights_of(eager))
