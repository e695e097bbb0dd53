from typing import Annotated

from fastapi import APIRouter, Query, Request, Response

from onnxfit.api.context import DownloadFolder, RequestFolder, Service
from onnxfit.api.http import bodies
from onnxfit.api.http.downloads import MODEL_RESPONSES, TOKENIZER_RESPONSES, model_download, tokenizer_download
from onnxfit.api.http.parameters import DEFAULT_LIMIT, Cursor, Id, IdempotencyKey, Limit, Name
from onnxfit.api.http.thread_pools import FETCHING
from onnxfit.api.uploading import intake
from onnxfit.api.uploading.creation import FOR_AN_UPLOAD, Creation
from onnxfit.api.uploading.intake import EXTERNAL_DATA, TOKENIZER_PART
from onnxfit.schemas.resources import Lineage, Model, Page
from onnxfit.store.catalog import lineage, models
from onnxfit.store.db.queries import new_id

router = APIRouter(prefix="/v1/models", tags=["models"])

FILE = bodies.FormField("file", "The ONNX file.")
FIELDS = [FILE, EXTERNAL_DATA, TOKENIZER_PART]


@router.post("", status_code=201, dependencies=FOR_AN_UPLOAD, openapi_extra=bodies.documented(FIELDS))
async def upload_model(
    request: Request, service: Service, folder: RequestFolder, name: Name = None, key: IdempotencyKey = None
) -> Model:
    """Store a model, sent as multipart or as the raw body.

    A valid model that cannot be trained is stored too, with `trainable: false` and every reason in `problems`.
    """
    upload = await bodies.receive(request, folder, FIELDS, service.settings.max_upload_size, "model.onnx")
    creation = Creation(service, Model, upload, key, name)
    if answer := await creation.earlier_answer():
        return answer
    part = upload.required(FILE)
    reading = intake.inspect_model(service, folder, new_id("model"), name or part.filename, part, upload)
    model = await creation.unless_abandoned(request, reading)
    return await creation.commit(model.paths, model.insert)


@router.get("")
def list_models(
    service: Service,
    parent_id: Annotated[str | None, Query(min_length=1, description="Only those retrained from this model.")] = None,
    cursor: Cursor = None,
    limit: Limit = DEFAULT_LIMIT,
) -> Page[Model]:
    """Uploaded and retrained models, newest first."""
    with service.database.read() as tx:
        return models.page(tx, cursor, limit, parent_id)


@router.get("/{id}")
def get_model(service: Service, id: Id) -> Model:
    """A model's inputs, outputs and weights, and whether it can be trained."""
    with service.database.read() as tx:
        return models.get(tx, id)


@router.get("/{id}/lineage")
def get_lineage(service: Service, id: Id) -> Lineage:
    """The models that it was retrained from, and those that were retrained from it, with deleted ones between."""
    with service.database.read() as tx:
        return lineage.of(tx, id)


@router.get("/{id}/file", response_class=Response, responses=MODEL_RESPONSES)
async def download_model(service: Service, folder: DownloadFolder, id: Id) -> Response:
    """The model's file. Takes a `Range` header."""
    return await FETCHING.run(model_download, service, id, folder)


@router.get("/{id}/tokenizer", response_class=Response, responses=TOKENIZER_RESPONSES)
async def download_tokenizer(service: Service, folder: DownloadFolder, id: Id) -> Response:
    """The `tokenizer.json` that the model was uploaded with, or has inherited. 404 if it has none."""
    return await FETCHING.run(tokenizer_download, service, id, folder)


@router.delete("/{id}", status_code=204)
def delete_model(service: Service, id: Id) -> None:
    """Delete a model and free its file. 409 while an unfinished job needs it."""
    with service.database.write() as tx:
        models.delete(tx, id)
    service.files.collect()
