from typing import Literal

from fastapi import APIRouter, Request
from pydantic import BaseModel

from onnxfit.processes import require_processes

router = APIRouter(tags=["health"])


class Health(BaseModel):
    status: Literal["ok"]


@router.get("/healthz")
async def check_alive() -> Health:
    """Whether the process answers."""
    return Health(status="ok")


@router.get("/readyz")
def check_ready(request: Request) -> Health:
    """Whether the database and the storage can be used, and tasks can start. If not, a 5xx says which."""
    request.app.state.context.store.check()
    require_processes()
    return Health(status="ok")
