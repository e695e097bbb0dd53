"""Turns every failure into a problem document (RFC 9457)."""

import logging
from collections.abc import Mapping
from http import HTTPStatus
from typing import Any

import sqlalchemy as sa
from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel, Field
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from onnxfit.errors import InvalidInput, OnnxfitError, Unauthorized, Unavailable, first_line
from onnxfit.store.db.outages import outage_of

log = logging.getLogger(__name__)

MEDIA_TYPE = "application/problem+json"
_RETRY_AFTER_SECONDS = {HTTPStatus.SERVICE_UNAVAILABLE: 5, HTTPStatus.INSUFFICIENT_STORAGE: 60}


class Problem(BaseModel):
    """The body of every error response (RFC 9457)."""

    status: int = Field(description="The HTTP status code.", examples=[422])
    title: str = Field(description="The standard phrase for that status.", examples=["Unprocessable Entity"])
    detail: str = Field(
        description="A message that names the thing at fault, and what to do about it.",
        examples=["epoch: no such field; did you mean 'epochs'?"],
    )
    code: str = Field(description="A stable code for the cause, for programs to match on.", examples=["invalid_spec"])


RESPONSES: dict[int | str, dict[str, Any]] = {
    "default": {"description": "An error.", "content": {MEDIA_TYPE: {"schema": Problem.model_json_schema()}}}
}


def install(app: FastAPI) -> None:
    """Register the exception handlers."""
    app.exception_handler(OnnxfitError)(_onnxfit_error)
    app.exception_handler(RequestValidationError)(_bad_parameter)
    app.exception_handler(HTTPException)(_from_the_framework)
    app.exception_handler(ClientDisconnect)(_client_left)
    app.exception_handler(sa.exc.DBAPIError)(_database_down)
    app.exception_handler(sa.exc.TimeoutError)(_database_down)
    app.exception_handler(OSError)(_storage_down)
    app.exception_handler(Exception)(_unexpected)


def problem(status: int, code: str, detail: str, headers: Mapping[str, str] | None = None) -> Response:
    """Make an error response. An outage's has a `Retry-After` header."""
    encodable = detail.encode(errors="backslashreplace").decode()
    document = Problem(status=status, title=HTTPStatus(status).phrase, detail=encodable, code=code)
    if seconds := _RETRY_AFTER_SECONDS.get(HTTPStatus(status)):
        headers = {"Retry-After": str(seconds), **(headers or {})}
    return Response(document.model_dump_json(), status, headers, MEDIA_TYPE)


def problem_for(error: OnnxfitError) -> Response:
    headers = {"WWW-Authenticate": "Bearer"} if isinstance(error, Unauthorized) else None
    return problem(error.status, error.code, error.detail, headers)


async def _onnxfit_error(_: Request, error: OnnxfitError) -> Response:
    return problem_for(error)


async def _bad_parameter(_: Request, error: RequestValidationError) -> Response:
    detail = "; ".join(f"{fault['loc'][-1]}: {fault['msg']}" for fault in error.errors())
    return problem(InvalidInput.status, InvalidInput.code, detail)


async def _from_the_framework(request: Request, error: HTTPException) -> Response:
    path = request.scope["path"][:200]
    details = {
        404: f"There is no route {path!r}. /openapi.json lists those that exist.",
        405: f"{path!r} does not take {request.method}. /openapi.json lists the methods of each route.",
    }
    status = HTTPStatus(error.status_code)
    return problem(status, status.name.lower(), details.get(status, error.detail), error.headers)


async def _client_left(_: Request, __: ClientDisconnect) -> Response:
    return problem(400, "incomplete_body", "The connection closed before the body was complete.")


async def _database_down(request: Request, error: sa.exc.SQLAlchemyError) -> Response:
    outage = outage_of(error)
    log.error("The database failed: %s", first_line(error), exc_info=None if outage else error)
    if outage:
        return problem_for(outage)
    return await _unexpected(request, error)


async def _storage_down(_: Request, error: OSError) -> Response:
    log.error("The storage failed", exc_info=error)
    if outage := outage_of(error):
        return problem_for(outage)
    return problem(Unavailable.status, Unavailable.code, f"The storage is not available: {error.strerror}.")


async def _unexpected(_: Request, __: Exception) -> Response:
    return problem(OnnxfitError.status, OnnxfitError.code, "onnxfit failed unexpectedly. Its log has the details.")
