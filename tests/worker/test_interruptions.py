import pytest

from tests import models
from tests.service import Program, Service, eventually, expect, is_gone

LONG = {"epochs": 250, "batch_size": 10}


def under_way(service, id, attempt, step=0):
    def has_got_there(job):
        return (job["status"], job["attempt"]) == ("running", attempt) and job["progress"]["step"] > step

    return service.wait(id, has_got_there)


def test_killed_service_leaves_no_process_and_its_job_ends_as_if_undisturbed(service, tmp_path):
    calm_job, calm_model = service.train(models.mlp(), models.regression(), **LONG)
    victim = Service(tmp_path, lease_seconds=3, checkpoint_seconds=0.1)
    with victim:
        id = victim.submit(models.mlp(), models.regression(), **LONG)
        under_way(victim, id, attempt=1, step=calm_job["progress"]["steps"] // 8)
        processes = victim.process.children(recursive=True)
        victim.kill()
        eventually(lambda: all(map(is_gone, processes)))

    with victim:
        job = victim.wait(id)

        assert (job["status"], job["ranks"]) == ("succeeded", calm_job["ranks"])
        assert job["attempt"] > 1
        assert victim.download(id) == calm_model
        assert victim.curves(id, per="step") == service.curves(calm_job["id"], per="step")
        assert victim.curves(id) == service.curves(calm_job["id"])
    assert [path.name for path in (victim.data_dir / "storage" / "scratch").iterdir()] == ["lock"]


def test_job_whose_process_keeps_dying_fails_with_the_cause_and_the_queue_moves_on(service):
    id = service.submit(models.mlp(), models.regression(), epochs=1_000_000)

    for attempt in (1, 2, 3, 4):
        under_way(service, id, attempt)
        (process,) = service.tasks()
        process.kill()

    job = service.wait(id)
    assert (job["status"], job["error"]["code"]) == ("failed", "crashed")
    assert "SIGKILL" in job["error"]["detail"]
    service.train(models.mlp(), models.regression(), epochs=1)


@pytest.mark.slow
def test_stopped_service_hands_its_job_to_another_worker_without_using_a_retry(tmp_path, database_url):
    settings = {"database_url": database_url, "retries": 0, "stop_seconds": 3}
    with Service(tmp_path, **settings) as first:
        id = first.submit(models.mlp(), models.regression(), epochs=1_000_000)
        reached = under_way(first, id, attempt=1)["progress"]["step"]
    assert first.process.returncode == 0

    with (
        Program(tmp_path, "worker", "--device", "cpu", **settings) as worker,
        Service(tmp_path, workers=0, **settings) as api,
    ):
        resumed_at = under_way(api, id, attempt=2)["progress"]["step"]
        assert resumed_at >= reached
        under_way(api, id, attempt=2, step=resumed_at)
        assert [(each["devices"], each["job_id"]) for each in api.get("/v1/workers")["items"]] == [(["cpu"], id)]

        # A process that does not answer a request to stop is killed.
        (process,) = eventually(worker.tasks)
        process.suspend()
        expect(api.http.post(f"/v1/jobs/{id}/cancel"), 200)
        assert api.wait(id)["status"] == "cancelled"
        assert is_gone(process)
    assert worker.process.returncode == 0
