"""The schema. A change here needs a revision in alembic/versions; a test holds the two equal.

Times are seconds since 1970. `seq` orders rows by creation and is never shown, except as a list's cursor.
"""

import math
from datetime import datetime
from typing import Any

import sqlalchemy as sa
from pydantic import BaseModel

metadata = sa.MetaData(
    naming_convention={
        "pk": "pk_%(table_name)s",
        "fk": "fk_%(table_name)s_%(column_0_name)s",
        "uq": "uq_%(table_name)s_%(column_0_N_name)s",
        "ix": "ix_%(table_name)s_%(column_0_N_name)s",
    }
)


class Document(sa.TypeDecorator[Any]):
    """A JSON column that takes pydantic models, and whatever numbers and text a user's file held."""

    impl = sa.JSON(none_as_null=True)
    cache_ok = True

    def process_bind_param(self, value: Any, dialect: sa.Dialect) -> Any:
        return _storable(value)


def _storable(value: Any) -> Any:
    """Convert a value to plain JSON. NaN and infinity become null, and text that is not valid Unicode is mended."""
    match value:
        case BaseModel():
            return _storable(value.model_dump())
        case dict():
            return {_storable(key): _storable(item) for key, item in value.items()}
        case list() | tuple() | frozenset():
            return [_storable(item) for item in value]
        case str():
            return value.encode(errors="replace").decode()
        case datetime():
            return value.isoformat()
        case float() if not math.isfinite(value):
            return None
    return value


def _seq() -> sa.Column[int]:
    # SQLite counts up only in a column whose type is exactly INTEGER.
    return sa.Column("seq", sa.BigInteger().with_variant(sa.Integer, "sqlite"), primary_key=True)


def _resource_columns() -> list[sa.Column[Any]]:
    return [
        _seq(),
        sa.Column("id", sa.Text, nullable=False, unique=True),
        sa.Column("created_at", sa.Double, nullable=False),
    ]


def _project_columns() -> list[sa.schema.SchemaItem]:
    return [sa.Column("project", sa.Text, nullable=False), sa.Index(None, "project", "seq")]


def _upload_columns() -> list[sa.schema.SchemaItem]:
    return [
        *_project_columns(),
        sa.Column("name", sa.Text, nullable=False),
        sa.Column("sha256", sa.Text, nullable=False),
        sa.Column("size_bytes", sa.BigInteger, nullable=False),
        sa.Column("description", Document, nullable=False),
    ]


models = sa.Table(
    "models",
    metadata,
    *_resource_columns(),
    *_upload_columns(),
    sa.Column("zipped", sa.Boolean, nullable=False),
    sa.Column("parent_id", sa.Text),  # no foreign key: it outlives the parent
    sa.Column("job_id", sa.Text),  # and the job
    sa.Index(None, "project", "parent_id", "seq"),
)

# What is left of a deleted model while one that descends from it exists.
deleted_models = sa.Table(
    "deleted_models",
    metadata,
    *_resource_columns(),
    sa.Column("project", sa.Text, nullable=False),
    sa.Column("name", sa.Text),  # unknown if it was deleted before this table was made
    sa.Column("parent_id", sa.Text),
    sa.Column("job_id", sa.Text),
    sa.Index(None, "project", "parent_id", "seq"),
)

datasets = sa.Table("datasets", metadata, *_resource_columns(), *_upload_columns())

jobs = sa.Table(
    "jobs",
    metadata,
    *_resource_columns(),
    *_project_columns(),
    sa.Column("status", sa.Text, nullable=False),
    sa.Column("spec", Document, nullable=False),
    sa.Column("wanted_device", sa.Text, nullable=False),  # from the spec, where a claim can filter by it
    sa.Column("progress", Document, nullable=False),
    sa.Column("rows_trained", sa.BigInteger, nullable=False),
    sa.Column("warnings", Document, nullable=False),
    sa.Column("error", Document),
    sa.Column("result", Document),
    sa.Column(
        "queued_at", sa.Double, nullable=False
    ),  # the latest time that it was queued; `claimed_at` is the latest too
    sa.Column("claimed_at", sa.Double),
    sa.Column("started_at", sa.Double),
    sa.Column("finished_at", sa.Double),
    sa.Column("attempt", sa.Integer, nullable=False),  # claims so far
    sa.Column("crashes", sa.Integer, nullable=False),  # since the checkpoint last moved forward
    sa.Column("cancel_requested", sa.Boolean, nullable=False),
    sa.Column("lease_expires_at", sa.Double),
    sa.Column("worker_id", sa.Text),
    sa.Column("host", sa.Text),
    sa.Column("device", sa.Text),
    sa.Column("ranks", Document),  # only for a job with several replicas
    sa.Column("threads", sa.Integer),
    sa.Column("checkpoint_progress", Document),
    sa.Column("checkpoint_rows_trained", sa.BigInteger),
    sa.Column("earlier_checkpoint", Document),  # the progress and rows of the checkpoint before the last
    sa.Column("request", Document),  # the spec as it was posted
    sa.Index(None, "project", "status", "seq"),
    sa.Index(None, "project", "claimed_at"),
    sa.Index(None, "status", "project", "wanted_device", "seq"),
    sa.Index(None, "status", "wanted_device"),
)

