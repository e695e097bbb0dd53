"""A large model is surveyed, probed and written once, and what training does not need waits until after it."""

import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import psutil
import pytest

from onnxfit.errors import InvalidSpec, TrainingFailed
from onnxfit.graph import reference_runner
from onnxfit.graph.files import open_model
from onnxfit.planning import findings
from onnxfit.planning.planner import make_plan
from onnxfit.runtime import registry
from onnxfit.schemas.job_protocol import Survey
from onnxfit.schemas.tasks import CheckSpec
from onnxfit.spec import JobSpec
from onnxfit.tasks.train import result
from tests import models
from tests.jobs import Job, predict
from tests.service import as_bytes, expect
from tests.tasks.test_phases import Watched

LAST_LAYER = {"train": ["W2", "b2"], "optimizer": {"kind": "sgd", "learning_rate": 1e-4}, "epochs": 1}
SMALL = {"optimizer": {"learning_rate": 0.01}, "epochs": 2, "validation": None}
SCORING = "scoring the uploaded model"


@pytest.fixture(scope="module")
def large():
    """It has 17 MB."""
    return models.mlp((10, 2080, 2080, 3))


@pytest.fixture
def calls(monkeypatch):
    """Counts planning's surveys and onnxruntime's sessions, each of which goes through all weights."""
    counts = Counter()

    def count(module, name):
        function = getattr(module, name)
        monkeypatch.setattr(module, name, lambda *given: counts.update([name]) or function(*given))

    count(findings, "survey_weights")
    count(reference_runner, "open_session")
    return counts


def bytes_read_and_written(process):
    """A process's counts take in those of its children once they have ended, which is a moment after their answer."""
    earlier, totals = None, (0, 0)
    while earlier is None or max(np.abs(np.subtract(totals, earlier))) > 2**20:
        time.sleep(0.1)
        counts = []
        for each in (process, *process.children(recursive=True)):
            with suppress(psutil.Error):
                counts.append(each.io_counters())
        earlier, totals = totals, (sum(each.read_chars for each in counts), sum(each.write_chars for each in counts))
    return np.array(totals)


@pytest.mark.skipif(not Path("/proc/self/io").exists(), reason="this system counts no process's bytes")
@pytest.mark.parametrize(("spec", "most_reads"), [({}, 5), ({"head": {"kind": "replace"}, "train": []}, 6)])
def test_file_is_written_only_as_the_upload_and_as_the_result(service, spec, most_reads):
    """It is read into torch for the check and for the job, then to copy, hash and send it, and to hash a new head."""
    content = as_bytes(models.mlp((10, 3000 + len(spec), 3000, 3)))
    data = service.upload_dataset(models.classification(16))["id"]
    service.train(models.mlp((10, 10, 10, 3)), data, **LAST_LAYER | spec)  # which imports what the job will need
    before = bytes_read_and_written(service.process)

    job, _ = service.train(service.upload_model(content)["id"], data, **LAST_LAYER | spec)

    reads, writes = (bytes_read_and_written(service.process) - before) / len(content)
    assert reads < most_reads + 0.75
    assert 2 <= writes < 2.25
    expect(service.http.delete(f"/v1/models/{job['result']['model_id']}"), 204)


def test_attempt_plans_without_a_survey_or_a_run_and_opens_each_file_once(bench, large, calls):
    checked = bench.check(large, models.classification(16), **LAST_LAYER)
    calls.clear()

    make_plan(checked.spec, bench.files | checked.prepared, bench.scratch())
    assert not calls
    bench.attempt(Job(checked.spec, {}, prepared=checked.prepared))
    assert calls == {"open_session": 2}


def test_small_model_keeps_no_findings(bench):
    assert bench.inspect(models.mlp()).survey is None
    assert bench.check(models.mlp(), models.regression()).prepared == {}


@pytest.mark.parametrize("ending", [None, "Softmax"])
def test_job_has_the_same_bytes_without_findings_that_it_can_use(bench, monkeypatch, calls, ending):
    monkeypatch.setattr(findings, "_MANY_NUMBERS", 1)
    checked = bench.check(models.mlp((10, 10, 3), ending), models.classification(), **SMALL)
    (strange := bench.scratch() / "strange").write_text('{"of": ["another", "form"]}')

    def result_with(prepared):
        calls.clear()
        job = bench.attempt(Job(checked.spec, {}, prepared=prepared))
        return job.path.read_bytes(), job.result, calls["survey_weights"]

    *expected, surveys = result_with(checked.prepared)
    assert surveys == 0
    assert result_with({}) == result_with(dict.fromkeys(checked.prepared, strange)) == (*expected, 1)
    monkeypatch.setattr(findings, "__version__", "99.0")
    assert result_with(checked.prepared) == (*expected, 1)


