"""Renders a job as server-sent events, from its stored curves and progress.

No event is stored. An id is `epoch * 10**9 + count`: the last epoch that the client has been sent, and how many events
it has had since. So any process can resume a stream, and a retry that repeats epochs cannot repeat their events.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import sqlalchemy as sa
from pydantic_core import to_json

from onnxfit.api.jobs.curves.table import blocks_of
from onnxfit.schemas.resources import UNFINISHED, Job
from onnxfit.store.jobs import curves, records
from onnxfit.store.jobs.packing import Chunked
from onnxfit.store.jobs.records import JobState

_IDS_PER_EPOCH = 10**9
_END_COUNT = _IDS_PER_EPOCH - 1
_MOST_SHARED_EPOCHS = 8192  # more would hold up the watcher, and stay in memory for each client that stalls


class EpochEvents(NamedTuple):
    """A run of rendered `epoch` events. Their ids are the same for every client."""

    events: bytes
    last_epoch: int
    last_step: int


def epochs_after(last_sent: int, per_epoch: Chunked) -> Iterator[EpochEvents]:
    """Render the `epoch` events that follow the epoch `last_sent`, a block at a time."""
    for epochs, steps, columns in blocks_of(per_epoch):
        events = []
        if epochs[-1] > last_sent:
            rows: list[dict[str, float]] = [{} for _ in steps]
            for name, (row_indices, numbers) in columns.items():
                for row, number in zip(row_indices.tolist(), numbers.tolist(), strict=True):
                    rows[row][name] = number
            for epoch, step, values in zip(epochs.tolist(), steps.tolist(), rows, strict=True):
                if epoch > last_sent:
                    last_sent = epoch
                    events.append(_event(b"epoch", _json({"epoch": epoch, "step": step, "values": values}), epoch, 0))
        yield EpochEvents(b"".join(events), last_sent, int(steps[-1]))


@dataclass(frozen=True)
class JobUpdate:
    """What is new about a job, shared by all clients at the same position. Each event's data is rendered once."""

    state: JobState | None
    job: Job
    per_epoch: dict[str, curves.StoredCurve]
    epochs: list[EpochEvents] | None = None  # the events of `per_epoch`, unless each client must make its own

    @cached_property
    def status(self) -> bytes:
        return self._with_position({"status": self.job.status, "attempt": self.job.attempt})

    @cached_property
    def progress(self) -> bytes:
        return _json(self.job.progress)

    @cached_property
    def end(self) -> bytes:
        return self._with_position({"job": self.job})

    def _with_position(self, data: dict[str, Any]) -> bytes:
        return _json({"epoch": self.job.progress.epoch, "step": self.job.progress.step} | data)


class UpdateQuestion(NamedTuple):
    """Asks the watcher what has changed, for a client that has seen this state and these epochs."""

    state: JobState | None
    epoch: int
    after_step: int | None  # where that epoch ended, once known; it spares reading older points
    folder: Path  # for long curves

    def read(self, tx: sa.Connection, id: str, state: JobState | None = None) -> JobUpdate:
        # The curves are read after the job, so that an ended job's are whole.
        return JobUpdate(state, records.get(tx, id), curves.read(tx, id, "epoch", self.after_step, self.folder))

    def answer(self, tx: sa.Connection, id: str, state: JobState) -> JobUpdate | None:
        if state == self.state and state.status == "queued":
            return None
        update = self.read(tx, id, state)
        if state == self.state and not update.per_epoch:
            return None
        if any(curve.most_points > _MOST_SHARED_EPOCHS for curve in update.per_epoch.values()):
            return update
        return replace(update, epochs=list(epochs_after(self.epoch, update.per_epoch)))


class EventCursor:
    """One client's position in a job's events. It hands out the events that the client has not had yet."""

    def __init__(self, last_id: int, folder: Path) -> None:
        epoch, self._count = divmod(last_id, _IDS_PER_EPOCH)
        self.question = UpdateQuestion(None, epoch, None, folder)
        self._status: tuple[str, int] | None = None
        self._progress = b""

    @property
    def has_ended(self) -> bool:
        return self._count == _END_COUNT

    def take_epochs(self, epochs: EpochEvents) -> bytes:
        """Advance past these epochs, and return their events."""
        if epochs.events:
            self._count = 0
        self.question = self.question._replace(epoch=epochs.last_epoch, after_step=epochs.last_step)
        return epochs.events

    def take_job(self, update: JobUpdate) -> bytes:
        """Return the `status`, `progress` or `end` events of an update. Take the same update's epochs first."""
        job = update.job
        events = b""
        self.question = self.question._replace(state=update.state)
        if job.status not in UNFINISHED:
            self._count = _END_COUNT
            return _event(b"end", update.end, self.question.epoch, self._count)
        if self._status != (job.status, job.attempt):
            self._status = job.status, job.attempt
            events += self._next_event(b"status", update.status)
        if self._progress != update.progress:
            self._progress = update.progress
            events += self._next_event(b"progress", update.progress)
        return events

    def _next_event(self, name: bytes, data: bytes) -> bytes:
        self._count = min(self._count + 1, _END_COUNT - 1)
        return _event(name, data, self.question.epoch, self._count)


def _json(data: object) -> bytes:
    return to_json(data, inf_nan_mode="null")


def _event(name: bytes, data: bytes, epoch: int, count: int) -> bytes:
    """Format one server-sent event. Compact JSON has no line break, so one `data` line holds it."""
    return b"event: %b\ndata: %b\nid: %d\n\n" % (name, data, epoch * _IDS_PER_EPOCH + count)
