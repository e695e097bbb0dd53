"""Fitted models, and tables for them, on which the checks for data that does not belong are tried."""

import warnings
from functools import cache

import numpy as np
import pandas as pd
import pytest
from skl2onnx import to_onnx
from sklearn import datasets
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.pipeline import make_pipeline

from onnxfit.errors import InvalidSpec

RATE = {"optimizer": {"learning_rate": 0.01}}
_LOADERS = {
    "cancer": datasets.load_breast_cancer,
    "digits": datasets.load_digits,
    "iris": datasets.load_iris,
    "wine": datasets.load_wine,
}


@cache
def _table(name):
    if name == "diabetes":
        return datasets.load_diabetes(as_frame=True, scaled=False).frame
    return _LOADERS[name](as_frame=True).frame


def halves(name, seed=0):
    """Old and new rows of one of scikit-learn's tables."""
    rows = _table(name).sample(frac=1, random_state=seed).reset_index(drop=True)
    return rows[: len(rows) // 2], rows[len(rows) // 2 :].reset_index(drop=True)


def features(rows):
    return rows.drop(columns="target")


def standard(values):
    return (values - values.mean()) / values.std()


def with_features(rows, change):
    return rows.assign(**change(features(rows)))


def fitted(rows, scaler=None):
    """A linear model of the rows, as skl2onnx exports it."""
    estimator = Ridge() if rows.target.dtype.kind == "f" else LogisticRegression(max_iter=300)
    x = features(rows).to_numpy(np.float32)
    with warnings.catch_warnings(action="ignore"):
        return to_onnx((make_pipeline(scaler(), estimator) if scaler else estimator).fit(x, rows.target), x[:1])


def upload(data):
    return data.to_csv(index=False).encode() if isinstance(data, pd.DataFrame) else data


def warnings_of(bench, model, data, **spec):
    return {each.code: each.detail for each in bench.check(model, upload(data), **RATE, **spec).warnings}


def assert_accepted(bench, model, data, **spec):
    assert "data_mismatch" not in warnings_of(bench, model, data, **spec)


def refusal(bench, model, data, code="data_mismatch", **spec):
    with pytest.raises(InvalidSpec) as raised:
        bench.check(model, upload(data), **RATE, **spec)
    assert raised.value.code == code, raised.value.detail
    return raised.value.detail
