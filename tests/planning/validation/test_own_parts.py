"""Jobs and evaluations on a dataset that has its own training, validation and test parts."""

import pytest

from onnxfit.cli.specs import without_training
from onnxfit.data.columns import open_dataset
from onnxfit.errors import InvalidSpec
from onnxfit.planning.planner import make_plan
from onnxfit.schemas.tasks import Evaluate
from onnxfit.spec import EvaluationSpec
from tests.data.images.pictures import UNIT, classifier, tinted, zipped
from tests.jobs import Job

RATE = {"optimizer": {"learning_rate": 0.01}, "epochs": 2}
SPEC = {"preprocess": UNIT, "classes": ["blue", "red"]}
FILES = list(tinted(60).items())


def in_parts(files=FILES[:36], **rows):
    parts = [part for part, count in (rows or {"test": 6, "train": 20, "val": 10}).items() for _ in range(count)]
    return zipped({f"{part}/{name}": content for part, (name, content) in zip(parts, files, strict=True)})


def plan_of(bench, data, **spec):
    return make_plan(bench.check(classifier(), data, **SPEC, **spec).spec, bench.files, bench.scratch())


def parts_of(bench, dataset_id, rows):
    dataset = open_dataset(bench.files[dataset_id])
    return sorted(dataset.part_of(row) for row in rows)


@pytest.mark.parametrize("spec", [{}, RATE, RATE | {"validation": {}}, RATE | {"early_stopping": {}}])
def test_a_job_trains_on_train_and_validates_on_validation_unasked(bench, spec):
    plan = plan_of(bench, in_parts(), **spec)

    assert parts_of(bench, plan.spec.dataset_id, plan.train.rows) == ["train"] * 20
    assert parts_of(bench, plan.spec.dataset_id, plan.validation.rows) == ["validation"] * 10
    assert (plan.spec.part, plan.spec.validation.part) == ("train", "validation")


@pytest.mark.parametrize("validation", [None, {"fraction": 0.3}, {"folds": 2}, {"fraction": 0.3, "refit": True}])
def test_any_other_validation_comes_out_of_the_training_part(bench, validation):
    job = bench.train(classifier(), in_parts(), validation=validation, keep_best=True, **SPEC, **RATE)
    plan = make_plan(job.spec, bench.files, bench.scratch())

    used = {*plan.train.rows, *plan.measured.rows, *(row for fold in plan.folds for rows in fold for row in rows)}
    assert parts_of(bench, job.spec.dataset_id, used) == ["train"] * 20


@pytest.mark.parametrize("spec", [{}, RATE])
def test_with_only_a_test_part_validation_comes_out_of_train(bench, spec):
    plan = plan_of(bench, in_parts(test=12, train=24), **spec)

    assert plan.measured_on != "train"
    assert parts_of(bench, plan.spec.dataset_id, {*plan.train.rows, *plan.measured.rows}) == ["train"] * 24


@pytest.mark.parametrize("spec", [SPEC | RATE, {"preprocess": UNIT, "head": {}, "epochs": 2}])
def test_the_test_part_has_no_say_in_the_result_and_the_resolved_spec_repeats_it(bench, spec):
    first = bench.train(classifier(), in_parts(), **spec)
    other = bench.train(classifier(), in_parts(FILES[50:56] + FILES[6:36]), **spec)
    again = bench.attempt(Job(first.spec, {}))

    assert first.result.measured_on == "validation"
    assert first.model.graph == other.model.graph == again.model.graph
    assert "not_validated" not in first.warnings


def test_a_job_may_train_on_the_validation_part_too_but_never_on_the_test_part(bench):
    plan = plan_of(bench, in_parts(), part=["train", "validation"], validation={"part": "test"}, **RATE)
    assert (len(plan.train.rows), len(plan.validation.rows)) == (30, 6)

    for spec in ({"part": "test"}, {"part": ["train", "test"]}, {"validation": {"part": "train"}}):
        with pytest.raises(InvalidSpec, match="trains on") as refusal:
            plan_of(bench, in_parts(), **spec)
        assert refusal.value.code == "unknown_part"


@pytest.mark.parametrize(
    ("rows", "part"), [({"test": 4, "train": 12, "val": 8}, "validation"), ({"test": 8, "train": 16}, "test")]
)
def test_another_dataset_validates_with_its_held_out_part(bench, rows, part):
    other = bench.dataset_id(in_parts(FILES[36:], **rows))
    plan = plan_of(bench, in_parts(), validation={"dataset_id": other}, **RATE)

    assert parts_of(bench, plan.spec.dataset_id, plan.train.rows) == ["train"] * 20
    assert parts_of(bench, other, plan.validation.rows) == [part] * 8
    assert plan.spec.validation.part == part


def test_old_rows_are_replayed_from_their_training_part_and_never_bring_the_test_part_back(bench):
    # The old training part has the new test images.
    old = bench.dataset_id(in_parts(FILES[36:46] + FILES[:6] + FILES[46:], test=10, train=20))
    plan = plan_of(bench, in_parts(), preserve={"dataset_id": old}, **RATE)

    rows = {*plan.train.rows.tolist(), *plan.preserved.rows.tolist()}
    assert parts_of(bench, plan.spec.dataset_id, [row for row in rows if row < 36]) == ["train"] * 20
    names = {open_dataset(bench.files[old]).file_name_of(row - 36) for row in rows if row >= 36}
    assert names == {f"train/{name}" for name, _ in FILES[46:]}


def test_parts_stay_with_their_rows_when_rows_with_gaps_are_dropped(bench):
    lines = [
        f"{name},{'' if row % 5 == 0 else name.split('/')[0]},{('test', 'train', 'val')[row % 3]}"
        for row, (name, _) in enumerate(FILES[:30])
    ]
    data = zipped(dict(FILES[:30]) | {"all.csv": "\n".join(["image,label,split", *lines])})
    plan = plan_of(bench, data, missing="drop", **RATE)

    for examples, part in ((plan.train, "train"), (plan.validation, "val")):
        assert examples.dataset.columns["split"][examples.rows].tolist() == [part] * 8


@pytest.mark.parametrize(
    ("rows", "given", "part", "count"),
    [
        ({}, None, "test", 6),
        ({"train": 26, "val": 10}, None, "validation", 10),
        ({"test": 36}, None, None, 36),
        ({}, "train", "train", 20),
        ({}, ["validation", "test"], ["validation", "test"], 16),
    ],
)
def test_an_evaluation_measures_the_most_held_out_part(bench, rows, given, part, count):
    ids = {"model_id": bench.model_id(classifier()), "dataset_id": bench.dataset_id(in_parts(**rows))}
    evaluation = Evaluate(EvaluationSpec(**ids, **SPEC, part=given), bench.files, bench.scratch()).run()

    assert (evaluation.spec.part, evaluation.rows) == (part, count)


def test_the_command_line_does_not_evaluate_on_the_part_that_a_jobs_spec_trains_on():
    assert "part" not in without_training({"part": "train", "epochs": 3})
    assert without_training({"part": "train"})["part"] == "train"


def test_a_job_goes_on_from_another_with_the_same_parts(bench):
    first = bench.train(classifier(), in_parts(), **SPEC, epochs=2)
    plan = plan_of(bench, in_parts(), resume_from=bench.job_id(first), epochs=3)
    assert (len(plan.train.rows), plan.spec.validation.part) == (20, "validation")


def test_a_part_that_the_dataset_lacks_is_refused(bench):
    with pytest.raises(InvalidSpec, match="has the parts 'train', 'test'"):
        plan_of(bench, in_parts(test=12, train=24), validation={"part": "validation"})
