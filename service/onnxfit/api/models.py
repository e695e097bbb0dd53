"""The routes of models: upload, list, download and delete, and a model's graph, changes and predictions."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Query, Request, Response
from fastapi import Path as PathParameter
from pydantic import BaseModel, ConfigDict, Field

from onnxfit.api.context import Context, DownloadFolder, RequestFolder, Service, scratch_in
from onnxfit.api.http import bodies
from onnxfit.api.http.downloads import (
    COMPANION_RESPONSES,
    INERT,
    MODEL_RESPONSES,
    TOKENIZER_RESPONSES,
    FileDownload,
    task_download,
)
from onnxfit.api.http.parameters import DEFAULT_LIMIT, Cursor, Id, IdempotencyKey, Limit, Name
from onnxfit.api.http.thread_pools import FETCHING
from onnxfit.api.stored_tasks import run_on_fetched, run_on_stored
from onnxfit.api.uploading import intake
from onnxfit.api.uploading.creation import FOR_AN_UPLOAD, Creation
from onnxfit.api.uploading.intake import COMPANION_PARTS, EXTERNAL_DATA
from onnxfit.errors import Conflict, NotFound
from onnxfit.schemas.companions import COMPANIONS, TOKENIZER
from onnxfit.schemas.resources import Changes, Lineage, Model, Page
from onnxfit.schemas.tasks import CompareModels, DrawModel, Predict
from onnxfit.store.catalog import inputs, lineage, models
from onnxfit.store.db.queries import new_id

router = APIRouter(prefix="/v1/models", tags=["models"])

FILE = bodies.FormField("file", "The ONNX file, or a zip of its folder.")
FIELDS = [FILE, EXTERNAL_DATA, *COMPANION_PARTS]
Part = Annotated[str, PathParameter(description=f"The name of its part in an upload: {', '.join(COMPANIONS)}.")]


@router.post("", status_code=201, dependencies=FOR_AN_UPLOAD, openapi_extra=bodies.documented(FIELDS))
async def upload_model(
    request: Request, service: Service, folder: RequestFolder, name: Name = None, key: IdempotencyKey = None
) -> Model:
    """Upload a model, as multipart or as the raw body.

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
    parent_id: Annotated[
        str | None, Query(min_length=1, description="List only the models retrained from this one.")
    ] = None,
    cursor: Cursor = None,
    limit: Limit = DEFAULT_LIMIT,
) -> Page[Model]:
    """List the uploaded and retrained models, newest first."""
    with service.database.read() as tx:
        return models.page(tx, cursor, limit, parent_id)


@router.get("/{id}")
def get_model(service: Service, id: Id) -> Model:
    """Get a model's inputs, outputs and weights, and whether it can be trained."""
    with service.database.read() as tx:
        return models.get(tx, id)


@router.get("/{id}/lineage")
def get_lineage(service: Service, id: Id) -> Lineage:
    """List the models that this one was retrained from, and those retrained from it.

    Deleted models keep their place between those that exist.
    """
    with service.database.read() as tx:
        return lineage.of(tx, id)


@router.get("/{id}/file", response_class=Response, responses=MODEL_RESPONSES)
async def download_model(service: Service, folder: DownloadFolder, id: Id) -> Response:
    """Download a model's file. A `Range` header resumes a download."""
    return await FETCHING.run(model_download, service, id, folder)


@router.get("/{id}/tokenizer", response_class=Response, responses=TOKENIZER_RESPONSES)
async def download_tokenizer(service: Service, folder: DownloadFolder, id: Id) -> Response:
    """Download the `tokenizer.json` that a model was uploaded with, or has inherited. 404 if it has none."""
    return await FETCHING.run(_companion_download, service, id, TOKENIZER, folder)


@router.get("/{id}/companions/{part}", response_class=Response, responses=COMPANION_RESPONSES)
async def download_companion(service: Service, folder: DownloadFolder, id: Id, part: Part) -> Response:
    """Download a file that a model was uploaded with, or has inherited. 404 if it has none for this part."""
    return await FETCHING.run(_companion_download, service, id, part, folder)


def model_download(service: Context, id: str, folder: Path) -> Response:
    """Make the response with a stored model's file: ONNX, or a zip above 2 GB."""
    with service.database.read() as tx:
        model, file = models.get(tx, id), inputs.file_of(tx, id)
    path = service.files.checked_path(file, id, folder)
    stem = re.sub(r"[^\w .-]", "_", model.name.removesuffix(".onnx")).lstrip(".") or "model"
    return FileDownload(
        path,
        media_type="application/zip" if model.zipped else "application/octet-stream",
        filename=f"{stem}.zip" if model.zipped else f"{stem}.onnx",
        headers={"ETag": f'"{model.sha256}"'},
        stat_result=path.stat(),
    )


def _companion_download(service: Context, id: str, part: str, folder: Path) -> Response:
    with service.database.read() as tx:
        models.get(tx, id)
        file = inputs.companions_of(tx, id).get(part)
    if part not in COMPANIONS:
        raise NotFound(f"A model has no part {part[:100]!r}. Its parts are {', '.join(COMPANIONS)}.")
    if file is None:
        raise NotFound(f"The model {id} has no {part}. One is uploaded with a model, as the part {part!r}.")
    path = service.files.checked_path(file, id, folder)
    name = Path(COMPANIONS[part].path).name
    return FileDownload(
        path,
        media_type="application/json" if name.endswith(".json") else "text/plain",
        filename=name,
        headers=INERT | {"ETag": f'"{file.sha256}"'},
        stat_result=path.stat(),
    )


