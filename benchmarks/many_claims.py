"""How many claims a second PostgreSQL serves to 20 claimants. The target is 200, and no job twice.

Each claimant is a process that claims as a worker does. In a second round it also ends each job, and the peer for that
is the least that such a queue can do: one UPDATE with SKIP LOCKED, and another to end the job. Last comes what the
server spends on each of a worker's calls while 1,000 jobs run. Run it as `FSYNC=on .ci/with-postgres python ...`.
"""

import argparse
import multiprocessing
import os
import threading
import time
from functools import partial

import numpy as np
import psutil
import sqlalchemy as sa
from _database import add_jobs, throwaway_settings
from _machine import processor

from onnxfit.schemas.descriptions import Notice, Progress
from onnxfit.schemas.job_protocol import CurvePoints, Report
from onnxfit.schemas.resources import Capacity
from onnxfit.store import Store
from onnxfit.store.jobs import queue
from onnxfit.worker.hardware import Hardware
from onnxfit.worker.loop import WorkerLoop

PROJECTS, RUNNING, CALLS = 4, 1000, 1000
BARE_CLAIM = sa.text(
    "UPDATE jobs SET status = 'running', attempt = attempt + 1 WHERE seq = (SELECT seq FROM jobs "
    "WHERE status = 'queued' ORDER BY seq LIMIT 1 FOR UPDATE SKIP LOCKED) RETURNING id"
)


def new_worker(store, settings):
    return WorkerLoop(store, settings, Hardware("cpu", Capacity(devices=["cpu"])), threading.Event())


def only_claiming(_, worker):
    while claimed := worker.claim():
        yield claimed[0].job_id


def as_a_worker(store, worker):
    while claimed := worker.claim():
        with store.database.write() as tx:
            queue.fail(tx, claimed[0], Notice(code="benchmark", detail="It was only claimed."))
        yield claimed[0].job_id


def bare(store, _):
    while True:
        with store.database.write() as tx:
            if not (id := tx.scalar(BARE_CLAIM)):
                return
        with store.database.write() as tx:
            tx.execute(sa.text("UPDATE jobs SET status = 'failed' WHERE id = :id"), {"id": id})
        yield id


def claimant(settings, way, ready, results):
    with Store(settings) as store:
        worker = new_worker(store, settings)
        ready.wait()
        results.put(list(way(store, worker)))


def fill(settings, count, **changes):
    with Store(settings) as store, store.database.write() as tx:
        for project in range(PROJECTS):
            add_jobs(tx, count // PROJECTS, project=f"project-{project}", **changes)
        tx.exec_driver_sql("ANALYZE jobs")  # as autovacuum would within a minute


def claims_a_second(server, way, claimants, count):
    with throwaway_settings(server) as settings:
        fill(settings, count)
        ready, results = multiprocessing.Barrier(claimants + 1), multiprocessing.Queue()
        for _ in range(claimants):
            multiprocessing.Process(target=claimant, args=(settings, way, ready, results)).start()
        ready.wait()
        start = time.perf_counter()
        ids = [id for _ in range(claimants) for id in results.get()]
        seconds = time.perf_counter() - start
        for process in multiprocessing.active_children():
            process.join()
    assert len(set(ids)) == len(ids), "A job was claimed twice."
    assert len(ids) == count // PROJECTS * PROJECTS, "A job was left."
    return len(ids) / seconds


def report(tx, lease, call):
    steps = np.arange(20 * call, 20 * (call + 1)) + 1
    curves = [CurvePoints(name, "step", steps, steps, np.random.random(20)) for name in ("train/loss", "learning_rate")]
    queue.record(tx, lease, Report(Progress(step=int(steps[-1])), 32 * int(steps[-1]), curves))


def print_costs(server):
    with throwaway_settings(server) as settings:
        fill(settings, RUNNING + CALLS)
        with Store(settings) as store:
            database, worker = store.database, new_worker(store, settings.model_copy(update={"lease_seconds": 3600}))

            def within(transaction, action, call):
                with transaction() as tx:
                    action(tx, leases[call], call)

            def beat(tx, lease, _):
                queue.renew(tx, lease, 3600)
                queue.recover_abandoned(tx, 3)
                worker.beat(tx)

            leases = [worker.claim()[0] for _ in range(RUNNING)]
            ends = as_a_worker(store, worker)
            calls = {
                "a progress report": partial(within, database.write, report),
                "a look for a cancel": partial(
                    within, database.read, lambda tx, lease, _: queue.cancel_requested(tx, lease)
                ),
                "both heartbeats": partial(within, database.write, beat),
                "a claim and its end": lambda _: next(ends),
                "an idle worker's poll": lambda _: worker.claim(),
            }
            for name, call in calls.items():
                with database.read() as tx:  # the pool has this one connection
                    backend = psutil.Process(tx.scalar(sa.text("SELECT pg_backend_pid()")))
                    log_before = tx.scalar(sa.text("SELECT pg_current_wal_insert_lsn() - '0/0'"))
                before = sum(backend.cpu_times()[:2])
                for number in range(CALLS):
                    call(number)
                spent = sum(backend.cpu_times()[:2]) - before
                with database.read() as tx:
                    logged = tx.scalar(sa.text("SELECT pg_current_wal_insert_lsn() - '0/0'")) - log_before
                print(f"  {name:22} {spent / CALLS * 1000:5.2f} ms of processor, {logged / CALLS:6,.0f} bytes of WAL")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--claimants", type=int, default=20)
    parser.add_argument("--jobs", type=int, default=2000)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    if not (server := os.environ.get("ONNXFIT_TEST_POSTGRES_URL")):
        print("Nothing is measured: run this under .ci/with-postgres.")
        return
    with sa.create_engine(server, poolclass=sa.NullPool).connect() as admin:
        fsync = admin.scalar(sa.text("SHOW fsync"))
    print(f"{processor()}, {os.cpu_count()} cores for the server and the claimants, fsync {fsync}. Target: 200.")
    for _ in range(options.rounds):
        ways = (only_claiming, as_a_worker, bare)
        alone, ended, peer = (claims_a_second(server, way, options.claimants, options.jobs) for way in ways)
        print(
            f"  {alone:.0f} a second, none twice; {ended:.0f} with each end, {ended / peer:.2f}x the peer's {peer:.0f}"
        )
    print(f"The server's cost, with {RUNNING:,} jobs running:")
    print_costs(server)


if __name__ == "__main__":
    main()
