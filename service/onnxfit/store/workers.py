"""Which workers are alive."""

from dataclasses import dataclass

import sqlalchemy as sa

from onnxfit.cores import Cores
from onnxfit.store.database import Now
from onnxfit.store.resources import Page, Worker
from onnxfit.store.rows import page_of
from onnxfit.store.tables import jobs, workers


@dataclass(frozen=True)
class Offer:
    host: str
    process: str  # the name of its process's scratch folder
    devices: list[str]
    cores: Cores
    threads: int


def beat(tx: sa.Connection, id: str, offer: Offer, seconds: float) -> None:
    """List the worker for `seconds` more."""
    news = vars(offer) | {"last_seen_at": Now(), "expires_at": Now() + seconds}
    if not tx.execute(sa.update(workers).where(workers.c.id == id).values(news)).rowcount:
        tx.execute(sa.delete(workers).where(workers.c.expires_at < Now()))
        tx.execute(sa.insert(workers).values(id=id, created_at=Now(), **news))


def others(tx: sa.Connection, id: str) -> list[tuple[str, Cores]]:
    """The process and the cores of each other worker that is listed."""
    query = sa.select(workers.c.process, workers.c.cores).where(workers.c.id != id, workers.c.expires_at >= Now())
    return [(process, Cores.model_validate(cores)) for process, cores in tx.execute(query)]


def leave(tx: sa.Connection, id: str) -> None:
    tx.execute(sa.delete(workers).where(workers.c.id == id))


def page(tx: sa.Connection, cursor: str | None, limit: int) -> Page[Worker]:
    its_job = sa.select(jobs.c.id).where(jobs.c.status == "running", jobs.c.worker_id == workers.c.id).limit(1)
    query = sa.select(workers, its_job.scalar_subquery().label("job_id")).where(workers.c.expires_at >= Now())
    return page_of(tx, query, lambda row: Worker.model_validate(dict(row)), cursor, limit)
