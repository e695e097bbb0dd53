"""What a model's shape says about the learning rate that suits it."""

import math
from collections.abc import Sequence

import numpy as np

from onnxfit.graph.roles import Role
from onnxfit.graph.weights import Weight

_RATE_TIMES_WIDTH = 0.15


def usual_adam_rate(weights: Sequence[Weight]) -> float:
    """Guess Adam's rate for these weights. Wide layers add up many small changes, so they need smaller ones."""
    matrices = [weight for weight in weights if weight.role is Role.MATRIX]
    # Tables do not count, as they are read a row at a time.
    layers = [each for each in matrices if any(use.node.op_type != "Gather" for use in each.uses)]
    sizes = np.array([math.prod(each.stored.shape) for each in layers] or [100], np.float64)
    return _RATE_TIMES_WIDTH / math.sqrt(np.average(sizes, weights=sizes))
