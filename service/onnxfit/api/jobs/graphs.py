"""The routes that export what a job computes: its loss, gradient and update graphs, and its traced step."""

from functools import partial
from pathlib import Path
from typing import Annotated, Any

from fastapi import APIRouter, Response
from fastapi import Path as InPath
from pydantic import BaseModel, Field
from starlette.concurrency import run_in_threadpool

from onnxfit.api.context import Context, RequestFolder, Service, scratch_in
from onnxfit.api.http.downloads import task_download
from onnxfit.api.http.parameters import DEFAULT_LIMIT, Cursor, Id, Limit
from onnxfit.api.stored_tasks import files_of_a_job, run_on_fetched
from onnxfit.errors import NotFound, listed
from onnxfit.schemas.resources import Page
from onnxfit.schemas.tasks import ExportGraph
from onnxfit.store.catalog import inputs
from onnxfit.store.jobs import records, workers

router = APIRouter(prefix="/v1/jobs", tags=["jobs"])

_ONNX, _TEXT, _DOT = "application/octet-stream", "text/plain", "text/vnd.graphviz"
_GRAPHS = {
    "loss.onnx": (_ONNX, "The model with its loss, from the model's inputs and the target columns to `loss`."),
    "gradient.onnx": (_ONNX, "The loss, and `<name>_grad` for each trained weight and each float input."),
    "penalty.onnx": (_ONNX, "The penalty on the trained weights, with its gradient."),
    "update.onnx": (_ONNX, "One optimizer update, from weights, gradients, state and rate to weights and state."),
    "step.txt": (_TEXT, "The whole training step, as traced."),
    "step.optimized.txt": (_TEXT, "The compiled step for the CPU: the kernels that it calls, in order."),
    "step.dot": (_DOT, "The traced step as a picture, in Graphviz's language."),
}
_GRAPH_RESPONSE: dict[str, Any] = {
    "description": "The file, of the `media_type` that the list gives.",
    "content": {
        _ONNX: {"schema": {"type": "string", "format": "binary"}},
        _TEXT: {"schema": {"type": "string"}},
        _DOT: {"schema": {"type": "string"}},
    },
}
GraphName = Annotated[
    str, InPath(description="The graph's `name` in the job's list of graphs.", json_schema_extra={"enum": [*_GRAPHS]})
]


class JobGraph(BaseModel):
    """A file that shows what a job computes."""

    name: str = Field(description="The graph's file name.", examples=["gradient.onnx"])
    description: str = Field(description="What the graph computes.")
    media_type: str = Field(description="The file's media type.", examples=[_ONNX])
    url: str = Field(
        description="The path to download it from.", examples=["/v1/jobs/job_4a9e1f6c27d0b853/graphs/gradient.onnx"]
    )


@router.get("/{id}/graphs")
def list_job_graphs(service: Service, id: Id, cursor: Cursor = None, limit: Limit = DEFAULT_LIMIT) -> Page[JobGraph]:
    """List the graphs that can be requested for a job, in a fixed order.

    Whether a graph can be exported is only known once it is requested.
    """
    with service.database.read() as tx:
        records.get(tx, id)
    graphs = [
        JobGraph(name=name, description=description, media_type=media_type, url=f"{router.prefix}/{id}/graphs/{name}")
        for name, (media_type, description) in _GRAPHS.items()
    ]
    start = int(cursor or 0)
    end = start + limit
    return Page(items=graphs[start:end], next_cursor=str(end) if end < len(graphs) else None)


@router.get("/{id}/graphs/{name}", response_class=Response, responses={200: _GRAPH_RESPONSE})
async def get_job_graph(service: Service, folder: RequestFolder, id: Id, name: GraphName) -> Response:
    """Export one of a job's graphs, built now from its spec, model and data. The job may be in any state.

    An ONNX graph is checked in onnxruntime against torch before it is sent. Where a graph cannot be made, a 422
    (`not_exportable`) says why. 409 (`input_deleted`) if something that the job read has been deleted.
    """
    if name not in _GRAPHS:
        raise NotFound(f"A job has no graph {name[:100]!r}. It has {listed(_GRAPHS)}.")
    threads = await run_in_threadpool(_threads_of_a_job, service)
    path = await run_on_fetched(service, partial(_export_task, service, id, name, threads, folder))
    return task_download(path, _GRAPHS[name][0])


def _export_task(service: Context, job_id: str, name: str, threads: int, folder: Path) -> ExportGraph:
    with service.database.read() as tx:
        spec = records.get(tx, job_id).spec
        stored = files_of_a_job(tx, job_id, spec.references(), "graphs") | inputs.companions_of(tx, spec.model_id)
    files = service.files.paths(stored, folder)
    settings = service.settings
    return ExportGraph(name, spec, files, threads, settings.cache_folder, int(settings.cache_size), scratch_in(folder))


def _threads_of_a_job(service: Context) -> int:
    """Return the thread count that a job would get, which is part of a compiled step's cache key."""
    with service.database.read() as tx:
        live = workers.page(tx, None, 1).items
    if live:
        return live[0].threads
    return service.settings.threads or 1
