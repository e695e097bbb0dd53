"""Keeps the places of deleted models in their descendants' lineage, and finds those of earlier ones from their jobs."""

from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"

_MODELS = sa.table("models", sa.column("id"), sa.column("parent_id"))
_JOBS = sa.table(
    "jobs",
    *(sa.column(name) for name in ("seq", "id", "project", "status", "finished_at")),
    sa.column("spec", sa.JSON()),
    sa.column("result", sa.JSON()),
)
_AT_ONCE = 1000


def upgrade() -> None:
    deleted_models = op.create_table(
        "deleted_models",
        sa.Column("seq", sa.BigInteger().with_variant(sa.Integer(), "sqlite"), nullable=False),
        sa.Column("id", sa.Text(), nullable=False),
        sa.Column("created_at", sa.Double(), nullable=False),
        sa.Column("project", sa.Text(), nullable=False),
        sa.Column("name", sa.Text(), nullable=True),
        sa.Column("parent_id", sa.Text(), nullable=True),
        sa.Column("job_id", sa.Text(), nullable=True),
        sa.PrimaryKeyConstraint("seq", name="pk_deleted_models"),
        sa.UniqueConstraint("id", name="uq_deleted_models_id"),
    )
    op.create_index("ix_deleted_models_project_parent_id_seq", "deleted_models", ["project", "parent_id", "seq"])
    if places := _places_of_deleted_ancestors(op.get_bind()):
        op.bulk_insert(deleted_models, places)


def _places_of_deleted_ancestors(connection: sa.Connection) -> list[dict[str, Any]]:
    """A job that still exists names the model that it began with and the one that it made."""
    parents = dict(connection.execute(sa.select(_MODELS.c.id, _MODELS.c.parent_id)).all())
    missing = {parent for parent in parents.values() if parent and parent not in parents}
    places = []
    # Newest first, since a model's parent was made by an earlier job than the model itself.
    newest = sa.select(_JOBS).where(_JOBS.c.status == "succeeded").order_by(_JOBS.c.seq.desc()).limit(_AT_ONCE)
    query = newest
    while missing and (jobs := connection.execute(query).all()):
        for job in jobs:
            id, parent = job.result["model_id"], job.spec["model_id"]
            if id not in missing:
                continue
            origin = {"parent_id": parent, "job_id": job.id, "created_at": job.finished_at}
            places.append({"id": id, "project": job.project, **origin})
            missing.remove(id)
            if parent not in parents:
                missing.add(parent)
        query = newest.where(_JOBS.c.seq < jobs[-1].seq)
    return places[::-1]
