"""The spec of how a model's quality is measured, and what follows from it."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from onnxfit.spec.base import Count, NonNegative, PartName, Section

_METRICS = (
    r"accuracy|top_[1-9]\d{0,5}_accuracy|f1|auc|mae|rmse|r2|perplexity|dice|iou|map50|map"
    r"|entity_f1|(?:recall|ndcg)_at_[1-9]\d{0,5}|mrr|spearman|cer|wer"
)
Metric = Annotated[str, Field(pattern=f"^({_METRICS})$")]
Score = Annotated[str, Field(pattern=f"^(loss|{_METRICS})(/.+)?$")]  # perhaps of one loss among several


class Validation(Section):
    """The rows that are held out of training, to measure on.

    With no `fraction`, `folds`, `dataset_id` or `part`, one is chosen: the dataset's own validation part if it has one,
    else by the size of the job if its learning rate is `auto`, and otherwise a `fraction` of 0.2.
    """

    fraction: Annotated[float, Field(gt=0, lt=1)] | None = None
    """The share of the rows to hold out, stratified by class."""
    folds: Annotated[int, Field(ge=2, le=100, strict=True)] | None = None
    """The number of cross-validation folds. The model trains on all rows, and is measured by this many more runs, each
    of which holds some rows out."""
    refit: bool = False
    """Whether the model trains on all rows, and is measured by one more run that holds the `fraction` out. It needs a
    `fraction`."""
    dataset_id: str | None = None
    """The id of another dataset, with the same columns, to validate on."""
    part: PartName | None = None
    """Which of the dataset's own parts to validate on, or of the dataset in `dataset_id`. Default: `validation`; for
    another dataset that lacks it, `test`."""
    every_epochs: Count = 1
    """The number of epochs between validations. The last epoch is always measured."""
    group_by: str | None = None
    """A column that groups the rows. Rows that share its value stay on one side of the split. Default: a reranker's
    queries."""
    order_by: str | None = None
    """A column of numbers or dates that orders the rows. The latest rows are held out."""
    by_time: bool | None = None
    """Whether the latest rows are held out: by `order_by`, a date column, or else the rows' own order. Default: true
    with a learning rate of `auto`, if the data has a date column or is a series."""
    duplicates: Literal["together", "apart"] = "together"
    """Whether copies of a row stay on one side of a random split, or are split like any other rows."""

    @property
    def needs_size(self) -> bool:
        """Whether the number of rows to hold out has yet to be chosen."""
        return self.fraction is None and self.folds is None and self.dataset_id is None and self.part is None

    @model_validator(mode="after")
    def _has_one_source(self) -> Self:
        if sum(value is not None for value in (self.fraction, self.folds, self.dataset_id)) > 1:
            raise ValueError("give only one of fraction, folds and dataset_id")
        if sum(value is not None for value in (self.group_by, self.order_by, self.dataset_id)) > 1:
            raise ValueError("give only one of group_by, order_by and dataset_id")
        if self.part and (self.fraction or self.folds or self.group_by or self.order_by or self.by_time):
            raise ValueError("part cannot go with fraction, folds, group_by, order_by or by_time")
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
    """The score to watch: `loss`, or one of the job's `metrics`."""
    min_delta: NonNegative = 0.0
    """The smallest improvement that resets the patience."""


class Requirement(Section):
    """What the result must achieve. A miss fails the job with `requirement_not_met`, and no model is returned."""

    metric: Score = "loss"
    """The score to check: `loss`, or one of the job's `metrics`."""
    min_gain: float | None = None
    """The least improvement on the original model: a fall in a loss or an error, a rise in any other metric. Default:
    0, unless a bound is given. A job that keeps the original misses it."""
    at_least: float | None = None
    """The lowest value that the score may have."""
    at_most: float | None = None
    """The highest value that the score may have."""

    @model_validator(mode="after")
    def _asks_something(self) -> Self:
        if self.min_gain is None and self.at_least is None and self.at_most is None:
            self.min_gain = 0.0
        return self
