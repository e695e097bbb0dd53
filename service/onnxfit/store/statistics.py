"""The state of the whole service in numbers, over all projects."""

from dataclasses import dataclass

import sqlalchemy as sa

from onnxfit.store.db import counters
from onnxfit.store.db.database import Now
from onnxfit.store.db.tables import file_references as references
from onnxfit.store.db.tables import jobs, workers


@dataclass(frozen=True)
class ServiceStatistics:
    """The numbers behind the service's metrics."""

    queued: int
    running: int
    longest_wait_seconds: float
    live_workers: int
    totals: dict[counters.CounterKey, float]


def read(tx: sa.Connection) -> ServiceStatistics:
    """Count the waiting and running jobs and the live workers.

    It reads no job that has ended, so history does not slow it.
    """
    waiting = sa.select(sa.func.count(), Now() - sa.func.min(jobs.c.queued_at)).where(jobs.c.status == "queued")
    queued, longest_wait = tx.execute(waiting).one()
    return ServiceStatistics(
        queued=queued,
        running=tx.execute(sa.select(sa.func.count()).where(jobs.c.status == "running")).scalar_one(),
        longest_wait_seconds=max(longest_wait or 0, 0),
        live_workers=tx.execute(sa.select(sa.func.count()).where(workers.c.expires_at >= Now())).scalar_one(),
        totals=counters.totals(tx),
    )


def stored_bytes(tx: sa.Connection) -> int:
    """The size of all stored files, with shared content counted once. It reads a row for each file."""
    files = sa.select(references.c.location, references.c.size_bytes).distinct().subquery()
    return int(tx.scalar(sa.select(sa.func.sum(files.c.size_bytes))) or 0)
