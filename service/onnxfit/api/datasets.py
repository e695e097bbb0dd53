"""The routes of datasets: upload, list, preview and delete."""

from typing import Annotated

from fastapi import APIRouter, Query, Request

from onnxfit.api.context import RequestFolder, Service
from onnxfit.api.http import bodies
from onnxfit.api.http.parameters import DEFAULT_LIMIT, Cursor, Id, IdempotencyKey, Limit, Name
from onnxfit.api.stored_tasks import run_on_stored
from onnxfit.api.uploading import intake
from onnxfit.api.uploading.creation import FOR_AN_UPLOAD, Creation
from onnxfit.schemas.descriptions import Preview
from onnxfit.schemas.resources import Dataset, Page
from onnxfit.schemas.tasks import PreviewDataset
from onnxfit.spec.tables import TableOptions
from onnxfit.store.catalog import datasets
from onnxfit.store.db.queries import new_id

router = APIRouter(prefix="/v1/datasets", tags=["datasets"])

FILE = bodies.FormField(
    "file",
    "The data: a table, arrays, or an archive of images. Several files make one dataset, with their rows in order.",
    repeats=True,
    is_ordered=True,
)
FIELDS = [FILE]


class UploadQuery(TableOptions):
    """The query of a dataset's upload: its name, and how to read it."""

    name: Name = None


@router.post("", status_code=201, dependencies=FOR_AN_UPLOAD, openapi_extra=bodies.documented(FIELDS))
async def upload_dataset(
    request: Request,
    service: Service,
    folder: RequestFolder,
    query: Annotated[UploadQuery, Query()],
    key: IdempotencyKey = None,
) -> Dataset:
    """Upload a dataset, as multipart, or as the raw body with `name`."""
    upload = await bodies.receive(request, folder, FIELDS, service.settings.max_upload_size, "dataset")
    name = query.name
    options = TableOptions.model_validate(query.given)
    creation = Creation(service, Dataset, upload, key, name, options)
    if answer := await creation.earlier_answer():
        return answer
    upload.required(FILE)
    reading = intake.read_dataset(service, folder, new_id("data"), upload.all(FILE), options, name)
    dataset = await creation.unless_abandoned(request, reading)
    return await creation.commit([dataset.file.path], dataset.insert)


@router.get("")
def list_datasets(service: Service, cursor: Cursor = None, limit: Limit = DEFAULT_LIMIT) -> Page[Dataset]:
    """List the datasets, newest first."""
    with service.database.read() as tx:
        return datasets.page(tx, cursor, limit)


@router.get("/{id}")
def get_dataset(service: Service, id: Id) -> Dataset:
    """Get a dataset's size, columns and warnings."""
    with service.database.read() as tx:
        return datasets.get(tx, id)


@router.delete("/{id}", status_code=204)
def delete_dataset(service: Service, id: Id) -> None:
    """Delete a dataset and free its file. 409 while an unfinished job needs it."""
    with service.database.write() as tx:
        datasets.delete(tx, id)
    service.files.collect()


Rows = Annotated[int, Query(ge=0, le=100, description="How many rows to show.")]


@router.get("/{id}/preview")
async def preview_dataset(service: Service, folder: RequestFolder, id: Id, rows: Rows = 10) -> Preview:
    """Show a dataset's first rows as they were parsed, and each column's range over all rows."""
    return await run_on_stored(service, datasets.get, id, folder, lambda file: PreviewDataset(file, rows))
