"""A job as server-sent events, derived from its stored curves and progress.

No event is stored. An id is `epoch * 10**9 + count`: the last epoch that the client has been told, and how many events
it has had since. So any process can resume a stream, and a retry that repeats epochs cannot repeat their events.
"""

import asyncio
import logging
from collections.abc import AsyncIterator, Iterator
from typing import Any

import sqlalchemy as sa
from fastapi import Response
from fastapi.sse import KEEPALIVE_COMMENT, EventSourceResponse, format_sse_event
from pydantic_core import to_json
from starlette.concurrency import iterate_in_threadpool, run_in_threadpool

from onnxfit.api.context import Context
from onnxfit.api.curve_table import blocks_of
from onnxfit.api.waiting import pause
from onnxfit.errors import InvalidInput, NotFound, first_line
from onnxfit.records import Progress
from onnxfit.store import curves, jobs
from onnxfit.store.packing import Chunked
from onnxfit.store.resources import UNFINISHED, Job

log = logging.getLogger(__name__)

_IDS_PER_EPOCH = 10**9
_END_COUNT = _IDS_PER_EPOCH - 1
_POLL_SECONDS = 0.25
_KEEPALIVE_SECONDS = 15
_UNBUFFERED = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}

RESPONSES: dict[int | str, dict[str, Any]] = {
    200: {
        "description": "The events `epoch`, `status`, `progress` and `end`. The data of each is a JSON object.",
        "content": {
            "text/event-stream": {
                "schema": {"type": "string"},
                "example": 'event: epoch\ndata: {"epoch":1,"step":100,"values":{"train/loss":3.1}}\nid: 1000000000\n\n',
            }
        },
    },
    204: {"description": "`Last-Event-ID` is that of the `end` event. This stops an EventSource from reconnecting."},
}


class Narrator:
    """Remembers what one client has been told, and tells it the rest."""

    def __init__(self, last_id: int) -> None:
        self.epoch, self._count = divmod(last_id, _IDS_PER_EPOCH)
        self.after_step: int | None = None  # where that epoch ended, once known; it spares reading older points
        self._status: tuple[str, int] | None = None
        self._progress: Progress | None = None

    @property
    def has_ended(self) -> bool:
        return self._count == _END_COUNT

    def news(self, job: Job, per_epoch: Chunked) -> Iterator[bytes]:
        """`per_epoch` must have been read after `job`, so that an ended job's curves are whole."""
        for epochs, steps, columns in blocks_of(per_epoch):
            self.after_step = int(steps[-1])
            if epochs[-1] <= self.epoch:
                continue
            rows: list[dict[str, float]] = [{} for _ in steps]
            for name, (places, numbers) in columns.items():
                for place, number in zip(places.tolist(), numbers.tolist(), strict=True):
                    rows[place][name] = number
            told = []
            for epoch, step, values in zip(epochs.tolist(), steps.tolist(), rows, strict=True):
                if epoch > self.epoch:
                    self.epoch, self._count = epoch, 0
                    told.append(self._event("epoch", {"epoch": epoch, "step": step, "values": values}))
            yield b"".join(told)
        position = {"epoch": job.progress.epoch, "step": job.progress.step}
        if job.status not in UNFINISHED:
            self._count = _END_COUNT
            yield self._event("end", position | {"job": job})
            return
        if self._status != (job.status, job.attempt):
            self._status = job.status, job.attempt
            yield self._next_event("status", position | {"status": job.status, "attempt": job.attempt})
        if self._progress != job.progress:
            self._progress = job.progress
            yield self._next_event("progress", job.progress.model_dump())

    def _next_event(self, name: str, data: dict[str, Any]) -> bytes:
        self._count = min(self._count + 1, _END_COUNT - 1)
        return self._event(name, data)

    def _event(self, name: str, data: dict[str, Any]) -> bytes:
        id = self.epoch * _IDS_PER_EPOCH + self._count
        return format_sse_event(event=name, id=str(id), data_str=to_json(data, inf_nan_mode="null").decode())


async def event_stream(service: Context, id: str, last_id: int) -> Response:
    """The first read comes before the answer begins, while a refusal can still have its status."""
    narrator = Narrator(last_id)
    job, per_epoch = await run_in_threadpool(_read, service, id, None)
    if narrator.epoch > job.progress.epochs or (narrator.has_ended and job.status in UNFINISHED):
        raise InvalidInput(f"Last-Event-ID: job {id} has sent no event {last_id}. Leave it out to start again.")
    if narrator.has_ended:
        return Response(status_code=204)
    return EventSourceResponse(_follow(service, narrator, job, per_epoch), headers=_UNBUFFERED)


async def _follow(service: Context, narrator: Narrator, job: Job, per_epoch: Chunked) -> AsyncIterator[bytes]:
    now = asyncio.get_running_loop().time
    last_sent = now()
    while True:
        async for events in iterate_in_threadpool(narrator.news(job, per_epoch)):
            yield events
            last_sent = now()
            if service.stopping.is_set():
                return
        if narrator.has_ended or service.stopping.is_set():
            return
        if now() - last_sent > _KEEPALIVE_SECONDS:
            yield KEEPALIVE_COMMENT  # proxies cut silent connections
            last_sent = now()
        await pause(service, job.id, _POLL_SECONDS)
        # Too late for an error's status. A client that reconnects is told what is wrong.
        try:
            job, per_epoch = await run_in_threadpool(_read, service, job.id, narrator.after_step)
        except NotFound:
            return
        except (sa.exc.OperationalError, sa.exc.TimeoutError) as error:
            log.error("The database failed: %s", first_line(error))
            return


def _read(service: Context, id: str, after_step: int | None) -> tuple[Job, Chunked]:
    with service.database.read() as tx:
        return jobs.get(tx, id), curves.read(tx, id, "epoch", after_step, service.store.scratch.share)
