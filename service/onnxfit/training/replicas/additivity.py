"""Finds out whether a batch's loss is the sum of the losses on each replica's share, as replicas assume.

A loss that the graph computes for the whole batch may be a mean or a sum. Only trying it out tells which. A loss that
`couples_rows` is exempt, since the step gives it the rows of all replicas.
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
from onnxfit.runtime.ops.rounding import unrounded
from onnxfit.runtime.registry import is_random_in_inference
from onnxfit.runtime.values import on_device
from onnxfit.schemas.descriptions import Notice
from onnxfit.training.objective.objective import Objective

_MOST_UNITS, _COPIES = 8, 4
_FEWEST_PROBES, _MOST_PROBES = 2, 32
_ROUNDING = 1e-4
_HOW_TO_FIX_STATISTICS = "Set `batch_norm` to `fixed`, or `replicas` to 1."


@dataclass(frozen=True)
class Additivity:
    """How each replica must scale its losses so that they add up to the batch's."""

    powers: list[int]  # for each loss: a share's value is multiplied by (the batch's rows / its own) to this power
    warnings: list[Notice]


@torch.no_grad()
@unrounded()
def probe_additivity(plan: Plan, module: OnnxModule) -> Additivity:
    """Try the losses on split batches. Raises `InvalidSpec` if the replicas could not stay in step."""
    _refuse_statistics_out_of_step(plan)
    objective = Objective(plan, module)
    objective.low_precision = None
    is_random = any(map(is_random_in_inference, plan.program.graph.walk()))
    probes: list[_Probe] = []
    random = np.random.default_rng(0)
    torch.manual_seed(0)  # every step seeds its own draws
    for _ in range(_MOST_PROBES):
        with suppress(NodeFailed):  # training will say which rows are at fault
            probes.append(_Probe(plan, objective, random))
        if not is_random and len(probes) >= _FEWEST_PROBES and None not in _powers(plan, probes):
            break
    refuse_groups_in_turn(plan, objective)

    terms = plan.train.terms
    measured = _powers(plan, probes)
    if unknown := [term.name for term, power in zip(terms, measured, strict=True) if power is None]:
        raise InvalidSpec(
            f"Replicas must know whether {listed(unknown)} is a sum or a mean over the rows, but it was zero or not "
            "finite on all rows that were tried. Set `replicas` to 1."
        )
    powers = [power or 0 for power in measured]
    unlike = []
    for index, term in enumerate(terms):
        if not term.couples_rows and not all(probe.adds_up(index, powers[index]) for probe in probes):
            unlike.append(term.name)
    if is_random or not unlike:
        return Additivity(powers, [])
    detail = (
        f"The rows of a batch affect each other in {listed(unlike)}, and each replica sees only its own. So the steps "
        "and the training curves differ from those of one replica."
    )
    return Additivity(powers, [Notice(code="replicas_differ", detail=detail)])


class _Probe:
    """Each loss on a random batch: whole, split unevenly in two, and on several copies of the first part."""

    def __init__(self, plan: Plan, objective: Objective, random: np.random.Generator) -> None:
        unit = plan.train.binding.fixed_rows or 1
        rows = random.choice(plan.train.rows, unit * max(3, min(_MOST_UNITS, plan.spec.batch_size // unit)))
        self._first_share = unit / len(rows)
        parts = (rows, rows[:unit], rows[unit:], np.tile(rows[:unit], _COPIES))
        batches = [on_device(plan.train.take(part), objective.device) for part in parts]
        counts = objective.counts(batches[0])
        self.whole, self.first, self.rest, self.copies = (
            [float(each) for each in objective.values(batch, None, counts)] for batch in batches
        )

    def adds_up(self, index: int, power: int) -> bool:
        """Whether the two parts' values of a loss, scaled with this power, sum to the whole batch's."""
        shares = self.first[index] / self._first_share**power + self.rest[index] / (1 - self._first_share) ** power
        return not abs(shares - self.whole[index]) > _ROUNDING * max(abs(self.whole[index]), 1e-2)


def _powers(plan: Plan, probes: list[_Probe]) -> list[int | None]:
    """Return each loss's power, as `Additivity` has it, or None for one that the probes do not reveal.

    Copies of a row multiply a sum and leave a mean as it is, which is a difference that noise does not hide.
    """

    def power(index: int) -> int | None:
        term = plan.train.terms[index]
        if term.couples_rows or not term.is_one_number:
            return 0
        sizes = np.abs([(probe.first[index], probe.copies[index]) for probe in probes]).reshape(-1, 2)
        one, copies = sizes[np.isfinite(sizes).all(axis=1)].sum(axis=0)
        if not (one and copies):
            return None
        return int(np.clip(round(math.log(copies / one, _COPIES)) - 1, -1, 1))

    return [power(index) for index in range(len(plan.train.terms))]


def _refuse_statistics_out_of_step(plan: Plan) -> None:
    """Refuse a BatchNorm that only some replicas might run, forward or backward: the others would wait for its sums."""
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
    """Refuse moving BatchNorm statistics in a model that runs its fixed-size batches one after the other."""
    if plan.statistics and (cause := objective.network.one_by_one):
        raise InvalidSpec(
            f"The model's batch size is fixed and {cause}, so replicas cannot share BatchNorm's statistics. "
            f"{_HOW_TO_FIX_STATISTICS}"
        )
