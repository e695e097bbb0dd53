"""A step on one replica: its share's gradients, their sum over all replicas, and the same update as everywhere."""

from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from onnxfit.graph.stored import Array
from onnxfit.losses.base import Count
from onnxfit.planning.plan import Plan
from onnxfit.runtime.collectives import ReplicaSums, SharedBatch
from onnxfit.runtime.module import OnnxModule
from onnxfit.training.objective.objective import sum_over_batches, total
from onnxfit.training.optim.gradients import GradientAccumulator, LossScale
from onnxfit.training.replicas.reduction import gather_rows, sum_dense
from onnxfit.training.replicas.shares import ReplicaShare
from onnxfit.training.step.pieces import Piece
from onnxfit.training.step.step import Step, StepTotals
from onnxfit.training.team import Team


class ReplicatedStep(Step):
    """A `Step` that trains on this replica's share of the rows, and sums the gradients over all replicas."""

    def __init__(self, plan: Plan, module: OnnxModule, team: Team, powers: Sequence[int]) -> None:
        """`powers` are those of `additivity.Additivity`."""
        super().__init__(plan, module)
        self.team = team
        self._full_size = plan.length.rows_per_step
        self._powers = list(powers)
        if self.anchor.holds_outputs:  # its penalty counts as one more loss
            self._powers.append(0)
        unit = plan.train.binding.fixed_rows or 1
        self.share_of = cache(lambda rows: ReplicaShare(rows, plan.spec.batch_size, unit, team.rank, team.size))

    def own_rows(self, rows: Array) -> Array:
        return rows[self.share_of(len(rows)).places]

    def rows_by_rank(self, rows: int) -> Array:
        return self.share_of(rows).rows_by_rank

    def _accumulate(
        self,
        flat_batch: Sequence[Any],
        weights: Mapping[str, Tensor],
        penalties: list[Tensor],
        scale: LossScale | None,
        rows_of_all: int | None,
    ) -> StepTotals:
        share = self.share_of(rows_of_all or self._full_size)
        sums, own = ReplicaSums(), GradientAccumulator()
        pieces = _pieces(flat_batch, share, sums)
        counts = self._counts(pieces, share, sums)

        by_batch: list[list[Tensor]] = []
        for piece, values, tables in self._losses(pieces, share.rows_of_all, weights, counts):
            losses = [_as_share(value, power, piece) for value, power in zip(values, self._powers, strict=True)]
            own_penalties = [penalty / self.team.size for penalty in penalties]  # every replica adds its part
            self._backward(own, losses, own_penalties, weights, tables, scale)
            by_batch.append(losses)
            penalties = []  # they count once in a step

        values = sum_over_batches(by_batch)
        values = sum_dense(own, {name: weights[name] for name in self.dense}, values, sums)
        gather_rows(own, {name: weights[name] for name in self.sparse}, self.team)
        return StepTotals(own.gradients(), values, counts, share.rows_of_all)

    def _counts(self, pieces: list[Piece], share: ReplicaShare, sums: ReplicaSums) -> list[Count]:
        """Return each loss's count over all replicas.

        Counts that are plain numbers follow from the step's size, and need no exchange.
        """
        counts = self.objective.counts(pieces[0].flat_batch, share.rows_of_all)
        if weighed := [index for index, count in enumerate(counts) if isinstance(count, Tensor)]:
            own = []
            for piece in pieces:
                of_batch = self.objective.counts(piece.flat_batch)
                stacked = torch.stack([self._as_measure(of_batch[index]) for index in weighed])
                own.append(stacked * int(not piece.is_stand_in))
            for index, count in zip(weighed, sums.over_replicas(total(own)).unbind(), strict=True):
                counts[index] = count
        return counts


def _pieces(flat_batch: Sequence[Any], share: ReplicaShare, sums: ReplicaSums) -> list[Piece]:
    """Split a replica's rows of a step into its part of each batch."""
    pieces, start = [], 0
    for part in share.parts:
        stop = start + part.stop - part.start
        shared = SharedBatch(sums, part.rows_of_all, part.is_stand_in)
        pieces.append(Piece([column[start:stop] for column in flat_batch], part.start, shared))
        start = stop
    return pieces


def _as_share(value: Tensor, power: int, piece: Piece) -> Tensor:
    """Scale a loss on this replica's rows, so that the replicas' values add up to the batch's."""
    assert piece.shared
    if piece.is_stand_in:
        return value * 0
    factor = (piece.shared.rows_of_all / piece.rows) ** power
    return value if factor == 1 else value * factor
