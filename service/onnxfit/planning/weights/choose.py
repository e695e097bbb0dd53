"""Chooses which weights train, and makes the working copy of the graph that trains them."""

from dataclasses import dataclass, field

import numpy as np

from onnxfit.errors import InvalidSpec, listed
from onnxfit.graph.estimators.mirrored_rows import mend_mirrored_rows, tie_mirrored_rows
from onnxfit.graph.files import OnnxFile
from onnxfit.graph.ir import Node, Program
from onnxfit.graph.merged_decoders import shared_with_the_cache_branch
from onnxfit.graph.outputs.readings import Reading
from onnxfit.graph.quantised.obstacles import obstacles_in
from onnxfit.graph.weights import Weight, statistics_of
from onnxfit.graph.weights.neighbours import STORED_ROWS
from onnxfit.planning.examples import Examples
from onnxfit.planning.findings import is_large
from onnxfit.planning.head.build import StartingModel
from onnxfit.planning.weight_patterns import pick_matrices, select
from onnxfit.planning.weights import lora
from onnxfit.planning.weights.feature_encoder import feature_encoder
from onnxfit.planning.weights.quantised import with_float_copies
from onnxfit.planning.weights.ranges import FollowingRanges, following_ranges
from onnxfit.planning.weights.solver_choice import with_the_solver
from onnxfit.planning.weights.tied_copies import copied_weights, tie_copies
from onnxfit.planning.weights.trainability import Trainability
from onnxfit.planning.weights.zeros import zeros_to_keep
from onnxfit.runtime.quantised.weights import WeightRounding
from onnxfit.schemas.descriptions import Notice
from onnxfit.spec import JobSpec


@dataclass(frozen=True)
class Trainable:
    """The weights that a job trains, and the working copy of the graph that trains them."""

    spec: JobSpec  # with the solver's choices made, if it is to be used
    program: Program  # the part of the model that the losses read
    weights: dict[str, Weight]  # all of the model's, with an adapted matrix as its base and its factors
    trained: list[str]
    adapters: list[lora.Adapter]
    statistics: dict[Node, list[str]]  # of the BatchNormalization nodes that may follow the data
    zeros_kept: list[str]
    keep_zeros: bool | list[str]  # the same, as the spec says it
    warnings: list[Notice]
    rounding: dict[str, WeightRounding] = field(default_factory=dict)
    following: FollowingRanges = field(default_factory=FollowingRanges)


def choose_trainable(spec: JobSpec, start: StartingModel, trainability: Trainability, examples: Examples) -> Trainable:
    """Choose the weights that train, and whether by L-BFGS or by gradient steps.

    Raises `InvalidSpec` if nothing would train, or if a weight that was picked cannot.
    """
    spec = _with_frozen_feature_encoder(spec, start, trainability, examples)
    readings = [term.reading for term in examples.terms]
    obstacles = obstacles_in(start.model.float_form, trainability.part(readings).graph.walk())
    if obstacles and not trainability.weights:
        raise InvalidSpec(f"The model cannot be trained. {' '.join(each.detail for each in obstacles)}", "quantised")
    matrices = []
    if spec.lora and spec.lora.merge:
        matrices = pick_matrices(spec.lora, trainability.program, trainability.weights, spec.freeze)
        matrices = [name for name in matrices if name not in start.head_weights]
    picked = select(trainability.weights, spec.train or [], spec.freeze)
    selected = _without(picked, [*matrices, *start.head_weights, *start.lora_factors, *start.lora_factors.values()])
    if any(trainability.weights[name].fixed_because == STORED_ROWS for name in picked) and not trainability.learned:
        reasons = " ".join(blocker.detail for blocker in trainability.blockers(readings))
        raise InvalidSpec(f"The model cannot be trained. {reasons}", "nearest_neighbours")
    selected += start.head_to_train(trainability.weights, spec.freeze) + list(start.lora_factors)
    if not selected and not matrices:
        raise InvalidSpec("`train` picks no weight that `freeze` leaves free, so nothing would be trained.")
    reached, warnings = _within_reach([*selected, *matrices], trainability, examples)
    if spec.lora and not spec.train:
        obstacles = obstacles_in(start.model.float_form, _inner_layers(trainability.part(readings), readings))
    if obstacles and not warnings:  # such layers have no weights that could have been picked
        warnings = [Notice(code="weights_unreached", detail=" ".join(each.detail for each in obstacles))]
    _require_in_both_branches(start.model, reached)
    trained = _without(reached, matrices)
    zeros_kept, keep_zeros = zeros_to_keep(spec, trainability.weights, reached)

    mend_mirrored_rows(start.model, trained)
    program = trainability.part(readings)
    if solved := with_the_solver(spec, start, program, trainability.weights, trained, examples):
        return Trainable(solved, program, trainability.weights, trained, [], {}, zeros_kept, keep_zeros, warnings)
    trained, left_out = _by_steps(trained, trainability, has_adapters=bool(matrices))
    copied = copied_weights((trainability.weights[name] for name in trained), examples.binding.fixed_rows)
    program = tie_mirrored_rows(tie_copies(program, copied), trained)
    statistics = _statistics(program, trainability, trained)
    weights = lora.with_their_matrices_names(trainability.weights, start.lora_factors)
    adapters: list[lora.Adapter] = []
    if spec.lora and spec.lora.merge:
        matrices = _among(matrices, reached)
        program, weights, adapters = lora.adapt(program, weights, matrices, zeros_kept, spec.lora, spec.seed)
        trained += [name for adapter in adapters for name in adapter.factors]
    program, rounding = with_float_copies(program, trained, spec.seed)
    trains_all = trainability.learned.intersection(program.stored).issubset(trained) and not adapters
    form = start.model.float_form
    following = following_ranges(form, program, [*trained, *matrices], trains_all)
    program = Program(program.graph, program.stored | {name: form.program.stored[name] for name in following.names})
    statistics = {program.producers[node.outputs[0]]: names for node, names in statistics.items()}  # as rewritten
    if spec.precision != "fp32" and any(program.stored[name].dtype == np.float64 for name in trained):
        raise InvalidSpec(f"`precision` {spec.precision} needs a model in single or half precision, not double.")
    zeros_kept = _among(zeros_kept, trained)  # an adapter keeps its own
    warnings += left_out
    return Trainable(
        spec, program, weights, trained, adapters, statistics, zeros_kept, keep_zeros, warnings, rounding, following
    )


