"""What the API answers with, as the store hands it out and the client returns it."""

from datetime import datetime
from typing import Generic, Literal, TypeVar

from pydantic import BaseModel, Field, JsonValue

from onnxfit.schemas.descriptions import (
    Breakdown,
    DatasetDescription,
    ModelDescription,
    Notice,
    Outcome,
    Progress,
    Rank,
    Scores,
    WeightChange,
)
from onnxfit.spec import EvaluationSpec, JobSpec

Status = Literal["queued", "running", "succeeded", "failed", "cancelled"]
UNFINISHED = ("queued", "running")
Level = Literal["info", "warning", "error"]
Item = TypeVar("Item")


class Page(BaseModel, Generic[Item]):
    """Part of a list, newest first."""

    items: list[Item]
    next_cursor: str | None = Field(description="Pass it as `cursor` for the next page. Null on the last.")


class _ModelHead(BaseModel):
    id: str = Field(examples=["model_6f1c0e2a9b7d4c35"])
    name: str = Field(examples=["model.onnx"])
    sha256: str = Field(description="Of the file that a download gives.")
    size_bytes: int
    zipped: bool = Field(description="Whether the download is a zip of the model and its data file, as above 2 GB.")
    created_at: datetime
    parent_id: str | None = Field(description="The model that this one was retrained from.")
    job_id: str | None = Field(None, description="The job that retrained it.")
    tokenizer_sha256: str | None = Field(None, description="Of its `tokenizer.json`, if it has one.")


class Model(ModelDescription, _ModelHead):
    """An uploaded or retrained ONNX model."""


class Relative(BaseModel):
    """A model in another's lineage. What is not known of one that an earlier release deleted is null."""

    id: str = Field(examples=["model_6f1c0e2a9b7d4c35"])
    deleted: bool
    name: str | None = None
    created_at: datetime | None = None
    parent_id: str | None = None
    job_id: str | None = Field(default=None, description="The job that retrained it, which may have been deleted.")


class Lineage(BaseModel):
    """Where a model came from, and what came of it. A deleted model keeps its place between those that exist."""

    ancestors: list[Relative] = Field(description="Its parent, that one's parent, and so on, up to 100.")
    descendants: list[Relative] = Field(
        description="Its children, and the children of each deleted one in this list, up to 100."
    )
    has_more_descendants: bool


class Changes(BaseModel):
    """How far retraining moved each weight."""

    parent_id: str = Field(examples=["model_6f1c0e2a9b7d4c35"])
    weights: list[WeightChange] = Field(description="In the order of the model's `weights`.")


class _DatasetHead(BaseModel):
    id: str = Field(examples=["data_0b8e5d7a41c2f963"])
    name: str = Field(examples=["train.npz"])
    sha256: str = Field(description="Of the upload. For several files, of their own in hex, one after the other.")
    size_bytes: int = Field(description="Of the upload.")
    created_at: datetime


class Dataset(DatasetDescription, _DatasetHead):
    """An upload, read into typed columns."""


class _EvaluationHead(BaseModel):
    spec: EvaluationSpec = Field(description="With its defaults resolved.")
    rows: int = Field(description="How many rows were measured.")
    scores: Scores
    warnings: list[Notice]


class Evaluation(Breakdown, _EvaluationHead):
    """What onnxruntime measured of a model on all rows of a dataset."""


class JobPlan(BaseModel):
    """A job's spec that fits its model and data."""

    spec: JobSpec = Field(description="With all filled in that can be known before training.")
    warnings: list[Notice]
    progress: Progress = Field(description="Before the first step, so with the numbers of epochs and steps.")


class Result(Outcome):
    """The retrained model, and what onnxruntime measured on it and on the uploaded one."""

    model_id: str = Field(description="It can be downloaded, and trained again.", examples=["model_91d7c3b05e2a8f46"])


class Checkpoint(BaseModel):
    """Where a job stood when it last saved its state."""

    epoch: int = Field(description="That of its latest step.")
    step: int


