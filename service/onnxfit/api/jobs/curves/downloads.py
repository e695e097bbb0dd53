"""The response to a request for curves, in each format."""

from collections.abc import Iterator
from typing import Any

from fastapi.responses import Response, StreamingResponse
from pydantic_core import to_json

from onnxfit.api.http.downloads import BYTES_AT_ONCE, INERT
from onnxfit.api.http.thread_pools import RENDERING
from onnxfit.api.jobs.curves.plot import curves_svg
from onnxfit.api.jobs.curves.table import curves_csv
from onnxfit.store.jobs.packing import Chunked

CURVES_RESPONSES: dict[int | str, dict[str, Any]] = {
    200: {
        "description": "The curves, in the format that was asked for.",
        "content": {
            "text/csv": {"schema": {"type": "string"}, "example": "epoch,step,train/loss\r\n1,100,3.1\r\n"},
            "image/svg+xml": {"schema": {"type": "string"}},
        },
    }
}


def curves_download(curves: Chunked) -> StreamingResponse:
    """Stream the curves as JSON, in the shape of `Curves`."""
    return StreamingResponse(RENDERING.iterate(_gathered(curves_json(curves))), media_type="application/json")


def curves_csv_download(job_id: str, curves: Chunked, per: str) -> StreamingResponse:
    headers = INERT | {"Content-Disposition": f'attachment; filename="{job_id}-per-{per}.csv"'}
    return StreamingResponse(RENDERING.iterate(curves_csv(curves)), headers=headers, media_type="text/csv")


def curves_svg_download(title: str, curves: Chunked, per: str) -> Response:
    return Response(curves_svg(title, curves, per), headers=INERT, media_type="image/svg+xml")


def curves_json(curves: Chunked) -> Iterator[bytes]:
    """Write the JSON of `Curves` piece by piece, so that no curve is in memory whole."""
    yield b'{"curves":{'
    for index, (name, chunks) in enumerate(curves.items()):
        yield (b"," if index else b"") + to_json(name)
        for column, opening in (("epoch", b':{"epoch":['), ("step", b'],"step":['), ("value", b'],"value":[')):
            yield opening
            for number, points in enumerate(chunks):
                yield (b"," if number else b"") + to_json(points[column].tolist(), inf_nan_mode="null")[1:-1]
        yield b"]}"
    yield b"}}"


def _gathered(pieces: Iterator[bytes]) -> Iterator[bytes]:
    """Join small pieces, since each piece of a response costs a trip to a thread."""
    gathered = bytearray()
    for piece in pieces:
        gathered += piece
        if len(gathered) >= BYTES_AT_ONCE:
            yield bytes(gathered)
            gathered.clear()
    yield bytes(gathered)
