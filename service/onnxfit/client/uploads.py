"""The requests that send models and data, with the uploads that they need first and the clean-up after them."""

import json
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

from onnxfit.client.connection import Answer, Connection
from onnxfit.client.data_sources import stage_data
from onnxfit.client.files import scratch_folder
from onnxfit.client.ids import kind_of, path_of, stored_id, stored_model_id
from onnxfit.client.model_sources import stage_model
from onnxfit.client.progress import BarState, ProgressBar, progress_bar
from onnxfit.client.specs import checked_options, with_validation_on
from onnxfit.client.staging import FileSource, MultipartFiles, Staged
from onnxfit.errors import InvalidInput, OnnxfitError
from onnxfit.schemas.resources import Dataset, Job, JobPlan, Model

Options = Mapping[str, Any] | None

# What the service does before it answers a job's request, by whether that brings a model and whether it brings data.
_JOB_CHECKS = {
    (True, True): "Checking the model, the data and the job",
    (True, False): "Checking the model and the job",
    (False, True): "Checking the data and the job",
    (False, False): "Checking the job",
}


class Uploader:
    """Sends a `Client`'s models and data. What it uploads for a request that is then refused is deleted again."""

    def __init__(self, connection: Connection, progress: bool) -> None:
        self._connection = connection
        self._progress = progress

    def upload_model(
        self,
        model: Any,
        tokenizer: FileSource | None,
        name: str | None = None,
        external_data: Iterable[str | os.PathLike[str]] | None = None,
        configs: Mapping[str, FileSource | None] | None = None,
    ) -> Model:
        with scratch_folder() as folder:
            parts = stage_model(model, folder, tokenizer, external_data, configs).parts("file")
            return self._post_files(Model, "/v1/models", parts, {"name": name}, "Checking the model")

    def upload_dataset(self, data: Any, options: Options, name: str | None = None) -> Dataset:
        query = checked_options(options) | {"name": name}
        with scratch_folder() as folder:
            parts = stage_data(data, folder).parts("file")
            return self._post_files(Dataset, "/v1/datasets", parts, query, "Reading the data")

    def submit(
        self,
        spec: dict[str, Any],
        model: Any,
        data: Any,
        validation_data: Any,
        preserve_data: Any,
        tokenizer: FileSource | None,
        options: Options,
    ) -> Job:
        """Queue a job. Its model and its training data go in the same request, unless they are stored already."""
        query = checked_options(options)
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
            spec = self.with_other_data(spec, validation_data, preserve_data, query, undo)
            others = [source for source in (validation_data, preserve_data) if source is not None]
            if dataset_id and not all(stored_id(source, "data") for source in others):
                query = {}  # the options were for those uploads, and the service refuses them without a dataset
            checks = _JOB_CHECKS[not model_id, not dataset_id]
            job = self._post_files(Job, "/v1/jobs", parts, query, checks, spec)
            undo.pop_all()  # the job needs its datasets
        return job

    def post_spec(
        self,
        kind: type[Answer],
        path: str,
        spec: dict[str, Any],
        model: Any,
        data: Any,
        tokenizer: FileSource | None,
        options: Options,
    ) -> Answer:
        """Post a spec to a route that takes only ids. A model or data that is not stored is uploaded, then deleted."""
        with self.stored(model, data, tokenizer, options) as ids, self._bar() as bar:
            bar.show(BarState("Checking the job" if kind is JobPlan else "Scoring the model"))
            response = self._connection.send("POST", path, content=json.dumps(spec | ids))
        return self._connection.parse(kind, response)

    @contextmanager
    def stored(self, model: Any, data: Any, tokenizer: FileSource | None, options: Options) -> Iterator[dict[str, str]]:
        """Provide the `dataset_id`, and the `model_id` of any model. What is uploaded for that is deleted again."""
        if options and stored_id(data, "data"):
            raise InvalidInput("Upload options do not apply to a dataset that is already uploaded.")
        with ExitStack() as undo:
            ids = {}
            if model_id := stored_model_id(model, tokenizer):
                ids["model_id"] = model_id
            elif model is not None:
                ids["model_id"] = self.upload_model(model, tokenizer).id
                undo.callback(self._delete_if_possible, ids["model_id"])
            yield ids | {"dataset_id": self._dataset_id(data, options, undo)}

    def with_other_data(
        self, spec: dict[str, Any], validation_data: Any, preserve_data: Any, options: Options, undo: ExitStack
    ) -> dict[str, Any]:
        """Return the spec with the ids of these datasets. `undo` deletes those that had to be uploaded."""
        if validation_data is not None:
            spec = with_validation_on(spec, self._dataset_id(validation_data, options, undo))
        if preserve_data is not None:
            old_rows = {"dataset_id": self._dataset_id(preserve_data, options, undo)}
            spec = spec | {"preserve": (spec.get("preserve") or {}) | old_rows}
        return spec

    def _dataset_id(self, data: Any, options: Options, undo: ExitStack) -> str:
        if id := stored_id(data, "data"):
            return id
        id = self.upload_dataset(data, options).id
        undo.callback(self._delete_if_possible, id)
        return id

    def _post_files(
        self,
        kind: type[Answer],
        path: str,
        parts: list[tuple[str, Staged]],
        query: dict[str, Any],
        checks: str,
        spec: dict[str, Any] | None = None,
    ) -> Answer:
        """Post files. `checks` says what the service does with them, for the bar to show until it answers."""
        with self._bar() as bar:
            bar.show(BarState("Uploading" if parts else checks))
            files = MultipartFiles(parts, partial(bar.sending, afterwards=checks)).files
            if spec is not None:
                files.append(("spec", (None, json.dumps(spec).encode(), "application/json")))
            return self._connection.create(kind, path, files=files, params=query)

    @contextmanager
    def _bar(self) -> Iterator[ProgressBar]:
        """Provide a bar for one request. If a private service is still starting, the bar first shows that wait."""
        with progress_bar(self._progress) as bar:
            if self._progress and self._connection.is_starting:
                bar.show(BarState("Starting a private service"))
                self._connection.send("GET", "/healthz")
            yield bar

    def _delete_if_possible(self, id: str) -> None:
        with suppress(OnnxfitError):
            self._connection.delete(path_of(id, kind_of(id)))
