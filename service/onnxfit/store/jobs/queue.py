"""The job queue: every change that a worker makes to a job. What users do to jobs is in `records`.

    queued  -> running      `claim`
    running -> succeeded    `succeed`
    running -> failed       `fail`, or a crash with no retries left
    running -> queued       `hand_back` and `set_aside` use up no retry; `retry_or_fail` and `recover_*` do
    running -> cancelled    in place of going back to the queue, if a cancel was requested

A worker holds a job by a lease, and each of its writes first checks that the lease still stands. The attempt's number
is the fencing token that keeps a former holder out. So an expired lease can stand until some worker ends it, and an
outage of the database costs no job its attempt.
"""

from collections.abc import Collection, Container
from dataclasses import dataclass
from functools import cache
from typing import Any

import sqlalchemy as sa

from onnxfit.schemas.descriptions import Notice, Progress
from onnxfit.schemas.job_protocol import CurvePoints, Report
from onnxfit.schemas.resources import Level, Result
from onnxfit.store.blobs import references
from onnxfit.store.blobs.storage import Content
from onnxfit.store.db import counters
from onnxfit.store.db.database import Now, announce, draw_on_reserve
from onnxfit.store.db.tables import curve_chunks, jobs, workers
from onnxfit.store.jobs import curves, fairness, logs, matching
from onnxfit.store.jobs.records import QUEUED_TOPIC, at_rest, end

# These are built once, since building a statement takes longer than PostgreSQL takes to run it.
_LEASE_STANDS = sa.and_(jobs.c.id == sa.bindparam("held_id"), jobs.c.attempt == sa.bindparam("held_attempt"))
_LEASE_STANDS &= jobs.c.status == "running"
_LOCK_JOB = sa.select(jobs).where(_LEASE_STANDS).with_for_update()
_IS_CANCELLED = sa.select(jobs.c.cancel_requested).where(_LEASE_STANDS)
_RENEW = sa.update(jobs).where(_LEASE_STANDS).values(lease_expires_at=Now() + sa.bindparam("seconds"))
_SETTLE_THREADS = (
    sa.update(jobs).where(_LEASE_STANDS).values(threads=sa.func.coalesce(jobs.c.threads, sa.bindparam("offered")))
)
_SETTLE_THREADS = _SETTLE_THREADS.returning(jobs.c.threads)
_UPDATE = sa.update(jobs).where(jobs.c.seq == sa.bindparam("held_seq"))
_RUNNING = sa.select(jobs).where(jobs.c.status == "running").with_for_update(skip_locked=True)
_ABANDONED = _RUNNING.where(jobs.c.lease_expires_at < Now())


@dataclass(frozen=True)
class Lease:
    """A worker's right to run one attempt at a job."""

    job_id: str
    attempt: int
    project: str
    worker_id: str


class LeaseLost(Exception):
    """The lease was ended, and the job may be another worker's by now."""


def claim(tx: sa.Connection, worker_id: str, host: str, runnable: Container[str], seconds: float) -> Lease | None:
    """Lease the next waiting job for `seconds`, of those whose `wanted_device` is in `runnable`.

    A job that has run before is set back to its last checkpoint. Returns None if no such job waits.
    """
    claimant = {"worker_id": worker_id, "host": host, "seconds": seconds}
    for line in fairness.lines(tx, runnable):
        row = tx.execute(_take_first(tx.dialect.name), line | claimant).first()
        if not row:  # other workers have just taken this line's jobs
            continue
        lease = Lease(row.id, row.attempt, row.project, worker_id)
        if row.attempt > 1:
            whole_row = _lock_job(tx, lease)
            _rewind(tx, whole_row)
            _update(tx, whole_row, wanted_device=matching.without_room(whole_row.wanted_device))
        _log(tx, row, "info", f"Attempt {row.attempt} starts on {host}, from {_starting_point(tx, row)}.")
        counters.observe(tx, "job_wait_seconds", row.claimed_at - row.queued_at)
        return lease
    return None


def lease_of(tx: sa.Connection, worker_id: str, seconds: float) -> Lease | None:
    """Find and renew a lease that a worker holds without knowing of it, as when the answer to its claim was lost."""
    held = sa.update(jobs).where(jobs.c.status == "running", jobs.c.worker_id == worker_id)
    rows = tx.execute(held.values(lease_expires_at=Now() + seconds).returning(jobs)).all()
    if not rows:
        return None
    _rewind(tx, rows[0])  # the lease may belong to an attempt that had made progress, and was dropped
    return Lease(rows[0].id, rows[0].attempt, rows[0].project, worker_id)


