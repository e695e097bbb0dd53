import errno
import importlib
import json
import os
import shutil
import signal
import stat
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import count

import pytest
import sqlalchemy as sa
from typer.testing import CliRunner

from onnxfit.cli.commands import app
from onnxfit.cli.failures import Exit
from onnxfit.errors import OnnxfitError
from onnxfit.schemas.job_protocol import CurvePoints
from onnxfit.schemas.resources import Capacity
from onnxfit.settings import Settings
from onnxfit.store import Store
from onnxfit.store.backup import back_up, copying, restore_from, restoring, saving
from onnxfit.store.blobs import references
from onnxfit.store.catalog import keys, models
from onnxfit.store.db import tables
from onnxfit.store.jobs import queue, records, workers
from onnxfit.system.cores import Cores
from tests import conftest
from tests import models as samples
from tests.service import Service, environment
from tests.store.conftest import Bench

on_sqlite = pytest.mark.parametrize("database_url", ["sqlite"], indirect=True)


@pytest.fixture(params=["sqlite", "postgresql"])
def target(request, tmp_path):
    """Settings with a second empty database."""
    (folder := tmp_path / "target").mkdir()
    for url in conftest.database_url.__wrapped__(request, folder):
        yield Settings(data_dir=folder / "data", database_url=url, storage_url=None)


@contextmanager
def opened(settings):
    with Store(settings) as store:
        yield Bench(store, settings)


def command(*arguments, **settings):
    variables = dict.fromkeys(os.environ) | environment(**settings)
    return CliRunner().invoke(app, list(map(str, arguments)), env=variables, catch_exceptions=False)


def everything(bench):
    """All lasting rows, and each owner's files."""
    with bench.store.database.read() as tx:
        own = (tables.workers, tables.storage_ids, tables.dead_files, tables.file_references)  # to each installation
        lasting = [table for table in tables.metadata.sorted_tables if table not in own]
        rows = {table.name: tx.execute(sa.select(table).order_by(*table.primary_key)).all() for table in lasting}
        owned = tx.execute(sa.select(tables.file_references).filter_by(expires_at=None)).all()
        stored = {(row.project, row.owner, row.name): references.find(tx, row.owner, row.name) for row in owned}
    return rows | {key: b"".join(bench.store.files.blocks(file)) for key, file in stored.items()}


def fill(bench):
    bench.submit(name="näme \N{SNOWMAN}")
    lease = bench.claim()
    bench.checkpoint(lease, 3, curves=[CurvePoints("train/loss", "step", [1, 1], [1, 2], [0.1, float("nan")])])
    bench.do(records.cancel, lease.job_id)
    bench.do(queue.hand_back, lease)
    bench.submit(bench.model(b"another"))
    bench.do(keys.create, "vision")
    with bench.adding(b"theirs") as content, bench.store.database.of("vision").write() as tx:
        references.attach(tx, "model_theirs", references.FILE, content)
    bench.store.files.collect()


def test_backup_of_either_database_is_restored_into_either(bench, target, tmp_path):
    fill(bench)
    folder = tmp_path / "odd ?#% name"

    back_up(bench.settings, folder)
    restore_from(target, folder)

    assert sorted(path.name for path in folder.iterdir()) == ["backup.json", "database.sqlite", "files"]
    assert {stat.S_IMODE(path.stat().st_mode) for path in [folder, *folder.rglob("*")]} == {0o700, 0o600}
    with opened(target) as restored:
        assert everything(restored) == everything(bench)
        assert restored.stored() == bench.stored()
        fill(restored)  # new rows must get numbers after the old ones
        newest = restored.submit()
        assert restored.do(records.page, None, 1).items[0].id == newest


def test_snapshot_keeps_its_files_while_the_service_replaces_and_deletes_them(bench, tmp_path, monkeypatch):
    bench.submit()
    lease, steps, doomed = bench.claim(), count(1), []

    def churn():
        bench.checkpoint(lease, step := next(steps))
        while doomed:
            bench.do(models.delete, doomed.pop())
        doomed.append(bench.model(b"model %d" % step))

    def after_churn(function):
        return lambda *arguments: (churn(), function(*arguments))[1]

    churn()
    with monkeypatch.context() as patch:
        for module, name in ((saving, "write_blocks"), (copying, "copy_rows")):
            patch.setattr(module, name, after_churn(getattr(module, name)))
        back_up(bench.settings, tmp_path / "backup")

    assert len(bench.stored()) == len({each for each in everything(bench).values() if isinstance(each, bytes)})
    restore_from(target := Settings(data_dir=tmp_path / "new", database_url=None), tmp_path / "backup")
    with opened(target) as restored:
        step = restored.job(lease.job_id).progress.step
        assert {b"state at %d" % step, b"model %d" % step} <= set(restored.stored())
        assert len(restored.do(models.page, None, 10).items) == 2
        assert len(list((tmp_path / "backup" / "files").iterdir())) == len(restored.stored())


