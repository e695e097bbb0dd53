"""One training step: gradients, then the update. It runs eagerly, or as one function to trace and compile."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from onnxfit.errors import TrainingFailed, first_line
from onnxfit.graph.stored import Array
from onnxfit.losses.base import Count
from onnxfit.planning.plan import Plan
from onnxfit.runtime import clips
from onnxfit.runtime.interpreter import NodeFailed
from onnxfit.runtime.module import OnnxModule
from onnxfit.runtime.sparse import SparseTable
from onnxfit.runtime.values import is_concrete, on_device
from onnxfit.training.initialisation import nonzero_places
from onnxfit.training.objective.anchor import Anchor
from onnxfit.training.objective.objective import Objective, sum_over_batches, total
from onnxfit.training.objective.tally import CurveLayout
from onnxfit.training.optim.gradients import GradientAccumulator, Gradients, LossScale, clip, mask, numbers
from onnxfit.training.optim.groups import NewRows, WeightGroup
from onnxfit.training.step.coupling import Coupling
from onnxfit.training.step.pieces import Piece, PieceLosses, in_batches
from onnxfit.training.team import Team

_MOST_HALVINGS = 50


class NotCompilable(Exception):
    """The step has to run eagerly. The message says why."""

    @classmethod
    def because_of(cls, error: Exception) -> "NotCompilable":
        """Explain an error that `Step.whole` has raised while it was being traced or recorded."""
        if isinstance(error, NodeFailed):
            return cls(f"{error.node.label} needs the values in a batch, so it cannot be traced")
        return cls(f"tracing failed: {first_line(error)}")


class StepTotals(NamedTuple):
    """Gradients and losses, accumulated over all the batches of a step."""

    gradients: Gradients
    losses: list[Tensor]
    counts: list[Count]
    rows: int


class Step:
    """Computes a batch's gradients and updates the weights. It holds the optimizer's state.

    A flat batch is the list of tensors that `Examples.batch` lays out as inputs, targets and row weights. A step's
    measures are its losses and penalties, with the count that each stands for: see `CurveLayout`.
    """

    def __init__(self, plan: Plan, module: OnnxModule) -> None:
        self.spec, self.module = plan.spec, module
        self.device = module.options.device
        self.anchor = Anchor(plan, module)
        self.objective = Objective(plan, module, self.anchor)
        self._coupling: Coupling | None = None
        if any(term.couples_rows for term in plan.train.terms):
            self._coupling = Coupling(plan, self.objective)
        self.groups = [WeightGroup(group, module.weights, plan.length.steps) for group in plan.groups]
        self.sparse = [name for group in plan.groups for name in group.sparse]  # tables with row-wise gradients
        self.dense = [name for name in plan.trained if name not in self.sparse]
        self._penalty_names = [
            name for name in ("l1", "l2") if any(getattr(group.penalty, name) for group in self.groups)
        ]

        # In the order in which `gradients` measures them.
        penalty_curves = list(self._penalty_names)
        if self.anchor.holds_outputs:
            penalty_curves.insert(0, "outputs")
        if self.anchor.holds_weights:
            penalty_curves.append("weights")
        self.curves = CurveLayout(plan.train.terms, penalty_curves)

        self._nonzero = {name: nonzero_places(plan, name).to(self.device) for name in plan.zeros_kept}
        self.loss_scale: Tensor | None = None
        self._first_scale: Tensor | None = None
        if plan.spec.precision == "fp16":
            self.loss_scale = LossScale.first_state(self.device)
            self._first_scale = self.loss_scale.clone()
        self.updates = 0
        self.team = Team()

    def calibrate(self, flat_batch: Sequence[Any]) -> None:
        """In fp16, lower the loss scale until this batch's gradients are finite, or the first steps would be lost."""
        if self.loss_scale is None or self._first_scale is None:
            return
        self.objective.network.eval()
        for _ in range(_MOST_HALVINGS):
            _, finite, _ = self.gradients(flat_batch, self.module.weights, self.loss_scale)  # overflow halves the scale
            if finite:
                self._first_scale.copy_(self.loss_scale)
                return
        raise TrainingFailed("The model's gradients overflow in fp16 at any scale. Use bf16 or fp32.", "diverged")

    def state(self) -> list[Tensor]:
        """Return every tensor that lasts from step to step, in the order that `whole` takes them."""
        tensors = [weight.detach() for weight in self.module.weights.values()]
        if self.loss_scale is not None:
            tensors.append(self.loss_scale)
        for group in self.groups:
            for slots in group.slots.values():
                tensors += slots.values()
        return tensors

    def forget(self) -> None:
        """Reset the optimizer and the loss scale to their state before the first step. The weights stay."""
        self.updates = 0
        for group in self.groups:
            group.forget()
        if self.loss_scale is not None and self._first_scale is not None:
            self.loss_scale.copy_(self._first_scale)

    def eager(self, flat_batch: Sequence[Any], rates: Sequence[float], rows_of_all: int | None = None) -> Tensor:
        """Take one step in eager mode, with a rate for each group. Returns its measures."""
        gradients, finite, measures = self.gradients(flat_batch, self.module.weights, self.loss_scale, rows_of_all)
        if finite is not None and not finite:
            self.count_updates(1)  # the skipped update still counts, as it must in `whole`
            return measures
        self.updates += 1
        for group, rate in zip(self.groups, rates, strict=True):
            group.step(gradients, rate, self.updates)
        return measures

    @property
    def why_not_recordable(self) -> str | None:
        """Why no record of this step's calls on tensors could repeat it, if that is so."""
        if self.objective.examples.binding.clips:
            return clips.WHY_NOT_RECORDABLE
        return self._coupling.why_not_recordable if self._coupling else None

    def require_compilable(self, flat_batch: Sequence[Any]) -> None:
        """Raise `NotCompilable` if it is clear beforehand that `whole` cannot be traced."""
        if not all(isinstance(each, Tensor) for each in flat_batch):
            raise NotCompilable("the model takes text, or a type that torch lacks")
        for loss in self.objective.losses:
            if loss.why_not_traceable:
                raise NotCompilable(loss.why_not_traceable)
        if self.why_not_recordable:
            raise NotCompilable(self.why_not_recordable)
        if self.sparse and self.team.size > 1:
            raise NotCompilable("replicas exchange as many rows of a sparse table as each has touched")

    def whole(
        self, state: Sequence[Tensor], flat_batch: Sequence[Tensor], factors: Tensor, rows_of_all: int | None = None
    ) -> tuple[Tensor, list[NewRows]]:
        """Take the same step as `eager`, touching nothing but the arguments, so that it can be traced.

        It updates `state` in place. The new rows of sparse tables are returned instead, after the measures.
        """
        tensors, next_factors = iter(state), iter(factors.unbind())
        weights = {name: next(tensors) for name in self.module.weights}
        leaves = {name: weights[name].detach().requires_grad_() for name in self.dense}
        scale = None if self.loss_scale is None else next(tensors)
        gradients, finite, measures = self.gradients(flat_batch, weights | leaves, scale, rows_of_all)
        new_rows = []
        for group in self.groups:
            group_factors = [next(next_factors) for _ in range(group.factor_count)]
            for name, slot_names in group.slots.items():
                slots = {slot: next(tensors) for slot in slot_names}
                new_rows += group.apply(weights[name], gradients.get(name), slots, group_factors, finite)
        return measures, new_rows

    def factors(self, rates: Array) -> Tensor:
        """Compute the optimizers' scalar factors for the next steps: a row for each step, as `whole` takes it.

        `rates` is [steps, weight groups].
        """
        steps = np.arange(self.updates + 1, self.updates + 1 + len(rates), dtype=np.float64)
        columns: list[Array] = []
        for index, group in enumerate(self.groups):
            columns += group.rule.factors(rates[:, index], steps)
        return torch.from_numpy(np.stack(columns, axis=1)).to(self.device)

    def count_updates(self, made: int) -> None:
        """Count updates that were made or skipped outside `eager`, so that the groups can take the next one."""
        self.updates += made
        for group in self.groups:
            group.count_updates(made)

    def gradient_size(self, flat_batch: Sequence[Any], names: Sequence[str]) -> float:
        """Return the root mean square of these weights' gradients."""
        gradients, _, _ = self.gradients(flat_batch, self.module.weights, None)
        tensors = [numbers(gradients[name]) for name in names if name in gradients]
        squares = sum(float(tensor.double().square().sum()) for tensor in tensors)
        count = sum(map(torch.numel, tensors))
        return math.sqrt(squares / max(count, 1))

    def batch(self, rows: Array) -> list[Any]:
        """Return this process's part of these rows as a flat batch, and put the module in training mode."""
        self.objective.network.train()
        return on_device(self.objective.examples.take(self.own_rows(rows)), self.device)

    def own_rows(self, rows: Array) -> Array:
        """Return those of a step's rows that this process trains on."""
        return rows

    def rows_by_rank(self, rows: int) -> Array:
        """Return how many of a step's rows each replica trains on."""
        return np.array([rows])

    def gradients(
        self,
        flat_batch: Sequence[Any],
        weights: Mapping[str, Tensor],
        scale_state: Tensor | None,
        rows_of_all: int | None = None,
    ) -> tuple[Gradients, Tensor | None, Tensor]:
        """Run the forward and backward passes, and prepare the gradients for the update.

        Returns the gradients, whether they are finite (None unless in fp16), and the measures. A replica needs
        `rows_of_all` for a short step, since its own rows do not tell the step's size.
        """
        scale = None if scale_state is None else LossScale(scale_state)
        penalties = self._penalties(weights)
        gradients, losses, counts, rows = self._accumulate(flat_batch, weights, penalties, scale, rows_of_all)

        finite = None
        if scale:
            finite = scale.unscale(gradients)
        mask(gradients, self._nonzero)  # for `keep_zeros`
        clip(gradients, self.spec.clip_value, self.spec.clip_norm)

        penalty_counts = [rows] * len(penalties)
        measures = self._stack_measures([*losses, *penalties, *counts, *penalty_counts])
        return gradients, finite, measures

    def _accumulate(
        self,
        flat_batch: Sequence[Any],
        weights: Mapping[str, Tensor],
        penalties: list[Tensor],
        scale: LossScale | None,
        rows_of_all: int | None,
    ) -> StepTotals:
        """Add up the gradients of a step's batches, of which there are several with `accumulation`."""
        rows, pieces = len(flat_batch[0]), in_batches(flat_batch, self.spec.batch_size)
        counts = self.objective.counts(flat_batch)  # of the whole step, so that the batches' losses add up to its mean
        accumulator = GradientAccumulator()
        by_batch = []
        for _, losses, tables in self._losses(pieces, rows, weights, counts):
            self._backward(accumulator, losses, penalties, weights, tables, scale)
            # A used graph's small nodes lie all over the heap, and would keep the next batch from reusing its memory.
            losses[:] = [loss.detach() for loss in losses]
            by_batch.append(losses)
            penalties = []  # they count once in a step
        return StepTotals(accumulator.gradients(), sum_over_batches(by_batch), counts, rows)

    def _losses(
        self, pieces: list[Piece], rows: int, weights: Mapping[str, Tensor], counts: list[Count]
    ) -> Iterator[PieceLosses]:
        """Run the forward passes of a step of so many `rows`, one piece at a time, and yield each piece's losses."""
        if self._coupling and (len(pieces) > 1 or self.team.size > 1):
            yield from self._coupling.losses(pieces, rows, weights, counts, lambda: self._tables(weights))
            return
        for piece in pieces:
            tables = self._tables(weights)
            with piece.running():
                losses = self.objective.values(piece.flat_batch, {**weights, **tables}, counts)
            yield PieceLosses(piece, losses, tables)

    def _tables(self, weights: Mapping[str, Tensor]) -> dict[str, SparseTable]:
        return {name: SparseTable(weights[name]) for name in self.sparse}

    def _backward(
        self,
        accumulator: GradientAccumulator,
        losses: list[Tensor],
        penalties: list[Tensor],
        weights: Mapping[str, Tensor],
        tables: dict[str, SparseTable],
        scale: LossScale | None,
    ) -> None:
        """Add the gradients of one batch's losses, and of the penalties, to the accumulator."""
        minimised = total([self.objective.weighted(losses), *penalties])
        if scale:
            minimised = scale.scaled(minimised)
        accumulator.add(minimised, {name: weights[name] for name in self.dense}, tables)

    def _penalties(self, weights: Mapping[str, Tensor]) -> list[Tensor]:
        """Compute the penalties on the weights that the job has: `l1`, `l2` and `preserve.weights`."""
        penalties = []
        if self._penalty_names:
            by_group = [group.penalties(weights) for group in self.groups]
            for name in self._penalty_names:
                penalties.append(total([of_group[name] for of_group in by_group if name in of_group]))
        if self.anchor.holds_weights:
            penalties.append(self.anchor.pull_on_weights(weights))
        return penalties

    def _stack_measures(self, measures: list[Count]) -> Tensor:
        """Join tensors and plain numbers into one vector of doubles."""
        first = measures[0]
        if isinstance(first, Tensor) and first.is_cpu and is_concrete(first):
            # Reading a number costs less than any kernel, where there is no device to wait for.
            read = [each.item() if isinstance(each, Tensor) else each for each in measures]
            return torch.from_numpy(np.array(read, np.float64))
        return torch.stack([self._as_measure(each) for each in measures])

    def _as_measure(self, number: Count) -> Tensor:
        if isinstance(number, Tensor):
            return number.detach().double()
        return torch.full((), number, dtype=torch.float64, device=self.device)
