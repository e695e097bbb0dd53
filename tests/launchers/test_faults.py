"""Replicas under a real worker: what a death, a hang, a cancel and a stop leave behind."""

import os
from contextlib import suppress

import psutil
import pytest

from onnxfit.store.jobs import records
from tests.end_to_end.faults.rig import ENDLESS, Rig, Sample
from tests.service import eventually, is_gone


@pytest.fixture(scope="module")
def sample(tmp_path_factory, forking):
    return Sample(tmp_path_factory.mktemp("sample"), replicas=2, epochs=25)


@pytest.fixture
def rig(sample, tmp_path):
    with Rig(sample, tmp_path, None) as made:
        yield made


def replicas():
    found = {}
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            if process.name().startswith("replica ") and not is_gone(process):
                found[int(process.name().split()[1])] = process
    return [found[rank] for rank in sorted(found)]


def assert_ended(processes):
    eventually(lambda: all(map(is_gone, processes)), 30)


@pytest.mark.parametrize(
    "victim", ["the second", *(pytest.param(each, marks=pytest.mark.slow) for each in ("the first", "the launcher"))]
)
def test_job_goes_on_from_its_checkpoint_after_a_death_and_leaves_no_process(rig, victim):
    id = rig.submit()
    with rig.worker():
        rig.wait_for_checkpoints(id)
        first, second = replicas()
        everyone = {"the first": first, "the second": second, "the launcher": first.parent()}
        everyone[victim].kill()
        job = rig.assert_ends_as_if_undisturbed(id)
        assert_ended([*everyone.values(), *replicas()])

    assert (job.attempt, rig.retries()) == (2, {"crashed": 1})
    assert {"the first": "Replica 0 ", "the second": "Replica 1 "}.get(victim, "") + "was killed" in rig.log(id)
    assert rig.log(id).count("from step 0.") == 1
    assert [(each.rank, each.rows) for each in job.ranks] == [(0, 1250), (1, 1250)]


def test_hung_replica_is_noticed(rig):
    id = rig.submit(**ENDLESS)
    with rig.worker(hang_seconds=5, retries=0):
        rig.wait(id, lambda job: job.progress.step)
        everyone = replicas()
        everyone[1].suspend()

        assert rig.wait(id).error.code == "hung"
        assert_ended(everyone)


def test_replicas_listen_only_on_loopback_and_a_cancel_stops_them_with_a_checkpoint(rig):
    id = rig.submit(**ENDLESS)
    with rig.worker(checkpoint_seconds=3600):
        rig.wait(id, lambda job: job.progress.step)
        everyone = [*replicas(), replicas()[0].parent()]
        assert {each.laddr.ip for process in everyone for each in process.net_connections()} == {"127.0.0.1"}

        rig.do(records.cancel, id)

        job = rig.wait(id)
        assert_ended(everyone)
    assert job.status == "cancelled"
    assert f"A checkpoint was saved at step {job.progress.step:,}." in rig.log(id)


def test_only_gloos_socket_threads_give_up_preempting(rig):
    id = rig.submit(**ENDLESS)
    with rig.worker():
        rig.wait(id, lambda job: job.progress.step)
        for replica in replicas():
            changed = [each.id for each in replica.threads() if os.sched_getscheduler(each.id) == os.SCHED_BATCH]
            assert [psutil.Process(each).name() for each in changed] == ["gloo_tcp_loop"] * 2  # one for each group
        rig.do(records.cancel, id)
        rig.wait(id)


@pytest.mark.slow
def test_a_signal_to_one_replica_stops_all_and_costs_no_retry(rig):
    id = rig.submit()
    with rig.worker(checkpoint_seconds=3600):
        rig.wait(id, lambda job: job.progress.step)
        replicas()[1].terminate()

        assert rig.assert_ends_as_if_undisturbed(id).attempt == 2

    assert (rig.retries(), rig.log(id).count("from step 0.")) == ({}, 1)
