"""Whether a batch's loss is the sum of its shares' losses, as replicas take it to be.

A loss that the graph computes for the whole batch may be a mean or a sum. Only trying it out tells which.
"""

import math
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import torch

from onnxfit.errors import InvalidSpec, listed
from onnxfit.planning.plan import Plan
from onnxfit.runtime.interpreter import NodeFailed
from onnxfit.runtime.module import OnnxModule
from onnxfit.runtime.registry import draws_in_inference
from onnxfit.runtime.values import on_device
from onnxfit.schemas.descriptions import Notice
from onnxfit.training.objective.objective import Objective

_MOST_UNITS, _COPIES = 8, 4
_FEWEST_TRIALS, _MOST_TRIALS = 2, 32
_ROUNDING = 1e-4
_HOW_TO_FIX_STATISTICS = "Set `batch_norm` to `fixed`, or `replicas` to 1."


@dataclass(frozen=True)
class Additivity:
    powers: list[int]  # for each loss: a share's value is multiplied by (the batch's rows / its own) to this power
    warnings: list[Notice]


@torch.no_grad()
def try_sharing(plan: Plan, module: OnnxModule) -> Additivity:
    """Raises `InvalidSpec` if the replicas could not keep in step."""
    _refuse_statistics_out_of_step(plan)
    objective = Objective(plan, module)
    objective.low_precision = None
    draws = any(map(draws_in_inference, plan.program.graph.walk()))
    trials: list[_Trial] = []
    chance = np.random.default_rng(0)
    torch.manual_seed(0)  # every step seeds its own draws
    for _ in range(_MOST_TRIALS):
        with suppress(NodeFailed):  # training will say which rows are at fault
            trials.append(_Trial(plan, objective, chance))
        if not draws and len(trials) >= _FEWEST_TRIALS and None not in _powers(plan, trials):
            break
    refuse_groups_in_turn(plan, objective)
    terms, found = plan.train.terms, _powers(plan, trials)
    if unknown := [term.name for term, power in zip(terms, found, strict=True) if power is None]:
        raise InvalidSpec(
            f"Replicas must know whether {listed(unknown)} is a sum or a mean over the rows, but it was zero or not "
            "finite on all rows that were tried. Set `replicas` to 1."
        )
    powers = [power or 0 for power in found]
    unlike = [term.name for at, term in enumerate(terms) if not all(each.adds_up(at, powers[at]) for each in trials)]
    if draws or not unlike:
        return Additivity(powers, [])
    detail = (
        f"The rows of a batch affect each other in {listed(unlike)}, and each replica sees only its own. So the steps "
        "and the training curves differ from those of one replica."
    )
    return Additivity(powers, [Notice(code="replicas_differ", detail=detail)])


class _Trial:
    """Each loss on some random rows: whole, cut unevenly, and for copies of the first cut."""

    def __init__(self, plan: Plan, objective: Objective, chance: np.random.Generator) -> None:
        unit = plan.train.binding.fixed_rows or 1
        rows = chance.choice(plan.train.rows, unit * max(3, min(_MOST_UNITS, plan.spec.batch_size // unit)))
        self._first_share = unit / len(rows)
        parts = (rows, rows[:unit], rows[unit:], np.tile(rows[:unit], _COPIES))
        batches = [on_device(plan.train.take(part), objective.device) for part in parts]
        counts = objective.counts(batches[0])
        self.whole, self.first, self.rest, self.copies = (
            [float(each) for each in objective.values(batch, None, counts)] for batch in batches
        )

    def adds_up(self, at: int, power: int) -> bool:
        shares = self.first[at] / self._first_share**power + self.rest[at] / (1 - self._first_share) ** power
        return not abs(shares - self.whole[at]) > _ROUNDING * max(abs(self.whole[at]), 1e-2)


def _powers(plan: Plan, trials: list[_Trial]) -> list[int | None]:
    """Copies of a row multiply a sum and leave a mean as it is, which is a difference that noise does not hide."""

    def power(at: int) -> int | None:
        sizes = np.abs([(each.first[at], each.copies[at]) for each in trials]).reshape(-1, 2)
        one, copies = sizes[np.isfinite(sizes).all(axis=1)].sum(axis=0)
        return int(np.clip(round(math.log(copies / one, _COPIES)) - 1, -1, 1)) if one and copies else None

    return [power(at) if term.is_one_number else 0 for at, term in enumerate(plan.train.terms)]


def _refuse_statistics_out_of_step(plan: Plan) -> None:
    """A replica that skipped a BatchNorm, forward or backward, would leave the others waiting for its sums."""
    graph = plan.program.graph
    avoidable = [node for node in plan.statistics if node not in graph.nodes]
    for choice in (node for node in graph.walk() if plan.statistics and node.kind == "If"):
        if choice not in graph.nodes or graph.pruned(choice.inputs).inputs:
            one, other = (set(graph.pruned(branch.captured()).nodes) for branch in choice.subgraphs.values())
            avoidable += [node for node in plan.statistics if node in one ^ other]
    if avoidable:
        raise InvalidSpec(
            f"Replicas cannot share the statistics of {listed(dict.fromkeys(node.label for node in avoidable))}, "
            f"within a loop or in only one branch of an If. {_HOW_TO_FIX_STATISTICS}"
        )


def refuse_groups_in_turn(plan: Plan, objective: Objective) -> None:
    if plan.statistics and (cause := objective.network.one_by_one):
        raise InvalidSpec(
            f"The model's batch size is fixed and {cause}, so replicas cannot share BatchNorm's statistics. "
            f"{_HOW_TO_FIX_STATISTICS}"
        )
