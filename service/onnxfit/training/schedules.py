"""The learning rate of each step."""

import numpy as np

from onnxfit.graph.stored import Array
from onnxfit.spec import Schedule


def rate_factors(schedule: Schedule, epoch: int, steps: Array) -> Array:
    """What the rate is multiplied by at these steps (from 0) of this epoch (from 1)."""
    factor = epoch**-schedule.power if schedule.kind == "inverse_scaling" else 1.0
    return np.full(len(steps), factor)
