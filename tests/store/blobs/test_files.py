import sqlite3
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
import sqlalchemy as sa

from onnxfit.errors import Conflict, NotFound
from onnxfit.settings import Settings
from onnxfit.store import Store
from onnxfit.store.blobs.scratch import Scratch
from onnxfit.store.blobs.storage import FileUse
from onnxfit.store.catalog import datasets, inputs, models
from onnxfit.store.db.tables import file_references
from onnxfit.store.jobs import queue, records
from tests.service import environment, eventually


def delete(bench, resource, id):
    bench.do(resource.delete, id)
    bench.store.files.collect()


def test_equal_content_is_stored_once_and_goes_with_its_last_user(bench):
    model, dataset = bench.model(b"same"), bench.dataset(b"same")

    delete(bench, models, model)
    assert bench.stored() == [b"same"]
    delete(bench, datasets, dataset)
    assert bench.stored() == []


def test_file_that_no_row_came_to_name_is_removed(bench):
    with bench.adding(b"refused"):
        assert bench.stored() == [b"refused"]

    assert bench.stored() == []


def test_delete_spares_content_that_is_being_uploaded_again(bench):
    model = bench.model(b"same")

    with bench.adding(b"same"):
        delete(bench, models, model)
        assert bench.stored() == [b"same"]


def test_racing_uploads_and_deletes_of_one_content_never_lose_it(bench):
    def churn(_):
        for _ in range(10):
            id = bench.model(b"same")
            assert bench.store.files.path(bench.do(inputs.file_of, id)).read_bytes() == b"same"
            delete(bench, models, id)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(churn, range(4)))

    assert bench.stored() == []


def test_only_the_last_checkpoint_stays_until_its_job_is_deleted(bench):
    id, lease = bench.submit(), bench.claim()
    bench.checkpoint(lease, 1)
    bench.checkpoint(lease, 2)
    bench.checkpoint(lease, 3)
    assert bench.stored() == [b"data", b"model", b"state at 2", b"state at 3"]
    bench.do(records.cancel, id)
    bench.do(queue.hand_back, lease)
    bench.store.files.collect()

    assert bench.stored() == [b"data", b"model", b"state at 3"]
    assert bench.store.files.path(bench.do(inputs.file_of, id)).read_bytes() == b"state at 3"
    delete(bench, records, id)
    assert bench.stored() == [b"data", b"model"]


def test_job_is_an_input_only_once_it_has_ended_with_a_checkpoint(bench):
    id = bench.submit()

    with pytest.raises(Conflict, match="still queued"):
        bench.do(inputs.file_of, id)
    bench.do(records.cancel, id)
    with pytest.raises(Conflict, match="no checkpoint"):
        bench.do(inputs.file_of, id)


def test_nothing_that_an_unfinished_job_needs_can_be_deleted(bench):
    model, dataset, held_out = bench.model(), bench.dataset(), bench.dataset(b"held out")
    job = bench.submit(model, dataset, validation={"dataset_id": held_out})
    everything = [(models, model), (datasets, dataset), (datasets, held_out), (records, job)]

    for resource, id in everything:
        with pytest.raises(Conflict, match=job):
            delete(bench, resource, id)
    bench.do(records.cancel, job)
    for resource, id in everything:
        delete(bench, resource, id)

    assert bench.stored() == []


def test_of_a_racing_submit_and_delete_exactly_one_wins(bench):
    def wins(action, *arguments):
        with suppress(Conflict, NotFound):
            action(*arguments)
            return True
        return False

    dataset = bench.dataset()
    with ThreadPoolExecutor(2) as pool:
        for _ in range(15):
            model = bench.model()
            racers = [pool.submit(wins, bench.submit, model, dataset), pool.submit(wins, delete, bench, models, model)]
            assert sum(racer.result() for racer in racers) == 1


