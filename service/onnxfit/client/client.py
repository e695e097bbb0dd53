"""`Client`: the service's routes as methods. The requests that carry files are put together in `uploads.py`."""

import json
import os
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, Literal, Self, TypeAlias, TypeVar
from urllib.parse import quote

from onnxfit.client.connection import Answer, Connection
from onnxfit.client.data_sources import DataSource
from onnxfit.client.events import Event, follow_events
from onnxfit.client.files import at_the_end_of, download_model, named_for, scratch_folder
from onnxfit.client.ids import id_of, kind_of, path_of
from onnxfit.client.local import LocalService
from onnxfit.client.model_sources import ModelSource
from onnxfit.client.progress import follow_progress, print_warnings, progress_bar
from onnxfit.client.results import ContactSheet, Fitted, JobFailed, Plot
from onnxfit.client.specs import as_json, checked_spec
from onnxfit.client.staging import FileSource
from onnxfit.client.uploads import Uploader
from onnxfit.errors import Conflict, InvalidInput, OnnxfitError, explain_unusable_gpus, listed
from onnxfit.schemas.descriptions import Notice, Preview
from onnxfit.schemas.resources import (
    UNFINISHED,
    Comparison,
    Curve,
    Curves,
    Dataset,
    Evaluation,
    Job,
    JobPlan,
    Lineage,
    Model,
    Page,
    Status,
    Worker,
)
from onnxfit.spec import EvaluationSpec, JobSpec

AnyModel: TypeAlias = "Model | ModelSource"
AnyData: TypeAlias = "Dataset | DataSource"
AnyClient = TypeVar("AnyClient", bound="Client")

_DEFAULT_URL = "http://127.0.0.1:8000"
_TIMEOUT_SECONDS = 900.0  # the service may take ten minutes to read an upload
_POLL_SECONDS = 0.4
_LONGEST_WAIT_SECONDS = 30


