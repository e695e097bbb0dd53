"""Sorts the trained weights into groups, and fills in each group's optimizer, schedule and penalty."""

from collections.abc import Mapping
from dataclasses import dataclass

from onnxfit.errors import InvalidSpec, listed
from onnxfit.graph.ir import Program
from onnxfit.graph.weights import Weight
from onnxfit.planning.weight_patterns import matching
from onnxfit.spec import Adagrad, JobSpec, Optimizer, Penalty, Schedule, Sgd
from onnxfit.spec.schedules import Annealing, Steady


@dataclass(frozen=True)
class GroupPlan:
    place: int | None  # in the spec's `groups`; None for the weights that no group matches
    weights: list[str]
    sparse: list[str]  # those of them that are updated row by row
    optimizer: Optimizer
    schedule: Schedule
    penalty: Penalty


def plan_groups(
    spec: JobSpec, weights: Mapping[str, Weight], trained: list[str], program: Program, warmup_steps: int
) -> list[GroupPlan]:
    """The job's own group comes first, unless it is empty. `warmup_steps` goes with a rate of `auto`."""
    pulls = bool(spec.preserve and spec.preserve.weights)

    def planned(place: int | None, names: list[str]) -> GroupPlan:
        own = spec if place is None else spec.groups[place]
        optimizer, penalty = own.optimizer or spec.optimizer, own.penalty or spec.penalty
        annealed = Annealing(kind="cosine", warmup_steps=warmup_steps)
        schedule = own.schedule or spec.schedule or (annealed if optimizer.learning_rate == "auto" else Steady())
        tables = [name for name in names if _is_only_looked_up(program, name)]
        if optimizer.sparse and tables and (penalty.l1 or penalty.l2 or pulls):
            raise InvalidSpec(
                f"`sparse` updates leave most rows of {listed(tables)} alone, so they cannot apply a `penalty` or "
                "`preserve.weights`."
            )
        if place is not None and own.optimizer and optimizer.sparse and not tables:
            raise InvalidSpec(f"`groups[{place}]` is `sparse`, but has no table that the graph only looks rows up in.")
        wanted = optimizer.sparse
        if wanted is None:
            wanted = _changes_no_result(optimizer, penalty) and not pulls
        sparse = tables if wanted else []
        return GroupPlan(place, names, sparse, optimizer.model_copy(update={"sparse": bool(sparse)}), schedule, penalty)

    groups = [planned(place, names) for place, names in _members(spec, weights, trained).items()]
    asked = any(each and each.sparse for each in (spec.optimizer, *(group.optimizer for group in spec.groups)))
    if asked and not any(group.sparse for group in groups):
        raise InvalidSpec("`sparse` needs a trained table that the graph only looks rows up in, and there is none.")
    return groups


def has_auto_rate(spec: JobSpec, weights: Mapping[str, Weight], trained: list[str]) -> bool:
    """Whether any trained weight's rate is left to onnxfit."""
    sections = [spec if place is None else spec.groups[place] for place in _members(spec, weights, trained)]
    return any((own.optimizer or spec.optimizer).learning_rate == "auto" for own in sections)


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
    left = list(trained)
    members: dict[int | None, list[str]] = {}
    for place, group in enumerate(spec.groups):
        matched = {name for pattern in group.match for name in matching(weights, pattern, f"groups[{place}].match")}
        members[place] = [name for name in left if name in matched]
        left = [name for name in left if name not in matched]
        if not members[place]:
            why = "each is frozen, out of the loss's reach, or in an earlier group"
            raise InvalidSpec(f"`groups[{place}]` has no weights to train: of {listed(sorted(matched))}, {why}.")
    return {None: left, **members} if left else members


def _changes_no_result(optimizer: Optimizer, penalty: Penalty) -> bool:
    """Whether a row with no gradient stays as it is anyway."""
    still = isinstance(optimizer, Adagrad) or (isinstance(optimizer, Sgd) and not optimizer.momentum)
    return still and not (optimizer.weight_decay or penalty.l1 or penalty.l2)


def _is_only_looked_up(program: Program, name: str) -> bool:
    takers, rank = program.consumers.get(name, []), len(program.stored[name].shape)
    returned = any(name in body.outputs for node in program.graph.walk() for body in node.subgraphs.values())
    return not returned and all(
        (node.kind, position) == ("Gather", 0) and node.attributes.get("axis", 0) in (0, -rank)
        for node, position in takers
    )
