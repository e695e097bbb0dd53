"""The reads and writes that an attempt makes to the store, retried through outages.

A commit may succeed although its answer is lost, so a write must be safe to repeat.
"""

import itertools
import logging
import math
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

import sqlalchemy as sa

from onnxfit.errors import StorageFull, StorageUnreachable, first_line
from onnxfit.schemas.descriptions import Notice
from onnxfit.schemas.job_protocol import Report, Retrained
from onnxfit.schemas.resources import Result
from onnxfit.settings import Settings
from onnxfit.store import Store
from onnxfit.store.blobs.storage import Content
from onnxfit.store.catalog import inputs, models
from onnxfit.store.db.outages import outage_of
from onnxfit.store.db.queries import new_id
from onnxfit.store.jobs import queue, records
from onnxfit.store.jobs.queue import Lease
from onnxfit.worker.freeze_detector import FreezeDetector

T = TypeVar("T")

PAUSE_SECONDS = 0.5
_LEASES_WAITED_FOR_THE_STORAGE = 10  # then another worker, which may reach it, gets its chance
_WAITS_FOR_ROOM = Notice(
    code=StorageFull.code,
    detail="The storage was full, so the job had to wait. It goes on by itself once there is room.",
)


class WaitInterrupted(Exception):
    """A wait was cut short, by a cancel or because the worker is stopping."""


class AttemptRecorder:
    """An attempt's access to the store. It waits out outages, and writes only while the lease stands."""

    def __init__(
        self,
        store: Store,
        settings: Settings,
        lease: Lease,
        stop: threading.Event,
        freeze_detector: FreezeDetector,
        log: "logging.LoggerAdapter[Any]",
    ) -> None:
        self._database = store.database.of(lease.project)
        self._files = store.files
        self._stop_seconds = settings.stop_seconds
        self._storage_seconds = _LEASES_WAITED_FOR_THE_STORAGE * settings.lease_seconds
        self._lease = lease
        self._stop = stop
        self._freeze_detector = freeze_detector
        self._log = log
        self._give_up_at = math.inf
        self._has_warned = False
        self._has_raised_for_cancel = False
        self.seconds_waited = 0.0  # in outages, over the whole attempt

    def read(self, query: Callable[..., T], *arguments: object) -> T:
        """Call `query(tx, *arguments)` in a read transaction."""

        def once() -> T:
            with self._database.read() as tx:
                return query(tx, *arguments)

        return self._with_retries(once)

    def write(self, change: Callable[..., T], *arguments: object) -> T:
        """Call `change(tx, lease, *arguments)` in a write transaction."""

        def once() -> T:
            with self._database.write() as tx:
                self._freeze_detector.check()  # again, as it may have waited for its turn
                return change(tx, self._lease, *arguments)

        return self._with_retries(once)

    def record(self, report: Report) -> None:
        """Store a report from the training process, with its checkpoint file if it has one."""
        tries = itertools.count()

        def change(tx: sa.Connection, lease: Lease, checkpoint: Content | None) -> None:
            queue.record(tx, lease, report, checkpoint, repeated=next(tries) > 0)

        if not report.checkpoint:
            self.write(change, None)
            return
        # A checkpoint is seldom read again, so a cached copy would only push datasets out.
        with self._files.adding(report.checkpoint, retrying=self._with_retries, keep_copy=False) as checkpoint:
            self.write(change, checkpoint)

    def succeed(self, retrained: Retrained, last_lines: Callable[[], list[str]]) -> None:
        """Store the retrained model and end the job, in one transaction. `last_lines` gives the end of its log."""
        result = Result(**retrained.outcome.model_dump(), model_id=new_id("model"))

        def finish(tx: sa.Connection, lease: Lease, lines: list[str]) -> None:
            job = records.get(tx, lease.job_id)
            if job.result and job.result.model_id == result.model_id:
                return  # an earlier try was committed, and only its answer was lost
            if lines:
                queue.log_lines(tx, lease, lines)
            queue.succeed(tx, lease, result)
            parent = models.get(tx, job.spec.model_id)
            name = parent.name.removesuffix(".onnx").removesuffix("-retrained") + "-retrained.onnx"
            companions = {key: file.sha256 for key, file in inputs.companions_of(tx, parent.id).items()}
            models.add(tx, result.model_id, name, retrained.model, content, companions, parent.id, job.id)

        with self._files.adding(retrained.model.path, retrying=self._with_retries) as content:
            self.write(finish, last_lines())

    def warn_of_full_storage(self) -> None:
        """Add a warning to the job, once, that it waits for room.

        Call it for as long as the wait lasts, since the database may have no room for the warning at first.
        """
        self._freeze_detector.check()
        if not self._has_warned:
            with suppress(sa.exc.SQLAlchemyError):
                with self._database.write() as tx:
                    queue.warn(tx, self._lease, _WAITS_FOR_ROOM)
                self._has_warned = True

    def _with_retries(self, action: Callable[[], T]) -> T:
        """Call `action` until it gets past any outage.

        It gives up if the storage stays out of reach for too long, if the job is cancelled while it waits for the
        storage, or if the worker is stopping and its grace period is over.
        """
        has_logged = False
        hand_back_at = time.monotonic() + self._storage_seconds
        while True:
            self._freeze_detector.check()
            started = time.monotonic()
            try:
                return action()
            except Exception as error:
                if not (outage := outage_of(error)):
                    raise
                if isinstance(outage, StorageUnreachable) and time.monotonic() > hand_back_at:
                    raise
                if not has_logged:
                    self._log.warning("The job waits for the store: %s", first_line(error))
                    has_logged = True
            if isinstance(outage, StorageFull):
                self.warn_of_full_storage()
            if isinstance(outage, StorageFull | StorageUnreachable):
                self._raise_if_cancelled()
            if self._stop.is_set():
                self._give_up_at = min(self._give_up_at, time.monotonic() + self._stop_seconds)
            if time.monotonic() >= self._give_up_at:
                raise WaitInterrupted
            time.sleep(PAUSE_SECONDS)
            self.seconds_waited += time.monotonic() - started

    def _raise_if_cancelled(self) -> None:
        """Interrupt the wait if the job was cancelled. It does so only once, since ending the job is a write too."""
        with suppress(sa.exc.SQLAlchemyError), self._database.read() as tx:
            if not self._has_raised_for_cancel and queue.cancel_requested(tx, self._lease):
                self._has_raised_for_cancel = True
                raise WaitInterrupted
