"""The database goes away, and the disk fills up, under a real service with a running job."""

import os
import sqlite3
import time
from contextlib import ExitStack, closing, contextmanager
from functools import partial

import numpy as np
import pytest

from tests.end_to_end.faults.disks import fill, small_disk
from tests.end_to_end.faults.postgres import Postgres
from tests.end_to_end.faults.rig import SETTINGS, SPEC
from tests.service import Service, as_bytes, eventually, expect, refusal
from tests.toolchains import being_built

LEASE_SECONDS = 3


@contextmanager
def locked(path):
    with closing(sqlite3.connect(path, timeout=180)) as other:
        other.execute("BEGIN IMMEDIATE")
        yield


@pytest.fixture(scope="module", params=["sqlite", "postgresql"])
def service_and_outage(request, tmp_path_factory):
    """A service, and a way to take its database away for the length of a block.

    It has a second worker, which would take over a job whose lease ran out, and no retries to spend on that.
    """
    folder = tmp_path_factory.mktemp("outages")
    with ExitStack() as stack:
        stack.enter_context(small_disk(folder / "data"))
        if request.param == "sqlite":
            path = folder / "data" / "onnxfit.db"
            url, outage = f"sqlite:///{path}?timeout=2", partial(locked, path)
        elif os.environ.get("ONNXFIT_TEST_POSTGRES_URL"):
            cluster = stack.enter_context(Postgres())
            url, outage = cluster.url, cluster.down
        else:
            pytest.skip("PostgreSQL is not tested: ONNXFIT_TEST_POSTGRES_URL is not set")
        settings = {"database_url": url, "cache_dir": folder / "data" / "cache", "lease_seconds": LEASE_SECONDS}
        yield stack.enter_context(Service(folder, workers=2, retries=0, **settings, **SETTINGS)), outage


def has_warned(job):
    return "storage_full" in [each["code"] for each in job["warnings"]]


def suspend_under_way(service, id):
    """The job's process, which then cannot end before the fault comes."""
    service.wait(id, lambda job: job["progress"]["step"])
    (process,) = service.tasks()
    process.suspend()
    return process


def assert_ends_as_if_undisturbed(service, sample, id):
    job = service.wait(id)
    assert job["status"] == "succeeded", job["error"]
    assert expect(service.http.get(f"/v1/jobs/{id}/model"), 200).content == sample.retrained
    for per, calm in sample.curves.items():
        assert {name: each["value"] for name, each in service.curves(id, per=per).items()} == calm
    return job


def test_job_outlasts_a_database_that_is_away(service_and_outage, sample):
    service, outage = service_and_outage
    id = service.submit(sample.model, sample.data, **SPEC)
    process = suspend_under_way(service, id)

    for seconds in (0, 1.5 * LEASE_SECONDS):
        with outage():
            until = time.monotonic() + seconds
            if seconds:
                process.resume()
            response = service.http.post(f"/v1/jobs/{id}/cancel")
            assert refusal(response, 503)["code"] == "unavailable"
            assert response.headers["retry-after"]
            expect(service.http.get("/healthz"), 200)
            time.sleep(max(0, until - time.monotonic()))
        eventually(lambda: service.http.get("/readyz").is_success)

    assert assert_ends_as_if_undisturbed(service, sample, id)["attempt"] == 1


def test_job_outlasts_a_full_disk(service_and_outage, sample):
    service, _ = service_and_outage
    if not service.data_dir.is_mount():
        pytest.skip("a full disk is not tested: this user may not mount a tmpfs")
    bulky = service.upload_dataset({"X": np.random.default_rng(0).random((2**15, 10), np.float32)})["id"]
    (bulky_file,) = [each for each in service.stored_files() if each.stat().st_size > 2**20]
    id = service.submit(sample.model, sample.data, **SPEC)
    process = suspend_under_way(service, id)
    fill(service.data_dir)
    process.resume()

    def has_met_a_full_disk():
        fill(service.data_dir)  # again and again, as the job frees a little with each checkpoint
        job = service.get(f"/v1/jobs/{id}")
        assert job["status"] == "running", job
        return has_warned(job)

    eventually(has_met_a_full_disk)
    fill(service.data_dir)
    for response in (service.http.post("/v1/models", content=as_bytes(sample.model)), service.http.get("/readyz")):
        assert refusal(response, 507)["code"] == "storage_full"
    model_id = service.get(f"/v1/jobs/{id}")["spec"]["model_id"]
    assert expect(service.http.get(f"/v1/models/{model_id}/file"), 200).content == as_bytes(sample.model)
    expect(service.http.delete(f"/v1/datasets/{bulky}"), 204)
    assert not bulky_file.exists()

    (service.data_dir / "filler").unlink()
    job = assert_ends_as_if_undisturbed(service, sample, id)
    assert job["attempt"] <= 2
    expect(service.http.get("/readyz"), 200)


@pytest.mark.slow
def test_job_that_must_be_compiled_waits_for_room_rather_than_run_eagerly(service_and_outage, sample):
    service, _ = service_and_outage
    if not service.data_dir.is_mount():
        pytest.skip("a full disk is not tested: this user may not mount a tmpfs")
    compiled = service.data_dir / "cache" / "compiled"
    with being_built(compiled):  # which holds the job up until the disk is full
        for entry in compiled.iterdir():
            entry.unlink()
        id = service.submit(sample.model, sample.data, compile="auto", optimizer={"learning_rate": 0.01})
        service.wait(id, lambda job: job["progress"]["phase"] == "compiling")
        fill(service.data_dir)

    eventually(lambda: fill(service.data_dir) or has_warned(service.get(f"/v1/jobs/{id}")))

    expect(service.http.post(f"/v1/jobs/{id}/cancel"), 200)
    job = service.wait(id)
    (service.data_dir / "filler").unlink()
    assert (job["status"], job["progress"]["step"]) == ("cancelled", 0)
    assert "not_compiled" not in [each["code"] for each in job["warnings"]]
