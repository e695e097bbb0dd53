"""The learning rate of each step."""

import math
from dataclasses import dataclass

import numpy as np

from onnxfit.graph.stored import Array
from onnxfit.spec import Schedule
from onnxfit.spec.schedules import Annealing, Exponential, InverseScaling, Plateau, Stepwise


@dataclass
class PlateauState:
    """What the `plateau` schedule remembers between epochs. Checkpoints store these fields by name."""

    best: float = math.inf
    misses: int = 0
    factor: float = 1.0


class Scheduler:
    """Computes a group's schedule, as factors on its learning rate."""

    def __init__(self, schedule: Schedule, total_steps: int) -> None:
        self.schedule, self.total_steps = schedule, total_steps
        self.plateau = PlateauState()

    def factors(self, epoch: int, steps: Array) -> Array:
        """What the rate is multiplied by at these steps (from 0) of this epoch (from 1)."""
        schedule, warmup = self.schedule, self.schedule.warmup_steps
        warmed = np.minimum((steps + 1) / warmup, 1) if warmup else np.ones(len(steps))
        match schedule:
            case InverseScaling():
                return warmed * epoch**-schedule.power
            case Stepwise():
                return warmed * schedule.gamma ** ((epoch - 1) // schedule.step_size)
            case Exponential():
                return warmed * schedule.gamma ** (epoch - 1)
            case Annealing():
                done = np.maximum(steps - warmup, 0) / max(self.total_steps - warmup, 1)
                left = 1 - done if schedule.kind == "linear" else (1 + np.cos(np.pi * done)) / 2
                return warmed * (schedule.end_factor + (1 - schedule.end_factor) * left)
        return warmed * self.plateau.factor

    def observe(self, loss: float) -> None:
        """Take note of an epoch's loss. Only the `plateau` schedule reacts to it."""
        schedule, state = self.schedule, self.plateau
        if not isinstance(schedule, Plateau):
            return
        if state.best == math.inf or loss < state.best - schedule.threshold * abs(state.best):
            state.best = loss
            state.misses = 0
        elif state.misses < schedule.patience:
            state.misses += 1
        else:
            state.factor *= schedule.factor
            state.misses = 0
