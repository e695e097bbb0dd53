"""Chooses the rate and the length for a pretrained language model or recogniser by rule, where trials would mislead.

Over a few steps, the lowest loss comes from a rate that wipes out what the model knew, since it is quickest to learn
how common each label is. The right rate lies in a narrow range that the model's width tells.
"""

import math

from onnxfit.graph.ir import Program
from onnxfit.planning.examples import Examples
from onnxfit.planning.head.build import StartingModel
from onnxfit.planning.length import FEWEST_EPOCHS, USUAL_EPOCHS, Length
from onnxfit.planning.weights.choose import Trainable
from onnxfit.planning.weights.groups import GroupPlan, usual_adam_rate
from onnxfit.spec import Adam, AdamW, Group, JobSpec, Tokenised

_FEWEST_WEIGHTS = 2**22  # a smaller model's trials are long enough to judge a rate
_SHARE_OF_THE_USUAL_RATE = 0.3
_STEPS_FOR_A_HEAD, _MOST_EPOCHS = 400, 20
_MOST_HASTE = 2.5
_FEWEST_ROWS, _FEWEST_FEATURES = 8, 100
_CLIP_NORM = 1.0
_STEPS_ENOUGH = 6000


def is_fine_tuned(trainable: Trainable, start: StartingModel) -> bool:
    """Whether Adam trains the layers of a large model with attention, as it was uploaded, on text or to read text."""
    spec, program = trainable.spec, start.model.program
    optimizers = [spec.optimizer, *(group.optimizer or spec.optimizer for group in spec.groups)]
    return (
        (any(isinstance(entry, Tokenised) for entry in spec.preprocess.values()) or _reads(spec))
        and spec.init == "keep"
        and all(isinstance(each, Adam | AdamW) for each in optimizers)
        and not set(trainable.trained) <= set(start.head_weights)
        and program.size >= _FEWEST_WEIGHTS
        and _has_attention(program)
    )


def with_clipping(spec: JobSpec, trainable: Trainable) -> JobSpec:
    """Clip the gradients as the usual trainers do. One batch's leap would slow Adam for many steps."""
    if "clip_norm" in trainable.spec.model_fields_set:
        return spec
    return spec.model_copy(update={"clip_norm": _CLIP_NORM})


def suited_to_the_head(spec: JobSpec, trained: list[str], start: StartingModel, train: Examples) -> JobSpec:
    """A new head has everything to learn. It gets a group for its own rate, and from few rows, smaller batches."""
    head = [name for name in start.head_weights if name in trained]
    if head and not spec.groups:
        spec = spec.model_copy(update={"groups": [Group(match=head)]})
    if not head or {"batch_size", "accumulation"} & spec.model_fields_set:
        return spec
    size = spec.batch_size
    while size > max(_FEWEST_ROWS, spec.replicas) and USUAL_EPOCHS * train.rows_per_epoch < _STEPS_FOR_A_HEAD * size:
        size //= 2
    return spec.model_copy(update={"batch_size": size})


def epochs_to_fine_tune(spec: JobSpec, train: Examples) -> int:
    """Three epochs, as is usual. Few rows need more to teach a new head, and very many need fewer."""
    per_epoch = Length.of(spec, train.rows_per_epoch).steps_per_epoch
    epochs = min(FEWEST_EPOCHS, math.ceil(_STEPS_ENOUGH / per_epoch))
    if spec.head:
        return max(epochs, min(math.ceil(_STEPS_FOR_A_HEAD / per_epoch), _MOST_EPOCHS))
    return epochs


def with_safe_rate(group: GroupPlan, trainable: Trainable, start: StartingModel, length: Length) -> GroupPlan:
    """Fill in a group's rate, if it is `auto`."""
    if group.optimizer.learning_rate != "auto":
        return group
    weights = [trainable.weights[name] for name in group.weights]
    if start.head and isinstance(start.head.classes, list) and set(group.weights) <= set(start.head_weights):
        # It can forget nothing. At this rate a step moves a score by about the size of one feature.
        features = max(math.prod(weight.stored.shape) for weight in weights) / len(start.head.classes)
        return group.at_rate(1 / max(features, _FEWEST_FEATURES))
    share = _SHARE_OF_THE_USUAL_RATE
    # A head must be learned even in a short job. Weights wander as the root of the steps, so a rate that is higher by
    # that root takes them no further.
    if start.head and length.steps < _STEPS_FOR_A_HEAD:
        share *= min(math.sqrt(_STEPS_FOR_A_HEAD / length.steps), _MOST_HASTE)
    return group.at_rate(share * usual_adam_rate(weights))


def _reads(spec: JobSpec) -> bool:
    return any(loss.kind == "ctc" for loss in spec.losses)


def _has_attention(program: Program) -> bool:
    """Look for fused attention, or for more softmaxes than the one that may end a classifier."""
    operators = [node.op_type for node in program.graph.walk()]
    return operators.count("Softmax") > 1 or any("Attention" in name for name in operators)
