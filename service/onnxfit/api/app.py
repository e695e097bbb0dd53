"""Builds the FastAPI application from the routers and the middleware."""

import threading
from importlib.metadata import version

from fastapi import Depends, FastAPI
from starlette.types import ASGIApp

from onnxfit.api import dashboard, datasets, galleries, models, operations
from onnxfit.api.access import OnlyThisMachine, needs_keys
from onnxfit.api.context import Context, authenticate, note_project
from onnxfit.api.http import problems
from onnxfit.api.http.deadlines import Deadlines
from onnxfit.api.http.parameters import check_url
from onnxfit.api.http.request_log import RequestLog
from onnxfit.api.jobs import checks, graphs, logs, routes
from onnxfit.api.metrics import Metrics
from onnxfit.settings import Settings
from onnxfit.store import Store

_DESCRIPTION = """
Send an ONNX model and data, and get the same model back, retrained.

Upload a model and a dataset, submit a job that names them, wait for it, and download its model.
Or send all of it to `POST /v1/jobs` in one multipart request. Every error is `application/problem+json`.
"""

# A request is matched against these in order. The health checks are not among them, since they need no key.
_AUTHENTICATED_ROUTERS = (
    models.router,
    datasets.router,
    routes.router,
    graphs.router,
    logs.router,
    galleries.router,
    checks.evaluations_router,
    checks.plans_router,
    operations.project_router,
    operations.workers_router,
    operations.metrics_router,
)


# The requests on a job's way.
_FIRST_REQUESTS = (
    ("POST", "/v1/models"),
    ("POST", "/v1/datasets"),
    ("POST", "/v1/jobs"),
    ("GET", "/v1/jobs/id"),
    ("GET", "/v1/jobs/id/model"),
)


class _App(FastAPI):
    def build_middleware_stack(self) -> ASGIApp:
        # `add_middleware` would put these inside the middleware that handles unexpected exceptions.
        app = Deadlines(super().build_middleware_stack(), self.state.running, self.state.context.settings.stall_seconds)
        return RequestLog(app, self.state.metrics.requests)


def create_app(store: Store, settings: Settings, stopping: threading.Event) -> FastAPI:
    """Build the API on a store.

    Once `stopping` is set, waiting requests are answered and event streams end, so as not to delay a shutdown. The
    server cuts off the other requests, which it finds in `state.running`.
    """
    app = _App(
        title="onnxfit",
        version=version("onnxfit"),
        description=_DESCRIPTION,
        responses=problems.RESPONSES,
        generate_unique_id_function=lambda route: route.name,
        separate_input_output_schemas=False,
        docs_url=None,  # the framework's page needs a CDN
        redoc_url=None,
        # Variables meant for another program could have it export each request, and errors that quote an upload.
        telemetry={"auto_configure": False, "tracing": False, "metrics": False, "logs": False},
    )
    app.state.context = Context(store, settings, stopping)
    app.state.metrics = Metrics(store)
    app.state.running = set()
    dependencies = [Depends(authenticate), Depends(note_project), Depends(check_url)]
    for router in _AUTHENTICATED_ROUTERS:
        app.include_router(router, dependencies=dependencies)
    app.include_router(operations.health_router, dependencies=[Depends(check_url)])
    dashboard.install(app)
    if not needs_keys(settings):
        app.add_middleware(OnlyThisMachine)
    problems.install(app)
    return app


def prepare_routes(app: FastAPI) -> None:
    """Have the framework set up the routes that a job needs. It does that when a request first matches one."""
    for method, path in _FIRST_REQUESTS:
        for route in app.routes:
            route.matches({"type": "http", "method": method, "path": path, "headers": []})