def settle_threads(tx: sa.Connection, lease: Lease, offered: int) -> int:
    """Fix the job's thread count, and return it.

    Every attempt gets as many threads as the first was offered, since the count changes how sums are rounded.
    """
    return int(tx.execute(_SETTLE_THREADS, _lease_parameters(lease) | {"offered": offered}).scalar_one())


def renew(tx: sa.Connection, lease: Lease, seconds: float) -> None:
    """Extend the lease to `seconds` from now. Raises `LeaseLost` if it no longer stands."""
    if not tx.execute(_RENEW, _lease_parameters(lease) | {"seconds": seconds}).rowcount:
        raise LeaseLost


def cancel_requested(tx: sa.Connection, lease: Lease) -> bool:
    """Whether a user has asked to cancel the job. Raises `LeaseLost` if the lease no longer stands."""
    requested = tx.scalar(_IS_CANCELLED, _lease_parameters(lease))
    if requested is None:
        raise LeaseLost
    return requested


def record(
    tx: sa.Connection, lease: Lease, report: Report, checkpoint: Content | None = None, *, repeated: bool = False
) -> None:
    """Store a report from the training process: its progress, warnings, checkpoint and curve points.

    `checkpoint` is the content of its checkpoint file, which the caller is adding to the storage. A report that is
    `repeated` may have been stored already, by a commit whose answer was lost.
    """
    row = _lock_job(tx, lease)
    progress = report.progress or Progress.model_validate(row.progress)
    rows_trained = row.rows_trained if report.rows_trained is None else report.rows_trained
    changes: dict[str, Any] = {"progress": progress, "rows_trained": rows_trained}
    if report.activity:  # it is kept out of `progress`, which a checkpoint takes
        changes["progress"] = progress.model_copy(update=dict(report.activity))
    for line in report.log_lines:
        _log(tx, row, "info", line)
    if report.spec:
        changes |= {"spec": report.spec, "wanted_device": matching.wanted_by(report.spec)}
    if report.ranks:
        changes["ranks"] = report.ranks
    if report.device and report.device != row.device:
        changes["device"] = report.device
        _log(tx, row, "info", f"It trains on {report.device}.")
    if report.warnings:
        changes["warnings"] = _with_warnings(tx, row, report.warnings)
    if checkpoint and not _is_last_checkpoint(tx, row, checkpoint):
        changes |= _attach_checkpoint(tx, row, checkpoint, progress, rows_trained)
    for points in report.curves:
        if not (repeated and _has_points(tx, row, points)):
            curves.append(tx, row.id, points)
    # A report without rows only says where training begins. For a resumed job that is not step 0, yet no work was done.
    if report.rows_trained is not None:
        done = {"steps_trained": progress.step - row.progress["step"], "rows_trained": rows_trained - row.rows_trained}
        counters.add(tx, {(name, ""): amount for name, amount in done.items() if amount > 0})
    _update(tx, row, **changes)


def warn(tx: sa.Connection, lease: Lease, notice: Notice) -> None:
    """Add a warning to the job, unless it has the same one already. This works on a full disk too."""
    draw_on_reserve(tx)
    row = _lock_job(tx, lease)
    _update(tx, row, warnings=_with_warnings(tx, row, [notice]))


def log_output(tx: sa.Connection, lease: Lease, printed: list[str]) -> None:
    """Add what the training process printed to the job's log."""
    row = _lock_job(tx, lease)
    for text in printed:
        _log(tx, row, "warning", f"The job's process printed: {text}")


def log_lines(tx: sa.Connection, lease: Lease, lines: list[str]) -> None:
    """Add an attempt's last lines to the job's log. This works on a full disk too, as handing the job back does."""
    draw_on_reserve(tx)
    row = _lock_job(tx, lease)
    for line in lines:
        _log(tx, row, "info", line)


def discard_checkpoint(tx: sa.Connection, lease: Lease, damaged: Content) -> None:
    """Drop a damaged last checkpoint, and set the job back to the one before it, or to its start."""
    row = _lock_job(tx, lease)
    if not _is_last_checkpoint(tx, row, damaged):
        return  # an earlier try has dropped it
    references.rename(tx, row.id, references.EARLIER_CHECKPOINT, references.CHECKPOINT)
    earlier = row.earlier_checkpoint or {"progress": None, "rows": None}
    _update(
        tx,
        row,
        checkpoint_progress=earlier["progress"],
        checkpoint_rows_trained=earlier["rows"],
        earlier_checkpoint=None,
    )
    set_back = _lock_job(tx, lease)
    _rewind(tx, set_back)
    detail = (
        f"The checkpoint of step {row.checkpoint_progress['step']:,} was damaged or missing, so the job went back to "
        f"{_starting_point(tx, set_back)}. The storage may be failing."
    )
    warn(tx, lease, Notice(code="checkpoint_damaged", detail=detail))


