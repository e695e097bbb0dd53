"""Threads for bulk work. However much of it there is, it leaves the framework's 40 to the quick requests."""

from collections.abc import AsyncIterator, Callable, Iterator
from typing import TypeVar, TypeVarTuple

import anyio

Result = TypeVar("Result")
Arguments = TypeVarTuple("Arguments")


class ThreadPool:
    def __init__(self, threads: int) -> None:
        self.slots = anyio.CapacityLimiter(threads)

    async def run(self, function: Callable[[*Arguments], Result], *arguments: *Arguments) -> Result:
        return await anyio.to_thread.run_sync(function, *arguments, limiter=self.slots)

    async def iterate(self, pieces: Iterator[Result]) -> AsyncIterator[Result]:
        """A thread is held only while a piece is made, and never while a client is slow to take it."""
        while (piece := await self.run(next, pieces, None)) is not None:
            yield piece


TRANSFERS = ThreadPool(8)  # waits for a disk or the database
FETCHING = ThreadPool(16)  # waits for a stored file, which may have to come from a bucket
RENDERING = ThreadPool(2)  # holds the GIL, so more threads would only delay the event loop
