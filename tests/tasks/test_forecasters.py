"""Jobs and evaluations on a long table, against the same on windows made by hand."""

import json

import numpy as np
import pytest

from onnxfit.errors import InvalidSpec
from onnxfit.planning.inputs.windows import ordering
from onnxfit.planning.planner import make_plan
from onnxfit.training.solving import rows as solver_rows
from tests.jobs import Job, predict
from tests.models import initializers
from tests.series import BY_SHOP, by_hand, csv, evaluated, linear, lstm, sales

TABLE = sales(120)
WINDOWS = by_hand(TABLE, ["price", "sales", "size"], 8)
BY_HAND = {"past": WINDOWS[:, :6], "target": WINDOWS[:, 6:, 1]}
SPEC = {"target": "sales", "window": BY_SHOP}
STEPS = {"epochs": 3, "optimizer": {"learning_rate": 0.02}, "compile": "off"}


def error(model, rows=slice(None)):
    return np.mean((predict(model, BY_HAND) - BY_HAND["target"])[rows] ** 2)


def test_an_evaluation_gives_the_error_of_repeating_the_last_value(bench):
    model = linear({"past": [6, 3]}, [2, 2])
    targets = WINDOWS[:, :, [1, 0]]

    evaluation = evaluated(bench, model, TABLE, window=BY_SHOP, target=["sales", "price"])

    outputs, misses = predict(model, BY_HAND), targets[:, 6:] - targets[:, 5:6]
    assert evaluation.rows == len(WINDOWS)
    assert evaluation.scores.loss == pytest.approx(np.mean((outputs - targets[:, 6:]) ** 2), rel=1e-5)
    assert evaluation.last_value.loss == pytest.approx(np.mean(misses**2), rel=1e-5)
    assert evaluation.last_value["mae"] == pytest.approx(np.abs(misses).mean(), rel=1e-5)
    assert [(each.series, each.target) for each in evaluation.forecasts] == [
        (s, t) for s in "ab" for t in ("sales", "price")
    ]
    shown, shop = evaluation.forecasts[1], TABLE[TABLE.shop == "a"][6:]
    assert (shown.times, shown.true) == (shop.day.tolist(), pytest.approx(shop.price.tolist()))
    assert shown.predicted == pytest.approx(outputs[:113:2, :, 1].reshape(-1), rel=1e-4)


@pytest.mark.parametrize("more", [{}, {"compile": "on"}, {"freeze": ["W", "R", "B"]}])
def test_a_job_equals_that_on_windows_made_by_hand(bench, more):
    model = lstm(6, 3, 2)

    ours = bench.train(model, csv(TABLE), validation=None, **SPEC | STEPS | more)
    theirs = bench.train(model, BY_HAND, validation=None, **STEPS | more)

    np.testing.assert_equal(initializers(ours.model), initializers(theirs.model))
    assert error(ours.model) < error(model)


def test_a_job_is_measured_on_the_latest_windows_and_resumes(bench):
    model, spec = lstm(6, 3, 2), SPEC | STEPS | {"validation": {"fraction": 0.2}}

    job = bench.train(model, csv(TABLE), **spec)
    stopped = bench.train(model, csv(TABLE), stop_at=5, **spec)
    assert stopped.result is None
    stopped.stop_at = None

    latest = np.arange(len(WINDOWS)) % 113 >= 90
    assert job.result.after.loss == pytest.approx(error(job.model, latest), rel=1e-4)
    assert job.result.last_value.loss == pytest.approx(np.mean((WINDOWS[:, 6:, 1] - WINDOWS[:, 5:6, 1])[latest] ** 2))
    np.testing.assert_equal(initializers(bench.attempt(stopped).model), initializers(job.model))


def test_a_validation_dataset_is_cut_alike(bench):
    model, other = lstm(6, 3, 2), bench.dataset_id(csv(TABLE[TABLE.shop == "c"]))

    job = bench.train(model, csv(TABLE[TABLE.shop != "c"]), validation={"dataset_id": other}, **SPEC | STEPS)

    assert job.result.after.loss == pytest.approx(error(job.model, slice(226, None)), rel=1e-4)


