"""One training step: gradients, then the update. It runs eagerly, or as one function to trace and compile."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from onnxfit.errors import TrainingFailed
from onnxfit.graph.stored import Array
from onnxfit.losses.base import Count
from onnxfit.planning.plan import Plan
from onnxfit.runtime.module import OnnxModule
from onnxfit.runtime.sparse import SparseTable
from onnxfit.runtime.values import is_concrete, on_device
from onnxfit.training.initialisation import nonzero_places
from onnxfit.training.objective.anchor import Anchor
from onnxfit.training.objective.objective import Objective, total
from onnxfit.training.objective.tally import CurveLayout
from onnxfit.training.optim.gradients import Accumulator, Gradients, LossScale, clip, mask, numbers
from onnxfit.training.optim.groups import NewRows, WeightGroup
from onnxfit.training.team import Team

_MOST_HALVINGS = 50


class Summed(NamedTuple):
    """Over all the batches of a step."""

    gradients: Gradients
    losses: list[Tensor]
    counts: list[Count]
    rows: int


class Step:
    def __init__(self, plan: Plan, module: OnnxModule) -> None:
        self.spec, self.module, self.device = plan.spec, module, module.options.device
        self.anchor = Anchor(plan, module)
        self.objective = Objective(plan, module, self.anchor)
        self.groups = [WeightGroup(group, module.weights, plan.length.steps) for group in plan.groups]
        self.sparse = [name for group in plan.groups for name in group.sparse]
        self.dense = [name for name in plan.trained if name not in self.sparse]
        penalties = [name for name in ("l1", "l2") if any(getattr(group.penalty, name) for group in self.groups)]
        self._penalty_names = penalties
        on_outputs = ["outputs"] if self.anchor.holds_outputs else []
        on_weights = ["weights"] if self.anchor.holds_weights else []
        self.curves = CurveLayout(plan.train.terms, [*on_outputs, *penalties, *on_weights])
        self._nonzero = {name: nonzero_places(plan, name).to(self.device) for name in plan.zeros_kept}
        self.loss_scale = LossScale.first_state(self.device) if plan.spec.precision == "fp16" else None
        self._first_scale = None if self.loss_scale is None else self.loss_scale.clone()
        self.updates = 0
        self.team = Team()

    def calibrate(self, flat_batch: Sequence[Any]) -> None:
        """In fp16, lower the loss scale until this batch's gradients are finite, or the first steps would be lost."""
        if self.loss_scale is None or self._first_scale is None:
            return
        self.objective.network.eval()
        for _ in range(_MOST_HALVINGS):
            if self.gradients(flat_batch, self.module.weights, self.loss_scale)[1]:
                self._first_scale.copy_(self.loss_scale)
                return
        raise TrainingFailed("The model's gradients overflow in fp16 at any scale. Use bf16 or fp32.", "diverged")

    def state(self) -> list[Tensor]:
        """Every tensor that lasts from step to step, in the order that `whole` takes them."""
        slots = [slot for group in self.groups for each in group.slots.values() for slot in each.values()]
        scale = [] if self.loss_scale is None else [self.loss_scale]
        return [*(weight.detach() for weight in self.module.weights.values()), *scale, *slots]

    def forget(self) -> None:
        """Set all but the weights back to the state before the first step."""
        self.updates = 0
        for group in self.groups:
            group.forget()
        if self.loss_scale is not None and self._first_scale is not None:
            self.loss_scale.copy_(self._first_scale)

    def eager(self, flat_batch: Sequence[Any], rates: Sequence[float], rows_of_all: int | None = None) -> Tensor:
        """Returns the measures, as `CurveLayout` lays them out."""
        gradients, finite, measures = self.gradients(flat_batch, self.module.weights, self.loss_scale, rows_of_all)
        if finite is not None and not finite:
            self.count_updates(1)  # as `whole` does, which cannot tell the host
            return measures
        self.updates += 1
        for group, rate in zip(self.groups, rates, strict=True):
            group.step(gradients, rate, self.updates)
        return measures

    def whole(
        self, state: Sequence[Tensor], flat_batch: Sequence[Tensor], factors: Tensor
    ) -> tuple[Tensor, list[NewRows]]:
        """What `eager` does, touching nothing but its arguments. It updates `state` in place, but for sparse tables."""
        rest, each_factor = iter(state), iter(factors.unbind())
        weights = {name: next(rest) for name in self.module.weights}
        leaves = {name: weights[name].detach().requires_grad_() for name in self.dense}
        scale = None if self.loss_scale is None else next(rest)
        gradients, finite, measures = self.gradients(flat_batch, weights | leaves, scale)
        left = []
        for group in self.groups:
            own = [next(each_factor) for _ in range(group.factor_count)]
            for name, slots in group.slots.items():
                left += group.apply(
                    weights[name], gradients.get(name), {slot: next(rest) for slot in slots}, own, finite
                )
        return measures, left

    def factors(self, rates: Array) -> Tensor:
        """For the next steps, from their rates by group: one row each, as `whole` takes it."""
        steps = np.arange(self.updates + 1, self.updates + 1 + len(rates), dtype=np.float64)
        columns = [each for at, group in enumerate(self.groups) for each in group.rule.factors(rates[:, at], steps)]
        return torch.from_numpy(np.stack(columns, axis=1)).to(self.device)

    def count_updates(self, made: int) -> None:
        """Tell the groups of updates that they did not make, so that they can take the next one."""
        self.updates += made
        for group in self.groups:
            group.count_updates(made)

    def gradient_size(self, flat_batch: Sequence[Any], names: Sequence[str]) -> float:
        """The root mean square of these weights' gradients."""
        gradients, _, _ = self.gradients(flat_batch, self.module.weights, None)
        found = [numbers(gradients[name]) for name in names if name in gradients]
        return math.sqrt(
            sum(float(each.double().square().sum()) for each in found) / max(sum(map(torch.numel, found)), 1)
        )

    def batch(self, rows: Array) -> list[Any]:
        """This process's part of these rows as a step takes it, with the module set to training."""
        self.objective.network.train()
        return on_device(self.objective.examples.take(self.own_rows(rows)), self.device)

    def own_rows(self, rows: Array) -> Array:
        """Those of a step's rows that this process takes."""
        return rows

    def rows_by_rank(self, rows: int) -> Array:
        """How a step's rows are divided."""
        return np.array([rows])

    def gradients(
        self,
        flat_batch: Sequence[Any],
        weights: Mapping[str, Tensor],
        scale_state: Tensor | None,
        rows_of_all: int | None = None,
    ) -> tuple[Gradients, Tensor | None, Tensor]:
        """The gradients as the update takes them; in fp16, whether they are finite; and the measures.

        A replica needs `rows_of_all` for a step that is not full, since its own rows do not tell.
        """
        scale, penalties = None if scale_state is None else LossScale(scale_state), self._penalties(weights)
        gradients, losses, counts, rows = self._summed(flat_batch, weights, penalties, scale, rows_of_all)
        finite = scale.unscale(gradients) if scale else None
        mask(gradients, self._nonzero)
        clip(gradients, self.spec.clip_value, self.spec.clip_norm)
        return gradients, finite, self._stacked([*losses, *penalties, *counts, *[rows] * len(penalties)])

    def _summed(
        self,
        flat_batch: Sequence[Any],
        weights: Mapping[str, Tensor],
        penalties: list[Tensor],
        scale: LossScale | None,
        rows_of_all: int | None,
    ) -> Summed:
        rows, size = len(flat_batch[0]), self.spec.batch_size
        counts, sums, losses = self.objective.counts(flat_batch), Accumulator(), []
        for start in range(0, rows, size):
            part = flat_batch if rows <= size else [column[start : start + size] for column in flat_batch]
            tables = self._tables(weights)
            losses.append(self.objective.values(part, {**weights, **tables}, counts))
            self._differentiate(sums, losses[-1], [] if start else penalties, weights, tables, scale)
        return Summed(sums.gradients(), [total(list(each)) for each in zip(*losses, strict=True)], counts, rows)

    def _tables(self, weights: Mapping[str, Tensor]) -> dict[str, SparseTable]:
        return {name: SparseTable(weights[name]) for name in self.sparse}

    def _differentiate(
        self,
        sums: Accumulator,
        losses: list[Tensor],
        penalties: list[Tensor],
        weights: Mapping[str, Tensor],
        tables: dict[str, SparseTable],
        scale: LossScale | None,
    ) -> None:
        minimised = total([self.objective.weighted(losses), *penalties])
        sums.add(scale.scaled(minimised) if scale else minimised, {name: weights[name] for name in self.dense}, tables)

    def _penalties(self, weights: Mapping[str, Tensor]) -> list[Tensor]:
        by_group = [group.penalties(weights) for group in self.groups] if self._penalty_names else []
        found = [total([each[name] for each in by_group if name in each]) for name in self._penalty_names]
        return [*found, self.anchor.pull_on_weights(weights)] if self.anchor.holds_weights else found

    def _stacked(self, measures: list[Count]) -> Tensor:
        if isinstance(first := measures[0], Tensor) and first.is_cpu and is_concrete(first):
            # Reading a number costs less than any kernel, where there is no device to wait for.
            read = [each.item() if isinstance(each, Tensor) else each for each in measures]
            return torch.from_numpy(np.array(read, np.float64))
        return torch.stack([self._as_measure(each) for each in measures])

    def _as_measure(self, number: Count) -> Tensor:
        if isinstance(number, Tensor):
            return number.detach().double()
        return torch.full((), number, dtype=torch.float64, device=self.device)
