import logging
from collections.abc import Callable, Coroutine
from typing import Any

import sqlalchemy as sa
from fastapi import APIRouter, Request, Response
from fastapi.routing import APIRoute
from prometheus_client import generate_latest
from prometheus_client.registry import Collector
from starlette.concurrency import run_in_threadpool

from onnxfit.api.metrics import WithoutDatabase
from onnxfit.errors import first_line

log = logging.getLogger(__name__)

_MEDIA_TYPE = "text/plain; version=0.0.4; charset=utf-8"


class _EvenWithoutDatabase(APIRoute):
    """The failure is caught around the route's dependencies, since checking a key takes the database too."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handler = super().get_route_handler()

        async def answer(request: Request) -> Response:
            try:
                return await handler(request)
            except sa.exc.SQLAlchemyError as error:
                log.error("The database failed: %s", first_line(error))
                metrics = request.app.state.metrics if getattr(request.state, "was_let_in", False) else None
                return await run_in_threadpool(_exposition, WithoutDatabase(metrics))

        return answer


router = APIRouter(tags=["health"], route_class=_EvenWithoutDatabase)


@router.get("/metrics", response_class=Response, responses={200: {"content": {"text/plain": {}}}})
def get_metrics(request: Request) -> Response:
    """The queue, throughput, failures and storage of the whole service, and this process's requests, for Prometheus.

    If the database is down it still answers, with `onnxfit_database_up 0`.
    """
    request.state.was_let_in = True
    return _exposition(request.app.state.metrics)


def _exposition(collector: Collector) -> Response:
    return Response(generate_latest(collector), media_type=_MEDIA_TYPE)
