"""Makes a short trial fair to BatchNorm statistics that follow the data.

They are running means, which take dozens of batches to arrive. Until then a model that trains well scores badly, so a
short trial would always choose fixed statistics.
"""

from collections import Counter

import torch

from onnxfit.planning.plan import Plan
from onnxfit.runtime.module import OnnxModule
from onnxfit.runtime.values import from_numpy

_USUAL_MOMENTUM = 0.9  # ONNX's default


@torch.no_grad()
def settle_statistics(plan: Plan, module: OnnxModule, steps_taken: int, steps_of_the_job: int) -> None:
    """Extrapolate each running statistic from the trial's steps to where the whole job would take it."""
    if steps_of_the_job <= steps_taken:
        return
    calls = Counter(tuple(names) for names in plan.statistics.values())  # a layer may be used several times
    momentums = {
        tuple(names): node.attributes.get("momentum", _USUAL_MOMENTUM) for node, names in plan.statistics.items()
    }
    for (mean, variance), momentum in momentums.items():
        if not 0 < momentum < 1:
            continue
        kept_by_a_step = momentum ** (calls[mean, variance] * plan.spec.accumulation)
        times_as_far = (1 - kept_by_a_step**steps_of_the_job) / (1 - kept_by_a_step**steps_taken)
        for name in (mean, variance):
            now = module.weights[name]
            start = from_numpy(plan.program.stored[name].read()).to(now)
            now.copy_(start.lerp(now, times_as_far))
        module.weights[variance].clamp_(min=0)
