"""Weights that share an optimizer, a schedule and a penalty."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import chain
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from onnxfit.errors import InvalidSpec
from onnxfit.planning.weights.groups import GroupPlan
from onnxfit.runtime.values import CPU
from onnxfit.torch_internals.kernels import foreach_sub
from onnxfit.training.optim.gradients import Gradients, SparseRows
from onnxfit.training.optim.rules import rule_for
from onnxfit.training.optim.rules.base import KernelArguments, Slots
from onnxfit.training.optim.schedules import Scheduler


class NewRows(NamedTuple):
    """Updated rows of a table that are still to be written.

    A compiled step returns them, as it would copy the whole table to write them itself.
    """

    table: Tensor
    indices: Tensor
    rows: Tensor

    def write(self) -> None:
        self.table.index_put_((self.indices,), self.rows)


class WeightGroup:
    """An optimizer at work: a group's weights, its update rule, and the state that the rule keeps for each weight."""

    def __init__(self, plan: GroupPlan, weights: Mapping[str, Tensor], total_steps: int) -> None:
        self.plan, self.penalty = plan, plan.penalty
        self.weights = {name: weights[name] for name in plan.weights}
        self.rate = None if plan.optimizer.learning_rate == "auto" else plan.optimizer.learning_rate
        self.scheduler = Scheduler(plan.schedule, total_steps)
        self.rule = rule_for(plan.optimizer)
        if plan.sparse and not self.rule.is_elementwise:
            raise InvalidSpec(f"{plan.optimizer.kind} updates a whole weight at once. Set `sparse` to false.")
        self.factor_count = len(self.rule.factors(np.ones(1), np.ones(1)))
        self.slots: dict[str, Slots] = {
            name: {slot: torch.full_like(weight, start) for slot, start in self.rule.slots().items()}
            for name, weight in self.weights.items()
        }

        # In an eager step, one kernel call updates all dense weights of a dtype. The rest take the pure function.
        by_dtype: dict[torch.dtype, list[str]] = {}
        self._without_kernel: list[str] = []
        for name, weight in self.weights.items():
            if self.rule.has_kernel() and name not in plan.sparse:
                by_dtype.setdefault(weight.dtype, []).append(name)
            else:
                self._without_kernel.append(name)

        # The kernels' step counts are views of one tensor, so that one call increments them all.
        device = next(iter(self.weights.values())).device if self.weights else CPU
        self._fused = self.rule.is_fused(device)
        counted = list(chain(*by_dtype.values())) if self.rule.counts_steps else []
        self._counts = torch.zeros(len(counted), device=device if self._fused else CPU)
        self.step_counts = dict(zip(counted, self._counts.unbind(), strict=True))
        self._kernel_calls = [(names, self.kernel_arguments(names)) for names in by_dtype.values()]

    def with_its_rate(self) -> GroupPlan:
        """The group's plan, with the learning rate that it has now."""
        optimizer = self.plan.optimizer.model_copy(update={"learning_rate": "auto" if self.rate is None else self.rate})
        return replace(self.plan, optimizer=optimizer)

    def forget(self) -> None:
        """Set the optimizer's state back to that before the first step."""
        for slots in self.slots.values():
            for slot, start in self.rule.slots().items():
                slots[slot].fill_(start)
        self._counts.zero_()

    def count_updates(self, made: int) -> None:
        """Add to every weight's step count."""
        if self.step_counts:
            self._counts.add_(made)

    def penalties(self, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Compute the penalties `l1` and `l2`, where they are set. Only those in `loss` mode have a gradient."""
        penalties = {}
        for kind, factor, size in (("l1", self.penalty.l1, torch.abs), ("l2", self.penalty.l2, torch.square)):
            if factor:
                total = factor * torch.stack([size(weights[name]).sum() for name in self.weights]).sum()
                penalties[kind] = total if self.penalty.mode == "loss" else total.detach()
        return penalties

    def step(self, gradients: Gradients, rate: float, step: int) -> None:
        """Make one eager update, by the rule's kernel where it has one. It removes its gradients from `gradients`."""
        if self._fused:
            self.count_updates(1)
        for names, tensors in self._kernel_calls:
            dense = {name: gradient for name in names if isinstance(gradient := gradients.pop(name, None), Tensor)}
            if len(dense) < len(names):
                tensors = self.kernel_arguments(list(dense))
                self._uncount([name for name in names if name not in dense])
            if dense:
                laid_out = list(map(laid_out_as, tensors.weights, dense.values()))
                self.rule.run_kernel(
                    KernelArguments(tensors.weights, laid_out, tensors.slots, tensors.counts), rate, step
                )
            if self.decays:
                for name in names:
                    weight = self.weights[name].detach()
                    weight.copy_(self._decayed(weight))
        for name in self._without_kernel:
            factors = torch.from_numpy(np.array(self.rule.factors(np.float64(rate), np.float64(step))))
            weight = self.weights[name].detach()
            for new_rows in self.apply(weight, gradients.pop(name, None), self.slots[name], factors.unbind()):
                new_rows.write()

    def kernel_arguments(self, names: list[str]) -> KernelArguments:
        """Gather what the kernel takes for these weights, but for their gradients."""
        slots = {slot: [self.slots[name][slot] for name in names] for slot in self.rule.slots()}
        counts = [self.step_counts[name] for name in names] if self.step_counts else []
        return KernelArguments([self.weights[name].detach() for name in names], [], slots, counts)

    def _uncount(self, names: list[str]) -> None:
        """Take back these weights' count. As in `torch.optim`, a step that gives a weight no gradient is no update."""
        if self._fused and self.step_counts:
            foreach_sub([self.step_counts[name] for name in names], 1)

    def updated(
        self, weight: Tensor, gradient: Tensor | None, slots: Slots, factors: Sequence[Tensor]
    ) -> tuple[Tensor, Slots]:
        """Compute one dense weight's new value and new slots, as a pure function."""
        if gradient is not None:
            weight, slots = self.rule.update(weight, gradient, slots, [each.to(weight.dtype) for each in factors])
        if self.decays:
            weight = self._decayed(weight)
        return weight, slots

    def apply(
        self,
        weight: Tensor,
        gradient: Tensor | SparseRows | None,
        slots: Slots,
        factors: Sequence[Tensor],
        is_finite: Tensor | None = None,
    ) -> list[NewRows]:
        """Update a weight and its slots in place by the pure function, unless `is_finite` holds False.

        The new rows of a sparse table and of its slots are returned, for the caller to write.
        """
        if isinstance(gradient, SparseRows):
            # Repeated indices compute the same new row, so it does not matter which of them is written last.
            old_weight = weight.index_select(0, gradient.indices)
            old_slots = {slot: each.index_select(0, gradient.indices) for slot, each in slots.items()}
            factors = [each.to(weight.dtype) for each in factors]
            new_weight, new_slots = self.rule.for_rows().update(
                old_weight, gradient.for_each_index(), old_slots, factors
            )
        else:
            old_weight, old_slots = weight, slots
            new_weight, new_slots = self.updated(weight, gradient, slots, factors)

        changes = [(weight, old_weight, new_weight)]
        changes += [(slots[slot], old_slots[slot], new_slots[slot]) for slot in slots]
        unwritten = []
        for stored, old, new in changes:
            if is_finite is not None:
                new = torch.where(is_finite, new, old)
            if isinstance(gradient, SparseRows):
                unwritten.append(NewRows(stored, gradient.indices, new))
            else:
                stored.copy_(new)
        return unwritten

    @property
    def decays(self) -> bool:
        """Whether a penalty in `decay` mode shrinks the weights after each update."""
        return self.penalty.mode == "decay" and bool(self.penalty.l1 or self.penalty.l2)

    def _decayed(self, weight: Tensor) -> Tensor:
        return weight * (1 - 2 * self.penalty.l2) - self.penalty.l1 * weight.sign()


def laid_out_as(weight: Tensor, gradient: Tensor) -> Tensor:
    """The gradient in its weight's memory layout. A fused kernel pairs numbers by their place in memory."""
    if gradient.stride() == weight.stride() or (gradient.is_contiguous() and weight.is_contiguous()):
        return gradient
    return torch.empty_like(weight).copy_(gradient)
