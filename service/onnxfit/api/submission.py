"""Checks a job against its model and data, and queues it. A refused one leaves nothing behind."""

from pathlib import Path

import sqlalchemy as sa
from starlette.concurrency import run_in_threadpool

from onnxfit.api import intake
from onnxfit.api.context import Context
from onnxfit.api.creation import Creation, Stored
from onnxfit.api.intake import EXTERNAL_DATA, TOKENIZER_PART, NewDataset, NewModel
from onnxfit.api.spec_text import MAX_SPEC_BYTES, read_spec, texts_in
from onnxfit.api.uploads import Field, Upload
from onnxfit.errors import InvalidInput, InvalidModel, InvalidSpec, NotFound, OnnxfitError
from onnxfit.messages import TOKENIZER
from onnxfit.records import ModelDescription
from onnxfit.spec import JobSpec
from onnxfit.spec.tables import TableOptions
from onnxfit.store import inputs, jobs, models
from onnxfit.store.resources import Job
from onnxfit.store.rows import new_id

SPEC = Field(
    "spec", "The job spec as JSON, without the ids of what this request brings.", max_text_bytes=MAX_SPEC_BYTES
)
MODEL = Field("model", "The ONNX file, unless the spec has a `model_id`.")
DATASET = Field("dataset", "The data file, unless the spec has a `dataset_id`.")
FIELDS = [SPEC, MODEL, EXTERNAL_DATA, TOKENIZER_PART, DATASET]

_PREFIXES = {"model_id": "model_", "dataset_id": "data_", "resume_from": "job_"}
_MOST_PROBLEMS_NAMED = 20


async def submit(service: Context, folder: Path, upload: Upload, key: str | None, options: TableOptions) -> Job:
    if not upload.optional(DATASET):
        options.allow_only("a request without the part 'dataset'")
    creation = Creation(service, Job, upload, key, options=options)
    if answer := await creation.earlier_answer():
        return answer
    spec = await run_in_threadpool(_spec_of, upload)
    brought = await _read_files(service, folder, upload, spec, options)
    files = await run_in_threadpool(_input_files, service, spec, brought)
    try:
        checked = await service.run_task("check_spec", folder, spec=spec, files=files)
    except OnnxfitError:
        await run_in_threadpool(_input_files, service, spec, brought)  # one that was deleted meanwhile is the cause
        raise

    def insert(tx: sa.Connection, stored: Stored) -> Job:
        for each in brought:
            each.insert(tx, stored)
        return jobs.submit(tx, checked)

    return await creation.commit([path for each in brought for path in each.paths], insert)


def _spec_of(upload: Upload) -> JobSpec:
    ids = {}
    if upload.optional(MODEL):
        ids["model_id"] = new_id("model")
    elif strays := upload.all(EXTERNAL_DATA) or upload.all(TOKENIZER_PART):
        raise InvalidInput(f"The part {strays[0].field!r} needs the part 'model' beside it.")
    if upload.optional(DATASET):
        ids["dataset_id"] = new_id("data")
    if part := upload.optional(SPEC):
        return read_spec(part.path.read_bytes(), ids)
    upload.required(MODEL)
    upload.required(DATASET)
    return JobSpec.model_validate(ids)


async def _read_files(
    service: Context, folder: Path, upload: Upload, spec: JobSpec, options: TableOptions
) -> list[NewModel | NewDataset]:
    brought: list[NewModel | NewDataset] = []
    if part := upload.optional(MODEL):
        model = await intake.inspect_model(service, folder, spec.model_id, part.filename, part, upload)
        _refuse_untrainable(model.name, model.file.description)
        brought.append(model)
    if part := upload.optional(DATASET):
        brought.append(await intake.read_dataset(service, folder, spec.dataset_id, part.filename, part, options))
    return brought


def _input_files(service: Context, spec: JobSpec, brought: list[NewModel | NewDataset]) -> dict[str, Path]:
    files = {each.id: each.file.path for each in brought}
    stored = [id for id in spec.references() if id not in files]
    fields = [(field, text) for field, text in texts_in(spec.model_dump()) if text in stored]
    for field, id in fields:
        if not id.startswith(prefix := _PREFIXES.get(field.rpartition(".")[2], "")):
            raise InvalidSpec(f"{field}: {id[:100]!r} is not such an id; those begin with {prefix!r}.")
    for each in brought:
        if isinstance(each, NewModel) and each.tokenizer:
            files[TOKENIZER] = each.tokenizer
    with service.database.read() as tx:
        for id in stored:
            try:
                files[id] = service.files.path(inputs.hash_of(tx, id))
            except NotFound as error:
                field = next(field for field, text in fields if text == id)
                raise InvalidSpec(f"{field}: {error.detail}", error.code) from None
        if spec.model_id in stored:
            _refuse_untrainable(spec.model_id, models.get(tx, spec.model_id))
            files |= inputs.tokenizer_of(tx, service.files, spec.model_id)
    return files


def _refuse_untrainable(name: str, model: ModelDescription) -> None:
    if not model.trainable:
        reasons = [problem.detail for problem in model.problems[:_MOST_PROBLEMS_NAMED]]
        if more := len(model.problems) - len(reasons):
            reasons.append(f"The model's `problems` list {more} more.")
        raise InvalidModel(f"The model {name!r} cannot be trained. {' '.join(reasons)}", "model_not_trainable")
