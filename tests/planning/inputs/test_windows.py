"""A long table feeds each form of forecaster the windows that one would make by hand."""

import numpy as np
import pandas as pd
import pytest

from onnxfit.errors import InvalidSpec
from tests.jobs import predict
from tests.models import model_of, node, random
from tests.series import BY_SHOP, by_hand, csv, evaluated, linear, lstm, planned, sales, with_each_steps_output

TABLE = sales()
ALL = ["price", "sales", "size"]
SPEC = {"target": "sales", "window": BY_SHOP}


def batch_of(plan):
    return plan.examples.batch(plan.examples.take(plan.examples.rows))


def convolution(length, features):
    nodes = [node("Conv", ["past", "K"], ["c"]), node("GlobalAveragePool", ["c"], ["p"]), node("Flatten", ["p"], ["y"])]
    return model_of(nodes, {"past": ["N", features, length]}, {"y": ["N", "steps"]}, {"K": random(0, 2, features, 2)})


def steps_first(values):
    return values


def features_first(values):
    return values.swapaxes(1, 2)


@pytest.mark.parametrize(
    ("model", "more", "columns", "length", "layout"),
    [
        (linear({"past": [6, 3]}, [2]), {}, ALL, 6, steps_first),
        (linear({"past": [3, 6]}, [2]), {}, ALL, 6, features_first),
        (linear({"past": [6, 3]}, [2, 1], batch=1), {}, ALL, 6, steps_first),
        (linear({"past": [6, 3]}, [2], batch=4), {}, ALL, 6, steps_first),
        (linear({"past": [6, 3, 1]}, [2]), {}, ALL, 6, steps_first),
        (linear({"past": [6, 1]}, [2]), {}, ["sales"], 6, steps_first),
        (linear({"past": [1, 6]}, [2]), {}, ["sales"], 6, steps_first),
        (linear({"past": [6]}, [2]), {}, ["sales"], 6, steps_first),
        (linear({"past": [18]}, [2]), {"window": BY_SHOP | {"length": 6}}, ALL, 6, steps_first),
        (linear({"past": [12]}, [2]), {"inputs": {"past": ["size", "sales"]}}, ["size", "sales"], 6, steps_first),
        (linear({"past": [6, 2]}, [2]), {}, ["price", "sales"], 6, steps_first),
        (linear({"past": [6, 2]}, [2]), {"ignore": ["price"]}, ["sales", "size"], 6, steps_first),
        (linear({"past": [6, 2]}, [2]), {"ignore": ["sales"]}, ["price", "size"], 6, steps_first),
        (linear({"price": [6, 3]}, [2]), {}, ALL, 6, steps_first),
        (lstm(3, 3, 2), {}, ALL, 3, steps_first),
        (lstm(6, 3, 2, time_first=True), {}, ALL, 6, steps_first),
        (lstm("T", 3, 2), {"window": BY_SHOP | {"length": 5}}, ALL, 5, steps_first),
        (convolution(3, 3), {}, ALL, 3, features_first),
        (convolution("T", 3), {"window": BY_SHOP | {"length": 5}}, ALL, 5, features_first),
    ],
)
def test_each_layout_gets_the_windows_made_by_hand(bench, model, more, columns, length, layout):
    plan = planned(bench, model, TABLE, **SPEC | more)

    batch = batch_of(plan)
    (given,) = batch.inputs.values()
    past = layout(by_hand(TABLE, columns, length + 2)[:, :length])
    np.testing.assert_array_equal(given.reshape(past.shape), past)
    np.testing.assert_array_equal(batch.targets[0], by_hand(TABLE, ["sales"], length + 2)[:, length:, 0])
    assert (plan.spec.window.length, plan.spec.window.horizon) == (length, 2)


@pytest.mark.parametrize(("output", "layout"), [([4, 2], steps_first), ([8], steps_first), ([2, 4], features_first)])
def test_several_targets_follow_the_output(bench, output, layout):
    plan = planned(bench, linear({"past": [6, 3]}, output), TABLE, window=BY_SHOP, target=["sales", "price"])

    wanted = layout(by_hand(TABLE, ["sales", "price"], 10)[:, 6:])
    np.testing.assert_array_equal(batch_of(plan).targets[0].reshape(wanted.shape), wanted)


def test_a_model_that_forecasts_every_column_needs_no_target(bench):
    plan = planned(bench, linear({"past": [6, 3]}, [4, 3]), TABLE, window=BY_SHOP)

    np.testing.assert_array_equal(batch_of(plan).targets[0], by_hand(TABLE, ALL, 10)[:, 6:])


