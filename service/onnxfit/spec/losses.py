"""The spec of one loss."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from onnxfit.spec.base import Classes, Columns, Fraction, NonNegative, Positive, Section

LossKind = Literal[
    "mse", "mae", "huber", "poisson", "cross_entropy", "binary_cross_entropy", "next_token", "cosine", "output", "onnx"
]
ON_NUMBERS = ("mse", "mae", "huber", "poisson")
OutputKind = Literal["values", "logits", "probabilities", "log_probabilities"]

_ON_LABELS = ("cross_entropy", "binary_cross_entropy", "next_token")
_KINDS_THAT_TAKE = {
    "classes": _ON_LABELS[:2],
    "target_scale": _ON_LABELS[:2],
    "class_axis": _ON_LABELS,
    "class_weights": _ON_LABELS,
    "label_smoothing": _ON_LABELS,
    "delta": ("huber",),
    "model_id": ("onnx",),
}


class Loss(Section):
    """One term of what is minimised."""

    kind: LossKind | None = None
    """`output` takes a graph output as the loss itself, and `onnx` an uploaded graph from (output, target) to a loss.
    Default: chosen from the graph and the target."""
    output: str | None = None
    """The graph output or inner tensor to judge. For a label, the loss is taken on the scores behind it. Default: the
    output that fits."""
    target: Columns | None = None
    """The column to compare it with, or several side by side. Default: the job's `target`."""
    target_scale: Positive | None = None
    """The number in the target that stands for a probability of 1. Default: 255 for a mask of 0 and 255."""
    name: Annotated[str, Field(min_length=1, max_length=200)] | None = None
    """Names its curve, `train/loss/<name>`. Default: the output's name."""
    weight: NonNegative = 1.0
    """Its factor in the sum of the losses."""
    reduction: Literal["mean", "sum"] = "mean"
    """Over all elements of a batch; for `cross_entropy`, over its labels."""
    output_kind: Literal["auto"] | OutputKind = "auto"
    """What the output holds. `auto` recognises a Softmax, LogSoftmax or Sigmoid that ends the graph."""
    keep_noise: bool | None = None
    """Judge a sampled output's draws, in place of their mean. Default: only for the kind `output`."""
    classes: Classes | None = None
    """Default: the job's `classes`, for the job's `target`."""
    class_axis: Annotated[int, Field(ge=-16, le=16)] | None = None
    """The output's axis that holds the classes. Default: the one that the target lacks."""
    class_weights: Literal["balanced"] | list[NonNegative] | dict[str, NonNegative] | None = None
    """A weight for each class, in the output's order or by name. `balanced` makes all classes count alike."""
    label_smoothing: Fraction | None = None
    """The share of each label that is spread evenly over all classes."""
    delta: Positive | None = None
    """Where `huber` turns from square to linear. Default: 1."""
    model_id: str | None = None
    """The uploaded graph of an `onnx` loss."""

    @model_validator(mode="after")
    def _fields_suit_the_kind(self) -> Self:
        if self.kind is None and (self.model_id or self.delta):
            self.kind = "onnx" if self.model_id else "huber"
        if self.kind == "onnx" and self.model_id is None:
            raise ValueError("an onnx loss needs the model_id of its graph")
        if self.kind and (field := self.foreign_field()):
            raise ValueError(f"the loss {self.kind} takes no {field}")
        return self

    def keeps_noise(self) -> bool:
        return self.kind == "output" if self.keep_noise is None else self.keep_noise

    def has_options_for_labels(self) -> bool:
        fields = (field for field, kinds in _KINDS_THAT_TAKE.items() if "cross_entropy" in kinds)
        return any(getattr(self, field) is not None for field in fields)

    def foreign_field(self) -> str | None:
        """One that is set, but means nothing to this kind of loss."""
        given = (field for field in _KINDS_THAT_TAKE if getattr(self, field) is not None)
        return next((field for field in given if self.kind not in _KINDS_THAT_TAKE[field]), None)
