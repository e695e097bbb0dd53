"""Each job's log: its attempts, their long phases and checkpoints, and what its process printed.

A long log keeps its first and its latest lines. One row between them counts those that were dropped.
"""

import sqlalchemy as sa

from onnxfit.schemas.resources import Level, LogLine, Page
from onnxfit.store.db.database import Now
from onnxfit.store.db.queries import page_of
from onnxfit.store.db.tables import job_logs

MOST_LINES = 1000
_FIRST_KEPT = 100
_LATEST_KEPT = 800  # fewer than would fit, so that lines are dropped many at a time
_MOST_CHARACTERS = 8000
_GAP = "gap"  # the level of the row whose message is that count
_LINE = {name: sa.bindparam(name, type_=job_logs.c[name].type) for name in ("job_id", "attempt", "level", "message")}
_COUNT = sa.select(sa.func.count()).where(job_logs.c.job_id == _LINE["job_id"]).scalar_subquery()
_INSERT_IF_ROOM = (
    sa.insert(job_logs)
    .from_select([*_LINE, "created_at"], sa.select(*_LINE.values(), Now()).where(_COUNT < MOST_LINES))
    .returning(job_logs.c.seq)
)


def append(tx: sa.Connection, job_id: str, attempt: int, level: Level, message: str) -> None:
    """Add a line to a job's log. The caller has inserted or locked the job's row."""
    storable = message[:_MOST_CHARACTERS].replace("\0", "\\0").encode(errors="backslashreplace").decode()
    line = {"job_id": job_id, "attempt": attempt, "level": level, "message": storable}
    if tx.scalar(_INSERT_IF_ROOM, line) is None:
        tx.execute(sa.insert(job_logs).values(created_at=Now()), line)
        _drop_the_middle(tx, job_id)


def page(tx: sa.Connection, job_id: str, cursor: str | None, limit: int) -> Page[LogLine]:
    """List a job's log, newest first. The caller has checked that the job belongs to its project."""
    return page_of(tx, sa.select(job_logs).filter_by(job_id=job_id), _line, cursor, limit)


def _drop_the_middle(tx: sa.Connection, job_id: str) -> None:
    """Shorten a full log, and turn the first of the dropped lines into the row that counts them."""
    in_order = tx.scalars(sa.select(job_logs.c.seq).filter_by(job_id=job_id).order_by(job_logs.c.seq)).all()
    gap, first_of_the_latest = in_order[_FIRST_KEPT], in_order[-_LATEST_KEPT]
    level, message = tx.execute(sa.select(job_logs.c.level, job_logs.c.message).filter_by(seq=gap)).one()
    between = (
        sa.delete(job_logs).filter_by(job_id=job_id).where(job_logs.c.seq.between(gap + 1, first_of_the_latest - 1))
    )
    dropped_before = int(message) if level == _GAP else 1  # a line that becomes the gap is dropped too
    dropped = dropped_before + tx.execute(between).rowcount
    tx.execute(sa.update(job_logs).filter_by(seq=gap).values(level=_GAP, message=str(dropped)))


def _line(row: sa.RowMapping) -> LogLine:
    if row["level"] == _GAP:
        message = f"{int(row['message']):,} lines were dropped here. A log keeps its first and its latest."
        return LogLine.model_validate({**row, "level": "warning", "message": message})
    return LogLine.model_validate(dict(row))
