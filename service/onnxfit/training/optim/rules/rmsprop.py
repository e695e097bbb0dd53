"""RMSprop, as `torch.optim.RMSprop`."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor
from torch.optim.rmsprop import rmsprop

from onnxfit.spec.optimizers import RmsProp
from onnxfit.training.optim.rules.base import KernelArguments, Slots, UpdateRule, update_rule


@update_rule("rmsprop")
class RmsPropRule(UpdateRule[RmsProp]):
    """Divides the gradient by the root of a running mean of its squares."""

    is_elementwise = True

    def slots(self) -> dict[str, float]:
        slots = {"square_avg": 0.0}
        if self.options.centered:
            slots["grad_avg"] = 0.0
        if self.options.momentum:
            slots["momentum_buffer"] = 0.0
        return slots

    def update(self, weight: Tensor, gradient: Tensor, slots: Slots, factors: Sequence[Tensor]) -> tuple[Tensor, Slots]:
        (rate,) = factors
        options = self.options
        gradient = self.with_weight_decay(gradient, weight)
        square = options.alpha * slots["square_avg"] + (1 - options.alpha) * gradient * gradient
        new_slots = {"square_avg": square}
        if options.centered:
            mean = new_slots["grad_avg"] = options.alpha * slots["grad_avg"] + (1 - options.alpha) * gradient
            square = square - mean * mean
        direction = gradient / (square.sqrt() + options.eps)
        if options.momentum:
            direction = new_slots["momentum_buffer"] = options.momentum * slots["momentum_buffer"] + direction
        return weight - rate * direction, new_slots

    def relative_rate(self, gradient_size: Callable[[], float]) -> float:
        return 0.3

    def has_kernel(self) -> bool:
        return True

    def run_kernel(self, tensors: KernelArguments, rate: Any, step: int) -> None:
        options, slots = self.options, tensors.slots
        rmsprop(
            tensors.weights,
            tensors.gradients,
            slots["square_avg"],
            slots.get("grad_avg", []),
            slots.get("momentum_buffer", []),
            tensors.counts,
            lr=rate,
            alpha=options.alpha,
            eps=options.eps,
            weight_decay=options.weight_decay,
            momentum=options.momentum,
            centered=options.centered,
        )
