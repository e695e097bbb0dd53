"""The API's response bodies, which the store also hands out and the client returns."""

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
    """One page of a list, newest first."""

    items: list[Item] = Field(description="The items on this page.")
    next_cursor: str | None = Field(description="The `cursor` to pass for the next page. Null on the last page.")


# pydantic lists the last base class's fields first, so each `_...Head` holds the fields that come first in the JSON.
class _ModelHead(BaseModel):
    id: str = Field(description="The model's id.", examples=["model_6f1c0e2a9b7d4c35"])
    name: str = Field(description="The model's file name.", examples=["model.onnx"])
    sha256: str = Field(description="The SHA-256 of the file that a download gives.")
    size_bytes: int = Field(description="The size of that file.")
    zipped: bool = Field(
        description="Whether the download is a zip of the model and its data file, as it is above 2 GB."
    )
    created_at: datetime = Field(description="When the model was stored.")
    parent_id: str | None = Field(description="The model that this one was retrained from.")
    job_id: str | None = Field(None, description="The job that retrained it.")
    tokenizer_sha256: str | None = Field(
        None, description="The SHA-256 of the model's `tokenizer.json`, if it has one."
    )
    companions: dict[str, str] = Field(
        {},
        description="The SHA-256 of each file that came with the model, such as its `tokenizer_config`, by the name of "
        "its part. It is empty for a model that an earlier release stored.",
    )


class Model(ModelDescription, _ModelHead):
    """An uploaded or retrained ONNX model."""


class Relative(BaseModel):
    """A model in another's lineage. For one that an earlier release deleted, the unknown fields are null."""

    id: str = Field(description="The model's id.", examples=["model_6f1c0e2a9b7d4c35"])
    deleted: bool = Field(description="Whether the model has been deleted.")
    name: str | None = Field(default=None, description="The model's file name.")
    created_at: datetime | None = Field(default=None, description="When the model was stored.")
    parent_id: str | None = Field(default=None, description="The model that this one was retrained from.")
    job_id: str | None = Field(default=None, description="The job that retrained it, which may have been deleted.")


class Lineage(BaseModel):
    """A model's ancestors and descendants. A deleted model keeps its place between those that exist."""

    ancestors: list[Relative] = Field(description="Its parent, that one's parent, and so on, up to 100.")
    descendants: list[Relative] = Field(
        description="Its children, and the children of each deleted one in this list, up to 100."
    )
    has_more_descendants: bool = Field(description="Whether `descendants` was cut short at its limit.")


class Changes(BaseModel):
    """How far retraining moved each weight."""

    parent_id: str = Field(
        description="The model that the weights are compared with.", examples=["model_6f1c0e2a9b7d4c35"]
    )
    weights: list[WeightChange] = Field(description="The change of each weight, in the order of the model's `weights`.")


class _DatasetHead(BaseModel):
    id: str = Field(description="The dataset's id.", examples=["data_0b8e5d7a41c2f963"])
    name: str = Field(description="The dataset's file name.", examples=["train.npz"])
    sha256: str = Field(
        description="The SHA-256 of the upload. For several files, it is the SHA-256 of their hex digests, "
        "concatenated."
    )
    size_bytes: int = Field(description="The size of the upload.")
    created_at: datetime = Field(description="When the dataset was stored.")


class Dataset(DatasetDescription, _DatasetHead):
    """An uploaded dataset, read into typed columns."""


class _EvaluationHead(BaseModel):
    spec: EvaluationSpec = Field(description="The evaluation's spec, with its defaults resolved.")
    rows: int = Field(description="How many rows were measured.")
    scores: Scores = Field(description="The loss and the metrics.")
    warnings: list[Notice] = Field(description="Warnings about the model, the data or the spec.")


class Evaluation(Breakdown, _EvaluationHead):
    """A model's scores on a dataset, or on one of its parts, as measured in onnxruntime."""


class JobPlan(BaseModel):
    """What a job would do: its spec, checked against its model and data."""

    spec: JobSpec = Field(description="The spec, with everything resolved that can be known before training.")
    warnings: list[Notice] = Field(description="The warnings that the job would start with.")
    progress: Progress = Field(
        description="The progress before the first step, which gives the total epochs and steps."
    )


class Result(Outcome):
    """The retrained model, and what onnxruntime measured on it and on the uploaded one."""

    model_id: str = Field(
        description="The retrained model's id. That model can be downloaded, and trained again.",
        examples=["model_91d7c3b05e2a8f46"],
    )


class Checkpoint(BaseModel):
    """Where a job stood when it last saved its state."""

    epoch: int = Field(description="The epoch of the checkpoint's last step.")
    step: int = Field(description="How many updates had been made.")


