"""The spec of ways to adapt a pretrained model."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from onnxfit.spec.base import Classes, NonNegative, Patterns, Positive, Section

Pooling = Literal["mean", "first", "global_average", "none"]


class Head(Section):
    """A new last layer for the target's classes. Its weights are called `head.*`."""

    kind: Literal["replace", "add"] | None = None
    """`replace` the output's last layer, or `add` a layer on top of it, as a new output `logits`. Default: `replace`
    where the output comes from a layer and lines up with the target."""
    output: str | None = None
    """The output to work on. Default: the one that fits."""
    classes: Classes | Annotated[int, Field(ge=2, le=1_000_000, strict=True)] | None = None
    """The labels in order, or their number. Default: the job's `classes`, else the target's labels, sorted."""
    numbered: bool | None = None
    """For `replace`: whether a model that names no classes has the classes 0, 1, 2 and so on, which then keep their
    weights. Default: if `classes` has all of those, and more."""
    pooling: Pooling | None = None
    """For `add`: the `mean` of the tokens that the attention mask keeps, the `first` token, the `global_average` of a
    feature map with its channels first, or `none`. Default: by the output's layout."""

    @model_validator(mode="after")
    def _only_an_added_head_pools(self) -> Self:
        if self.pooling and self.kind == "replace":
            raise ValueError("a head that replaces the last layer takes no pooling")
        if self.pooling:
            self.kind = "add"
        return self


class Lora(Section):
    """Train a low-rank update for each matrix picked, and merge it into the matrix at the end."""

    match: Patterns
    """Patterns, as in `train`. Only matrices count among what they match."""
    rank: Annotated[int, Field(ge=1, le=4096, strict=True)] = 8
    alpha: Positive = 16.0
    """The update is scaled by `alpha / rank`."""


class Preserve(Section):
    """Keep what the model knew, while it learns from the new rows."""

    weights: NonNegative = 0.0
    """Adds this times `sum((w - start)²)`, over the trained weights, to what is minimised."""
    outputs: NonNegative = 0.0
    """Adds this times the outputs' mean distance from the starting model's: the KL divergence for classes, and else
    the squared difference."""
    dataset_id: str | None = None
    """Old rows to stay good on, with the same columns. Some are replayed in each epoch, and the result reports on the
    others."""
    share: Annotated[float, Field(ge=0, le=0.9)] = 0.5
    """The old rows' share of each epoch. With 0 they are only measured."""
    max_drop: NonNegative = 0.03
    """With `keep_best`, weights that lose more than this in accuracy or R² on the old rows do not count as better."""
