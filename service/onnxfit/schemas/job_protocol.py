"""What passes between the service and the tasks in its child processes. Tasks see files, never the store."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, Protocol

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, Field

from onnxfit.errors import explain_unusable_gpus
from onnxfit.schemas.descriptions import (
    Activity,
    DatasetDescription,
    ModelDescription,
    Notice,
    Outcome,
    Progress,
    Rank,
)
from onnxfit.schemas.resources import JobPlan
from onnxfit.spec import JobSpec

PREPARED = "prepared-"  # the key prefix of each file that was made from the data when the job was submitted


class Survey(BaseModel):
    """Which of a model's tensors are taken for constants. It is stored with a large model, for its jobs."""

    release: str  # that made it; another may judge otherwise
    constants: dict[str, str]  # why, by name


@dataclass(frozen=True)
class ModelFile:
    """A model as it is stored and downloaded: one ONNX file, or above 2 GB a zip of it and its data file."""

    path: Path
    description: ModelDescription
    zipped: bool
    survey: Survey | None = None
    companions: dict[str, Path] = field(default_factory=dict)  # those that were in an uploaded zip, by their part


@dataclass(frozen=True)
class DatasetFile:
    """An upload converted to typed columns."""

    path: Path
    description: DatasetDescription


class CheckedJob(JobPlan):
    """A job's checked plan, with the files prepared from its data so that its attempts need not repeat that work."""

    prepared: dict[str, Path] = Field(default={}, exclude=True)  # by their keys among a job's files


@dataclass(frozen=True)
class Assignment:
    """Everything that one attempt at a job is given: the spec, the input files and the worker's resources."""

    spec: JobSpec
    # The input files. The keys are the ids in `spec.references()`, `COMPANIONS`, and those that begin with `PREPARED`.
    # The file under a job's id is that job's last checkpoint.
    files: dict[str, Path]
    checkpoint: Path | None  # this job's own, from an earlier attempt
    device: str  # the worker's: "auto", "cpu" or "cuda:N"; for replicas, "cpu" or "cuda"
    threads: int
    checkpoint_seconds: float
    cache_dir: Path
    cache_bytes: int = 2**31
    report_seconds: float = 0.2
    ray_address: str | None = None  # where its replicas run, if not on this machine
    memory_bytes: int | None = None  # the limit of each replica on Ray, which the supervisor cannot watch
    resumes_cut_short: bool = False  # whether the job in `resume_from` failed or was cancelled
    model_sha256: str | None = None  # of the model's file, if that is known without reading it


@dataclass(frozen=True)
class Gpus:
    """The GPUs of one machine, with names such as `cuda:0`."""

    usable: list[str] = field(default_factory=list)
    unusable: dict[str, str] = field(default_factory=dict)  # with why torch cannot compute on each

    def warnings_on_cpu(self) -> list[Notice]:
        """Return the warnings for a job with the device `auto` that runs on the CPU."""
        detail = " ".join(["The job runs on the CPU.", *explain_unusable_gpus(self.unusable)])
        return [Notice(code="gpu_unusable", detail=detail)] if self.unusable else []


@dataclass(frozen=True)
class ClusterSize:
    """The most replicas that a Ray cluster holds when it is idle."""

    on_cpus: int
    on_gpus: int


@dataclass(frozen=True)
class CurvePoints:
    """New points of one curve, in step order. Values need not be finite."""

    name: str
    per: Literal["epoch", "step"]
    epoch: NDArray[np.int64]
    step: NDArray[np.int64]
    value: NDArray[np.float64]


@dataclass(frozen=True)
class Report:
    """An update from a running job to its supervisor. A field that is None is unchanged."""

    progress: Progress | None = None
    rows_trained: int | None = None
    curves: list[CurvePoints] = field(default_factory=list)
    checkpoint: Path | None = None  # the state at `progress.step`; the receiver takes the file over
    spec: JobSpec | None = None
    device: str | None = None
    warnings: list[Notice] = field(default_factory=list)
    ranks: list[Rank] | None = None  # of a job with replicas
    activity: Activity | None = None  # it replaces those fields of the progress
    last_phase_seconds: float | None = None  # with a new phase; timed by the job, since its reports may be read late
    log_lines: list[str] = field(default_factory=list)

    @property
    def is_only_activity(self) -> bool:
        """Whether it says what the job is doing and no more, so that nothing is lost if it is never stored."""
        return self == Report(activity=self.activity, last_phase_seconds=self.last_phase_seconds)


@dataclass(frozen=True)
class Retrained:
    """What a finished attempt returns: the new model's file and its scores."""

    model: ModelFile
    outcome: Outcome


class Channel(Protocol):
    """A running job's connection to its supervisor."""

    def send(self, report: Report) -> None: ...

    def stop_requested(self) -> bool:
        """Whether the job has been asked to stop. If so, it should report a checkpoint and return."""
