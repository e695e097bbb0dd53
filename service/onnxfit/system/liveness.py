"""Lets a child process show that it is still working.

A long phase that reports nothing calls `tick` for each piece of work, so that it is not killed as hung. One
that goes through rows also calls `count_rows`, so that the user can be shown how far it is.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_ticks = 0
_should_stop: ContextVar[Callable[[], bool] | None] = ContextVar("should_stop", default=None)
_on_rows: ContextVar[Callable[[int, int], None] | None] = ContextVar("on_rows", default=None)


class Stopped(Exception):
    """The job was asked to stop, during work that its next attempt can do again."""


def tick() -> None:
    """Count one piece of work. Inside `stoppable`, it raises `Stopped` if the job should stop."""
    global _ticks
    _ticks += 1
    if (should_stop := _should_stop.get()) and should_stop():
        raise Stopped


def count_rows(done: int, total: int) -> None:
    """Say how far a pass over rows has got. Only a caller inside `counting_rows` hears of it."""
    if on_rows := _on_rows.get():
        on_rows(done, total)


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


@contextmanager
def counting_rows(on_rows: Callable[[int, int], None]) -> Iterator[None]:
    """Pass this thread's calls of `count_rows` on to `on_rows`."""
    token = _on_rows.set(on_rows)
    try:
        yield
    finally:
        _on_rows.reset(token)
