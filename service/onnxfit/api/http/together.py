"""Runs independent parts of a request at the same time."""

from collections.abc import Awaitable, Callable
from typing import TypeVar

import anyio

First = TypeVar("First")
Second = TypeVar("Second")


async def both(first: Callable[[], Awaitable[First]], second: Callable[[], Awaitable[Second]]) -> tuple[First, Second]:
    """Run two calls at once, with the outcome that they would have in turn.

    If the first fails, the second is cancelled. A failure of the second is raised only once the first has succeeded, so
    the error that a client gets does not depend on which is quicker.
    """
    firsts: list[First] = []
    seconds: list[Second] = []
    errors: list[Exception] = []

    async def run_second() -> None:
        try:
            seconds.append(await second())
        except Exception as error:
            errors.append(error)

    async with anyio.create_task_group() as group:
        group.start_soon(run_second)
        try:
            firsts.append(await first())
        except Exception as error:  # the group would wrap it
            errors.insert(0, error)
            group.cancel_scope.cancel()
    if errors:
        raise errors[0]
    return firsts[0], seconds[0]
