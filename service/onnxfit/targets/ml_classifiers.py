"""Matches the scores of an `ai.onnx.ml` classifier to its classes.

It computes its label separately, so they may disagree.
"""

from onnxfit.errors import InvalidSpec
from onnxfit.graph.files import OnnxFile
from onnxfit.graph.interface import Label
from onnxfit.graph.ir import Node, Program
from onnxfit.graph.outputs.class_lists import classes_of
from onnxfit.graph.outputs.decisions import decision_behind

_KEEPING_SCORES = ("Identity", "Cast", "ZipMap")


def comes_from_a_classifier(program: Program, output: str) -> bool:
    return any(node.op_type.endswith("Classifier") for node in program.graph.pruned([output]).nodes)


def classes_by_score(model: OnnxFile, output: str, count: int | None = None) -> list[Label] | None:
    """Return the model's own classes, in the order that its scores favour them.

    A two-class SVM gives its winner the lower margin, and exporters may negate either that or the probabilities.
    """
    classes = classes_of(model, output, count)
    svm, is_negated = _svm_behind(model.program, output)
    if classes and len(classes) == 2 and svm and _gives_margins(svm) != is_negated:
        return classes[::-1]
    return classes


def check_scores_are_by_class(model: OnnxFile, output: str) -> None:
    """Refuse an SVM's one-against-one scores. Three classes make three pairs, so the shape alone does not show them."""
    svm, _ = _svm_behind(model.program, output)
    if svm and _gives_margins(svm) and len(classes_of(model, output) or ()) > 2:
        raise InvalidSpec(
            f"The output {output!r} has an SVM's score for each pair of classes, not for each class. Export it from "
            "scikit-learn with decision_function_shape='ovr'."
        )


def _svm_behind(program: Program, output: str) -> tuple[Node | None, bool]:
    """Return the SVM whose scores these are, if any, and whether their sign was changed on the way."""
    decision = decision_behind(program, output)
    scores = decision.scores if decision else output
    node = program.producers.get(program.origin(scores, _KEEPING_SCORES))
    if node and (node.op_type == "Neg" or (node.op_type == "Mul" and program.number(node.inputs[1]) == -1)):
        svm, is_negated = _svm_behind(program, node.inputs[0])
        return svm, not is_negated
    if node and node.op_type == "SVMClassifier":
        return node, False
    return None, False


def _gives_margins(svm: Node) -> bool:
    return bool(svm.attributes.get("support_vectors")) and not svm.attributes.get("prob_a")