@pytest.mark.parametrize("size", [10, 2**24])
def test_damage_is_noticed_even_after_a_first_check_and_a_new_upload_mends_it(bench, size, tmp_path):
    id = bench.model(bytes(size))
    file = bench.do(inputs.file_of, id)
    path = bench.store.files.checked_path(file, id, tmp_path)

    changed_at = path.stat().st_ctime_ns
    while path.stat().st_ctime_ns == changed_at:  # the file system's clock is coarse
        path.write_bytes(b"1" + bytes(size - 1))
    with pytest.raises(Conflict, match=f"{id} is damaged"):
        bench.store.files.checked_path(file, id, tmp_path)

    bench.model(bytes(size))
    assert bench.store.files.checked_path(file, id, tmp_path) == path


def test_file_that_cannot_be_removed_fails_no_delete_and_goes_later(bench):
    stuck, other = bench.model(b"stuck"), bench.model(b"other")
    path = bench.store.files.path(bench.do(inputs.file_of, stuck))
    path.unlink()
    path.mkdir()

    for id in (stuck, other):
        delete(bench, models, id)
    path.rmdir()
    path.write_bytes(b"stuck")
    assert bench.stored() == [b"stuck"]

    bench.store.sweep()
    assert bench.stored() == []


def test_open_store_collects_what_a_process_left_that_died_while_adding(bench, settings):
    die_while_adding = """
import os
from onnxfit.settings import Settings
from onnxfit.store import Store
store = Store(Settings())
with store.scratch.folder() as folder:
    (folder / "left").touch()
    (folder / "file").write_bytes(b"half added")
    with store.files.adding(folder / "file"):
        os._exit(7)
"""
    bench.model()
    variables = environment(database_url=settings.database_url, storage_url=settings.storage_url)
    with Store(settings.model_copy(update={"lease_seconds": 0.1})):
        assert subprocess.run([sys.executable, "-c", die_while_adding], env=variables).returncode == 7

        eventually(lambda: len(list(settings.storage_folder.glob("files/*/*"))) == 1)
    assert bench.stored() == [b"model"]
    assert not list(settings.storage_folder.rglob("left"))


def test_new_data_directory_is_closed_to_others_and_an_existing_one_is_left_alone(tmp_path, caplog):
    caplog.set_level("INFO", "onnxfit")
    (tmp_path / "old").mkdir()
    (tmp_path / "old").chmod(0o750)

    for name, mode in (("new", 0o700), ("old", 0o750)):
        with Store(Settings(data_dir=tmp_path / name, database_url=None, storage_url=None)):
            assert (tmp_path / name).stat().st_mode & 0o777 == mode
    assert f"SQLite {sqlite3.sqlite_version}" in caplog.text


def test_scratch_of_a_dead_process_is_cleared_and_that_of_a_live_one_is_not(tmp_path):
    leave_a_file = """
import os, pathlib, sys
from onnxfit.store.blobs.scratch import Scratch
with Scratch(pathlib.Path(sys.argv[1])).folder() as folder:
    (folder / "left").touch()
    os._exit(0)
"""
    live = Scratch(tmp_path)
    with live.folder() as folder:
        subprocess.run([sys.executable, "-c", leave_a_file, tmp_path], check=True)
        assert list(tmp_path.rglob("left"))

        forgotten = []
        live.sweep(forgotten.extend)

        assert len(forgotten) == 1

        assert folder.is_dir()
        assert not list(tmp_path.rglob("left"))
    live.close()


def test_adding_a_file_takes_one_commit_before_its_owners(bench):
    begun = []
    sa.event.listen(bench.store.database.engine, "begin", lambda tx: begun.append(tx.get_execution_options()))

    bench.model()

    assert sum("writes" in options for options in begun) == 2
    assert bench.do(lambda tx: tx.scalars(sa.select(file_references.c.expires_at)).all()) == [None]


def test_large_file_that_has_just_been_added_is_not_read_again_to_fetch_it(bench, tmp_path):
    file, blocks_read = bench.do(inputs.file_of, bench.model(bytes(2**24))), []

    assert bench.store.files.fetch(file, tmp_path, FileUse(meanwhile=lambda: blocks_read.append(1)))
    assert not blocks_read