def drop_earlier_checkpoint(tx: sa.Connection, lease: Lease) -> None:
    """Free the checkpoint before the last. It is only a fallback, so it is the first thing to give up for room."""
    draw_on_reserve(tx)
    if (row := _lock_job(tx, lease)).earlier_checkpoint:
        references.release(tx, row.id, references.EARLIER_CHECKPOINT)
        _update(tx, row, earlier_checkpoint=None)


def succeed(tx: sa.Connection, lease: Lease, result: Result) -> None:
    """End the job with its result."""
    end(tx, _lock_job(tx, lease), "succeeded", result=result)


def fail(tx: sa.Connection, lease: Lease, error: Notice) -> None:
    """End the job with an error, whatever retries it has left."""
    end(tx, _lock_job(tx, lease), "failed", error=error)


def hand_back(tx: sa.Connection, lease: Lease, why: str = "The job was handed back.") -> None:
    """Queue a job again that stopped through no fault of its own, at no cost in retries.

    If a cancel was requested, the job ends instead. `why` goes to its log.
    """
    draw_on_reserve(tx)
    row = _lock_job(tx, lease)
    if not row.cancel_requested:
        _log(tx, row, "info", why)
    _requeue(tx, row)


def set_aside(tx: sa.Connection, lease: Lease, cause: Notice, free_bytes: int, seconds: float) -> None:
    """Hand back a job that lacks disk space.

    Others go first, until a worker has `free_bytes` or `seconds` have passed.
    """
    warn(tx, lease, cause)
    row = _lock_job(tx, lease)
    _update(tx, row, wanted_device=matching.wanted_with_room(row.wanted_device, free_bytes, seconds))
    hand_back(tx, lease, "The attempt ran out of room, and the job is queued again.")


def retry_or_fail(tx: sa.Connection, lease: Lease, cause: Notice, retries: int) -> None:
    """Record a crash. The job is queued again, or fails if it has used up its `retries`."""
    _retry_or_fail(tx, _lock_job(tx, lease), cause, retries)


def recover_abandoned(tx: sa.Connection, retries: int) -> None:
    """Treat each job whose lease has expired as crashed."""
    _recover(tx, _ABANDONED, "went silent and lost its lease", retries)


def recover_from_dead(tx: sa.Connection, processes: Collection[str], retries: int) -> None:
    """Remove the workers of dead processes, and treat their jobs as crashed.

    It does not wait for their leases to expire, so that a job keeps its turn after a restart.
    """
    dead = sa.delete(workers).where(workers.c.process.in_(processes)).returning(workers.c.id)
    if ids := tx.scalars(dead).all():
        _recover(tx, _RUNNING.where(jobs.c.worker_id.in_(ids)), "died", retries)


@cache
def _take_first(dialect: str) -> sa.Update:
    """The one statement that picks a line's oldest job and marks it as running."""
    taken = sa.update(jobs).where(jobs.c.seq == fairness.first_free(dialect))
    return taken.values(
        status="running",
        attempt=jobs.c.attempt + 1,
        device=None,
        ranks=None,
        lease_expires_at=Now() + sa.bindparam("seconds"),
        claimed_at=Now(),
        started_at=sa.func.coalesce(jobs.c.started_at, Now()),
    ).returning(*jobs.c["id", "attempt", "project", "claimed_at", "queued_at", "spec", "checkpoint_progress"])


def _lock_job(tx: sa.Connection, lease: Lease) -> sa.Row[Any]:
    """Return the job's row, locked until the transaction ends. Raises `LeaseLost` if the lease no longer stands."""
    row = tx.execute(_LOCK_JOB, _lease_parameters(lease)).first()
    if row is None:
        raise LeaseLost
    return row


def _lease_parameters(lease: Lease) -> dict[str, Any]:
    return {"held_id": lease.job_id, "held_attempt": lease.attempt}


def _update(tx: sa.Connection, row: sa.Row[Any], **changes: Any) -> None:
    tx.execute(_UPDATE, {"held_seq": row.seq, **changes})


def _log(tx: sa.Connection, row: sa.Row[Any], level: Level, message: str) -> None:
    logs.append(tx, row.id, row.attempt, level, message)


