"""Gives each request an id, and logs and counts how it went."""

import json
import logging
import re
import secrets
import time
from contextlib import suppress
from typing import Any

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from onnxfit import logs
from onnxfit.api.metrics import RequestMetrics

log = logging.getLogger(__name__)

_HEADER = b"x-request-id"
_WELL_FORMED = re.compile(rb"[A-Za-z0-9._:=+/-]{1,128}")
_JOB_IN_PATH = re.compile(r"/v1/jobs/(job_[0-9a-f]{16})(?:/|$)")
_READS = ("GET", "HEAD", "OPTIONS")
_MOST_CHARACTERS = 500


class RequestLog:
    """Middleware that logs and counts each request.

    It goes outside all other middleware, so that it also sees the response to an unexpected exception.
    """

    def __init__(self, app: ASGIApp, metrics: RequestMetrics) -> None:
        self._app = app
        self._metrics = metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        id = _request_id(scope)
        response = _ResponseRecorder(send, id)
        failure = None
        with logs.concerning(request_id=id.decode()):
            _note_job(scope["path"])
            try:
                await self._app(scope, receive, response.send)
            except Exception as error:
                failure = error  # it has been answered, or the server closes the connection when this returns
            finally:
                self._metrics.count(scope, response.status, response.seconds)
                _log(scope, response, failure)


class _ResponseRecorder:
    """Wraps `send`, to add the request's id to the response and to record its status, timing and error."""

    def __init__(self, send: Send, id: bytes) -> None:
        self._send = send
        self._id = id
        self._received_at = time.perf_counter()
        self._answered_at: float | None = None
        self.status = 500  # as the server answers where the application does not
        self.error_body = b""

    @property
    def seconds(self) -> float:
        """The time until the response's headers, since a download or a stream lasts as long as its reader likes."""
        return (self._answered_at or time.perf_counter()) - self._received_at

    async def send(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            self.status = message["status"]
            self._answered_at = time.perf_counter()
            message = {**message, "headers": [*message.get("headers", ()), (_HEADER, self._id)]}
            if self.status == 202:
                _note_job(dict(message["headers"]).get(b"location", b"").decode("latin-1"))
        elif self.status >= 400:
            self.error_body = self.error_body or message.get("body", b"")
        await self._send(message)


def _request_id(scope: Scope) -> bytes:
    """Return the client's `X-Request-ID` if it is well formed, and otherwise a new id."""
    for name, value in scope["headers"]:
        if name == _HEADER and _WELL_FORMED.fullmatch(value):
            return value
    return f"req_{secrets.token_hex(8)}".encode()


def _note_job(path: str) -> None:
    if match := _JOB_IN_PATH.match(path):
        logs.note(job_id=match[1])


def _log(scope: Scope, response: _ResponseRecorder, failure: Exception | None) -> None:
    method, status = scope["method"], response.status
    if failure or status >= 500:
        level = logging.ERROR
    elif status >= 400:
        level = logging.WARNING
    elif method in _READS:
        level = logging.DEBUG
    else:
        level = logging.INFO
    if not log.isEnabledFor(level):
        return
    path = scope["path"][:_MOST_CHARACTERS]
    client = scope.get("client")
    fields: dict[str, Any] = {"method": method[:20], "path": path, "status": status}
    fields |= {"seconds": round(response.seconds, 4), "client": client[0] if client else None}
    message = f"{fields['method']} {path!r}: {status} in {response.seconds * 1000:.0f} ms"
    with suppress(ValueError, KeyError):  # no problem document
        problem = json.loads(response.error_body)
        fields["code"] = problem["code"]
        message += f", {problem['code']}: {problem['detail'][:_MOST_CHARACTERS]}"
    log.log(level, "%s", message, extra=fields, exc_info=failure)
