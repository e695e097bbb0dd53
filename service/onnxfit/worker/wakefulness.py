"""Notices that this process has been frozen for longer than a lease.

The database cannot tell that from its own outage, which must cost no job its attempt. So the worker gives the lease up.
"""

import threading
import time
from typing import Self

from onnxfit.store.jobs.queue import LeaseLost

_LOOKS_PER_LEASE = 10


class Wakefulness:
    def __init__(self, lease_seconds: float) -> None:
        self._seconds = lease_seconds
        self._seen_at = time.time()  # unlike the monotonic clock, it runs on while the machine sleeps
        self._overslept = False
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._keep_looking, name="wakefulness", daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._done.set()
        self._thread.join()

    def require(self) -> None:
        """Call it before each write."""
        self._look()
        if self._overslept:
            raise LeaseLost

    def _keep_looking(self) -> None:
        while not self._done.wait(self._seconds / _LOOKS_PER_LEASE):
            self._look()

    def _look(self) -> None:
        now = time.time()
        if now - self._seen_at > self._seconds:
            self._overslept = True
        self._seen_at = now
