"""Honest drift and untrained models are never refused."""

import numpy as np
import pandas as pd
import pytest
from onnx import TensorProto
from sklearn.preprocessing import StandardScaler

from tests import models
from tests.jobs import predict
from tests.models import model_of, node, random, value
from tests.planning.mismatch.cases import assert_accepted, features, fitted, halves, standard, with_features


def times(rows, columns, factor):
    return rows.assign(**{name: rows[name] * factor for name in features(rows).columns[columns]})


def with_an_outlier(rows):
    rows = rows.copy()
    rows.iloc[-1, 2] *= 100
    return rows


DRIFTS = {
    "none": lambda rows: rows,
    "twenty rows": lambda rows: rows[:20],
    "gauges": lambda rows: times(rows, slice(0, None, 2), 1.25),
    "all doubled": lambda rows: times(rows, slice(None), 2),
    "one column in smaller units": lambda rows: times(rows, [2], 10),
    "one column in larger units": lambda rows: times(rows, [3], 0.01),
    "shifted": lambda rows: with_features(rows, lambda x: x + x.std()),
    "an outlier": with_an_outlier,
    "negated target": lambda rows: rows.assign(target=rows.target.max() - rows.target),
}


@pytest.mark.parametrize("scaler", [None, StandardScaler])
@pytest.mark.parametrize("table", ["cancer", "diabetes", "iris", "wine"])
def test_drift_trains(bench, table, scaler):
    old, new = halves(table)
    model = fitted(old, scaler)

    for drift in DRIFTS.values():
        assert_accepted(bench, model, drift(new))


@pytest.mark.parametrize(("factor", "offset"), [(1.4, 2), (1, 10), (-1, 0), (3, 1), (10, 0)])
def test_a_unit_target_may_grow_and_move(bench, factor, offset):
    old, new = (rows.assign(target=standard(rows.target)) for rows in halves("diabetes"))

    assert_accepted(bench, fitted(old, StandardScaler), new.assign(target=factor * new.target + offset))


@pytest.mark.parametrize(("factor", "offset"), [(1, 1), (2, 0.5), (3, 0), (4, -1.5)])
def test_a_target_near_1_that_has_grown_is_no_logarithm(bench, factor, offset):
    x = random(0, 400, 6, scale=1)
    rows = pd.DataFrame(x, columns=list("qwertz")).assign(target=1.2 + 0.1 * x.sum(axis=1, dtype=float))

    assert_accepted(bench, fitted(rows), rows.assign(target=factor * rows.target + offset))


@pytest.mark.parametrize("scaler", [None, StandardScaler])
def test_an_image_that_has_moved_is_no_other_order(bench, scaler):
    old, new = halves("digits")
    model, pixels = fitted(old, scaler), np.roll(features(new).to_numpy().reshape(-1, 8, 8), 1, axis=2).reshape(-1, 64)

    assert_accepted(bench, model, pd.DataFrame(pixels, columns=features(new).columns).assign(target=new.target))
    assert_accepted(bench, model, {"X": pixels, "target": new.target.to_numpy()})


def test_two_columns_whose_new_units_pass_for_each_other_are_in_order(bench):
    z = random(0, 400, 4, scale=1, dtype=np.float64)
    rows = pd.DataFrame((z + 8) * [1, 10, 100, 0.1], columns=list("qwer")).assign(target=z @ [1, 0.5, 2, 1])

    assert_accepted(bench, fitted(rows[:200], StandardScaler), rows[200:].assign(q=10 * rows.q, w=rows.w / 10))


def test_dim_images_are_not_on_another_scale(bench):
    old, new = halves("digits")
    model = fitted(with_features(old, lambda pixels: pixels / 16))

    assert_accepted(bench, model, with_features(new, lambda pixels: pixels / 16 / 6))


def test_shares_that_have_shrunk_are_not_scaled_twice(bench):
    x = np.random.default_rng(0).random((400, 6))
    rows = pd.DataFrame(x, columns=list("qwertz")).assign(target=x @ np.arange(6.0))

    assert_accepted(bench, fitted(rows[:200], StandardScaler), times(rows[200:], slice(None), 0.5))


