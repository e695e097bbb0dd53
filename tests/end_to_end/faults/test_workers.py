"""Faults of a job's process, of its worker, and of the files that it reads."""

import errno
import itertools
import os
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress

import psutil
import pytest
import sqlalchemy as sa

from onnxfit.errors import StorageUnreachable
from onnxfit.store import Store
from onnxfit.store.blobs import references
from onnxfit.store.catalog import models
from onnxfit.store.db import tables
from onnxfit.store.db.database import Database, Now
from onnxfit.store.jobs import queue, records
from tests.end_to_end.faults.rig import ENDLESS, SETTINGS, own_job_processes
from tests.service import Program, environment, eventually, is_gone

pytestmark = pytest.mark.parametrize(
    "database_url", ["sqlite", pytest.param("postgresql", marks=pytest.mark.slow)], indirect=True
)


def test_job_that_keeps_crashing_fails_with_the_cause_and_the_queue_moves_on(rig):
    doomed, next_one = rig.submit(**ENDLESS), rig.submit(epochs=1)

    with rig.worker(retries=1, checkpoint_seconds=3600):
        for attempt, cause in ((1, signal.SIGKILL), (2, signal.SIGSEGV)):
            rig.wait(doomed, lambda job, attempt=attempt: job.attempt == attempt and job.progress.step)
            eventually(own_job_processes)[0].send_signal(cause)
        assert rig.wait(next_one).status == "succeeded"

    error, log = rig.job(doomed).error, rig.log(doomed)
    assert (error.code, "Segmentation fault" in error.detail) == ("crashed", True)
    for expected in ("Attempt 1 failed (crashed)", "SIGKILL", "Attempt 2 starts", "in _take_steps", "The job failed"):
        assert expected in log


def test_job_past_its_memory_limit_fails_with_that_cause(rig):
    with rig.worker(retries=1, job_memory=1, checkpoint_seconds=3600):  # a checkpoint would earn another try
        job = rig.wait(rig.submit(**ENDLESS))

    assert (job.error.code, job.attempt) == ("out_of_memory", 2)
    assert "ONNXFIT_JOB_MEMORY" in job.error.detail


def stop_job_processes():
    for process in own_job_processes():
        with suppress(psutil.NoSuchProcess):
            process.suspend()


def test_hung_job_is_killed_and_goes_on_from_its_checkpoint(rig):
    id = rig.submit()
    with rig.worker():
        rig.wait_for_checkpoints(id)

    with rig.worker(hang_seconds=0.5, stop_seconds=0.1):
        eventually(lambda: stop_job_processes() or "hung" in rig.retries())
    with rig.worker():
        rig.assert_ends_as_if_undisturbed(id)

    assert rig.log(id).count("from step 0.") == 1


