"""Which workers are alive."""

import json
from dataclasses import dataclass

import sqlalchemy as sa

from onnxfit.schemas.resources import Capacity, Page, Worker
from onnxfit.store.db.database import Now, visible
from onnxfit.store.db.queries import inline, page_of
from onnxfit.store.db.tables import jobs, workers
from onnxfit.system.cores import Cores


@dataclass(frozen=True)
class Offer:
    host: str
    process: str  # the name of its process's scratch folder
    capacity: Capacity
    cores: Cores
    threads: int


_TIMES = {"last_seen_at": Now(), "expires_at": Now() + sa.bindparam("seconds")}
_BEAT = sa.update(workers).where(workers.c.id == sa.bindparam("worker_id")).values(_TIMES)


def beat(tx: sa.Connection, id: str, offer: Offer, seconds: float) -> None:
    """List the worker for `seconds` more."""
    news = vars(offer) | {"capacity": offer.capacity.model_dump_json(), "machine": offer.cores.machine}
    news["seconds"] = seconds
    if not tx.execute(_BEAT, news | {"worker_id": id}).rowcount:
        tx.execute(sa.delete(workers).where(workers.c.expires_at < Now()))
        tx.execute(sa.insert(workers).values(id=id, created_at=Now(), **_TIMES), news)


def on_machine(tx: sa.Connection, machine: str, but: str) -> list[tuple[str, Cores]]:
    """The process and the cores of each other worker that is listed there."""
    query = sa.select(workers.c.process, workers.c.cores).filter_by(machine=machine)
    query = query.where(workers.c.id != but, workers.c.expires_at >= Now())
    return [(process, Cores.model_validate(cores)) for process, cores in tx.execute(query)]


def leave(tx: sa.Connection, id: str) -> None:
    tx.execute(sa.delete(workers).where(workers.c.id == id))


def page(tx: sa.Connection, cursor: str | None, limit: int) -> Page[Worker]:
    its_job = sa.select(jobs.c.id).where(jobs.c.status == inline("running"), jobs.c.worker_id == workers.c.id).limit(1)
    job_id = its_job.where(visible(tx, jobs)).scalar_subquery().label("job_id")
    query = sa.select(workers, its_job.exists().label("busy"), job_id).where(workers.c.expires_at >= Now())
    return page_of(tx, query, lambda row: Worker.model_validate({**row, **json.loads(row["capacity"])}), cursor, limit)
