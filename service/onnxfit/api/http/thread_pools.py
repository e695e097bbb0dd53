"""Thread pools for bulk work, so that the framework's 40 threads stay free for quick requests."""

from collections.abc import AsyncIterator, Callable, Iterator
from typing import TypeVar, TypeVarTuple

import anyio

Result = TypeVar("Result")
Arguments = TypeVarTuple("Arguments")


class ThreadPool:
    """Runs blocking functions for async code, in a limited number of threads."""

    def __init__(self, threads: int) -> None:
        self.slots = anyio.CapacityLimiter(threads)

    async def run(self, function: Callable[[*Arguments], Result], *arguments: *Arguments) -> Result:
        return await anyio.to_thread.run_sync(function, *arguments, limiter=self.slots)

    async def run_unless_cancelled(self, function: Callable[[], Result]) -> Result:
        """Run a function that nothing need wait for if the caller is cancelled. Its thread then finishes alone."""
        return await anyio.to_thread.run_sync(function, limiter=self.slots, abandon_on_cancel=True)

    async def iterate(self, pieces: Iterator[Result]) -> AsyncIterator[Result]:
        """Advance a blocking iterator in the pool. No thread is held while a client is slow to take a piece."""
        while (piece := await self.run(next, pieces, None)) is not None:
            yield piece


TRANSFERS = ThreadPool(8)  # waits for a disk or the database
FETCHING = ThreadPool(16)  # waits for a stored file, which may have to come from a bucket
RENDERING = ThreadPool(2)  # holds the GIL, so more threads would only delay the event loop
