"""Stochastic gradient descent, as `torch.optim.SGD`."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from onnxfit.spec.optimizers import Sgd
from onnxfit.torch_internals.kernels import fused_sgd
from onnxfit.training.optim.rules.base import KernelArguments, Slots, UpdateRule, update_rule


@update_rule("sgd")
class SgdRule(UpdateRule[Sgd]):
    """torch starts the momentum from the first gradient. Here it starts as zeros, and the first step is not damped."""

    is_elementwise = True
    counts_steps = False

    def slots(self) -> dict[str, float]:
        return {"momentum_buffer": 0.0} if self.options.momentum else {}

    def factors(self, rate: Any, step: Any) -> list[Any]:
        if not self.options.dampening:
            return [rate]
        gradient_share = 1 - self.options.dampening * (step - 1).clip(0, 1)
        return [rate, gradient_share]

    def update(self, weight: Tensor, gradient: Tensor, slots: Slots, factors: Sequence[Tensor]) -> tuple[Tensor, Slots]:
        rate, momentum = factors[0], self.options.momentum
        gradient = self.with_weight_decay(gradient, weight)
        if not momentum:
            return weight - rate * gradient, {}
        carried = momentum * slots["momentum_buffer"]
        damped = factors[1] * gradient if self.options.dampening else gradient
        velocity = carried + damped
        direction = gradient + momentum * velocity if self.options.nesterov else velocity
        return weight - rate * direction, {"momentum_buffer": velocity}

    def relative_rate(self, gradient_size: Callable[[], float]) -> float:
        """Adam moves a weight by about its rate. SGD moves it by the rate times the gradient over `1 - momentum`."""
        size = gradient_size()
        if not 0 < size < math.inf:
            return 1.0
        return (1 - self.options.momentum) / size

    def has_kernel(self) -> bool:
        return True

    def is_fused(self, device: torch.device) -> bool:
        return True

    def is_capturable(self) -> bool:
        return not self.options.dampening  # only the host knows which step is the first, undamped one

    def run_kernel(self, tensors: KernelArguments, rate: Any, step: int) -> None:
        options = self.options
        fused_sgd(
            tensors.weights,
            tensors.gradients,
            tensors.slots.get("momentum_buffer", []),
            weight_decay=options.weight_decay,
            momentum=options.momentum,
            lr=rate,
            dampening=options.dampening * (step > 1),
            nesterov=options.nesterov,
            maximize=False,
            is_first_step=False,
            found_inf=tensors.skipped,
        )