class Job(BaseModel):
    """One retraining."""

    id: str = Field(examples=["job_4a9e1f6c27d0b853"])
    status: Status
    spec: JobSpec = Field(description="With defaults and `auto` resolved once known. Post it again to repeat the run.")
    request: dict[str, JsonValue] | None = Field(
        None,
        description="The spec as it was posted, with the ids of files that came with it. Null for a job from 0.1.0.",
        examples=[{"model_id": "model_6f1c0e2a9b7d4c35", "dataset_id": "data_0b8e5d7a41c2f963"}],
    )
    progress: Progress
    checkpoint: Checkpoint | None = Field(
        None, description="Its last one. If it has one and has ended, in whichever way, `resume_from` can name it."
    )
    waiting: Notice | None = Field(
        None, description="Why a queued job waits, if no live worker can run it, or has room for it."
    )
    device: str | None = Field(description="Where it runs or ran.", examples=["cpu"])
    ranks: list[Rank]
    attempt: int = Field(description="From 1. It rises each time that the job is taken up after an interruption.")
    cancel_requested: bool
    warnings: list[Notice]
    error: Notice | None = Field(description="Why it failed.")
    result: Result | None
    created_at: datetime
    started_at: datetime | None
    finished_at: datetime | None


class Contest(BaseModel):
    """Jobs whose figures for one score measure the same thing on the same rows."""

    job_ids: list[str]
    best_job_ids: list[str] = Field(description="Empty if there is only one job, or all are equal.")


class ScoreComparison(BaseModel):
    """One score of several jobs."""

    groups: list[Contest] = Field(description="Each job that has the score is in one.")
    differences: list[Notice] = Field(description="Why there is more than one group.")


class Comparison(BaseModel):
    """Which of some jobs did best, as far as their results can be compared."""

    jobs: list[Job] = Field(description="In the order that they were asked for.")
    missing: list[str] = Field(description="The ids that name no job, as after it was deleted.")
    scores: dict[str, ScoreComparison] = Field(description="By the names in `result.after`.")


class Curve(BaseModel):
    """Three lists of equal length, in step order."""

    epoch: list[int]
    step: list[int]
    value: list[float | None] = Field(description="Null where it was not finite.")


class Curves(BaseModel):
    curves: dict[str, Curve] = Field(
        description="By name: `train/loss`, `train/loss/<name>`, `train/penalty/l1`, `train/penalty/l2`, "
        "`validation/loss`, `validation/<metric>` and `learning_rate`, where the job has them.",
        examples=[{"train/loss": {"epoch": [1, 2], "step": [100, 200], "value": [3.1, 0.9]}}],
    )


class LogLine(BaseModel):
    created_at: datetime
    attempt: int
    level: Level
    message: str = Field(description="It may have several lines.", examples=["A checkpoint was saved at step 4,000."])


class Capacity(BaseModel):
    devices: list[str] = Field(examples=[["cpu", "cuda:0"]])
    cpu_replicas: int = Field(1, description="The most replicas that it can start for a job on CPUs.")
    cuda_replicas: int = Field(0, description="And on GPUs.")
    unusable_gpus: dict[str, str] = Field(
        default_factory=dict,
        description="GPUs that it has but does not offer, each with why torch cannot use it.",
        examples=[{}],
    )

    def unusable_for(self, device: str) -> dict[str, str]:
        """Those of `unusable_gpus` that a job with this `device` would have taken."""
        return {name: reason for name, reason in self.unusable_gpus.items() if device in ("auto", "cuda", name)}


class _WorkerHead(BaseModel):
    id: str = Field(examples=["worker_c25b8e03f7a1d694"])
    host: str


class Worker(Capacity, _WorkerHead):
    """A live worker. It runs one job at a time."""

    threads: int = Field(description="CPU threads for each job.")
    busy: bool = Field(description="Whether it is running a job.")
    job_id: str | None = Field(description="That job, unless it is another project's.")
    created_at: datetime
    last_seen_at: datetime
