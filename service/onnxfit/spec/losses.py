"""The spec of one loss."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Annotated, Literal, NamedTuple, Self

from pydantic import Field, model_validator

from onnxfit.spec.base import Classes, Columns, Fraction, NonNegative, Positive, Section
from onnxfit.spec.detectors import DetectorLayout

OutputKind = Literal["values", "logits", "probabilities", "log_probabilities"]
TargetType = Literal["numbers", "classes", "tokens", "boxes", "texts", "transcripts", "none"]


class LossEntry(NamedTuple):
    """What must be known of a kind of loss without loading torch. The rest is in `losses/<kind>.py`."""

    target: TargetType
    options: tuple[str, ...] = ()  # the fields of `Loss` that other kinds may not take


LOSS_KINDS = {
    "mse": LossEntry("numbers"),
    "mae": LossEntry("numbers"),
    "huber": LossEntry("numbers", ("delta",)),
    "poisson": LossEntry("numbers"),
    "cross_entropy": LossEntry("classes"),
    "binary_cross_entropy": LossEntry("classes"),
    "focal": LossEntry("classes", ("gamma",)),
    "dice": LossEntry("classes", ("cross_entropy_weight",)),
    "next_token": LossEntry("tokens"),
    "cosine": LossEntry("numbers"),
    "contrastive": LossEntry("texts", ("anchor", "positive", "negative", "pooling", "temperature")),
    "cosent": LossEntry("numbers", ("anchor", "positive", "pooling", "temperature")),
    "detection": LossEntry("boxes", ("boxes", "scores", "layout")),
    "ctc": LossEntry("transcripts", ("blank", "ignore_characters")),
    "output": LossEntry("none"),
    "onnx": LossEntry("numbers", ("model_id",)),
}

if TYPE_CHECKING:
    LossKind = str
else:
    LossKind = Literal[tuple(LOSS_KINDS)]

# The fields of `Loss` that all kinds with such a target take.
_OPTIONS_BY_TARGET = {
    "classes": ("classes", "target_scale", "class_axis", "class_weights", "label_smoothing"),
    "tokens": ("class_axis", "class_weights", "label_smoothing"),
    "boxes": ("classes",),
    "transcripts": ("classes", "class_axis"),
}


class Loss(Section):
    """One term of the loss that a job minimises."""

    kind: LossKind | None = None
    """The loss function. `output` takes a graph output as the loss itself, and `onnx` an uploaded graph from (output,
    target) to a loss. Default: chosen from the graph and the target."""
    output: str | None = None
    """The graph output or inner tensor that the loss is computed on. For a label output, it is computed on the scores
    behind it. Default: the output that fits."""
    target: Columns | None = None
    """The column to compare the output with, or several side by side. Default: the job's `target`."""
    target_scale: Positive | None = None
    """The number in the target that stands for a probability of 1. Default: 255 for a mask of 0 and 255."""
    name: Annotated[str, Field(min_length=1, max_length=200)] | None = None
    """The name of this term's curve, `train/loss/<name>`. Default: the output's name."""
    weight: NonNegative = 1.0
    """This term's factor in the sum of the losses."""
    reduction: Literal["mean", "sum"] = "mean"
    """How the loss is reduced over all elements of a batch; for `cross_entropy`, over its labels. The mean of `ctc`
    first divides each row's loss by the length of its text."""
    output_kind: Literal["auto"] | OutputKind = "auto"
    """What the output holds. `auto` recognises a Softmax, LogSoftmax or Sigmoid that ends the graph."""
    keep_noise: bool | None = None
    """Whether the loss of a sampled output is computed on its random draws, instead of on their mean. Default: only for
    the kind `output`."""
    classes: Classes | None = None
    """The class labels, in the order of the output; for `ctc`, its alphabet. Default: the job's `classes`, for the
    job's `target`."""
    class_axis: Annotated[int, Field(ge=-16, le=16)] | None = None
    """The output's axis that holds the classes. Default: the one that the target lacks."""
    class_weights: Literal["balanced"] | list[NonNegative] | dict[str, NonNegative] | None = None
    """A weight for each class, in the output's order or by name. `balanced` makes all classes count alike."""
    label_smoothing: Fraction | None = None
    """The share of each label that is spread evenly over all classes."""
    delta: Positive | None = None
    """The error at which `huber` turns from quadratic to linear. Default: 1."""
    gamma: Annotated[float, Field(ge=0, le=100)] | None = None
    """How strongly `focal` discounts the labels that the model already gets right. At 0 it is the plain
    cross-entropy, of a softmax or of sigmoids. Default: 2."""
    cross_entropy_weight: NonNegative | None = None
    """The factor of the cross-entropy that `dice` adds to itself. Default: 1 where `dice` was chosen for a column of
    masks, and 0 where `kind` asks for it."""
    anchor: str | None = None
    """For `contrastive` and `cosent`: the column of queries, or of each pair's first text. Default: by its name, or
    else the first column of text."""
    positive: str | None = None
    """The column with the text that belongs to each anchor, or with each pair's second text."""
    negative: Columns | None = None
    """For `contrastive`: a column of texts that do not belong to the anchor, or several such columns."""
    pooling: Literal["mean", "first", "last", "max", "none"] | None = None
    """How the vectors of a text's tokens become one. Default: `none` if the graph pools, else as the model was last
    trained or as its config says, else `mean`."""
    temperature: Annotated[float, Field(ge=1e-4, le=1e4)] | None = None
    """What the cosines are divided by. Default: 0.05."""
    boxes: Columns | None = None
    """The output or inner tensor that holds a detector's boxes, or one for each feature map. Default: found in the
    graph, before any NMS."""
    scores: Columns | None = None
    """The tensor or tensors that hold the scores of those boxes. Default: found with them."""
    layout: DetectorLayout | None = None
    """What the numbers in `boxes` and `scores` mean. Default: as the model was last trained, or else found by running
    its graph."""
    blank: Annotated[int, Field(ge=-(2**31), le=2**31, strict=True)] | None = None
    """For `ctc`: the index of the blank among the classes, or -1 for the last. Default: as the alphabet or the model
    [shows](ctc.md#the-blank), and otherwise 0."""
    ignore_characters: Annotated[str, Field(min_length=1, max_length=10_000)] | None = None
    """For `ctc`: characters to leave out of the texts, such as the punctuation `",.?!"`."""
    model_id: str | None = None
    """The id of the uploaded graph that computes an `onnx` loss."""

    @model_validator(mode="after")
    def _fields_suit_the_kind(self) -> Self:
        if self.kind is None:
            implied = [kind for kind, entry in LOSS_KINDS.items() if self._given(entry.options)]
            # With these options alone, the data tells which of the two is meant.
            if implied and (implied != ["contrastive", "cosent"] or self.negative):
                self.kind = implied[0]
        if self.kind == "onnx" and self.model_id is None:
            raise ValueError("an onnx loss needs the model_id of its graph")
        if self.kind and (field := self.foreign_field()):
            raise ValueError(f"the loss {self.kind} takes no {field}")
        return self

    @property
    def target_type(self) -> TargetType | None:
        """What the target holds, once the kind is known."""
        return LOSS_KINDS[self.kind].target if self.kind else None

    @property
    def compares_texts(self) -> bool:
        """Whether it is a loss on the embeddings of several texts, even if its kind is still open."""
        return self.kind in ("contrastive", "cosent") or bool(self._given(LOSS_KINDS["contrastive"].options))

    @property
    def texts(self) -> list[str]:
        """The columns that such a loss names: the anchor, the positive, and any negatives."""
        negatives = [self.negative] if isinstance(self.negative, str) else self.negative or []
        return [name for name in (self.anchor, self.positive, *negatives) if name is not None]

    def keeps_noise(self) -> bool:
        """Whether the loss of a sampled output is computed on its random draws, and not on their mean."""
        return self.kind == "output" if self.keep_noise is None else self.keep_noise

    def has_options_for_labels(self) -> bool:
        """Whether any field is set that only a loss on class labels takes."""
        return bool(self._given(_OPTIONS_BY_TARGET["classes"]))

    def foreign_field(self) -> str | None:
        """Return the first field that is set but does not apply to this kind of loss, if any."""
        assert self.kind
        entry = LOSS_KINDS[self.kind]
        allowed = (*entry.options, *_OPTIONS_BY_TARGET.get(entry.target, ()))
        kind_specific = list(_OPTIONS_BY_TARGET["classes"])
        for other in LOSS_KINDS.values():
            kind_specific += other.options
        return next((field for field in self._given(kind_specific) if field not in allowed), None)

    def _given(self, fields: Iterable[str]) -> list[str]:
        return [field for field in fields if getattr(self, field) is not None]
