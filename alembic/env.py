"""Run by Alembic. The service passes its own connection; the `alembic` command uses the ONNXFIT_* settings."""

from alembic import context
from sqlalchemy import Connection

from onnxfit.settings import Settings
from onnxfit.store.db.database import Database
from onnxfit.store.db.tables import metadata


def run(connection: Connection) -> None:
    context.configure(connection=connection, target_metadata=metadata, render_as_batch=True)
    with context.begin_transaction():
        context.run_migrations()


if given := context.config.attributes.get("connection"):
    run(given)
else:
    with Database(Settings().database).write() as own:
        run(own)
