"""What is known about a model, a dataset and a job: made by the tasks, kept by the store, shown by the API."""

from enum import StrEnum
from typing import Literal

from pydantic import BaseModel, ConfigDict, Field, JsonValue


class Notice(BaseModel):
    """A warning, a problem or an error."""

    code: str = Field(description="A stable code for the cause, for programs to match on.", examples=["not_validated"])
    detail: str = Field(description="A message that names the thing at fault, and what to do about it.")


class TensorInfo(BaseModel):
    """An input or output of a model."""

    name: str = Field(description="The tensor's name in the graph.", examples=["X"])
    dtype: str = Field(description="NumPy's name for the type, or `str`, `sequence` or `map`.", examples=["float32"])
    shape: list[int | str | None] | None = Field(
        description="The size of each axis. A dynamic axis is a string or null. The whole is null if the file "
        "declares no shape.",
        examples=[["batch", 10]],
    )


class WeightInfo(TensorInfo):
    """A stored tensor that training may change."""

    trainable: bool = Field(description="Whether a job trains this weight by default.")
    aliases: list[str] = Field(
        description="Other names that patterns match: those of the nodes that use the weight, with slashes as dots."
    )
    reason: str | None = Field(default=None, description="Why the weight is not trainable.")


PixelScaling = Literal["record", "uint8", "metadata", "preprocessor_config", "config"]


class ModelDescription(BaseModel):
    """What a model's file holds, and whether it can be trained."""

    opsets: dict[str, int] = Field(description="The opset version of each operator domain.", examples=[{"ai.onnx": 17}])
    inputs: list[TensorInfo] = Field(description="The graph's inputs.")
    outputs: list[TensorInfo] = Field(description="The graph's outputs.")
    weights: list[WeightInfo] = Field(description="The stored tensors that training may change.")
    trainable: bool = Field(description="Whether the model can be trained. If not, a job on it is refused.")
    problems: list[Notice] = Field(description="Every reason why the model, or a part of it, cannot be trained.")
    pixel_scaling: PixelScaling | None = Field(
        default=None,
        description="From where a job on images knows how to scale their pixels: the `record` of the model's last "
        "training, an input that takes raw `uint8` pixels, Ultralytics' `metadata`, or the `preprocessor_config` or "
        "timm's `config` that came with it. If it is null, such a job needs a `scale` or a `preset` in `preprocess`.",
    )


class ColumnInfo(BaseModel):
    """A column of a dataset."""

    name: str = Field(description="The column's name.", examples=["target"])
    dtype: str = Field(description="NumPy's name for the type, or `str`.", examples=["float32"])
    shape: list[int | None] = Field(description="The shape of one row.", examples=[[10]])
    missing: int = Field(description="How many rows lack a value.")


class FileInfo(BaseModel):
    """One of the files that a dataset was uploaded as."""

    name: str = Field(description="The file's name.", examples=["january.csv"])
    rows: int = Field(description="How many rows came from this file.")


class ClassCount(BaseModel):
    """One of the classes in a dataset of images or audio."""

    name: str | int = Field(description="The class's label.", examples=["cat"])
    rows: int = Field(description="How many rows have the class.")
    count: int = Field(
        description="How many objects it has, in boxes; how many pixels, in masks; how many spans; or else its rows."
    )


class DatasetDescription(BaseModel):
    """What an uploaded dataset holds."""

    rows: int = Field(description="The number of rows.")
    columns: list[ColumnInfo] = Field(description="The columns, with their types and shapes.")
    warnings: list[Notice] = Field(description="Warnings from reading the upload.")
    files: list[FileInfo] = Field(
        default=[], description="The files of an upload of several, in the order of their rows."
    )
    parts: dict[str, int] = Field(
        default={},
        description="The rows in each of the dataset's own parts: `train`, `validation`, `test` and `unused`. Empty "
        "if it has none.",
        examples=[{"train": 205, "validation": 87, "test": 72}],
    )
    classes: dict[str, list[ClassCount]] = Field(
        default={},
        description="For a dataset of images or audio, the first 1,000 classes of its `boxes`, `mask`, `spans` or "
        "`label`, by column.",
    )


class ColumnPreview(ColumnInfo):
    """A column of a dataset, with the range of its values over all rows."""

    min: int | float | None = Field(default=None, description="The smallest value of a numeric column.")
    max: int | float | None = Field(default=None, description="The largest value of a numeric column.")
    distinct: list[str] | None = Field(
        default=None, description="The distinct values of a text column, if it has at most 100."
    )


