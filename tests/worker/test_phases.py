"""A long phase shows while it lasts and is then logged, and a short one costs no write."""

import math
import os
import re

import pytest

from onnxfit.schemas.descriptions import Activity, Phase
from onnxfit.schemas.job_protocol import Report
from onnxfit.schemas.tasks import Train
from onnxfit.store.jobs import queue, records
from onnxfit.worker import phases, supervisor
from onnxfit.worker.phases import PhaseTracker
from tests.calls import ReportingCall
from tests.end_to_end.faults.rig import ENDLESS, Rig, Sample
from tests.worker import held_job


@pytest.fixture(scope="module")
def sample(tmp_path_factory):
    return Sample(tmp_path_factory.mktemp("sample"), epochs=2, optimizer={"learning_rate": 0.01})


@pytest.fixture
def rig(forking, sample, tmp_path, database_url):
    with Rig(sample, tmp_path, database_url) as made:
        yield made


@pytest.fixture
def gate(tmp_path, monkeypatch):
    os.mkfifo(path := tmp_path / "gate")
    monkeypatch.setattr(
        supervisor, "Train", lambda *given: ReportingCall(held_job.train, task=Train(*given), gate=path)
    )
    return path


def activity_of(job):
    return Activity.model_validate(job.progress.model_dump())


def wait_for_phase(rig, id, phase):
    return rig.wait(id, lambda job: job.progress.phase == phase)


def test_phase_that_is_one_native_call_shows_and_its_time_is_logged(rig, gate):
    id = rig.submit()
    with rig.worker():
        wait_for_phase(rig, id, "planning")
        gate.write_bytes(b"")
        job = rig.wait(id)

    assert (job.status, activity_of(job)) == ("succeeded", Activity())
    assert len(re.findall(r"(?m)^Planning took \d+\.\d s\.$", rig.log(id))) == 1


@pytest.mark.parametrize("ending", ["cancelled", "queued"])
def test_job_that_is_stopped_in_a_phase_logs_which_and_shows_none(rig, gate, ending):
    id = rig.submit()
    with rig.worker(stop_seconds=0.1):
        wait_for_phase(rig, id, "planning")
        if ending == "cancelled":
            rig.do(records.cancel, id)
            rig.wait(id)

    assert (rig.job(id).status, activity_of(rig.job(id))) == (ending, Activity())
    assert re.search(r"The attempt ended after \d+\.\d s of planning\.", rig.log(id))


def test_short_phases_cause_no_write(rig, monkeypatch):
    written = []
    monkeypatch.setattr(phases, "SHORT_SECONDS", math.inf)  # however slow this machine is
    monkeypatch.setattr(supervisor.Supervisor, "_record", lambda _, report: written.append(report))
    monkeypatch.setattr(queue, "log_lines", lambda *_: written.append(Report()))
    id = rig.submit()
    with rig.worker():
        assert rig.wait(id).status == "succeeded"

    assert written
    assert all(report.progress or report.device or report.warnings for report in written)


@pytest.mark.slow
def test_replicas_show_their_start_and_then_the_first_ones_phases(rig, monkeypatch):
    monkeypatch.setattr(phases, "SHORT_SECONDS", 0)
    id = rig.submit(replicas=2, **ENDLESS)
    with rig.worker():
        wait_for_phase(rig, id, "training")

    assert re.search(r"(?s)Scoring the uploaded model took.*Planning took.*Starting the replicas took", rig.log(id))
    assert "Planning took" not in rig.log(id).partition("Planning took")[2]


def test_short_phase_after_a_long_one_is_passed_over(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(phases, "time", type("Clock", (), {"monotonic": lambda: now[0]}))
    tracker, stored = PhaseTracker(), []

    for phase, ticks in ((Phase.PLANNING, 20), (Phase.LOADING, 1), (Phase.RESTORING, 1), (Phase.TRAINING, 9)):
        tracker.begin(phase)
        for _ in range(ticks):
            now[0] += 0.1
            if tracker.is_due():
                stored.append(tracker.added_to(Report()))

    expected = [("planning", []), ("training", ["Planning took 2.0 s."])]
    assert [(report.activity.phase, report.log_lines) for report in stored] == expected
    assert tracker.finish() == ["Training took 0.9 s."]
