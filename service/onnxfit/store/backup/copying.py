"""Copies rows, in either direction."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import sqlalchemy as sa

from onnxfit.errors import StorageAway, Unavailable, first_line
from onnxfit.store.db import tables
from onnxfit.store.db.database import Database

# The others hold what means nothing without the running processes, and file references, which take special care.
PLAIN_TABLES = [
    table
    for table in tables.metadata.sorted_tables
    if table not in (tables.workers, tables.dead_files, tables.storage_ids, tables.file_references)
]
OWNED = tables.file_references.c.expires_at.is_(None)  # neither a passing hold nor released

_ROWS_AT_ONCE = 100  # a row of a curve may have a megabyte


def copy_rows(source: sa.Connection, target: sa.Connection, table: sa.Table, *which: Any) -> None:
    with source.execute(sa.select(table).where(*which).execution_options(yield_per=_ROWS_AT_ONCE)) as rows:
        for batch in rows.mappings().partitions():
            target.execute(sa.insert(table), [dict(row) for row in batch])


def allow_a_long_transaction(tx: sa.Connection) -> None:
    """It stands idle while the other side of a copy works."""
    if tx.dialect.name == "postgresql":
        tx.exec_driver_sql("SET LOCAL idle_in_transaction_session_timeout = 0")
        tx.exec_driver_sql("SET LOCAL statement_timeout = 0")


@contextmanager
def opened(database: str | Path) -> Iterator[Database]:
    """A database by its URL, or a SQLite file. It is not migrated."""
    connected = Database(database)
    try:
        yield connected
    finally:
        connected.engine.dispose()


@contextmanager
def explaining_failures(outcome: str) -> Iterator[None]:
    try:
        yield
    except sa.exc.SQLAlchemyError as error:
        raise Unavailable(f"The database failed: {first_line(error)}. {outcome}") from error
    except StorageAway as error:
        raise StorageAway(f"{error.detail} {outcome}") from error
    except OSError as error:
        raise Unavailable(f"A file cannot be read or written: {error}. {outcome}") from error
