"""A stored model's graph, to read or to look at."""

from typing import Annotated, Literal

from fastapi import APIRouter, Query, Response

from onnxfit.api.context import RequestFolder, Service, scratch_in
from onnxfit.api.http.downloads import task_download
from onnxfit.api.http.parameters import Id
from onnxfit.api.stored_tasks import run_on_stored
from onnxfit.schemas.tasks import DrawModel
from onnxfit.store.catalog import models

router = APIRouter(prefix="/v1/models", tags=["models"])

GraphFormat = Annotated[
    Literal["text", "dot", "svg"], Query(description="A listing to read, Graphviz's language, or a drawing.")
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
    """The model's graph with its subgraphs and functions, and with inferred shapes, but without the weights' values.

    SVG is refused past 10,000 boxes. Text and DOT have no limit.
    """
    drawn = await run_on_stored(
        service, models.get, id, folder, lambda file: DrawModel(file, format, scratch_in(folder))
    )
    return task_download(drawn, _MEDIA_TYPES[format])
