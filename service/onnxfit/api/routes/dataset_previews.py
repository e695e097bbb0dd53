"""Looking into a stored dataset."""

from typing import Annotated

from fastapi import APIRouter, Query

from onnxfit.api.context import RequestFolder, Service
from onnxfit.api.http.parameters import Id
from onnxfit.api.stored_tasks import run_on_stored
from onnxfit.schemas.descriptions import Preview
from onnxfit.schemas.tasks import PreviewDataset
from onnxfit.store.catalog import datasets

router = APIRouter(prefix="/v1/datasets", tags=["datasets"])

Rows = Annotated[int, Query(ge=0, le=100, description="How many rows to show.")]


@router.get("/{id}/preview")
async def preview_dataset(service: Service, folder: RequestFolder, id: Id, rows: Rows = 10) -> Preview:
    """The first rows as they were understood, and each column's range over all rows."""
    return await run_on_stored(service, datasets.get, id, folder, lambda file: PreviewDataset(file, rows))
