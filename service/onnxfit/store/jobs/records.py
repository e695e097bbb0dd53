"""Jobs as users see them: submit, read, cancel, delete. What workers do to them is in `queue`."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import sqlalchemy as sa

from onnxfit.errors import Conflict
from onnxfit.schemas.descriptions import Activity, Notice
from onnxfit.schemas.resources import UNFINISHED, Job, JobPlan, Page, Result, Status
from onnxfit.store.blobs import references
from onnxfit.store.catalog import inputs
from onnxfit.store.db import counters
from onnxfit.store.db.database import Now, announce, draw_on_reserve, lock, owning_project, visible
from onnxfit.store.db.queries import new_id, page_of, row_of
from onnxfit.store.db.tables import jobs
from onnxfit.store.jobs import earlier_curves, logs, matching

QUEUED_TOPIC = "queued"  # a job's end is announced under its id
_INSERT = sa.insert(jobs).values(created_at=Now(), queued_at=Now())
_END = sa.update(jobs).where(jobs.c.seq == sa.bindparam("ended_seq")).values(finished_at=Now())
_END = _END.returning(jobs.c.finished_at)
_IDS_AT_ONCE = 10_000  # both databases limit a statement's parameters


class JobState(NamedTuple):
    """The little that a watcher needs to tell whether a job has changed."""

    status: str
    claims: int  # how often it has been claimed
    progress: str  # as stored, since it is only compared


def submit(
    tx: sa.Connection,
    checked: JobPlan,
    request: dict[str, Any] | None = None,
    prepared: Mapping[str, str] | None = None,
) -> Job:
    """Queue a job, and keep its inputs from being deleted until it ends.

    `prepared` has the hash of each file that was made from its data, by its key.
    """
    id = new_id("job")
    row = {
        "id": id,
        "project": owning_project(tx),
        "status": "queued",
        "spec": checked.spec,
        "request": request,
        "wanted_device": matching.wanted_by(checked.spec),
        "progress": checked.progress,
        "rows_trained": 0,
        "warnings": checked.warnings,
        "attempt": 0,
        "crashes": 0,
        "cancel_requested": False,
    }
    tx.execute(_INSERT, row)
    inputs.reserve(tx, id, checked.spec.references())
    for key, sha256 in (prepared or {}).items():
        references.refer(tx, id, key, sha256, counts=False)
    logs.append(tx, id, 1, "info", "The job was accepted.")
    counters.add(tx, {("jobs_submitted", ""): 1})
    announce(tx, QUEUED_TOPIC)
    return get(tx, id)


def get(tx: sa.Connection, id: str) -> Job:
    job = _job(row_of(tx, jobs, id))
    _explain_waiting(tx, [job])
    return job


def page(tx: sa.Connection, cursor: str | None, limit: int, status: Status | None = None) -> Page[Job]:
    """List jobs, newest first."""
    query = sa.select(jobs)
    if status:
        query = query.where(jobs.c.status == status)
    listing = page_of(tx, query, _job, cursor, limit)
    _explain_waiting(tx, listing.items)
    return listing


def states_of(tx: sa.Connection, ids: Sequence[str]) -> dict[str, JobState]:
    """Read the state of many jobs at once, by id. Jobs that do not exist are left out."""
    query = sa.select(jobs.c.id, jobs.c.status, jobs.c.attempt, sa.cast(jobs.c.progress, sa.Text))
    query = query.where(visible(tx, jobs))
    states = {}
    for start in range(0, len(ids), _IDS_AT_ONCE):
        batch = ids[start : start + _IDS_AT_ONCE]
        for id, status, claims, progress in tx.execute(query.where(jobs.c.id.in_(batch))):
            states[id] = JobState(status, claims, progress)
    return states


def cancel(tx: sa.Connection, id: str) -> Job:
    """Cancel a job. It ends at once if it is queued, or its lease has expired.

    A job that a worker holds only gets a flag: the worker ends it, after a checkpoint.
    """
    row_of(tx, jobs, id)  # raises unless this project has such a job
    draw_on_reserve(tx)
    unattended = sa.or_(jobs.c.status == "queued", jobs.c.lease_expires_at < Now()).label("unattended")
    unfinished = sa.select(jobs, unattended).where(jobs.c.id == id, jobs.c.status.in_(UNFINISHED))
    if row := tx.execute(unfinished.with_for_update()).first():
        if not row.cancel_requested:
            tx.execute(sa.update(jobs).where(jobs.c.seq == row.seq).values(cancel_requested=True))
            logs.append(tx, id, max(row.attempt, 1), "info", "A cancel was requested.")
        if row.unattended:
            end(tx, row, "cancelled")
    job = get(tx, id)
    if job.status in ("succeeded", "failed"):
        raise Conflict(f"Job {id} has already {job.status}, so there is nothing to cancel.", "job_ended")
    return job


def end(
    tx: sa.Connection, row: sa.Row[Any], status: Status, result: Result | None = None, error: Notice | None = None
) -> None:
    """Give a job its final status, and free what only a running job needs.

    Every job ends through this function. The caller has locked its row.
    """
    progress = at_rest(row.progress)
    changes = {"status": status, "progress": progress, "result": result, "error": error, "earlier_checkpoint": None}
    finished_at = tx.execute(_END, {"ended_seq": row.seq, **changes}).scalar_one()
    if row.earlier_checkpoint:
        references.release(tx, row.id, references.EARLIER_CHECKPOINT)
    for key in inputs.prepared_files(tx, row.id):
        references.release(tx, row.id, key)
    counters.add(tx, {("jobs_ended", status): 1})
    if row.started_at is not None:
        counters.observe(tx, "job_run_seconds", finished_at - row.started_at)
    attempt = max(row.attempt, 1)
    if error:
        counters.add(tx, {("job_failures", error.code): 1})
        logs.append(tx, row.id, attempt, "error", f"The job failed ({error.code}): {error.detail}")
    elif result:
        logs.append(tx, row.id, attempt, "info", "The job succeeded.")
    else:
        logs.append(tx, row.id, attempt, "info", "The job was cancelled.")
    announce(tx, row.id)


def at_rest(progress: dict[str, Any]) -> dict[str, Any]:
    """Return a stored progress without what holds only while an attempt runs."""
    return progress | {"eta_seconds": None, **dict(Activity())}


def delete(tx: sa.Connection, id: str, folder: Path | None = None) -> None:
    """Delete an ended job with its curves and checkpoint. Long curves are spooled through `folder`.

    Its retrained model stays, and the jobs that resumed from it keep their earlier curves.
    """
    lock(tx, f"jobs of {owning_project(tx)}")  # or its successor could be deleted while it is handed the curves
    if (status := row_of(tx, jobs, id)["status"]) in UNFINISHED:
        raise Conflict(f"Job {id} is still {status}. Cancel it first.", "job_unfinished")
    taken_over = earlier_curves.of_successors(tx, id, folder)
    inputs.delete_unless_needed(tx, jobs, id)
    earlier_curves.keep(tx, taken_over)  # last, so that the copies can take the room that was freed


def _job(row: sa.RowMapping) -> Job:
    """Turn a row into the job that the API shows."""
    if row["device"] and row["spec"].get("replicas", 1) == 1:  # ranks are stored only for a job with several
        ranks = [{"rank": 0, "host": row["host"], "device": row["device"], "rows": row["rows_trained"]}]
    else:
        ranks = row["ranks"] or []
    derived = {"ranks": ranks, "attempt": max(row["attempt"], 1), "checkpoint": row["checkpoint_progress"]}
    if row["status"] == "queued":
        derived["waiting"] = matching.why_set_aside(row["wanted_device"])
    return Job.model_validate({**row, **derived})


def _explain_waiting(tx: sa.Connection, shown: list[Job]) -> None:
    """Set `waiting` on each queued job that no live worker can run."""
    if queued := [job for job in shown if job.status == "queued"]:
        offers = matching.on_offer(tx)
        for job in queued:
            job.waiting = matching.why_waiting(job.spec, offers) or job.waiting
