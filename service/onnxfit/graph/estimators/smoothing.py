"""Smooth stand-ins for the steps that scikit-learn's exporter puts after scores, which no gradient comes back from.

Only the solver computes with them. The file keeps its steps, and is measured with them.
"""

from dataclasses import replace

import numpy as np

from onnxfit.graph.added_nodes import AddedNodes
from onnxfit.graph.ir import Node, Program

_NEVER_SURE = 0.02  # a calibration table ends in 0 and 1, whose log-odds no line could meet
_SHARPNESS = 2.0  # of a vote, for margins on which a support vector lies at 1


def smoothed(program: Program) -> Program:
    """With a sigmoid in place of each isotonic calibration, and of each vote between two of an SVM's classes."""
    nodes = []
    for node in program.graph.nodes:
        added = AddedNodes(program, f"{node.outputs[0]}::smooth")
        if result := _calibration(added, node) or _votes(added, node):
            nodes += [*added.nodes, Node("Identity", [result], node.outputs, 16)]
        else:
            nodes.append(node)
    return Program(replace(program.graph, nodes=nodes), program.stored)


def calibrated_scores(program: Program) -> list[str]:
    """The values that are looked up in an isotonic calibration's table."""
    distances = (_distance_to_the_table(program, node) for node in program.graph.nodes)
    return [node.inputs[0] for node in distances if node]


def _distance_to_the_table(program: Program, lookup: Node) -> Node | None:
    if lookup.op_type != "ArrayFeatureExtractor" or lookup.inputs[0] not in program.stored:
        return None
    node, name = None, lookup.inputs[1]
    for operator in ("ArgMin", "Abs", "Sub"):
        if (node := program.producers.get(name)) is None or node.op_type != operator:
            return None
        name = node.inputs[0]
    scores = program.stored.get(node.inputs[1]) if node else None
    return (
        node if scores and len(scores.shape) == 1 and scores.shape == program.stored[lookup.inputs[0]].shape else None
    )


def _calibration(added: AddedNodes, lookup: Node) -> str | None:
    program = added.program
    if (distance := _distance_to_the_table(program, lookup)) is None:
        return None
    scores, probabilities = (program.stored[name].read() for name in (distance.inputs[1], lookup.inputs[0]))
    chances = probabilities.astype(np.float64).clip(_NEVER_SURE, 1 - _NEVER_SURE)
    line = np.stack([scores, np.ones(len(scores))], axis=1)
    slope, shift = np.linalg.lstsq(line, np.log(chances / (1 - chances)))[0].astype(scores.dtype)
    unclipped = program.origin(distance.inputs[0], ("Reshape", "Clip"))
    in_a_line = added.add("Reshape", unclipped, added.constant(np.array([1, -1])))  # as the lookup gives them
    scaled = added.add("Mul", in_a_line, added.constant(np.array(slope)))
    return added.add("Sigmoid", added.add("Add", scaled, added.constant(np.array(shift))))


def _votes(added: AddedNodes, cast: Node) -> str | None:
    program = added.program
    comparison = program.producers.get(cast.inputs[0]) if cast.op_type == "Cast" else None
    if comparison is None or comparison.op_type != "Less" or program.number(comparison.inputs[1]) != 0:
        return None
    margins = comparison.inputs[0]
    svm = program.producers.get(program.origin(margins, ("Identity", "Cast")))
    if svm is None or svm.op_type != "SVMClassifier":
        return None
    return added.add("Sigmoid", added.add("Mul", margins, added.constant(np.array(-_SHARPNESS, np.float32))))