def test_the_file_records_its_window_for_the_next_job(bench):
    job = bench.train(linear({"past": [6, 2], "future": [2, 1]}, [2]), csv(TABLE), **SPEC)

    record = json.loads({each.key: each.value for each in job.model.metadata_props}["onnxfit.window"])
    assert record["inputs"] == {"past": ["price", "sales"], "future": "price"}
    unused = {"newest_first": None, "by_column": None}
    assert record["window"] == BY_SHOP | unused | {
        "length": 6,
        "horizon": 2,
        "stride": 1,
        "max_gap": 0,
        "future": ["future"],
    }
    assert make_plan(job.spec, bench.files, bench.scratch()).spec == job.spec
    again = evaluated(bench, job.model, TABLE[TABLE.columns[::-1]].assign(other=1))
    assert (again.spec.window, again.spec.inputs) == (job.spec.window, job.spec.inputs)
    assert again.scores.loss < 0.02 < again.last_value.loss


def test_with_folds_the_forecasts_shown_are_those_of_the_latest_fold(bench):
    model = linear({"past": [6, 3]}, [2])
    spec = SPEC | {"optimizer": {"kind": "lbfgs", "pull": 0.0}}

    folds = bench.train(model, csv(TABLE), validation={"folds": 2}, **spec)
    held_out = bench.train(model, csv(TABLE), validation={"fraction": 0.2}, **spec)

    assert folds.result.forecasts[0].predicted == pytest.approx(held_out.result.forecasts[0].predicted, abs=2e-3)


def test_the_solver_keeps_no_copy_of_many_windows(bench, monkeypatch):
    model, spec = linear({"past": [6, 3]}, [2]), SPEC | {"optimizer": {"kind": "lbfgs", "pull": 0.0}}
    kept = bench.train(model, csv(TABLE), **spec)
    monkeypatch.setattr(solver_rows, "_MOST_BYTES_IN_MEMORY", 2**13)
    monkeypatch.delattr(solver_rows.FeatureReader, "_room_for")

    recomputed = bench.train(model, csv(TABLE), **spec)

    assert error(recomputed.model) == pytest.approx(error(kept.model), rel=1e-3)
    assert error(kept.model) < 0.1


def test_a_model_behind_the_last_value_is_warned_of(bench):
    job = bench.train(lstm(6, 3, 2), csv(TABLE.assign(sales=TABLE.index * 1.0)), **SPEC | STEPS)

    assert "no_better_than_last_value" in job.warnings


def test_a_long_table_is_sorted_only_at_submission(bench, monkeypatch):
    monkeypatch.setattr(ordering, "_ROWS_WORTH_KEEPING", 100)
    checked = bench.check(lstm(6, 3, 2), csv(TABLE), validation=None, **SPEC | STEPS)
    monkeypatch.delattr(ordering, "find_runs")

    job = bench.attempt(Job(checked.spec, {}, prepared=checked.prepared))

    assert job.result.after.loss == pytest.approx(error(job.model), rel=1e-4)


def test_a_job_does_not_resume_another_with_its_columns_in_another_order(bench):
    model = lstm(6, 3, 2)
    earlier = bench.job_id(bench.train(model, csv(TABLE), **SPEC | STEPS))

    with pytest.raises(InvalidSpec, match="fed 'past' with 'price', 'sales', 'size'"):
        bench.check(model, csv(TABLE[TABLE.columns[::-1]]), resume_from=earlier, **SPEC | STEPS)


def test_a_window_weighs_as_much_as_its_first_target(bench):
    model, table = lstm(6, 3, 2), TABLE.assign(weight=TABLE.index % 3)

    evaluation = evaluated(bench, model, table, sample_weight="weight", **SPEC)

    errors = ((predict(model, BY_HAND) - BY_HAND["target"]) ** 2).mean(axis=1)
    weights = by_hand(table, ["weight"], 8)[:, 6, 0]
    assert evaluation.scores.loss == pytest.approx(np.average(errors, weights=weights), rel=1e-5)


@pytest.mark.slow
@pytest.mark.usefixtures("forking")
def test_replicas_share_the_windows(bench):
    alone, shared = (bench.train(lstm(6, 3, 2), csv(TABLE), replicas=count, **SPEC | STEPS) for count in (1, 2))

    assert error(shared.model) == pytest.approx(error(alone.model), rel=1e-3)
