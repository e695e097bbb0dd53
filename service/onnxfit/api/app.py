"""Puts the routes together."""

import threading
from importlib.metadata import version

from fastapi import Depends, FastAPI

from onnxfit.api import problems
from onnxfit.api.context import Context
from onnxfit.api.parameters import check_url
from onnxfit.api.routes import dataset_previews, datasets, health, job_graphs, jobs, model_trials, models, workers
from onnxfit.settings import Settings
from onnxfit.store import Store

_DESCRIPTION = """
Send an ONNX model and data, and get the same model back, retrained.

Upload a model and a dataset, submit a job that names them, wait for it, and download its model.
Or send all of it to `POST /v1/jobs` in one multipart request. Every error is `application/problem+json`.
"""


def create_app(store: Store, settings: Settings, stopping: threading.Event) -> FastAPI:
    """Once `stopping` is set, waiting requests are answered and event streams end, so as not to delay a shutdown."""
    app = FastAPI(
        title="onnxfit",
        version=version("onnxfit"),
        description=_DESCRIPTION,
        dependencies=[Depends(check_url)],
        responses=problems.RESPONSES,
        generate_unique_id_function=lambda route: route.name,
        separate_input_output_schemas=False,
        redoc_url=None,
    )
    app.state.context = Context(store, settings, stopping)
    for module in (models, model_trials, datasets, dataset_previews, jobs, job_graphs, workers, health):
        app.include_router(module.router)
    problems.install(app)
    return app
