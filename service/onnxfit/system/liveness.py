"""Lets a child process show that it is still working.

A long phase that reports nothing calls `tick` for each piece of work, so that it is not killed as hung.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_ticks = 0
_should_stop: ContextVar[Callable[[], bool] | None] = ContextVar("should_stop", default=None)


class Stopped(Exception):
    """The job was asked to stop, during work that its next attempt can do again."""


def tick() -> None:
    """Count one piece of work. Inside `stoppable`, it raises `Stopped` if the job should stop."""
    global _ticks
    _ticks += 1
    if (should_stop := _should_stop.get()) and should_stop():
        raise Stopped


def ticks() -> int:
    """How many pieces of work this process has done."""
    return _ticks


@contextmanager
def stoppable(should_stop: Callable[[], bool]) -> Iterator[None]:
    """Make this thread's ticks raise `Stopped` once `should_stop()` is true. Use it for work that is safe to drop."""
    token = _should_stop.set(should_stop)
    try:
        yield
    finally:
        _should_stop.reset(token)
