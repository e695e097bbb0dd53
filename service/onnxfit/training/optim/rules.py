"""Each optimizer in two forms that share their state: the kernel behind `torch.optim`'s, and a pure function.

The kernels cannot be fused into a compiled step, and refuse sparse gradients. The functions serve there. Tests hold
both equal to `torch.optim`, whose classes are not used: their bookkeeping outlasts a small model's whole update.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.optim.adagrad import adagrad
from torch.optim.rmsprop import rmsprop

from onnxfit import spec

Options = TypeVar("Options", bound=spec.Sgd | spec.Adam | spec.AdamW | spec.RmsProp | spec.Adagrad)
State = dict[str, Tensor]


class Bundle(NamedTuple):
    """Weights of one type for a kernel to update together. Each one's gradient and slots are laid out as it is."""

    weights: list[Tensor]
    gradients: list[Tensor]
    slots: dict[str, list[Tensor]]
    counts: list[Tensor]  # of each weight's updates, with this one if the kernel is fused
    skipped: Tensor | None = None  # for SGD and Adam: 1 where the device is to leave all as it is


class UpdateRule(ABC, Generic[Options]):
    counts_steps: ClassVar[bool] = True  # whether torch keeps a `step` beside the slots

    def __init__(self, options: Options) -> None:
        self.options = options

    @abstractmethod
    def slots(self) -> dict[str, float]:
        """The state that it keeps for each weight, under torch's names, with the value that each starts from."""

    def has_kernel(self) -> bool:
        return True

    def is_fused(self, device: torch.device) -> bool:
        """A fused kernel reads the counts on the weights' device. Any other raises them itself, on the host."""
        return True

    @abstractmethod
    def run_kernel(self, bundle: Bundle, rate: Any, step: int) -> None:
        """Update the weights and their slots in place. SGD and Adam also take the rate as a tensor."""

    def factors(self, rate: Any, step: Any) -> list[Any]:
        """The numbers that change from step to step, from arrays or tensors of rates and of step numbers (from 1)."""
        return [rate]

    @abstractmethod
    def update(
        self, weight: Tensor, gradient: Tensor, state: Mapping[str, Tensor], factors: Sequence[Tensor]
    ) -> tuple[Tensor, State]:
        """The new weight and the new slots."""

    def for_rows(self) -> "UpdateRule[Options]":
        """The rule for the touched rows of a sparse table."""
        return self

    def _decayed(self, gradient: Tensor, weight: Tensor) -> Tensor:
        return gradient + self.options.weight_decay * weight if self.options.weight_decay else gradient


class SgdRule(UpdateRule[spec.Sgd]):
    counts_steps = False

    def slots(self) -> dict[str, float]:
        return {"momentum_buffer": 0.0} if self.options.momentum else {}

    def run_kernel(self, bundle: Bundle, rate: Any, step: int) -> None:
        options = self.options
        torch._fused_sgd_(
            bundle.weights,
            bundle.gradients,
            bundle.slots.get("momentum_buffer", []),
            weight_decay=options.weight_decay,
            momentum=options.momentum,
            lr=rate,
            # torch starts the buffer from the first gradient, undamped. Here it exists from the start, as zeros.
            dampening=options.dampening * (step > 1),
            nesterov=options.nesterov,
            maximize=False,
            is_first_step=False,
            found_inf=bundle.skipped,
        )

    def factors(self, rate: Any, step: Any) -> list[Any]:
        return [rate, 1 - self.options.dampening * (step - 1).clip(0, 1)] if self.options.dampening else [rate]

    def update(
        self, weight: Tensor, gradient: Tensor, state: Mapping[str, Tensor], factors: Sequence[Tensor]
    ) -> tuple[Tensor, State]:
        rate, *undamped = factors
        gradient, momentum = self._decayed(gradient, weight), self.options.momentum
        if not momentum:
            return weight - rate * gradient, {}
        velocity = momentum * state["momentum_buffer"] + (undamped[0] * gradient if undamped else gradient)
        direction = gradient + momentum * velocity if self.options.nesterov else velocity
        return weight - rate * direction, {"momentum_buffer": velocity}


class AdamRule(UpdateRule[spec.Adam | spec.AdamW]):
    kernel: ClassVar[Any] = torch._fused_adam_

    def slots(self) -> dict[str, float]:
        return dict.fromkeys(["exp_avg", "exp_avg_sq", *(["max_exp_avg_sq"] if self.options.amsgrad else [])], 0.0)

    def run_kernel(self, bundle: Bundle, rate: Any, step: int) -> None:
        options, slots = self.options, bundle.slots
        self.kernel(
            bundle.weights,
            bundle.gradients,
            slots["exp_avg"],
            slots["exp_avg_sq"],
            slots.get("max_exp_avg_sq", []),
            bundle.counts,
            lr=rate,
            beta1=options.betas[0],
            beta2=options.betas[1],
            weight_decay=options.weight_decay,
            eps=options.eps,
            amsgrad=options.amsgrad,
            maximize=False,
            found_inf=bundle.skipped,
        )

    def factors(self, rate: Any, step: Any) -> list[Any]:
        first, second = self.options.betas
        return [rate / (1 - first**step), (1 - second**step) ** -0.5]

    def update(
        self, weight: Tensor, gradient: Tensor, state: Mapping[str, Tensor], factors: Sequence[Tensor]
    ) -> tuple[Tensor, State]:
        return self._moved(weight, self._decayed(gradient, weight), state, *factors)

    def for_rows(self) -> "AdamRule":
        return SparseAdamRule(self.options)

    def _moved(
        self, weight: Tensor, gradient: Tensor, state: Mapping[str, Tensor], step_size: Tensor, correction: Tensor
    ) -> tuple[Tensor, State]:
        first, second = self.options.betas
        mean = first * state["exp_avg"] + (1 - first) * gradient
        square = second * state["exp_avg_sq"] + (1 - second) * gradient * gradient
        slots = {"exp_avg": mean, "exp_avg_sq": square}
        if self.options.amsgrad:
            square = slots["max_exp_avg_sq"] = torch.maximum(state["max_exp_avg_sq"], square)
        return weight - step_size * mean / self._divisor(square.sqrt(), correction), slots

    def _divisor(self, root: Tensor, correction: Tensor) -> Tensor:
        return root * correction + self.options.eps


