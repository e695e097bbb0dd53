"""The routes about the service itself: the caller's project, the workers, metrics and health."""

import logging
from collections.abc import Callable, Coroutine
from typing import Any, Literal

import sqlalchemy as sa
from fastapi import APIRouter, Request, Response
from fastapi.routing import APIRoute
from prometheus_client import generate_latest
from prometheus_client.registry import Collector
from pydantic import BaseModel, Field
from starlette.concurrency import run_in_threadpool

from onnxfit.api.context import Service
from onnxfit.api.http.parameters import DEFAULT_LIMIT, Cursor, Limit
from onnxfit.api.metrics import WithoutDatabase
from onnxfit.errors import first_line
from onnxfit.processes import require_processes
from onnxfit.schemas.resources import Page, Worker
from onnxfit.store.jobs import workers

project_router = APIRouter(prefix="/v1/project", tags=["projects"])


class Project(BaseModel):
    """The project that a key gives access to."""

    name: str = Field(description="The project's name.", examples=["vision"])


@project_router.get("")
async def get_project(service: Service) -> Project:
    """Get the project that this request works in: its key's, or `default` without a key."""
    assert service.database.project is not None
    return Project(name=service.database.project)


workers_router = APIRouter(prefix="/v1/workers", tags=["workers"])


@workers_router.get("")
def list_workers(service: Service, cursor: Cursor = None, limit: Limit = DEFAULT_LIMIT) -> Page[Worker]:
    """List the live workers with their devices, newest first."""
    with service.database.read() as tx:
        return workers.page(tx, cursor, limit)


log = logging.getLogger(__name__)

_MEDIA_TYPE = "text/plain; version=0.0.4; charset=utf-8"


class _EvenWithoutDatabase(APIRoute):
    """A route that still answers with metrics when the database is down.

    The failure is caught around the route's dependencies, since checking a key needs the database too.
    """

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handler = super().get_route_handler()

        async def answer(request: Request) -> Response:
            try:
                return await handler(request)
            except sa.exc.SQLAlchemyError as error:
                log.error("The database failed: %s", first_line(error))
                is_authenticated = getattr(request.state, "is_authenticated", False)
                metrics = request.app.state.metrics if is_authenticated else None
                return await run_in_threadpool(_exposition, WithoutDatabase(metrics))

        return answer


metrics_router = APIRouter(tags=["health"], route_class=_EvenWithoutDatabase)


@metrics_router.get("/metrics", response_class=Response, responses={200: {"content": {"text/plain": {}}}})
def get_metrics(request: Request) -> Response:
    """Get Prometheus metrics: the service's queue, throughput, failures and storage, and this process's requests.

    If the database is down it still answers, with `onnxfit_database_up 0`.
    """
    request.state.is_authenticated = True
    return _exposition(request.app.state.metrics)


def _exposition(collector: Collector) -> Response:
    return Response(generate_latest(collector), media_type=_MEDIA_TYPE)


health_router = APIRouter(tags=["health"])


class Health(BaseModel):
    """The response to a health check that has passed."""

    status: Literal["ok"] = Field(description="Always `ok`, since a check that fails answers with an error.")


@health_router.get("/healthz")
async def check_alive() -> Health:
    """Check that the process answers, as a liveness probe."""
    return Health(status="ok")


@health_router.get("/readyz")
def check_ready(request: Request) -> Health:
    """Check that the database and the storage can be used, and that tasks can start. If not, a 5xx says which."""
    request.app.state.context.store.check()
    require_processes()
    return Health(status="ok")
