"""Which rows are held out: copies stay together, and a series is split by time."""

from contextlib import suppress

import numpy as np
import pandas as pd
import pytest
from onnx import TensorProto

from onnxfit.data import dates
from onnxfit.errors import InvalidSpec
from onnxfit.planning.planner import make_plan
from tests import models
from tests.data.images import pictures

MODEL = models.mlp((3, 1))
RATE = {"optimizer": {"learning_rate": 0.01}}


def plan_of(bench, data, model=MODEL, **spec):
    if isinstance(data, pd.DataFrame):
        data = data.to_csv(index=False).encode()
    return make_plan(bench.check(model, data, **spec).spec, bench.files, bench.scratch())


def splits_of(plan):
    return plan.folds or [(plan.train.rows, plan.validation.rows)]


def table(rows=300):
    data = models.regression(rows, features=3)
    return pd.DataFrame(data["X"], columns=list("abc")).assign(target=data["target"])


@pytest.mark.parametrize(
    ("rows", "spec", "chosen"),
    [
        (3, {}, {"folds": 3}),
        (300, {}, {"folds": 4}),
        (300, {"epochs": 100_000}, {"fraction": 0.2}),
        (300, {"early_stopping": {}}, {"fraction": 0.2}),
        (300, RATE | {"validation": {}}, {"fraction": 0.2}),
        (3000, {}, {"fraction": 0.2}),
        (40_000, {}, {"fraction": 0.05}),
    ],
)
def test_few_rows_get_folds_if_the_job_can_afford_them(bench, rows, spec, chosen):
    spec = {"optimizer": {"kind": "adam"}} | spec
    validation = bench.check(MODEL, models.regression(rows, features=3), **spec).spec.validation

    assert validation.model_dump(include={"folds", "fraction"}, exclude_none=True) == chosen


@pytest.mark.parametrize(("rows", "chosen"), [(3000, {"folds": 4}), (40_000, {"fraction": 0.05, "refit": True})])
def test_a_job_that_is_solved_fits_all_rows(bench, rows, chosen):
    validation = bench.check(MODEL, models.regression(rows, features=3)).spec.validation

    assert validation.model_dump(include={"folds", "fraction", "refit"}, exclude_defaults=True) == chosen


def test_a_single_row_is_trained_on_and_measured(bench):
    job = bench.train(MODEL, models.regression(1, features=3))

    assert (job.result.measured_on, "not_validated" in job.warnings) == ("train", True)


def test_folds_hold_each_row_out_once_and_share_out_the_classes(bench):
    data = models.classification(120, features=3)
    plan = plan_of(bench, data, models.mlp((3, 3)))

    assert sorted(np.concatenate([held for _, held in plan.folds])) == list(range(120))
    counts = np.array([np.bincount(data["target"][held]) for _, held in plan.folds])
    assert np.ptp(counts, axis=0).max() <= 1


@pytest.mark.parametrize("spec", [{}, RATE | {"validation": {"fraction": 0.3}}])
@pytest.mark.parametrize("side_by_side", [False, True])
def test_copies_of_a_row_stay_on_one_side(bench, spec, side_by_side):
    source = np.repeat(np.arange(60), 5) if side_by_side else np.tile(np.arange(60), 5)
    rows = table(60).iloc[source].assign(target=np.arange(300) % 7)

    plan = plan_of(bench, rows, **spec)

    assert not plan.spec.validation.by_time
    for kept, held in splits_of(plan):
        assert not set(source[kept]) & set(source[held])


def test_copies_stay_on_one_side_where_a_single_measurement_tells_the_rows_apart(bench):
    source = np.random.default_rng(0).permutation(120) % 12
    rows = table(12).assign(b=1.0, c=np.arange(12) < 1).iloc[source]

    for kept, held in splits_of(plan_of(bench, rows)):
        assert not set(source[kept]) & set(source[held])


