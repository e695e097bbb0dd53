"""Each optimizer in two forms that share their state: `torch.optim`'s, and a pure function that can be traced.

`torch.optim` reads tensors on the host, or calls one opaque kernel, so it cannot be fused into a compiled step. Tests
hold each function equal to it.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from onnxfit import spec

Options = TypeVar("Options", bound=spec.Sgd | spec.Adam)
State = dict[str, Tensor]


class Rule(ABC, Generic[Options]):
    counts_steps = True  # whether torch keeps a `step` beside the slots

    def __init__(self, options: Options) -> None:
        self.options = options

    @abstractmethod
    def slots(self) -> dict[str, float]:
        """The state that it keeps for each weight, under torch's names, with the value that each starts from."""

    @abstractmethod
    def torch_optimizer(self, weights: list[Tensor]) -> torch.optim.Optimizer: ...

    def factors(self, rate: Any, step: Any) -> list[Any]:
        """The numbers that change from step to step, from arrays of rates and of step numbers (from 1)."""
        return [rate]

    @abstractmethod
    def update(
        self, weight: Tensor, gradient: Tensor, state: Mapping[str, Tensor], factors: Sequence[Tensor]
    ) -> tuple[Tensor, State]:
        """The new weight and the new slots."""

    def _decayed(self, gradient: Tensor, weight: Tensor) -> Tensor:
        return gradient + self.options.weight_decay * weight if self.options.weight_decay else gradient


class Sgd(Rule[spec.Sgd]):
    counts_steps = False

    def slots(self) -> dict[str, float]:
        return {"momentum_buffer": 0.0} if self.options.momentum else {}

    def torch_optimizer(self, weights: list[Tensor]) -> torch.optim.Optimizer:
        return torch.optim.SGD(weights, **self.options.model_dump(include={"momentum", "nesterov", "weight_decay"}))

    def update(
        self, weight: Tensor, gradient: Tensor, state: Mapping[str, Tensor], factors: Sequence[Tensor]
    ) -> tuple[Tensor, State]:
        (rate,) = factors
        gradient, momentum = self._decayed(gradient, weight), self.options.momentum
        if not momentum:
            return weight - rate * gradient, {}
        velocity = momentum * state["momentum_buffer"] + gradient
        direction = gradient + momentum * velocity if self.options.nesterov else velocity
        return weight - rate * direction, {"momentum_buffer": velocity}


class Adam(Rule[spec.Adam]):
    def slots(self) -> dict[str, float]:
        return {"exp_avg": 0.0, "exp_avg_sq": 0.0}

    def torch_optimizer(self, weights: list[Tensor]) -> torch.optim.Optimizer:
        return torch.optim.Adam(
            weights, fused=True, **self.options.model_dump(include={"betas", "eps", "weight_decay"})
        )

    def factors(self, rate: Any, step: Any) -> list[Any]:
        first, second = self.options.betas
        return [rate / (1 - first**step), (1 - second**step) ** -0.5]

    def update(
        self, weight: Tensor, gradient: Tensor, state: Mapping[str, Tensor], factors: Sequence[Tensor]
    ) -> tuple[Tensor, State]:
        (first, second), (step_size, correction) = self.options.betas, factors
        gradient = self._decayed(gradient, weight)
        mean = first * state["exp_avg"] + (1 - first) * gradient
        square = second * state["exp_avg_sq"] + (1 - second) * gradient * gradient
        moved = weight - step_size * mean / (square.sqrt() * correction + self.options.eps)
        return moved, {"exp_avg": mean, "exp_avg_sq": square}


def rule_for(options: spec.Optimizer) -> Rule[Any]:
    return Sgd(options) if isinstance(options, spec.Sgd) else Adam(options)