job_logs = sa.Table(
    "job_logs",
    metadata,
    _seq(),
    sa.Column("job_id", sa.Text, sa.ForeignKey("jobs.id", ondelete="CASCADE"), nullable=False),
    sa.Column("created_at", sa.Double, nullable=False),
    sa.Column("attempt", sa.Integer, nullable=False),
    sa.Column("level", sa.Text, nullable=False),
    sa.Column("message", sa.Text, nullable=False),
    sa.Index(None, "job_id", "seq"),
)

job_inputs = sa.Table(
    "job_inputs",
    metadata,
    sa.Column("job_id", sa.Text, sa.ForeignKey("jobs.id", ondelete="CASCADE"), primary_key=True),
    sa.Column("input_id", sa.Text, primary_key=True, index=True),
)

curve_chunks = sa.Table(
    "curve_chunks",
    metadata,
    _seq(),
    sa.Column("job_id", sa.Text, sa.ForeignKey("jobs.id", ondelete="CASCADE"), nullable=False),
    sa.Column("per", sa.Text, nullable=False),
    sa.Column("name", sa.LargeBinary, nullable=False),  # UTF-8; it may come from a model, and hold a NUL
    sa.Column("size", sa.Integer, nullable=False),  # in points
    sa.Column("first_step", sa.BigInteger, nullable=False),
    sa.Column("last_step", sa.BigInteger, nullable=False),
    sa.Column("points", sa.LargeBinary, nullable=False),
    sa.Index(None, "job_id", "per", "name", "seq"),
)

# A stored file stays while a row here names it. A row with an expiry is a temporary hold, or has been released.
file_references = sa.Table(
    "file_references",
    metadata,
    _seq(),
    sa.Column("sha256", sa.Text, nullable=False, index=True),
    sa.Column("size_bytes", sa.BigInteger, nullable=False),
    sa.Column("location", sa.Text, nullable=False),
    sa.Column("project", sa.Text),
    sa.Column("owner", sa.Text),
    sa.Column("name", sa.Text),  # for a hold, the name of its process
    sa.Column("expires_at", sa.Double, index=True),
    sa.UniqueConstraint("owner", "name"),
    sa.Index(None, "project", "size_bytes"),
)

# Files that have lost their last reference, and are yet to be removed from the storage.
dead_files = sa.Table("dead_files", metadata, _seq(), sa.Column("location", sa.Text, nullable=False))

storage_ids = sa.Table("storage_ids", metadata, sa.Column("id", sa.Text, primary_key=True))  # one row

access_keys = sa.Table(
    "access_keys",
    metadata,
    *_resource_columns(),
    sa.Column("project", sa.Text, nullable=False),
    sa.Column("name", sa.Text, nullable=False),
    sa.Column("sha256", sa.Text, nullable=False, unique=True),
    sa.Column("ends_with", sa.Text, nullable=False),
    sa.Column("revoked_at", sa.Double),
)

counters = sa.Table(
    "counters",
    metadata,
    sa.Column("name", sa.Text, primary_key=True),
    sa.Column("label", sa.Text, primary_key=True),
    sa.Column("shard", sa.Integer, primary_key=True),
    sa.Column("value", sa.Double, nullable=False),
)

workers = sa.Table(
    "workers",
    metadata,
    *_resource_columns(),
    sa.Column("host", sa.Text, nullable=False),
    sa.Column("process", sa.Text, nullable=False),
    sa.Column("machine", sa.Text, nullable=False),
    sa.Column("capacity", sa.Text, nullable=False),  # JSON, kept as text so that DISTINCT works on it
    sa.Column("cores", Document, nullable=False),
    sa.Column("threads", sa.Integer, nullable=False),
    sa.Column("last_seen_at", sa.Double, nullable=False),
    sa.Column("expires_at", sa.Double, nullable=False),
)

idempotency_keys = sa.Table(
    "idempotency_keys",
    metadata,
    sa.Column("project", sa.Text, primary_key=True),
    sa.Column("key", sa.Text, primary_key=True),
    sa.Column("route", sa.Text, primary_key=True),
    sa.Column("fingerprint", sa.Text, nullable=False),
    sa.Column("answer", Document, nullable=False),
    sa.Column("expires_at", sa.Double, nullable=False, index=True),
)