@pytest.mark.slow
def test_backups_beside_a_job_that_saves_checkpoints_without_pause(bench, tmp_path):
    bench.submit()
    lease, done = bench.claim(), threading.Event()
    bench.checkpoint(lease, 1)

    def train():
        for step in count(2):
            bench.checkpoint(lease, step)
            if done.wait(0.002):
                return

    with ThreadPoolExecutor(1) as pool:
        training = pool.submit(train)
        try:
            for number in range(2):
                back_up(bench.settings, tmp_path / f"backup{number}")
        finally:
            done.set()
        training.result()

    for number in range(2):
        restore_from(
            target := Settings(data_dir=tmp_path / f"{number}", database_url=None), tmp_path / f"backup{number}"
        )
        with opened(target) as restored:
            assert b"state at %d" % restored.job(lease.job_id).progress.step in restored.stored()


@pytest.mark.parametrize("database_url", ["postgresql"], indirect=True)
def test_snapshot_is_not_ended_for_standing_idle(bench, tmp_path, monkeypatch):
    timeouts = set()
    show = "SHOW idle_in_transaction_session_timeout"
    monkeypatch.setattr(copying, "copy_rows", lambda source, *_: timeouts.add(source.exec_driver_sql(show).scalar()))

    back_up(bench.settings, tmp_path / "backup")

    assert timeouts == {"0"}
    assert bench.do(lambda tx: tx.exec_driver_sql(show).scalar()) != "0"


@on_sqlite
def test_running_jobs_wait_again_without_using_a_retry_unless_they_were_cancelled(bench, tmp_path):
    running, cancelled = bench.submit(), bench.submit()
    bench.checkpoint(bench.claim(), 5)
    bench.claim()
    bench.do(records.cancel, cancelled)

    assert "2 jobs" in command("backup", tmp_path / "backup", **_variables(bench.settings)).stdout

    with opened(Settings(data_dir=tmp_path / "new", database_url=None)) as restored:  # as by a service not yet used
        restored.do(
            workers.beat,
            "worker_idle",
            workers.Offer("host", "process", Capacity(devices=["cpu"]), Cores.of_this_process(), 1),
            60,
        )
        assert "2 jobs" in command("restore", tmp_path / "backup", "--data-dir", tmp_path / "new").stdout
        assert [restored.job(id).status for id in (running, cancelled)] == ["queued", "cancelled"]
        assert restored.claim().attempt == 2
        assert restored.job(running).progress.step == 5


def _variables(settings):
    return {"database_url": settings.database, "storage_url": settings.storage_folder}


def _refused(result, code=Exit.BAD_INPUT):
    assert result.exit_code == code
    assert result.stderr.startswith("onnxfit: ")
    return result.stderr


