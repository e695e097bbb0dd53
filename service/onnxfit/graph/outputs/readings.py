"""What a loss reads of an output: its numbers, the scores behind its labels, or the mean of its samples."""

import math
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
from onnx import TensorProto

from onnxfit.graph.added_nodes import AddedNodes
from onnxfit.graph.ir import Node, Program
from onnxfit.graph.outputs.activation import Activation, activation_of, logarithm, logits, unzipped
from onnxfit.graph.outputs.decisions import Decision, decisions_behind
from onnxfit.graph.outputs.noise import without_noise

Form = Literal["values", "log_probabilities", "logits", "branch_shapes"]

_NEVER = 100.0  # how far below a real class's score one lies that only fills up a branch


class RowLayout(NamedTuple):
    """Where a tensor holds the rows of a fixed batch: its numbers have the order of `[outer, rows, inner]`."""

    outer: int
    rows: int
    row_shape: tuple[int, ...]

    @property
    def blocks(self) -> tuple[int, int, int]:
        return self.outer, self.rows, math.prod(self.row_shape) // self.outer


@dataclass(frozen=True)
class Reading:
    """A value of the graph in the form that a loss wants."""

    output: str
    form: Form = "values"
    keeps_noise: bool = False  # the samples themselves, in place of their mean
    branches: tuple[int, ...] = ()  # how many classes each has, for a label with several branches
    layout: RowLayout | None = None  # if the rows have to be brought to the front

    @property
    def name(self) -> str:
        return f"{self.output}::{'sampled_' * self.keeps_noise}{self.form}"


def final_activation(program: Program, output: str) -> Activation | None:
    """The activation that ends what a loss reads of this output."""
    added = AddedNodes(program, output)
    name = _source(added, Reading(output))
    return activation_of(added.program, name)


def is_sampled(program: Program, output: str) -> bool:
    """Whether it is drawn at random, from what the last layer gives."""
    decisions = decisions_behind(program, output)
    names = [each.scores for each in decisions] or [output]
    has_noise = any(without_noise(AddedNodes(program, name), name) != name for name in names)
    return has_noise or any(each.is_sampled for each in decisions)


def nodes_for(program: Program, reading: Reading) -> list[Node] | None:
    """Nodes that compute `reading.name`, or None if the graph does not end in a way that allows it."""
    added = AddedNodes(program, reading.name)
    found: str | None = (source := _source(added, reading))
    if reading.form in ("log_probabilities", "logits"):
        found = (logits if reading.form == "logits" else logarithm)(added, source)
    if found is None:
        return None
    if layout := reading.layout:
        blocks = added.add("Reshape", found, added.constant(np.array(layout.blocks)))
        turned = added.add("Transpose", blocks, perm=[1, 0, 2])
        found = added.add("Reshape", turned, added.constant(np.array([layout.rows, *layout.row_shape])))
    return [*added.nodes, Node("Identity", [found], [reading.name], opset=16)]


def reaches_inside(program: Program, reading: Reading) -> bool:
    """Whether it is computed from values that come before the output."""
    return reading.form != "values" or _source(AddedNodes(program, reading.name), reading) != reading.output


def _source(added: AddedNodes, reading: Reading) -> str:
    if decisions := decisions_behind(added.program, reading.output):
        scores = [_scores(added, each) for each in decisions]
        name = scores[0] if len(scores) == 1 else _joined(added, scores, decisions[0].axis, reading)
        added.take_in()
        return name
    name = unzipped(added.program, reading.output)
    return name if reading.keeps_noise else without_noise(added, name)


def _scores(added: AddedNodes, decision: Decision) -> str:
    """So that the highest one wins, or a threshold lies at 0."""
    scores = without_noise(added, decision.scores)
    if decision.threshold:
        scores = added.add("Sub", scores, decision.threshold)
    elif decision.is_reversed and decision.axis is None and activation_of(added.program, scores):
        scores = logits(added, scores) or _log_odds(added, scores)
    return added.add("Neg", scores) if decision.is_reversed else scores


def _log_odds(added: AddedNodes, probabilities: str) -> str:
    chance = added.add("Cast", probabilities, to=TensorProto.FLOAT)
    epsilon, one = (added.constant(np.array(each, np.float32)) for each in (1e-6, 1 + 1e-6))
    odds = added.add("Div", added.add("Add", chance, epsilon), added.add("Sub", one, chance))
    return added.add("Log", odds)


def _joined(added: AddedNodes, scores: list[str], axis: int | None, reading: Reading) -> str:
    """The logits of several decisions as one tensor, with an axis for the branches before that of the classes."""
    added.take_in()
    if reading.form == "branch_shapes":
        return added.add("Concat", *(added.add("Shape", each) for each in scores), axis=0)
    if axis is None:
        return added.add("Concat", *(added.add("Flatten", _as_logits(added, each), axis=1) for each in scores), axis=1)
    parts = [(activation_of(added.program, each) and logarithm(added, each)) or each for each in scores]
    joined = added.add("Cast", added.add("Concat", *parts, axis=axis), to=TensorProto.FLOAT)
    if not reading.branches:
        return joined
    # A short branch is filled up with its first class, at a score that takes no share of the probability.
    sizes = np.array(reading.branches)[:, None]
    positions, starts = np.arange(sizes.max()), sizes.cumsum()[:, None] - sizes
    is_filler = positions >= sizes
    stacked = added.add("Gather", joined, added.constant(starts + np.where(is_filler, 0, positions)), axis=axis)
    return added.add("Sub", stacked, added.constant(np.float32(_NEVER) * is_filler)) if is_filler.any() else stacked


def _as_logits(added: AddedNodes, scores: str) -> str:
    if activation_of(added.program, scores) in (None, "log_softmax"):
        return added.add("Cast", scores, to=TensorProto.FLOAT)
    found = logits(added, scores)
    return added.add("Cast", found, to=TensorProto.FLOAT) if found else _log_odds(added, scores)
