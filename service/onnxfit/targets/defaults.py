"""Chooses what a loss's spec leaves open. Where the evidence is weak, the choice comes with a warning."""

from collections.abc import Iterator

import numpy as np

from onnxfit.graph.ir import Node
from onnxfit.graph.outputs.class_lists import classes_of
from onnxfit.graph.outputs.decisions import labels_of
from onnxfit.graph.outputs.ranges import range_of
from onnxfit.schemas.descriptions import Notice
from onnxfit.spec import Loss, LossKind, OutputKind
from onnxfit.targets.evidence import class_axis_by_outputs, holds_logits, spreads_like_logits
from onnxfit.targets.labels import IGNORED
from onnxfit.targets.ml_classifiers import comes_from_a_classifier
from onnxfit.targets.output_and_target import OutputAndTarget, sums_to_one

_KEEPING_AXES = ("Identity", "Add", "Mul", "Cast", "LogSoftmax", "Relu", "Sigmoid", "Tanh", "BatchNormalization")
_CHANNELS_FIRST = ("Conv", "ConvTranspose", "FusedConv", "Resize", "Upsample")
_CHANNELS_LAST = ("MatMul", "Gemm", "FusedMatMul")
_NO_LOGITS = ("Relu", "Tanh", "Softplus", "Exp", "Clip", "LinearRegressor", "SVMRegressor", "TreeEnsembleRegressor")


def loss_kind(loss: Loss, pair: OutputAndTarget) -> tuple[LossKind, Notice | None]:
    """Choose the loss that suits this output and target, with a warning if it is a guess."""
    if not pair.columns:
        return "output", None
    if pair.has_mask_files:
        return "dice", None
    if _repeats_the_tokens(pair):
        return "next_token", None
    if not pair.lines_up and scores_each_class_alone(pair):
        return "binary_cross_entropy", None
    if not pair.lines_up or (_ends_in_softmax(pair) and not _lacks_classes(pair)):
        return "cross_entropy", None
    if pair.is_text or (pair.decisions and pair.decisions[0].axis is None):
        return "binary_cross_entropy", None
    if loss.output_kind == "values":
        return "mse", None
    if pair.activation or loss.output_kind == "probabilities":
        # Anything but fractions from 0 to 1 must be labels, and binary cross-entropy names those that are not.
        fractions = pair.two_values is None and pair.scale == 1 and pair.holds_probabilities
        return "mse" if fractions else "binary_cross_entropy", None
    if not pair.shape and pair.two_values and comes_from_a_classifier(pair.model.program, pair.output.name):
        return "binary_cross_entropy", None
    if pair.holds_probabilities:
        return _on_raw_numbers(loss, pair)
    return "mse", None


def class_axis(pair: OutputAndTarget, possible: list[int]) -> tuple[int, Notice | None]:
    """Choose which of the `possible` axes holds the classes, with a warning if it is a guess.

    In order of preference, it is the axis that sums to 1, that has the last layer's channels, or that best predicts the
    labels.
    """
    if len(possible) > 1:
        sample = pair.output_sample()
        shares = np.exp(sample) if pair.activation == "log_softmax" else sample
        possible = [axis for axis in possible if sums_to_one(shares, axis)] or possible
    if len(possible) == 1 or (pair.tokens and pair.tokens.ids in pair.columns):  # a vocabulary comes last
        return possible[-1], None
    axis = _channel_axis(pair)
    if axis not in possible:
        axis = class_axis_by_outputs(pair, possible)
    if axis is not None:
        return axis, None
    detail = (
        f"More than one axis of the output {pair.output.name!r} could hold the classes, and the last was taken. If it "
        "is another, give the loss's `class_axis`."
    )
    return possible[-1], Notice(code="class_axis_guessed", detail=detail)


def output_kind(pair: OutputAndTarget, axis: int | None) -> OutputKind:
    """Tell whether a classifier's output holds logits, probabilities or log-probabilities."""
    if pair.activation == "log_softmax":
        return "log_probabilities"
    if pair.activation or (axis is not None and sums_to_one(pair.output_sample(), axis)):
        return "probabilities"
    return "logits"


def scores_each_class_alone(pair: OutputAndTarget) -> bool:
    """Whether the output has an independent sigmoid for each class.

    Its users threshold those at 0.5, and cross-entropy would only teach the model which is highest.
    """
    endings, axes = ["sigmoid"], pair.label_axes
    if pair.has_mask_files:  # a segmenter may resize its probabilities, and need not have the masks' size
        endings, axes = ["sigmoid", "bounded"], list(range(len(pair.shape)))
    return pair.activation in endings and not any(sums_to_one(pair.output_sample(), axis) for axis in axes)


