"""Adagrad, as `torch.optim.Adagrad`."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim.adagrad import adagrad

from onnxfit.spec.optimizers import Adagrad
from onnxfit.torch_internals.kernels import fused_adagrad
from onnxfit.training.optim.rules.base import KernelArguments, Slots, UpdateRule, update_rule


@update_rule("adagrad")
class AdagradRule(UpdateRule[Adagrad]):
    """Divides the gradient by the root of the sum of all its squares so far."""

    is_elementwise = True

    def slots(self) -> dict[str, float]:
        return {"sum": self.options.initial_accumulator_value}

    def factors(self, rate: Any, step: Any) -> list[Any]:
        return [rate / (1 + (step - 1) * self.options.lr_decay)]

    def update(self, weight: Tensor, gradient: Tensor, slots: Slots, factors: Sequence[Tensor]) -> tuple[Tensor, Slots]:
        (rate,) = factors
        gradient = self.with_weight_decay(gradient, weight)
        total = slots["sum"]
        if self.options.update_slots:
            total = total + gradient * gradient
        return weight - rate * gradient / (total.sqrt() + self.options.eps), {"sum": total}

    def relative_rate(self, gradient_size: Callable[[], float]) -> float:
        return 10.0

    def has_kernel(self) -> bool:
        return self.options.update_slots  # torch's kernels always add to the sum

    def is_fused(self, device: torch.device) -> bool:
        return device.type == "cpu"

    def run_kernel(self, tensors: KernelArguments, rate: Any, step: int) -> None:
        options = self.options
        kernel: Any = fused_adagrad if self.is_fused(tensors.weights[0].device) else adagrad
        kernel(
            tensors.weights,
            tensors.gradients,
            tensors.slots["sum"],
            tensors.counts,
            lr=rate,
            lr_decay=options.lr_decay,
            weight_decay=options.weight_decay,
            eps=options.eps,
            maximize=False,
        )
