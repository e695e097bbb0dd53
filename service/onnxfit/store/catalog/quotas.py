"""The limits on what one project may hold. They refuse new uploads and jobs, and never fail a job that was accepted."""

import sqlalchemy as sa

from onnxfit.errors import QueueFull, TooLarge
from onnxfit.schemas.resources import UNFINISHED
from onnxfit.store.blobs import references
from onnxfit.store.db.database import lock, owning_project
from onnxfit.store.db.tables import jobs

_UNFINISHED_JOBS = sa.select(sa.func.count()).where(
    jobs.c.project == sa.bindparam("project"), jobs.c.status.in_(UNFINISHED)
)


def take_turn(tx: sa.Connection) -> None:
    """Lock the project's quotas for this transaction, so that concurrent requests cannot pass a limit together."""
    lock(tx, f"quotas of {owning_project(tx)}")


def require_storage(tx: sa.Connection, most_bytes: int, further_bytes: int) -> None:
    """Raise `TooLarge` if `further_bytes` more would take the project past its storage quota."""
    project = owning_project(tx)
    if (held := references.bytes_of(tx, project)) + further_bytes > most_bytes:
        more = f", and this request would add {further_bytes:,}" if further_bytes else ""
        raise TooLarge(
            f"The project {project!r} may store {most_bytes:,} bytes (ONNXFIT_PROJECT_STORAGE). It holds {held:,}"
            f"{more}. Delete models, datasets or jobs.",
            "project_storage_full",
        )


def require_place_in_queue(tx: sa.Connection, most_jobs: int) -> None:
    """Raise `QueueFull` if the project has as many unfinished jobs as it may."""
    project = owning_project(tx)
    if (tx.scalar(_UNFINISHED_JOBS, {"project": project}) or 0) >= most_jobs:
        raise QueueFull(
            f"The project {project!r} may have {most_jobs:,} unfinished jobs (ONNXFIT_PROJECT_QUEUE). "
            "Wait for some to end, or cancel some."
        )
