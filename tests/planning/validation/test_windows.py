"""The latest windows of each series are held out, and training has none of their targets."""

import numpy as np
import pandas as pd
import pytest

from onnxfit.data.windows.columns import windows_in
from onnxfit.errors import InvalidSpec
from onnxfit.planning.validation.windows import units_of_evidence
from onnxfit.training.trials.trial import trial_splits
from tests.series import BY_SHOP, linear, planned_job, sales

SPEC = {"target": "sales", "window": BY_SHOP}


def numbered(random):
    """Series of all lengths, with gaps. The target is 1000 times the series' number, plus the time."""
    parts = [pd.DataFrame({"shop": shop, "day": range(random.integers(5, 150))}) for shop in range(5)]
    table = pd.concat([*parts, pd.DataFrame({"shop": 5, "day": range(200)})]).sample(frac=0.98, random_state=0)
    return table.assign(sales=1000.0 * table.shop + table.day)


def targets_of(examples):
    return np.concatenate(list(examples.targets(examples.terms[0]))).reshape(-1)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("validation", ["auto", {"fraction": 0.3}, {"folds": 4}, {"fraction": 0.2, "refit": True}])
def test_held_out_targets_come_after_all_that_train(bench, seed, validation):
    random = np.random.default_rng(seed)
    horizon, stride = int(random.integers(1, 9)), int(random.integers(1, 4))
    window = BY_SHOP | {"stride": stride}

    plan = planned_job(
        bench, linear({"x": [4]}, [horizon]), numbered(random), target="sales", window=window, validation=validation
    )

    for train, held in trial_splits(plan):
        seen, unseen = targets_of(train), targets_of(held)
        assert 5 in unseen // 1000
        for shop in set(unseen // 1000):
            assert seen[seen // 1000 == shop].max() < unseen[unseen // 1000 == shop].min()
    assert len(np.unique(plan.measured.rows)) == len(plan.measured.rows)
    assert plan.measured.rows.max() == plan.train.dataset.rows - 1


def test_a_fraction_is_of_each_series_and_only_the_overlap_is_lost(bench):
    table = pd.concat([sales(106, "a"), sales(56, "b")])

    plan = planned_job(bench, linear({"x": [4]}, [3]), table, validation={"fraction": 0.2}, **SPEC)

    assert plan.validation.rows.tolist() == [*range(80, 100), *range(140, 150)]
    assert plan.train.rows.tolist() == [*range(78), *range(100, 138)]


def test_trials_of_a_job_with_no_validation_do_not_train_on_the_latest_windows(bench):
    plan = planned_job(bench, linear({"x": [4]}, [3]), sales(106, "a"), validation=None, **SPEC)

    ((train, _),) = trial_splits(plan)

    assert len(plan.train.rows) == 100
    assert train.rows.tolist() == list(range(78))


@pytest.mark.parametrize("group", ["shop", "month"])
def test_groups_share_no_target(bench, group):
    table = numbered(np.random.default_rng(0))
    table["month"] = table.day // 30

    plan = planned_job(bench, linear({"x": [4]}, [5]), table, validation={"group_by": group, "fraction": 0.3}, **SPEC)

    assert set(targets_of(plan.train)).isdisjoint(targets_of(plan.validation))


def test_series_of_one_window_each_are_held_out_whole(bench):
    plan = planned_job(bench, linear({"x": [4]}, [3]), sales(7, "abcdefghij"), validation={"fraction": 0.2}, **SPEC)

    assert (plan.train.rows.tolist(), plan.validation.rows.tolist()) == (list(range(8)), [8, 9])


@pytest.mark.parametrize(
    ("days", "validation", "message"),
    [(8, {"fraction": 0.2}, "2 windows, too few"), (60, {"by_time": False}, "Windows overlap")],
)
def test_splits_that_would_share_targets_are_refused(bench, days, validation, message):
    with pytest.raises(InvalidSpec, match=message):
        planned_job(bench, linear({"x": [4]}, [3]), sales(days, "a"), validation=validation, **SPEC)


def test_overlapping_windows_are_one_unit_of_evidence(bench):
    plan = planned_job(bench, linear({"x": [7]}, [3]), sales(409, "ab"), validation={"fraction": 0.25}, **SPEC)

    units = units_of_evidence(windows_in(plan.train.dataset), plan.validation.rows)

    assert np.unique(units, return_counts=True)[1].tolist() == [10] * 20
