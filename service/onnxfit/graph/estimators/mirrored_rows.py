"""Keeps the two rows of a binary linear classifier each other's negative, which is how scikit-learn exports them.

If they drift apart, the probabilities no longer sum to 1, and the label may disagree with the score.
"""

from collections.abc import Collection
from dataclasses import replace

import numpy as np

from onnxfit.graph.files import OnnxFile
from onnxfit.graph.ir import Node, Program
from onnxfit.graph.stored import Array, StoredLiteral

_MOST_DRIFT = 0.01  # of the rows' difference


def is_mirrored(program: Program, node: Node) -> bool:
    """Whether a linear classifier holds one row of weights and its negative, or nearly."""
    if not _has_two_rows(program, node):
        return False
    first, second = np.hstack([program.stored[name].read().reshape(2, -1) for name in node.inputs[1:]])
    return bool(np.linalg.norm(first + second) <= _MOST_DRIFT * np.linalg.norm(first - second))


def mirrored_weights(program: Program) -> set[str]:
    """Return the coefficients and intercepts of every classifier whose rows are mirrored."""
    return {name for node in program.graph.walk() if is_mirrored(program, node) for name in node.inputs[1:]}


def mirrored(values: Array) -> Array:
    """Return the nearest two rows that are exactly each other's negative. Their difference, and so the label, stays."""
    rows = values.reshape(2, -1)
    return ((rows - rows[::-1]) / 2).reshape(values.shape)


def mend_mirrored_rows(model: OnnxFile, trained: Collection[str]) -> None:
    """In the working copy, undo the drift that an earlier retraining has left between rows that train again."""
    program = model.program
    for node in program.graph.walk():
        # skl2onnx gives two rows a sigmoid each only if they are mirrored, however far they have drifted since.
        was_mirrored = model.proto.producer_name == "skl2onnx" and node.attributes.get("post_transform") == "LOGISTIC"
        if is_mirrored(program, node) or (was_mirrored and _has_two_rows(program, node)):
            for stored in (program.stored[name] for name in node.inputs[1:] if name in trained):
                stored.write(mirrored(stored.read()))


def tie_mirrored_rows(program: Program, trained: Collection[str]) -> Program:
    """Return a program that mirrors these weights as it reads them, so that both rows share one gradient."""
    names = sorted(mirrored_weights(program).intersection(trained))
    stored = dict(program.stored)
    nodes = []
    for name in names:
        size = stored[name].shape[0]
        stored[f"{name}::other_row"] = StoredLiteral(np.roll(np.arange(size), size // 2))
        stored[f"{name}::half"] = StoredLiteral(np.array(0.5, np.float32))
        nodes.append(Node("Gather", [name, f"{name}::other_row"], [f"{name}::swapped"], 13))
        nodes.append(Node("Sub", [name, f"{name}::swapped"], [f"{name}::difference"], 13))
        nodes.append(Node("Mul", [f"{name}::difference", f"{name}::half"], [f"{name}::mirrored"], 13))
    for node in program.graph.nodes:
        inputs = [f"{name}::mirrored" if name in names else name for name in node.inputs]
        nodes.append(node if inputs == node.inputs else replace(node, inputs=inputs))
    return Program(replace(program.graph, nodes=nodes), stored)


def _has_two_rows(program: Program, node: Node) -> bool:
    labels = [each for name, each in node.attributes.items() if name.startswith("classlabels_") and each]
    if node.op_type != "LinearClassifier" or not labels or len(labels[0]) != 2:
        return False
    held = [program.stored.get(name) for name in node.inputs[1:]]
    sizes = [each.shape[0] for each in held if each]
    return len(sizes) == 2 and sizes[0] % 2 == 0 and sizes[1] == 2