def _recover(tx: sa.Connection, abandoned: sa.Select[Any], what_happened: str, retries: int) -> None:
    for row in tx.execute(abandoned).all():
        cause = Notice(code="worker_lost", detail=f"The job's worker on {row.host} {what_happened}.")
        _retry_or_fail(tx, row, cause, retries)


def _retry_or_fail(tx: sa.Connection, row: sa.Row[Any], cause: Notice, retries: int) -> None:
    _log(tx, row, "error", f"Attempt {row.attempt} failed ({cause.code}): {cause.detail}")
    if row.cancel_requested:
        end(tx, row, "cancelled")
    elif row.crashes < retries:
        counters.add(tx, {("job_retries", cause.code): 1})
        _requeue(tx, row, crashes=row.crashes + 1)
    else:
        detail = f"{cause.detail} The job was given up after attempt {row.attempt}."
        end(tx, row, "failed", error=Notice(code=cause.code, detail=detail))


def _requeue(tx: sa.Connection, row: sa.Row[Any], **changes: Any) -> None:
    """Put the job back in the queue, or end it if a cancel was requested."""
    if row.cancel_requested:
        end(tx, row, "cancelled")
    else:
        queued = _UPDATE.values(status="queued", queued_at=Now(), progress=at_rest(row.progress), **changes)
        tx.execute(queued, {"held_seq": row.seq})
        announce(tx, QUEUED_TOPIC)


def _attach_checkpoint(
    tx: sa.Connection, row: sa.Row[Any], checkpoint: Content, progress: Progress, rows_trained: int
) -> dict[str, Any]:
    """Make this the job's last checkpoint, and keep the one before as a fallback. Returns the row's changes."""
    changes: dict[str, Any] = {"checkpoint_progress": progress, "checkpoint_rows_trained": rows_trained}
    previous_step = 0
    if row.checkpoint_progress:
        previous_step = row.checkpoint_progress["step"]
        references.rename(tx, row.id, references.CHECKPOINT, references.EARLIER_CHECKPOINT)
        changes["earlier_checkpoint"] = {"progress": row.checkpoint_progress, "rows": row.checkpoint_rows_trained}
    references.attach(tx, row.id, references.CHECKPOINT, checkpoint)
    _log(tx, row, "info", f"A checkpoint was saved at step {progress.step:,}.")
    # A long job may be interrupted any number of times, as long as it makes progress in between.
    if progress.step > previous_step:
        changes["crashes"] = 0
    return changes


def _is_last_checkpoint(tx: sa.Connection, row: sa.Row[Any], content: Content) -> bool:
    last = references.find(tx, row.id, references.CHECKPOINT)
    return last is not None and last.sha256 == content.sha256


def _rewind(tx: sa.Connection, row: sa.Row[Any]) -> None:
    """Set the job's progress and curves back to its last checkpoint."""
    if row.checkpoint_progress:
        progress = Progress.model_validate(row.checkpoint_progress)
        curves.drop_after(tx, row.id, progress.step)
    else:
        progress = Progress(epochs=row.progress["epochs"], steps=row.progress["steps"])
        curves.drop_after(tx, row.id, -1)
    _update(tx, row, progress=progress, rows_trained=row.checkpoint_rows_trained or 0)


def _starting_point(tx: sa.Connection, row: sa.Row[Any]) -> str:
    """Where the job's next attempt begins, in words."""
    if row.checkpoint_progress:
        return f"step {row.checkpoint_progress['step']:,}"
    if resume_from := row.spec.get("resume_from"):
        checkpoint = tx.execute(sa.select(jobs.c.checkpoint_progress).filter_by(id=resume_from)).scalar_one()
        return f"step {checkpoint['step']:,} of {resume_from}"
    return "step 0"


def _has_points(tx: sa.Connection, row: sa.Row[Any], points: CurvePoints) -> bool:
    """Whether these points have been stored already."""
    curve = sa.select(sa.func.max(curve_chunks.c.last_step))
    last = tx.scalar(curve.filter_by(job_id=row.id, per=points.per, name=points.name.encode(errors="replace")))
    return last is not None and len(points.step) > 0 and last >= points.step[0]


def _with_warnings(tx: sa.Connection, row: sa.Row[Any], notices: list[Notice]) -> list[dict[str, str]]:
    """The job's warnings with the new ones among `notices` added. Those are logged too."""
    warnings = list(row.warnings)
    for notice in notices:
        if notice.model_dump() not in warnings:
            warnings.append(notice.model_dump())
            _log(tx, row, "warning", f"{notice.code}: {notice.detail}")
    return warnings
