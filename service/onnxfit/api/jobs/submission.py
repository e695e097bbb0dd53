"""Checks a job against its model and data, and queues it. A refused one leaves nothing behind."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import sqlalchemy as sa
from starlette.concurrency import run_in_threadpool

from onnxfit.api.context import Context, scratch_in
from onnxfit.api.http.bodies import FormField, Upload
from onnxfit.api.http.together import both
from onnxfit.api.stored_tasks import files_named, run_on_fetched
from onnxfit.api.uploading import intake
from onnxfit.api.uploading.creation import Creation, Stored
from onnxfit.api.uploading.intake import COMPANION_PARTS, EXTERNAL_DATA, NewDataset, NewModel
from onnxfit.errors import InvalidInput, InvalidModel, InvalidSpec
from onnxfit.schemas.descriptions import ModelDescription
from onnxfit.schemas.job_protocol import CheckedJob
from onnxfit.schemas.resources import Job
from onnxfit.schemas.tasks import CheckSpec
from onnxfit.spec import JobSpec
from onnxfit.spec.reading import MAX_SPEC_BYTES, read_json, spec_from
from onnxfit.spec.tables import TableOptions
from onnxfit.store.catalog import inputs, models, quotas
from onnxfit.store.db.queries import new_id
from onnxfit.store.jobs import records

SPEC = FormField(
    "spec", "The job spec as JSON, without ids for the files that are in this request.", max_text_bytes=MAX_SPEC_BYTES
)
MODEL = FormField("model", "The ONNX file, unless the spec has a `model_id`.")
DATASET = FormField(
    "dataset", "The data file, or several in order, unless the spec has a `dataset_id`.", repeats=True, is_ordered=True
)
FIELDS = [SPEC, MODEL, EXTERNAL_DATA, *COMPANION_PARTS, DATASET]

_MOST_PROBLEMS_NAMED = 20


async def submit(service: Context, folder: Path, upload: Upload, key: str | None, options: TableOptions) -> Job:
    """Check and queue a job, and store the model and the dataset that came with it."""
    if not upload.optional(DATASET):
        options.allow_only("a request without the part 'dataset'")
    creation = Creation(service, Job, upload, key, options=options)
    if answer := await creation.earlier_answer():
        return answer
    request = await run_in_threadpool(_request_of, upload)
    spec = await run_in_threadpool(spec_from, JobSpec, request)
    uploaded = await _read_files(service, folder, upload, spec, options)
    files = [path for resource in uploaded for path in resource.paths]
    checked, _ = await both(partial(check, service, folder, spec, uploaded), partial(creation.hash_and_flush, files))

    def insert(tx: sa.Connection, stored: Stored) -> Job:
        quotas.require_place_in_queue(tx, service.settings.project_queue)
        for resource in uploaded:
            resource.insert(tx, stored)
        prepared = {key: stored[path].sha256 for key, path in checked.prepared.items()}
        return records.submit(tx, checked, request, prepared)

    return await creation.commit(files, insert, list(checked.prepared.values()))


def _request_of(upload: Upload) -> dict[str, Any]:
    """Return the spec as it was posted, with new ids for the files that came with it."""
    ids = {}
    if upload.optional(MODEL):
        ids["model_id"] = new_id("model")
    elif strays := [part for field in (EXTERNAL_DATA, *COMPANION_PARTS) for part in upload.all(field)]:
        raise InvalidInput(f"The part {strays[0].field!r} needs the part 'model' beside it.")
    if upload.optional(DATASET):
        ids["dataset_id"] = new_id("data")
    if not (part := upload.optional(SPEC)):
        upload.required(MODEL)
        upload.required(DATASET)
        return ids
    given = read_json(part.path.read_bytes())
    for field in ids.keys() & given.keys():
        raise InvalidSpec(f"{field}: leave it out, since the request brings that file itself.")
    return given | ids


async def _read_files(
    service: Context, folder: Path, upload: Upload, spec: JobSpec, options: TableOptions
) -> list[NewModel | NewDataset]:
    """Read the request's model and its dataset at the same time, as far as it has them."""

    async def read_model() -> NewModel | None:
        if not (part := upload.optional(MODEL)):
            return None
        model = await intake.inspect_model(service, folder, spec.model_id, part.filename, part, upload)
        _refuse_untrainable(model.name, model.file.description)
        return model

    async def read_dataset() -> NewDataset | None:
        if not (parts := upload.all(DATASET)):
            return None
        return await intake.read_dataset(service, folder, spec.dataset_id, parts, options)

    return [resource for resource in await both(read_model, read_dataset) if resource]


async def check(
    service: Context, folder: Path, spec: JobSpec, uploaded: Sequence[NewModel | NewDataset] = ()
) -> CheckedJob:
    """Plan a job in a child process, which refuses a spec that does not fit. `uploaded` files are not stored yet."""
    files = {resource.id: resource.file.path for resource in uploaded}
    stored = [id for id in spec.references() if id not in files]
    new_model = next((resource for resource in uploaded if isinstance(resource, NewModel)), None)
    if new_model:
        files |= new_model.companions

    def fetch() -> CheckSpec:
        with service.database.read() as tx:
            stored_files = files_named(tx, spec, stored)
            resumes_cut_short = inputs.resumes_cut_short(tx, spec)
            if new_model:
                survey = new_model.file.survey
            else:
                model, survey = models.with_survey(tx, spec.model_id)
                _refuse_untrainable(spec.model_id, model)
        paths = files | service.files.paths(stored_files, folder)
        shares_disk = not service.settings.bucket_url
        return CheckSpec(spec, paths, scratch_in(folder), resumes_cut_short, shares_disk, survey)

    return await run_on_fetched(service, fetch)


def _refuse_untrainable(name: str, model: ModelDescription) -> None:
    # A stored description dates from the upload. One that blames trees no longer holds, so the planner decides.
    if not model.trainable and all(problem.code != "tree_ensemble" for problem in model.problems):
        reasons = [problem.detail for problem in model.problems[:_MOST_PROBLEMS_NAMED]]
        if more := len(model.problems) - len(reasons):
            reasons.append(f"The model's `problems` list {more} more.")
        raise InvalidModel(f"The model {name!r} cannot be trained. {' '.join(reasons)}", "model_not_trainable")
