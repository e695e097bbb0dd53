"""Weights that share an optimizer, a schedule and a penalty."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from onnxfit.planning.weights.groups import GroupPlan
from onnxfit.runtime.values import CPU
from onnxfit.training.optim.gradients import Gradients, SparseRows
from onnxfit.training.optim.rules import Bundle, State, rule_for
from onnxfit.training.optim.schedules import Scheduler


class NewRows(NamedTuple):
    """Rows still to be written. A compiled step hands them out, as it would copy the whole table to write them."""

    table: Tensor
    indices: Tensor
    rows: Tensor

    def write(self) -> None:
        self.table.index_put_((self.indices,), self.rows)


class WeightGroup:
    def __init__(self, plan: GroupPlan, weights: Mapping[str, Tensor], total_steps: int) -> None:
        self.plan, self.penalty = plan, plan.penalty
        self.weights = {name: weights[name] for name in plan.weights}
        self.rate = None if plan.optimizer.learning_rate == "auto" else plan.optimizer.learning_rate
        self.scheduler = Scheduler(plan.schedule, total_steps)
        self.rule = rule_for(plan.optimizer)
        self.factor_count = len(self.rule.factors(np.ones(1), np.ones(1)))
        self.slots: dict[str, State] = {
            name: {slot: torch.full_like(weight, start) for slot, start in self.rule.slots().items()}
            for name, weight in self.weights.items()
        }
        by_type: dict[torch.dtype, list[str]] = {}
        self._without_kernel: list[str] = []
        for name, weight in self.weights.items():
            has_kernel = self.rule.has_kernel() and name not in plan.sparse
            (by_type.setdefault(weight.dtype, []) if has_kernel else self._without_kernel).append(name)
        device = next(iter(self.weights.values())).device if self.weights else CPU
        self._fused = self.rule.is_fused(device)
        counted = [name for names in by_type.values() for name in names if self.rule.counts_steps]
        self._counts = torch.zeros(len(counted), device=device if self._fused else CPU)
        self.step_counts = dict(zip(counted, self._counts.unbind(), strict=True))
        self._bundles = [(names, self.bundle(names)) for names in by_type.values()]

    def with_its_rate(self) -> GroupPlan:
        optimizer = self.plan.optimizer.model_copy(update={"learning_rate": "auto" if self.rate is None else self.rate})
        return replace(self.plan, optimizer=optimizer)

    def forget(self) -> None:
        """Set the optimizer's state back to that before the first step."""
        for slots in self.slots.values():
            for slot, start in self.rule.slots().items():
                slots[slot].fill_(start)
        self._counts.zero_()

    def count_updates(self, made: int) -> None:
        if self.step_counts:
            self._counts.add_(made)

    def penalties(self, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """`l1` and `l2`, where they are set. Only those in `loss` mode have a gradient."""
        found = {}
        for name, factor, size in (("l1", self.penalty.l1, torch.abs), ("l2", self.penalty.l2, torch.square)):
            if factor:
                total = factor * torch.stack([size(weights[each]).sum() for each in self.weights]).sum()
                found[name] = total if self.penalty.mode == "loss" else total.detach()
        return found

    def step(self, gradients: Gradients, rate: float, step: int) -> None:
        """One update, by torch's kernel where that can make it. It takes its gradients out of `gradients`."""
        if self._fused:
            self.count_updates(1)
        for names, bundle in self._bundles:
            found = {name: each for name in names if isinstance(each := gradients.pop(name, None), Tensor)}
            if len(found) < len(names):
                bundle = self.bundle(list(found))
                self._uncount([name for name in names if name not in found])
            if found:
                laid_out = list(map(laid_out_as, bundle.weights, found.values()))
                self.rule.run_kernel(Bundle(bundle.weights, laid_out, bundle.slots, bundle.counts), rate, step)
            for name in names if self.decays else ():
                weight = self.weights[name].detach()
                weight.copy_(self._decayed(weight))
        for name in self._without_kernel:
            numbers = torch.from_numpy(np.array(self.rule.factors(np.float64(rate), np.float64(step))))
            weight = self.weights[name].detach()
            for new in self.apply(weight, gradients.pop(name, None), self.slots[name], numbers.unbind()):
                new.write()

    def bundle(self, names: list[str]) -> Bundle:
        """With no gradients yet."""
        slots = {slot: [self.slots[name][slot] for name in names] for slot in self.rule.slots()}
        counts = [self.step_counts[name] for name in names] if self.step_counts else []
        return Bundle([self.weights[name].detach() for name in names], [], slots, counts)

    def _uncount(self, names: list[str]) -> None:
        """As in `torch.optim`, a step that gives a weight no gradient is no update of it."""
        if self._fused and self.step_counts:
            torch._foreach_sub_([self.step_counts[name] for name in names], 1)

    def updated(
        self, weight: Tensor, gradient: Tensor | None, slots: State, factors: Sequence[Tensor]
    ) -> tuple[Tensor, State]:
        """The update of one dense weight, as a pure function."""
        if gradient is not None:
            weight, slots = self.rule.update(weight, gradient, slots, [each.to(weight.dtype) for each in factors])
        return self._decayed(weight) if self.decays else weight, slots

    def apply(
        self,
        weight: Tensor,
        gradient: Tensor | SparseRows | None,
        slots: State,
        factors: Sequence[Tensor],
        wanted: Tensor | None = None,
    ) -> list[NewRows]:
        """Update a weight and its slots in place, unless `wanted` holds False. A sparse table's rows are returned."""
        if isinstance(gradient, SparseRows):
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
            if isinstance(gradient, SparseRows):
                left.append(NewRows(stored, gradient.indices, new))
            else:
                stored.copy_(new)
        return left

    @property
    def decays(self) -> bool:
        return self.penalty.mode == "decay" and bool(self.penalty.l1 or self.penalty.l2)

    def _decayed(self, weight: Tensor) -> Tensor:
        return weight * (1 - 2 * self.penalty.l2) - self.penalty.l1 * weight.sign()


def laid_out_as(weight: Tensor, gradient: Tensor) -> Tensor:
    """A fused kernel pairs numbers by their place in memory."""
    if gradient.stride() == weight.stride() or (gradient.is_contiguous() and weight.is_contiguous()):
        return gradient
    return torch.empty_like(weight).copy_(gradient)
