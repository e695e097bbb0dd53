"""An attempt's dealings with the store. Each waits out an outage, and may be repeated if its outcome is unknown."""

import itertools
import logging
import math
import threading
import time
from collections.abc import Callable
from contextlib import nullcontext, suppress
from typing import Any, TypeVar

import sqlalchemy as sa

from onnxfit.errors import StorageAway, StorageFull, first_line
from onnxfit.schemas.descriptions import Notice
from onnxfit.schemas.job_protocol import Report, Retrained
from onnxfit.schemas.resources import Result
from onnxfit.settings import Settings
from onnxfit.store import Store
from onnxfit.store.catalog import models
from onnxfit.store.db.outages import outage_of
from onnxfit.store.db.queries import new_id
from onnxfit.store.jobs import queue, records
from onnxfit.store.jobs.queue import Lease
from onnxfit.worker.wakefulness import Wakefulness

Answer = TypeVar("Answer")

PAUSE_SECONDS = 0.5
_LEASES_WAITED_FOR_THE_STORAGE = 10  # then another worker, which may reach it, gets its chance
_WAITS_FOR_ROOM = Notice(
    code=StorageFull.code,
    detail="The storage was full, so the job had to wait. It goes on by itself once there is room.",
)


class Interrupted(Exception):
    """A wait was cut short, by a cancel or because the worker is stopping."""


class AttemptRecorder:
    def __init__(
        self,
        store: Store,
        settings: Settings,
        lease: Lease,
        stop: threading.Event,
        awake: Wakefulness,
        log: "logging.LoggerAdapter[Any]",
    ) -> None:
        self._database = store.database.of(lease.project)
        self._files = store.files
        self._stop_seconds = settings.stop_seconds
        self._storage_seconds = _LEASES_WAITED_FOR_THE_STORAGE * settings.lease_seconds
        self._lease, self._stop, self._awake, self._log = lease, stop, awake, log
        self._give_up_at = math.inf
        self._has_warned = self._heeded_cancel = False
        self.seconds_waited = 0.0

    def read(self, ask: Callable[..., Answer], *arguments: object) -> Answer:
        def once() -> Answer:
            with self._database.read() as tx:
                return ask(tx, *arguments)

        return self._patiently(once)

    def write(self, change: Callable[..., Answer], *arguments: object) -> Answer:
        def once() -> Answer:
            with self._database.write() as tx:
                self._awake.require()  # again, as it may have waited for its turn
                return change(tx, self._lease, *arguments)

        return self._patiently(once)

    def record(self, report: Report) -> None:
        tries = itertools.count()
        file = report.checkpoint  # seldom read again, so a copy would only push datasets out
        adding = self._files.adding(file, trying=self._patiently, keep_copy=False) if file else nullcontext()
        with adding as checkpoint:
            self.write(lambda tx, lease: queue.record(tx, lease, report, checkpoint, repeated=next(tries) > 0))

    def succeed(self, retrained: Retrained) -> None:
        result = Result(**retrained.outcome.model_dump(), model_id=new_id("model"))

        def finish(tx: sa.Connection, lease: Lease) -> None:
            job = records.get(tx, lease.job_id)
            if job.result and job.result.model_id == result.model_id:
                return
            queue.succeed(tx, lease, result)
            parent = models.get(tx, job.spec.model_id)
            name = parent.name.removesuffix(".onnx").removesuffix("-retrained") + "-retrained.onnx"
            models.add(tx, result.model_id, name, retrained.model, content, parent.tokenizer_sha256, parent.id, job.id)

        with self._files.adding(retrained.model.path, trying=self._patiently) as content:
            self.write(finish)

    def warn_of_full_storage(self) -> None:
        """Call it for as long as the wait lasts, since the database may have no room for the warning at first."""
        self._awake.require()
        if not self._has_warned:
            with suppress(sa.exc.SQLAlchemyError):
                with self._database.write() as tx:
                    queue.warn(tx, self._lease, _WAITS_FOR_ROOM)
                self._has_warned = True

    def _patiently(self, action: Callable[[], Answer]) -> Answer:
        has_told, hand_back_at = False, time.monotonic() + self._storage_seconds
        while True:
            self._awake.require()
            started = time.monotonic()
            try:
                return action()
            except Exception as error:
                if not (outage := outage_of(error)):
                    raise
                if isinstance(outage, StorageAway) and time.monotonic() > hand_back_at:
                    raise
                if not has_told:
                    self._log.warning("The job waits for the store: %s", first_line(error))
                    has_told = True
            if isinstance(outage, StorageFull):
                self.warn_of_full_storage()
            if isinstance(outage, StorageFull | StorageAway):
                self._heed_cancel()
            if self._stop.is_set():
                self._give_up_at = min(self._give_up_at, time.monotonic() + self._stop_seconds)
            if time.monotonic() >= self._give_up_at:
                raise Interrupted
            time.sleep(PAUSE_SECONDS)
            self.seconds_waited += time.monotonic() - started

    def _heed_cancel(self) -> None:
        """Only once, since ending the job is a write too."""
        with suppress(sa.exc.SQLAlchemyError), self._database.read() as tx:
            if not self._heeded_cancel and queue.cancel_requested(tx, self._lease):
                self._heeded_cancel = True
                raise Interrupted
