"""Chooses which of a quantised model's ranges follow their activations, as the weights change."""

from dataclasses import dataclass, field

from onnxfit.graph.gradient_flow import downstream
from onnxfit.graph.ir import Node, Program
from onnxfit.graph.quantised.float_form import FloatForm
from onnxfit.graph.quantised.rounding import Range

# A range is taken for a Clip's if it ends at a whole number up to this one, to within this share.
_HIGHEST_CLIP, _WHOLE = 20, 1e-5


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
        nodes = [node for node, _ in whole.consumers[each.names[0]]]
        beyond = [node.outputs[0] for node in nodes if node.outputs[0] not in at_hand]
        is_changed = any(node.inputs[0] in changed for node in nodes) or (trains_all and not beyond)
        is_free = each.scale.may_change and each.scale.values.size == 1 and not _stands_for_a_clip(each, whole, nodes)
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


def _stands_for_a_clip(found: Range, program: Program, nodes: list[Node]) -> bool:
    """Whether a range ends at a whole number. Quantisers drop a ReLU6 or another Clip, whose work it then does."""
    if all(node.inputs[0] in program.graph.inputs for node in nodes):
        return False
    top = (found.limits[1] - float(found.zero.values.item())) * float(found.scale.values.item())
    return 0 < round(top) <= _HIGHEST_CLIP and abs(top - round(top)) < _WHOLE * top
