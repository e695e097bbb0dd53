"""A worker loses its network in the middle of a job, and gets it back once another has finished that job."""

import subprocess
import sys
from contextlib import ExitStack

import pytest
import sqlalchemy as sa

from onnxfit.store.db import tables
from onnxfit.store.jobs import records
from tests.end_to_end.cluster.network import Network
from tests.end_to_end.faults.postgres import Postgres
from tests.end_to_end.faults.rig import SETTINGS, Rig
from tests.end_to_end.faults.test_workers import all_that_is_kept
from tests.service import Program, eventually

LEASE_SECONDS = 3
# Stands for a worker that is cut off within a write, which its own short ones leave to chance. It is never idle.
KEEP_THE_JOB_LOCKED = f"""
import sys
from onnxfit.store.db.database import Database

with Database(sys.argv[1], {LEASE_SECONDS}).write() as tx:
    print(tx.exec_driver_sql("SELECT 'ready'").scalar(), flush=True)
    while not tx.exec_driver_sql("SELECT 1 FROM file_references WHERE name = 'checkpoint'").first():
        tx.exec_driver_sql("SELECT pg_sleep(0.02)")
    tx.exec_driver_sql("SELECT 1 FROM jobs FOR UPDATE")
    print("locked", flush=True)
    while True:
        tx.exec_driver_sql("SELECT pg_sleep(0.02)")
"""


def references(tx):
    return set(tx.execute(sa.select(tables.file_references)))


def connections_from(tx, host):
    return tx.scalar(sa.text("SELECT count(*) FROM pg_stat_activity WHERE host(client_addr) = :a"), {"a": host.address})


@pytest.mark.slow
def test_another_worker_finishes_the_job_and_the_first_spoils_nothing(sample, seaweed, prefix, tmp_path, monkeypatch):
    with ExitStack() as stack:
        network = stack.enter_context(Network())
        postgres = stack.enter_context(Postgres(also_on=network.address))
        rig = stack.enter_context(Rig(sample, tmp_path, postgres.url, prefix.url))
        monkeypatch.setenv("AWS_ENDPOINT_URL", stack.enter_context(seaweed.also_on(network.address)))
        database_url = postgres.url.replace("127.0.0.1", network.address)
        settings = SETTINGS | {"lease_seconds": LEASE_SECONDS, "storage_seconds": 3, "checkpoint_seconds": 0.2}
        settings |= {"database_url": database_url, "storage_url": prefix.url}

        def worker_on(host):
            (folder := tmp_path / host.name).mkdir()
            return Program(folder, "worker", within=host.within, **settings)

        a, b = network.add_host(), network.add_host()
        command = [*a.within, sys.executable, "-c", KEEP_THE_JOB_LOCKED, database_url]
        writer = stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE))
        stack.callback(writer.kill)
        first = stack.enter_context(worker_on(a))
        assert writer.stdout.readline() == b"ready\n"
        id = rig.submit()
        assert writer.stdout.readline() == b"locked\n"

        with a.cut_off():
            assert rig.job(id).status == "running"
            with worker_on(b):
                assert rig.assert_ends_as_if_undisturbed(id).attempt == 2
            assert rig.log(id).count("from step 0.") == 1
            # Neither side waits for the other for ever.
            assert b"OperationalError" in writer.communicate(timeout=120)[1]
            eventually(lambda: "A heartbeat failed" in first.log.read_text())
            eventually(lambda: not rig.ask(connections_from, a))
            rows, _ = all_that_is_kept(rig)
            del rows["file_references"], rows["dead_files"]  # it may be cut off half way through adding a file
            owned, objects = {each for each in rig.ask(references) if each.expires_at is None}, prefix.objects()

        eventually(lambda: "The lease was lost" in first.log.read_text())
        assert not first.tasks()
        eventually(lambda: len(prefix.objects()) == 4)  # the inputs, the result and its last checkpoint
        assert prefix.objects().items() <= objects.items()
        assert all_that_is_kept(rig)[0].items() >= rows.items()
        eventually(lambda: rig.ask(references) == owned)
        rig.assert_ends_as_if_undisturbed(id)
        assert rig.retries() == {"worker_lost": 1}

        further = rig.wait(rig.submit(epochs=2))
        assert further.status == "succeeded"
        assert further.id in first.log.read_text()
        for each in (id, further.id):
            rig.do(records.delete, each)
        eventually(lambda: rig.store.sweep() or len(prefix.objects()) == 4)  # the inputs and the two results
