"""What only a GPU can show."""

import numpy as np
import pytest
import torch

from onnxfit.errors import TrainingFailed
from onnxfit.tasks.train import result
from tests import models
from tests.models import model_of, node, random
from tests.training import plain_torch
from tests.training.cuda import samples
from tests.training.cuda.samples import weights_of

pytestmark = pytest.mark.gpu
SPEC = {"optimizer": {"kind": "adam", "learning_rate": 0.01}, "epochs": 3, "batch_size": 16}


def test_a_model_that_branches_on_its_batch_is_not_captured(cuda):
    wanted = cuda.train_on_cpu(*samples.branching(), **SPEC)
    job = cuda.train(*samples.branching(), **SPEC)

    plain_torch.assert_same(job, weights_of(wanted), wanted.curves["train/loss"])
    assert "needs the host" in job.warnings["not_captured"]


def test_a_capture_that_cuda_refuses_leaves_the_device_and_its_generator_usable(cuda, monkeypatch):
    wanted, capture = cuda.train(*samples.noisy(), **SPEC), cuda.recorder.capture

    def with_a_wait(recorder, work):
        return capture(recorder, lambda: (work(), torch.ones(1, device="cuda").item()))

    monkeypatch.setattr(cuda.recorder, "capture", with_a_wait)
    job = cuda.train(*samples.noisy(), **SPEC)

    assert job.path.read_bytes() == wanted.path.read_bytes()
    assert "capture failed" in job.warnings["not_captured"]


def test_constants_that_follow_from_the_batch_size_outlive_a_short_batch(cuda, unnoticed_mixing):
    nodes = [
        node("Shape", ["X"], ["rows"], end=1),
        node("Cast", ["rows"], ["divisor"], to=1),
        node("Div", ["X", "divisor"], ["a"]),
        node("MatMul", ["a", "W"], ["Y"]),
    ]
    model = model_of(nodes, {"X": ["N", 10]}, {"Y": ["N", 1]}, {"W": random(0, 10, 1)})
    wanted = cuda.train_on_cpu(model, models.regression(), **SPEC)
    job = cuda.train(model, models.regression(), **SPEC)

    plain_torch.assert_same(job, weights_of(wanted), wanted.curves["train/loss"])
    assert cuda.seen["replays"] == 16


def test_a_loop_is_captured_with_its_counters(cuda):
    wanted = cuda.train_on_cpu(*samples.looping(), **SPEC)
    job = cuda.train(*samples.looping(), **SPEC)

    plain_torch.assert_same(job, weights_of(wanted), wanted.curves["train/loss"])
    assert cuda.seen["replays"] == 16


def test_the_real_compiler_makes_a_step_that_is_captured_and_repeats(cuda):
    model, data = samples.looked_up()
    spec = SPEC | {"optimizer": SPEC["optimizer"] | {"sparse": True}}
    wanted = cuda.train(model, data, **spec)
    job, again = (cuda.train(model, data, compile="on", **spec) for _ in range(2))

    assert job.progress.compiled, job.warnings
    assert cuda.seen["replays"] == 16
    plain_torch.assert_same(job, weights_of(wanted), wanted.curves["train/loss"])
    assert again.path.read_bytes() == job.path.read_bytes()


@pytest.mark.parametrize(("precision", "least", "most"), [("fp32", 0, 1e-5), ("tf32", 1e-5, 1e-2), ("bf16", 1e-4, 0.1)])
def test_precision_rounds_the_steps_and_never_the_checks(cuda, monkeypatch, precision, least, most):
    model, data = models.mlp((256, 256)), {"X": random(1, 512, 256), "target": random(2, 512, 256)}
    verify, allowed = result.verify, []

    def watched(*arguments):
        allowed.extend([torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32])
        verify(*arguments)

    monkeypatch.setattr(result, "verify", watched)
    optimizer = {"kind": "sgd", "learning_rate": 50}
    job = cuda.train(model, data, optimizer=optimizer, precision=precision, epochs=3, batch_size=128, shuffle=False)

    made = lambda weights: torch.optim.SGD(weights.values(), 50)  # noqa: E731
    wanted, _ = plain_torch.train(model, data, plain_torch.mse, made, batch_size=128)
    assert least <= np.abs(weights_of(job)["W0"] - wanted["W0"]).max() < most
    assert allowed == [False] * 4


def test_a_batch_that_is_really_too_large_names_a_smaller_one(cuda):
    model, data = models.mlp((2, 2**15, 1)), models.regression(4096, 2)
    torch.cuda.empty_cache()
    allowed = torch.cuda.memory_reserved() + 2**29  # earlier tests leave cuBLAS's workspaces behind
    torch.cuda.set_per_process_memory_fraction(allowed / torch.cuda.mem_get_info()[1])
    try:
        with pytest.raises(TrainingFailed, match="`batch_size` of 2048 with an `accumulation` of 2"):
            cuda.train(model, data, **SPEC | {"batch_size": 4096})
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