@on_sqlite
def test_backup_is_whole_or_not_made(bench, tmp_path, monkeypatch):
    def attempt(**changes):
        return command("backup", tmp_path / "backups" / "new", **_variables(bench.settings) | changes)

    def fill_the_disk(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    id = bench.model(b"weights")
    assert "no onnxfit database" in _refused(attempt(database_url=f"sqlite:///{tmp_path}/mistyped/onnxfit.db"))
    assert not (tmp_path / "mistyped").exists()
    with monkeypatch.context() as patch:
        patch.setattr(copying, "copy_rows", fill_the_disk)
        assert "No space left" in _refused(attempt(), Exit.NO_SERVICE)
        patch.setattr(copying, "copy_rows", lambda *_: signal.raise_signal(signal.SIGTERM))
        assert attempt().exit_code == 143
    (file,) = bench.settings.storage_folder.glob("files/*/*")
    file.write_bytes(b"weighty")
    assert f"does not have its hash. It is the file of {id!r}" in _refused(attempt())
    file.unlink()
    assert "is missing" in _refused(attempt())
    assert not list((tmp_path / "backups").iterdir())

    bench.do(models.delete, id)
    assert attempt().exit_code == 0
    assert "exists already" in _refused(attempt())


def _edit_manifest(**changes):
    def edit(folder):
        manifest = folder / "backup.json"
        manifest.write_text(json.dumps(json.loads(manifest.read_text()) | changes))

    return edit


DAMAGES = [
    (lambda folder: max((folder / "files").iterdir()).write_bytes(b"other"), "does not have its hash"),
    (lambda folder: max((folder / "files").iterdir()).unlink(), "is missing"),
    (lambda folder: os.truncate(folder / "database.sqlite", 4096), "database.sqlite does not have its hash"),
    (lambda folder: (folder / "backup.json").write_text("[1"), "backup.json cannot be read"),
    (lambda folder: (folder / "backup.json").unlink(), "is not a backup"),
    (_edit_manifest(format=2, contents="otherwise"), "format 2, from a newer onnxfit"),
    (_edit_manifest(schema_revision="9999"), "schema '9999', from a newer onnxfit"),
]


@on_sqlite
def test_damaged_or_newer_backup_is_refused_and_the_target_stays_empty(bench, target, tmp_path, monkeypatch):
    fill(bench)
    back_up(bench.settings, tmp_path / "good")

    for number, (damage, named) in enumerate(DAMAGES):
        damage(folder := shutil.copytree(tmp_path / "good", tmp_path / f"bad{number}"))
        assert named in _refused(command("restore", folder, **_variables(target)))
    with monkeypatch.context() as patch:
        patch.setattr(restoring, "refer", lambda tx, *_, **__: tx.exec_driver_sql("SELECT * FROM nowhere"))
        broken_off = command("restore", tmp_path / "good", **_variables(target))
        assert "Nothing was restored" in _refused(broken_off, Exit.NO_SERVICE)

    assert not list(target.storage_folder.glob("files/*/*"))
    restore_from(target, tmp_path / "good")


def test_target_that_holds_anything_is_refused(bench, tmp_path):
    back_up(bench.settings, tmp_path / "backup")
    bench.do(keys.create, "vision")
    with pytest.raises(OnnxfitError, match="has rows in access_keys"):
        restore_from(bench.settings, tmp_path / "backup")

    bench.model()
    before = everything(bench)
    only_the_storage = bench.settings.model_copy(update={"database_url": f"sqlite:///{tmp_path / 'new.db'}"})
    with pytest.raises(OnnxfitError, match="holds files"):
        restore_from(only_the_storage, tmp_path / "backup")
    assert everything(bench) == before


@on_sqlite
def test_next_release_migrates_a_backup_and_never_the_database_that_it_is_asked_to_back_up(
    bench, target, tmp_path, monkeypatch
):
    id = bench.model()
    back_up(bench.settings, tmp_path / "backup")
    saved = (tmp_path / "backup" / "database.sqlite").read_bytes()
    migrations = importlib.import_module("onnxfit.store.db.migrate")
    later = shutil.copytree(migrations._IN_CHECKOUT, tmp_path / "alembic")
    (later / "versions" / "later.py").write_text(
        f"from alembic import op\nrevision, down_revision = 'later', {migrations.known_revisions()[0]!r}\n"
        "def upgrade(): op.execute('UPDATE models SET name = upper(name)')"
    )
    monkeypatch.setattr(migrations, "_IN_CHECKOUT", later)

    restore_from(target, tmp_path / "backup")

    with opened(target) as restored:
        assert restored.do(models.get, id).name == "M.ONNX"
    assert (tmp_path / "backup" / "database.sqlite").read_bytes() == saved
    with pytest.raises(OnnxfitError, match="older onnxfit"):
        back_up(bench.settings, tmp_path / "second")
    assert bench.do(models.get, id).name == "m.onnx"


@pytest.mark.parametrize(
    ("database_url", "target"),
    [
        ("sqlite", "postgresql" if "ONNXFIT_TEST_POSTGRES_URL" in os.environ else "sqlite"),
        pytest.param("postgresql", "sqlite", marks=pytest.mark.slow),
    ],
    indirect=True,
)
@pytest.mark.slow
def test_real_job_goes_on_from_a_backup_to_the_same_bytes_and_its_key_still_works(database_url, target, tmp_path):
    source = Settings(data_dir=tmp_path / "data", database_url=database_url, storage_url=None)
    options = {"require_keys": True, "retries": 0, "checkpoint_seconds": 0.05}
    with opened(source) as bench:
        key = {"Authorization": f"Bearer {bench.do(keys.create, 'vision')[1]}"}

    with Service(tmp_path, database_url=database_url, **options) as first:
        first.http.headers.update(key)
        id = first.submit(samples.mlp(), samples.regression(), epochs=150, batch_size=10)
        path = f"/v1/jobs/{id}/logs"
        first.wait(id, lambda _: any("checkpoint was saved" in line["message"] for line in first.get(path)["items"]))
        (process,) = first.tasks()
        process.suspend()  # so that it cannot end first, however slow the backup is
        back_up(source, tmp_path / "backup")
        process.resume()
        assert first.wait(id)["status"] == "succeeded"
        model, curves = first.http.get(f"/v1/jobs/{id}/model").content, first.curves(id, per="step")

    restore_from(target, tmp_path / "backup")

    with Service(target.data_dir.parent, database_url=target.database_url, **options) as second:
        second.http.headers.update(key)
        job = second.wait(id)
        assert (job["status"], job["attempt"]) == ("succeeded", 2)
        assert second.http.get(f"/v1/jobs/{id}/model").content == model
        assert second.curves(id, per="step") == curves
        (start,) = [each["message"] for each in second.get(path, limit=1000)["items"] if "Attempt 2" in each["message"]]
        assert "from step" in start
        assert not start.endswith(" 0.")
