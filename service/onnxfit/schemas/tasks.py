"""Declares each task that runs in a child process: what it is given, and what it gives back.

The API and the workers build a declaration and hand it to `processes`. They never import the code behind it, which
lies in `tasks/` and loads torch. mypy checks both sides against the declaration:

    model_file = run_task(InspectModel(file, {}, scratch), limits)      # in the service

    @InspectModel.implementation
    def inspect_model(task: InspectModel) -> ModelFile: ...             # in tasks/models.py

A task's `scratch` is an empty folder of its own. The files that it returns lie there.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path
from typing import Any, ClassVar, Generic, Literal, Self, TypeVar

from pydantic.alias_generators import to_snake

from onnxfit.schemas.descriptions import Preview
from onnxfit.schemas.galleries import PageOfImages
from onnxfit.schemas.job_protocol import (
    Assignment,
    Channel,
    CheckedJob,
    ClusterSize,
    DatasetFile,
    Gpus,
    ModelFile,
    Retrained,
    Survey,
)
from onnxfit.schemas.resources import Changes, Evaluation, Model
from onnxfit.spec import EvaluationSpec, JobSpec
from onnxfit.spec.tables import TableOptions
from onnxfit.system.upload_limits import DEFAULT_MAX_UNPACKED_SIZE

Returns = TypeVar("Returns")

_implementations: dict[type, Callable[..., Any]] = {}


class Declaration(Generic[Returns]):
    """What the two kinds of task share."""

    module: ClassVar[str]  # the module that holds the implementation

    @property
    def name(self) -> str:
        """What the task's process is called, in `ps` and in messages."""
        return to_snake(type(self).__name__)

    def _implementation(self) -> Callable[..., Returns]:
        import_module(self.module)
        return _implementations[type(self)]


class Task(Declaration[Returns]):
    """A task that returns one result when it ends."""

    @classmethod
    def implementation(cls, function: Callable[[Self], Returns]) -> Callable[[Self], Returns]:
        """Decorates the function that does the task."""
        _implementations[cls] = function
        return function

    def run(self) -> Returns:
        """Do the task in this process."""
        return self._implementation()(self)


class ReportingTask(Declaration[Returns]):
    """A task that reports its progress on a channel, and that can be asked to stop."""

    @classmethod
    def implementation(cls, function: Callable[[Self, Channel], Returns]) -> Callable[[Self, Channel], Returns]:
        """Decorates the function that does the task."""
        _implementations[cls] = function
        return function

    def run(self, channel: Channel) -> Returns:
        """Do the task in this process."""
        return self._implementation()(self, channel)


AnyTask = Task[Returns] | ReportingTask[Returns]


@dataclass(frozen=True)
class InspectModel(Task[ModelFile]):
    """Check an uploaded model, describe it, and bring it into the form that is stored."""

    module = "onnxfit.tasks.models"
    file: Path
    external_data: dict[str, Path]  # by the name that the model has for each file
    scratch: Path
    most_bytes: int = DEFAULT_MAX_UNPACKED_SIZE  # the limit on a zip's unpacked size
    companions: dict[str, Path] = field(default_factory=dict)  # by the names in `COMPANIONS`


@dataclass(frozen=True)
class InspectTokenizer(Task[None]):
    """Refuse an uploaded `tokenizer.json` that cannot be used."""

    module = "onnxfit.tasks.models"
    file: Path


@dataclass(frozen=True)
class DrawModel(Task[Path]):
    """Write a model's graph as a listing, as DOT or as SVG."""

    module = "onnxfit.tasks.models"
    file: Path
    format: Literal["text", "dot", "svg"]
    scratch: Path


@dataclass(frozen=True)
class CompareModels(Task[Changes]):
    """Measure how far each weight of a retrained model is from its parent's."""

    module = "onnxfit.tasks.models"
    model: Model
    files: Mapping[str, Path]  # by the ids of the model and its parent


@dataclass(frozen=True)
class Predict(Task[Path]):
    """Run a model on the inputs in a JSON file, and write its outputs as another."""

    module = "onnxfit.tasks.models"
    file: Path
    request: Path
    max_bytes: int  # the limit on the response's size
    scratch: Path