@pytest.mark.slow
def test_job_that_always_hangs_fails(rig):
    id = rig.submit(**ENDLESS)

    with rig.worker(hang_seconds=1, retries=1, checkpoint_seconds=3600):
        error = eventually(lambda: stop_job_processes() or rig.job(id).error)

    assert (error.code, rig.job(id).attempt) == ("hung", 2)


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[-9] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize("lose_the_earlier_too", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_job_falls_back_from_a_damaged_checkpoint(rig, lose_the_earlier_too):
    id = rig.submit()
    with rig.worker():
        rig.wait_for_checkpoints(id, 2)
    row = rig.ask(lambda tx: tx.execute(sa.select(tables.jobs)).one())

    flip_a_bit(rig.store.files.path(rig.ask(references.find, id, references.CHECKPOINT)))
    if lose_the_earlier_too:
        rig.store.files.path(rig.ask(references.find, id, references.EARLIER_CHECKPOINT)).unlink()
    with rig.worker():
        job = rig.assert_ends_as_if_undisturbed(id)

    step = 0 if lose_the_earlier_too else row.earlier_checkpoint["progress"]["step"]
    assert {each.code for each in job.warnings} == {"checkpoint_damaged"}
    assert f"went back to step {step:,}." in job.warnings[-1].detail
    assert job.ranks[0].rows == job.progress.step * 10
    assert rig.retries() == {}
    assert len(list(rig.settings.storage_folder.glob("files/*/*"))) == 4  # the inputs, the result and one checkpoint


def test_job_fails_clearly_on_a_damaged_input(rig):
    with rig.worker():
        earlier = rig.wait(rig.submit(epochs=1)).id

    for field, harm in (("resume_from", flip_a_bit), ("model_id", flip_a_bit), ("dataset_id", os.unlink)):
        id = rig.submit(**({field: earlier} if field == "resume_from" else {}))
        harm(rig.path(harmed := getattr(rig.job(id).spec, field)))
        with rig.worker():
            job = rig.wait(id)
        assert (job.error.code, job.attempt) == ("file_damaged", 1)
        assert harmed in job.error.detail


def test_process_with_another_storage_refuses_to_start(rig, tmp_path):
    with pytest.raises(StorageUnreachable, match="same --data-dir"):
        Store(rig.settings.model_copy(update={"data_dir": tmp_path / "elsewhere"}))


def test_worker_whose_storage_is_unmounted_fails_no_job(rig):
    id, folder = rig.submit(), rig.settings.storage_folder
    for name in ("id", "files"):
        (folder / name).rename(folder / f"{name}.away")

    with rig.worker():
        eventually(lambda: "cannot reach the storage" in rig.log(id))
        for name in ("files", "id"):
            (folder / f"{name}.away").rename(folder / name)
        rig.assert_ends_as_if_undisturbed(id)

    assert rig.retries() == {}


def test_read_error_that_passes_is_not_taken_for_damage(rig, monkeypatch):
    id, fetch, calls = rig.submit(epochs=1), references.Files.fetch, itertools.count()

    def failing_at_first(*arguments, **options):
        if next(calls) < 2:
            raise OSError(errno.EIO, "Input/output error")
        return fetch(*arguments, **options)

    monkeypatch.setattr(references.Files, "fetch", failing_at_first)
    with rig.worker():
        job = rig.wait(id)

    assert (job.status, job.attempt) == ("succeeded", 1)


def test_job_of_a_killed_worker_is_queued_again_without_waiting_for_its_lease(rig, tmp_path):
    id = rig.submit(**ENDLESS)
    with Program(tmp_path, "worker", database_url=rig.settings.database_url, lease_seconds=3600, **SETTINGS) as worker:
        rig.wait(id, lambda job: job.progress.step)
        worker.kill()

    eventually(lambda: rig.store.sweep() or rig.job(id).status == "queued")

    assert rig.retries() == {"worker_lost": 1}


def test_commits_whose_answers_are_lost_double_nothing(rig, monkeypatch):
    id, write, seen = rig.submit(), Database.write, itertools.count()
    monkeypatch.setattr("onnxfit.worker.recorder.PAUSE_SECONDS", 0)
    lost = set()

    @contextmanager
    def losing_answers(database):
        with write(database) as tx:
            yield tx
            counted = {name for name, _ in tx.get_execution_options()["counts"]}
        # What is counted has changed something for the first time: a claim, a report, or the job's end.
        if counted or next(seen) % 3 == 0:
            lost.update(counted)
            raise sa.exc.OperationalError("COMMIT", None, ConnectionError("The server closed the connection."))

    with monkeypatch.context() as patch:
        patch.setattr(Database, "write", losing_answers)
        with rig.worker(retries=0):
            job = rig.assert_ends_as_if_undisturbed(id)

    assert {"job_wait_seconds", "steps_trained", "jobs_ended"} <= lost
    assert job.attempt == 1
    assert len(rig.ask(models.page, None, 9).items) == 2
    rig.do(records.delete, id)
    rig.store.sweep()
    assert len(list(rig.settings.storage_folder.glob("files/*/*"))) == 3


def all_that_is_kept(rig):
    """The rows, but for the workers' own, and the files."""
    kept = [each for each in tables.metadata.sorted_tables if each is not tables.workers]
    rows = {each.name: rig.ask(lambda tx, each=each: sorted(map(repr, tx.execute(sa.select(each))))) for each in kept}
    return rows, set(rig.settings.storage_folder.glob("files/*/*"))


def freeze_between_transactions(rig, worker):
    """On SQLite, one that is frozen within a write keeps all others waiting. PostgreSQL has a test of its own."""
    with rig.store.database.write() as tx:
        if tx.dialect.name == "postgresql":
            tx.execute(sa.select(tables.jobs).with_for_update())
        worker.process.suspend()
        eventually(lambda: worker.process.status() == psutil.STATUS_STOPPED)


def signal_every_process(worker):
    for process in [*worker.process.children(recursive=True), worker.process]:
        with suppress(psutil.NoSuchProcess):
            process.terminate()


def signal_the_group(worker):
    os.killpg(worker.process.pid, signal.SIGTERM)


@pytest.mark.parametrize(
    ("with_its_job", "terminate"),
    [(True, signal_every_process), (False, signal_the_group)],
)
@pytest.mark.slow
def test_frozen_worker_wakes_to_write_nothing_goes_on_and_hands_back_on_sigterm(rig, tmp_path, with_its_job, terminate):
    id = rig.submit()
    with Program(tmp_path, "worker", database_url=rig.settings.database_url, lease_seconds=2, **SETTINGS) as worker:
        rig.wait_for_checkpoints(id)
        freeze_between_transactions(rig, worker)
        (process,) = worker.tasks()
        if with_its_job:
            process.suspend()
        with rig.worker(lease_seconds=2):
            assert rig.assert_ends_as_if_undisturbed(id).attempt > 1
        rows, stored = all_that_is_kept(rig)
        del rows["file_references"], rows["dead_files"]  # it may be frozen half way through adding a file

        process.resume()
        worker.process.resume()
        eventually(lambda: "The lease was lost" in worker.log.read_text())
        assert is_gone(process)
        assert all_that_is_kept(rig)[0].items() >= rows.items()
        eventually(lambda: len(all_that_is_kept(rig)[1]) == 4)  # the inputs, the result and its last checkpoint
        assert all_that_is_kept(rig)[1] <= stored

        retries, id = rig.retries(), rig.submit()
        rig.wait_for_checkpoints(id)
        terminate(worker)
        assert worker.process.wait(180) == 0

    handed_back = rig.job(id)
    with rig.worker():
        rig.assert_ends_as_if_undisturbed(id)
    assert (handed_back.status, rig.retries()) == ("queued", retries)
    assert f"from step {handed_back.progress.step:,}." in rig.log(id)


def test_frozen_worker_writes_nothing_even_if_no_other_has_taken_its_job(rig, tmp_path):
    id = rig.submit()
    lapsed = sa.select(tables.jobs.c.lease_expires_at + 1 < Now())
    with Program(tmp_path, "worker", database_url=rig.settings.database_url, lease_seconds=2, **SETTINGS) as worker:
        rig.wait_for_checkpoints(id)
        freeze_between_transactions(rig, worker)
        eventually(lambda: rig.ask(lambda tx: tx.scalar(lapsed)))
        saved = rig.log(id).count("A checkpoint was saved")

        worker.process.resume()

        assert rig.assert_ends_as_if_undisturbed(id).attempt > 1
    of_the_first = rig.log(id).rpartition("Attempt 1 failed (worker_lost)")[2]
    assert of_the_first.count("A checkpoint was saved") == saved


def test_worker_frozen_within_a_transaction_on_postgresql_loses_it_with_its_lease(rig):
    if rig.store.database.engine.dialect.name == "sqlite":
        pytest.skip("SQLite cannot end another's transaction; to all others it is a locked database")
    freeze_within_a_write = """
import os, signal, sys
from onnxfit.schemas.descriptions import Notice
from onnxfit.settings import Settings
from onnxfit.store import Store
from onnxfit.store.db.outages import outage_of
from onnxfit.store.jobs import queue
with Store(Settings()) as store:
    with store.database.write() as tx:
        lease = queue.claim(tx, "worker_frozen", "host", ["auto", "cpu"], 1)
    try:
        with store.database.write() as tx:
            queue.fail(tx, lease, Notice(code="late", detail="It must not be kept."))
            os.kill(os.getpid(), signal.SIGSTOP)
    except Exception as error:
        sys.exit(7 if outage_of(error) else 1)
"""
    id, settings = rig.submit(epochs=1), rig.settings
    variables = environment(data_dir=settings.data_dir, database_url=settings.database_url, lease_seconds=2)
    frozen = psutil.Popen([sys.executable, "-c", freeze_within_a_write], env=variables, stdin=subprocess.DEVNULL)
    try:
        eventually(lambda: frozen.status() == psutil.STATUS_STOPPED)
        with rig.worker(lease_seconds=2):
            assert rig.wait(id).status == "succeeded"
    finally:
        frozen.resume()
    assert frozen.wait(180) == 7
    assert (rig.job(id).status, rig.job(id).error) == ("succeeded", None)


def test_worker_leaves_a_lapsed_lease_alone_until_its_holder_has_had_time_to_renew(rig):
    held, other = rig.submit(), rig.submit(epochs=1)
    lease = rig.do(queue.claim, "worker_other", "host", ["auto", "cpu"], -1)

    with rig.worker(lease_seconds=3600):
        rig.wait(other)

    rig.do(queue.renew, lease, 60)
    assert rig.job(held).attempt == 1
