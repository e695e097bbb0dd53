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
from onnxfit.store.database import Database, lock

_PACKAGE = Path(__file__).parents[1]
_IN_WHEEL = _PACKAGE / "migrations"
_IN_CHECKOUT = _PACKAGE.parents[1] / "alembic"


def migrate(database: Database) -> None:
    with database.engine.connect() as connection:
        if connection.dialect.name == "sqlite":
            _prepare_sqlite(connection.connection.driver_connection)
        try:
            with connection.execution_options(writes=True).begin():
                lock(connection, "migration")
                _upgrade(connection)
        finally:
            connection.invalidate()  # its foreign keys are off, so it must not return to the pool


def _upgrade(tx: sa.Connection) -> None:
    config = Config(attributes={"connection": tx})
    folder = _IN_WHEEL if _IN_WHEEL.is_dir() else _IN_CHECKOUT
    config.set_main_option("script_location", str(folder).replace("%", "%%"))
    current = MigrationContext.configure(tx).get_current_revision()
    if current and current not in {script.revision for script in ScriptDirectory.from_config(config).walk_revisions()}:
        raise Conflict(f"The database has schema {current}, from a newer onnxfit. Upgrade onnxfit to use it.")
    command.upgrade(config, "head")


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