def test_a_model_that_forecasts_every_column_takes_them_in_the_order_of_the_targets(bench):
    plan = planned(bench, linear({"past": [6, 3]}, [4, 3]), TABLE, window=BY_SHOP, target=ALL[::-1])

    np.testing.assert_array_equal(batch_of(plan).inputs["past"], by_hand(TABLE, ALL[::-1], 10)[:, :6])


@pytest.mark.parametrize(
    ("length", "width", "more", "given", "horizon"),
    [
        (6, 1, {}, None, 1),
        ("T", 1, {}, None, 1),
        ("T", 1, {"state": True}, None, 1),
        (6, 1, {"state": True}, None, 1),
        (6, 1, {"batch": 1}, 2, 2),
        ("T", 1, {"state": True}, 2, 2),
        (6, 1, {}, 6, 6),
        (6, 4, {}, None, 4),
        ("T", 4, {"state": True}, None, 4),
    ],
)
def test_an_output_for_each_step_has_its_forecast_at_the_end(bench, length, width, more, given, horizon):
    model = with_each_steps_output(length, width, **more)
    spec = {"target": "sales", "window": BY_SHOP | {"length": 6, "horizon": given}}
    windows = by_hand(TABLE, ALL, 6 + horizon)

    def error(model):
        start = np.zeros((1, 1, 5), np.float32)
        forecasts = [predict(model, {"past": each[None, :6], "h": start}).ravel()[-horizon:] for each in windows]
        return np.mean((forecasts - windows[:, 6:, 1]) ** 2)

    job = bench.train(model, csv(TABLE), optimizer={"kind": "adam", "learning_rate": 0.02}, epochs=2, **spec)

    assert job.spec.window.horizon == horizon
    assert job.result.after.loss == pytest.approx(error(job.model), rel=1e-4)
    assert job.result.after.loss < job.result.before.loss


@pytest.mark.parametrize(("digits", "step"), [("%Y%m%d%H", "h"), ("%Y%m%d%H%M", "15min"), ("%Y%m%d%H%M%S", "20s")])
def test_times_written_as_one_number_have_only_their_real_gaps(bench, digits, step):
    times = pd.date_range("2024-12-31 23:00", periods=100, freq=step).strftime(digits).astype("int64")
    table = pd.DataFrame({"time": times, "y": random(0, 100)}).drop(30)

    plan = planned(bench, linear({"past": [6]}, [1]), table, window={"order_by": "time"})

    assert len(plan.examples.rows) == (30 - 6) + (69 - 6)


def test_a_stride_starts_anew_in_each_series(bench):
    plan = planned(bench, linear({"past": [6, 3]}, [2]), TABLE, target="sales", window=BY_SHOP | {"stride": 5})

    np.testing.assert_array_equal(batch_of(plan).inputs["past"], by_hand(TABLE, ALL, 8, stride=5)[:, :6])


@pytest.mark.parametrize(
    ("names", "inputs"), [(("x_hist", "x_future", "x_static"), {}), (("x1", "x2", "x3"), {"x2": "price"})]
)
def test_further_inputs_take_the_known_future_and_static_columns(bench, names, inputs):
    model = linear(dict(zip(names, ([6, 2], [3, 1], [1]), strict=True)), [3])

    plan = planned(bench, model, TABLE, inputs=inputs, **SPEC)

    windows = by_hand(TABLE, ALL, 9)
    wanted = windows[:, :6, :2], windows[:, 6:, :1], windows[:, 5, 2:]
    np.testing.assert_equal(batch_of(plan).inputs, dict(zip(names, wanted, strict=True)))
    assert plan.spec.window.future == [names[1]]
    assert ("known_ahead" in [each.code for each in plan.warnings]) == (not inputs)


@pytest.mark.parametrize("name", ["x2", "decoder_input"])
def test_a_column_that_merely_fits_is_not_taken_for_known_ahead(bench, name):
    table = TABLE.assign(price=TABLE.sales * 2)

    with pytest.raises(InvalidSpec, match=f'If that is known ahead, give "inputs": {{"{name}": ."price".}}'):
        planned(bench, linear({"x": [6, 3], name: [3, 1]}, [3]), table, **SPEC)


def test_an_input_over_the_past_and_the_horizon_ends_with_the_horizon(bench):
    model = linear({"past_sales": [6], "price": [9], "past_observed_mask": [6]}, [3])

    inputs = batch_of(planned(bench, model, TABLE, **SPEC)).inputs

    windows = by_hand(TABLE, ALL, 9)
    np.testing.assert_equal(inputs, {"past_sales": windows[:, :6, 1], "price": windows[:, :, 0]})


