"""A worker that cannot run jobs recovers or hands them back, and never uses up their retries."""

import shutil

import pytest

from tests.end_to_end.faults.rig import SETTINGS
from tests.service import Service, eventually, expect, refusal

RATE = {"optimizer": {"learning_rate": 0.01}}
BREAKS_THE_FORKSERVER = """
import os, sys
if "onnxfit.processes" in sys.orig_argv and os.path.exists(os.path.join(os.path.dirname(__file__), "broken")):
    sys.modules["torch"] = None  # as in the middle of an upgrade
"""


@pytest.fixture(scope="module")
def own_service(tmp_path_factory):
    """With no retries, and a `TMPDIR` that is too long for a socket."""
    folder = tmp_path_factory.mktemp("broken")
    (temporary := folder / ("temporary" * 15)).mkdir()
    (folder / "sitecustomize.py").write_text(BREAKS_THE_FORKSERVER)
    variables = ["env", f"TMPDIR={temporary}", f"PYTHONPATH={folder}"]
    with Service(folder, within=variables, retries=0, **SETTINGS) as running:
        running.temporary, running.fault = temporary, folder / "broken"
        yield running


def queue_behind_a_long_job(service, sample, count):
    first = service.submit(sample.model, sample.data, epochs=10**6, **RATE)
    service.wait(first, lambda job: job["progress"]["step"])
    return first, [service.submit(sample.model, sample.data, epochs=1, **RATE) for _ in range(count)]


@pytest.mark.slow
def test_jobs_outlast_the_removal_of_tmpdir_and_of_the_scratch_folder(own_service, sample):
    service = own_service
    first, queued = queue_behind_a_long_job(service, sample, 6)  # more than there are spare processes

    shutil.rmtree(service.temporary)
    expect(service.http.post(f"/v1/jobs/{first}/cancel"), 200)

    assert [service.wait(id)["status"] for id in queued] == ["succeeded"] * len(queued)
    running = service.submit(sample.model, sample.data, epochs=10**6, **RATE)
    service.wait(running, lambda job: job["progress"]["step"])
    (service.data_dir / "storage" / "scratch").rename(service.data_dir / "removed")
    service.wait(running, lambda job: job["attempt"] == 2 and service.tasks())
    expect(service.http.post(f"/v1/jobs/{running}/cancel"), 200)
    expect(service.http.get("/readyz"), 200)


def test_worker_that_cannot_start_processes_hands_one_job_back_says_so_and_recovers(own_service, sample):
    service = own_service
    first, queued = queue_behind_a_long_job(service, sample, 3)

    service.fault.touch()
    (forkserver,) = service.process.children()
    spares = [each for each in forkserver.children() if each.name() == "spare"]
    for process in (forkserver, *spares):
        process.kill()
    expect(service.http.post(f"/v1/jobs/{first}/cancel"), 200)

    eventually(lambda: "The worker takes no job" in service.log.read_text())
    assert "child process" in refusal(service.http.get("/readyz"), 503)["detail"]
    assert "failed" not in [service.get(f"/v1/jobs/{id}")["status"] for id in queued]
    service.fault.unlink()
    assert [service.wait(id)["status"] for id in queued] == ["succeeded"] * len(queued)
    expect(service.http.get("/readyz"), 200)
