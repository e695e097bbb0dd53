"""The job queue. A worker holds a job by a lease, and each of its writes first proves that the lease still stands.

A lease that has run out may be ended by anyone, and stands until then. It is the attempt's number that keeps a former
holder out, so an outage of the database costs no job its attempt.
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
from onnxfit.store.jobs.records import QUEUED_TOPIC, end


@dataclass(frozen=True)
class Lease:
    job_id: str
    attempt: int
    project: str
    worker_id: str


class LeaseLost(Exception):
    """The lease was ended, and the job may be another worker's by now."""


# Made once, since building a statement takes longer than PostgreSQL takes to run it.
_STANDS = sa.and_(jobs.c.id == sa.bindparam("held_id"), jobs.c.attempt == sa.bindparam("held_attempt"))
_STANDS &= jobs.c.status == "running"
_HOLD = sa.select(jobs).where(_STANDS).with_for_update()
_IS_CANCELLED = sa.select(jobs.c.cancel_requested).where(_STANDS)
_RENEW = sa.update(jobs).where(_STANDS).values(lease_expires_at=Now() + sa.bindparam("seconds"))
_SETTLE = sa.update(jobs).where(_STANDS).values(threads=sa.func.coalesce(jobs.c.threads, sa.bindparam("offered")))
_SETTLE = _SETTLE.returning(jobs.c.threads)
_UPDATE = sa.update(jobs).where(jobs.c.seq == sa.bindparam("held_seq"))
_RUNNING = sa.select(jobs).where(jobs.c.status == "running").with_for_update(skip_locked=True)
_ABANDONED = _RUNNING.where(jobs.c.lease_expires_at < Now())


def claim(tx: sa.Connection, worker_id: str, host: str, runnable: Container[str], seconds: float) -> Lease | None:
    """Take the next waiting job that wants what is `runnable`, and set it back to its last checkpoint."""
    taker = {"worker_id": worker_id, "host": host, "seconds": seconds}
    for line in fairness.lines(tx, runnable):
        if row := tx.execute(_take_first(tx.dialect.name), line | taker).first():
            lease = Lease(row.id, row.attempt, row.project, worker_id)
            if row.attempt > 1:
                held = _hold(tx, lease)
                _rewind(tx, held)
                _update(tx, held, wanted_device=matching.without_room(held.wanted_device))
            _log(tx, row, "info", f"Attempt {row.attempt} starts on {host}, from {_starting_point(tx, row)}.")
            counters.observe(tx, "job_wait_seconds", row.claimed_at - row.queued_at)
            return lease
    return None


@cache
def _take_first(dialect: str) -> sa.Update:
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


def lease_of(tx: sa.Connection, worker_id: str, seconds: float) -> Lease | None:
    """Renew the lease that a worker holds without knowing of it, if there is one."""
    held = sa.update(jobs).where(jobs.c.status == "running", jobs.c.worker_id == worker_id)
    rows = tx.execute(held.values(lease_expires_at=Now() + seconds).returning(jobs)).all()
    if not rows:
        return None
    _rewind(tx, rows[0])  # it may be that of an attempt that was dropped
    return Lease(rows[0].id, rows[0].attempt, rows[0].project, worker_id)


def settle_threads(tx: sa.Connection, lease: Lease, offered: int) -> int:
    """Every attempt gets as many as the first, since the number changes how sums are rounded."""
    return int(tx.execute(_SETTLE, _naming(lease) | {"offered": offered}).scalar_one())


def renew(tx: sa.Connection, lease: Lease, seconds: float) -> None:
    if not tx.execute(_RENEW, _naming(lease) | {"seconds": seconds}).rowcount:
        raise LeaseLost


def cancel_requested(tx: sa.Connection, lease: Lease) -> bool:
    requested = tx.scalar(_IS_CANCELLED, _naming(lease))
    if requested is None:
        raise LeaseLost
    return requested