@pytest.mark.parametrize(
    ("name", "more"),
    [
        ("future_sales", {}),
        ("future", {"inputs": {"future": "sales"}}),
        ("b", {"inputs": {"b": "sales"}, "window": BY_SHOP | {"future": ["b"]}}),
    ],
)
def test_the_future_of_the_target_is_never_an_input(bench, name, more):
    with pytest.raises(InvalidSpec, match="'sales' is what the model is to predict"):
        planned(bench, linear({"past": [6, 3], name: [3, 1]}, [3]), TABLE, **SPEC | more)


@pytest.mark.parametrize(("shift", "inputs"), [(-1, {"past": [6, 3]}), (2, {"past": [6, 3], "future": [3, 1]})])
def test_a_shifted_copy_of_the_target_does_not_give_it_away(bench, shift, inputs):
    table = TABLE.assign(price=TABLE.groupby("shop").sales.shift(shift)).dropna()

    with pytest.raises(InvalidSpec, match="'price' repeats the target 'sales' from another step"):
        planned(bench, linear(inputs, [3]), table, **SPEC)


def test_a_lag_of_the_target_is_a_column_of_the_past_like_any(bench):
    table = TABLE.assign(price=TABLE.groupby("shop").sales.shift(1)).dropna()

    assert planned(bench, linear({"past": [6, 3]}, [3]), table, **SPEC).spec.inputs == {"past": ALL}


def test_an_input_as_long_as_the_horizon_takes_the_past_of_a_target(bench):
    plan = planned(bench, linear({"a": [6, 3], "b": [3, 1]}, [3]), TABLE, inputs={"a": ALL, "b": "sales"}, **SPEC)

    np.testing.assert_array_equal(batch_of(plan).inputs["b"], by_hand(TABLE, ["sales"], 9)[:, 3:6])


def test_a_classifier_predicts_the_next_label(bench):
    table = TABLE.assign(label=np.where(TABLE.sales > 0, "up", "down"))

    plan = planned(bench, linear({"past": [6, 3]}, [2]), table, window=BY_SHOP, classes=["down", "up"])

    np.testing.assert_array_equal(batch_of(plan).targets[0], by_hand(TABLE, ["sales"], 7)[:, 6, 0] > 0)


def test_a_missing_cell_is_refused_or_makes_a_gap(bench):
    table = sales(shops="a")
    table.loc[20, "price"] = np.nan
    table.loc[40, "day"] = None
    model = linear({"past": [6, 3]}, [2])

    with pytest.raises(InvalidSpec, match="Column 'day', row 41: a value is missing"):
        planned(bench, model, csv(table, shuffled=False), **SPEC)
    plan = planned(bench, model, table, missing="drop", **SPEC)

    pieces = [by_hand(table[start:end], ALL, 8) for start, end in ((0, 20), (21, 40), (41, 60))]
    np.testing.assert_array_equal(batch_of(plan).inputs["past"], np.concatenate(pieces)[:, :6])


def test_dates_and_their_hours_are_found_and_a_row_number_is_left_out(bench):
    hours = pd.date_range("2011-01-01", periods=100, freq="h")
    table = pd.DataFrame({"instant": range(100), "date": hours.strftime("%-m/%-d/%y"), "hr": hours.hour})
    table = table.assign(y=random(0, 100)).drop(30)

    plan = planned(bench, linear({"past": [6, 2]}, [1]), table, window={})

    assert (plan.spec.window.order_by, plan.spec.inputs) == (["date", "hr"], {"past": ["hr", "y"]})
    assert len(plan.examples.rows) == (30 - 6) + (69 - 6)
    assert "a gap in time, as between '1/2/11 5' and '1/2/11 7'" in plan.warnings[0].detail


