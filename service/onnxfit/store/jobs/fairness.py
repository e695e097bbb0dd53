"""Picks the next waiting job. Projects take turns, so that one's long queue does not starve another's.

A line is one project's waiting jobs that have the same `wanted_device`, oldest first.
"""

from collections.abc import Container
from functools import cache, lru_cache
from typing import Any

import sqlalchemy as sa

from onnxfit.store.db.queries import inline, walk
from onnxfit.store.db.tables import jobs

_QUEUED: dict[sa.ColumnElement[Any], Any] = {jobs.c.status: inline("queued")}
_MOST_LINES = 64  # each is a column of one query
_MOST_RACING = 64  # workers that can claim from one line at once; one more finds nothing, and polls again


def lines(tx: sa.Connection, runnable: Container[str]) -> list[dict[str, str]]:
    """The lines that a worker can serve, in the order to try them, each as the parameters of `first_free`.

    First is the project with the fewest running jobs. On a tie, the one served longest ago goes first.
    """
    dialect = tx.dialect.name
    servable = [device for device in tx.scalars(_wanted_devices(dialect)).all() if device in runnable]
    # Each job that was set aside for room is a line of its own. Those have the longest names, and are cut first.
    devices = tuple(sorted(servable, key=len)[:_MOST_LINES])
    if not devices:
        return []
    ranked = []
    for project, running, last_served, *oldest_by_device in tx.execute(_project_stats(dialect, devices)):
        for device, oldest in zip(devices, oldest_by_device, strict=True):
            if oldest is not None:
                ranked.append((running, last_served or 0, oldest, project, device))
    return [{"line_project": project, "line_device": device} for *_, project, device in sorted(ranked)]


def first_free(dialect: str) -> sa.ScalarSelect[Any]:
    """Select the `seq` of a line's oldest job that no other worker is taking, and lock it for the transaction."""
    line = sa.bindparam("line_project", type_=sa.Text), sa.bindparam("line_device", type_=sa.Text)
    if dialect != "postgresql":
        return _front_of_line(dialect, *line, 1).scalar_subquery()
    front = _front_of_line(dialect, *line, _MOST_RACING).scalar_subquery()
    job = jobs.alias("free")
    # Adding "" and 0 hides these columns from the planner. With stale statistics, it would otherwise scan all
    # queued jobs by another index.
    is_still_queued = job.c.status + inline("") == inline("queued")
    free = sa.select(job.c.seq).where(job.c.seq == sa.any_(sa.func.array(front)), is_still_queued)
    return free.order_by(job.c.seq + inline(0)).limit(inline(1)).with_for_update(skip_locked=True).scalar_subquery()


def _distinct(dialect: str, column: sa.Column[str]) -> sa.CTE:
    """Select the column's distinct values among waiting jobs, and then a null.

    Hopping through the index from value to value costs the same for any length of queue, where DISTINCT does not.
    """
    first = walk(dialect, sa.select(column), _QUEUED, column, inline(1))
    values = sa.select(first.scalar_subquery().label(column.name)).cte("waiting", recursive=True)
    following = walk(dialect, sa.select(column), _QUEUED, column, inline(1), past=values.c[0]).scalar_subquery()
    return values.union_all(sa.select(following).where(values.c[0].is_not(None)))


@cache
def _wanted_devices(dialect: str) -> sa.Select[Any]:
    (wanted,) = _distinct(dialect, jobs.c.wanted_device).c
    return sa.select(wanted).where(wanted.is_not(None))


@lru_cache
def _project_stats(dialect: str, devices: tuple[str, ...]) -> sa.Select[*tuple[Any, ...]]:
    """Select the standing of each project that has waiting jobs.

    That is how many of its jobs run, when it was last served, and its oldest waiting job for each device.
    """
    waiting = _distinct(dialect, jobs.c.project)
    its_jobs = jobs.c.project == waiting.c.project
    subqueries = [
        sa.select(sa.func.count()).where(its_jobs, jobs.c.status == inline("running")).correlate(waiting),
        sa.select(sa.func.max(jobs.c.claimed_at)).where(its_jobs).correlate(waiting),
        *(_front_of_line(dialect, waiting.c.project, device, 1) for device in devices),
    ]
    columns = (query.scalar_subquery() for query in subqueries)
    return sa.select(waiting.c.project, *columns).where(waiting.c.project.is_not(None))


def _front_of_line(dialect: str, project: Any, device: Any, count: int) -> sa.Select[Any]:
    line = {**_QUEUED, jobs.c.project: project, jobs.c.wanted_device: device}
    return walk(dialect, sa.select(jobs.c.seq), line, jobs.c.seq, inline(count))
