"""Chooses which of a quantised model's ranges follow their activations, as the weights change."""

import math
from dataclasses import dataclass, field

import numpy as np

from onnxfit.graph.gradient_flow import downstream
from onnxfit.graph.ir import ROUNDING, Node, Program
from onnxfit.graph.quantised.float_form import FloatForm
from onnxfit.graph.quantised.rounding import Range, dequantised_output
from onnxfit.graph.roles import CARRIERS
from onnxfit.planning.examples import Examples
from onnxfit.schemas.descriptions import Notice

# A range is taken for a Clip's if it ends at a whole number up to this one, to within this share.
_HIGHEST_CLIP, _WHOLE = 20, 1e-5
_SHARE_TO_WARN = 0.01


@dataclass(frozen=True)
class FollowingRanges:
    """The ranges that a job fits to its activations."""

    ranges: list[Range] = field(default_factory=list)
    # Runs on from the part that the losses read, to the further values that these ranges round. A final Sigmoid is
    # there, for one, since its loss is taken on the logits.
    tail: Program | None = None

    @property
    def names(self) -> list[str]:
        """The tensors that hold their scales and zero points."""
        return [name for each in self.ranges for name in each.names]


def following_ranges(form: FloatForm, part: Program, trained: list[str], trains_all: bool) -> FollowingRanges:
    """Pick the ranges whose values training changes, or with `trains_all`, every one. The losses read `part`.

    So frozen first layers keep their ranges, and give the same results as they did.
    """
    if not form.ranges:
        return FollowingRanges()
    whole = form.program
    changed, at_hand = downstream(whole, trained), {*part.producers, *part.graph.inputs}
    ranges, further = [], []
    for each in form.ranges:
        nodes = [node for other in each.sharing for node, _ in whole.consumers.get(other.names[0], ())]
        beyond = [node.outputs[0] for node in nodes if node.outputs[0] not in at_hand]
        is_changed = any(node.inputs[0] in changed for node in nodes) or (trains_all and not beyond)
        is_free = all(_is_free(other, whole, nodes) for other in each.sharing)
        if is_changed and is_free and all(_can_be_run(whole, name, at_hand) for name in beyond):
            ranges.append(each)
            further += beyond
    if not further:
        return FollowingRanges(ranges)
    given = [name for node in whole.graph.nodes for name in node.outputs if name in at_hand]
    return FollowingRanges(ranges, Program(whole.graph.cut_at(given), whole.stored).pruned(further))


def _can_be_run(whole: Program, name: str, at_hand: set[str]) -> bool:
    """Whether a value lies in the main graph, and needs only the inputs that the job feeds."""
    inputs = whole.inputs_behind(name)
    return bool(inputs) and at_hand.issuperset(inputs)


def _is_free(found: Range, program: Program, nodes: list[Node]) -> bool:
    """Whether a range may change. One that ends at a whole number does the work of a Clip that was dropped."""
    if not found.scale.may_change or found.scale.values.size > 1 or not found.scale.values.item() > 0:
        return False
    _, top = found.ends
    stands_for_a_clip = 0 < round(top) <= _HIGHEST_CLIP and abs(top - round(top)) < _WHOLE * top
    return not stands_for_a_clip or all(node.inputs[0] in program.graph.inputs for node in nodes)


def targets_out_of_range(form: FloatForm, following: FollowingRanges, examples: Examples) -> list[Notice]:
    """Warn of a regression whose targets lie beyond an end of its output's range that has to stay."""
    notices = []
    for term in (term for term in examples.terms if term.is_regression and term.target):
        found = _range_of_output(form, term.reading.output)
        if found is None or found.scale.values.size > 1:
            continue
        low, high = found.ends
        if found in following.ranges:
            low, high = 0 if found.rectifies else -math.inf, math.inf
        slack = float(found.scale.values.item())
        beyond = [(each < low - slack) | (each > high + slack) for each in examples.targets(term)]
        if (share := sum(map(np.sum, beyond)) / sum(map(np.size, beyond))) > _SHARE_TO_WARN:
            detail = (
                f"The quantised output {term.reading.output!r} can only hold {low:.4g} to {high:.4g}, and {share:.0%} "
                "of the targets lie outside that. Shift or scale the targets to fit."
            )
            notices.append(Notice(code="targets_out_of_range", detail=detail))
    return notices


def _range_of_output(form: FloatForm, output: str) -> Range | None:
    program = form.program
    node = program.producers.get(dequantised_output(program, output))
    while node and node.domain != ROUNDING and node.op_type in CARRIERS:
        node = program.producers.get(node.inputs[0])
    return next((each for each in form.ranges if node and each.names[0] in node.inputs), None)
