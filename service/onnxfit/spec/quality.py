"""The spec of how a model's quality is measured, and what follows from it."""

from typing import Annotated, Self

from pydantic import Field, model_validator

from onnxfit.spec.base import Count, NonNegative, Section

_METRICS = r"accuracy|top_[1-9]\d{0,5}_accuracy|f1|auc|mae|rmse|r2|perplexity"
Metric = Annotated[str, Field(pattern=f"^({_METRICS})$")]
Score = Annotated[str, Field(pattern=f"^(loss|{_METRICS})(/.+)?$")]  # perhaps of one loss among several


class Validation(Section):
    """Rows to measure on and not to train on. Give `fraction` or `dataset_id`."""

    fraction: Annotated[float, Field(gt=0, lt=1)] | None = None
    """The share of the rows to hold out, stratified by class."""
    dataset_id: str | None = None
    """Another dataset with the same columns."""
    every_epochs: Count = 1
    """The last epoch is always measured."""
    group_by: str | None = None
    """A column. Rows that share its value stay on one side."""
    order_by: str | None = None
    """A column of numbers or ISO dates. The latest rows are held out."""

    @model_validator(mode="after")
    def _has_one_source(self) -> Self:
        if (self.fraction is None) == (self.dataset_id is None):
            raise ValueError("give either fraction or dataset_id")
        ways = [way for way in (self.group_by, self.order_by, self.dataset_id) if way is not None]
        if len(ways) > 1:
            raise ValueError("give only one of group_by, order_by and dataset_id")
        return self


class EarlyStopping(Section):
    """Stop when validation stops improving, and return the best epoch's weights."""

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
    bound is given."""
    at_least: float | None = None
    at_most: float | None = None

    @model_validator(mode="after")
    def _asks_something(self) -> Self:
        if self.min_gain is None and self.at_least is None and self.at_most is None:
            self.min_gain = 0.0
        return self