class Preview(BaseModel):
    """A dataset's first rows as they were parsed, and a summary of each column."""

    columns: list[ColumnPreview] = Field(description="The columns, each with the range of its values.")
    rows: list[dict[str, JsonValue]] = Field(
        description="The first rows, each keyed by column. Null is a missing value. A cell is cut to its first 64 "
        "values, or 500 characters.",
        examples=[[{"X": [5.1, 3.5], "target": "setosa"}]],
    )


class Phase(StrEnum):
    """The phases of an attempt, in their order. Each value is shown to the user as it is."""

    FETCHING = "fetching the files"
    STARTING = "starting"
    STARTING_REPLICAS = "starting the replicas"
    PLANNING = "planning"
    LOADING = "loading the model"
    CHECKING_UPLOAD = "checking the model against onnxruntime"
    SCORING_UPLOAD = "scoring the uploaded model"
    FROZEN_LAYERS = "computing the frozen layers"
    FEATURES = "computing the features"
    TRYING_RATES = "trying learning rates"
    TRYING_PULLS = "trying values for the pull"
    PREPARING = "preparing to train"
    RESTORING = "restoring the checkpoint"
    SCORING_START = "scoring the starting weights"
    COMPILING = "compiling"
    TRAINING = "training"
    SAVING = "saving the checkpoint"
    WRITING = "writing the retrained model"
    CHECKING_RESULT = "checking the retrained model"
    SCORING_RESULT = "scoring the retrained model"
    FOLDS = "cross-validating"
    JUDGING = "judging the result"
    STORING = "storing the result"


class Activity(BaseModel):
    """What a running job is doing. For any other job, the phase is null and the numbers are 0."""

    # Not a `Phase`, so that a client can read the phases of a newer service.
    phase: str | None = Field(
        default=None,
        description="What the job is doing, in plain words. Null unless it is running. A phase of less than half a "
        "second may never show.",
        examples=[Phase.TRAINING.value],
    )
    phase_rows_done: int = Field(default=0, description="How many of `phase_rows` are done.")
    phase_rows: int = Field(
        default=0, description="How many rows the phase is going through, if it scores or computes them. Otherwise 0."
    )
    trial: int = Field(
        default=0,
        description="The learning-rate trial under way, from 1, while a rate of `auto` is chosen. Otherwise 0.",
    )
    fold: int = Field(default=0, description="The cross-validation fold under way, from 1. Otherwise 0.")
    run_step: int = Field(default=0, description="Updates made so far in that trial or fold.")
    run_steps: int = Field(default=0, description="The total number of updates in that trial or fold.")


class Progress(Activity):
    """How far a job has got."""

    epoch: int = Field(default=0, description="The epoch under way, from 1; 0 until the job starts.")
    epochs: int = Field(default=0, description="The total number of epochs.")
    step: int = Field(default=0, description="Updates made so far.")
    steps: int = Field(default=0, description="The total number of updates.")
    samples_per_second: float | None = Field(default=None, description="The recent training speed, in rows per second.")
    eta_seconds: float | None = Field(default=None, description="The estimated seconds until the last step.")
    compiled: bool = Field(default=False, description="Whether the compiled step is in use.")
    loss: float | None = Field(default=None, description="The mean training loss of the latest steps.")


class Rank(BaseModel):
    """One process of a job with replicas."""

    rank: int = Field(description="The process's number, from 0.")
    host: str = Field(description="The machine that it runs on.")
    device: str = Field(description="The device that it trains on.")
    rows: int = Field(description="How many rows it has trained on.")


# Where a job has these, its other scores say little: a segmenter that finds nothing may have an accuracy of 0.98.
LEADING_SCORES = ("map50", "map", "dice", "iou", "entity_f1", "ndcg_at_10", "mrr", "spearman")


class Scores(BaseModel):
    """A model's loss, and each metric under its name."""

    model_config = ConfigDict(extra="allow", json_schema_extra={"examples": [{"loss": 0.31, "accuracy": 0.92}]})
    __pydantic_extra__: dict[str, float | None] = Field(init=False)

    loss: float | None = Field(description="The loss, weighted as in the curves and without penalties.")

    def __getitem__(self, name: str) -> float | None:
        return dict(self)[name]

    def __contains__(self, name: str) -> bool:
        return name in dict(self)


class ClassScores(BaseModel):
    """How a model does on one class."""

    name: str | int = Field(description="The class's label.")
    rows: int = Field(description="How many rows belong to the class, or pixels, or objects.")
    precision: float | None = Field(description="The share of the predictions of this class that are right.")
    recall: float | None = Field(description="The share of the class's rows that are predicted as this class.")
    f1: float | None = Field(description="The harmonic mean of precision and recall.")
    auc: float | None = Field(
        default=None, description="The area under the ROC curve, for this class against the rest."
    )
    dice: float | None = Field(default=None, description="The Dice coefficient of the class's pixels, for a segmenter.")
    iou: float | None = Field(default=None, description="Their intersection over union, for a segmenter.")
    map50: float | None = Field(default=None, description="The average precision at an overlap of 0.5, for a detector.")
    map: float | None = Field(
        default=None, description="The mean of the average precisions at overlaps from 0.5 to 0.95, for a detector."
    )


