"""Chooses which weights train, and makes the working copy of the graph that trains them."""

from dataclasses import dataclass

import numpy as np

from onnxfit.errors import InvalidSpec, listed
from onnxfit.graph.estimators.mirrored_rows import mend_mirrored_rows, tie_mirrored_rows
from onnxfit.graph.ir import Node, Program
from onnxfit.graph.weights import Weight, statistics_of
from onnxfit.graph.weights.neighbours import STORED_ROWS
from onnxfit.planning.examples import Examples
from onnxfit.planning.head.build import StartingModel
from onnxfit.planning.weight_patterns import select
from onnxfit.planning.weights import lora
from onnxfit.planning.weights.solver_choice import with_the_solver
from onnxfit.planning.weights.tied_copies import copied_weights, tie_copies
from onnxfit.planning.weights.trainability import Trainability
from onnxfit.planning.weights.zeros import zeros_to_keep
from onnxfit.schemas.descriptions import Notice
from onnxfit.spec import JobSpec


@dataclass(frozen=True)
class Trainable:
    spec: JobSpec  # with the solver's choices made, if it is to be used
    program: Program  # the part of the model that the losses read
    weights: dict[str, Weight]  # all of the model's, with an adapted matrix as its base and its factors
    trained: list[str]
    adapters: list[lora.Adapter]
    statistics: dict[Node, list[str]]  # of the BatchNormalization nodes that may follow the data
    zeros_kept: list[str]
    keep_zeros: bool | list[str]  # the same, as the spec says it
    warnings: list[Notice]


def choose_trainable(spec: JobSpec, start: StartingModel, survey: Trainability, examples: Examples) -> Trainable:
    """Raises `InvalidSpec` if nothing would train, or if a weight that was picked cannot."""
    matrices = lora.pick_matrices(spec.lora, survey.weights, spec.freeze) if spec.lora else []
    matrices = [name for name in matrices if name not in start.head_weights]
    picked = select(survey.weights, spec.train or [], spec.freeze)
    selected = [name for name in picked if name not in (*matrices, *start.head_weights)]
    if any(survey.weights[name].fixed_because == STORED_ROWS for name in picked) and not survey.learned:
        reasons = " ".join(each.detail for each in survey.blockers(term.reading for term in examples.terms))
        raise InvalidSpec(f"The model cannot be trained. {reasons}", "nearest_neighbours")
    selected += start.head_to_train(survey.weights, spec.freeze)
    if not selected and not matrices:
        raise InvalidSpec("`train` picks no weight that `freeze` leaves free, so nothing would be trained.")
    reached, warnings = _within_reach([*selected, *matrices], survey, examples)
    trained = [name for name in reached if name not in matrices]
    zeros_kept, keep_zeros = zeros_to_keep(spec, survey.weights, reached)

    mend_mirrored_rows(start.model, trained)
    program = survey.part(term.reading for term in examples.terms)
    if solved := with_the_solver(spec, start, program, survey.weights, trained, examples):
        return Trainable(solved, program, survey.weights, trained, [], {}, zeros_kept, keep_zeros, warnings)
    trained, left_out = _by_steps(trained, survey, has_adapters=bool(matrices))
    copied = copied_weights((survey.weights[name] for name in trained), examples.binding.fixed_rows)
    program = tie_mirrored_rows(tie_copies(program, copied), trained)
    statistics = _statistics(program, survey, trained)
    weights, adapters = survey.weights, list[lora.Adapter]()
    if spec.lora:
        matrices = [name for name in matrices if name in reached]
        program, weights, adapters = lora.adapt(program, weights, matrices, zeros_kept, spec.lora, spec.seed)
        trained += [name for adapter in adapters for name in adapter.factors]
    if spec.precision != "fp32" and any(program.stored[name].dtype == np.float64 for name in trained):
        raise InvalidSpec(f"`precision` {spec.precision} needs a model in single or half precision, not double.")
    zeros_kept = [name for name in zeros_kept if name in trained]  # an adapter keeps its own
    return Trainable(spec, program, weights, trained, adapters, statistics, zeros_kept, keep_zeros, warnings + left_out)


def _by_steps(trained: list[str], survey: Trainability, has_adapters: bool) -> tuple[list[str], list[Notice]]:
    """Those of the weights that gradient steps may train."""
    needy = [name for name in trained if survey.weights[name].needs_solver]
    if not needy:
        return trained, []
    cause = f"The weights {listed(needy)} are solved for, and take no gradient steps"
    if len(needy) == len(trained) and not has_adapters:
        raise InvalidSpec(f"{cause}. Leave `optimizer` and its rate out, or give it the kind `lbfgs`.")
    detail = f"{cause}, so they stay as they are. To train them, leave out `optimizer` and other settings of steps."
    return [name for name in trained if name not in needy], [Notice(code="weights_unreached", detail=detail)]


def _within_reach(selected: list[str], survey: Trainability, examples: Examples) -> tuple[list[str], list[Notice]]:
    outputs = [term.reading for term in examples.terms]
    reached = survey.reached(outputs)
    trained = [name for name in selected if name in reached]
    if len(trained) == len(selected):
        return trained, []
    unreached = listed((name for name in selected if name not in reached), 50)
    blockers = "".join(f" {each.detail}" for each in survey.blockers(outputs)[:3])
    if cut_off := sorted(survey.cut_off(outputs).intersection(selected)):
        raise InvalidSpec(
            f"No gradient can reach the weights {listed(cut_off, 50)}.{blockers} To train only the others, "
            "`freeze` these.",
            "unsupported_operator",
        )
    if not trained:
        names = listed(each.output for each in outputs)
        raise InvalidSpec(f"The loss on {names} has no gradient for {unreached}.{blockers}", "no_gradient")
    detail = f"The loss has no gradient for these weights, so they stay as they are: {unreached}.{blockers}"
    return trained, [Notice(code="weights_unreached", detail=detail)]


def _statistics(needed: Program, survey: Trainability, trained: list[str]) -> dict[Node, list[str]]:
    learning = {use.node for name in trained for use in survey.weights[name].uses if use.position in (1, 2)}
    layers = [node for node in needed.graph.walk() if node.op_type == "BatchNormalization" and node in learning]
    return {node: names for node in layers if (names := statistics_of(survey.program, node))}
