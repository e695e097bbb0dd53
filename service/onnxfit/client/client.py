"""The service's routes as methods."""

import json
import os
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, Literal, Self, TypeAlias
from urllib.parse import quote

from onnxfit.client.connection import Answer, Connection
from onnxfit.client.data_sources import DataSource, stage_data
from onnxfit.client.events import Event, follow_events
from onnxfit.client.files import at_the_end_of, download_model, named_for, scratch_folder
from onnxfit.client.ids import id_of, kind_of, path_of, stored_id, stored_model_id
from onnxfit.client.local import LocalService
from onnxfit.client.model_sources import ModelSource, stage_model
from onnxfit.client.progress import State, progress_bar, state_of
from onnxfit.client.results import Fitted, JobFailed, Plot
from onnxfit.client.specs import as_json, checked_options, checked_spec, with_validation_on
from onnxfit.client.staging import Body, FileSource, Staged
from onnxfit.errors import Conflict, InvalidInput, OnnxfitError, about_unusable, listed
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

_DEFAULT_URL = "http://127.0.0.1:8000"
_TIMEOUT_SECONDS = 900.0  # the service may take ten minutes to read an upload
_LOOK_SECONDS = 0.4
_LONGEST_WAIT_SECONDS = 30


class Client:
    """Talks to one onnxfit service. Where a method takes a model or data, that is an uploaded one, its id, or content.

    Args:
        url: Default: the variable `ONNXFIT_URL`, else `http://127.0.0.1:8000`.
        key: Default: the variable `ONNXFIT_KEY`.
        progress: Whether to show progress bars.
        timeout: The seconds for which the service may stay silent in one request.
        retry_seconds: For how long a request is tried again while the service is away. Nothing is created twice.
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
        self._use(Connection(url, key, timeout, retry_seconds), progress)

    @classmethod
    def local(cls, data_dir: str | os.PathLike[str] | None = None, *, progress: bool = True) -> Self:
        """A client with a private service of its own, which runs until `close`.

        Its models, datasets and jobs are then deleted, unless they are kept in `data_dir`.
        """
        service = LocalService(Path(data_dir) if data_dir else None)
        connection = Connection("http://localhost", None, _TIMEOUT_SECONDS, 30, service.socket)
        connection.explain_silence = service.why_it_ended
        client = cls.__new__(cls)
        client._use(connection, progress).callback(
            lambda: service.close(gently=bool(data_dir) and connection.has_answered)
        )
        client._is_local = True
        return client

    def _use(self, connection: Connection, progress: bool) -> ExitStack:
        self._connection, self._progress, closing = connection, progress, ExitStack()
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
        """`submit`, `wait` and `download` in one call. Ctrl-C cancels the job."""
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
        options = checked_options(upload_options)
        with scratch_folder() as folder, ExitStack() as undo:
            parts = []
            if model_id := stored_model_id(model, tokenizer):
                spec["model_id"] = model_id
            else:
                parts += stage_model(model, folder, tokenizer).parts("model")
            if dataset_id := stored_id(data, "data"):
                spec["dataset_id"] = dataset_id
            else:
                parts += stage_data(data, folder).parts("dataset")
            spec = self._with_other_data(spec, validation_data, preserve_data, options, undo)
            others = [each for each in (validation_data, preserve_data) if each is not None]
            if dataset_id and not all(stored_id(each, "data") for each in others):
                options = {}  # they were for those
            job = self._upload(Job, "/v1/jobs", parts, options, spec)
            undo.pop_all()
        return self._unless_it_would_wait_for_ever(job) if self._is_local else job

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
        """What a job with this spec would do, or else its refusal. Nothing stays stored."""
        spec = checked_spec(JobSpec, spec, validates_elsewhere=validation_data is not None)
        with ExitStack() as undo:
            spec = self._with_other_data(spec, validation_data, preserve_data, upload_options, undo)
            return self._ask(JobPlan, "/v1/plans", spec, model, data, tokenizer, upload_options)

    def evaluate(
        self,
        model: AnyModel,
        data: AnyData,
        *,
        tokenizer: FileSource | None = None,
        upload_options: Mapping[str, Any] | None = None,
        **spec: Any,
    ) -> Evaluation:
        """Score a model on all rows, with no training. Nothing stays stored."""
        spec = checked_spec(EvaluationSpec, spec)
        return self._ask(Evaluation, "/v1/evaluations", spec, model, data, tokenizer, upload_options)

    def upload_model(
        self,
        model: ModelSource,
        *,
        name: str | None = None,
        tokenizer: FileSource | None = None,
        external_data: Iterable[str | os.PathLike[str]] | None = None,
    ) -> Model:
        """Store a model, trainable or not. A path brings the data files in its folder, unless they are given."""
        with scratch_folder() as folder:
            parts = stage_model(model, folder, tokenizer, external_data).parts("file")
            return self._upload(Model, "/v1/models", parts, {"name": name})

    def upload_dataset(
        self, data: DataSource, *, name: str | None = None, upload_options: Mapping[str, Any] | None = None
    ) -> Dataset:
        """Store data, or a list of it, as one dataset. `upload_options` say how to read a table, as for `fit`."""
        query = checked_options(upload_options) | {"name": name}
        with scratch_folder() as folder:
            return self._upload(Dataset, "/v1/datasets", stage_data(data, folder).parts("file"), query)

    def wait(self, job: Job | str, *, timeout: float | None = None) -> Job:
        """The job, once it has succeeded. Raises `JobFailed` if it ends otherwise, or `TimeoutError` as it runs on."""
        end = time.monotonic() + (float("inf") if timeout is None else timeout)
        longest = _LOOK_SECONDS if self._progress else _LONGEST_WAIT_SECONDS
        job = self.job(job)
        shown: list[Notice] = []
        with progress_bar(self._progress) as bar:
            while job.status in UNFINISHED:
                if (left := end - time.monotonic()) <= 0:
                    raise TimeoutError(f"Job {job.id} is still {job.status} after {timeout:g} seconds.")
                bar.show(state_of(job))
                job = self.job(job, wait=min(longest, left))
                if self._progress and job.status in UNFINISHED:  # they may be why it takes long
                    bar.warn(each for each in job.warnings if each not in shown)
                    shown = job.warnings
        if job.status != "succeeded":
            raise JobFailed(job)
        return job

    def events(self, job: Job | str) -> Iterator[Event]:
        """Each epoch once, the status and the progress as they change, and the end."""
        yield from follow_events(self._connection, path_of(job, "job"))  # a generator keeps the client open

    def cancel(self, job: Job | str) -> Job:
        """Ask a job to stop. It keeps a checkpoint, for `resume_from`."""
        return self._connection.parse(Job, self._connection.send("POST", f"{path_of(job, 'job')}/cancel"))

    def download(self, source: Job | Model | str, path: str | os.PathLike[str]) -> Path:
        """Save a model, or a job's retrained one, whole or not at all. The path gains `.zip` above 2 GB."""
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
        """A job's curves so far, by name. With `earlier`, they begin with those of the jobs that it went on from."""
        query = {"per": per, "max_points": max_points, "earlier": earlier or None}  # an older service lacks that key
        return self._connection.get(Curves, f"{path_of(job, 'job')}/curves", **query).curves

    def plot(self, job: Job | str, *, per: Literal["epoch", "step"] = "epoch") -> Plot:
        """The same curves as a picture, the earlier ones included."""
        return Plot(self._content(f"{path_of(job, 'job')}/curves", per=per, format="svg").decode())

    def compare(self, *jobs: Job | str) -> Comparison:
        """For each score, the best of the jobs that can be compared, and why the others cannot."""
        return self._connection.get(Comparison, "/v1/jobs/comparison", ids=",".join(map(id_of, jobs)))

    def lineage(self, model: Model | str) -> Lineage:
        """A model's ancestors and descendants, with the deleted ones between them."""
        return self._connection.get(Lineage, f"{path_of(model, 'model')}/lineage")

    def log(self, job: Job | str) -> str:
        """A job's log, oldest line first."""
        return self._content(f"{path_of(job, 'job')}/logs", format="text").decode()

    def graph(self, job: Job | str, name: str) -> bytes:
        """One of a job's graphs, such as `gradient.onnx` or `step.txt`."""
        return self._content(f"{path_of(job, 'job')}/graphs/{quote(name, safe='')}")

    def predict(self, model: Model | str, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """Try a stored model on rows for each input. Returns nested lists for each output."""
        body = json.dumps({"inputs": as_json(inputs)})
        return self._connection.send("POST", f"{path_of(model, 'model')}/predict", content=body).json()["outputs"]

    def preview(self, dataset: Dataset | str, *, rows: int = 10) -> Preview:
        """A dataset's first rows as they were understood, and each column's range."""
        return self._connection.get(Preview, f"{path_of(dataset, 'data')}/preview", rows=rows)

    def job(self, job: Job | str, *, wait: float = 0) -> Job:
        """A job as it is now; or as soon as it has ended, within `wait` seconds (60 at most)."""
        return self._connection.get(Job, path_of(job, "job"), wait=wait)

    def model(self, model: Model | str) -> Model:
        """A model's inputs, outputs, weights and problems."""
        return self._connection.get(Model, path_of(model, "model"))

    def dataset(self, dataset: Dataset | str) -> Dataset:
        """A dataset's columns and warnings."""
        return self._connection.get(Dataset, path_of(dataset, "data"))

    def jobs(self, *, status: Status | None = None) -> Iterator[Job]:
        """All jobs, newest first."""
        return self._items(Page[Job], "/v1/jobs", status=status)

    def models(self) -> Iterator[Model]:
        """All models, newest first."""
        return self._items(Page[Model], "/v1/models")

    def datasets(self) -> Iterator[Dataset]:
        """All datasets, newest first."""
        return self._items(Page[Dataset], "/v1/datasets")

    def delete(self, item: Job | Model | Dataset | str) -> None:
        """Delete an ended job, or a model or dataset that no unfinished job needs."""
        self._connection.delete(path_of(item, kind_of(id_of(item))))

    def _unless_it_would_wait_for_ever(self, job: Job) -> Job:
        """No other worker can join a private service."""
        while job.waiting and job.waiting.code == "no_worker":  # its own is still starting
            job = self.job(job, wait=0.1)
        if not job.waiting or job.waiting.code != "no_suitable_worker":
            return job
        self.delete(self.cancel(job))
        has = self._connection.get(Page[Worker], "/v1/workers").items[0]
        detail = (
            f"This machine cannot run a job with the device {job.spec.device!r} and replicas={job.spec.replicas}. It "
            f"has {listed(has.devices)}, and starts up to {has.cpu_replicas} replicas on CPUs (ONNXFIT_MAX_REPLICAS)."
        )
        raise InvalidInput(" ".join([detail, *about_unusable(has.unusable_for(job.spec.device))]), job.waiting.code)

    def _items(self, kind: type[Page[Answer]], path: str, **query: Any) -> Iterator[Answer]:
        page = self._connection.get(kind, path, **query)
        yield from page.items
        while page.next_cursor:
            page = self._connection.get(kind, path, cursor=page.next_cursor, **query)
            yield from page.items

    def _content(self, path: str, **query: Any) -> bytes:
        return self._connection.send("GET", path, params=query).content

    def _upload(
        self,
        kind: type[Answer],
        path: str,
        parts: list[tuple[str, Staged]],
        query: dict[str, Any],
        spec: dict[str, Any] | None = None,
    ) -> Answer:
        with progress_bar(self._progress and bool(parts)) as bar:
            bar.show(State("Starting"))
            files = Body(parts, bar.sending).files
            if spec is not None:
                files.append(("spec", (None, json.dumps(spec).encode(), "application/json")))
            return self._connection.create(kind, path, files=files, params=query)

    def _ask(
        self,
        kind: type[Answer],
        path: str,
        spec: dict[str, Any],
        model: Any,
        data: Any,
        tokenizer: FileSource | None,
        options: Mapping[str, Any] | None,
    ) -> Answer:
        if options and stored_id(data, "data"):
            raise InvalidInput("Upload options do not apply to a dataset that is already uploaded.")
        with ExitStack() as undo:
            if not (model_id := stored_model_id(model, tokenizer)):
                model_id = self.upload_model(model, tokenizer=tokenizer).id
                undo.callback(self._delete_if_possible, model_id)
            ids = {"model_id": model_id, "dataset_id": self._lent_dataset(data, options, undo)}
            with progress_bar(self._progress) as bar:
                bar.show(State("Running the model"))
                answer = self._connection.send("POST", path, content=json.dumps(spec | ids))
            return self._connection.parse(kind, answer)

    def _with_other_data(
        self,
        spec: dict[str, Any],
        validation_data: "AnyData | None",
        preserve_data: "AnyData | None",
        options: Mapping[str, Any] | None,
        undo: ExitStack,
    ) -> dict[str, Any]:
        """The spec with the ids of these datasets, which are uploaded if need be."""
        if validation_data is not None:
            spec = with_validation_on(spec, self._lent_dataset(validation_data, options, undo))
        if preserve_data is not None:
            old_rows = {"dataset_id": self._lent_dataset(preserve_data, options, undo)}
            spec = spec | {"preserve": (spec.get("preserve") or {}) | old_rows}
        return spec

    def _lent_dataset(self, data: Any, options: Mapping[str, Any] | None, undo: ExitStack) -> str:
        if not (id := stored_id(data, "data")):
            id = self.upload_dataset(data, upload_options=options).id
            undo.callback(self._delete_if_possible, id)
        return id

    def _delete_if_possible(self, id: str) -> None:
        with suppress(OnnxfitError):
            self.delete(id)
