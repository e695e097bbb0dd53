"""Responses that send a file: a stored one, or one that a task wrote."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

from fastapi.responses import FileResponse, StreamingResponse
from starlette.types import Message, Receive, Scope, Send

from onnxfit.api.http.problems import problem
from onnxfit.api.http.thread_pools import TRANSFERS

BYTES_AT_ONCE = 2**18  # what a client that stalls holds in memory, about twice over
# Plots and tasks' files hold names from users, so these headers forbid a browser to run anything in them.
INERT = {"Content-Security-Policy": "default-src 'none'; script-src 'none'", "X-Content-Type-Options": "nosniff"}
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
COMPANION_RESPONSES: dict[int | str, dict[str, Any]] = {
    200: {
        "description": "The file as it was uploaded: JSON, or the text of a chat template.",
        "content": {"application/json": {"schema": {}}, "text/plain": {"schema": {"type": "string"}}},
    }
}


def task_download(path: Path, media_type: str) -> StreamingResponse:
    """Stream a file from the request's folder. It is opened now, since that folder goes before the response is sent."""
    headers = INERT | {"Content-Length": str(path.stat().st_size)}
    return StreamingResponse(TRANSFERS.iterate(_blocks(path.open("rb"))), headers=headers, media_type=media_type)


def _blocks(file: BinaryIO) -> Iterator[bytes]:
    with file:
        while block := file.read(BYTES_AT_ONCE):
            yield block


class FileDownload(FileResponse):
    """A `FileResponse` that refuses a bad `Range` with a problem document, and that shares the transfer threads.

    Starlette refuses a bad `Range` in plain text, past the error handlers. It also reads in the framework's threads,
    between one send and the next. For that time this holds a slot of `TRANSFERS`, so that all downloads together take
    only a few threads.
    """

    chunk_size = BYTES_AT_ONCE

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refused = False

        async def send_or_refuse(message: Message) -> None:
            nonlocal refused
            if message["type"] == "http.response.start" and message["status"] >= 400:
                refused = True
                size = self.headers["content-length"]
                detail = f"The Range header does not fit this file of {size} bytes."
                refusal = problem(message["status"], "invalid_range", detail, {"Content-Range": f"bytes */{size}"})
                await refusal(scope, receive, send)
            elif not refused:
                await send(message)

        async def send_between_reads(message: Message) -> None:
            TRANSFERS.slots.release_on_behalf_of(self)
            await send_or_refuse(message)
            await TRANSFERS.slots.acquire_on_behalf_of(self)

        await TRANSFERS.slots.acquire_on_behalf_of(self)
        try:
            await super().__call__(scope, receive, send_between_reads)
        finally:
            if self in TRANSFERS.slots.statistics().borrowers:
                TRANSFERS.slots.release_on_behalf_of(self)