class Predictions(BaseModel):
    """A sample of a regression's targets and predictions: one number from each of up to 200 random rows."""

    true: list[float | None] = Field(description="The target's values.", examples=[[3.0, 4.5]])
    predicted: list[float | None] = Field(
        description="The model's outputs for them, in the same order.", examples=[[2.9, 4.8]]
    )


class Forecast(BaseModel):
    """The latest measured steps of one series, with forecasts that each begin where the one before ends."""

    series: str | None = Field(description="The series' name, if the table has several.")
    target: str = Field(description="The column that is predicted.")
    times: list[str] = Field(
        description="Each step's time, as the table writes it.", examples=[["1/1/11 0", "1/1/11 1"]]
    )
    true: list[float | None] = Field(description="The target's values.", examples=[[16.0, 40.0]])
    predicted: list[float | None] = Field(description="The forecasts for them.", examples=[[18.2, 35.9]])


class Breakdown(BaseModel):
    """Where a model is right and wrong. Each field describes the first loss that it applies to."""

    per_class: list[ClassScores] | None = Field(
        default=None, description="The scores of each class, for a classifier of up to 1,000 classes."
    )
    confusion: list[list[int]] | None = Field(
        default=None,
        description="The confusion matrix, for a classifier of up to 50 classes. It has a row for each true class and"
        " a column for each predicted one, in the order of `per_class`.",
        examples=[[[48, 2], [5, 45]]],
    )
    predictions: Predictions | None = Field(
        default=None, description="A sample of targets and predictions, for a regression."
    )
    last_value: Scores | None = Field(
        default=None, description="With `window`: the scores of repeating each target's last value, on the same rows."
    )
    forecasts: list[Forecast] | None = Field(
        default=None, description="With `window`: forecasts beside the truth, for up to 4 series or targets."
    )


class Answer(BaseModel):
    """A prompt, with a decoder's answers to it. They take the likeliest token at each step. `…` marks a cut."""

    prompt: str = Field(description="The text before the row's last answer, as the model gets it.")
    reference: str = Field(description="The answer in the data.")
    before: str = Field(description="The uploaded model's answer.")
    after: str = Field(description="The returned model's answer.")


class Preserved(BaseModel):
    """The scores on old rows, from `preserve.dataset_id`, that the job did not train on."""

    rows: int = Field(description="How many old rows were measured.")
    before: Scores = Field(description="The original model's scores on them.")
    after: Scores = Field(description="The retrained model's scores on them.")


class _OutcomeHead(BaseModel):
    """The fields of `Outcome` that come first in its JSON. pydantic lists the last base class's fields first."""

    before: Scores | None = Field(description="The original model's scores. Null for a job with a new head.")
    after: Scores = Field(description="The retrained model's scores, on the same rows.")
    measured_on: Literal["validation", "cross_validation", "train"] = Field(
        description="Which rows the scores were measured on."
    )
    improved: bool = Field(description="Whether the loss fell.")
    kept_original: bool = Field(
        default=False, description="Whether the result has the uploaded weights, since training did not beat them."
    )
    trained_weights: list[str] = Field(
        description="The names of the weights that were trained. Empty if the original was kept."
    )
    best_epoch: int | None = Field(
        default=None,
        description="The epoch that these weights are from, with early stopping or `keep_best`. 0 is the start.",
    )
    preserved: Preserved | None = Field(
        default=None, description="The scores on old rows, for a job with `preserve.dataset_id`."
    )
    answers: list[Answer] | None = Field(
        default=None, description="For a job on chats, the answers to a few of the measured rows' prompts."
    )


class Outcome(Breakdown, _OutcomeHead):
    """What onnxruntime measured on the uploaded model and on the retrained one. The breakdown is the latter's."""


class WeightChange(BaseModel):
    """How far a weight is from the parent's. Each figure is null if the parent has no such weight of that shape."""

    name: str = Field(description="The weight's name.")
    distance: float | None = Field(default=None, description="The Euclidean norm of the difference.")
    relative: float | None = Field(
        default=None, description="`distance` divided by the norm of the parent's weight. Null if that norm is 0."
    )
    largest: float | None = Field(default=None, description="The largest change of any one element.")
