"""One training step: gradients, then the update. It runs eagerly, or as one function to trace and compile."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from onnxfit.graph.stored import Array
from onnxfit.planning.plan import Plan
from onnxfit.runtime.batches import BatchedModule
from onnxfit.runtime.module import OnnxModule
from onnxfit.training import losses
from onnxfit.training.groups import Group
from onnxfit.training.tally import Curves


class Step:
    def __init__(self, plan: Plan, module: OnnxModule) -> None:
        spec = plan.spec
        assert spec.schedule is not None
        self.examples, self.module, self.device = plan.train, module, module.options.device
        self.network = BatchedModule(module, plan.train.binding)
        weights = {name: module.weights[name] for name in plan.trained}
        self.groups = [Group(weights, spec.optimizer, spec.schedule, spec.penalty)]
        penalties = [name for name in ("l1", "l2") if any(getattr(group.penalty, name) for group in self.groups)]
        self.curves = Curves(plan.train.terms, penalties)
        self.updates = 0

    def state(self) -> list[Tensor]:
        """Every tensor that lasts from step to step, in the order that `whole` takes them."""
        slots = [slot for group in self.groups for each in group.slots.values() for slot in each.values()]
        return [*(weight.detach() for weight in self.module.weights.values()), *slots]

    def eager(self, flat_batch: Sequence[Any], rates: Sequence[float]) -> Tensor:
        """Returns the measures, as `Curves` lays them out."""
        objective, measures = self.objective(flat_batch, self.module.weights)
        if objective.requires_grad:  # a branch with no weights may have been taken
            objective.backward()
        for group, rate in zip(self.groups, rates, strict=True):
            group.step(rate)
        self.updates += 1
        return measures

    def whole(self, state: Sequence[Tensor], flat_batch: Sequence[Tensor], factors: Tensor) -> Tensor:
        """What `eager` does, touching nothing but its arguments. It updates `state` in place."""
        rest = iter(state)
        weights = {name: next(rest) for name in self.module.weights}
        leaves = {name: weights[name].detach().requires_grad_() for group in self.groups for name in group.weights}
        objective, measures = self.objective(flat_batch, weights | leaves)
        found = torch.autograd.grad(objective, list(leaves.values()), allow_unused=True)
        gradients, numbers = dict(zip(leaves, found, strict=True)), iter(factors.unbind())
        for group in self.groups:
            own = [next(numbers) for _ in group.rule.factors(1.0, 1)]
            for name in group.weights:
                slots = {slot: next(rest) for slot in group.slots[name]}
                new_weight, new_slots = group.updated(weights[name], gradients[name], slots, own)
                weights[name].copy_(new_weight)
                for slot, values in new_slots.items():
                    slots[slot].copy_(values)
        return measures

    def factors(self, rates: Array) -> Tensor:
        """For the next steps, from their rates by group: one row each, as `whole` takes it."""
        steps = np.arange(self.updates + 1, self.updates + 1 + len(rates), dtype=np.float64)
        columns = [each for at, group in enumerate(self.groups) for each in group.rule.factors(rates[:, at], steps)]
        return torch.from_numpy(np.stack(columns, axis=1)).to(self.device)

    def count_updates(self, made: int) -> None:
        """Tell `torch.optim` of updates that `whole` made, so that it can take the next one."""
        self.updates += made
        if counts := [count for group in self.groups for count in group.step_counts.values()]:
            torch._foreach_add_(counts, made)

    def objective(self, flat_batch: Sequence[Any], weights: Mapping[str, Tensor]) -> tuple[Tensor, Tensor]:
        """What is minimised, and the measures."""
        batch = self.examples.batch(flat_batch)
        outputs = self.network(batch.inputs, batch.rows, weights)
        parts, pairs = [], []
        for term, target in zip(self.examples.terms, batch.targets, strict=True):
            summed = losses.total(term, losses.as_rows(term, outputs[term.reading.name], batch.rows), target)
            value, share = losses.reduced(term, summed, losses.count(term, target, batch.rows), batch.rows)
            parts.append(value if term.spec.weight == 1 else term.spec.weight * value)
            pairs.append((value, share))
        penalties = [group.penalties(weights) for group in self.groups]
        for name in self.curves.penalties:
            parts.append(_sum([each[name] for each in penalties if name in each]))
            pairs.append((parts[-1], batch.rows))
        numbers = [self._as_measure(pair[side]) for side in (0, 1) for pair in pairs]
        return _sum(parts), torch.stack(numbers)

    def _as_measure(self, number: Tensor | int) -> Tensor:
        if isinstance(number, Tensor):
            return number.detach().double()
        return torch.full((), number, dtype=torch.float64, device=self.device)


def _sum(parts: list[Tensor]) -> Tensor:
    return sum(parts[1:], parts[0])
