"""What saving and restoring share: copying rows between two databases, and explaining failures."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import sqlalchemy as sa

from onnxfit.errors import StorageUnreachable, Unavailable, first_line
from onnxfit.store.db import tables
from onnxfit.store.db.database import Database

# The tables that are copied as they are. File references need special care, and the other three mean nothing
# without the running processes and their storage.
PLAIN_TABLES = [
    table
    for table in tables.metadata.sorted_tables
    if table not in (tables.workers, tables.dead_files, tables.storage_ids, tables.file_references)
]
OWNED = tables.file_references.c.expires_at.is_(None)  # neither a temporary hold nor released

_ROWS_AT_ONCE = 100  # a row of a curve may have a megabyte


def copy_rows(source: sa.Connection, target: sa.Connection, table: sa.Table, *which: Any) -> None:
    """Copy the rows of a table that meet the conditions `which`, a batch at a time."""
    with source.execute(sa.select(table).where(*which).execution_options(yield_per=_ROWS_AT_ONCE)) as rows:
        for batch in rows.mappings().partitions():
            target.execute(sa.insert(table), [dict(row) for row in batch])


def allow_a_long_transaction(tx: sa.Connection) -> None:
    """Lift PostgreSQL's timeouts for this transaction, which stands idle while the other side of a copy works."""
    if tx.dialect.name == "postgresql":
        tx.exec_driver_sql("SET LOCAL idle_in_transaction_session_timeout = 0")
        tx.exec_driver_sql("SET LOCAL statement_timeout = 0")


@contextmanager
def opened(database: str | Path) -> Iterator[Database]:
    """Open a database by its URL or its SQLite file, without migrating it."""
    connected = Database(database)
    try:
        yield connected
    finally:
        connected.engine.dispose()


@contextmanager
def explaining_failures(outcome: str) -> Iterator[None]:
    """Turn failures of the database, the storage or the disk into errors whose message ends with `outcome`."""
    try:
        yield
    except sa.exc.SQLAlchemyError as error:
        raise Unavailable(f"The database failed: {first_line(error)}. {outcome}") from error
    except StorageUnreachable as error:
        raise StorageUnreachable(f"{error.detail} {outcome}") from error
    except OSError as error:
        raise Unavailable(f"A file cannot be read or written: {error}. {outcome}") from error
