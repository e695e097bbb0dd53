"""The classifiers of ai.onnx.ml compute their label beside their scores, so the two may part ways."""

from dataclasses import replace

import numpy as np

from onnxfit.errors import InvalidSpec
from onnxfit.graph.class_lists import classes_of
from onnxfit.graph.files import OnnxFile
from onnxfit.graph.interface import Label
from onnxfit.graph.ir import Node, Program
from onnxfit.graph.scores import is_mirrored
from onnxfit.graph.stored import StoredLiteral

_KEEPING_SCORES = ("Identity", "Cast", "ZipMap")
_HALVES = np.array([[0.5, -0.5], [-0.5, 0.5]], np.float32)


def comes_from_a_classifier(program: Program, output: str) -> bool:
    return any(node.op_type.endswith("Classifier") for node in program.graph.pruned([output]).nodes)


def classes_by_score(model: OnnxFile, output: str) -> list[Label] | None:
    """The model's own classes. A two-class SVM gives its winner the lower margin, and exporters may negate either
    that or the probabilities."""
    classes, (svm, is_negated) = classes_of(model, output), _svm_behind(model.program, output)
    if classes and len(classes) == 2 and svm and _gives_margins(svm) != is_negated:
        return classes[::-1]
    return classes


def check_scores_are_by_class(model: OnnxFile, output: str) -> None:
    """Three classes make three pairs, so the shape does not give it away."""
    svm, _ = _svm_behind(model.program, output)
    if svm and _gives_margins(svm) and len(classes_of(model, output) or ()) > 2:
        raise InvalidSpec(
            f"The output {output!r} has an SVM's score for each pair of classes, not for each class. Export it from "
            "scikit-learn with decision_function_shape='ovr'."
        )


def _svm_behind(program: Program, output: str) -> tuple[Node | None, bool]:
    """The SVM whose scores these are, and whether their sign was changed on the way."""
    node = program.producers.get(program.origin(output, _KEEPING_SCORES))
    if node and (node.op_type == "Neg" or (node.op_type == "Mul" and program.number(node.inputs[1]) == -1)):
        svm, is_negated = _svm_behind(program, node.inputs[0])
        return svm, not is_negated
    return node if node and node.op_type == "SVMClassifier" else None, False


def _gives_margins(svm: Node) -> bool:
    return bool(svm.attributes.get("support_vectors")) and not svm.attributes.get("prob_a")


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