@dataclass(frozen=True)
class ReadDataset(Task[DatasetFile]):
    """Convert an uploaded dataset, of one file or several, to typed columns."""

    module = "onnxfit.tasks.datasets"
    file: Path
    filename: str
    scratch: Path
    options: TableOptions = field(default_factory=TableOptions)
    most_bytes: int = DEFAULT_MAX_UNPACKED_SIZE  # the limit on the files' unpacked size
    more: Sequence[tuple[Path, str]] = ()  # the files whose rows follow, each with its name


@dataclass(frozen=True)
class PreviewDataset(Task[Preview]):
    """Show a stored dataset's first rows, and each column's range."""

    module = "onnxfit.tasks.datasets"
    file: Path
    rows: int


@dataclass(frozen=True)
class ShowDataset(Task[Path]):
    """Write a page of a dataset's images, with their boxes, masks or labels."""

    module = "onnxfit.tasks.galleries.dataset"
    file: Path
    part: str | None
    page: PageOfImages
    scratch: Path


@dataclass(frozen=True)
class ShowInputs(Task[Path]):
    """Write a page of a dataset's images, as a job with this spec gives them to its model."""

    module = "onnxfit.tasks.galleries.inputs"
    spec: JobSpec
    files: Mapping[str, Path]  # those of the model and the dataset, as in an `Assignment`
    augmented: bool
    part: str | None
    page: PageOfImages
    scratch: Path


@dataclass(frozen=True)
class ShowResult(Task[Path]):
    """Write a page of the images that a job was measured on, with what its models find in them."""

    module = "onnxfit.tasks.galleries.result"
    spec: JobSpec
    retrained_id: str
    files: Mapping[str, Path]  # as in an `Assignment`, and the retrained model's
    min_score: float
    page: PageOfImages
    scratch: Path


@dataclass(frozen=True)
class Evaluate(Task[Evaluation]):
    """Score a model on a dataset in onnxruntime, with no training."""

    module = "onnxfit.tasks.evaluate"
    spec: EvaluationSpec
    files: Mapping[str, Path]  # as in an `Assignment`
    scratch: Path


@dataclass(frozen=True)
class CheckSpec(Task[CheckedJob]):
    """Plan a job at its submission, and refuse whatever can be known to fail."""

    module = "onnxfit.tasks.check_spec"
    spec: JobSpec
    files: Mapping[str, Path]  # as in an `Assignment`
    scratch: Path
    resumes_cut_short: bool = False  # whether the job in `resume_from` failed or was cancelled
    shares_disk: bool = True  # whether the workers use this disk; if not, its free space says nothing of the job's
    survey: Survey | None = None  # the one that is stored with the model


@dataclass(frozen=True)
class ExportGraph(Task[Path]):
    """Write one of a job's graphs, from its spec and its input files."""

    module = "onnxfit.tasks.export_graph"
    graph: str  # such as "loss.onnx"
    spec: JobSpec
    files: Mapping[str, Path]  # as in an `Assignment`
    threads: int  # a job's thread count on a worker, which decides how its step is computed
    cache_dir: Path
    cache_bytes: int
    scratch: Path


@dataclass(frozen=True)
class Train(ReportingTask[Retrained | None]):
    """Run one attempt at a job. Returns None if it was asked to stop, and on every replica but the first."""

    module = "onnxfit.tasks.train.attempt"
    assignment: Assignment
    scratch: Path


@dataclass(frozen=True)
class Replicate(ReportingTask[Retrained | None]):
    """Start the replicas of a job, each of which runs `Train`. Returns None if it was asked to stop."""

    module = "onnxfit.tasks.train.replicate"
    assignment: Assignment
    scratch: Path


@dataclass(frozen=True)
class FindGpus(Task[Gpus]):
    """Find the GPUs that a worker can train on."""

    module = "onnxfit.tasks.hardware"


@dataclass(frozen=True)
class AskCluster(Task[ClusterSize]):
    """Check that a Ray cluster can be used from here, and find its size."""

    module = "onnxfit.tasks.hardware"
    address: str


@dataclass(frozen=True)
class Rehearse(Task[None]):
    """Run a task on made-up files, in the process that will later run it on a user's."""

    module = "onnxfit.tasks.rehearsal"
    task: type[Declaration[Any]]  # InspectModel, ReadDataset, CheckSpec or Train
    scratch: Path
    cache_dir: Path
    cache_bytes: int