@pytest.mark.parametrize("scaler", [None, StandardScaler])
@pytest.mark.parametrize(("name", "trend", "first"), [("id", 0, 221), ("id", 0, 50_000), ("day", 0.5, 221)])
def test_a_model_that_was_trained_with_its_id_or_time_takes_later_ones(bench, scaler, name, trend, first):
    old, new = halves("diabetes")
    old, new = (rows.assign(**{name: start + np.arange(len(rows))}) for rows, start in ((old, 0), (new, first)))
    old, new = (rows.assign(target=rows.target + trend * rows[name]) for rows in (old, new))

    assert_accepted(bench, fitted(old, scaler), new)


@pytest.mark.parametrize("kind", [TensorProto.INT64, TensorProto.FLOAT])
def test_a_user_id_may_feed_an_embedding(bench, kind):
    nodes = [node("Cast", ["user_id"], ["index"], to=TensorProto.INT64), node("Gather", ["table", "index"], ["own"])]
    nodes += [node("MatMul", ["X", "W"], ["shared"]), node("Add", ["own", "shared"], ["y"])]
    inputs = [value("user_id", ["N"], kind), value("X", ["N", 10])]
    model = model_of(nodes, inputs, {"y": ["N", 1]}, {"table": random(0, 100, 1), "W": random(8, 10, 1)})

    assert_accepted(bench, model, models.regression() | {"user_id": np.arange(100)})


def test_an_elementwise_layer_is_no_scaler(bench):
    nodes = [node("Mul", ["X", "gain"], ["p"]), node("Add", ["p", "bias"], ["y"])]
    stored = {"gain": np.float32([0.05, 0.1, 9, 20]), "bias": np.float32([3, -2, 1, 0])}
    x = random(0, 100, 4, scale=1)

    assert_accepted(bench, model_of(nodes, {"X": ["N", 4]}, {"y": ["N", 4]}, stored), {"X": x, "target": x})


def test_a_series_that_doubles_has_no_totals(bench):
    x = 2.0 ** np.arange(20)[:, None] * [1, 3]

    assert_accepted(bench, models.mlp((2, 1)), {"X": x, "target": x[:, 0]})


def test_gaps_and_constant_columns_are_no_evidence(bench):
    nodes = [node("IsNaN", ["X"], ["gap"]), node("Where", ["gap", "fill", "X"], ["x"])]
    nodes.append(node("MatMul", ["x", "W"], ["y"]))
    model = model_of(nodes, {"X": ["N", 10]}, {"y": ["N", 1]}, {"fill": np.float32(0), "W": random(0, 10, 1)})
    data = models.regression()
    data["X"] = 100 * data["X"]
    data["X"][::3, 0], data["X"][:, 1], data["X"][:, 2] = np.nan, np.nan, 7

    assert_accepted(bench, model, data)
    assert_accepted(bench, model, data | {"target": np.ones(100)}, losses=[{"kind": "mse"}])


def test_huge_numbers_are_no_evidence(bench):
    data = {name: np.float64(rows) for name, rows in models.regression().items()}

    assert_accepted(bench, models.mlp((10, 4, 1), dtype=np.float64), data | {"X": 1e200 * data["X"]})


def random_job(seed):
    """An untrained model, or one whose target has drifted, on features that may be few, alike, or of all sizes."""
    draw = np.random.default_rng(seed)
    width, rows, outputs = (int(draw.choice(each)) for each in ([1, 2, 3, 5, 10], [20, 100, 600], [1, 1, 3]))
    x = draw.normal(size=(rows, width)) + draw.choice([0, 1, 4]) * draw.normal(size=(rows, 1))
    model = models.mlp((width, *draw.choice([8, 16], draw.integers(3)).tolist(), outputs), seed=seed)
    scores = x @ draw.normal(size=(width, outputs))
    if draw.random() < 0.3:
        scores = predict(model, {"X": np.float32(x)}) * draw.choice([-1, 1.4]) + draw.normal(size=outputs)
    else:
        x = [x, 300 * x, 0.01 * x, (x + 5) * 10 ** draw.uniform(-1, 3, width)][draw.integers(4)]
        if outputs == 1:
            scores = [scores, 40 * scores + 200, np.exp(standard(scores) / 2 + 3)][draw.integers(3)]
    target = scores.argmax(axis=1) if outputs > 1 else scores[:, 0] + draw.normal(0, 0.2 * scores.std(), rows)
    return model, pd.DataFrame(x, columns=list("qwertzuiop")[:width]).assign(target=target)


@pytest.mark.parametrize("first", [0, 40, 80])
def test_random_jobs_train(bench, first):
    for seed in range(first, first + 40):
        assert_accepted(bench, *random_job(seed))