def record(
    tx: sa.Connection, lease: Lease, report: Report, checkpoint: Content | None = None, *, repeated: bool = False
) -> None:
    """Keep a report. `checkpoint` is the content of its checkpoint file, which the caller is adding.

    If it is `repeated`, it may have been kept already, by a commit whose answer was lost.
    """
    row = _hold(tx, lease)
    progress = report.progress or Progress.model_validate(row.progress)
    if report.run:
        progress = progress.model_copy(update=dict(report.run))
    rows_trained = row.rows_trained if report.rows_trained is None else report.rows_trained
    changes: dict[str, Any] = {"progress": progress, "rows_trained": rows_trained}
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
        if row.checkpoint_progress:
            references.rename(tx, row.id, references.CHECKPOINT, references.EARLIER_CHECKPOINT)
            changes["earlier_checkpoint"] = {"progress": row.checkpoint_progress, "rows": row.checkpoint_rows_trained}
        references.attach(tx, row.id, references.CHECKPOINT, checkpoint)
        changes |= {"checkpoint_progress": progress, "checkpoint_rows_trained": rows_trained}
        _log(tx, row, "info", f"A checkpoint was saved at step {progress.step:,}.")
        # A long job may be interrupted any number of times, as long as it gets somewhere in between.
        if progress.step > (row.checkpoint_progress["step"] if row.checkpoint_progress else 0):
            changes["crashes"] = 0
    for points in report.curves:
        if not (repeated and _has_points(tx, row, points)):
            curves.append(tx, row.id, points)
    done = {"steps_trained": progress.step - row.progress["step"], "rows_trained": rows_trained - row.rows_trained}
    if report.rows_trained is not None:  # else it only tells where it begins, which for a resumed job is not step 0
        counters.add(tx, {(name, ""): amount for name, amount in done.items() if amount > 0})
    _update(tx, row, **changes)


def warn(tx: sa.Connection, lease: Lease, notice: Notice) -> None:
    draw_on_reserve(tx)
    row = _hold(tx, lease)
    _update(tx, row, warnings=_with_warnings(tx, row, [notice]))


def log_output(tx: sa.Connection, lease: Lease, printed: list[str]) -> None:
    row = _hold(tx, lease)
    for text in printed:
        _log(tx, row, "warning", f"The job's process printed: {text}")


def discard_checkpoint(tx: sa.Connection, lease: Lease, damaged: Content) -> None:
    """Set the job back to the checkpoint before this one, or to its start."""
    row = _hold(tx, lease)
    if not _is_last_checkpoint(tx, row, damaged):
        return
    references.rename(tx, row.id, references.EARLIER_CHECKPOINT, references.CHECKPOINT)
    earlier = row.earlier_checkpoint or {"progress": None, "rows": None}
    _update(
        tx,
        row,
        checkpoint_progress=earlier["progress"],
        checkpoint_rows_trained=earlier["rows"],
        earlier_checkpoint=None,
    )
    set_back = _hold(tx, lease)
    _rewind(tx, set_back)
    detail = (
        f"The checkpoint of step {row.checkpoint_progress['step']:,} was damaged or missing, so the job went back to "
        f"{_starting_point(tx, set_back)}. The storage may be failing."
    )
    warn(tx, lease, Notice(code="checkpoint_damaged", detail=detail))


def succeed(tx: sa.Connection, lease: Lease, result: Result) -> None:
    end(tx, _hold(tx, lease), "succeeded", result=result)


def fail(tx: sa.Connection, lease: Lease, error: Notice) -> None:
    end(tx, _hold(tx, lease), "failed", error=error)


def hand_back(tx: sa.Connection, lease: Lease, why: str = "The job was handed back.") -> None:
    """The job stopped through no fault of its own: it ends if that was a cancel, and else waits for another worker."""
    draw_on_reserve(tx)
    row = _hold(tx, lease)
    if not row.cancel_requested:
        _log(tx, row, "info", why)
    _requeue(tx, row)


def set_aside(tx: sa.Connection, lease: Lease, cause: Notice, free_bytes: int, seconds: float) -> None:
    """Hand back a job that lacks room. Others go first, until a worker has `free_bytes` or the time has passed."""
    warn(tx, lease, cause)
    row = _hold(tx, lease)
    _update(tx, row, wanted_device=matching.wanted_with_room(row.wanted_device, free_bytes, seconds))
    hand_back(tx, lease, "The attempt ran out of room, and the job is queued again.")


def drop_earlier_checkpoint(tx: sa.Connection, lease: Lease) -> None:
    """It only stands in for a last one that is damaged, so it is the first thing to give up for room."""
    draw_on_reserve(tx)
    if (row := _hold(tx, lease)).earlier_checkpoint:
        references.release(tx, row.id, references.EARLIER_CHECKPOINT)
        _update(tx, row, earlier_checkpoint=None)


def retry_or_fail(tx: sa.Connection, lease: Lease, cause: Notice, retries: int) -> None:
    _count_crash(tx, _hold(tx, lease), cause, retries)


def recover_abandoned(tx: sa.Connection, retries: int) -> None:
    """Treat each job whose lease has run out as crashed."""
    _recover(tx, _ABANDONED, "went silent and lost its lease", retries)


