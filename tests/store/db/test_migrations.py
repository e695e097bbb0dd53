import subprocess
import sys

import pytest
import sqlalchemy as sa
from alembic.autogenerate import compare_metadata
from alembic.runtime.migration import MigrationContext
from alembic.script import ScriptDirectory

from onnxfit.errors import Conflict
from onnxfit.store import Store
from onnxfit.store.db import migrate, tables
from onnxfit.store.jobs import records
from tests.service import environment


def schema_of(tx):
    inspector = sa.inspect(tx)
    columns = {
        table: {column["name"]: column | {"type": str(column["type"])} for column in listed}
        for table, listed in inspector.get_multi_columns().items()
    }
    parts = ("pk_constraint", "foreign_keys", "indexes", "unique_constraints", "check_constraints")
    schema = [columns, *(getattr(inspector, f"get_multi_{part}")() for part in parts)]
    if tx.dialect.name == "sqlite":
        in_order = "SELECT name FROM sqlite_master WHERE type = 'index' ORDER BY tbl_name, rowid"
        schema.append(tx.exec_driver_sql(in_order).all())
    return schema


def test_migrations_make_the_declared_schema_that_a_new_database_gets(bench):
    with bench.store.database.write() as tx:
        new = schema_of(tx), migrate.revision_of(tx)
        tables.metadata.drop_all(tx)
        tx.exec_driver_sql("DROP TABLE alembic_version")

        migrate.run_migrations(tx)

        context = MigrationContext.configure(tx, opts={"compare_type": True, "compare_server_default": True})
        assert compare_metadata(context, tables.metadata) == []
        assert (schema_of(tx), context.get_current_revision()) == new


def test_files_of_the_migrations_are_named_for_their_revisions_in_order():
    scripts = ScriptDirectory(str(migrate._IN_CHECKOUT)).walk_revisions()

    assert migrate.known_revisions() == [script.revision for script in scripts]


def test_several_processes_may_migrate_at_once(settings):
    open_on_cue = """
import sys
from onnxfit.settings import Settings
from onnxfit.store import Store
print(flush=True)
sys.stdin.read()
Store(Settings())
"""
    variables = environment(database_url=settings.database_url, storage_url=settings.storage_url)
    processes = [
        subprocess.Popen(
            [sys.executable, "-c", open_on_cue], env=variables, stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )
        for _ in range(3)
    ]
    for process in processes:
        with process.stdout:
            process.stdout.readline()
    for process in processes:
        process.stdin.close()

    assert [process.wait() for process in processes] == [0, 0, 0]


def test_job_of_the_first_release_keeps_the_defaults_that_it_ran_with(bench):
    id = bench.submit(validation={"fraction": 0.2}, head={})
    with bench.store.database.write() as tx:
        tx.exec_driver_sql("DROP TABLE deleted_models")
        tx.exec_driver_sql("ALTER TABLE jobs DROP COLUMN request")
        tx.exec_driver_sql("UPDATE alembic_version SET version_num = '0001'")

    with Store(bench.settings) as store, store.database.read() as tx:
        job = records.get(tx, id)

    spec = job.spec
    assert (job.request, spec.absent_classes, spec.keep_zeros, spec.mismatch) == (None, "forget", False, "train")
    assert (spec.validation.fraction, spec.validation.duplicates, spec.validation.by_time) == (0.2, "apart", False)
    assert (spec.head.numbered, spec.losses[0].keep_noise) == (False, True)


def test_database_of_a_newer_release_is_refused(bench):
    bench.do(lambda tx: tx.exec_driver_sql("UPDATE alembic_version SET version_num = '9999'"))

    with pytest.raises(Conflict, match="newer onnxfit"):
        Store(bench.settings)