@pytest.mark.parametrize(
    ("model", "table", "spec", "message"),
    [
        (lstm(6, 3, 2), TABLE, {"window": None}, 'give "window": {"order_by": "day", "series": "shop"}'),
        (linear({"x": [24]}, [2]), TABLE, {"window": None}, 'give "window": {"order_by": "day", "series": "shop"}'),
        (
            lstm("T", 1, 1),
            TABLE[:60][["day", "price", "sales"]],
            {"window": None},
            'give "window": {"order_by": "day"}',
        ),
        (lstm(6, 1, 2), TABLE[["sales"]], {"window": None}, 'give "window": {}'),
        (lstm(6, 3, 2), TABLE, {"window": {"order_by": "day"}}, 'Give "window": {"order_by": "day", "series": "shop"}'),
        (lstm(6, 3, 2), pd.concat([TABLE, TABLE[70:71]]), {}, "same time in the series 'b', '11/01/2025' in 'day'"),
        (lstm(6, 3, 2), TABLE, {"window": {"order_by": "shop"}}, "`window.order_by` needs numbers, or dates"),
        (lstm(6, 3, 2), TABLE, {"window": {"order_by": "week"}}, "`window.order_by` names the column 'week'"),
        (lstm(6, 3, 2), TABLE, {"window": BY_SHOP | {"length": 7}}, "`window.length` is 7, but .* takes 6 steps"),
        (lstm(6, 3, 2), TABLE, {"window": BY_SHOP | {"horizon": 3}}, "`window.horizon` is 3 steps, but .* has 2"),
        (linear({"x": [6, 3]}, [4, 3]), TABLE, {}, "In `target`, list all columns that the model predicts"),
        (lstm(6, 3, 2), TABLE, {"window": BY_SHOP | {"future": ["x"]}}, "`window.future` names 'x'"),
        (lstm("T", 3, 2), TABLE, {}, "Say how many with `window.length`"),
        (lstm(6, 5, 2), TABLE, {}, "does not fit steps of the 3 columns 'price', 'sales', 'size'"),
        (lstm(70, 3, 2), TABLE, {}, "takes 72 steps in a row .* the longest unbroken series has 60"),
        (lstm(6, 3, 2), TABLE[TABLE.index % 5 > 0], {}, "33 gaps in time.*`window.max_gap`"),
        (lstm(6, 3, 2), TABLE.assign(price="low"), {"inputs": {"past": ALL}}, "Column 'price' holds text"),
        (lstm(6, 3, 2), TABLE.assign(sales=1e60), {}, "Column 'sales', row 1: 1e.60 does not fit"),
        (lstm(6, 3, 2), {"past": random(0, 9, 6, 3), "sales": random(1, 9, 2)}, {}, "rows are windows already"),
    ],
)
def test_refusals_name_the_cause_and_the_field(bench, model, table, spec, message):
    with pytest.raises(InvalidSpec, match=message):
        planned(bench, model, table, **SPEC | spec)


@pytest.mark.parametrize(("name", "state"), [("h", None), ("h", {"h": "h_out"}), ("h_in", None)])
def test_a_model_of_single_steps_carries_its_state_along_each_window(bench, name, state):
    nodes = [node("MatMul", ["x", "W"], ["new"]), node("Add", ["new", name], ["sum"]), node("Tanh", ["sum"], ["h_out"])]
    nodes.append(node("MatMul", ["h_out", "V"], ["y"]))
    weights = {"W": random(0, 3, 5), "V": random(1, 5, 2)}
    model = model_of(nodes, {"x": ["N", 3], name: ["N", 5]}, {"y": ["N", 2], "h_out": ["N", 5]}, weights)

    table = TABLE.rename(columns={"price": "h"})  # as a stock's daily high may be called

    evaluation = evaluated(bench, model, table, target="sales", window=BY_SHOP | {"length": 6}, state=state)

    with pytest.raises(InvalidSpec, match=r"Say how many with `window\.length`"):
        planned(bench, model, table, state=state, **SPEC)

    windows, hidden = by_hand(TABLE, ALL, 8), 0
    for step in range(6):
        hidden = np.tanh(windows[:, step] @ weights["W"] + hidden)
    assert evaluation.scores.loss == pytest.approx(np.mean((hidden @ weights["V"] - windows[:, 6:, 1]) ** 2), rel=1e-4)


def test_the_rows_of_a_long_table_do_not_pass_for_a_streaming_models_sequences(bench):
    with pytest.raises(InvalidSpec, match=r'give "window": \{"order_by": "day"\}'):
        planned(bench, with_each_steps_output("T", 1, state=True), TABLE[:60].assign(shop=1.5), target="sales")


@pytest.mark.parametrize("horizon", [1, 3])
def test_a_target_that_was_scaled_from_0_to_1_is_no_probability(bench, horizon):
    scaled = TABLE.assign(sales=(TABLE.sales - TABLE.sales.min()) / np.ptp(TABLE.sales))

    assert planned(bench, lstm(6, 3, horizon), scaled, **SPEC).spec.losses[0].kind == "mse"
