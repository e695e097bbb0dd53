"""A step on one replica: its share's gradients, their sum over all replicas, and the same update as everywhere."""

from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from onnxfit.graph.stored import Array
from onnxfit.losses.base import Count
from onnxfit.planning.plan import Plan
from onnxfit.runtime.collectives import SharedBatch, Sums, sharing
from onnxfit.runtime.module import OnnxModule
from onnxfit.training.objective.objective import total
from onnxfit.training.optim.gradients import Accumulator, LossScale
from onnxfit.training.replicas.reduction import gather_rows, sum_dense
from onnxfit.training.replicas.shares import BatchPart, Share
from onnxfit.training.step.step import Step, Summed
from onnxfit.training.team import Team


class ReplicatedStep(Step):
    def __init__(self, plan: Plan, module: OnnxModule, team: Team, powers: Sequence[int]) -> None:
        """`powers` are those of `additivity.Additivity`."""
        super().__init__(plan, module)
        self.team, self._full_size = team, plan.length.rows_per_step
        self._powers = [*powers, 0] if self.anchor.holds_outputs else powers
        unit = plan.train.binding.fixed_rows or 1
        self.share_of = cache(lambda rows: Share(rows, plan.spec.batch_size, unit, team.rank, team.size))

    def own_rows(self, rows: Array) -> Array:
        return rows[self.share_of(len(rows)).places]

    def rows_by_rank(self, rows: int) -> Array:
        return self.share_of(rows).rows_by_rank

    def _summed(
        self,
        flat_batch: Sequence[Any],
        weights: Mapping[str, Tensor],
        penalties: list[Tensor],
        scale: LossScale | None,
        rows_of_all: int | None,
    ) -> Summed:
        share, sums, own = self.share_of(rows_of_all or self._full_size), Sums(), Accumulator()
        batches = _cut(flat_batch, share)
        counts, losses = self._counts(batches, share, sums), []
        for at, (part, batch) in enumerate(batches):
            tables = self._tables(weights)
            with sharing(SharedBatch(sums, part.rows_of_all, part.is_stand_in)):
                values = self.objective.values(batch, {**weights, **tables}, counts)
            losses.append([_as_share(value, power, part) for value, power in zip(values, self._powers, strict=True)])
            parts_of_penalties = [] if at else [each / self.team.size for each in penalties]
            self._differentiate(own, losses[-1], parts_of_penalties, weights, tables, scale)
        values = [total(list(each)) for each in zip(*losses, strict=True)]
        values = sum_dense(own, {name: weights[name] for name in self.dense}, values, sums)
        gather_rows(own, {name: weights[name] for name in self.sparse}, self.team)
        return Summed(own.gradients(), values, counts, share.rows_of_all)

    def _counts(self, batches: list[tuple[BatchPart, list[Any]]], share: Share, sums: Sums) -> list[Count]:
        """Of the whole step. Those that are plain numbers follow from its size, and need no exchange."""
        counts = self.objective.counts(batches[0][1], share.rows_of_all)
        if weighed := [at for at, count in enumerate(counts) if isinstance(count, Tensor)]:
            own = []
            for part, batch in batches:
                found = self.objective.counts(batch)
                own.append(torch.stack([self._as_measure(found[at]) for at in weighed]) * int(not part.is_stand_in))
            for at, count in zip(weighed, sums.over_replicas(total(own)).unbind(), strict=True):
                counts[at] = count
        return counts


def _cut(flat_batch: Sequence[Any], share: Share) -> list[tuple[BatchPart, list[Any]]]:
    batches, start = [], 0
    for part in share.parts:
        stop = start + part.stop - part.start
        batches.append((part, [column[start:stop] for column in flat_batch]))
        start = stop
    return batches


def _as_share(value: Tensor, power: int, part: BatchPart) -> Tensor:
    factor = 0 if part.is_stand_in else (part.rows_of_all / (part.stop - part.start)) ** power
    return value if factor == 1 else value * factor
