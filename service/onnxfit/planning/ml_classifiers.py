"""The classifiers of ai.onnx.ml compute their label beside their scores. With two classes, the two may part ways."""

from dataclasses import replace

import numpy as np

from onnxfit.graph.class_lists import classes_of
from onnxfit.graph.files import OnnxFile
from onnxfit.graph.interface import Label
from onnxfit.graph.ir import Node, Program
from onnxfit.graph.scores import is_mirrored
from onnxfit.graph.stored import StoredLiteral

_HALVES = np.array([[0.5, -0.5], [-0.5, 0.5]], np.float32)


def comes_from_a_classifier(program: Program, output: str) -> bool:
    return any(node.op_type.endswith("Classifier") for node in program.graph.pruned([output]).nodes)


def classes_by_score(model: OnnxFile, output: str) -> list[Label] | None:
    """The model's own classes. A two-class SVM with no probabilities gives its winner the lower score."""
    classes, program = classes_of(model, output), model.program
    node = program.producers.get(program.origin(output, ("Identity", "Cast", "ZipMap")))
    if not (classes and len(classes) == 2 and node and node.op_type == "SVMClassifier"):
        return classes
    is_swapped = node.attributes.get("support_vectors") and not node.attributes.get("prob_a")
    return classes[::-1] if is_swapped else classes


def tie_mirrored_rows(program: Program) -> Program:
    """Where one score is picked from a row of weights and its negative, train both rows: the label reads both."""
    stored, nodes = dict(program.stored), []
    for node in program.graph.nodes:
        maker = program.producers.get(node.inputs[0]) if node.op_type == "ArrayFeatureExtractor" else None
        if maker and maker.attributes.get("post_transform", "NONE") == "NONE" and is_mirrored(program, maker):
            halves, tied = f"{node.outputs[0]}::halves", f"{node.outputs[0]}::tied"
            stored[halves] = StoredLiteral(_HALVES)
            nodes.append(Node("MatMul", [node.inputs[0], halves], [tied], 13))
            node = replace(node, inputs=[tied, *node.inputs[1:]])
        nodes.append(node)
    return Program(replace(program.graph, nodes=nodes), stored)
