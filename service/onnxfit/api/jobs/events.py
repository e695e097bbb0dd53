"""A client's stream of a job's events."""

import asyncio
import logging
from collections.abc import AsyncIterator
from typing import Any

import sqlalchemy as sa
from fastapi import Response
from fastapi.sse import KEEPALIVE_COMMENT, EventSourceResponse
from starlette.types import Receive, Scope, Send

from onnxfit.api.context import Context
from onnxfit.api.http.thread_pools import RENDERING, TRANSFERS
from onnxfit.api.jobs.event_rendering import EventCursor, JobUpdate, epochs_after
from onnxfit.errors import InvalidInput, OnnxfitError, first_line
from onnxfit.schemas.resources import UNFINISHED

log = logging.getLogger(__name__)

_KEEPALIVE_SECONDS = 10  # and so the longest that a silent stream goes without a check of its key
_UNBUFFERED = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}

RESPONSES: dict[int | str, dict[str, Any]] = {
    200: {
        "description": "The events `epoch`, `status`, `progress` and `end`. The data of each is a JSON object.",
        "content": {
            "text/event-stream": {
                "schema": {
                    "type": "object",
                    "properties": {
                        "event": {"enum": ["epoch", "status", "progress", "end"]},
                        "data": {"type": "string"},
                        "id": {"type": "string"},
                    },
                    "required": ["event", "data"],
                },
                "example": 'event: epoch\ndata: {"epoch":1,"step":100,"values":{"train/loss":3.1}}\nid: 1000000000\n\n',
            }
        },
    },
    204: {"description": "`Last-Event-ID` is that of the `end` event. This stops an EventSource from reconnecting."},
}


class EventStream(Response):
    """The response that streams a job's events. The job is watched for exactly as long as the response lasts."""

    def __init__(self, service: Context, id: str, last_id: int) -> None:
        super().__init__()
        self._service, self._id, self._last_id = service, id, last_id
        self._cursor = EventCursor(last_id, service.store.scratch.share)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self._service.watcher.watching(self._id):
            answer = await self._begin()
            await answer(scope, receive, send)

    async def _begin(self) -> Response:
        """Read the job before the response starts, while a refusal can still set the HTTP status."""
        cursor = self._cursor
        update = await TRANSFERS.run(self._read)
        is_past_last_epoch = cursor.question.epoch > update.job.progress.epochs
        ends_too_early = cursor.has_ended and update.job.status in UNFINISHED
        if is_past_last_epoch or ends_too_early:
            raise InvalidInput(
                f"Last-Event-ID: job {self._id} has sent no event {self._last_id}. Leave it out to start again."
            )
        if cursor.has_ended:
            return Response(status_code=204)
        return EventSourceResponse(self._while_allowed(self._follow(update)), headers=_UNBUFFERED)

    def _read(self) -> JobUpdate:
        with self._service.database.read() as tx:
            return self._cursor.question.read(tx, self._id)

    async def _while_allowed(self, pieces: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
        """Pass events on, with keep-alives, until the key is revoked, the service stops or something fails.

        It is too late for an error status by then, so the stream just ends. A client that reconnects is told why.
        """
        now = asyncio.get_running_loop().time
        last_sent = now()
        try:
            async for events in pieces:
                await self._service.check_key()
                if events or now() - last_sent >= _KEEPALIVE_SECONDS:
                    yield events or KEEPALIVE_COMMENT  # proxies cut silent connections
                    last_sent = now()
                if self._service.stopping.is_set():
                    return
        except OnnxfitError:
            return
        except (sa.exc.SQLAlchemyError, OSError) as error:
            log.error("An event stream was cut short: %s", first_line(error))

    async def _follow(self, update: JobUpdate | None) -> AsyncIterator[bytes]:
        """Yield the events of each update until the job ends, and empty bytes whenever a wait brings none."""
        cursor = self._cursor
        while True:
            if update is None:
                yield b""
            else:
                if update.epochs is None and update.per_epoch:  # not rendered by the watcher, so render them here
                    async for epochs in RENDERING.iterate(epochs_after(cursor.question.epoch, update.per_epoch)):
                        yield cursor.take_epochs(epochs)
                events = [cursor.take_epochs(epochs) for epochs in update.epochs or []]
                events.append(cursor.take_job(update))
                yield b"".join(events)
            if cursor.has_ended:
                return
            update = await self._service.watcher.ask(self._id, cursor.question, _KEEPALIVE_SECONDS)
