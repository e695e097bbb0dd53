"""What listing and claiming cost with 100,000 jobs, against the same with 100. The target is a ratio of 1.

Each figure is one transaction of the store. PostgreSQL is measured too under `.ci/with-postgres`.
"""

import argparse
import os
import statistics
import time
from contextlib import contextmanager

from _database import add_jobs, throwaway_settings
from _machine import processor

from onnxfit.schemas.resources import Capacity
from onnxfit.store import Store
from onnxfit.store.jobs import queue, records, workers
from onnxfit.system.cores import Cores

FEW, PAGE = 100, 20
ENDED = {"status": "cancelled", "claimed_at": 1.0}
BACKLOGS = {"ended": ENDED, "queued": {}, "queued for a GPU": {"wanted_device": "cuda"}}


def poll(tx, devices, finds):
    with tx.begin_nested() as undone:  # so that each round finds the same queue
        queue.recover_abandoned(tx, 3)
        assert bool(queue.claim(tx, "worker_1", "host", devices, 3600)) == finds
        undone.rollback()


OPERATIONS = {
    "list": ("large", lambda tx: records.page(tx, None, PAGE)),
    "list the ended": ("large", lambda tx: records.page(tx, None, PAGE, "cancelled")),
    "list the queued": ("large", lambda tx: records.page(tx, None, PAGE, "queued")),
    "list from a deep cursor": ("large", lambda tx: records.page(tx, str(3 * PAGE), PAGE)),
    "list a small project": ("small", lambda tx: records.page(tx, None, PAGE)),
    "list the workers": ("large", lambda tx: workers.page(tx, None, PAGE)),
    "claim": (None, lambda tx: poll(tx, ["auto", "cpu"], finds=True)),
    "an idle worker's poll": (None, lambda tx: poll(tx, ["cuda:7"], finds=False)),
}


@contextmanager
def filled(server, count, backlog):
    """The backlog is newer than all that the operations look for, but for the jobs at the very back of the queue."""
    with throwaway_settings(server) as settings, Store(settings) as store:
        database = store.database
        with database.write() as tx:
            workers.beat(
                tx,
                "worker_1",
                workers.Offer("host", "process", Capacity(devices=["cpu"]), Cores.of_this_process(), 1),
                3600,
            )
            add_jobs(tx, PAGE, project="small", **ENDED)
            add_jobs(tx, PAGE, **ENDED)
            add_jobs(tx, PAGE, wanted_device="cuda")
            add_jobs(tx, count - 3 * PAGE - 2, **backlog)
            add_jobs(tx, 2, wanted_device="cpu")
            if server:
                tx.exec_driver_sql("ANALYZE")  # as autovacuum would within a minute
        yield database


def seconds_of(database, project, operation):
    start = time.perf_counter()
    with database.of(project).read() if project else database.write() as tx:
        operation(tx)
    return time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=100_000)
    parser.add_argument("--rounds", type=int, default=100)
    options = parser.parse_args()
    print(f"{processor()}. Medians of {options.rounds}, with {FEW} and with {options.jobs:,} jobs. Target: 1x.")
    servers = {"SQLite": None}
    if url := os.environ.get("ONNXFIT_TEST_POSTGRES_URL"):
        servers["PostgreSQL"] = url
    else:
        print("PostgreSQL is not measured: run this under .ci/with-postgres.")
    for kind, server in servers.items():
        for label, backlog in BACKLOGS.items():
            print(f"{kind}, most jobs {label}")
            with filled(server, FEW, backlog) as small, filled(server, options.jobs, backlog) as large:
                for name, operation in OPERATIONS.items():
                    rounds = [[seconds_of(each, *operation) for each in (small, large)] for _ in range(options.rounds)]
                    few, many = (statistics.median(times) * 1000 for times in zip(*rounds, strict=True))
                    print(f"  {name:24} {few:6.2f} ms {many:6.2f} ms {many / few:5.2f}x")


if __name__ == "__main__":
    main()
