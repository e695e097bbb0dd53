"""Adam, as `torch.optim.Adam`, and for the rows of a sparse table as `torch.optim.SparseAdam`."""

from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from onnxfit.spec.optimizers import Adam, AdamW
from onnxfit.torch_internals.kernels import fused_adam
from onnxfit.training.optim.rules.base import KernelArguments, Slots, UpdateRule, update_rule


@update_rule("adam")
class AdamRule(UpdateRule[Adam | AdamW]):
    """Divides a running mean of the gradients by the root of a running mean of their squares."""

    is_elementwise = True
    kernel: ClassVar[Any] = fused_adam

    def slots(self) -> dict[str, float]:
        slots = {"exp_avg": 0.0, "exp_avg_sq": 0.0}
        if self.options.amsgrad:
            slots["max_exp_avg_sq"] = 0.0
        return slots

    def factors(self, rate: Any, step: Any) -> list[Any]:
        """The rate with the first moment's bias correction, and the correction for the root of the second."""
        beta1, beta2 = self.options.betas
        return [rate / (1 - beta1**step), (1 - beta2**step) ** -0.5]

    def update(self, weight: Tensor, gradient: Tensor, slots: Slots, factors: Sequence[Tensor]) -> tuple[Tensor, Slots]:
        return self._adam_step(weight, self.with_weight_decay(gradient, weight), slots, *factors)

    def for_rows(self) -> "AdamRule":
        return SparseAdamRule(self.options)

    def has_kernel(self) -> bool:
        return True

    def is_fused(self, device: torch.device) -> bool:
        return True

    def is_capturable(self) -> bool:
        return True

    def run_kernel(self, tensors: KernelArguments, rate: Any, step: int) -> None:
        options, slots = self.options, tensors.slots
        self.kernel(
            tensors.weights,
            tensors.gradients,
            slots["exp_avg"],
            slots["exp_avg_sq"],
            slots.get("max_exp_avg_sq", []),
            tensors.counts,
            lr=rate,
            beta1=options.betas[0],
            beta2=options.betas[1],
            weight_decay=options.weight_decay,
            eps=options.eps,
            amsgrad=options.amsgrad,
            maximize=False,
            found_inf=tensors.skipped,
        )

    def _adam_step(
        self, weight: Tensor, gradient: Tensor, slots: Slots, step_size: Tensor, correction: Tensor
    ) -> tuple[Tensor, Slots]:
        beta1, beta2 = self.options.betas
        mean = beta1 * slots["exp_avg"] + (1 - beta1) * gradient
        square = beta2 * slots["exp_avg_sq"] + (1 - beta2) * gradient * gradient
        new_slots = {"exp_avg": mean, "exp_avg_sq": square}
        if self.options.amsgrad:
            square = new_slots["max_exp_avg_sq"] = torch.maximum(slots["max_exp_avg_sq"], square)
        return weight - step_size * mean / self._divisor(square.sqrt(), correction), new_slots

    def _divisor(self, root: Tensor, correction: Tensor) -> Tensor:
        return root * correction + self.options.eps


class SparseAdamRule(AdamRule):
    """Adam for the rows of a table. As `torch.optim.SparseAdam`, it adds its epsilon before the bias correction."""

    def update(self, weight: Tensor, gradient: Tensor, slots: Slots, factors: Sequence[Tensor]) -> tuple[Tensor, Slots]:
        return self._adam_step(weight, gradient, slots, *factors[:2])  # AdamW's third is for decay, which rows lack

    def _divisor(self, root: Tensor, correction: Tensor) -> Tensor:
        return (root + self.options.eps) * correction
