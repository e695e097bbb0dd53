"""The job queue. A worker holds a job by a lease, and each of its writes first proves that the lease still stands."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import sqlalchemy as sa

from onnxfit.messages import Report
from onnxfit.records import Notice, Progress
from onnxfit.store import curves, files
from onnxfit.store.database import Now, announce
from onnxfit.store.jobs import QUEUED_TOPIC
from onnxfit.store.resources import Result, Status
from onnxfit.store.storage import Content
from onnxfit.store.tables import jobs


@dataclass(frozen=True)
class Lease:
    job_id: str
    attempt: int


class LeaseLost(Exception):
    """The lease has run out, and the job may be another worker's by now."""


def claim(tx: sa.Connection, worker_id: str, host: str, devices: Collection[str], seconds: float) -> Lease | None:
    """Take the oldest waiting job whose spec asks for one of `devices`, and set it back to its last checkpoint."""
    oldest = (
        sa.select(jobs.c.seq)
        .where(jobs.c.status == "queued", jobs.c.wanted_device.in_(devices))
        .order_by(jobs.c.seq)
        .limit(1)
        .with_for_update(skip_locked=True)
        .correlate(None)
    )
    row = tx.execute(
        sa.update(jobs)
        .where(jobs.c.seq == oldest.scalar_subquery(), jobs.c.status == "queued")
        .values(
            status="running",
            attempt=jobs.c.attempt + 1,
            worker_id=worker_id,
            host=host,
            device=None,
            lease_expires_at=Now() + seconds,
            started_at=sa.func.coalesce(jobs.c.started_at, Now()),
        )
        .returning(jobs)
    ).first()
    if row is None:
        return None
    if row.attempt > 1:
        _rewind(tx, row)
    return Lease(row.id, row.attempt)


def renew(tx: sa.Connection, lease: Lease, seconds: float) -> None:
    if not tx.execute(sa.update(jobs).where(_stands(lease)).values(lease_expires_at=Now() + seconds)).rowcount:
        raise LeaseLost


def cancel_requested(tx: sa.Connection, lease: Lease) -> bool:
    requested = tx.scalar(sa.select(jobs.c.cancel_requested).where(_stands(lease)))
    if requested is None:
        raise LeaseLost
    return requested


def record(tx: sa.Connection, lease: Lease, report: Report, checkpoint: Content | None = None) -> None:
    """Keep a report. `checkpoint` is the content of its checkpoint file, which the caller is adding."""
    row = _hold(tx, lease)
    progress = report.progress or Progress.model_validate(row.progress)
    rows_trained = row.rows_trained if report.rows_trained is None else report.rows_trained
    changes: dict[str, Any] = {"progress": progress, "rows_trained": rows_trained}
    if report.spec:
        changes |= {"spec": report.spec, "wanted_device": report.spec.device}
    if report.device:
        changes["device"] = report.device
    if report.warnings:
        warnings = [*row.warnings, *(warning.model_dump() for warning in report.warnings)]
        changes["warnings"] = list({(each["code"], each["detail"]): each for each in warnings}.values())
    if checkpoint:
        files.attach(tx, row.id, files.CHECKPOINT, checkpoint)
        changes |= {"checkpoint_progress": progress, "checkpoint_rows_trained": rows_trained}
        # A long job may be interrupted any number of times, as long as it gets somewhere in between.
        if progress.step > (row.checkpoint_progress["step"] if row.checkpoint_progress else 0):
            changes["crashes"] = 0
    for points in report.curves:
        curves.append(tx, row.id, points)
    _update(tx, row, **changes)


def succeed(tx: sa.Connection, lease: Lease, result: Result) -> None:
    _end(tx, _hold(tx, lease), "succeeded", result=result)


def fail(tx: sa.Connection, lease: Lease, error: Notice) -> None:
    _end(tx, _hold(tx, lease), "failed", error=error)


def hand_back(tx: sa.Connection, lease: Lease) -> None:
    """The job stopped on request: it ends if that was a cancel, and else waits for another worker."""
    _requeue(tx, _hold(tx, lease))


def retry_or_fail(tx: sa.Connection, lease: Lease, cause: Notice, retries: int) -> None:
    _count_crash(tx, _hold(tx, lease), cause, retries)


def recover_abandoned(tx: sa.Connection, retries: int) -> None:
    """Treat each job whose lease has run out as crashed."""
    abandoned = sa.select(jobs).where(jobs.c.status == "running", jobs.c.lease_expires_at < Now())
    for row in tx.execute(abandoned.with_for_update(skip_locked=True)).all():
        cause = Notice(code="worker_lost", detail=f"The job's worker on {row.host} stopped answering.")
        _count_crash(tx, row, cause, retries)


def _stands(lease: Lease) -> sa.ColumnElement[bool]:
    return sa.and_(
        jobs.c.id == lease.job_id,
        jobs.c.attempt == lease.attempt,
        jobs.c.status == "running",
        jobs.c.lease_expires_at >= Now(),
    )


def _hold(tx: sa.Connection, lease: Lease) -> sa.Row[Any]:
    """The fence: the job's row, which no one else can change until the transaction ends."""
    row = tx.execute(sa.select(jobs).where(_stands(lease)).with_for_update()).first()
    if row is None:
        raise LeaseLost
    return row


def _rewind(tx: sa.Connection, row: sa.Row[Any]) -> None:
    if row.checkpoint_progress:
        progress = Progress.model_validate(row.checkpoint_progress)
        curves.drop_after(tx, row.id, progress.step)
    else:
        progress = Progress(epochs=row.progress["epochs"], steps=row.progress["steps"])
        curves.drop_after(tx, row.id, -1)
    _update(tx, row, progress=progress, rows_trained=row.checkpoint_rows_trained or 0)


def _count_crash(tx: sa.Connection, row: sa.Row[Any], cause: Notice, retries: int) -> None:
    if row.crashes < retries or row.cancel_requested:
        _requeue(tx, row, crashes=row.crashes + 1)
    else:
        detail = f"{cause.detail} The job was given up after attempt {row.attempt}."
        _end(tx, row, "failed", error=Notice(code=cause.code, detail=detail))


def _requeue(tx: sa.Connection, row: sa.Row[Any], **changes: Any) -> None:
    if row.cancel_requested:
        _end(tx, row, "cancelled")
    else:
        _update(tx, row, status="queued", **changes)
        announce(tx, QUEUED_TOPIC)


def _end(tx: sa.Connection, row: sa.Row[Any], status: Status, **changes: Any) -> None:
    _update(tx, row, status=status, finished_at=Now(), progress=row.progress | {"eta_seconds": None}, **changes)
    announce(tx, row.id)


def _update(tx: sa.Connection, row: sa.Row[Any], **changes: Any) -> None:
    tx.execute(sa.update(jobs).where(jobs.c.seq == row.seq).values(changes))
