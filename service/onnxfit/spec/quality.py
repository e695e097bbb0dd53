"""The spec of how a model's quality is measured, and what follows from it."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from onnxfit.spec.base import Count, NonNegative, Section

_METRICS = r"accuracy|top_[1-9]\d{0,5}_accuracy|f1|auc|mae|rmse|r2|perplexity"
Metric = Annotated[str, Field(pattern=f"^({_METRICS})$")]
Score = Annotated[str, Field(pattern=f"^(loss|{_METRICS})(/.+)?$")]  # perhaps of one loss among several


class Validation(Section):
    """Rows to measure on and not to train on. With no `fraction`, `folds` or `dataset_id`, one is chosen: by the size
    of the job if its rate is `auto`, and else a `fraction` of 0.2."""

    fraction: Annotated[float, Field(gt=0, lt=1)] | None = None
    """The share of the rows to hold out, stratified by class."""
    folds: Annotated[int, Field(ge=2, le=100, strict=True)] | None = None
    """Cross-validate: the model trains on all rows, and is measured by so many more runs that each hold some out."""
    refit: bool = False
    """With a `fraction`: the model trains on all rows, and is measured by one more run that holds the fraction out."""
    dataset_id: str | None = None
    """Another dataset with the same columns."""
    every_epochs: Count = 1
    """The last epoch is always measured."""
    group_by: str | None = None
    """A column. Rows that share its value stay on one side."""
    order_by: str | None = None
    """A column of numbers or dates. The latest rows are held out."""
    by_time: bool | None = None
    """Hold the latest rows out: by `order_by`, a date column, or else the rows' own order. Default: with a rate of
    `auto`, if the data has a date column or is a series."""
    duplicates: Literal["together", "apart"] = "together"
    """Whether copies of a row stay on one side of a random split, or are split like any other rows."""

    @property
    def needs_size(self) -> bool:
        """Whether it is yet to be chosen how many rows are held out."""
        return self.fraction is None and self.folds is None and self.dataset_id is None

    @model_validator(mode="after")
    def _has_one_source(self) -> Self:
        if sum(each is not None for each in (self.fraction, self.folds, self.dataset_id)) > 1:
            raise ValueError("give only one of fraction, folds and dataset_id")
        if sum(each is not None for each in (self.group_by, self.order_by, self.dataset_id)) > 1:
            raise ValueError("give only one of group_by, order_by and dataset_id")
        if self.refit and self.fraction is None:
            raise ValueError("refit needs a fraction")
        if self.by_time and (self.group_by or self.dataset_id):
            raise ValueError("by_time cannot go with group_by or dataset_id")
        return self


class EarlyStopping(Section):
    """Stop when validation stops improving, and return the best epoch's weights. The start counts as epoch 0."""

    patience: Count = 5
    """How many validations in a row may fail to improve."""
    metric: Score = "loss"
    """`loss`, or one of the job's `metrics`."""
    min_delta: NonNegative = 0.0
    """A smaller improvement does not renew the patience."""


class Requirement(Section):
    """What the result must achieve. A miss fails the job with `requirement_not_met`, and no model is returned."""

    metric: Score = "loss"
    """`loss`, or one of the job's `metrics`."""
    min_gain: float | None = None
    """How much better than before: a fall in a loss or an error, a rise in any other metric. Default: 0, unless a
    bound is given. A job that keeps the original misses it."""
    at_least: float | None = None
    at_most: float | None = None

    @model_validator(mode="after")
    def _asks_something(self) -> Self:
        if self.min_gain is None and self.at_least is None and self.at_most is None:
            self.min_gain = 0.0
        return self
