import math
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from onnxfit.errors import Conflict, NotFound
from onnxfit.schemas.descriptions import Activity, Notice, Progress, Scores
from onnxfit.schemas.job_protocol import CurvePoints, Report
from onnxfit.schemas.resources import Capacity, Result
from onnxfit.store import Store
from onnxfit.store.db import counters
from onnxfit.store.jobs import curves, queue, records, workers
from onnxfit.store.jobs.queue import LeaseLost
from onnxfit.system.cores import Cores

CRASH = Notice(code="crashed", detail="It crashed.")
RESULT = Result(
    before=Scores(loss=math.inf),
    after=Scores(loss=0.5, accuracy=math.nan),
    measured_on="train",
    improved=True,
    trained_weights=["nul\0"],
    model_id="model_new",
)


def losses(*steps):
    return [CurvePoints("train/loss", "step", [1] * len(steps), list(steps), [0.5] * len(steps))]


def test_jobs_are_claimed_oldest_first_and_only_for_devices_at_hand(bench):
    on_cuda, first, second = bench.submit(device="cuda"), bench.submit(), bench.submit(device="cpu")

    assert [bench.claim().job_id, bench.claim().job_id, bench.claim()] == [first, second, None]
    assert bench.claim(devices=["cuda"]).job_id == on_cuda


def test_racing_workers_claim_each_job_once(bench):
    model, dataset = bench.model(), bench.dataset()
    submitted = [bench.submit(model, dataset) for _ in range(30)]

    with ThreadPoolExecutor(6) as pool:
        claimed = pool.map(lambda _: [lease.job_id for lease in iter(bench.claim, None)], range(6))

    assert sorted(id for ids in claimed for id in ids) == sorted(submitted)


def test_worker_that_lost_its_lease_can_write_nothing(bench):
    id = bench.submit()
    stalled = bench.claim(seconds=-1)
    writes = [
        lambda: bench.do(queue.renew, stalled, 60),
        lambda: bench.checkpoint(stalled, 5, curves=losses(5)),
        lambda: bench.do(queue.succeed, stalled, RESULT),
        lambda: bench.do(queue.fail, stalled, CRASH),
        lambda: bench.do(queue.hand_back, stalled),
        lambda: bench.do(queue.warn, stalled, CRASH),
        lambda: bench.do(queue.log_output, stalled, ["printed"]),
        lambda: bench.do(queue.retry_or_fail, stalled, CRASH, 0),
    ]

    for before_writing in (lambda: bench.do(queue.recover_abandoned, retries=3), bench.claim):
        before_writing()
        job = bench.job(id)
        for write in writes:
            with pytest.raises(LeaseLost):
                write()
        assert bench.job(id) == job

    assert (job.status, job.attempt) == ("running", 2)
    assert bench.stored() == [b"data", b"model"]


def test_lease_that_ran_out_unnoticed_can_be_renewed(bench):
    id, lease = bench.submit(), bench.claim(seconds=-1)

    bench.do(queue.renew, lease, 3600)

    assert bench.claim() is None
    assert (bench.job(id).status, bench.job(id).attempt) == ("running", 1)


@pytest.mark.parametrize("retries", [0, 1])
def test_phase_shows_only_while_its_attempt_runs(bench, retries):
    id, scoring = bench.submit(), Activity(phase="scoring", phase_rows=9)
    bench.checkpoint(lease := bench.claim(), 4, activity=scoring)
    assert (bench.job(id).progress.phase, bench.job(id).progress.phase_rows) == ("scoring", 9)

    bench.do(queue.retry_or_fail, lease, CRASH, retries)
    assert (bench.job(id).progress.phase, bench.job(id).progress.phase_rows) == (None, 0)
    bench.claim()
    assert (bench.job(id).progress.phase, bench.job(id).progress.step) == (None, 4)


def test_counters_tell_of_the_work_done_even_if_it_was_done_twice(bench):
    bench.submit()
    bench.do(queue.record, lease := bench.claim(), Report(Progress(step=4), rows_trained=40))
    bench.do(queue.retry_or_fail, lease, CRASH, retries=1)
    bench.do(queue.record, lease := bench.claim(), Report(Progress(step=3), rows_trained=30))
    bench.do(queue.retry_or_fail, lease, CRASH, retries=1)
    bench.do(records.cancel, bench.submit())

    totals = bench.do(counters.totals)
    assert {key: total for key, total in totals.items() if "seconds" not in key[0]} == {
        ("jobs_submitted", ""): 2,
        ("jobs_ended", "failed"): 1,
        ("jobs_ended", "cancelled"): 1,
        ("job_failures", "crashed"): 1,
        ("job_retries", "crashed"): 1,
        ("steps_trained", ""): 7,
        ("rows_trained", ""): 70,
    }
    for name, count in (("job_wait_seconds", 2), ("job_run_seconds", 1)):
        assert sum(total for key, total in totals.items() if key[0] == name) == count


def test_new_attempt_starts_from_the_checkpoint(bench):
    id, lease = bench.submit(), bench.claim()
    bench.checkpoint(lease, 2, curves=losses(1, 2))
    bench.do(queue.record, lease, Report(Progress(step=4), rows_trained=128, curves=losses(3, 4)))
    bench.expire(lease)

    bench.do(queue.record, bench.claim(), Report(device="cpu"))

    job = bench.job(id)
    assert (job.attempt, job.progress.step, job.ranks[0].rows) == (2, 2, 64)
    assert [each["step"].tolist() for each in bench.do(curves.read, id, "step")["train/loss"]] == [[1, 2]]