@pytest.mark.parametrize(
    ("pattern", "are_copies"), [("kind {}", False), ("A whole sentence, with the number {}.", True)]
)
def test_equal_sentences_are_copies_but_equal_categories_are_not(bench, pattern, are_copies):
    texts = [pattern.format(at) for at in range(12)]
    nodes = [
        models.node("LabelEncoder", ["X"], ["code"], domain="ai.onnx.ml", keys_strings=texts, values_floats=[1.0] * 12),
        models.node("MatMul", ["code", "W"], ["output"]),
    ]
    inputs, stored = [models.value("X", ["N", 1], TensorProto.STRING)], {"W": models.random(0, 1, 2)}
    model = models.model_of(nodes, inputs, {"output": ["N", 2]}, stored, domains={"ai.onnx.ml": 2})
    source = np.random.default_rng(0).permutation(120) % 12

    plan = plan_of(bench, {"X": np.array(texts)[source], "target": models.random(1, 120, 2)}, model)

    assert all(set(source[kept]).isdisjoint(source[held]) for kept, held in splits_of(plan)) == are_copies


@pytest.mark.parametrize(("name", "by_time"), [("order_date", True), ("orderDate", True), ("update", False)])
def test_a_column_of_numbers_is_a_date_by_its_name(bench, name, by_time):
    rows = table().assign(**{name: 20260000 + np.random.default_rng(0).permutation(300)})

    assert plan_of(bench, rows, ignore=[name]).spec.validation.by_time == by_time


def test_old_rows_that_copy_new_ones_are_not_replayed(bench):
    history = table(300)
    old = bench.dataset_id(history.to_csv(index=False).encode())

    plan = plan_of(bench, history[200:], preserve={"dataset_id": old})

    used = np.concatenate([plan.train.rows[plan.train.rows >= 100], plan.preserved.rows])
    assert sorted(used - 100) == list(range(200))
    with pytest.raises(InvalidSpec, match="no copies of them"):
        plan_of(bench, history, preserve={"dataset_id": old})