class Client:
    """A client of one onnxfit service.

    Where a method takes a model or data, pass an uploaded one, its id, or the content itself.

    Args:
        url: The service's address. Default: the variable `ONNXFIT_URL`, else `http://127.0.0.1:8000`.
        key: The access key. Default: the variable `ONNXFIT_KEY`.
        progress: Whether to show progress bars.
        timeout: How many seconds the service may stay silent in one request.
        retry_seconds: How long a request is retried while the service is unavailable. Nothing is created twice.
    """

    _is_local = False

    def __init__(
        self,
        url: str | None = None,
        *,
        key: str | None = None,
        progress: bool = True,
        timeout: float = _TIMEOUT_SECONDS,
        retry_seconds: float = 120,
    ) -> None:
        url = url or os.environ.get("ONNXFIT_URL") or _DEFAULT_URL
        key = os.environ.get("ONNXFIT_KEY") if key is None else key
        self._connect(Connection(url, key, timeout, retry_seconds), progress)

    @classmethod
    def local(cls, data_dir: str | os.PathLike[str] | None = None, *, progress: bool = True) -> Self:
        """Start a private service on this machine, and return its client. The service runs until `close`.

        Its models, datasets and jobs are then deleted, unless they are kept in `data_dir`.
        """
        return local_client(cls, LocalService("jobs"), Path(data_dir) if data_dir else None, progress)

    def _connect(self, connection: Connection, progress: bool) -> ExitStack:
        """Set the client up. Returns the stack of callbacks that `close` runs."""
        self._connection = connection
        self._progress = progress
        self._uploader = Uploader(connection, progress)
        closing = ExitStack()
        closing.callback(connection.close)
        self._close = at_the_end_of(self, closing.close)
        return closing

    @property
    def url(self) -> str:
        """The service's address, without any password."""
        return self._connection.url

    def close(self) -> None:
        """Close the connections, and stop a local service. Leaving a `with` block does so too."""
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def fit(
        self,
        model: AnyModel,
        data: AnyData,
        *,
        validation_data: "AnyData | None" = None,
        preserve_data: "AnyData | None" = None,
        tokenizer: FileSource | None = None,
        upload_options: Mapping[str, Any] | None = None,
        **spec: Any,
    ) -> Fitted:
        """Retrain a model: `submit`, `wait` and `download` in one call. Ctrl-C cancels the job."""
        job = self.submit(
            model,
            data,
            validation_data=validation_data,
            preserve_data=preserve_data,
            tokenizer=tokenizer,
            upload_options=upload_options,
            **spec,
        )
        try:
            warnings = self.dataset(job.spec.dataset_id).warnings
            job = self.wait(job)
        except KeyboardInterrupt:
            with suppress(OnnxfitError):
                self.cancel(job)
            raise
        with scratch_folder() as folder:
            file = self.download(job, folder / "model.onnx")
            return Fitted(job, [*warnings, *job.warnings], self.curves(job), self.plot(job), file)

    def submit(
        self,
        model: AnyModel,
        data: AnyData,
        *,
        validation_data: "AnyData | None" = None,
        preserve_data: "AnyData | None" = None,
        tokenizer: FileSource | None = None,
        upload_options: Mapping[str, Any] | None = None,
        **spec: Any,
    ) -> Job:
        """Queue a job, and upload what it needs. The keywords are the fields of the spec. A refusal stores nothing."""
        spec = checked_spec(JobSpec, spec, validates_elsewhere=validation_data is not None)
        job = self._uploader.submit(spec, model, data, validation_data, preserve_data, tokenizer, upload_options)
        if self._is_local:
            job = self._refuse_if_no_worker_fits(job)
        return job

    def plan(
        self,
        model: AnyModel,
        data: AnyData,
        *,
        validation_data: "AnyData | None" = None,
        preserve_data: "AnyData | None" = None,
        tokenizer: FileSource | None = None,
        upload_options: Mapping[str, Any] | None = None,
        **spec: Any,
    ) -> JobPlan:
        """Check a spec, and return what a job with it would do, or raise its refusal. Nothing stays stored."""
        spec = checked_spec(JobSpec, spec, validates_elsewhere=validation_data is not None)
        with ExitStack() as undo:
            spec = self._uploader.with_other_data(spec, validation_data, preserve_data, upload_options, undo)
            return self._uploader.post_spec(JobPlan, "/v1/plans", spec, model, data, tokenizer, upload_options)

    def evaluate(
        self,
        model: AnyModel,
        data: AnyData,
        *,
        tokenizer: FileSource | None = None,
        upload_options: Mapping[str, Any] | None = None,
        **spec: Any,
    ) -> Evaluation:
        """Score a model on all rows, or on the data's test part, with no training. Nothing stays stored."""
        spec = checked_spec(EvaluationSpec, spec)
        return self._uploader.post_spec(Evaluation, "/v1/evaluations", spec, model, data, tokenizer, upload_options)

    def upload_model(
        self,
        model: ModelSource,
        *,
        name: str | None = None,
        tokenizer: FileSource | None = None,
        external_data: Iterable[str | os.PathLike[str]] | None = None,
        config: FileSource | None = None,
        preprocessor_config: FileSource | None = None,
        **parts: FileSource | None,
    ) -> Model:
        """Upload a model or its folder. Its other files, such as `tokenizer_config`, are found there unless given."""
        configs = {"config": config, "preprocessor_config": preprocessor_config, **parts}
        return self._uploader.upload_model(model, tokenizer, name, external_data, configs)

    def upload_dataset(
        self, data: DataSource, *, name: str | None = None, upload_options: Mapping[str, Any] | None = None
    ) -> Dataset:
        """Upload data, or a list of it, as one dataset. `upload_options` say how to read a table, as for `fit`."""
        return self._uploader.upload_dataset(data, upload_options, name)

    def wait(self, job: Job | str, *, timeout: float | None = None) -> Job:
        """Wait for a job to succeed. Raises `JobFailed` if it ends otherwise, or `TimeoutError` while it runs on."""
        deadline = time.monotonic() + (float("inf") if timeout is None else timeout)
        longest_wait = _POLL_SECONDS if self._progress else _LONGEST_WAIT_SECONDS

        def refresh(job: Job) -> Job:
            seconds_left = deadline - time.monotonic()
            if seconds_left <= 0:
                raise TimeoutError(f"Job {job.id} is still {job.status} after {timeout:g} seconds.")
            return self.job(job, wait=min(longest_wait, seconds_left))

        def warn(job: Job, warnings: list[Notice]) -> None:
            if self._progress and job.status in UNFINISHED:  # they may explain why it takes long
                print_warnings(warnings)

        job = follow_progress(self.job(job), refresh, warn, show_bar=self._progress)
        if job.status != "succeeded":
            raise JobFailed(job)
        return job

    def events(self, job: Job | str) -> Iterator[Event]:
        """Yield a job's events: each epoch once, the status and the progress as they change, and the end."""
        yield from follow_events(self._connection, path_of(job, "job"))  # a generator keeps the client open

    def cancel(self, job: Job | str) -> Job:
        """Ask a job to stop. It keeps a checkpoint, for `resume_from`."""
        return self._connection.parse(Job, self._connection.send("POST", f"{path_of(job, 'job')}/cancel"))

    def download(self, source: Job | Model | str, path: str | os.PathLike[str]) -> Path:
        """Save a model, or a job's retrained one, atomically. Returns the path, which gains `.zip` above 2 GB."""
        if id_of(source).startswith("job_"):
            job = self.job(id_of(source))
            if job.result is None:
                raise Conflict(f"Job {job.id} has no retrained model: its status is {job.status!r}.", "no_model")
            source = job.result.model_id
        model = self.model(id_of(source))
        path = named_for(path, model.zipped)
        with progress_bar(self._progress) as bar:
            download_model(self._connection, model, path, bar.receiving)
        return path

    def curves(
        self,
        job: Job | str,
        *,
        per: Literal["epoch", "step"] = "epoch",
        max_points: int | None = None,
        earlier: bool = False,
    ) -> dict[str, Curve]:
        """Get a job's curves so far, by name. With `earlier`, they begin with those of the jobs that it resumed."""
        query = {"per": per, "max_points": max_points, "earlier": earlier or None}  # an older service lacks that key
        return self._connection.get(Curves, f"{path_of(job, 'job')}/curves", **query).curves

    def plot(self, job: Job | str, *, per: Literal["epoch", "step"] = "epoch") -> Plot:
        """Get a plot of a job's curves, with those of the jobs that it resumed."""
        return Plot(self._content(f"{path_of(job, 'job')}/curves", per=per, format="svg").decode())

    def compare(self, *jobs: Job | str) -> Comparison:
        """Compare jobs: for each score, the best of those that can be compared, and why the others cannot."""
        return self._connection.get(Comparison, "/v1/jobs/comparison", ids=",".join(map(id_of, jobs)))

    def lineage(self, model: Model | str) -> Lineage:
        """Get a model's ancestors and descendants, with the deleted ones between them."""
        return self._connection.get(Lineage, f"{path_of(model, 'model')}/lineage")

    def log(self, job: Job | str) -> str:
        """Get a job's log, oldest line first."""
        return self._content(f"{path_of(job, 'job')}/logs", format="text").decode()

    def graph(self, job: Job | str, name: str) -> bytes:
        """Get one of a job's graphs, such as `gradient.onnx` or `step.txt`."""
        return self._content(f"{path_of(job, 'job')}/graphs/{quote(name, safe='')}")

    def predict(self, model: Model | str, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """Run a stored model on a few rows for each input. Returns nested lists for each output."""
        body = json.dumps({"inputs": as_json(inputs)})
        return self._connection.send("POST", f"{path_of(model, 'model')}/predict", content=body).json()["outputs"]

    def preview(self, dataset: Dataset | str, *, rows: int = 10) -> Preview:
        """Get a dataset's first rows as they were parsed, and each column's range."""
        return self._connection.get(Preview, f"{path_of(dataset, 'data')}/preview", rows=rows)

    def images(
        self,
        data: AnyData,
        *,
        model: "AnyModel | None" = None,
        augmented: bool = False,
        part: str | None = None,
        start: int = 0,
        limit: int = 12,
        upload_options: Mapping[str, Any] | None = None,
        **spec: Any,
    ) -> ContactSheet:
        """Draw a dataset's images with their boxes or masks. With a `model`, draw them as a job would give them."""
        if model is None and (spec or augmented):
            raise InvalidInput("A spec and its augmentation apply to a model's input, so give the model too.")
        spec = checked_spec(JobSpec, spec)
        query = {"part": part, "cursor": start, "limit": limit, "format": "png"}
        with self._uploader.stored(model, data, None, upload_options) as ids:
            if model is None:
                return ContactSheet(self._content(f"{path_of(ids['dataset_id'], 'data')}/images", **query))
            query["augmented"] = augmented
            response = self._connection.send("POST", "/v1/plans/images", params=query, content=json.dumps(spec | ids))
        return ContactSheet(response.content)

    def job_images(self, job: Job | str, *, min_score: float = 0.3, start: int = 0, limit: int = 6) -> ContactSheet:
        """Draw a job's held-out images: the truth, and what the model finds in them before and after."""
        query = {"min_score": min_score, "cursor": start, "limit": limit, "format": "png"}
        return ContactSheet(self._content(f"{path_of(job, 'job')}/images", **query))

    def job(self, job: Job | str, *, wait: float = 0) -> Job:
        """Get a job. With `wait`, first wait up to that many seconds (60 at most) for it to end."""
        return self._connection.get(Job, path_of(job, "job"), wait=wait)

    def model(self, model: Model | str) -> Model:
        """Get a model's inputs, outputs, weights and problems."""
        return self._connection.get(Model, path_of(model, "model"))

    def dataset(self, dataset: Dataset | str) -> Dataset:
        """Get a dataset's columns and warnings."""
        return self._connection.get(Dataset, path_of(dataset, "data"))

    def jobs(self, *, status: Status | None = None) -> Iterator[Job]:
        """Iterate over all jobs, newest first."""
        return self._items(Page[Job], "/v1/jobs", status=status)

    def models(self) -> Iterator[Model]:
        """Iterate over all models, newest first."""
        return self._items(Page[Model], "/v1/models")

    def datasets(self) -> Iterator[Dataset]:
        """Iterate over all datasets, newest first."""
        return self._items(Page[Dataset], "/v1/datasets")

    def delete(self, item: Job | Model | Dataset | str) -> None:
        """Delete an ended job, or a model or dataset that no unfinished job needs."""
        self._connection.delete(path_of(item, kind_of(id_of(item))))

    def _refuse_if_no_worker_fits(self, job: Job) -> Job:
        """Withdraw a job that a private service's worker cannot run. No other can join, so it would wait for ever."""
        while job.waiting and job.waiting.code == "no_worker":  # the worker is still starting
            job = self.job(job, wait=0.1)
        if not job.waiting or job.waiting.code != "no_suitable_worker":
            return job
        self.delete(self.cancel(job))
        worker = self._connection.get(Page[Worker], "/v1/workers").items[0]
        detail = (
            f"This machine cannot run a job with the device {job.spec.device!r} and replicas={job.spec.replicas}. It "
            f"has {listed(worker.devices)}, and starts up to {worker.cpu_replicas} replicas on CPUs "
            "(ONNXFIT_MAX_REPLICAS)."
        )
        raise InvalidInput(
            " ".join([detail, *explain_unusable_gpus(worker.unusable_for(job.spec.device))]), job.waiting.code
        )

    def _items(self, kind: type[Page[Answer]], path: str, **query: Any) -> Iterator[Answer]:
        page = self._connection.get(kind, path, **query)
        yield from page.items
        while page.next_cursor:
            page = self._connection.get(kind, path, cursor=page.next_cursor, **query)
            yield from page.items

    def _content(self, path: str, **query: Any) -> bytes:
        return self._connection.send("GET", path, params=query).content


def local_client(kind: type[AnyClient], service: LocalService, data_dir: Path | None, progress: bool) -> AnyClient:
    """Open a private service that is already starting, and return its client. Closing the client stops it."""
    service.open(data_dir)
    connection = Connection("http://localhost", None, _TIMEOUT_SECONDS, 30, service.socket)
    connection.explain_silence = service.why_it_ended
    client = kind.__new__(kind)
    closing = client._connect(connection, progress)
    # A checkpoint is only worth waiting for if the data is kept, and a job may have started.
    closing.callback(lambda: service.close(gently=bool(data_dir) and connection.has_answered))
    client._is_local = True
    return client
