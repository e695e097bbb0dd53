"""Models, datasets, jobs and workers as the store hands them out and the API shows them."""

from datetime import datetime
from typing import Generic, Literal, TypeVar

from pydantic import BaseModel, Field

from onnxfit.records import DatasetDescription, Evaluation, ModelDescription, Notice, Progress, Rank
from onnxfit.spec import JobSpec

Status = Literal["queued", "running", "succeeded", "failed", "cancelled"]
UNFINISHED = ("queued", "running")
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
    tokenizer_sha256: str | None = Field(None, description="Of its `tokenizer.json`, if it has one.")


class Model(ModelDescription, _ModelHead):
    """An uploaded or retrained ONNX model."""


class _DatasetHead(BaseModel):
    id: str = Field(examples=["data_0b8e5d7a41c2f963"])
    name: str = Field(examples=["train.npz"])
    sha256: str = Field(description="Of the upload.")
    size_bytes: int = Field(description="Of the upload.")
    created_at: datetime


class Dataset(DatasetDescription, _DatasetHead):
    """An upload, read into typed columns."""


class Result(Evaluation):
    """The retrained model, and what onnxruntime measured on it and on the uploaded one."""

    model_id: str = Field(description="It can be downloaded, and trained again.", examples=["model_91d7c3b05e2a8f46"])


class Job(BaseModel):
    """One retraining."""

    id: str = Field(examples=["job_4a9e1f6c27d0b853"])
    status: Status
    spec: JobSpec = Field(description="With defaults and `auto` resolved once known. Post it again to repeat the run.")
    progress: Progress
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


class Worker(BaseModel):
    """A live worker. It runs one job at a time."""

    id: str = Field(examples=["worker_c25b8e03f7a1d694"])
    host: str
    devices: list[str] = Field(examples=[["cpu", "cuda:0"]])
    threads: int = Field(description="CPU threads for each job.")
    job_id: str | None = Field(description="The job that it is running.")
    created_at: datetime
    last_seen_at: datetime