def test_copies_of_an_image_stay_on_one_side(bench):
    files = {
        f"{'ab'[at % 2]}/{at:02}-{copy}.png": pictures.saved(pictures.noise(at))
        for at in range(12)
        for copy in range(3)
    }

    plan = plan_of(bench, pictures.zipped(files), pictures.classifier(), preprocess=pictures.UNIT)

    for kept, held in splits_of(plan):
        assert not set(kept // 3) & set(held // 3)


def test_rows_that_repeat_because_the_inputs_have_few_values_are_split_freely(bench):
    x = np.random.default_rng(0).integers(2, size=(400, 3)).astype(np.float32)

    plan = plan_of(bench, {"X": x, "target": x.sum(1) + models.random(1, 400)})

    for kept, _ in splits_of(plan):
        assert len(np.unique(x[kept], axis=0)) == 8


@pytest.mark.parametrize(
    "form", ["%Y-%m-%d", "%Y-%m-%dT%H:%M:%S", "%-m/%-d/%y", "%d.%m.%Y", "%d/%m/%Y %H:%M", "%d-%b-%Y"]
)
def test_a_table_with_dates_is_split_by_them_and_they_feed_no_input(bench, form):
    days = np.random.default_rng(0).permutation(300)
    rows = table().assign(sold=(pd.Timestamp("2025-11-01") + pd.to_timedelta(days, "D")).strftime(form))

    plan = plan_of(bench, rows)

    assert (plan.spec.validation.order_by, plan.spec.inputs) == ("sold", {"X": ["a", "b", "c"]})
    assert len(plan.train.rows) == 300  # the latest rows are learned too
    assert max(days[held].max() for _, held in plan.folds) == 299
    for kept, held in plan.folds:
        assert days[kept].max() < days[held].min()


@pytest.mark.parametrize("form", ["%A, %-d %B %Y", "%Y%m%d", "%d%m%Y", "%b %-d, %Y %-I:%M %p", "%G-W%V"])
def test_order_by_takes_dates_as_people_write_them_around_dropped_rows(bench, form):
    weeks = np.random.default_rng(0).permutation(100)
    rows = table(100).assign(sold=(pd.Timestamp("2025-11-03") + pd.to_timedelta(7 * weeks, "D")).strftime(form))
    rows.loc[weeks < 20, "a"] = None

    plan = plan_of(bench, rows, missing="drop", validation={"fraction": 0.25, "order_by": "sold"}, **RATE)

    assert sorted(weeks[weeks >= 20][plan.validation.rows]) == list(range(80, 100))


def test_days_that_are_written_as_numbers_give_the_automatic_order(bench):
    days = pd.Timestamp("2025-11-03") + pd.to_timedelta(np.random.default_rng(0).permutation(300), "D")

    plan = plan_of(bench, table().assign(sold=days.strftime("%Y%m%d")), ignore=["sold"])

    assert plan.spec.validation.order_by == "sold"


def test_the_time_split_can_be_turned_off_and_a_given_rate_has_none(bench):
    rows = table().assign(date=pd.date_range("2025-01-01", periods=300).astype(str))

    for spec in ({"validation": {"by_time": False}}, RATE | {"validation": {"fraction": 0.2}}):
        assert not plan_of(bench, rows, **spec).spec.validation.by_time


@pytest.mark.parametrize(
    ("texts", "order"),
    [
        (["2026-03-01", "2026-03-01T00:30+02:00", "2025-12", "2026-01-05"], [2, 3, 1, 0]),
        (["1/2/2026", "9/1/2025", "12/31/2025"], [1, 2, 0]),
        (["03/01/2026", "01/02/2026", "02/01/2026", "04/01/2026"], [2, 0, 3, 1]),  # four days, not four months
        (["Mar 2026", "", "Jan 2026"], [1, 2, 0]),
    ],
)
def test_dates_are_ordered_by_time_and_not_by_letters(texts, order):
    assert np.argsort(dates.moments(np.array(texts))).tolist() == order


@pytest.mark.parametrize("texts", [["1.2.10", "1.3.11"], ["2026"], ["A-1"], ["2026-13-01"], ["1/2/2026", "soon"], [""]])
def test_other_text_is_no_date(texts):
    with pytest.raises(dates.NoDates):
        dates.moments(np.array(texts))


def test_reading_dates_never_fails_whatever_the_text():
    random = np.random.default_rng(0)
    for _ in range(2000):
        letters = random.choice(list("0123456789" * 3 + "-/.:T +Z%ä\n"), random.integers(1, 24))
        with suppress(dates.NoDates):
            assert np.isfinite(dates.moments(np.array([random.choice(["", "2026-", "1/2/"]) + "".join(letters)]))).all()


def test_order_by_names_the_cell_that_is_no_date(bench):
    rows = table(4).assign(day=["2026-01-01", "2026-01-02", "soon", "2026-01-04"])

    with pytest.raises(InvalidSpec, match="'day' holds 'soon'"):
        plan_of(bench, rows, validation={"fraction": 0.5, "order_by": "day"})


def windows():
    found = np.lib.stride_tricks.sliding_window_view(models.random(0, 304, scale=1), 4)
    return {"X": found[:, :3].copy(), "target": found[:, 3].copy()}


def readings():
    x = models.random(0, 300, 3).cumsum(axis=0)
    return {"X": x, "target": x.sum(axis=1)}


@pytest.mark.parametrize("data", [windows(), readings()], ids=["windows", "readings"])
def test_a_series_without_dates_is_split_in_its_own_order(bench, data):
    plan = plan_of(bench, data)

    assert (plan.spec.validation.by_time, plan.spec.validation.order_by) == (True, None)
    for kept, held in plan.folds:
        assert kept.max() < held.min()


def test_a_table_that_is_sorted_by_class_is_no_series(bench):
    labels = np.repeat(np.arange(3), 100)
    data = {"X": models.random(0, 300, 3) + 5 * np.float32(labels[:, None]), "target": labels}

    assert not plan_of(bench, data, models.mlp((3, 3))).spec.validation.by_time
