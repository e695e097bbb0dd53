"""What is known about a model, a dataset and a job: made by the tasks, kept by the store, shown by the API."""

from typing import Literal

from pydantic import BaseModel, ConfigDict, Field, JsonValue


class Notice(BaseModel):
    """A warning, a problem or an error."""

    code: str = Field(description="Stable, for programs.", examples=["not_validated"])
    detail: str = Field(description="Names the thing at fault, and what to do about it.")


class TensorInfo(BaseModel):
    """An input or output of a model."""

    name: str = Field(examples=["X"])
    dtype: str = Field(description="NumPy's name for the type, or `str`, `sequence` or `map`.", examples=["float32"])
    shape: list[int | str | None] | None = Field(
        description="A free dimension is a string or null. Null as a whole where the file declares no shape.",
        examples=[["batch", 10]],
    )


class WeightInfo(TensorInfo):
    """A stored tensor that training may change."""

    trainable: bool = Field(description="Whether a job trains it unless told otherwise.")
    aliases: list[str] = Field(description="The nodes that use it, with slashes as dots. Patterns match these too.")
    reason: str | None = Field(default=None, description="Why it is not trainable.")


class ModelDescription(BaseModel):
    opsets: dict[str, int] = Field(description="Version by domain.", examples=[{"ai.onnx": 17}])
    inputs: list[TensorInfo]
    outputs: list[TensorInfo]
    weights: list[WeightInfo]
    trainable: bool = Field(description="False if a job on this model would be refused.")
    problems: list[Notice] = Field(description="Every reason why the model, or a part of it, cannot be trained.")


class ColumnInfo(BaseModel):
    name: str = Field(examples=["target"])
    dtype: str = Field(description="NumPy's name for the type, or `str`.", examples=["float32"])
    shape: list[int | None] = Field(description="The shape of one row.", examples=[[10]])
    missing: int = Field(description="How many rows lack a value.")


class FileInfo(BaseModel):
    name: str = Field(examples=["january.csv"])
    rows: int


class DatasetDescription(BaseModel):
    rows: int
    columns: list[ColumnInfo]
    warnings: list[Notice]
    files: list[FileInfo] = Field(default=[], description="For an upload of several files, each in its rows' order.")


class ColumnPreview(ColumnInfo):
    min: int | float | None = Field(default=None, description="Of a column of numbers.")
    max: int | float | None = None
    distinct: list[str] | None = Field(default=None, description="The values of a text column with up to 100 of them.")


class Preview(BaseModel):
    columns: list[ColumnPreview]
    rows: list[dict[str, JsonValue]] = Field(
        description="By column. Null is a missing value. A row is cut to its first 64 values, or 500 letters.",
        examples=[[{"X": [5.1, 3.5], "target": "setosa"}]],
    )


class RunProgress(BaseModel):
    """Of a run that is not the job's own. All 0 while there is none."""

    trial: int = Field(default=0, description="The trial under way, from 1, while a rate of `auto` is chosen; else 0.")
    fold: int = Field(default=0, description="The fold under way, from 1, while the job is cross-validated; else 0.")
    run_step: int = Field(default=0, description="Updates made so far in that trial or fold.")
    run_steps: int = 0


class Progress(RunProgress):
    """How far a job has got."""

    epoch: int = Field(default=0, description="The epoch under way, from 1; 0 until the job starts.")
    epochs: int = 0
    step: int = Field(default=0, description="Updates made so far.")
    steps: int = 0
    samples_per_second: float | None = None
    eta_seconds: float | None = None
    compiled: bool = Field(default=False, description="Whether the compiled step is in use.")
    loss: float | None = Field(default=None, description="The mean training loss of the latest steps.")


class Rank(BaseModel):
    """One process of a job."""

    rank: int
    host: str
    device: str
    rows: int = Field(description="Rows that it has trained on.")


class Scores(BaseModel):
    """The loss, weighted as in the curves and without penalties, and each metric under its name."""

    model_config = ConfigDict(extra="allow", json_schema_extra={"examples": [{"loss": 0.31, "accuracy": 0.92}]})
    __pydantic_extra__: dict[str, float | None] = Field(init=False)

    loss: float | None

    def __getitem__(self, name: str) -> float | None:
        return dict(self)[name]

    def __contains__(self, name: str) -> bool:
        return name in dict(self)


class ClassScores(BaseModel):
    """How a model does on one class."""

    name: str | int
    rows: int
    precision: float | None
    recall: float | None
    f1: float | None
    auc: float | None = None


class Predictions(BaseModel):
    """One number of the target from each of up to 200 rows, picked at random, beside the model's output for it."""

    true: list[float | None] = Field(examples=[[3.0, 4.5]])
    predicted: list[float | None] = Field(examples=[[2.9, 4.8]])


class Breakdown(BaseModel):
    """Where a model is right and wrong, for the first loss that each field fits."""

    per_class: list[ClassScores] | None = Field(default=None, description="For a classifier of up to 1,000 classes.")
    confusion: list[list[int]] | None = Field(
        default=None,
        description="For a classifier of up to 50 classes: how often each true class (a row) was taken for each class "
        "(a column), in the order of `per_class`.",
        examples=[[[48, 2], [5, 45]]],
    )
    predictions: Predictions | None = Field(default=None, description="For a regression.")


class Preserved(BaseModel):
    """The scores on old rows, from `preserve.dataset_id`, that the job did not train on."""

    rows: int
    before: Scores
    after: Scores


class _OutcomeHead(BaseModel):
    before: Scores | None
    after: Scores
    measured_on: Literal["validation", "cross_validation", "train"]
    improved: bool = Field(description="Whether the loss fell.")
    kept_original: bool = Field(default=False, description="Whether the model has the uploaded weights.")
    trained_weights: list[str]
    best_epoch: int | None = Field(
        default=None,
        description="With early stopping or `keep_best`, the epoch of these weights. 0 is the start.",
    )
    preserved: Preserved | None = None


class Outcome(Breakdown, _OutcomeHead):
    """What onnxruntime measured on the uploaded file and on the retrained one. The breakdown is the latter's."""


class WeightChange(BaseModel):
    """How far a weight is from the parent's. Each figure is null if the parent has no such weight of that shape."""

    name: str
    distance: float | None = Field(default=None, description="The Euclidean norm of the difference.")
    relative: float | None = Field(default=None, description="`distance` over the parent's norm. Null if that is 0.")
    largest: float | None = Field(default=None, description="The largest change of one number.")
