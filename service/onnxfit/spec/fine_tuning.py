"""The spec of ways to adapt a pretrained model."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from onnxfit.spec.base import Classes, NonNegative, Patterns, Positive, Section

Pooling = Literal["mean", "first", "global_average", "none"]


class Head(Section):
    """A new last layer for the target's classes. Its weights are called `head.*`."""

    kind: Literal["replace", "add"] | None = None
    """How the head is attached: `replace` the output's last layer, or `add` a layer on top of it, as a new output
    `logits`. Default: `replace` where the output comes from a layer and lines up with the target."""
    output: str | None = None
    """The model's output that gets the head. Default: the one that fits."""
    classes: Classes | Annotated[int, Field(ge=2, le=1_000_000, strict=True)] | None = None
    """The class labels in order, or their number. Default: the job's `classes`, else the target's labels, sorted."""
    numbered: bool | None = None
    """Whether a model that names no classes is taken to have the classes 0, 1, 2 and so on, which then keep their
    weights. Only for `replace`. Default: true if `classes` has all of those, and more."""
    one_channel: bool | None = None
    """Whether a segmenter of two classes gives a single channel, for the foreground. Default: if it has one now."""
    pooling: Pooling | None = None
    """How an added head pools the output: the `mean` of the tokens that the attention mask keeps, the `first` token,
    the `global_average` of a feature map with its channels first, or `none`. Default: by the output's layout."""

    @model_validator(mode="after")
    def _only_an_added_head_pools(self) -> Self:
        if self.pooling and self.kind == "replace":
            raise ValueError("a head that replaces the last layer takes no pooling")
        if self.pooling:
            self.kind = "add"
        return self


class Lora(Section):
    """LoRA: train a low-rank update for each chosen matrix."""

    match: Patterns | None = None
    """Patterns for the weights to adapt, as in `train`. Matches that are not matrices are ignored. Default: every
    linear layer, except a new head and a last layer that scores a vocabulary."""
    rank: Annotated[int, Field(ge=1, le=4096, strict=True)] = 8
    """The rank of each update."""
    alpha: Positive = 16.0
    """The strength of the update, which is scaled by `alpha / rank`."""
    merge: bool = True
    """Whether the update is merged into its matrix, which keeps the graph as it is. Otherwise it is added as nodes
    beside the layer, where a [quantised](quantised.md#lora) matrix cannot round any of it away."""


class Preserve(Section):
    """Keep what the model knew, while it learns from the new rows."""

    weights: NonNegative = 0.0
    """The strength of a pull towards the starting weights. It adds this times `sum((w - start)²)`, over the trained
    weights, to what is minimised."""
    outputs: NonNegative = 0.0
    """The strength of a pull towards the starting model's outputs. It adds this times their mean distance: the KL
    divergence for classes, and otherwise the squared difference."""
    dataset_id: str | None = None
    """A dataset of old rows, with the same columns, that the model should stay good on. Some are replayed in each
    epoch, and the result reports on the others."""
    share: Annotated[float, Field(ge=0, le=0.9)] = 0.5
    """The old rows' share of each epoch. With 0 they are only measured."""
    max_drop: NonNegative = 0.03
    """The largest accepted drop in accuracy, Dice, mAP50, R² or the like on the old rows. With `keep_best`, weights
    that lose more do not count as better."""
