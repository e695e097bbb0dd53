"""Weights that share an optimizer, a schedule and a penalty."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from onnxfit.planning.groups import GroupPlan
from onnxfit.training.gradients import Gradients, Rows
from onnxfit.training.optimizers import State, rule_for
from onnxfit.training.schedules import Scheduler


class NewRows(NamedTuple):
    """Rows still to be written. A compiled step hands them out, as it would copy the whole table to write them."""

    table: Tensor
    indices: Tensor
    rows: Tensor

    def write(self) -> None:
        self.table.index_put_((self.indices,), self.rows)


class Group:
    def __init__(self, plan: GroupPlan, weights: Mapping[str, Tensor], total_steps: int) -> None:
        self.plan, self.penalty = plan, plan.penalty
        self.weights = {name: weights[name] for name in plan.weights}
        self.rate = None if plan.optimizer.learning_rate == "auto" else plan.optimizer.learning_rate
        self.scheduler = Scheduler(plan.schedule, total_steps)
        self.rule = rule_for(plan.optimizer)
        self.factor_count = len(self.rule.factors(np.ones(1), np.ones(1)))
        dense = {name: weight for name, weight in self.weights.items() if name not in plan.sparse}
        self.optimizer = self.rule.torch_optimizer(list(dense.values())) if dense else None
        # The state is made here and not by torch's first step, so that a compiled step can share it from the start.
        self.slots: dict[str, State] = {}
        self.step_counts: dict[str, Tensor] = {}
        for name, weight in self.weights.items():
            self.slots[name] = {slot: torch.full_like(weight, start) for slot, start in self.rule.slots().items()}
            if self.optimizer and name in dense:
                self.optimizer.state[weight] = dict(self.slots[name])
                if self.rule.counts_steps:
                    count = torch.zeros((), device=weight.device if self.rule.fused else "cpu")
                    self.optimizer.state[weight]["step"] = self.step_counts[name] = count

    def with_its_rate(self) -> GroupPlan:
        optimizer = self.plan.optimizer.model_copy(update={"learning_rate": "auto" if self.rate is None else self.rate})
        return replace(self.plan, optimizer=optimizer)

    def forget(self) -> None:
        """Set the optimizer's state back to that before the first step."""
        for slots in self.slots.values():
            for slot, start in self.rule.slots().items():
                slots[slot].fill_(start)
        for count in self.step_counts.values():
            count.zero_()

    def penalties(self, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """`l1` and `l2`, where they are set. Only those in `loss` mode have a gradient."""
        found = {}
        for name, factor, size in (("l1", self.penalty.l1, torch.abs), ("l2", self.penalty.l2, torch.square)):
            if factor:
                total = factor * torch.stack([size(weights[each]).sum() for each in self.weights]).sum()
                found[name] = total if self.penalty.mode == "loss" else total.detach()
        return found

    @torch.no_grad()
    def step(self, gradients: Gradients, rate: float, step: int) -> None:
        """One update, by `torch.optim` where that can make it. It takes its gradients out of `gradients`."""
        for name, weight in self.weights.items():
            if self.optimizer and name not in self.plan.sparse:
                gradient = gradients.pop(name, None)
                weight.grad = gradient.contiguous() if isinstance(gradient, Tensor) else None
            else:
                numbers = torch.from_numpy(np.array(self.rule.factors(np.float64(rate), np.float64(step))))
                for new in self.apply(weight, gradients.pop(name, None), self.slots[name], numbers.unbind()):
                    new.write()
        if self.optimizer:
            self.optimizer.param_groups[0].update(self.rule.torch_settings(rate, step))
            self.optimizer.step()
            for weight in self.optimizer.param_groups[0]["params"]:
                weight.grad = None
                if self._decays:
                    weight.copy_(self._decayed(weight))

    def updated(
        self, weight: Tensor, gradient: Tensor | None, slots: State, factors: Sequence[Tensor]
    ) -> tuple[Tensor, State]:
        """The update of one dense weight, as a pure function."""
        if gradient is not None:
            weight, slots = self.rule.update(weight, gradient, slots, [each.to(weight.dtype) for each in factors])
        return self._decayed(weight) if self._decays else weight, slots

    def apply(
        self,
        weight: Tensor,
        gradient: Tensor | Rows | None,
        slots: State,
        factors: Sequence[Tensor],
        wanted: Tensor | None = None,
    ) -> list[NewRows]:
        """Update a weight and its slots in place, unless `wanted` holds False. A sparse table's rows are returned."""
        if isinstance(gradient, Rows):
            # Repeated indices compute the same new row, so it does not matter which of them is written last.
            before = weight.index_select(0, gradient.indices)
            state = {slot: each.index_select(0, gradient.indices) for slot, each in slots.items()}
            numbers = [each.to(weight.dtype) for each in factors]
            after, new_state = self.rule.for_rows().update(before, gradient.for_each_index(), state, numbers)
        else:
            before, state = weight, slots
            after, new_state = self.updated(weight, gradient, slots, factors)
        left = []
        for stored, old, new in [(weight, before, after), *((slots[key], state[key], new_state[key]) for key in slots)]:
            new = new if wanted is None else torch.where(wanted, new, old)
            if isinstance(gradient, Rows):
                left.append(NewRows(stored, gradient.indices, new))
            else:
                stored.copy_(new)
        return left

    @property
    def _decays(self) -> bool:
        return self.penalty.mode == "decay" and bool(self.penalty.l1 or self.penalty.l2)

    def _decayed(self, weight: Tensor) -> Tensor:
        return weight * (1 - 2 * self.penalty.l2) - self.penalty.l1 * weight.sign()
