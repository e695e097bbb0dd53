"""Rows on the device, and what happens when its memory runs out. On a stand-in for CUDA, and on a GPU."""

import itertools

import numpy as np
import pytest
import torch

from onnxfit.errors import TrainingFailed
from onnxfit.training.cuda import feeding, updates
from onnxfit.training.cuda.memory import batch_does_not_fit, is_out_of_memory
from onnxfit.training.execution import engine
from onnxfit.training.step import step
from tests import models
from tests.data.images import pictures
from tests.training import plain_torch
from tests.training.cuda import samples
from tests.training.cuda.samples import weights_of

SPEC = {"optimizer": {"kind": "adam", "learning_rate": 0.01}, "epochs": 4, "batch_size": 16}
FULL = torch.OutOfMemoryError("CUDA out of memory")


def fail_after(monkeypatch, owner, name, is_due, error=FULL):
    """The call does its work first, as one that fails at its very end."""
    original, calls = getattr(owner, name), itertools.count(1)

    def failing(*arguments):
        result = original(*arguments)
        if is_due(next(calls)):
            raise type(error)(*error.args)
        return result

    monkeypatch.setattr(owner, name, failing)


def test_resident_rows_train_as_streamed_ones(device, monkeypatch):
    model, data = samples.noisy(300)
    resident = device.train(model, data, **SPEC)
    assert device.seen["resident steps"] >= 2 * 19
    monkeypatch.setattr(feeding, "_SHARE_OF_ROOM", 0)
    monkeypatch.setattr(feeding, "_SENT_BYTES", 5000)
    streamed = device.train(model, data, **SPEC)

    assert device.seen["resident steps"] == 0
    assert device.seen["rows sent"] < 1.3 * 4 * 300  # what was sent ahead is used
    assert streamed.path.read_bytes() == resident.path.read_bytes()


def test_batches_of_no_weight_are_skipped_and_validation_rows_left_out(device):
    model, data = models.mlp(), models.regression(200)
    data["weight"] = np.float32(np.arange(200) % 100 < 40)
    spec = SPEC | {"sample_weight": "weight", "shuffle": False, "validation": {"fraction": 0.2}}
    wanted = device.train_on_cpu(model, data, **spec)
    job = device.train(model, data, **spec)

    plain_torch.assert_same(job, weights_of(wanted), wanted.curves["train/loss"])
    assert len(job.step_curves["train/loss"]) == len(wanted.step_curves["train/loss"]) < 40
    assert device.seen["resident steps"]


@pytest.mark.parametrize("flips", [None, "horizontal"])
def test_images_stay_on_the_device_unless_they_vary(device, flips):
    model, data = pictures.classifier(), pictures.zipped(pictures.tinted())
    spec = SPEC | {"batch_size": 8, "preprocess": {"image": {"kind": "image", "scale": 0.004, "flip": flips}}}
    wanted = device.train_on_cpu(model, data, **spec)
    job = device.train(model, data, **spec)

    plain_torch.assert_same(job, weights_of(wanted), wanted.curves["train/loss"])
    assert bool(device.seen["resident steps"]) != bool(flips)


@pytest.mark.parametrize("where", ["step", "validation", "capture"])
def test_memory_held_for_speed_is_given_up_and_no_byte_changes(device, monkeypatch, where):
    model, data = samples.noisy(125)
    spec = SPEC | {"validation": {"fraction": 0.2}}
    wanted = device.train(model, data, **spec)
    if where == "step":
        short = itertools.count(1)
        original = step.Step.gradients

        def gradients(own, batch, *rest):
            found = original(own, batch, *rest)
            if len(batch[0]) < 16 and next(short) == 3:
                raise RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`")
            return found

        monkeypatch.setattr(step.Step, "gradients", gradients)
    elif where == "validation":
        fail_after(monkeypatch, engine, "evaluate_module", lambda call: call == 3)
    else:
        fail_after(monkeypatch, device.recorder, "capture", lambda _: True)
    job = device.train(model, data, **spec)

    assert job.path.read_bytes() == wanted.path.read_bytes()
    assert "too little memory" in job.warnings["not_captured"]


def test_rows_can_be_given_up_in_the_middle_of_a_run(device, monkeypatch):
    model, data = samples.noisy(320)
    wanted, original = device.train(model, data, **SPEC), feeding.DeviceFeeder._from_resident

    def giving_up(feeder, rows):
        for batch in original(feeder, rows):
            yield batch
            if len(rows) > 1:
                feeder.spare_memory.release()

    monkeypatch.setattr(feeding.DeviceFeeder, "_from_resident", giving_up)

    assert device.train(model, data, **SPEC).path.read_bytes() == wanted.path.read_bytes()


def test_a_step_that_fails_half_way_through_its_update_is_not_taken_again(device, monkeypatch):
    fail_after(monkeypatch, updates.FusedUpdate, "__call__", lambda call: call == 2)
    with pytest.raises(TrainingFailed, match="`batch_size` of 8 with an `accumulation` of 2") as failure:
        device.train(*samples.noisy(), **SPEC)

    assert failure.value.code == "out_of_memory"


def test_a_library_that_runs_out_of_memory_in_a_node_is_not_blamed_on_the_model(device, monkeypatch):
    error = RuntimeError("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED")
    checked = device.train(*samples.noisy(), **SPEC)
    checked.checkpoint = None
    fail_after(monkeypatch, torch.nn.functional, "dropout", lambda _: True, error)

    with pytest.raises(TrainingFailed, match="`batch_size` of 8"):
        device.bench.attempt(checked)


def test_where_the_weights_alone_do_not_fit_no_batch_size_is_advised(device, monkeypatch):
    monkeypatch.setattr(device.gpu, "free_bytes", lambda _: 100)
    with pytest.raises(TrainingFailed, match="at any batch size") as failure:
        device.train(models.mlp(), models.regression(), **SPEC)

    assert failure.value.code == "out_of_memory"


@pytest.mark.parametrize(
    ("sizes", "advice"),
    [
        ((32, 3, 1000), "of 16 with an `accumulation` of 6, which keeps the 96 rows"),
        ((15, 1, 1000), "of 5 with an `accumulation` of 3, which keeps the 15 rows"),
        ((17, 1, 1000), "of 8 with an `accumulation` of 3, which stays near the 17 rows"),
        ((5000, 1, 100), "of 50 with an `accumulation` of 2"),
        ((1, 4, 100), "on a single row"),
    ],
)
def test_the_advice_keeps_the_rows_of_an_update(sizes, advice):
    assert advice in batch_does_not_fit(*sizes).detail


def test_other_failures_are_not_taken_for_a_lack_of_memory():
    assert is_out_of_memory(RuntimeError("CUDA error: out of memory"))
    assert not is_out_of_memory(RuntimeError("CUDA error: device-side assert triggered"))
    assert not is_out_of_memory(ValueError("the column 'error: out of memory' is missing"))
