"""A request's body that is a spec and nothing else."""

from pathlib import Path
from typing import Any

from fastapi import Request
from starlette.concurrency import run_in_threadpool

from onnxfit.api import uploads
from onnxfit.spec.reading import MAX_SPEC_BYTES, Spec, read_spec


async def receive(request: Request, folder: Path, kind: type[Spec]) -> Spec:
    body = await uploads.receive_raw(request, folder, MAX_SPEC_BYTES, "that of any spec")
    return await run_in_threadpool(lambda: read_spec(kind, body.read_bytes()))


def content(kind: type[Spec]) -> dict[str, Any]:
    """In OpenAPI's terms. Some route must answer with a `kind`, or the schema has nothing of that name."""
    return {"application/json": {"schema": {"$ref": f"#/components/schemas/{kind.__name__}"}}}


def documented(kind: type[Spec]) -> dict[str, Any]:
    """The OpenAPI of a route that calls `receive`."""
    return {"requestBody": {"required": True, "content": content(kind)}}
