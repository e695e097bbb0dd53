"""Waits for a job to end, without holding a thread."""

import asyncio
from dataclasses import dataclass

import sqlalchemy as sa
from fastapi import Request
from starlette.concurrency import run_in_threadpool
from starlette.requests import ClientDisconnect

from onnxfit.api.context import Context
from onnxfit.api.http.deadlines import until_client_leaves
from onnxfit.schemas.resources import UNFINISHED, Job
from onnxfit.store.jobs import records
from onnxfit.store.jobs.records import JobState


@dataclass(frozen=True)
class _HasItEnded:
    """Asks the watcher for the job once it has ended."""

    def answer(self, tx: sa.Connection, id: str, state: JobState) -> Job | None:
        return None if state.status in UNFINISHED else records.get(tx, id)


async def job_once_ended(service: Context, request: Request, id: str, seconds: float) -> Job:
    """Return the job as it is when it ends, when `seconds` have passed, or when the service stops."""

    def read() -> Job:
        with service.database.read() as tx:
            return records.get(tx, id)

    if not seconds:
        return await run_in_threadpool(read)
    now = asyncio.get_running_loop().time
    deadline = now() + seconds
    with service.watcher.watching(id):
        job = await run_in_threadpool(read)
        if job.status not in UNFINISHED or service.stopping.is_set():
            return job
        ending = asyncio.create_task(service.watcher.ask(id, _HasItEnded(), deadline - now()))
        leaving = asyncio.create_task(until_client_leaves(request))
        try:
            await asyncio.wait([ending, leaving], return_when=asyncio.FIRST_COMPLETED)
        finally:
            leaving.cancel()
            has_left = ending.cancel()  # true only if it was still waiting, so the client has gone
    if has_left:
        raise ClientDisconnect
    ended = ending.result()
    await service.check_key()
    return ended or await run_in_threadpool(read)
