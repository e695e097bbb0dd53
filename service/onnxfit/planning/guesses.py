"""Chooses what a loss's spec leaves open. Where the signs are weak, the choice comes with a warning."""

from collections.abc import Iterator

from onnxfit.graph.ir import Node
from onnxfit.planning.labels import IGNORED
from onnxfit.planning.ml_classifiers import comes_from_a_classifier
from onnxfit.planning.pairing import Pairing, sums_to_one
from onnxfit.records import Notice
from onnxfit.spec import LossKind, OutputKind

_KEEPING_AXES = ("Identity", "Add", "Mul", "Cast", "LogSoftmax", "Relu", "Sigmoid", "Tanh", "BatchNormalization")
_CHANNELS_FIRST = ("Conv", "ConvTranspose", "FusedConv", "Resize", "Upsample")
_CHANNELS_LAST = ("MatMul", "Gemm", "FusedMatMul")
_NO_LOGITS = ("Relu", "Tanh", "Softplus", "Exp", "Clip", "LinearRegressor", "SVMRegressor", "TreeEnsembleRegressor")


def loss_kind(pair: Pairing) -> tuple[LossKind, Notice | None]:
    if not pair.columns:
        return "output", None
    if _repeats_the_tokens(pair):
        return "next_token", None
    if not pair.lines_up or (pair.activation in ("softmax", "log_softmax") and pair.shape):
        return "cross_entropy", None
    if pair.is_text:
        return "binary_cross_entropy", None
    if pair.activation:
        # Anything but fractions from 0 to 1 must be labels, and binary cross-entropy names those that are not.
        sample = pair.target_sample()
        fractions = pair.two_values is None and sample.min() >= 0 and sample.max() <= 1
        return "mse" if fractions else "binary_cross_entropy", None
    if not pair.shape and pair.two_values and comes_from_a_classifier(pair.model.program, pair.output.name):
        return "binary_cross_entropy", None
    # scikit-learn's other classifiers end in probabilities, or in a score for each class.
    regresses = pair.model.proto.producer_name == "skl2onnx" or next(_makers(pair)).op_type in _NO_LOGITS
    if regresses or pair.two_values != [0, 1]:
        return "mse", None
    one_hot = len(pair.shape) == 1 and sums_to_one(pair.target_sample(), 0)
    kind: LossKind = "cross_entropy" if one_hot else "binary_cross_entropy"
    detail = (
        f"The target holds only 0 and 1, so the output {pair.output.name!r} was taken for logits and trained with "
        f'`{kind}`. If it should predict those numbers themselves, give "losses": [{{"kind": "mse"}}].'
    )
    return kind, Notice(code="loss_guessed", detail=detail)


def class_axis(pair: Pairing, possible: list[int]) -> tuple[int, Notice | None]:
    """Where sizes alone cannot tell: the axis that sums to 1, or the one that the last layer puts its channels on."""
    possible = [axis for axis in possible if sums_to_one(pair.output_sample(), axis)] or possible
    *_, layer = _makers(pair)
    if len(possible) == 1 or layer.op_type in _CHANNELS_FIRST:
        return possible[0], None
    if layer.op_type in _CHANNELS_LAST:
        return possible[-1], None
    detail = (
        f"More than one axis of the output {pair.output.name!r} could hold the classes, and the last was taken. If it "
        "is another, give the loss's `class_axis`."
    )
    return possible[-1], Notice(code="class_axis_guessed", detail=detail)


def output_kind(pair: Pairing, axis: int | None) -> OutputKind:
    if pair.activation == "log_softmax":
        return "log_probabilities"
    if pair.activation or (axis is not None and sums_to_one(pair.output_sample(), axis)):
        return "probabilities"
    return "logits"


def _repeats_the_tokens(pair: Pairing) -> bool:
    """Predicting the very token that was given would be no task, so such a target means the next one."""
    if not pair.tokens or len(pair.shape) != 2 or pair.lines_up or pair.is_text:
        return False
    ids, labels = pair.dataset.columns[pair.tokens.ids][:256], pair.values[:256]
    return ids.shape == labels.shape and bool(((ids == labels) | (labels == IGNORED)).all())


def _makers(pair: Pairing) -> Iterator[Node]:
    """The nodes that end the graph, last first, back to one that is more than elementwise."""
    program = pair.model.program
    node = program.producers.get(pair.output.name) or Node("Constant", [], [], 1)
    while node.op_type in _KEEPING_AXES:
        source = next((program.producers[name] for name in node.inputs if name in program.producers), None)
        if source is None:
            break
        if node.op_type not in ("Identity", "Cast"):
            yield node
        node = source
    yield node
