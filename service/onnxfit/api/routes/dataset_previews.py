"""Looking into a stored dataset."""

from pathlib import Path
from typing import Annotated

from fastapi import APIRouter, Query
from starlette.concurrency import run_in_threadpool

from onnxfit.api.context import Context, RequestFolder, Service
from onnxfit.api.parameters import Id
from onnxfit.errors import OnnxfitError
from onnxfit.records import Preview
from onnxfit.store import datasets, inputs

router = APIRouter(prefix="/v1/datasets", tags=["datasets"])

Rows = Annotated[int, Query(ge=0, le=100, description="How many rows to show.")]


@router.get("/{id}/preview")
async def preview_dataset(service: Service, folder: RequestFolder, id: Id, rows: Rows = 10) -> Preview:
    """The first rows as they were understood, and each column's range over all rows."""
    file = await run_in_threadpool(_file_of, service, id)
    try:
        return await service.run_task("preview_dataset", folder, file=file, rows=rows)
    except OnnxfitError:
        await run_in_threadpool(_file_of, service, id)  # if the dataset was deleted meanwhile, that is the cause
        raise


def _file_of(service: Context, id: str) -> Path:
    with service.database.read() as tx:
        datasets.get(tx, id)
        return service.files.path(inputs.hash_of(tx, id))
