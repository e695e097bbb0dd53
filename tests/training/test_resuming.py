"""Wherever a job is killed or stopped, it ends as an undisturbed one does."""

import math
from dataclasses import dataclass, field
from itertools import count

import numpy as np
import pytest
import torch
from onnx import TensorProto, helper

from onnxfit.schemas.job_protocol import Report
from onnxfit.schemas.tasks import CheckSpec
from onnxfit.spec import JobSpec
from onnxfit.tasks.train import fit, reporting
from onnxfit.training import trunk
from onnxfit.training.evaluation.scoring import Scorer
from onnxfit.training.loop import Trainer
from onnxfit.training.optim.rules import rule_for
from onnxfit.training.optim.schedules import Scheduler
from tests import models
from tests.data.images import pictures
from tests.jobs import Job
from tests.models import node, random, value
from tests.quantised import quantised, rows_for

ROWS = 14  # so that batches of 4 end with a short one
SHORT = {"epochs": 2, "batch_size": 4}
DATA = models.regression(ROWS)
ADAM = {"optimizer": {"learning_rate": 0.05}}


@dataclass
class History(Job):
    """Keeps every report. It asks for a stop once the job has looked for one `stop_after` times."""

    stop_at: float = math.inf  # which makes the bench ask for a checkpoint after each run of steps
    stop_after: float = math.inf
    reports: list = field(default_factory=list)
    looks: int = 0
    batches: int = 0  # that were measured
    stops_in_batch: int | None = None

    def send(self, report):
        if report.is_only_activity:  # it leaves nothing for the next attempt
            return
        super().send(report)
        self.reports.append(report)
        self.spec = JobSpec.model_validate_json(self.spec.model_dump_json())

    def stop_requested(self):
        self.looks += 1
        return self.looks > self.stop_after

    def killed_after(self, sent, submitted):
        """What the next attempt finds: the latest spec and warnings, and all else as of the last checkpoint."""
        reports, left = self.reports[:sent], History(submitted, {})
        kept = max((at + 1 for at, report in enumerate(reports) if report.checkpoint), default=0)
        for report in [*reports[:kept], *(Report(spec=each.spec, warnings=each.warnings) for each in reports[kept:])]:
            left.send(report)
        return left

    def outcome(self):
        curves = {}
        for points in (points for report in self.reports for points in report.curves):
            listed = zip(points.epoch.tolist(), points.step.tolist(), points.value.tolist(), strict=True)
            curves.setdefault((points.per, points.name), []).extend(listed)
        return {
            "curves": curves,
            "bytes": self.path.read_bytes(),
            "result": self.result,
            "spec": self.spec,
            "warnings": self.warnings,
            "rows": [report.rows_trained for report in self.reports if report.progress][-1],
            "progress": self.progress.model_dump(exclude={"samples_per_second", "eta_seconds", "loss"}),
            "shows a loss": self.progress.loss is not None,
        }


@pytest.fixture(autouse=True)
def unsteady(monkeypatch):
    """Runs of steps are as long as chance has it, and each ends with a checkpoint."""
    chance, take_steps = np.random.default_rng(0), Trainer._take_steps

    def some_steps(trainer, *arguments):
        trainer._run_length = int(chance.integers(1, 4))
        return take_steps(trainer, *arguments)

    monkeypatch.setattr(Trainer, "_take_steps", some_steps)
    monkeypatch.setattr(reporting, "_MOST_TIME_SAVING", math.inf)


@pytest.fixture
def attempt(bench):
    """Each process begins with its random generator in another state."""
    seeds = count()

    def run(job):
        torch.manual_seed(next(seeds))
        return bench.attempt(job)

    return run


def network(*middle, rows="N", width=8, outputs=1, **stored):
    """A layer and dropout give `a`, the `middle` nodes make `b` of that, and `head` gives the output."""
    nodes = [
        node("MatMul", ["X", "first"], ["p"]),
        node("Dropout", ["p"], ["a"]),
        *(middle or [node("Tanh", ["a"], ["b"])]),
        node("MatMul", ["b", "head"], ["output"]),
    ]
    weights = {"first": random(1, 10, width), "head": random(2, width, outputs)}
    return models.model_of(nodes, {"X": [rows, 10]}, {"output": [rows, outputs]}, weights | stored)


