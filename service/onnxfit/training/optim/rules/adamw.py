"""Adam with decoupled weight decay, as `torch.optim.AdamW`."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from onnxfit.torch_internals.kernels import fused_adamw
from onnxfit.training.optim.rules.adam import AdamRule
from onnxfit.training.optim.rules.base import Slots, update_rule


@update_rule("adamw")
class AdamWRule(AdamRule):
    """Shrinks the weight itself, where Adam adds the decay to the gradient."""

    kernel = fused_adamw

    def factors(self, rate: Any, step: Any) -> list[Any]:
        return [*super().factors(rate, step), 1 - rate * self.options.weight_decay]

    def update(self, weight: Tensor, gradient: Tensor, slots: Slots, factors: Sequence[Tensor]) -> tuple[Tensor, Slots]:
        step_size, correction, kept_share = factors
        return self._adam_step(weight * kept_share, gradient, slots, step_size, correction)
