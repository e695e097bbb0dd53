"""APIs and workers that share only the database and the bucket."""

from contextlib import ExitStack

import pytest

from onnxfit.errors import StorageUnreachable
from onnxfit.store.blobs.bucket import Bucket
from onnxfit.store.catalog import inputs
from onnxfit.store.jobs import records
from tests import models as samples
from tests.end_to_end.cluster.test_file_cache import downloads  # noqa: F401
from tests.end_to_end.faults.rig import SETTINGS, Rig, Sample
from tests.service import Program, Service, as_bytes, eventually, expect, refusal


@pytest.fixture(scope="module")
def sample(tmp_path_factory):
    """Long enough to save checkpoints in three attempts, on a fast machine too."""
    return Sample(tmp_path_factory.mktemp("sample"), epochs=1000)


@pytest.fixture
def rig(sample, prefix, tmp_path, forking, monkeypatch):
    monkeypatch.setenv("ONNXFIT_STORAGE_SECONDS", "3")
    with Rig(sample, tmp_path, None, prefix.url) as made:
        yield made


@pytest.mark.parametrize("database_url", ["postgresql"], indirect=True)
@pytest.mark.slow
def test_two_apis_and_a_worker(database_url, seaweed, prefix, tmp_path):
    shared = {"database_url": database_url, "storage_url": prefix.url, "storage_seconds": 3}
    for name in ("one", "other", "worker"):
        (tmp_path / name).mkdir()
    with ExitStack() as stack:
        stack.enter_context(Program(tmp_path / "worker", "worker", **shared, **SETTINGS))
        one = stack.enter_context(Service(tmp_path / "one", workers=0, **shared))
        other = stack.enter_context(Service(tmp_path / "other", workers=0, file_cache_size=1, **shared))

        model, data = one.upload_model(samples.mlp())["id"], one.upload_dataset(samples.regression())["id"]
        url, content = f"/v1/models/{model}/file", as_bytes(samples.mlp())
        assert expect(other.http.get(url), 200).content == content
        assert expect(other.http.get(url, headers={"Range": "bytes=3-9"}), 206).content == content[3:10]
        assert other.get(f"/v1/datasets/{data}/preview") == one.get(f"/v1/datasets/{data}/preview")
        job, retrained = other.train(model, data, epochs=2)
        assert one.download(job["id"]) == retrained != samples.mlp()

        with seaweed.frozen():
            for response in (other.http.get(url), other.http.get("/readyz")):
                assert "object store" in refusal(response, 503)["detail"]
                assert response.headers["Retry-After"]
            assert expect(one.http.get(url), 200).content == content  # from its copy

        for path in (f"jobs/{job['id']}", f"models/{job['result']['model_id']}", f"models/{model}", f"datasets/{data}"):
            expect(one.http.delete(f"/v1/{path}"), 204)
        eventually(lambda: not prefix.objects())
        eventually(lambda: not list(tmp_path.glob("*/data/storage/scratch/*/tmp*")))
    assert not any(seaweed.variables["AWS_SECRET_ACCESS_KEY"] in log.read_text() for log in tmp_path.glob("*/*.log"))


@pytest.mark.slow
def test_job_outlasts_outages_and_a_second_one_downloads_nothing(rig, seaweed, downloads, caplog):  # noqa: F811
    id = rig.submit()
    with rig.worker(checkpoint_seconds=0.2):
        rig.wait_for_checkpoints(id)
    rig.store.scratch.make_room()  # drops the copies

    with ExitStack() as outage:
        outage.enter_context(seaweed.frozen())
        with rig.worker(checkpoint_seconds=0.2):
            eventually(lambda: "cannot reach the storage" in rig.log(id))
            saved = rig.log(id).count("A checkpoint was saved")
            outage.close()
            rig.wait_for_checkpoints(id, saved + 1)
            with seaweed.frozen():
                eventually(lambda: "The job waits for the store" in caplog.text)
            job = rig.assert_ends_as_if_undisturbed(id)

            downloads.clear()
            again = rig.sample.checked.model_copy(update={"spec": job.spec.model_copy(update={"epochs": 1})})
            assert (rig.wait(rig.do(records.submit, again).id).status, downloads) == ("succeeded", [])

    assert (rig.retries(), job.warnings) == ({}, [])
    assert rig.log(id).count("from step 0.") == 1
    copies = {each.name for each in rig.settings.storage_folder.glob("cache/copies/*")}
    assert rig.ask(inputs.file_of, job.spec.dataset_id).sha256 in copies
    assert len(copies) == 4  # the inputs and the two results, but no checkpoint


@pytest.mark.slow
def test_job_whose_uploads_are_refused_can_be_cancelled_and_is_else_handed_back(rig, monkeypatch, caplog):
    def refuse(*_):
        raise StorageUnreachable("Access denied.")

    cancelled, handed_back = rig.submit(), rig.submit()
    monkeypatch.setattr(Bucket, "upload", refuse)

    with rig.worker():
        eventually(lambda: "The job waits for the store" in caplog.text)
        monkeypatch.setattr("onnxfit.worker.recorder._LEASES_WAITED_FOR_THE_STORAGE", 0)
        rig.do(records.cancel, cancelled)
        assert rig.wait(cancelled).status == "cancelled"
        eventually(lambda: "cannot reach the storage" in rig.log(handed_back))

    assert (rig.job(handed_back).status, rig.retries()) == ("queued", {})
