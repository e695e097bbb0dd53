"""A store of a benchmark's own, filled with many jobs at once."""

import tempfile
from contextlib import ExitStack, contextmanager
from uuid import uuid4

import sqlalchemy as sa

from onnxfit.schemas.descriptions import Progress
from onnxfit.settings import Settings
from onnxfit.spec import JobSpec
from onnxfit.store.db import tables
from onnxfit.store.db.queries import new_id


@contextmanager
def throwaway_settings(server):
    """With a new database on the PostgreSQL at the URL `server`, or with SQLite if that is None."""
    with ExitStack() as stack:
        folder, url = stack.enter_context(tempfile.TemporaryDirectory()), None
        if server:
            name = f"onnxfit_benchmark_{uuid4().hex}"
            engine = sa.create_engine(server, isolation_level="AUTOCOMMIT", poolclass=sa.NullPool)
            admin = stack.enter_context(engine.connect())
            admin.exec_driver_sql(f"CREATE DATABASE {name}")
            stack.callback(admin.exec_driver_sql, f"DROP DATABASE {name} WITH (FORCE)")
            url = sa.make_url(server).set(database=name).render_as_string(hide_password=False)
        yield Settings(data_dir=folder, database_url=url, threads=1)


def add_jobs(tx, count, **changes):
    row = {"project": "large", "status": "queued", "wanted_device": "auto", "created_at": 0, "queued_at": 0}
    row |= {"spec": JobSpec(model_id="model", dataset_id="data"), "progress": Progress(), "warnings": []}
    row |= {"rows_trained": 0, "attempt": 0, "crashes": 0, "cancel_requested": False, "id": new_id("job")} | changes
    table = tables.jobs
    tx.execute(table.insert().values(row))
    if count == 1:
        return
    numbers = sa.select(sa.literal(2).label("n")).cte(recursive=True)
    numbers = numbers.union_all(sa.select(numbers.c.n + 1).where(numbers.c.n < count))
    columns = {name: table.c[name] for name in row} | {"id": table.c.id + sa.cast(numbers.c.n, sa.Text)}
    copies = sa.select(*columns.values()).select_from(table.join(numbers, sa.true())).where(table.c.id == row["id"])
    tx.execute(table.insert().from_select(list(columns), copies))
