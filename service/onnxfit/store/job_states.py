"""A cheap look at many jobs at once, to tell which have changed."""

from collections.abc import Sequence
from typing import NamedTuple

import sqlalchemy as sa

from onnxfit.store.database import visible
from onnxfit.store.tables import jobs

_IDS_AT_ONCE = 10_000  # both databases limit a statement's parameters


class JobState(NamedTuple):
    status: str
    claims: int
    progress: str  # as stored, since it is only compared


def states_of(tx: sa.Connection, ids: Sequence[str]) -> dict[str, JobState]:
    """Jobs that do not exist are left out."""
    query = sa.select(jobs.c.id, jobs.c.status, jobs.c.attempt, sa.cast(jobs.c.progress, sa.Text))
    query = query.where(visible(tx, jobs))
    return {
        id: JobState(status, claims, progress)
        for start in range(0, len(ids), _IDS_AT_ONCE)
        for id, status, claims, progress in tx.execute(query.where(jobs.c.id.in_(ids[start : start + _IDS_AT_ONCE])))
    }
