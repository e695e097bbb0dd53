"""Answers that are too large to build in memory: model files, curves, and what tasks write."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

from fastapi.responses import FileResponse, Response, StreamingResponse
from pydantic import BaseModel, Field
from pydantic_core import to_json
from starlette.types import Message, Receive, Scope, Send

from onnxfit.api.context import Context
from onnxfit.api.curve_plot import curves_svg
from onnxfit.api.curve_table import curves_csv
from onnxfit.api.problems import problem
from onnxfit.store.packing import Chunked
from onnxfit.store.resources import Model

_BYTES_AT_ONCE = 2**20
# Plots and what tasks write hold names from users, and a browser must never run them.
_INERT = {"Content-Security-Policy": "default-src 'none'; script-src 'none'", "X-Content-Type-Options": "nosniff"}
_BINARY = {"schema": {"type": "string", "format": "binary"}}
MODEL_RESPONSES: dict[int | str, dict[str, Any]] = {
    200: {
        "description": "The ONNX file, weights included. Above 2 GB, a zip of the model and its data file.",
        "content": {"application/octet-stream": _BINARY, "application/zip": _BINARY},
    }
}
TOKENIZER_RESPONSES: dict[int | str, dict[str, Any]] = {
    200: {"description": "The `tokenizer.json`.", "content": {"application/json": {"schema": {"type": "object"}}}}
}
CURVES_RESPONSES: dict[int | str, dict[str, Any]] = {
    200: {
        "description": "The curves, in the format that was asked for.",
        "content": {
            "text/csv": {"schema": {"type": "string"}, "example": "epoch,step,train/loss\r\n1,100,3.1\r\n"},
            "image/svg+xml": {"schema": {"type": "string"}},
        },
    }
}


class Curve(BaseModel):
    """Three lists of equal length, in step order."""

    epoch: list[int]
    step: list[int]
    value: list[float | None] = Field(description="Null where it was not finite.")


class Curves(BaseModel):
    curves: dict[str, Curve] = Field(
        description="By name: `train/loss`, `train/loss/<name>`, `train/penalty/l1`, `train/penalty/l2`, "
        "`validation/loss`, `validation/<metric>` and `learning_rate`, where the job has them.",
        examples=[{"train/loss": {"epoch": [1, 2], "step": [100, 200], "value": [3.1, 0.9]}}],
    )


def model_download(service: Context, model: Model) -> FileResponse:
    stem = re.sub(r"[^\w .-]", "_", model.name.removesuffix(".onnx")).lstrip(".") or "model"
    return _FileDownload(
        service.files.path(model.sha256),
        media_type="application/zip" if model.zipped else "application/octet-stream",
        filename=f"{stem}.zip" if model.zipped else f"{stem}.onnx",
        headers={"ETag": f'"{model.sha256}"'},
        stat_result=service.files.path(model.sha256).stat(),
    )


def tokenizer_download(service: Context, sha256: str) -> FileResponse:
    path, headers = service.files.path(sha256), _INERT | {"ETag": f'"{sha256}"'}
    return _FileDownload(
        path, media_type="application/json", filename="tokenizer.json", headers=headers, stat_result=path.stat()
    )


def task_download(path: Path, media_type: str) -> StreamingResponse:
    """A file in the request's folder. It is opened now, since that folder goes before the answer is sent."""
    headers = _INERT | {"Content-Length": str(path.stat().st_size)}
    return StreamingResponse(_blocks(path.open("rb")), headers=headers, media_type=media_type)


def _blocks(file: BinaryIO) -> Iterator[bytes]:
    with file:
        while block := file.read(_BYTES_AT_ONCE):
            yield block


def curves_download(curves: Chunked) -> StreamingResponse:
    """The JSON of `Curves`."""
    return StreamingResponse(_gathered(curves_json(curves)), media_type="application/json")


def curves_csv_download(job_id: str, curves: Chunked, per: str) -> StreamingResponse:
    headers = _INERT | {"Content-Disposition": f'attachment; filename="{job_id}-per-{per}.csv"'}
    return StreamingResponse(curves_csv(curves), headers=headers, media_type="text/csv")


def curves_svg_download(title: str, curves: Chunked, per: str) -> Response:
    return Response(curves_svg(title, curves, per), headers=_INERT, media_type="image/svg+xml")


def curves_json(curves: Chunked) -> Iterator[bytes]:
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
    """Each piece of an answer costs a trip to a thread, so small ones are joined."""
    gathered = bytearray()
    for piece in pieces:
        gathered += piece
        if len(gathered) >= _BYTES_AT_ONCE:
            yield bytes(gathered)
            gathered.clear()
    yield bytes(gathered)


class _FileDownload(FileResponse):
    """Starlette refuses a bad `Range` in plain text, past the error handlers. This sends a problem instead."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refused = False

        async def send_or_refuse(message: Message) -> None:
            nonlocal refused
            if message["type"] == "http.response.start" and message["status"] >= 400:
                refused, size = True, self.headers["content-length"]
                detail = f"The Range header does not fit this file of {size} bytes."
                refusal = problem(message["status"], "invalid_range", detail, {"Content-Range": f"bytes */{size}"})
                await refusal(scope, receive, send)
            elif not refused:
                await send(message)

        await super().__call__(scope, receive, send_or_refuse)
