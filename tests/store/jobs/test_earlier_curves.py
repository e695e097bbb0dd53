"""A resumed job's curves begin with those of the jobs before it, whatever becomes of those."""

import numpy as np
import pytest
import sqlalchemy as sa

from onnxfit.errors import Conflict
from onnxfit.schemas.descriptions import Notice, Progress
from onnxfit.schemas.job_protocol import CurvePoints, Report
from onnxfit.store.blobs import references
from onnxfit.store.db import counters, tables
from onnxfit.store.jobs import earlier_curves, logs, queue, records


def report_steps(bench, lease, steps, per_epoch, value, ends_epoch=False):
    """With `ends_epoch`, the last step ends one even if it comes early, as at `max_steps`."""
    steps = np.array(steps)
    ends = steps[(steps % per_epoch == 0) | ((steps == steps[-1]) & ends_epoch)]
    points = [
        CurvePoints("train/loss", per, -(-each // per_epoch), each, np.full(len(each), value))
        for per, each in (("step", steps), ("epoch", ends))
    ]
    bench.do(queue.record, lease, Report(curves=points))


def ended_job(bench, steps, value, resume_from=None, per_epoch=10, checkpoint=None, ends_epoch=False):
    """All of its points have `value`, which tells them from other jobs'."""
    id = bench.submit(resume_from=resume_from)
    lease = bench.claim()
    report_steps(bench, lease, steps, per_epoch, value, ends_epoch)
    bench.checkpoint(lease, checkpoint or steps[-1])
    bench.do(queue.fail, lease, Notice(code="timed_out", detail="Too slow."))
    return id


def history(bench, id, per, after_step=None):
    found = bench.do(earlier_curves.read_joined, id, per, after_step)
    return [point for points in found.get("train/loss", []) for point in points.tolist()]


def test_work_that_was_lost_after_the_checkpoint_is_left_out(bench):
    first = ended_job(bench, range(1, 45), 1, checkpoint=25)
    second = ended_job(bench, range(26, 41), 2, first)

    assert history(bench, second, "epoch") == [(1, 10, 1), (2, 20, 1), (3, 30, 2), (4, 40, 2)]
    assert [point[1:] for point in history(bench, second, "step")] == [(at, 1 + (at > 25)) for at in range(1, 41)]
    assert history(bench, second, "epoch", after_step=10) == [(2, 20, 1), (3, 30, 2), (4, 40, 2)]
    assert history(bench, second, "epoch", after_step=40) == []


def test_epoch_that_was_cut_short_has_one_point(bench):
    first = ended_job(bench, range(1, 16), 1, ends_epoch=True)
    second = ended_job(bench, range(16, 21), 2, first)

    assert history(bench, second, "epoch") == [(1, 10, 1), (2, 20, 2)]


@pytest.mark.parametrize("per_epoch", [1, 4, 25])
def test_earlier_steps_are_counted_anew_if_an_epoch_has_another_length(bench, per_epoch):
    first = ended_job(bench, range(1, 26), 1)
    second = ended_job(bench, range(2 * per_epoch + 1, 3 * per_epoch + 1), 2, first, per_epoch)

    assert history(bench, second, "epoch") == [(1, per_epoch, 1), (2, 2 * per_epoch, 1), (3, 3 * per_epoch, 2)]
    epochs, steps, values = np.array(history(bench, second, "step")).T
    assert (np.diff(steps) > 0).all()
    assert (epochs == np.ceil(steps / per_epoch)).all()
    assert (values == 1).sum() == min(20, 2 * per_epoch)


def test_job_that_was_stopped_before_its_first_step_passes_the_curves_on(bench):
    idle = bench.submit(resume_from=ended_job(bench, range(1, 16), 1))
    lease = bench.claim()
    bench.checkpoint(lease, 4)  # the end of the first epoch, as this job counts
    bench.do(records.cancel, idle)
    bench.do(queue.hand_back, lease)
    last = ended_job(bench, range(5, 9), 2, idle, per_epoch=4)

    assert history(bench, last, "epoch") == [(1, 4, 1), (2, 8, 2)]


def test_job_that_starts_over_takes_no_curves_along(bench):
    second = ended_job(bench, range(1, 11), 2, ended_job(bench, range(1, 31), 1))

    assert history(bench, second, "epoch") == [(1, 10, 2)]


def test_job_that_has_taken_no_step_shows_the_curves_up_to_the_checkpoint(bench):
    second = bench.submit(resume_from=ended_job(bench, range(1, 31), 1, checkpoint=15))

    assert history(bench, second, "epoch") == [(1, 10, 1)]


@pytest.mark.parametrize("order", [(0, 1, 2), (1, 0, 2), (2, 1, 0), (1, 2, 0)], ids=str)
def test_deleting_earlier_jobs_in_any_order_changes_no_later_jobs_curves(bench, order):
    line = [ended_job(bench, range(1, 1206), 1)]
    line.append(ended_job(bench, range(1206, 1209), 2, line[-1]))
    line.append(ended_job(bench, range(481, 500), 3, line[-1], per_epoch=4))
    last = ended_job(bench, range(500, 509), 4, line[-1], per_epoch=4)
    branch = ended_job(bench, range(1209, 1221), 5, line[1])

    def histories():
        return [history(bench, id, per) for id in (last, branch) for per in ("epoch", "step")]

    before = histories()
    assert [point[:2] for point in before[0]] == [(epoch, 4 * epoch) for epoch in range(1, 128)]
    assert [point[1] for point in before[3]] == list(range(1, 1221))
    for place in order:
        bench.do(records.delete, line[place])
        assert histories() == before

    for id in (last, branch):
        bench.do(records.delete, id)
    assert bench.do(lambda tx: tx.execute(sa.select(tables.curve_chunks)).all()) == []


def test_job_that_an_unfinished_one_goes_on_from_stays(bench):
    first = ended_job(bench, range(1, 11), 1)
    second = bench.submit(resume_from=first)

    with pytest.raises(Conflict, match=second):
        bench.do(records.delete, first)


def test_resumed_job_names_its_start_in_every_attempt_and_counts_only_its_own_steps(bench):
    first = ended_job(bench, range(1, 31), 1, checkpoint=25)
    second = bench.submit(resume_from=first)
    bench.do(queue.hand_back, bench.claim())
    lease = bench.claim()
    counted = bench.do(counters.totals)["steps_trained", ""]
    bench.do(queue.record, lease, Report(Progress(step=25)))
    bench.checkpoint(lease, 27)
    bench.do(queue.discard_checkpoint, lease, bench.do(references.find, second, references.CHECKPOINT))

    log = [line.message for line in reversed(bench.do(logs.page, second, None, 100).items)]
    starts = [f"Attempt {attempt} starts on host-a, from step 25 of {first}." for attempt in (1, 2)]
    assert [line for line in log if "starts on" in line] == starts
    assert f"went back to step 25 of {first}." in log[-1]
    assert bench.do(counters.totals)["steps_trained", ""] == counted + 2
    assert (bench.job(first).checkpoint.step, bench.job(second).checkpoint) == (25, None)
