"""Accumulated steps of a loss whose rows affect each other, through the code for a GPU."""

import pytest

from tests.training import coupled
from tests.training.coupled import SPEC


@pytest.fixture(autouse=True)
def loss():
    with coupled.with_the_loss():
        yield


def test_replayed_steps_are_those_of_one_large_batch(device, mode):
    case = coupled.with_state(batch_size=4, rows=50)

    job = device.train(case.model, case.data, accumulation=3, compile=mode, **SPEC | case.spec)

    case.assert_trained(job, rows_per_step=12)
    assert (job.progress.compiled, bool(device.seen["replays"])) == (mode == "on", True), job.warnings


def test_a_step_that_must_repeat_its_draws_is_not_captured_and_says_why(device):
    case = coupled.with_state(batch_size=4, dropout=0.25, rows=50)

    job = device.train(case.model, case.data, accumulation=3, **SPEC | case.spec)

    assert not device.seen["graphs"]
    assert "random draws twice" in job.warnings["not_captured"]
