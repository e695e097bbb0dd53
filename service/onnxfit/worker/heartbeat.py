"""Renews a lease from its own thread, so that a slow write of a large file cannot let it run out."""

import logging
import math
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import sqlalchemy as sa

from onnxfit.errors import first_line
from onnxfit.store.db.database import Database
from onnxfit.store.jobs.queue import LeaseLost

log = logging.getLogger(__name__)

_BEATS_PER_LEASE = 4
_RETRY_SECONDS = 0.5


class BeatHistory:
    """Tracks for how long heartbeats have reached the database without a break."""

    def __init__(self, lease_seconds: float) -> None:
        self._half_lease = lease_seconds / 2
        self._since = self._last = -math.inf

    def note_beat(self) -> None:
        now = time.time()  # unlike the monotonic clock, it runs on while the machine sleeps
        if not self._is_recent(now):
            self._since = now
        self._last = now

    def is_steady(self) -> bool:
        """Whether the database has been up long enough for every other live worker to have renewed its lease."""
        return self._is_recent(time.time()) and self._last - self._since >= self._half_lease

    def _is_recent(self, now: float) -> bool:
        return 0 <= now - self._last <= self._half_lease


@contextmanager
def heartbeat(
    database: Database,
    renew: Callable[[sa.Connection], object],
    lease_seconds: float,
    history: BeatHistory | None = None,
) -> Iterator[None]:
    """Call `renew` in a write transaction several times per lease, while the block lasts.

    A beat that fails is tried again soon. Those that succeed are noted in `history`.
    """
    done = threading.Event()
    interval = lease_seconds / _BEATS_PER_LEASE
    retry_interval = min(interval, _RETRY_SECONDS)

    def beat() -> None:
        is_failing = False
        while not done.wait(retry_interval if is_failing else interval):
            try:
                with database.write() as tx:
                    renew(tx)
            except LeaseLost:
                return  # the holder finds out at its own next write
            except (sa.exc.SQLAlchemyError, OSError) as error:
                if not is_failing:
                    log.warning("A heartbeat failed, and will be tried again: %s", first_line(error))
                is_failing = True
            else:
                is_failing = False
                if history:
                    history.note_beat()

    thread = threading.Thread(target=beat, name="heartbeat", daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
