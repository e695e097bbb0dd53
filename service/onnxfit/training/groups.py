"""Weights that share an optimizer, a schedule and a penalty."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from onnxfit.spec import Optimizer, Penalty, Schedule
from onnxfit.training.optimizers import State, rule_for


class Group:
    def __init__(self, weights: dict[str, Tensor], optimizer: Optimizer, schedule: Schedule, penalty: Penalty) -> None:
        assert optimizer.learning_rate != "auto"
        self.weights, self.schedule, self.penalty = weights, schedule, penalty
        self.rate = optimizer.learning_rate
        self.rule = rule_for(optimizer)
        self.optimizer = self.rule.torch_optimizer(list(weights.values()))
        # The state is made here and not by torch's first step, so that a compiled step can share it from the start.
        self.slots: dict[str, State] = {}
        self.step_counts: dict[str, Tensor] = {}
        for name, weight in weights.items():
            self.slots[name] = {slot: torch.full_like(weight, start) for slot, start in self.rule.slots().items()}
            self.optimizer.state[weight] = dict(self.slots[name])
            if self.rule.counts_steps:
                self.optimizer.state[weight]["step"] = self.step_counts[name] = torch.zeros((), device=weight.device)

    def penalties(self, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """`l1` and `l2`, where they are set. Only those in `loss` mode have a gradient."""
        own = [weights[name] if self.penalty.mode == "loss" else weights[name].detach() for name in self.weights]
        found = {}
        if self.penalty.l1:
            found["l1"] = self.penalty.l1 * torch.stack([weight.abs().sum() for weight in own]).sum()
        if self.penalty.l2:
            found["l2"] = self.penalty.l2 * torch.stack([weight.square().sum() for weight in own]).sum()
        return found

    @property
    def decays(self) -> bool:
        return self.penalty.mode == "decay" and bool(self.penalty.l1 or self.penalty.l2)

    def decayed(self, weight: Tensor) -> Tensor:
        return weight * (1 - 2 * self.penalty.l2) - self.penalty.l1 * weight.sign() if self.decays else weight

    @torch.no_grad()
    def step(self, rate: float) -> None:
        """One update by `torch.optim`, from the gradients that autograd left on the weights."""
        self.optimizer.param_groups[0]["lr"] = rate
        self.optimizer.step()
        for weight in self.weights.values():
            weight.grad = None
            if self.decays:
                weight.copy_(self.decayed(weight))

    def updated(
        self, weight: Tensor, gradient: Tensor | None, slots: State, factors: Sequence[Tensor]
    ) -> tuple[Tensor, State]:
        """The same update for one weight, as a pure function."""
        if gradient is not None:
            weight, slots = self.rule.update(weight, gradient, slots, [each.to(weight.dtype) for each in factors])
        return self.decayed(weight), slots