def test_check_takes_the_uploads_survey_only_from_its_own_release(bench, large, calls):
    survey = bench.inspect(large).survey
    ids = {"model_id": bench.model_id(large), "dataset_id": bench.dataset_id(models.classification(16))}
    spec = JobSpec.model_validate(ids | LAST_LAYER | {"lora": {"match": ["W1"]}})
    stern = Survey(release=survey.release, constants={"W1": "it looks like a mask"})

    def check(survey):
        return CheckSpec(spec, bench.files, bench.scratch(), survey=survey).run().spec

    expected = check(survey)
    with pytest.raises(InvalidSpec, match="no matrix"):
        check(stern)
    assert calls["survey_weights"] == 0
    assert check(stern.model_copy(update={"release": "0.1.0"})) == check(None) == expected


def test_tied_last_layer_gives_what_onnxruntime_alone_gives(bench):
    table = models.random(0, 2**14, 64)
    nodes = [models.node("Transpose", ["table"], ["turned"]), models.node("MatMul", ["X", "turned"], ["output"])]
    model = models.model_of(nodes, {"X": ["N", 3, 64]}, {"output": ["N", 3, 2**14]}, {"table": table})
    opened = open_model(bench.inspect(model).path)
    feeds = {"X": models.random(2, 2, 3, 64)}

    found = reference_runner.ReferenceRunner(opened, ["output", "turned"]).run(feeds)

    np.testing.assert_allclose(found["output"], predict(model, feeds), atol=1e-5)
    np.testing.assert_array_equal(found["turned"], table.T)


@pytest.fixture
def slow_to_score(monkeypatch):
    """Call it with the number of rows that a small model may be run on before training."""

    def allow(rows):
        monkeypatch.setattr(result, "work_per_row", lambda *_: result._MOST_WORK_BEFORE_TRAINING / rows)

    return allow


@pytest.mark.parametrize("spec", [SMALL, {"validation": {"fraction": 0.5}}])
def test_upload_that_is_slow_to_score_is_scored_after_training_with_the_same_result(bench, slow_to_score, spec):
    checked = bench.check(models.mlp(), models.regression(), **spec)
    early = bench.attempt(Watched(checked.spec, {}))
    slow_to_score(1)

    late = bench.attempt(Watched(checked.spec, {}))

    assert early.went_through(SCORING, "training")
    assert late.went_through("training", SCORING)
    assert not late.went_through(SCORING, "training")
    assert (late.result, late.warnings, late.path.read_bytes()) == (
        early.result,
        early.warnings,
        early.path.read_bytes(),
    )


@dataclass
class StoppedWhileScoring(Watched):
    def stop_requested(self):
        return self.went_through("training", SCORING)


def test_job_that_is_stopped_during_that_scoring_goes_on_without_a_step(bench, slow_to_score):
    slow_to_score(1)
    checked = bench.check(models.mlp(), models.regression(), **SMALL)
    whole, stopped = bench.attempt(Job(checked.spec, {})), bench.attempt(StoppedWhileScoring(checked.spec, {}))

    resumed = bench.attempt(Job(stopped.spec, {}, checkpoint=stopped.checkpoint))

    assert stopped.result is None
    assert not resumed.step_curves
    assert (resumed.result, resumed.path.read_bytes()) == (whole.result, whole.path.read_bytes())


@pytest.mark.parametrize(("rows", "is_early"), [(50, True), (1, False)])
def test_far_off_model_is_warned_of_from_a_sample_or_else_at_the_end(bench, slow_to_score, rows, is_early):
    slow_to_score(rows)
    data = models.regression()
    checked = bench.check(
        models.mlp(), data | {"target": data["target"] / 100}, **SMALL | {"epochs": 50}, mismatch="train"
    )

    job = bench.attempt(Job(checked.spec, {}, stop_at=1))
    assert ("inputs_may_need_scaling" in job.warnings) == is_early
    assert "inputs_may_need_scaling" in bench.attempt(replace(job, stop_at=None, warnings={})).warnings


@pytest.mark.parametrize(("wrong_from", "has_trained"), [(1, False), (3, True)])
def test_wrong_operator_fails_on_two_rows_at_once_or_else_on_the_results_batch(
    bench, slow_to_score, monkeypatch, wrong_from, has_trained
):
    slow_to_score(1)
    monkeypatch.setitem(registry._OPERATORS, ("", "Tanh"), {})
    registry.operator("Tanh")(lambda x: x.tanh() * (1.01 if len(x) >= wrong_from else 1))

    with pytest.raises(TrainingFailed) as failure:
        bench.train(models.mlp(), models.regression(), **SMALL)

    assert failure.value.code == "onnxruntime_mismatch"
    assert bool(bench.job.step_curves) == has_trained
