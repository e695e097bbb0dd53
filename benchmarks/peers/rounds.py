"""What a contestant reports of one round, and how a peer's round is timed.

A round starts from the first weights. Its first epoch warms up, and the rest are timed.
"""

import time
from dataclasses import dataclass


class Unable(Exception):
    """A contestant cannot run this case, for a reason that is known and no fault."""


@dataclass
class Round:
    step_seconds: float
    start_seconds: float  # until the warm-up is over, with any compiling
    losses: list[float]  # the mean of each epoch, up to the one that is compared
    peak_bytes: int | None = None  # resident; the contestant's own process fills it in, if it is left out
    device_bytes: int | None = None
    note: str | None = None
    same_maths: bool = True


def time_epochs(case, train_epoch):
    """`train_epoch` takes row numbers as [steps, batch]. It returns the mean loss once the device has finished."""
    recipe, started = case.recipe, time.perf_counter()
    losses = [train_epoch(recipe.batches(1))]
    warm, seconds = time.perf_counter(), 0.0
    while not case.is_enough(len(losses), seconds):
        losses.append(train_epoch(recipe.batches(len(losses) + 1)))
        seconds = time.perf_counter() - warm
    steps = (len(losses) - 1) * recipe.steps_per_epoch
    return Round(seconds / steps, warm - started, losses[: recipe.epochs])


def with_checkpoints(step_seconds, saving_seconds, checkpoint_seconds):
    """A round is too short to meet a checkpoint, so each step bears its share of the one saved at the round's end."""
    return step_seconds * (1 + saving_seconds / checkpoint_seconds)
