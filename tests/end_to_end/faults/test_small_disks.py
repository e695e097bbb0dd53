"""A disk that has room for some jobs but not for others, or none at all."""

import os
import re
import subprocess
from contextlib import ExitStack, contextmanager

import pytest

from onnxfit.errors import StorageFull
from tests import models
from tests.end_to_end.faults.disks import fill, small_disk
from tests.end_to_end.faults.rig import SETTINGS
from tests.jobs import Job
from tests.service import PROGRAM, Service, as_bytes, environment, eventually, expect, refusal

ADAM = {"optimizer": {"kind": "adam", "learning_rate": 1e-5}, "epochs": 2}
DATA = models.regression(64)


@pytest.fixture(scope="module")
def on_a_small_disk(tmp_path_factory):
    folder = tmp_path_factory.mktemp("small")
    with small_disk(folder / "data"):
        if not (folder / "data").is_mount():
            pytest.skip("a full disk is not tested: this user may not mount a tmpfs")
        with Service(folder, retries=0, **SETTINGS) as service:
            yield service


def model_of_about(megabytes):
    width = int((megabytes * 1e6 / 4) ** 0.5)
    return models.mlp((10, width, width, 1))


@contextmanager
def leaving_free(folder, megabytes):
    disk, filler = os.statvfs(folder), folder / "filler"
    filler.write_bytes(bytes(disk.f_bavail * disk.f_frsize - int(megabytes * 1e6)))
    try:
        yield
    finally:
        filler.unlink()


def test_job_that_cannot_fit_is_refused_with_what_it_needs_and_a_smaller_one_is_not(on_a_small_disk):
    service = on_a_small_disk
    ids = {"model_id": service.upload_model(model_of_about(4))["id"], "dataset_id": service.upload_dataset(DATA)["id"]}

    with leaving_free(service.data_dir, 21):
        problem = refusal(service.http.post("/v1/jobs", json=ids | ADAM), 507)
        job, _ = service.train(*ids.values(), **ADAM, train=["W2"])

    assert (problem["code"], "needs 25 MB" in problem["detail"]) == ("storage_full", True), problem
    expect(service.http.delete(f"/v1/models/{job['result']['model_id']}"), 204)


def test_job_that_has_lost_its_room_lets_others_go_first_and_goes_on_by_itself(on_a_small_disk, tmp_path):
    service = on_a_small_disk
    first = service.submit(models.mlp(), DATA, **ADAM | {"epochs": 10**6})
    large, small = (service.submit(model, DATA, **ADAM) for model in (model_of_about(4), models.mlp()))
    printed = tmp_path / "printed"

    with ExitStack() as stack:
        output = stack.enter_context(printed.open("w"))
        commands = (["watch", large], ["download", large, "-o", tmp_path / "model.onnx"])
        variables = environment(url=service.url)
        followers = [subprocess.Popen([PROGRAM, *each], env=variables, stderr=output) for each in commands]
        for each in followers:
            stack.callback(each.kill)
        with leaving_free(service.data_dir, 21):
            expect(service.http.post(f"/v1/jobs/{first}/cancel"), 200)
            assert service.wait(small)["status"] == "succeeded"
            job = service.wait(large, lambda job: job["status"] == "queued")
            assert (job["waiting"]["code"], job["warnings"][-1]["code"]) == ("storage_full", "storage_full")
            eventually(lambda: printed.read_text().count("Warning: The job needs 25 MB") == 2, seconds=60)
        assert [each.wait(180) for each in followers] == [0, 0]

    assert service.get(f"/v1/jobs/{large}")["waiting"] is None


def test_service_that_was_stopped_cleanly_starts_on_a_full_disk_and_deletes(tmp_path):
    with small_disk(tmp_path / "data"):
        if not (tmp_path / "data").is_mount():
            pytest.skip("a full disk is not tested: this user may not mount a tmpfs")
        with Service(tmp_path, workers=0) as service:
            stored = expect(service.http.post("/v1/models", content=as_bytes(model_of_about(20))), 201).json()
        fill(tmp_path / "data")

        service = Service(tmp_path, workers=0)
        service.ready_path = "/healthz"
        with service:
            assert refusal(service.http.get("/readyz"), 507)["code"] == "storage_full"
            expect(service.http.delete(f"/v1/models/{stored['id']}"), 204)
            eventually(lambda: service.http.get("/readyz").is_success, seconds=20)


@pytest.mark.parametrize("spec", [{"validation": {"folds": 2}}, {"validation": {"fraction": 0.2}, "keep_best": True}])
def test_job_ends_in_the_room_that_it_asks_for(bench, tmp_path, monkeypatch, spec):
    """Only its last layer trains, at a rate that does harm, so its results take the room and not its checkpoints."""
    model, given = model_of_about(4), {"train": ["W2"], "optimizer": {"learning_rate": 50}, "epochs": 1} | spec
    checked = bench.check(model, DATA, **given)
    with small_disk(disk := tmp_path / "disk"):
        if not disk.is_mount():
            pytest.skip("a full disk is not tested: this user may not mount a tmpfs")
        monkeypatch.setattr(bench, "folder", disk)
        with leaving_free(disk, 2), pytest.raises(StorageFull) as refused:
            bench.attempt(Job(checked.spec, {}))
        with leaving_free(disk, int(re.search(r"needs (\d+) MB", refused.value.detail)[1]) + 0.5):
            job = bench.attempt(Job(checked.spec, {}))

    assert job.result.kept_original == ("keep_best" in spec)
