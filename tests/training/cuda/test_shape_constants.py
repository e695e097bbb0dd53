"""Constants that follow from a batch's shape must not keep a step out of a CUDA graph when shapes take turns."""

import numpy as np
import pytest

from onnxfit.runtime import values
from tests.training import plain_torch
from tests.training.cuda import samples
from tests.training.cuda.samples import weights_of

SPEC = {"optimizer": {"kind": "adam", "learning_rate": 0.01}, "batch_size": 4, "shuffle": False}


@pytest.fixture(autouse=True)
def objecting_to_copies(device, monkeypatch):
    """Makes the stand-in as strict as a GPU, where a constant's way from the host is a wait unless it is shared."""
    if device.name == "cuda":
        return
    copies, place = [], values._placed

    def noting(tensor, target):
        if tensor.numel() > values._MOST_SHARED:
            copies.append(tensor.shape)
        return place(tensor, target)

    def warm_up(_, work):
        copies.clear()
        work()
        return "it copies from the host" if copies else None

    monkeypatch.setattr(values, "_placed", noting)
    monkeypatch.setattr(device.recorder, "warm_up", warm_up)


def train_as_on_the_cpu(device, model, data, **spec):
    wanted = device.train_on_cpu(model, data, **SPEC | spec)
    job = device.train(model, data, **SPEC | spec)
    plain_torch.assert_same(job, weights_of(wanted), wanted.curves["train/loss"])
    assert "not_captured" not in job.warnings


@pytest.mark.parametrize("lengths", [[96, 128, 96, 128, 96], [96, 128, 192, 256] * 3])
def test_lengths_that_take_turns_are_each_captured_after_two_steps(device, lengths):
    train_as_on_the_cpu(device, *samples.with_positions(np.repeat(lengths, 4), width=256), epochs=1)

    assert device.seen["graphs"] == len(set(lengths))
    assert device.seen["replays"] == len(lengths) - 2 * len(set(lengths))


def test_a_length_that_comes_once_between_validations_is_captured(device):
    model, data = samples.with_positions([96] * 4, width=256)
    held_out = device.bench.dataset_id(samples.with_positions(np.repeat(range(104, 256, 32), 4), width=256)[1])
    train_as_on_the_cpu(device, model, data, epochs=4, validation={"dataset_id": held_out})

    assert device.seen["replays"] == 2


def test_a_step_whose_last_accumulated_batch_is_short_is_captured(device):
    train_as_on_the_cpu(device, *samples.with_positions([96] * 6, width=128), accumulation=2, epochs=4)

    assert device.seen["replays"] == 2
