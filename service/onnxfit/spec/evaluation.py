"""The spec of how a model is scored on a dataset. A job's spec adds how it is trained."""

from typing import Annotated, Literal, Self

from pydantic import ConfigDict, Field, JsonValue, model_validator

from onnxfit.spec.audio import Audio
from onnxfit.spec.base import Classes, Columns, Count, Parts, Section
from onnxfit.spec.images import Image
from onnxfit.spec.losses import Loss
from onnxfit.spec.quality import Metric
from onnxfit.spec.text import Chat, Text, Words
from onnxfit.spec.windows import Window

Preprocess = Annotated[Text | Chat | Words | Image | Audio, Field(discriminator="kind")]


class Constant(Section):
    """An input that is the same for every batch."""

    value: JsonValue
    """The input's value: a number, a boolean or a string, which fills the input's shape; or nested lists of them."""


class EvaluationSpec(Section):
    """Which model to score, on which data, and by which measures. Only `model_id` and `dataset_id` are required."""

    model_config = ConfigDict(
        json_schema_extra={
            "examples": [{"model_id": "model_6f1c0e2a9b7d4c35", "dataset_id": "data_0b8e5d7a41c2f963", "target": "y"}]
        }
    )

    model_id: str
    """The id of an uploaded or retrained model."""
    dataset_id: str
    """The id of an uploaded dataset."""
    part: Parts | None = None
    """Which of the dataset's [own parts](images.md#training-validation-and-test-parts) to use, if it has any. A job
    trains on `train` by default, and never on `test`. An evaluation measures `test`, or else `validation`."""
    inputs: dict[str, Columns | Constant] = {}
    """What feeds each input of the model. A key is an input's name or a pattern, and a value is a column, a list of
    columns or a constant. Default: columns named like the inputs; a single input takes all other columns."""
    window: Window | None = None
    """Cuts a long table into the windows that a forecaster takes. Default: as the model was last trained."""
    state: dict[str, str] | None = None
    """For a [streaming model](streaming.md): the output that feeds each state input, such as `{"h": "hn"}`. Each row
    is then a whole sequence, which starts from zeros. Give `{}` for a model with no state whose first axis is time.
    Default: the pairs whose names and shapes leave no doubt, if the rows are sequences."""
    unroll: Count | None = None
    """With `state`: the most steps that gradients flow back through. The state itself is carried along the whole
    row. Default: 256."""
    ignore: list[str] = []
    """Columns that are not used as inputs, such as an id."""
    preprocess: dict[str, Preprocess] = {}
    """How each column of text or images becomes the model's inputs, by the column's name. `*` stands for every column
    of images. Default: as the model was last trained, or as its makers say."""
    missing: Literal["error", "drop"] = "error"
    """What to do with rows that lack a value in a column in use: refuse them (`error`) or leave them out (`drop`)."""
    classes: Classes | None = None
    """The class labels, in the order of the model's output. Default: the model's own list."""
    target: Columns | None = None
    """The column or columns to predict. Default: the one called target, label, y or class; else boxes or mask."""
    sample_weight: str | None = None
    """A column that holds a weight for each row. Each loss is then `sum(weight * row's loss) / sum(weight)`."""
    losses: Annotated[list[Loss], Field(min_length=1)] = [Loss()]
    """The terms of the loss. A job minimises their weighted sum."""
    metrics: list[Metric] | None = None
    """The metrics to report: `accuracy`, `top_<k>_accuracy`, `f1`, `auc`, `mae`, `rmse`, `r2`, `perplexity`,
    `dice`, `iou`, `map50`, `map`, `entity_f1`, `recall_at_<k>`, `mrr`, `ndcg_at_<k>`, `spearman`, `cer` or `wer`.
    Default: all that fit."""
    batch_size: Count = 32
    """How many rows go through the model together. For images with boxes or masks the default is 8, or fewer if they
    are large. For a large decoder's texts it is 8, or fewer if they are long."""

    @model_validator(mode="after")
    def _some_loss_counts(self) -> Self:
        if not any(loss.weight for loss in self.losses):
            raise ValueError("every loss has a weight of 0, so nothing would be learned or measured")
        return self

    def references(self) -> list[str]:
        """Return the ids of everything that the spec reads. None may be deleted while a job with it is unfinished."""
        ids = [self.model_id, self.dataset_id, *(loss.model_id for loss in self.losses)]
        return list(dict.fromkeys(id for id in ids if id is not None))
