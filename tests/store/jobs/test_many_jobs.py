"""What is done all day must cost the same with many jobs as with few. Work is counted, and never timed."""

from contextlib import contextmanager
from functools import partial

import pytest
import sqlalchemy as sa

from onnxfit.schemas.resources import Capacity
from onnxfit.store.db import tables
from onnxfit.store.jobs import queue, records, workers
from onnxfit.store.jobs.records import states_of
from onnxfit.system.cores import Cores

FEW, MANY = 100, 5_000
ENDED = {"status": "succeeded", "claimed_at": 1.0}
BACKLOGS = {
    "ended": [ENDED],
    "queued": [{}],
    "queued for a GPU": [{"wanted_device": "cuda"}],
    "all of these": [ENDED, {"wanted_device": "cuda"}, {}],
}
ROWS_READ = """
    SELECT sum(pg_stat_get_xact_tuples_returned(oid) + pg_stat_get_xact_blocks_fetched(oid)) FROM pg_class
    WHERE oid = 'jobs'::regclass OR oid IN (SELECT indexrelid FROM pg_index WHERE indrelid = 'jobs'::regclass)
"""


def add_jobs(tx, like, count, **changes):
    table = tables.jobs
    start = tx.scalar(sa.select(sa.func.max(table.c.seq)))
    numbers = sa.select(sa.literal(1).label("n")).cte(recursive=True)
    numbers = numbers.union_all(sa.select(numbers.c.n + 1).where(numbers.c.n < count))
    values = {column.name: column for column in table.c if column.name != "seq"}
    values |= {name: sa.literal(value) for name, value in changes.items()}
    values["id"] = f"job_{start}_" + sa.cast(numbers.c.n, sa.Text)
    copies = sa.select(*values.values()).select_from(table.join(numbers, sa.true())).where(table.c.id == like)
    tx.execute(table.insert().from_select(list(values), copies))


@contextmanager
def counting(tx, work):
    """SQLite counts the steps of its virtual machine, and PostgreSQL the rows and pages that it reads."""
    if tx.dialect.name == "sqlite":
        steps = []
        tx.connection.driver_connection.set_progress_handler(partial(steps.append, 1), 1)
        yield
        tx.connection.driver_connection.set_progress_handler(None, 1)
        work.append(len(steps))
    else:
        before = tx.exec_driver_sql(ROWS_READ).scalar()
        yield
        work.append(int(tx.exec_driver_sql(ROWS_READ).scalar() - before))


def claim(tx, devices):
    return queue.claim(tx, "worker_b", "host", devices, 3600)


def costs(database, id):
    """Of each operation, the most under any of the plans that the database may choose."""
    operations = {
        "get": ("default", lambda tx: records.get(tx, id)),
        "watch": (None, lambda tx: states_of(tx, [id, "job_none"])),
        "list": ("default", lambda tx: records.page(tx, None, 10)),
        "list from a deep cursor": ("default", lambda tx: records.page(tx, "60", 10)),
        "list a small project": ("small", lambda tx: records.page(tx, None, 10)),
        "list an empty project": ("empty", lambda tx: records.page(tx, None, 10)),
        "list a small project's queue": ("small", lambda tx: records.page(tx, None, 10, "queued")),
        "list the queue from a deep cursor": ("default", lambda tx: records.page(tx, "60", 10, "queued")),
        **{
            f"list the {status}": ("default", partial(records.page, cursor=None, limit=10, status=status))
            for status in ("queued", "running", "succeeded", "failed")
        },
        "workers": ("default", lambda tx: workers.page(tx, None, 10)),
        "claim": (None, lambda tx: claim(tx, ["auto", "cpu"])),
        "find nothing to claim": (None, lambda tx: claim(tx, ["cuda:7"])),
    }
    found = {name: [] for name in operations}
    for name, (project, operation) in operations.items():
        for plan in ["custom", "generic"] if database.engine.dialect.name == "postgresql" else [None]:
            with (database.of(project) if project else database).write() as tx, tx.begin_nested() as undone:
                if plan:
                    tx.exec_driver_sql(f"SET LOCAL plan_cache_mode = force_{plan}_plan")
                with counting(tx, found[name]):
                    operation(tx)
                undone.rollback()
    with database.write() as tx:
        for _ in range(12):  # by then PostgreSQL has settled on a plan for it
            queue.recover_abandoned(tx, 3)
        with counting(tx, found.setdefault("look for abandoned jobs", [])):
            queue.recover_abandoned(tx, 3)
    return {name: max(work) for name, work in found.items()}


@pytest.mark.parametrize(
    "backlog", [pytest.param(name, marks=[] if name == "all of these" else pytest.mark.slow) for name in BACKLOGS]
)
def test_listing_and_claiming_do_no_more_work_with_many_jobs(bench, backlog):
    database, id = bench.store.database, bench.submit(device="cuda:1")
    for worker in ("worker_a", "worker_idle"):
        bench.do(
            workers.beat,
            worker,
            workers.Offer("host", "process", Capacity(devices=["cpu"]), Cores.of_this_process(), 1),
            3600,
        )
    bench.do(add_jobs, id, 3, project="small", **ENDED)
    bench.do(add_jobs, id, 3, project="small", wanted_device="cuda")
    bench.do(add_jobs, id, 1, status="running", worker_id="worker_a", claimed_at=2.0, lease_expires_at=1e12)
    bench.do(add_jobs, id, FEW // 2, **ENDED)
    bench.do(add_jobs, id, FEW // 2, wanted_device="cuda")

    def costs_with_a_job_at_the_back():
        bench.do(add_jobs, id, 1, wanted_device="cpu")
        return costs(database, id)

    few = costs_with_a_job_at_the_back()
    for changes in BACKLOGS[backlog]:
        bench.do(add_jobs, id, MANY, **{"wanted_device": "auto"} | changes)
    many = costs_with_a_job_at_the_back()
    bench.do(lambda tx: tx.exec_driver_sql("ANALYZE"))  # with statistics, a planner may change its mind
    analysed = costs(database, id)

    for found in (many, analysed):
        assert {name: (few[name], work) for name, work in found.items() if work > 1.5 * few[name] + 50} == {}
