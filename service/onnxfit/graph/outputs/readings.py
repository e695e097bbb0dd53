"""What a loss reads of an output: its numbers, the scores behind its labels, or the mean of its samples."""

import math
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
from onnx import TensorProto

from onnxfit.graph.added_nodes import AddedNodes
from onnxfit.graph.detectors.tables import Table, joined
from onnxfit.graph.ir import Node, Program
from onnxfit.graph.outputs.activation import Activation, activation_of, logarithm, logits, unzipped
from onnxfit.graph.outputs.decisions import Decision, decisions_behind
from onnxfit.graph.outputs.noise import without_noise
from onnxfit.graph.outputs.pooling import Pool, pooled
from onnxfit.graph.quantised.rounding import dequantised_output

Form = Literal["values", "log_probabilities", "logits", "branch_shapes", "detections"]

_PADDING_PENALTY = 100.0  # how far the score of a class that only pads a branch lies below a real one


class RowLayout(NamedTuple):
    """Where a tensor holds the rows of a fixed batch: its numbers have the order of `[outer, rows, inner]`."""

    outer: int
    rows: int
    row_shape: tuple[int, ...]

    @property
    def blocks(self) -> tuple[int, int, int]:
        """The sizes `(outer, rows, inner)`."""
        return self.outer, self.rows, math.prod(self.row_shape) // self.outer


class LastSteps(NamedTuple):
    """The end of a tensor's axis of time."""

    axis: int
    steps: int


@dataclass(frozen=True)
class Reading:
    """Says which value a loss takes from a model's output, and in which form.

    An output is often unfit for a loss as it is. A label has no gradient, and probabilities lose theirs once they round
    to 0 or 1. So a reading reaches back into the graph. For a model with `probs = Softmax(z)` and `label =
    ArgMax(probs)`:

        Reading("probs")                       # probs itself
        Reading("probs", "log_probabilities")  # LogSoftmax(z)
        Reading("label")                       # probs, the scores that decide the label

    A reading is only a description. `nodes_for` builds the nodes that compute it, which are added to a working copy of
    the graph, so that torch and the reference runner compute the same value.
    """

    output: str
    form: Form = "values"
    keeps_noise: bool = False  # the samples themselves, in place of their mean
    branches: tuple[int, ...] = ()  # how many classes each has, for a label with several branches
    layout: RowLayout | None = None  # if the rows have to be brought to the front
    has_time_first: bool = False  # it is [frames, rows, classes] at any batch size, and the first two axes are to swap
    tables: tuple[tuple[Table, ...], ...] = ()  # for `detections`: the boxes, any objectness, and the classes' scores
    pool: Pool | None = None  # if the vectors of a row's tokens are to become one
    last: LastSteps | None = None  # if a forecaster has an output for each step of the past

    @property
    def name(self) -> str:
        """The name of the value that `nodes_for` computes, such as `probs::log_probabilities`."""
        part = f"{self.pool.kind}_of_" if self.pool else "last_" * bool(self.last)
        return f"{self.output}::{part}{'sampled_' * self.keeps_noise}{self.form}{'_by_row' * self.has_time_first}"


def final_activation(program: Program, output: str) -> Activation | None:
    """Return the activation that ends this output, or its scores if it is a label."""
    added = AddedNodes(program, output)
    name = _source(added, Reading(output))
    return activation_of(added.program, name)


def is_sampled(program: Program, output: str) -> bool:
    """Whether the output is drawn at random, from what the last layer gives."""
    decisions = decisions_behind(program, output)
    names = [decision.scores for decision in decisions] or [output]
    has_noise = any(without_noise(AddedNodes(program, name), name) != name for name in names)
    return has_noise or any(decision.is_sampled for decision in decisions)


def nodes_for(program: Program, reading: Reading) -> list[Node] | None:
    """Return the nodes that compute `reading.name`, or None if the graph does not end in a way that allows it."""
    added = AddedNodes(program, reading.name)
    source = joined(added, reading.tables) if reading.tables else _source(added, reading)
    value: str | None = source
    if reading.form == "logits":
        value = logits(added, source)
    elif reading.form == "log_probabilities":
        value = logarithm(added, source)
    if value is None:
        return None
    if last := reading.last:
        bounds = (-last.steps, np.iinfo(np.int64).max, last.axis)
        value = added.add("Slice", value, *(added.constant(np.array([each])) for each in bounds))
    if reading.pool:
        value = pooled(added, value, reading.pool)
    if reading.has_time_first:
        value = added.add("Transpose", value, perm=[1, 0, 2])
    if layout := reading.layout:
        blocks = added.add("Reshape", value, added.constant(np.array(layout.blocks)))
        rows_first = added.add("Transpose", blocks, perm=[1, 0, 2])
        value = added.add("Reshape", rows_first, added.constant(np.array([layout.rows, *layout.row_shape])))
    return [*added.nodes, Node("Identity", [value], [reading.name], opset=16)]


def reaches_inside(program: Program, reading: Reading) -> bool:
    """Whether the reading is computed from values that come before the output."""
    return reading.form != "values" or _source(AddedNodes(program, reading.name), reading) != reading.output


def _source(added: AddedNodes, reading: Reading) -> str:
    """Return the value that a reading starts from: a label's scores, or else the output, normally without its noise."""
    if decisions := decisions_behind(added.program, reading.output):
        scores = [_scores(added, each) for each in decisions]
        name = scores[0] if len(scores) == 1 else _joined(added, scores, decisions[0].axis, reading)
        added.take_in()
        return name
    name = unzipped(added.program, dequantised_output(added.program, reading.output))
    return name if reading.keeps_noise else without_noise(added, name)


def _scores(added: AddedNodes, decision: Decision) -> str:
    """Return a decision's scores, shifted or negated so that the highest one wins, or the threshold lies at 0."""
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
    """Join the logits of several decisions into one tensor, with a branch axis before the class axis."""
    added.take_in()
    if reading.form == "branch_shapes":
        return added.add("Concat", *(added.add("Shape", each) for each in scores), axis=0)
    if axis is None:
        return added.add("Concat", *(added.add("Flatten", _as_logits(added, each), axis=1) for each in scores), axis=1)
    parts = []
    for branch in scores:
        log_probabilities = activation_of(added.program, branch) and logarithm(added, branch)
        parts.append(log_probabilities or branch)
    joined = added.add("Cast", added.add("Concat", *parts, axis=axis), to=TensorProto.FLOAT)
    if not reading.branches:
        return joined
    # A short branch is padded with its first class, at a score that takes no share of the probability.
    sizes = np.array(reading.branches)[:, None]
    positions = np.arange(sizes.max())
    starts = sizes.cumsum()[:, None] - sizes
    is_filler = positions >= sizes
    stacked = added.add("Gather", joined, added.constant(starts + np.where(is_filler, 0, positions)), axis=axis)
    if not is_filler.any():
        return stacked
    return added.add("Sub", stacked, added.constant(np.float32(_PADDING_PENALTY) * is_filler))


def _as_logits(added: AddedNodes, scores: str) -> str:
    if activation_of(added.program, scores) in (None, "log_softmax"):
        return added.add("Cast", scores, to=TensorProto.FLOAT)
    if raw := logits(added, scores):
        return added.add("Cast", raw, to=TensorProto.FLOAT)
    return _log_odds(added, scores)