class Job(BaseModel):
    """A retraining job: its spec, its state and its result."""

    id: str = Field(description="The job's id.", examples=["job_4a9e1f6c27d0b853"])
    status: Status = Field(description="The job's state.")
    spec: JobSpec = Field(
        description="The spec, with defaults and `auto` resolved once they are known. Post it again to repeat the run."
    )
    request: dict[str, JsonValue] | None = Field(
        None,
        description="The spec as it was posted, with the ids of files that came with it. Null for a job from 0.1.0.",
        examples=[{"model_id": "model_6f1c0e2a9b7d4c35", "dataset_id": "data_0b8e5d7a41c2f963"}],
    )
    progress: Progress = Field(description="How far the job has got.")
    checkpoint: Checkpoint | None = Field(
        None,
        description="The job's last checkpoint. `resume_from` can name any ended job that has one, however it ended.",
    )
    waiting: Notice | None = Field(
        None, description="Why a queued job waits, if no live worker can run it, or has room for it."
    )
    device: str | None = Field(description="The device that the job runs or ran on.", examples=["cpu"])
    ranks: list[Rank] = Field(description="The processes of a job with replicas.")
    attempt: int = Field(
        description="The attempt's number, from 1. It rises each time the job is restarted after an interruption."
    )
    cancel_requested: bool = Field(description="Whether the job has been asked to stop.")
    warnings: list[Notice] = Field(description="Warnings from planning and training.")
    error: Notice | None = Field(description="Why the job failed.")
    result: Result | None = Field(description="The retrained model and its scores, once the job has succeeded.")
    created_at: datetime = Field(description="When the job was submitted.")
    started_at: datetime | None = Field(description="When its first attempt started.")
    finished_at: datetime | None = Field(description="When the job ended.")


class Contest(BaseModel):
    """A group of jobs that can be compared on one score, since they measured the same thing on the same rows."""

    job_ids: list[str] = Field(description="The jobs in the group.")
    best_job_ids: list[str] = Field(
        description="The jobs with the best score. Empty if there is only one job, or all are equal."
    )


class ScoreComparison(BaseModel):
    """How several jobs compare on one score."""

    groups: list[Contest] = Field(description="The groups of comparable jobs. Each job that has the score is in one.")
    differences: list[Notice] = Field(description="Why there is more than one group.")


class Comparison(BaseModel):
    """Which of several jobs did best, as far as their results can be compared."""

    jobs: list[Job] = Field(description="The jobs, in the order that they were asked for.")
    missing: list[str] = Field(description="The ids that name no job, such as those of deleted jobs.")
    scores: dict[str, ScoreComparison] = Field(
        description="The comparison of each score, by its name in `result.after`."
    )


class Curve(BaseModel):
    """One training curve, as three lists of equal length in step order."""

    epoch: list[int] = Field(description="The epoch of each point.")
    step: list[int] = Field(description="The step of each point.")
    value: list[float | None] = Field(description="The value of each point. Null where it was not finite.")


class Curves(BaseModel):
    """A job's training curves."""

    curves: dict[str, Curve] = Field(
        description="The curves by name: `train/loss`, `train/loss/<name>`, `train/penalty/l1`, `train/penalty/l2`, "
        "`validation/loss`, `validation/<metric>` and `learning_rate`, where the job has them.",
        examples=[{"train/loss": {"epoch": [1, 2], "step": [100, 200], "value": [3.1, 0.9]}}],
    )


class LogLine(BaseModel):
    """One entry of a job's log."""

    created_at: datetime = Field(description="When the entry was written.")
    attempt: int = Field(description="The attempt that it belongs to.")
    level: Level = Field(description="How serious it is.")
    message: str = Field(
        description="The entry's text, which may have several lines.",
        examples=["A checkpoint was saved at step 4,000."],
    )


class Capacity(BaseModel):
    """What a worker can run."""

    devices: list[str] = Field(description="The devices that the worker offers to jobs.", examples=[["cpu", "cuda:0"]])
    cpu_replicas: int = Field(1, description="The most replicas that it can start for a job on CPUs.")
    cuda_replicas: int = Field(0, description="The most replicas that it can start for a job on GPUs.")
    unusable_gpus: dict[str, str] = Field(
        default_factory=dict,
        description="GPUs that it has but does not offer, each with why torch cannot use it.",
        examples=[{}],
    )

    def unusable_for(self, device: str) -> dict[str, str]:
        """Return the `unusable_gpus` that a job with this `device` would have taken."""
        return {name: reason for name, reason in self.unusable_gpus.items() if device in ("auto", "cuda", name)}


class _WorkerHead(BaseModel):
    id: str = Field(description="The worker's id.", examples=["worker_c25b8e03f7a1d694"])
    host: str = Field(description="The machine that it runs on.")


class Worker(Capacity, _WorkerHead):
    """A live worker. It runs one job at a time."""

    threads: int = Field(description="CPU threads for each job.")
    busy: bool = Field(description="Whether it is running a job.")
    job_id: str | None = Field(
        description="The job that it is running. Null if it is idle, or the job is another project's."
    )
    created_at: datetime = Field(description="When the worker started.")
    last_seen_at: datetime = Field(description="When the worker last reported that it is alive.")
