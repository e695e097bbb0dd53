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
_MOST_LETTERS = 500


class RequestLog:
    """It goes outside all other middleware, so that it also sees the answer to an unexpected exception."""

    def __init__(self, app: ASGIApp, metrics: RequestMetrics) -> None:
        self._app = app
        self._metrics = metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        id = _request_id(scope)
        answer, failure = _Answer(send, id), None
        with logs.concerning(request_id=id.decode()):
            _note_job(scope["path"])
            try:
                await self._app(scope, receive, answer.send)
            except Exception as error:
                failure = error  # it has been answered, or the server closes the connection when this returns
            finally:
                self._metrics.count(scope, answer.status, answer.seconds)
                _log(scope, answer, failure)


class _Answer:
    def __init__(self, send: Send, id: bytes) -> None:
        self._send = send
        self._id = id
        self._asked_at = time.perf_counter()
        self._answered_at: float | None = None
        self.status = 500  # as the server answers where the application does not
        self.error_body = b""

    @property
    def seconds(self) -> float:
        """Until the headers, since a download or a stream lasts as long as its reader likes."""
        return (self._answered_at or time.perf_counter()) - self._asked_at

    async def send(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            self.status, self._answered_at = message["status"], time.perf_counter()
            message = {**message, "headers": [*message.get("headers", ()), (_HEADER, self._id)]}
            if self.status == 202:
                _note_job(dict(message["headers"]).get(b"location", b"").decode("latin-1"))
        elif self.status >= 400:
            self.error_body = self.error_body or message.get("body", b"")
        await self._send(message)


def _request_id(scope: Scope) -> bytes:
    for name, value in scope["headers"]:
        if name == _HEADER and _WELL_FORMED.fullmatch(value):
            return value
    return f"req_{secrets.token_hex(8)}".encode()


def _note_job(path: str) -> None:
    if found := _JOB_IN_PATH.match(path):
        logs.note(job_id=found[1])


def _log(scope: Scope, answer: _Answer, failure: Exception | None) -> None:
    method, status = scope["method"], answer.status
    if failure or status >= 500:
        level = logging.ERROR
    elif status >= 400:
        level = logging.WARNING
    else:
        level = logging.DEBUG if method in _READS else logging.INFO
    if not log.isEnabledFor(level):
        return
    path, client = scope["path"][:_MOST_LETTERS], scope.get("client")
    fields: dict[str, Any] = {"method": method[:20], "path": path, "status": status}
    fields |= {"seconds": round(answer.seconds, 4), "client": client[0] if client else None}
    message = f"{fields['method']} {path!r}: {status} in {answer.seconds * 1000:.0f} ms"
    with suppress(ValueError, KeyError):  # no problem document
        problem = json.loads(answer.error_body)
        fields["code"] = problem["code"]
        message += f", {problem['code']}: {problem['detail'][:_MOST_LETTERS]}"
    log.log(level, "%s", message, extra=fields, exc_info=failure)