class SparseAdamRule(AdamRule):
    """`torch.optim.SparseAdam` adds its epsilon before the correction."""

    def update(
        self, weight: Tensor, gradient: Tensor, state: Mapping[str, Tensor], factors: Sequence[Tensor]
    ) -> tuple[Tensor, State]:
        return self._moved(weight, gradient, state, *factors[:2])

    def _divisor(self, root: Tensor, correction: Tensor) -> Tensor:
        return (root + self.options.eps) * correction


class AdamWRule(AdamRule):
    kernel = torch._fused_adamw_

    def factors(self, rate: Any, step: Any) -> list[Any]:
        return [*super().factors(rate, step), 1 - rate * self.options.weight_decay]

    def update(
        self, weight: Tensor, gradient: Tensor, state: Mapping[str, Tensor], factors: Sequence[Tensor]
    ) -> tuple[Tensor, State]:
        step_size, correction, kept = factors
        return self._moved(weight * kept, gradient, state, step_size, correction)


class RmsPropRule(UpdateRule[spec.RmsProp]):
    def slots(self) -> dict[str, float]:
        wanted = {"square_avg": True, "grad_avg": self.options.centered, "momentum_buffer": self.options.momentum}
        return {slot: 0.0 for slot, is_wanted in wanted.items() if is_wanted}

    def is_fused(self, device: torch.device) -> bool:
        return False

    def run_kernel(self, bundle: Bundle, rate: Any, step: int) -> None:
        options, slots = self.options, bundle.slots
        rmsprop(
            bundle.weights,
            bundle.gradients,
            slots["square_avg"],
            slots.get("grad_avg", []),
            slots.get("momentum_buffer", []),
            bundle.counts,
            lr=rate,
            alpha=options.alpha,
            eps=options.eps,
            weight_decay=options.weight_decay,
            momentum=options.momentum,
            centered=options.centered,
        )

    def update(
        self, weight: Tensor, gradient: Tensor, state: Mapping[str, Tensor], factors: Sequence[Tensor]
    ) -> tuple[Tensor, State]:
        (rate,), options, gradient = factors, self.options, self._decayed(gradient, weight)
        square = options.alpha * state["square_avg"] + (1 - options.alpha) * gradient * gradient
        slots = {"square_avg": square}
        if options.centered:
            mean = slots["grad_avg"] = options.alpha * state["grad_avg"] + (1 - options.alpha) * gradient
            square = square - mean * mean
        direction = gradient / (square.sqrt() + options.eps)
        if options.momentum:
            direction = slots["momentum_buffer"] = options.momentum * state["momentum_buffer"] + direction
        return weight - rate * direction, slots


class AdagradRule(UpdateRule[spec.Adagrad]):
    def slots(self) -> dict[str, float]:
        return {"sum": self.options.initial_accumulator_value}

    def has_kernel(self) -> bool:
        return self.options.update_slots

    def is_fused(self, device: torch.device) -> bool:
        return device.type == "cpu"

    def run_kernel(self, bundle: Bundle, rate: Any, step: int) -> None:
        options = self.options
        kernel: Any = torch._fused_adagrad_ if self.is_fused(bundle.weights[0].device) else adagrad
        kernel(
            bundle.weights,
            bundle.gradients,
            bundle.slots["sum"],
            bundle.counts,
            lr=rate,
            lr_decay=options.lr_decay,
            weight_decay=options.weight_decay,
            eps=options.eps,
            maximize=False,
        )

    def factors(self, rate: Any, step: Any) -> list[Any]:
        return [rate / (1 + (step - 1) * self.options.lr_decay)]

    def update(
        self, weight: Tensor, gradient: Tensor, state: Mapping[str, Tensor], factors: Sequence[Tensor]
    ) -> tuple[Tensor, State]:
        (rate,), gradient = factors, self._decayed(gradient, weight)
        total = state["sum"] + gradient * gradient if self.options.update_slots else state["sum"]
        return weight - rate * gradient / (total.sqrt() + self.options.eps), {"sum": total}


_RULES: dict[str, type[UpdateRule[Any]]] = {
    "sgd": SgdRule,
    "adam": AdamRule,
    "adamw": AdamWRule,
    "rmsprop": RmsPropRule,
    "adagrad": AdagradRule,
}


def rule_for(options: spec.Optimizer) -> UpdateRule[Any]:
    return _RULES[options.kind](options)
