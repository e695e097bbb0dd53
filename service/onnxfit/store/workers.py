"""Which workers are alive."""

import sqlalchemy as sa

from onnxfit.store.database import Now
from onnxfit.store.resources import Page, Worker
from onnxfit.store.rows import page_of
from onnxfit.store.tables import jobs, workers


def beat(tx: sa.Connection, id: str, host: str, devices: list[str], threads: int, seconds: float) -> None:
    """List the worker for `seconds` more."""
    times = {"last_seen_at": Now(), "expires_at": Now() + seconds}
    if not tx.execute(sa.update(workers).where(workers.c.id == id).values(times)).rowcount:
        tx.execute(sa.delete(workers).where(workers.c.expires_at < Now()))
        tx.execute(
            sa.insert(workers).values(id=id, created_at=Now(), host=host, devices=devices, threads=threads, **times)
        )


def leave(tx: sa.Connection, id: str) -> None:
    tx.execute(sa.delete(workers).where(workers.c.id == id))


def page(tx: sa.Connection, cursor: str | None, limit: int) -> Page[Worker]:
    its_job = sa.select(jobs.c.id).where(jobs.c.status == "running", jobs.c.worker_id == workers.c.id).limit(1)
    query = sa.select(workers, its_job.scalar_subquery().label("job_id")).where(workers.c.expires_at >= Now())
    return page_of(tx, query, lambda row: Worker.model_validate(dict(row)), cursor, limit)
