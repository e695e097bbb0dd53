"""The spec of how a model is scored on a dataset. A job's spec adds how it is trained."""

from typing import Annotated, Literal, Self

from pydantic import ConfigDict, Field, JsonValue, model_validator

from onnxfit.spec.base import Classes, Columns, Count, Section
from onnxfit.spec.images import Image
from onnxfit.spec.losses import Loss
from onnxfit.spec.quality import Metric
from onnxfit.spec.text import Text

Preprocess = Annotated[Text | Image, Field(discriminator="kind")]


class Constant(Section):
    """An input that is the same for every batch."""

    value: JsonValue
    """A number, a truth value or a text, which fills the input's shape; or nested lists of them."""


class EvaluationSpec(Section):
    """What to score, on what, and by which measures. Only `model_id` and `dataset_id` are required."""

    model_config = ConfigDict(
        json_schema_extra={
            "examples": [{"model_id": "model_6f1c0e2a9b7d4c35", "dataset_id": "data_0b8e5d7a41c2f963", "target": "y"}]
        }
    )

    model_id: str
    """An uploaded or retrained model."""
    dataset_id: str
    """An uploaded dataset."""
    inputs: dict[str, Columns | Constant] = {}
    """For an input's name or a pattern: a column, a list of columns or a constant. Default: columns named like the
    inputs; a single input takes all other columns."""
    ignore: list[str] = []
    """Columns that are no input, such as an id."""
    preprocess: dict[str, Preprocess] = {}
    """By column: how its text or images become the model's inputs. Default: as the model was last trained."""
    missing: Literal["error", "drop"] = "error"
    """Whether rows that lack a value in a column in use are refused or left out."""
    classes: Classes | None = None
    """The labels, in the order of the model's output. Default: the model's own list."""
    target: Columns | None = None
    """The column or columns to predict. Default: the one called target, label, y or class."""
    sample_weight: str | None = None
    """A column. Each loss is then `sum(weight * row's loss) / sum(weight)`."""
    losses: Annotated[list[Loss], Field(min_length=1)] = [Loss()]
    """Their weighted sum is the loss, which a job minimises."""
    metrics: list[Metric] | None = None
    """`accuracy`, `top_<k>_accuracy`, `f1`, `auc`, `mae`, `rmse`, `r2` or `perplexity`. Default: all that fit."""
    batch_size: Count = 32
    """Rows that go through the model together."""

    @model_validator(mode="after")
    def _some_loss_counts(self) -> Self:
        if not any(loss.weight for loss in self.losses):
            raise ValueError("every loss has a weight of 0, so nothing would be learned or measured")
        return self

    def references(self) -> list[str]:
        """The ids of all that it reads. None of it may be deleted while a job with this spec is unfinished."""
        ids = [self.model_id, self.dataset_id, *(loss.model_id for loss in self.losses)]
        return list(dict.fromkeys(each for each in ids if each is not None))
