"""An attempt names each of its phases, and counts the rows of those that go through them."""

from dataclasses import dataclass, field
from itertools import groupby

from onnxfit.tasks.train import reporting
from onnxfit.training import trunk
from tests import models
from tests.jobs import Job

ADAM = {"optimizer": {"learning_rate": 0.01}}
BEFORE = ["planning", "loading the model", "checking the model against onnxruntime", "scoring the uploaded model"]
AFTER = ["writing the retrained model", "checking the retrained model", "scoring the retrained model"]


@dataclass
class Watched(Job):
    activities: list = field(default_factory=list)

    def send(self, report):
        super().send(report)
        if report.activity:
            self.activities.append(report.activity)

    def went_through(self, *phases):
        """Whether these phases came in this order."""
        seen = (phase for phase, _ in groupby(each.phase for each in self.activities))
        return all(phase in seen for phase in phases)

    def rows_of(self, phase):
        return [(each.phase_rows_done, each.phase_rows) for each in self.activities if each.phase == phase][1:]


def test_job_with_no_settings_names_its_phases_in_order(bench):
    job = bench.attempt(Watched(bench.check(models.mlp(), models.regression()).spec, {}))

    assert job.went_through(*BEFORE, "trying learning rates", "training", *AFTER, "cross-validating")
    assert not job.went_through("restoring the checkpoint")
    assert not any(each.phase_rows for each in job.activities if each.phase in ("training", "cross-validating"))


def test_solved_job_names_its_phases_in_order(bench):
    job = bench.attempt(Watched(bench.check(models.mlp((10, 1)), models.regression()).spec, {}))

    assert job.went_through(*BEFORE, "computing the features", "trying values for the pull", "training", *AFTER)
    assert job.rows_of("computing the features")[0] == (0, 100)


def test_later_attempt_says_that_it_restores(bench):
    spec = bench.check(models.mlp(), models.regression(), epochs=1000, **ADAM).spec
    stopped = bench.attempt(Job(spec, {}, stop_at=1))

    job = bench.attempt(Watched(stopped.spec, {}, stopped.progress.step + 1, checkpoint=stopped.checkpoint))

    assert job.went_through(*BEFORE, "restoring the checkpoint", "training", "saving the checkpoint")


def test_scoring_and_frozen_layers_count_their_rows(bench, monkeypatch):
    set_up = reporting.PhaseReporter.__init__
    monkeypatch.setattr(reporting.PhaseReporter, "__init__", lambda self, channel, _: set_up(self, channel, 0))
    monkeypatch.setattr(trunk, "LEAST_WORK_SAVED", 0)
    model, data = models.mlp((10, 200, 200, 1)), models.regression(rows=5001)

    job = bench.attempt(Watched(bench.check(model, data, train=["W2"], epochs=3, **ADAM).spec, {}))

    for phase in ("scoring the uploaded model", "computing the frozen layers", "scoring the retrained model"):
        done, totals = zip(*job.rows_of(phase), strict=True)
        assert (done[0], set(totals)) == (0, {5001})
        assert list(done) == sorted(set(done))
        assert 0 < done[-1] < 5001