def test_new_attempt_without_a_checkpoint_starts_afresh(bench):
    id, lease = bench.submit(), bench.claim()
    bench.do(queue.record, lease, Report(Progress(epoch=1, epochs=10, step=2, steps=100), curves=losses(0, 1, 2)))
    bench.expire(lease)

    bench.claim()

    assert bench.job(id).progress == Progress(epochs=10, steps=100)
    assert bench.do(curves.read, id, "step") == {}


def test_job_that_keeps_crashing_fails_with_the_cause(bench):
    id = bench.submit()

    while lease := bench.claim():
        bench.checkpoint(lease, 5)
        bench.do(queue.retry_or_fail, lease, CRASH, retries=2)

    job = bench.job(id)
    assert (job.status, job.attempt, job.error.code) == ("failed", 3, "crashed")


def test_job_whose_workers_keep_vanishing_fails(bench):
    id = bench.submit()

    while bench.claim(seconds=-1):
        pass

    assert bench.job(id).error.code == "worker_lost"


def test_job_that_advances_between_crashes_is_never_given_up(bench):
    id = bench.submit()

    for step in range(1, 5):
        bench.checkpoint(lease := bench.claim(), step)
        bench.do(queue.retry_or_fail, lease, CRASH, retries=1)

    assert bench.job(id).status == "queued"


def test_handing_back_uses_up_no_retry(bench):
    id = bench.submit()
    for _ in range(3):
        bench.do(queue.hand_back, bench.claim())

    bench.do(queue.retry_or_fail, bench.claim(), CRASH, retries=1)

    assert bench.job(id).status == "queued"


def test_cancel_ends_a_job_that_no_worker_holds(bench):
    abandoned, waiting = bench.submit(), bench.submit()
    bench.claim(seconds=-1)

    assert [bench.do(records.cancel, id).status for id in (abandoned, waiting, waiting)] == ["cancelled"] * 3
    assert bench.claim() is None


def test_cancel_leaves_a_running_job_to_its_worker(bench):
    id, lease = bench.submit(), bench.claim()

    assert bench.do(records.cancel, id).status == "running"
    assert bench.do(queue.cancel_requested, lease)
    bench.do(queue.hand_back, lease)
    assert bench.job(id).status == "cancelled"


def test_succeeded_job_keeps_any_result_and_cannot_be_cancelled(bench):
    id = bench.submit()
    bench.do(queue.succeed, bench.claim(), RESULT)

    with pytest.raises(Conflict, match="succeeded"):
        bench.do(records.cancel, id)
    result = bench.job(id).result
    assert (result.before.loss, result.after.accuracy, result.trained_weights) == (None, None, ["nul\0"])


def test_warnings_are_merged_in_order_without_duplicates(bench):
    id, lease = bench.submit(), bench.claim()
    a, b, c = (Notice(code="odd", detail=detail) for detail in "abc")

    bench.do(queue.record, lease, Report(warnings=[b, a]))
    bench.do(queue.record, lease, Report(warnings=[c, b]))

    assert bench.job(id).warnings == [b, a, c]


def test_listener_hears_of_a_job_only_if_it_is_committed(bench):
    heard, model = threading.Event(), bench.model()

    with bench.store.database.listening(records.QUEUED_TOPIC, heard.set):
        with pytest.raises(NotFound, match="data_none"):
            bench.submit(model, "data_none")
        assert not heard.is_set()
        bench.submit(model)
        assert heard.is_set()


def test_other_stores_on_the_machine_hear_of_a_job_even_beside_a_dead_or_frozen_one(bench):
    heard, scratch = threading.Event(), bench.settings.storage_folder / "scratch"
    with Store(bench.settings) as other, other.database.listening(records.QUEUED_TOPIC, heard.set):
        for name in ("process-dead", "process-frozen"):
            (scratch / name).mkdir()
            os.mkfifo(scratch / name / "bell")
        with os.fdopen(os.open(scratch / "process-frozen" / "bell", os.O_RDWR | os.O_NONBLOCK), "wb", 0) as full:
            while full.write(b"x" * 4096):
                pass
            bench.submit()

        assert heard.wait(60)


def test_only_live_workers_are_listed_with_their_jobs(bench):
    id = bench.submit()
    bench.claim()
    for worker, seconds in (("worker_a", 3600), ("worker_left", 3600), ("worker_silent", -1)):
        bench.do(
            workers.beat,
            worker,
            workers.Offer("host-a", "process", Capacity(devices=["cpu"]), Cores.of_this_process(), 2),
            seconds,
        )
    bench.do(workers.leave, "worker_left")

    assert [(each.id, each.job_id) for each in bench.do(workers.page, None, 10).items] == [("worker_a", id)]


def test_every_attempt_gets_the_threads_of_the_first(bench):
    bench.submit()
    first = bench.claim()
    assert bench.do(queue.settle_threads, first, 4) == 4
    bench.expire(first)

    assert bench.do(queue.settle_threads, bench.claim(), 12) == 4
