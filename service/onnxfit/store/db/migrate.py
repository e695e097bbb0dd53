"""Brings a database to the current schema. Any number of processes may try at once.

Only a database of an earlier schema needs Alembic, whose import would be a sixth of a private service's start.
"""

import sqlite3
import time
from pathlib import Path
from typing import Any

import sqlalchemy as sa

from onnxfit.errors import Conflict
from onnxfit.store.db import tables
from onnxfit.store.db.database import Database, lock

_PACKAGE = Path(__file__).parents[2]
_IN_WHEEL = _PACKAGE / "migrations"
_IN_CHECKOUT = _PACKAGE.parents[1] / "alembic"
# Where Alembic keeps a database's revision.
_VERSION = sa.Table(
    "alembic_version",
    sa.MetaData(),
    sa.Column("version_num", sa.String(32), nullable=False),
    sa.PrimaryKeyConstraint("version_num", name="alembic_version_pkc"),
)


def migrate(database: Database) -> None:
    """Upgrade the database to the newest schema, in one transaction."""
    with database.engine.connect() as connection:
        if connection.dialect.name == "sqlite":
            _prepare_sqlite(connection.connection.driver_connection)
        try:
            with connection.execution_options(writes=True).begin():
                lock(connection, "migration")
                _upgrade(connection)
        finally:
            connection.invalidate()  # its foreign keys are off, so it must not return to the pool


def known_revisions() -> list[str]:
    """The schema revisions that this release has, newest first. Each one's number begins its file's name."""
    scripts = (_folder() / "versions").glob("[!._]*.py")
    return sorted((script.stem.partition("_")[0] for script in scripts), reverse=True)


def revision_of(tx: sa.Connection) -> str | None:
    """The database's schema revision, or None if onnxfit has never opened it. One from a newer release is refused."""
    if not sa.inspect(tx).has_table(_VERSION.name):
        return None
    revisions: list[str] = list(tx.scalars(sa.select(_VERSION.c.version_num)))
    for revision in revisions:
        refuse_newer("The database", revision)
    return revisions[0] if revisions else None


def refuse_newer(subject: str, revision: str) -> None:
    """Raise `Conflict` if this release does not know the revision. `subject` begins the message."""
    if revision not in (known := known_revisions()):
        raise Conflict(
            f"{subject} has schema {revision[:40]!r}, from a newer onnxfit; this one knows up to {known[0]!r}. "
            "Upgrade onnxfit to use it.",
            "newer_format",
        )


def run_migrations(tx: sa.Connection) -> None:
    """Have Alembic run each migration that the database has not had."""
    from alembic import command
    from alembic.config import Config

    config = Config(attributes={"connection": tx})
    config.set_main_option("script_location", str(_folder()).replace("%", "%%"))
    command.upgrade(config, "head")


def _upgrade(tx: sa.Connection) -> None:
    revision, newest = revision_of(tx), known_revisions()[0]
    if revision is None:
        _create_schema(tx, newest)
    elif revision != newest:
        run_migrations(tx)


def _create_schema(tx: sa.Connection, revision: str) -> None:
    """Make the declared tables, which a test holds equal to what the migrations make."""
    for table in tables.metadata.sorted_tables:
        tx.execute(sa.schema.CreateTable(table))
        # In the migrations' order, since SQLite chooses by that between indexes that look equally good.
        for index in sorted(table.indexes, key=lambda index: str(index.name)):
            tx.execute(sa.schema.CreateIndex(index))
    _VERSION.create(tx, checkfirst=True)
    tx.execute(sa.insert(_VERSION).values(version_num=revision))


def _folder() -> Path:
    return _IN_WHEEL if _IN_WHEEL.is_dir() else _IN_CHECKOUT


def _prepare_sqlite(connection: Any) -> None:
    # Altering a table drops and recreates it, which with foreign keys on would delete its children.
    connection.execute("PRAGMA foreign_keys = OFF")
    deadline = time.monotonic() + 30
    while True:
        try:
            connection.execute("PRAGMA journal_mode = WAL")
            return
        except sqlite3.OperationalError as error:
            # This statement does not wait for another process's lock by itself.
            if error.sqlite_errorcode != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                raise
            time.sleep(0.05)
