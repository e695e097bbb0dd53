"""Notices that this process has been frozen for longer than a lease.

To the database, a frozen worker looks like an outage of its own, which must cost no job its attempt. So the worker has
to notice, and give up the lease itself.
"""

import threading
import time
from typing import Self

from onnxfit.store.jobs.queue import LeaseLost

_TICKS_PER_LEASE = 10


class FreezeDetector:
    """Reads the clock from a thread while its block lasts. A gap longer than a lease means a freeze."""

    def __init__(self, lease_seconds: float) -> None:
        self._seconds = lease_seconds
        self._ticked_at = time.time()  # unlike the monotonic clock, it runs on while the machine sleeps
        self._was_frozen = False
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._keep_ticking, name="freeze detector", daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._done.set()
        self._thread.join()

    def check(self) -> None:
        """Raise `LeaseLost` if the process has been frozen. Call it before each write."""
        self._tick()
        if self._was_frozen:
            raise LeaseLost

    def _keep_ticking(self) -> None:
        while not self._done.wait(self._seconds / _TICKS_PER_LEASE):
            self._tick()

    def _tick(self) -> None:
        now = time.time()
        if now - self._ticked_at > self._seconds:
            self._was_frozen = True
        self._ticked_at = now