def normalised(*following, rows="N", **stored):
    statistics = {"scale": 1 + random(3, 8), "shift": random(4, 8), "mean": random(5, 8), "var": 1 + random(6, 8) ** 2}
    layer = node("BatchNormalization", ["a", *statistics], ["n" if following else "b"])
    return network(layer, *following, rows=rows, **statistics, **stored)


def searched_rate_for_sgd(bench):
    return network(), DATA, {"optimizer": {"kind": "sgd", "momentum": 0.9}, "init": "glorot"}


def searched_rates_in_half_precision(bench):
    groups = [{"match": ["head"], "optimizer": {"kind": "rmsprop"}, "penalty": {"l2": 0.01}}]
    return network(), DATA | {"target": 300 * DATA["target"]}, {"precision": "fp16", "groups": groups}


def batch_norm_and_accumulation(bench):
    spec = {"optimizer": {"kind": "adamw", "amsgrad": True}, "accumulation": 2, "batch_size": 2, "clip_norm": 1}
    return normalised(), DATA, spec | {"max_steps": 6, "penalty": {"l1": 0.001, "mode": "decay"}}


def plateau_and_early_stopping(bench):
    validation = {"dataset_id": bench.dataset_id(DATA | {"target": -3 * DATA["target"]})}
    spec = {"validation": validation, "early_stopping": {"patience": 3}, "epochs": 30, "batch_size": 8}
    return network(), DATA, ADAM | spec | {"schedule": {"kind": "plateau", "patience": 1, "factor": 0.5}}


