import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from onnxfit.errors import Conflict, NotFound
from onnxfit.store import datasets, inputs, jobs, models, queue
from onnxfit.store.scratch import Scratch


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
            assert bench.store.files.path(bench.do(inputs.hash_of, id)).read_bytes() == b"same"
            delete(bench, models, id)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(churn, range(4)))

    assert bench.stored() == []


def test_only_the_last_checkpoint_stays_until_its_job_is_deleted(bench):
    id, lease = bench.submit(), bench.claim()
    bench.checkpoint(lease, 1)
    bench.checkpoint(lease, 2)
    bench.do(jobs.cancel, id)
    bench.do(queue.hand_back, lease)

    assert bench.stored() == [b"data", b"model", b"state at 2"]
    assert bench.store.files.path(bench.do(inputs.hash_of, id)).read_bytes() == b"state at 2"
    delete(bench, jobs, id)
    assert bench.stored() == [b"data", b"model"]


def test_job_is_an_input_only_once_it_has_ended_with_a_checkpoint(bench):
    id = bench.submit()

    with pytest.raises(Conflict, match="still queued"):
        bench.do(inputs.hash_of, id)
    bench.do(jobs.cancel, id)
    with pytest.raises(Conflict, match="no checkpoint"):
        bench.do(inputs.hash_of, id)


def test_nothing_that_an_unfinished_job_needs_can_be_deleted(bench):
    model, dataset, held_out = bench.model(), bench.dataset(), bench.dataset(b"held out")
    job = bench.submit(model, dataset, validation={"dataset_id": held_out})
    everything = [(models, model), (datasets, dataset), (datasets, held_out), (jobs, job)]

    for resource, id in everything:
        with pytest.raises(Conflict, match=job):
            delete(bench, resource, id)
    bench.do(jobs.cancel, job)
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


def test_scratch_of_a_dead_process_is_cleared_and_that_of_a_live_one_is_not(tmp_path):
    leave_a_file = """
import os, pathlib, sys
from onnxfit.store.scratch import Scratch
with Scratch(pathlib.Path(sys.argv[1])).folder() as folder:
    (folder / "left").touch()
    os._exit(0)
"""
    live = Scratch(tmp_path)
    with live.folder() as folder:
        subprocess.run([sys.executable, "-c", leave_a_file, tmp_path], check=True)
        assert list(tmp_path.rglob("left"))

        Scratch(tmp_path).close()

        assert folder.is_dir()
        assert not list(tmp_path.rglob("left"))
    live.close()