def recover_from_dead(tx: sa.Connection, processes: Collection[str], retries: int) -> None:
    """Without waiting for their leases, so that after a restart a job does not lose its turn."""
    dead = sa.delete(workers).where(workers.c.process.in_(processes)).returning(workers.c.id)
    if ids := tx.scalars(dead).all():
        _recover(tx, _RUNNING.where(jobs.c.worker_id.in_(ids)), "died", retries)


def _recover(tx: sa.Connection, abandoned: sa.Select[Any], what_happened: str, retries: int) -> None:
    for row in tx.execute(abandoned).all():
        cause = Notice(code="worker_lost", detail=f"The job's worker on {row.host} {what_happened}.")
        _count_crash(tx, row, cause, retries)


def _naming(lease: Lease) -> dict[str, Any]:
    return {"held_id": lease.job_id, "held_attempt": lease.attempt}


def _hold(tx: sa.Connection, lease: Lease) -> sa.Row[Any]:
    """The fence: the job's row, which no one else can change until the transaction ends."""
    row = tx.execute(_HOLD, _naming(lease)).first()
    if row is None:
        raise LeaseLost
    return row


def _is_last_checkpoint(tx: sa.Connection, row: sa.Row[Any], content: Content) -> bool:
    last = references.find(tx, row.id, references.CHECKPOINT)
    return last is not None and last.sha256 == content.sha256


def _has_points(tx: sa.Connection, row: sa.Row[Any], points: CurvePoints) -> bool:
    curve = sa.select(sa.func.max(curve_chunks.c.last_step))
    last = tx.scalar(curve.filter_by(job_id=row.id, per=points.per, name=points.name.encode(errors="replace")))
    return last is not None and len(points.step) > 0 and last >= points.step[0]


def _log(tx: sa.Connection, row: sa.Row[Any], level: Level, message: str) -> None:
    logs.append(tx, row.id, row.attempt, level, message)


def _with_warnings(tx: sa.Connection, row: sa.Row[Any], notices: list[Notice]) -> list[dict[str, str]]:
    warnings = list(row.warnings)
    for notice in notices:
        if notice.model_dump() not in warnings:
            warnings.append(notice.model_dump())
            _log(tx, row, "warning", f"{notice.code}: {notice.detail}")
    return warnings


def _starting_point(tx: sa.Connection, row: sa.Row[Any]) -> str:
    """Where the job's next attempt begins, in words."""
    if row.checkpoint_progress:
        return f"step {row.checkpoint_progress['step']:,}"
    if resume_from := row.spec.get("resume_from"):
        checkpoint = tx.execute(sa.select(jobs.c.checkpoint_progress).filter_by(id=resume_from)).scalar_one()
        return f"step {checkpoint['step']:,} of {resume_from}"
    return "step 0"


def _rewind(tx: sa.Connection, row: sa.Row[Any]) -> None:
    """Set the job's progress and curves back to its last checkpoint."""
    if row.checkpoint_progress:
        progress = Progress.model_validate(row.checkpoint_progress)
        curves.drop_after(tx, row.id, progress.step)
    else:
        progress = Progress(epochs=row.progress["epochs"], steps=row.progress["steps"])
        curves.drop_after(tx, row.id, -1)
    _update(tx, row, progress=progress, rows_trained=row.checkpoint_rows_trained or 0)


def _count_crash(tx: sa.Connection, row: sa.Row[Any], cause: Notice, retries: int) -> None:
    _log(tx, row, "error", f"Attempt {row.attempt} failed ({cause.code}): {cause.detail}")
    if row.crashes < retries or row.cancel_requested:
        if not row.cancel_requested:
            counters.add(tx, {("job_retries", cause.code): 1})
        _requeue(tx, row, crashes=row.crashes + 1)
    else:
        detail = f"{cause.detail} The job was given up after attempt {row.attempt}."
        end(tx, row, "failed", error=Notice(code=cause.code, detail=detail))


def _requeue(tx: sa.Connection, row: sa.Row[Any], **changes: Any) -> None:
    if row.cancel_requested:
        end(tx, row, "cancelled")
    else:
        tx.execute(_UPDATE.values(status="queued", queued_at=Now(), **changes), {"held_seq": row.seq})
        announce(tx, QUEUED_TOPIC)


def _update(tx: sa.Connection, row: sa.Row[Any], **changes: Any) -> None:
    tx.execute(_UPDATE, {"held_seq": row.seq, **changes})
