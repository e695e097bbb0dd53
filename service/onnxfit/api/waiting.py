"""Waits for a job to end without holding a thread."""

import asyncio
from contextlib import suppress

from starlette.concurrency import run_in_threadpool

from onnxfit.api.context import Context
from onnxfit.store import jobs
from onnxfit.store.resources import UNFINISHED, Job

_POLL_SECONDS = 0.5


async def job_once_ended(service: Context, id: str, seconds: float) -> Job:
    """The job as it is when it ends, when `seconds` have passed, or when the service stops."""

    def read() -> Job:
        with service.database.read() as tx:
            return jobs.get(tx, id)

    loop = asyncio.get_running_loop()
    deadline = loop.time() + seconds
    ended = asyncio.Event()
    with service.database.listening(id, lambda: loop.call_soon_threadsafe(ended.set)):
        while True:
            job = await run_in_threadpool(read)
            remaining = deadline - loop.time()
            if job.status not in UNFINISHED or remaining <= 0 or service.stopping.is_set():
                return job
            with suppress(TimeoutError):
                await asyncio.wait_for(ended.wait(), min(remaining, _POLL_SECONDS))


async def pause(service: Context, id: str, seconds: float) -> None:
    """Cut short if the job's end is announced meanwhile."""
    loop, ended = asyncio.get_running_loop(), asyncio.Event()
    with service.database.listening(id, lambda: loop.call_soon_threadsafe(ended.set)), suppress(TimeoutError):
        await asyncio.wait_for(ended.wait(), seconds)
