import sqlalchemy as sa
from sqlalchemy.engine.interfaces import CacheStats

from onnxfit.store.db.tables import metadata
from onnxfit.store.rehearsal import rehearse_a_job


def all_rows(bench):
    return bench.do(lambda tx: {name: tx.execute(sa.select(table)).all() for name, table in metadata.tables.items()})


def test_rehearsal_changes_no_row_and_leaves_a_waiting_job_to_its_worker(bench):
    id = bench.submit()
    before = all_rows(bench)

    rehearse_a_job(bench.store.database)

    assert all_rows(bench) == before
    assert bench.claim().job_id == id


def test_first_job_after_a_rehearsal_compiles_few_statements(bench, caplog):
    caplog.set_level("DEBUG", "onnxfit")
    rehearse_a_job(bench.store.database)
    compiled = []

    @sa.event.listens_for(bench.store.database.engine, "before_cursor_execute")
    def count(connection, cursor, statement, parameters, context, executemany):
        if context.cache_hit is CacheStats.CACHE_MISS and "counters" not in statement:
            compiled.append(statement)

    bench.submit()
    bench.checkpoint(bench.claim(), 1)

    assert "could not be rehearsed" not in caplog.text
    assert len(compiled) <= 6, compiled  # of about 25; the bench's look-ups differ, as they are for no project
