"""Signs of life. A long phase that reports nothing calls `tick` for each piece of work, lest it be taken to hang."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_ticks = 0
_should_stop: ContextVar[Callable[[], bool] | None] = ContextVar("should_stop", default=None)


class Stopped(Exception):
    """The job was asked to stop, during work that its next attempt does again."""


def tick() -> None:
    global _ticks
    _ticks += 1
    if (should_stop := _should_stop.get()) and should_stop():
        raise Stopped


def ticks() -> int:
    return _ticks


@contextmanager
def stoppable(should_stop: Callable[[], bool]) -> Iterator[None]:
    """For work that can be dropped at any point. This thread's ticks raise `Stopped` once it should stop."""
    token = _should_stop.set(should_stop)
    try:
        yield
    finally:
        _should_stop.reset(token)
