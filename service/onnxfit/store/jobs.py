"""Jobs as users see them: submit, read, cancel, delete. What workers do to them is in `queue`."""

import sqlalchemy as sa

from onnxfit.errors import Conflict
from onnxfit.messages import CheckedSpec
from onnxfit.store import inputs
from onnxfit.store.database import Now, announce
from onnxfit.store.resources import UNFINISHED, Job, Page, Status
from onnxfit.store.rows import new_id, page_of, row_of
from onnxfit.store.tables import jobs

QUEUED_TOPIC = "queued"  # a job's end is announced under its id


def submit(tx: sa.Connection, checked: CheckedSpec) -> Job:
    id = new_id("job")
    tx.execute(
        sa.insert(jobs).values(
            id=id,
            created_at=Now(),
            status="queued",
            spec=checked.spec,
            wanted_device=checked.spec.device,
            progress=checked.progress,
            rows_trained=0,
            warnings=checked.warnings,
            attempt=0,
            crashes=0,
            cancel_requested=False,
        )
    )
    inputs.reserve(tx, id, checked.spec.references())
    announce(tx, QUEUED_TOPIC)
    return get(tx, id)


def get(tx: sa.Connection, id: str) -> Job:
    return _job(row_of(tx, jobs, id))


def page(tx: sa.Connection, cursor: str | None, limit: int, status: Status | None = None) -> Page[Job]:
    query = sa.select(jobs).where(jobs.c.status == status) if status else sa.select(jobs)
    return page_of(tx, query, _job, cursor, limit)


def cancel(tx: sa.Connection, id: str) -> Job:
    """A job that a worker holds only gets a flag: the worker ends it, after a checkpoint."""
    unfinished = sa.update(jobs).where(jobs.c.id == id, jobs.c.status.in_(UNFINISHED))
    tx.execute(unfinished.values(cancel_requested=True))
    unattended = sa.or_(jobs.c.status == "queued", jobs.c.lease_expires_at < Now())
    if tx.execute(unfinished.where(unattended).values(status="cancelled", finished_at=Now())).rowcount:
        announce(tx, id)
    job = get(tx, id)
    if job.status in ("succeeded", "failed"):
        raise Conflict(f"Job {id} has already {job.status}, so there is nothing to cancel.", "job_ended")
    return job


def delete(tx: sa.Connection, id: str) -> None:
    """Its curves and checkpoint go with it. Its retrained model stays."""
    if (status := row_of(tx, jobs, id)["status"]) in UNFINISHED:
        raise Conflict(f"Job {id} is still {status}. Cancel it first.", "job_unfinished")
    inputs.delete_unless_needed(tx, jobs, id)


def _job(row: sa.RowMapping) -> Job:
    rank = {"rank": 0, "host": row["host"], "device": row["device"], "rows": row["rows_trained"]}
    return Job.model_validate({**row, "ranks": [rank] if row["device"] else [], "attempt": max(row["attempt"], 1)})
