from fastapi import APIRouter

from onnxfit.api.context import Service
from onnxfit.api.http.parameters import DEFAULT_LIMIT, Cursor, Limit
from onnxfit.schemas.resources import Page, Worker
from onnxfit.store.jobs import workers

router = APIRouter(prefix="/v1/workers", tags=["workers"])


@router.get("")
def list_workers(service: Service, cursor: Cursor = None, limit: Limit = DEFAULT_LIMIT) -> Page[Worker]:
    """The live workers with their devices, newest first."""
    with service.database.read() as tx:
        return workers.page(tx, cursor, limit)