def has_a_softmax(pair: OutputAndTarget) -> bool:
    """Whether the classes exclude each other, for a loss that takes either a softmax or sigmoids."""
    if pair.has_mask_files or not pair.lines_up:
        return not scores_each_class_alone(pair)
    if not pair.shape or pair.activation == "sigmoid":
        return False
    if pair.activation or pair.decided_axis is not None or pair.loss.class_axis is not None:
        return True
    # A spec that has been filled in has made its choice, and a validation dataset's rows must not change it.
    if pair.loss.output_kind != "auto":
        return False
    return any(sums_to_one(pair.target_sample(), axis) for axis in range(len(pair.shape)))


def _on_raw_numbers(loss: Loss, pair: OutputAndTarget) -> tuple[LossKind, Notice | None]:
    """Choose the loss for a target from 0 to 1 and an output with no activation.

    The output holds either logits or those numbers themselves.
    """
    axes = [axis for axis in range(len(pair.shape)) if sums_to_one(pair.target_sample(), axis)]
    on_logits: LossKind = "cross_entropy" if axes else "binary_cross_entropy"
    if loss.output_kind != "auto" or loss.has_options_for_labels() or (axes and pair.decisions):
        return on_logits, None
    if _cannot_be_logits(pair, has_classes=bool(axes)):
        return "mse", None
    if (are_logits := holds_logits(pair, axes[-1] if axes else None)) is not None:
        return on_logits if are_logits else "mse", None
    name, program = pair.output.name, pair.model.program
    classifies = "logit" in name.lower() or labels_of(program, name) or classes_of(pair.model, name)
    is_binary = pair.scale != 1 or pair.two_values == [0, 1]
    if classifies or is_binary or axes or spreads_like_logits(pair):
        detail = (
            f"The target lies from 0 to {pair.scale:g}, so the output {name!r} was taken for logits and trained with "
            f'`{on_logits}`. If it should predict those numbers themselves, give "losses": [{{"kind": "mse"}}].'
        )
        return on_logits, Notice(code="loss_guessed", detail=detail)
    detail = (
        f"The target lies from 0 to 1, and the output {name!r} was trained with `mse` to predict those numbers. If it "
        f'holds their logits, give "losses": [{{"kind": "{on_logits}"}}].'
    )
    return "mse", Notice(code="loss_guessed", detail=detail)


def _cannot_be_logits(pair: OutputAndTarget, has_classes: bool) -> bool:
    program, name = pair.model.program, pair.output.name
    if pair.model.proto.producer_name == "skl2onnx":  # its classifiers give a label too
        return not labels_of(program, name) and not pair.decisions
    is_never_negative = not has_classes and range_of(program, name).low >= 0
    last = next(_final_nodes(pair)).op_type
    sample = pair.output_sample()
    is_a_forest = last == "TreeEnsemble" and 0 <= sample.min() <= sample.max() <= 1  # it serves for classes too
    return is_never_negative or is_a_forest or last in _NO_LOGITS


def _ends_in_softmax(pair: OutputAndTarget) -> bool:
    return pair.activation in ("softmax", "log_softmax") and bool(pair.shape)


def _lacks_classes(pair: OutputAndTarget) -> bool:
    """Whether output and target are both only a part of a softmax, such as a mask's foreground."""
    if pair.is_text:
        return False
    sample = pair.output_sample()
    both = (np.exp(sample) if pair.activation == "log_softmax" else sample, pair.target_sample())
    return not any(sums_to_one(rows, axis) for rows in both for axis in range(len(pair.shape)))


def _repeats_the_tokens(pair: OutputAndTarget) -> bool:
    """Whether the target repeats the input's tokens. Copying them would be no task, so it means the next token."""
    if not pair.tokens or len(pair.shape) != 2 or pair.lines_up or pair.is_text:
        return False
    ids, labels = pair.dataset.columns[pair.tokens.ids][:256], pair.values[:256]
    return ids.shape == labels.shape and bool(((ids == labels) | (labels == IGNORED)).all())


def _channel_axis(pair: OutputAndTarget) -> int | None:
    """Return the axis that the last layer's channels end up on."""
    order = list(range(len(pair.output.axes)))  # for each of the output's axes, the one that it was
    for node in _final_nodes(pair):
        if node.op_type == "Transpose":
            moves = node.attributes.get("perm") or range(len(order))[::-1]
            order = [moves[axis] for axis in order]
        elif node.op_type in (*_CHANNELS_FIRST, *_CHANNELS_LAST):
            channels = 1 if node.op_type in _CHANNELS_FIRST else len(order) - 1
            return pair.squeezed_axis(order.index(channels))
    return None


def _final_nodes(pair: OutputAndTarget) -> Iterator[Node]:
    """Yield the nodes that end the graph, last first, back to one that is neither elementwise nor a Transpose."""
    program = pair.model.program
    node = program.producers.get(pair.output.name) or Node("Constant", [], [], 1)
    while node.op_type in (*_KEEPING_AXES, "Transpose"):
        source = next((program.producers[name] for name in node.inputs if name in program.producers), None)
        if source is None:
            break
        if node.op_type not in ("Identity", "Cast"):
            yield node
        node = source
    yield node
