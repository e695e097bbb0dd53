"""Smooth replacements for the step functions that scikit-learn's exporter puts after scores, which block gradients.

Only the solver computes with them. The file keeps its step functions, and is measured with them.
"""

from dataclasses import replace

import numpy as np

from onnxfit.graph.added_nodes import AddedNodes
from onnxfit.graph.ir import Node, Program

_MIN_PROBABILITY = 0.02  # a calibration table ends in 0 and 1, whose log-odds no line could meet
_SHARPNESS = 2.0  # of a vote, for margins on which a support vector lies at 1


def smoothed(program: Program) -> Program:
    """Return the program with a sigmoid in place of each isotonic calibration and each one-against-one SVM vote."""
    if not any(node.op_type in ("ArrayFeatureExtractor", "SVMClassifier") for node in program.graph.walk()):
        return program
    nodes = []
    for node in program.graph.nodes:
        added = AddedNodes(program, f"{node.outputs[0]}::smooth")
        if result := _calibration(added, node) or _votes(added, node):
            nodes += [*added.nodes, Node("Identity", [result], node.outputs, 16)]
        else:
            nodes.append(node)
    return Program(replace(program.graph, nodes=nodes), program.stored)


def calibrated_scores(program: Program) -> list[str]:
    """Return the values that are looked up in an isotonic calibration's table."""
    distances = (_distance_to_the_table(program, node) for node in program.graph.nodes)
    return [node.inputs[0] for node in distances if node]


def _distance_to_the_table(program: Program, lookup: Node) -> Node | None:
    """Match an isotonic calibration, `table[ArgMin(Abs(x - scores))]`, and return its Sub node."""
    if lookup.op_type != "ArrayFeatureExtractor" or lookup.inputs[0] not in program.stored:
        return None
    node = None
    name = lookup.inputs[1]
    for operator in ("ArgMin", "Abs", "Sub"):
        if (node := program.producers.get(name)) is None or node.op_type != operator:
            return None
        name = node.inputs[0]
    scores = program.stored.get(node.inputs[1]) if node else None
    if scores and len(scores.shape) == 1 and scores.shape == program.stored[lookup.inputs[0]].shape:
        return node
    return None


def _calibration(added: AddedNodes, lookup: Node) -> str | None:
    """If this node is an isotonic calibration, add a sigmoid that is fitted to its table, and return the result."""
    program = added.program
    if (distance := _distance_to_the_table(program, lookup)) is None:
        return None
    scores, probabilities = (program.stored[name].read() for name in (distance.inputs[1], lookup.inputs[0]))
    chances = probabilities.astype(np.float64).clip(_MIN_PROBABILITY, 1 - _MIN_PROBABILITY)
    line = np.stack([scores, np.ones(len(scores))], axis=1)
    slope, shift = np.linalg.lstsq(line, np.log(chances / (1 - chances)))[0].astype(scores.dtype)
    unclipped = program.origin(distance.inputs[0], ("Reshape", "Clip"))
    in_a_line = added.add("Reshape", unclipped, added.constant(np.array([1, -1])))  # as the lookup gives them
    scaled = added.add("Mul", in_a_line, added.constant(np.array(slope)))
    return added.add("Sigmoid", added.add("Add", scaled, added.constant(np.array(shift))))


def _votes(added: AddedNodes, cast: Node) -> str | None:
    """If this node casts `margin < 0` to an SVM's vote, add a sigmoid of the margin, and return the result."""
    program = added.program
    if cast.op_type != "Cast":
        return None
    comparison = program.producers.get(cast.inputs[0])
    if comparison is None or comparison.op_type != "Less" or program.number(comparison.inputs[1]) != 0:
        return None
    margins = comparison.inputs[0]
    svm = program.producers.get(program.origin(margins, ("Identity", "Cast")))
    if svm is None or svm.op_type != "SVMClassifier":
        return None
    return added.add("Sigmoid", added.add("Mul", margins, added.constant(np.array(-_SHARPNESS, np.float32))))