def _with_frozen_feature_encoder(
    spec: JobSpec, start: StartingModel, trainability: Trainability, examples: Examples
) -> JobSpec:
    """Freeze the convolutions of a large pretrained speech model, unless the spec says what trains, or at what rate."""
    is_open = spec.train == ["*"] and not spec.groups and "freeze" not in spec.model_fields_set
    is_automatic = spec.optimizer.learning_rate == "auto" and spec.init == "keep"
    reads = any(term.spec.kind == "ctc" for term in examples.terms)
    if not (is_open and is_automatic and reads and is_large(start.model)):
        return spec
    return spec.model_copy(update={"freeze": feature_encoder(trainability.program, trainability.weights)})


def _among(names: list[str], others: list[str]) -> list[str]:
    kept = set(others)
    return [name for name in names if name in kept]


def _without(names: list[str], others: list[str]) -> list[str]:
    dropped = set(others)
    return [name for name in names if name not in dropped]


def _inner_layers(program: Program, readings: list[Reading]) -> list[Node]:
    """List the nodes without the lookups and the last layer, which LoRA is not expected to train."""
    last = {program.producers.get(program.origin(reading.name)) for reading in readings}
    return [node for node in program.graph.walk() if node not in last and not node.op_type.startswith("Gather")]


def _require_in_both_branches(model: OnnxFile, names: list[str]) -> None:
    """Refuse to train a weight of a merged decoder that would change its first token, and not those after it."""
    if model.with_both_branches is None:
        return
    shared = shared_with_the_cache_branch(model.with_both_branches)
    if apart := [name for name in names if name not in shared]:
        raise InvalidSpec(
            f"The two branches of this merged decoder do not share the weights {listed(apart)}, so the one that uses "
            "the cache would keep its old ones. `freeze` them, or train the decoder as it was before it was merged.",
            "branches_not_shared",
        )


def _by_steps(trained: list[str], trainability: Trainability, has_adapters: bool) -> tuple[list[str], list[Notice]]:
    """Leave out the weights that only the solver can train, with a warning. Refuses a job that has no others."""
    solver_only = [name for name in trained if trainability.weights[name].needs_solver]
    if not solver_only:
        return trained, []
    cause = f"The weights {listed(solver_only)} are solved for, and take no gradient steps"
    if len(solver_only) == len(trained) and not has_adapters:
        raise InvalidSpec(f"{cause}. Leave `optimizer` and its rate out, or give it the kind `lbfgs`.")
    detail = f"{cause}, so they stay as they are. To train them, leave out `optimizer` and other settings of steps."
    others = _without(trained, solver_only)
    return others, [Notice(code="weights_unreached", detail=detail)]


def _within_reach(
    selected: list[str], trainability: Trainability, examples: Examples
) -> tuple[list[str], list[Notice]]:
    """Keep the selected weights that the losses have a gradient for, and warn of the others.

    Refuses the job if none is left, or if an unsupported operator is what stops a gradient.
    """
    outputs = [term.reading for term in examples.terms]
    reached = trainability.reached(outputs)
    trained = [name for name in selected if name in reached]
    if len(trained) == len(selected):
        return trained, []
    unreached = listed((name for name in selected if name not in reached), 50)
    blockers = "".join(f" {blocker.detail}" for blocker in trainability.blockers(outputs)[:3])
    if cut_off := sorted(trainability.cut_off(outputs).intersection(selected)):
        raise InvalidSpec(
            f"No gradient can reach the weights {listed(cut_off, 50)}.{blockers} To train only the others, "
            "`freeze` these.",
            "unsupported_operator",
        )
    if not trained:
        names = listed(reading.output for reading in outputs)
        raise InvalidSpec(f"The loss on {names} has no gradient for {unreached}.{blockers}", "no_gradient")
    detail = f"The loss has no gradient for these weights, so they stay as they are: {unreached}.{blockers}"
    return trained, [Notice(code="weights_unreached", detail=detail)]


def _statistics(needed: Program, trainability: Trainability, trained: list[str]) -> dict[Node, list[str]]:
    """Find the running mean and variance of each BatchNormalization node whose scale or bias trains."""
    learning = {use.node for name in trained for use in trainability.weights[name].uses if use.position in (1, 2)}
    layers = [node for node in needed.graph.walk() if node.op_type == "BatchNormalization" and node in learning]
    return {node: names for node in layers if (names := statistics_of(trainability.program, node))}
