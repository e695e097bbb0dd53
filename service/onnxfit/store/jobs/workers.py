"""The list of live workers. Each renews its own entry, and one that stops doing so drops out."""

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
    """What a worker lists about itself: where it runs, and what it can give a job."""

    host: str
    process: str  # the name of its process's scratch folder
    capacity: Capacity
    cores: Cores
    threads: int


_TIMES = {"last_seen_at": Now(), "expires_at": Now() + sa.bindparam("seconds")}
_BEAT = sa.update(workers).where(workers.c.id == sa.bindparam("worker_id")).values(_TIMES)


def beat(tx: sa.Connection, id: str, offer: Offer, seconds: float) -> None:
    """List the worker for `seconds` more. Adding a new entry also clears away the expired ones."""
    values = vars(offer) | {"capacity": offer.capacity.model_dump_json(), "machine": offer.cores.machine}
    values["seconds"] = seconds
    if not tx.execute(_BEAT, values | {"worker_id": id}).rowcount:
        tx.execute(sa.delete(workers).where(workers.c.expires_at < Now()))
        tx.execute(sa.insert(workers).values(id=id, created_at=Now(), **_TIMES), values)


def on_machine(tx: sa.Connection, machine: str, but: str) -> list[tuple[str, Cores]]:
    """The process and the cores of each live worker on a machine, except the one with the id `but`."""
    query = sa.select(workers.c.process, workers.c.cores).filter_by(machine=machine)
    query = query.where(workers.c.id != but, workers.c.expires_at >= Now())
    return [(process, Cores.model_validate(cores)) for process, cores in tx.execute(query)]


def leave(tx: sa.Connection, id: str) -> None:
    """Take a worker off the list."""
    tx.execute(sa.delete(workers).where(workers.c.id == id))


def page(tx: sa.Connection, cursor: str | None, limit: int) -> Page[Worker]:
    """List the live workers. One that runs another project's job shows as busy, without the job's id."""
    running_job = (
        sa.select(jobs.c.id).where(jobs.c.status == inline("running"), jobs.c.worker_id == workers.c.id).limit(1)
    )
    job_id = running_job.where(visible(tx, jobs)).scalar_subquery().label("job_id")
    query = sa.select(workers, running_job.exists().label("busy"), job_id).where(workers.c.expires_at >= Now())
    return page_of(tx, query, lambda row: Worker.model_validate({**row, **json.loads(row["capacity"])}), cursor, limit)
