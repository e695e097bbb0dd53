"""A forecaster that was trained on windows in another order is not quietly retrained on ours."""

import numpy as np
import pytest
from skl2onnx import to_onnx
from sklearn.ensemble import GradientBoostingRegressor

from onnxfit.errors import InvalidSpec
from tests.jobs import predict
from tests.models import model_of, node
from tests.series import BY_SHOP, by_hand, csv, evaluated, linear, sales

TABLE = sales(days=150)
BOTH = ["price", "sales"]
TRUTH = by_hand(TABLE, ["sales"], 6)[:, 5]


def past(columns):
    return by_hand(TABLE, columns, 6)[:, :5]


def fitted(features, truth=TRUTH):
    """A linear model of the next sales, by least squares."""
    flat = features.reshape(len(features), -1)
    weights = np.linalg.lstsq(np.c_[flat, np.ones(len(flat))], truth)[0].astype(np.float32)
    nodes = [node("Flatten", ["x"], ["flat"]), node("Gemm", ["flat", "W", "b"], ["y"])]
    return model_of(nodes, {"x": ["N", *features.shape[1:]]}, {"y": ["N", 1]}, {"W": weights[:-1], "b": weights[-1]})


@pytest.mark.parametrize(
    ("features", "message", "window", "columns"),
    [
        (past(["sales"])[:, ::-1, 0], '"newest_first": true in `window`', {"newest_first": True}, ["sales"]),
        (past(BOTH).swapaxes(1, 2).reshape(-1, 10), '"by_column": true in `window`', {"by_column": True}, BOTH),
        (past(BOTH[::-1]), '"inputs": {"x": ."sales", "price".}', {}, BOTH[::-1]),
    ],
)
def test_the_order_that_a_refusal_names_gives_the_model_its_own_windows(bench, features, message, window, columns):
    model, features = fitted(features), np.ascontiguousarray(features)
    spec = {"target": "sales", "window": BY_SHOP | {"length": 5}, "inputs": {"x": sorted(columns)}}

    with pytest.raises(InvalidSpec, match=message):
        bench.check(model, csv(TABLE), **spec)
    job = bench.train(model, csv(TABLE), **spec | {"window": spec["window"] | window, "inputs": {"x": columns}})

    error = np.mean((predict(job.model, {"x": features}) - TRUTH) ** 2)
    assert error < 0.1 * TRUTH.var()
    assert evaluated(bench, job.model, TABLE).scores.loss == pytest.approx(error, rel=1e-4)


@pytest.mark.parametrize("model", [fitted(past(["sales"])[..., 0]), fitted(past(BOTH)), linear({"x": [5]}, [1])])
def test_a_model_in_our_order_or_an_untrained_one_is_taken(bench, model):
    checked = bench.check(model, csv(TABLE), target="sales", window=BY_SHOP)

    assert "data_mismatch" not in [each.code for each in checked.warnings]


def test_trees_show_their_order_although_the_series_has_grown(bench):
    lags = past(["sales"])[:, ::-1, 0]
    model = to_onnx(GradientBoostingRegressor(n_estimators=30, random_state=0).fit(lags, TRUTH.ravel()), lags[:1])
    grown = csv(TABLE.assign(sales=TABLE.sales * 1.3 + 0.7))

    with pytest.raises(InvalidSpec, match='"newest_first": true'):
        bench.check(model, grown, target="sales", window=BY_SHOP)
    assert bench.check(model, grown, target="sales", window=BY_SHOP | {"newest_first": True}).spec.window.length == 5
