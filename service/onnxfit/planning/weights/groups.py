"""Sorts the trained weights into groups, and fills in each group's optimizer, schedule and penalty."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from onnxfit.errors import InvalidSpec, listed
from onnxfit.graph.ir import Program
from onnxfit.graph.roles import Role
from onnxfit.graph.weights import Weight
from onnxfit.planning.weight_patterns import matching
from onnxfit.spec import JobSpec, Optimizer, Penalty, Schedule
from onnxfit.spec.schedules import Annealing, Steady

_RATE_TIMES_WIDTH = 0.15


@dataclass(frozen=True)
class GroupPlan:
    """Trained weights that share an optimizer, a schedule and a penalty."""

    place: int | None  # in the spec's `groups`; None for the weights that no group matches
    weights: list[str]
    sparse: list[str]  # those of them that are updated row by row
    optimizer: Optimizer
    schedule: Schedule
    penalty: Penalty

    def at_rate(self, rate: float) -> "GroupPlan":
        """Return the group with this learning rate, rounded to two digits."""
        return replace(self, optimizer=self.optimizer.model_copy(update={"learning_rate": float(f"{rate:.2g}")}))


def plan_groups(
    spec: JobSpec, weights: Mapping[str, Weight], trained: list[str], program: Program, warmup_steps: int
) -> list[GroupPlan]:
    """Sort the trained weights into groups. The job's own group comes first, unless it is empty.

    `warmup_steps` is for the default schedule of a rate of `auto`.
    """
    members = _members(spec, weights, trained)
    groups = [_plan_group(spec, place, names, program, warmup_steps) for place, names in members.items()]
    optimizers = [spec.optimizer, *(group.optimizer for group in spec.groups)]
    asks_for_sparse = any(optimizer and optimizer.sparse for optimizer in optimizers)
    if asks_for_sparse and not any(group.sparse for group in groups):
        raise InvalidSpec("`sparse` needs a trained table that the graph only looks rows up in, and there is none.")
    return groups


def has_auto_rate(spec: JobSpec, weights: Mapping[str, Weight], trained: list[str]) -> bool:
    """Whether any trained weight's rate is left to onnxfit."""
    sections = [spec if place is None else spec.groups[place] for place in _members(spec, weights, trained)]
    return any((own.optimizer or spec.optimizer).learning_rate == "auto" for own in sections)


def usual_adam_rate(weights: Sequence[Weight]) -> float:
    """Guess Adam's rate for these weights. Wide layers add up many small changes, so they need smaller ones."""
    matrices = [weight for weight in weights if weight.role is Role.MATRIX]
    # Tables do not count, as they are read a row at a time.
    layers = [each for each in matrices if any(use.node.op_type != "Gather" for use in each.uses)]
    sizes = np.array([math.prod(each.stored.shape) for each in layers] or [100], np.float64)
    return _RATE_TIMES_WIDTH / math.sqrt(np.average(sizes, weights=sizes))


def with_groups(spec: JobSpec, groups: list[GroupPlan]) -> JobSpec:
    """The spec with these groups' settings written out. Schedules follow the length, so they wait for `epochs`."""
    own = list(spec.groups)
    for group in groups:
        settings: dict[str, object] = {"optimizer": group.optimizer, "penalty": group.penalty}
        if spec.epochs is not None:
            settings["schedule"] = group.schedule
        if group is groups[0]:  # if that is not the job's own, every group has all its settings, and these are unused
            spec = spec.model_copy(update=settings)
        if group.place is not None:
            own[group.place] = own[group.place].model_copy(update=settings)
    return spec.model_copy(update={"groups": own})


def _members(spec: JobSpec, weights: Mapping[str, Weight], trained: list[str]) -> dict[int | None, list[str]]:
    """Each group's weights, by its place in the spec. The job's own group, None, comes first unless it is empty."""
    unmatched = list(trained)
    members: dict[int | None, list[str]] = {}
    for place, group in enumerate(spec.groups):
        matched = {name for pattern in group.match for name in matching(weights, pattern, f"groups[{place}].match")}
        members[place] = [name for name in unmatched if name in matched]
        unmatched = [name for name in unmatched if name not in matched]
        if not members[place]:
            why = "each is frozen, out of the loss's reach, or in an earlier group"
            raise InvalidSpec(f"`groups[{place}]` has no weights to train: of {listed(sorted(matched))}, {why}.")
    return {None: unmatched, **members} if unmatched else members


def _plan_group(spec: JobSpec, place: int | None, names: list[str], program: Program, warmup_steps: int) -> GroupPlan:
    """Fill in one group's settings: its own where it has them, and else the job's."""
    own = spec if place is None else spec.groups[place]
    optimizer = own.optimizer or spec.optimizer
    penalty = own.penalty or spec.penalty
    schedule = own.schedule or spec.schedule or _default_schedule(optimizer, warmup_steps)

    tables = [name for name in names if _is_only_looked_up(program, name)]
    moves_all_rows = bool(penalty.l1 or penalty.l2 or (spec.preserve and spec.preserve.weights))
    if optimizer.sparse and tables and moves_all_rows:
        raise InvalidSpec(
            f"`sparse` updates leave most rows of {listed(tables)} alone, so they cannot apply a `penalty` or "
            "`preserve.weights`."
        )
    if place is not None and own.optimizer and optimizer.sparse and not tables:
        raise InvalidSpec(f"`groups[{place}]` is `sparse`, but has no table that the graph only looks rows up in.")
    is_sparse = optimizer.sparse
    if is_sparse is None:  # by default, only where a row with no gradient would stay as it is anyway
        is_sparse = optimizer.ignores_zero_gradients() and not (optimizer.weight_decay or moves_all_rows)
    sparse = tables if is_sparse else []
    return GroupPlan(place, names, sparse, optimizer.model_copy(update={"sparse": bool(sparse)}), schedule, penalty)


def _default_schedule(optimizer: Optimizer, warmup_steps: int) -> Schedule:
    if optimizer.learning_rate == "auto":
        return Annealing(kind="cosine", warmup_steps=warmup_steps)
    return Steady()


def _is_only_looked_up(program: Program, name: str) -> bool:
    """Whether the graph uses a weight only to gather whole rows from it, as from an embedding table."""
    rank = len(program.stored[name].shape)
    if name in program.returned_by:
        return False
    return all(
        (node.kind, position) == ("Gather", 0) and node.attributes.get("axis", 0) in (0, -rank)
        for node, position in program.consumers.get(name, [])
    )
