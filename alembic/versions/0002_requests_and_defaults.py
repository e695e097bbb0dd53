"""Keeps each job's request, and writes into older jobs' specs the defaults that they ran with."""

from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"

_JOBS = sa.table("jobs", sa.column("seq", sa.BigInteger()), sa.column("spec", sa.JSON()))
_AT_ONCE = 1000


def upgrade() -> None:
    op.add_column("jobs", sa.Column("request", sa.JSON(none_as_null=True), nullable=True))
    connection, last = op.get_bind(), -1
    update = sa.update(_JOBS).where(_JOBS.c.seq == sa.bindparam("place")).values(spec=sa.bindparam("pinned"))
    following = sa.select(_JOBS).order_by(_JOBS.c.seq).limit(_AT_ONCE)
    while rows := connection.execute(following.where(_JOBS.c.seq > last)).all():
        connection.execute(update, [{"place": seq, "pinned": _pinned(spec)} for seq, spec in rows])
        last = rows[-1].seq


def _pinned(spec: dict[str, Any]) -> dict[str, Any]:
    """An unfinished job goes on as it began, and posting any job's spec again repeats it."""
    pinned = spec | {"absent_classes": "forget", "keep_zeros": False, "mismatch": "train"}
    pinned["losses"] = [loss | {"keep_noise": True} for loss in spec["losses"]]
    if spec.get("validation"):
        pinned["validation"] = spec["validation"] | {"duplicates": "apart", "by_time": False}
    if spec.get("head"):
        pinned["head"] = spec["head"] | {"numbered": False}
    return pinned