@router.delete("/{id}", status_code=204)
def delete_model(service: Service, id: Id) -> None:
    """Delete a model and free its file. 409 while an unfinished job needs it."""
    with service.database.write() as tx:
        models.delete(tx, id)
    service.files.collect()


GraphFormat = Annotated[
    Literal["text", "dot", "svg"], Query(description="The format: a text listing, Graphviz DOT, or an SVG drawing.")
]
_MEDIA_TYPES = {"text": "text/plain", "dot": "text/vnd.graphviz", "svg": "image/svg+xml"}
_GRAPH_EXAMPLES = {
    "text": "graph linear:\n  inputs:\n    X: float32[N, 2]\n  outputs:\n    y: float32[N, 1]\n  stored:\n"
    "    W: float32[2, 1]\n  nodes:\n    y: float32[N, 1] = MatMul(X, W)\n",
    "dot": 'digraph "linear" {\n  n0 [label="X\\nfloat32[N, 2]"]\n  n1 [label="MatMul\\nW: float32[2, 1]"]\n'
    '  n2 [label="y\\nfloat32[N, 1]"]\n  n0 -> n1\n  n1 -> n2\n}\n',
    "svg": '<svg xmlns="http://www.w3.org/2000/svg" width="160" height="230">…</svg>',
}
_GRAPH_RESPONSE = {
    "description": "The graph, in the format that was asked for.",
    "content": {
        _MEDIA_TYPES[format]: {"schema": {"type": "string"}, "example": example}
        for format, example in _GRAPH_EXAMPLES.items()
    },
}


@router.get("/{id}/graph", response_class=Response, responses={200: _GRAPH_RESPONSE})
async def get_model_graph(service: Service, folder: RequestFolder, id: Id, format: GraphFormat = "text") -> Response:
    """Show a model's graph with its subgraphs, functions and inferred shapes, but without the weights' values.

    SVG is refused past 10,000 boxes. Text and DOT have no limit.
    """
    drawn = await run_on_stored(
        service, models.get, id, folder, lambda file: DrawModel(file, format, scratch_in(folder))
    )
    return task_download(drawn, _MEDIA_TYPES[format])


@router.get("/{id}/changes")
async def get_model_changes(service: Service, folder: RequestFolder, id: Id) -> Changes:
    """Measure how far each weight of a retrained model is from its parent's.

    409 for an uploaded model (`no_parent`), and if the parent has been deleted (`input_deleted`).
    """

    def fetch() -> CompareModels:
        with service.database.read() as tx:
            model, file = models.get(tx, id), inputs.file_of(tx, id)
            if model.parent_id is None:
                raise Conflict(f"The model {id} was uploaded, so it has no parent to differ from.", "no_parent")
            try:
                parent = inputs.file_of(tx, model.parent_id)
            except NotFound:
                raise Conflict(f"The parent of {id}, {model.parent_id}, has been deleted.", "input_deleted") from None
        return CompareModels(model, service.files.paths({id: file, model.parent_id: parent}, folder))

    return await run_on_fetched(service, fetch)


class PredictionRequest(BaseModel):
    """The rows to run a model on."""

    model_config = ConfigDict(extra="forbid")

    inputs: dict[str, Any] = Field(
        description="A list of rows for each input, by name: nested lists of numbers, booleans or text. Null stands "
        "for NaN.",
        examples=[{"X": [[5.1, 3.5, 1.4, 0.2], [6.7, 3.0, 5.2, 2.3]]}],
    )


class Prediction(BaseModel):
    """A model's outputs for the rows that were sent."""

    outputs: dict[str, Any] = Field(
        description="Each output, by name. Tensors and sequences are lists, and maps are objects. A number that is "
        "not finite is null.",
        examples=[{"label": ["setosa", "virginica"], "probabilities": [[0.98, 0.02, 0.0], [0.0, 0.08, 0.92]]}],
    )


_PREDICTION_BODY = {
    "required": True,
    "content": {"application/json": {"schema": PredictionRequest.model_json_schema()}},
}


@router.post("/{id}/predict", response_model=Prediction, openapi_extra={"requestBody": _PREDICTION_BODY})
async def predict(request: Request, service: Service, folder: RequestFolder, id: Id) -> Response:
    """Run a model on a few rows in onnxruntime, to try it. Each request loads the model again.

    A model with a fixed batch size takes any number of rows. A decoder's `past_key_values.*` and `position_ids` may be
    left out. `ONNXFIT_MAX_PREDICT_SIZE` limits the request (413) and the response (422).
    """
    max_bytes = int(service.settings.max_predict_size)
    body = await bodies.receive_raw(request, folder, max_bytes, "ONNXFIT_MAX_PREDICT_SIZE")
    outputs = await run_on_stored(
        service, models.get, id, folder, lambda file: Predict(file, body, max_bytes, scratch_in(folder))
    )
    return task_download(outputs, "application/json")
