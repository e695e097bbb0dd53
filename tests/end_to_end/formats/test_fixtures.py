"""What users stored with a release opens whole in every later one."""

import json
import tarfile
from contextlib import ExitStack
from importlib.metadata import version

import pytest

from tests.end_to_end.formats.save_fixture import FIXTURES, answer_to
from tests.service import Program, Service, refusal


def assert_kept(recorded, today, place):
    """Today's answer may have more fields."""
    if isinstance(recorded, dict):
        for key, value in recorded.items():
            assert key in today, f"{place} lacks {key!r}"
            assert_kept(value, today[key], f"{place}.{key}")
    elif isinstance(recorded, list):
        assert len(today) == len(recorded), place
        for index, pair in enumerate(zip(recorded, today, strict=True)):
            assert_kept(*pair, f"{place}[{index}]")
    else:
        assert today == recorded, place


def test_this_release_has_a_fixture():
    assert (FIXTURES / f"{version('onnxfit')}.tar.xz").exists(), "run tests/end_to_end/formats/save_fixture.py"


@pytest.mark.parametrize("archive", sorted(FIXTURES.glob("*.tar.xz")), ids=lambda path: path.name)
def test_data_directory_of_a_release_opens_whole_and_its_jobs_go_on(archive, tmp_path):
    with tarfile.open(archive) as tar:
        tar.extractall(tmp_path, **{"filter": "data"} if hasattr(tarfile, "data_filter") else {})
    record = json.loads((tmp_path / "record.json").read_text())

    with ExitStack() as stack:
        service = stack.enter_context(Service(tmp_path, workers=0))
        clients = {project: service.with_key(key) if key else service for project, key in record["keys"].items()}
        for project, client in clients.items():
            stack.callback(client.http.close)
            for path, recorded in record["answers"][project].items():
                assert_kept(recorded, answer_to(client, path), path)
        refusal(service.http.get("/v1/jobs", headers={"Authorization": f"Bearer {record['revoked_key']}"}), 401)

        stack.enter_context(Program(tmp_path, "worker", "--device", "cpu"))
        jobs = record["jobs"]
        assert service.wait(jobs["queued"])["status"] == "succeeded"
        _assert_interrupted_job_ends(service, jobs["interrupted"], record["answers"]["default"])
        _assert_cancelled_job_is_resumed_from(service, jobs["cancelled"])
        for project, client in clients.items():
            for job in record["answers"][project]["/v1/jobs"]["items"]:
                if job["status"] == "succeeded":
                    _assert_job_is_repeated(client, job)


def _assert_interrupted_job_ends(service, id, answers):
    job = service.wait(id)
    assert (job["status"], job["attempt"]) == ("succeeded", 2), job["error"]
    lines = service.get(f"/v1/jobs/{id}/logs", limit=1000)["items"]
    assert not any(line["message"].endswith("from step 0.") for line in lines if line["attempt"] == 2)
    loss = service.curves(id, per="step")["train/loss"]
    assert loss["step"] == list(range(1, job["progress"]["steps"] + 1))
    recorded = answers[f"/v1/jobs/{id}/curves?per=step"]["curves"]["train/loss"]["value"]
    assert loss["value"][: len(recorded)] == pytest.approx(recorded, rel=0.01)


def _assert_cancelled_job_is_resumed_from(service, id):
    cancelled = service.get(f"/v1/jobs/{id}")
    spec = cancelled["spec"] | {"resume_from": id, "epochs": cancelled["progress"]["epoch"] + 2}
    job, _ = service.train(spec.pop("model_id"), spec.pop("dataset_id"), **spec)
    before, after = (service.curves(each)["train/loss"] for each in (id, job["id"]))
    assert service.curves(job["id"], per="step")["train/loss"]["step"][0] == cancelled["progress"]["step"] + 1
    assert after["value"][-1] < before["value"][0]


def _assert_job_is_repeated(service, recorded):
    """It reads each stored model, dataset and tokenizer whole. Another processor rounds differently."""
    spec = dict(recorded["spec"])
    job, _ = service.train(spec.pop("model_id"), spec.pop("dataset_id"), **spec)
    assert job["result"]["after"]["loss"] == pytest.approx(recorded["result"]["after"]["loss"], rel=0.02, abs=1e-4)
