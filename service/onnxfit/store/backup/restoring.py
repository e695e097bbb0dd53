"""Fills an empty database and storage from a backup.

The files go in as uploads do, and one transaction then writes all rows. So a restore that fails leaves nothing, and
what a killed one leaves is cleared when the store is next opened.
"""

import re
from contextlib import ExitStack, suppress
from pathlib import Path

import sqlalchemy as sa

from onnxfit.errors import Conflict
from onnxfit.settings import Settings
from onnxfit.store import Store
from onnxfit.store.backup import copying, layout
from onnxfit.store.backup.copying import PLAIN_TABLES
from onnxfit.store.blobs.references import refer
from onnxfit.store.blobs.storage import Content, read_blocks, write_blocks
from onnxfit.store.db import tables
from onnxfit.store.db.database import Now, announce
from onnxfit.store.db.migrate import migrate, revision_of
from onnxfit.store.db.tables import file_references as references
from onnxfit.store.jobs import logs, records
from onnxfit.store.misplaced import find_misplaced

_WHERE_TO = "Restore into a new --data-dir, or give an empty database and storage."


def restore_from(settings: Settings, source: Path) -> layout.Contents:
    """Restore the backup in the folder `source`. The database and the storage must be empty."""
    with copying.explaining_failures("Nothing was restored."), ExitStack() as stack:
        manifest = layout.Manifest.read(source)
        with copying.opened(find_misplaced(settings) or settings.database) as database, database.read() as tx:
            revision_of(tx)
            _require_no_rows(tx)  # before it is migrated
        store = stack.enter_context(Store(settings))
        if not store.files.is_empty():
            raise Conflict(f"The storage {settings.storage_place} holds files. {_WHERE_TO}", "not_empty")

        scratch = stack.enter_context(store.scratch.folder())
        # A copy, since an older backup has to be migrated.
        database_copy = _checked_copy(source / layout.DATABASE, manifest.database, scratch)
        saved = stack.enter_context(copying.opened(database_copy))
        migrate(saved)
        rows = stack.enter_context(saved.read())
        for sha256, size in rows.execute(sa.select(references.c.sha256, references.c.size_bytes).distinct()).all():
            if not re.fullmatch("[0-9a-f]{64}", sha256):
                raise layout.damaged(source / layout.DATABASE, "names a file by something other than a hash")
            content = Content(sha256, size)
            copy = _checked_copy(source / layout.FILES / sha256, content, scratch)
            stack.enter_context(store.files.adding(copy, content, keep_copy=False))
        with store.database.write() as tx:
            _write_rows(rows, tx)
        with suppress(sa.exc.SQLAlchemyError, OSError):  # all is restored, and a hold that stays runs out by itself
            stack.close()
    return manifest.contents


def _checked_copy(file: Path, content: Content, folder: Path) -> Path:
    """Copy a file of the backup into `folder`, and check that it has this content."""
    if not file.is_file():
        raise layout.damaged(file, "is missing")
    if write_blocks(read_blocks(file), folder / file.name) != content:
        raise layout.damaged(file, "does not have its hash")
    return folder / file.name


def _require_no_rows(tx: sa.Connection) -> None:
    """Raise `Conflict` unless the database is empty.

    An idle service's workers do not count, and neither do the holds of a restore that was killed.
    """
    ignored = {"alembic_version", tables.workers.name, tables.dead_files.name, tables.storage_ids.name, references.name}
    names = sorted(set(sa.inspect(tx).get_table_names()) - ignored)
    if filled := [name for name in names if tx.scalar(sa.select(1).select_from(sa.table(name)).limit(1))]:
        raise Conflict(f"The database is not empty: it has rows in {', '.join(filled)}. {_WHERE_TO}", "not_empty")


def _write_rows(saved: sa.Connection, tx: sa.Connection) -> None:
    """Copy all rows of the backup, and give its files their owners."""
    on_postgresql = tx.dialect.name == "postgresql"
    copying.allow_a_long_transaction(tx)
    if on_postgresql:
        tx.exec_driver_sql(f"LOCK TABLE {', '.join(table.name for table in PLAIN_TABLES)} IN EXCLUSIVE MODE")
    _require_no_rows(tx)  # again, as a service or another restore may be at work here
    for table in PLAIN_TABLES:
        copying.copy_rows(saved, tx, table)
        if on_postgresql and "seq" in table.c:  # its counter does not follow rows that bring their own number
            sequence = sa.func.pg_get_serial_sequence(table.name, "seq")
            tx.execute(sa.select(sa.func.setval(sequence, sa.func.max(table.c.seq))))
    for reference in saved.execute(sa.select(references).order_by(references.c.seq)):
        tx.execution_options(project=reference.project)
        refer(tx, reference.owner, reference.name, reference.sha256, counts=reference.project is not None)
    _requeue_running_jobs(tx)


def _requeue_running_jobs(tx: sa.Connection) -> None:
    """Queue the jobs that were running at the backup.

    They have no worker here, and an expired lease would cost a retry.
    """
    for row in tx.execute(sa.select(tables.jobs).filter_by(status="running")).all():
        logs.append(tx, row.id, row.attempt, "info", "The job was restored from a backup, made while it ran.")
        if row.cancel_requested:
            records.end(tx, row, "cancelled")
        else:
            tx.execute(sa.update(tables.jobs).filter_by(seq=row.seq).values(status="queued", queued_at=Now()))
    announce(tx, records.QUEUED_TOPIC)
