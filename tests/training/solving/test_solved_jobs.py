"""A job that is solved stops, goes on, repeats and reports like any other."""

from dataclasses import replace

import numpy as np
import pytest
from sklearn.ensemble import GradientBoostingClassifier
from sklearn.linear_model import LogisticRegression

from onnxfit.errors import InvalidSpec
from onnxfit.schemas.tasks import CheckSpec
from onnxfit.spec import JobSpec
from tests import models
from tests.jobs import Job
from tests.training.solving.estimators import THREE, fitted_before_the_drift, quality, rows, scaled

NEW = rows(THREE, 300, seed=1)
LINEAR = scaled(LogisticRegression())
SLOWLY = {"optimizer": {"kind": "lbfgs", "pull": 0.001}}


@pytest.fixture(scope="module")
def trees():
    return fitted_before_the_drift(GradientBoostingClassifier(n_estimators=15, random_state=0), THREE)


def test_the_resolved_spec_gives_the_same_bytes(bench, trees):
    first = bench.train(trees, NEW)

    again = CheckSpec(JobSpec.model_validate_json(first.spec.model_dump_json()), bench.files, bench.scratch()).run()
    second = bench.attempt(Job(again.spec, {}))

    assert isinstance(first.spec.optimizer.pull, float)
    assert second.spec == first.spec
    assert second.path.read_bytes() == first.path.read_bytes()


def test_a_stopped_job_goes_on_from_its_checkpoint_to_the_same_bytes(bench, trees):
    whole = bench.train(trees, NEW, **SLOWLY)

    stopped = bench.train(trees, NEW, stop_at=28, **SLOWLY)
    assert stopped.result is None
    assert 0 < stopped.progress.epoch < whole.progress.epoch
    finished = bench.attempt(replace(stopped, stop_at=None))

    assert finished.path.read_bytes() == whole.path.read_bytes()
    assert (finished.curves, finished.step_curves) == (whole.curves, whole.step_curves)


def test_resuming_a_job_that_failed_after_its_last_epoch_takes_no_epoch_again(bench, trees):
    whole = bench.train(trees, NEW, **SLOWLY)
    spec = whole.spec.model_copy(update={"resume_from": bench.job_id(replace(whole, result=None))})

    resumed = bench.attempt(Job(CheckSpec(spec, bench.files, bench.scratch(), resumes_cut_short=True).run().spec, {}))

    assert (resumed.path.read_bytes(), resumed.curves) == (whole.path.read_bytes(), {})


def test_another_job_goes_on_from_a_short_one(bench, trees):
    whole = bench.train(trees, NEW, **SLOWLY)
    short = bench.train(trees, NEW, epochs=1, **SLOWLY)
    spec = short.spec.model_copy(update={"epochs": 40, "resume_from": bench.job_id(short)})

    resumed = bench.attempt(Job(CheckSpec(spec, bench.files, bench.scratch()).run().spec, {}))

    assert resumed.path.read_bytes() == whole.path.read_bytes()
    assert resumed.curves["train/loss"] == whole.curves["train/loss"][1:]


def test_on_other_rows_a_job_is_drawn_to_the_earlier_ones_result(bench):
    model, few, test = fitted_before_the_drift(LINEAR, THREE), rows(THREE, 12, seed=5), rows(THREE, 2000, seed=2)
    earlier = bench.train(model, NEW)
    spec = {"optimizer": {"kind": "lbfgs", "pull": 100}, "keep_best": False}

    resumed, fresh = bench.train(model, few, resume_from=bench.job_id(earlier), **spec), bench.train(model, few, **spec)

    assert quality(resumed.model, test) > quality(fresh.model, test) + 0.05


def test_a_job_goes_on_only_from_one_of_its_own_kind(bench):
    model = fitted_before_the_drift(LINEAR, THREE)
    solved = bench.job_id(bench.train(model, NEW))
    stepped = bench.job_id(bench.train(model, NEW, optimizer={"learning_rate": 0.01}, epochs=1))

    assert bench.check(model, NEW, resume_from=stepped, epochs=2).spec.optimizer.kind == "adam"
    assert bench.train(model, NEW, resume_from=solved).result.improved
    with pytest.raises(InvalidSpec, match="took gradient steps"):
        bench.check(model, NEW, resume_from=stepped, optimizer={"kind": "lbfgs"})
    with pytest.raises(InvalidSpec, match="same kind of optimizer"):
        bench.check(model, NEW, resume_from=solved, optimizer={"kind": "adam"})


@pytest.mark.parametrize(
    ("spec", "kind"),
    [
        ({}, "lbfgs"),
        ({"optimizer": {"learning_rate": "auto"}, "epochs": 5, "batch_size": 8}, "lbfgs"),
        ({"optimizer": {"kind": "adam"}}, "adam"),
        ({"optimizer": {"learning_rate": 0.1}}, "adam"),
        ({"schedule": {"kind": "linear"}}, "adam"),
        ({"early_stopping": {}}, "adam"),
    ],
    ids=str,
)
def test_a_linear_model_is_solved_unless_the_spec_asks_for_steps(bench, spec, kind):
    assert bench.check(models.mlp((10, 1)), models.regression(), **spec).spec.optimizer.kind == kind


def test_old_rows_are_replayed_and_kept(bench):
    model, old = fitted_before_the_drift(LINEAR, THREE), rows(THREE, 1500, seed=3, drift=0)
    unseen_old, new = rows(THREE, 3000, seed=4, drift=0), rows(THREE, 300, seed=1, drift=0.4)

    free = bench.train(model, new)
    kept = bench.train(model, new, preserve={"dataset_id": bench.dataset_id(old), "max_drop": 0.06})

    assert not kept.result.kept_original
    assert quality(kept.model, unseen_old) > quality(free.model, unseen_old) + 0.03


def test_on_a_service_it_has_curves_progress_and_graphs(service, trees):
    job, _ = service.train(trees, NEW)

    losses = service.curves(job["id"], per="step")["train/loss"]
    progress, update = job["progress"], service.http.get(f"/v1/jobs/{job['id']}/graphs/update.onnx")
    assert (progress["epoch"], progress["step"]) == (progress["epochs"], progress["steps"])
    assert len(losses["value"]) == progress["steps"]
    assert np.argmax(losses["value"]) == 0
    assert (update.status_code, update.json()["code"]) == (422, "not_exportable")