def sparse_table_and_skipped_batches(bench):
    nodes = [
        node("Gather", ["table", "id"], ["p"]),
        node("Dropout", ["p"], ["a"]),
        node("MatMul", ["a", "head"], ["output"]),
    ]
    stored = {"table": random(1, 9, 8), "head": random(2, 8, 1)}
    model = models.model_of(nodes, [value("id", ["N"], TensorProto.INT64)], {"output": ["N", 1]}, stored)
    data = {"id": np.arange(ROWS) % 9, "target": DATA["target"], "weight": np.arange(ROWS) // 4 % 2 * 0.5}
    optimizer = {"learning_rate": 0.05, "sparse": True}
    return model, data, {"optimizer": optimizer, "sample_weight": "weight", "shuffle": False}


def lora_and_a_new_head(bench):
    spec = {"lora": {"match": ["first"], "rank": 2}, "head": {}, "validation": {"fraction": 0.25, "every_epochs": 2}}
    return network(outputs=5), models.classification(ROWS + 4), spec


def from_the_middle_of_another_job(bench):
    return network(), DATA, {"resume_from": bench.job_id(bench.train(network(), DATA, max_steps=2, **SHORT, **ADAM))}


def varied_images(bench):
    preprocess = {"image": {"kind": "image", "preset": "imagenet", "flip": "horizontal", "random_crop": True}}
    return pictures.classifier(), pictures.zipped(pictures.tinted(12)), {"preprocess": preprocess, "batch_size": 5}


def groups_of_rows_that_run_one_by_one(bench):
    """A branch on the data is found out only in a pass, after that has drawn numbers and changed the statistics."""
    branches = {
        f"{side}_branch": helper.make_graph([node(operator, ["n"], [side])], side, [], [value(side, [2, 8])])
        for side, operator in (("then", "Tanh"), ("else", "Sigmoid"))
    }
    following = [
        node("ReduceMax", ["X"], ["most"], keepdims=0),
        node("Greater", ["most", "usual"], ["large"]),
        node("If", ["large"], ["b"], **branches),
    ]
    return normalised(*following, rows=2, usual=np.float32(1.8)), DATA, ADAM


def quantised_layers_and_their_ranges(bench):
    model = quantised("operators of 7 bits")
    return (
        model,
        rows_for(model, ROWS + 4, spread=3),
        ADAM | {"validation": {"fraction": 0.25}, "absent_classes": "forget"},
    )


CASES = [
    searched_rate_for_sgd,
    searched_rates_in_half_precision,
    batch_norm_and_accumulation,
    plateau_and_early_stopping,
    sparse_table_and_skipped_batches,
    lora_and_a_new_head,
    from_the_middle_of_another_job,
    varied_images,
    groups_of_rows_that_run_one_by_one,
    quantised_layers_and_their_ranges,
]


def submitted(bench, case, **changes):
    model, data, spec = case(bench)
    return bench.check(model, data, **SHORT | spec | changes).spec


@pytest.mark.parametrize("case", CASES)
def test_a_kill_after_any_report_changes_nothing(bench, attempt, mode, case):
    spec = submitted(bench, case, compile=mode)
    whole = attempt(History(spec, {}))
    moments = list(range(1, len(whole.reports) + 1))
    assert sum(bool(report.checkpoint) for report in whole.reports) > 2
    assert whole.progress.compiled == (mode == "on" and case is not groups_of_rows_that_run_one_by_one)
    if mode == "on":  # each attempt has to trace its step
        moments = moments[::-3]

    for sent in moments:
        assert attempt(whole.killed_after(sent, spec)).outcome() == whole.outcome(), f"after report {sent}"


@pytest.mark.parametrize("case", [searched_rate_for_sgd, searched_rates_in_half_precision, batch_norm_and_accumulation])
def test_stops_in_the_search_for_a_rate_and_after_it_change_nothing(bench, attempt, case):
    spec = submitted(bench, case)
    whole = attempt(History(spec, {}))

    for looks in np.linspace(0, 0.9 * whole.looks, 14).astype(int):  # their number varies with the runs' lengths
        job = attempt(History(spec, {}, stop_after=looks))
        assert job.result is None
        job.looks, job.stop_after = 0, math.inf
        assert attempt(job).outcome() == whole.outcome(), f"after {looks} looks"


def validating_and_backing_off(bench):
    spec = {"optimizer": {"kind": "sgd", "learning_rate": 1e12}, "back_off": True, "keep_best": True}
    return network(), DATA, spec | {"validation": {"dataset_id": bench.dataset_id(DATA)}}


@pytest.mark.parametrize("case", [plateau_and_early_stopping, validating_and_backing_off])
def test_a_stop_within_a_validation_is_heeded_at_once_and_changes_nothing(bench, attempt, monkeypatch, case):
    def counting(*arguments):
        job.batches += 1
        if job.batches == job.stops_in_batch:
            job.stop_after = 0
        return add_batch(*arguments)

    add_batch, spec = Scorer._add_batch, submitted(bench, case, epochs=3)
    monkeypatch.setattr(Scorer, "_add_batch", counting)
    whole = attempt(job := History(spec, {}))

    for batch in range(1, whole.batches, 2):
        attempt(job := History(spec, {}, stops_in_batch=batch))
        assert (job.result, job.batches, job.checkpoint.exists()) == (None, batch, True)
        job.stop_after, stopped = math.inf, len(job.reports)
        assert attempt(job).outcome() == whole.outcome(), f"in batch {batch}"
        if batch % 5 == 0:  # and killed just after it has made up for that validation
            job = job.killed_after(stopped + 3, spec)
            assert attempt(job).outcome() == whole.outcome(), f"in batch {batch}"


@pytest.mark.parametrize("case", [plateau_and_early_stopping, searched_rate_for_sgd])
def test_resuming_a_job_that_failed_at_any_point_gives_the_undisturbed_result(bench, attempt, case):
    spec = submitted(bench, case)
    whole = attempt(History(spec, {}))
    saved = [at + 1 for at, report in enumerate(whole.reports) if report.checkpoint and report.progress.step]

    for sent in (saved[len(saved) // 2], saved[-1]):
        failed = whole.killed_after(sent, spec)
        again = failed.spec.model_copy(update={"resume_from": bench.job_id(failed)})
        job = attempt(History(CheckSpec(again, bench.files, bench.scratch(), resumes_cut_short=True).run().spec, {}))

        assert (job.path.read_bytes(), job.result) == (whole.path.read_bytes(), whole.result)
        assert len(job.step_curves.get("train/loss", [])) == whole.progress.step - failed.progress.step
        assert job.checkpoint


def test_resuming_a_stopped_job_with_another_schedule_leaves_its_plateau_behind(bench, attempt):
    spec = submitted(bench, plateau_and_early_stopping, early_stopping={"patience": 20})
    whole = attempt(History(spec, {}))
    stopped = whole.killed_after(len(whole.reports) // 2, spec)
    assert stopped.step_curves["learning_rate"][-1] < 0.05

    changes = {"schedule": {"kind": "constant"}, "resume_from": bench.job_id(stopped)}
    again = JobSpec.model_validate(stopped.spec.model_dump() | changes)
    job = attempt(History(CheckSpec(again, bench.files, bench.scratch(), resumes_cut_short=True).run().spec, {}))

    assert set(job.step_curves["learning_rate"]) == {0.05}


def test_a_job_that_is_stopped_again_and_again_writes_no_checkpoint_twice(bench, attempt, mode):
    spec = submitted(bench, batch_norm_and_accumulation, compile=mode, **ADAM)
    whole, job = attempt(History(spec, {})), History(spec, {})

    for job.stop_after in (0, 4, 0, math.inf):
        job.looks = 0
        attempt(job)

    assert job.outcome() == whole.outcome()
    saved = [report.progress.step for report in job.reports if report.checkpoint and report.progress.step]
    assert saved == sorted(set(saved))


def test_a_model_that_always_draws_numbers_is_validated_alike_after_a_skipped_batch(bench, attempt):
    model = network(node("RandomNormalLike", ["a"], ["noise"]), node("Add", ["a", "noise"], ["b"]))
    data = DATA | {"weight": np.arange(ROWS) < 12}
    spec = ADAM | {"sample_weight": "weight", "shuffle": False, "validation": {"dataset_id": bench.dataset_id(data)}}
    spec = bench.check(model, data, **SHORT, **spec).spec
    whole = attempt(History(spec, {}))

    sent = next(at + 1 for at, report in enumerate(whole.reports) if report.checkpoint and report.progress.step == 3)
    job = attempt(whole.killed_after(sent, spec))

    assert (job.path.read_bytes(), job.curves) == (whole.path.read_bytes(), whole.curves)


def test_going_on_from_a_job_that_was_stopped_in_its_search_takes_that_jobs_weights(bench, attempt):
    spec = submitted(bench, searched_rate_for_sgd)
    whole, stopped = attempt(History(spec, {})), attempt(History(spec, {}, stop_after=2))

    resumed = submitted(bench, searched_rate_for_sgd, init="keep", resume_from=bench.job_id(stopped))
    job = attempt(History(resumed, {}))

    assert job.path.read_bytes() == whole.path.read_bytes()


@pytest.mark.parametrize("schedule", ["cosine", "linear", "inverse_scaling", "exponential"])
@pytest.mark.parametrize("optimizer", [{"kind": "adamw"}, {"kind": "adagrad", "lr_decay": 0.01}])
def test_a_steps_numbers_do_not_depend_on_the_run_that_it_is_in(schedule, optimizer):
    """NumPy has other code for a long array than for one number."""
    given = {"optimizer": optimizer, "schedule": {"kind": schedule, "warmup_steps": 7}}
    spec = JobSpec.model_validate({"model_id": "model_1", "dataset_id": "data_1"} | given)
    scheduler, rule, steps = Scheduler(spec.schedule, 500), rule_for(spec.optimizer), np.arange(500)

    def numbers(run):
        return np.stack(rule.factors(0.003 * scheduler.factors(3, run), run + 1.0), axis=1)

    for runs in (500, 71):
        np.testing.assert_array_equal(np.vstack([*map(numbers, np.array_split(steps, runs))]), numbers(steps))


@pytest.mark.parametrize("room_at_first", [False, True])
def test_a_resumed_job_caches_its_trunk_only_if_it_did_before_and_says_if_it_cannot(
    bench, attempt, monkeypatch, room_at_first
):
    def set_room(room):
        monkeypatch.setattr(trunk, "MOST_BYTES", 2**30 if room else 0)

    def noting(plan, *arguments):
        cached.append(plan.whole is not None)
        return Trainer(plan, *arguments)

    cached = []
    monkeypatch.setattr(fit, "Trainer", noting)
    monkeypatch.setattr(trunk, "LEAST_WORK_SAVED", 0)
    spec = bench.check(models.mlp((10, 96, 96, 1)), DATA, train=["W2"], **SHORT, **ADAM).spec
    set_room(room_at_first)
    whole = attempt(History(spec, {}))
    set_room(not room_at_first)
    job = attempt(whole.killed_after(4, spec))

    assert cached == [room_at_first, False]
    assert job.warnings.keys() - whole.warnings.keys() == ({"rounds_differently"} if room_at_first else set())
    assert room_at_first or job.outcome() == whole.outcome()
