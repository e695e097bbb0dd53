"""Brings a database to the current schema. Any number of processes may try at once."""

import sqlite3
import time
from pathlib import Path
from typing import Any

import sqlalchemy as sa
from alembic import command
from alembic.config import Config
from alembic.runtime.migration import MigrationContext
from alembic.script import ScriptDirectory

from onnxfit.errors import Conflict
from onnxfit.store.db.database import Database, lock

_PACKAGE = Path(__file__).parents[2]
_IN_WHEEL = _PACKAGE / "migrations"
_IN_CHECKOUT = _PACKAGE.parents[1] / "alembic"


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
    """The schema revisions that this release has, newest first."""
    return [script.revision for script in ScriptDirectory.from_config(_config()).walk_revisions()]


def revision_of(tx: sa.Connection) -> str | None:
    """The database's schema revision, or None if onnxfit has never opened it. One from a newer release is refused."""
    revisions = MigrationContext.configure(tx).get_current_heads()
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


def _upgrade(tx: sa.Connection) -> None:
    if revision_of(tx) != known_revisions()[0]:
        command.upgrade(_config(connection=tx), "head")


def _config(**attributes: Any) -> Config:
    config = Config(attributes=attributes)
    folder = _IN_WHEEL if _IN_WHEEL.is_dir() else _IN_CHECKOUT
    config.set_main_option("script_location", str(folder).replace("%", "%%"))
    return config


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
