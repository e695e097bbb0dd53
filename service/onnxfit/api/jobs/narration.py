"""A job as server-sent events, derived from its stored curves and progress.

No event is stored. An id is `epoch * 10**9 + count`: the last epoch that the client has been told, and how many events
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


class Epochs(NamedTuple):
    """Some `epoch` events. Their ids are the same for every client."""

    events: bytes
    last_epoch: int
    last_step: int


def epochs_after(told: int, per_epoch: Chunked) -> Iterator[Epochs]:
    for epochs, steps, columns in blocks_of(per_epoch):
        events = []
        if epochs[-1] > told:
            rows: list[dict[str, float]] = [{} for _ in steps]
            for name, (places, numbers) in columns.items():
                for place, number in zip(places.tolist(), numbers.tolist(), strict=True):
                    rows[place][name] = number
            for epoch, step, values in zip(epochs.tolist(), steps.tolist(), rows, strict=True):
                if epoch > told:
                    told = epoch
                    events.append(_event(b"epoch", _json({"epoch": epoch, "step": step, "values": values}), epoch, 0))
        yield Epochs(b"".join(events), told, int(steps[-1]))


@dataclass(frozen=True)
class News:
    """What is new to all the clients that know the same. Each text is made once for them."""

    state: JobState | None
    job: Job
    per_epoch: dict[str, curves.StoredCurve]
    epochs: list[Epochs] | None = None  # the events of `per_epoch`, unless each client must make its own

    @cached_property
    def status(self) -> bytes:
        return self._placed({"status": self.job.status, "attempt": self.job.attempt})

    @cached_property
    def progress(self) -> bytes:
        return _json(self.job.progress)

    @cached_property
    def end(self) -> bytes:
        return self._placed({"job": self.job})

    def _placed(self, data: dict[str, Any]) -> bytes:
        return _json({"epoch": self.job.progress.epoch, "step": self.job.progress.step} | data)


class WhatIsNew(NamedTuple):
    """A question for the watcher, from a client that knows this much."""

    state: JobState | None
    epoch: int
    after_step: int | None  # where that epoch ended, once known; it spares reading older points
    folder: Path  # for long curves

    def read(self, tx: sa.Connection, id: str, state: JobState | None = None) -> News:
        # The curves are read after the job, so that an ended job's are whole.
        return News(state, records.get(tx, id), curves.read(tx, id, "epoch", self.after_step, self.folder))

    def answer(self, tx: sa.Connection, id: str, state: JobState) -> News | None:
        if state == self.state and state.status == "queued":
            return None
        news = self.read(tx, id, state)
        if state == self.state and not news.per_epoch:
            return None
        if any(curve.most_points > _MOST_SHARED_EPOCHS for curve in news.per_epoch.values()):
            return news
        return replace(news, epochs=list(epochs_after(self.epoch, news.per_epoch)))


class Narrator:
    """Remembers what one client has been told, and tells it the rest."""

    def __init__(self, last_id: int, folder: Path) -> None:
        epoch, self._count = divmod(last_id, _IDS_PER_EPOCH)
        self.question = WhatIsNew(None, epoch, None, folder)
        self._status: tuple[str, int] | None = None
        self._progress = b""

    @property
    def has_ended(self) -> bool:
        return self._count == _END_COUNT

    def tell_epochs(self, epochs: Epochs) -> bytes:
        if epochs.events:
            self._count = 0
        self.question = self.question._replace(epoch=epochs.last_epoch, after_step=epochs.last_step)
        return epochs.events

    def tell_job(self, news: News) -> bytes:
        """After the epochs of the same news."""
        job, told = news.job, b""
        self.question = self.question._replace(state=news.state)
        if job.status not in UNFINISHED:
            self._count = _END_COUNT
            return _event(b"end", news.end, self.question.epoch, self._count)
        if self._status != (job.status, job.attempt):
            self._status = job.status, job.attempt
            told += self._next_event(b"status", news.status)
        if self._progress != news.progress:
            self._progress = news.progress
            told += self._next_event(b"progress", news.progress)
        return told

    def _next_event(self, name: bytes, data: bytes) -> bytes:
        self._count = min(self._count + 1, _END_COUNT - 1)
        return _event(name, data, self.question.epoch, self._count)


def _json(data: object) -> bytes:
    return to_json(data, inf_nan_mode="null")


def _event(name: bytes, data: bytes, epoch: int, count: int) -> bytes:
    """Compact JSON has no line break, so one `data` line holds it."""
    return b"event: %b\ndata: %b\nid: %d\n\n" % (name, data, epoch * _IDS_PER_EPOCH + count)
