"""Long tables and small forecasters, with windows made by hand to compare with."""

import math

import numpy as np
import pandas as pd
from numpy.lib.stride_tricks import sliding_window_view

from onnxfit.planning.planner import make_plan, plan_evaluation
from onnxfit.schemas.tasks import Evaluate
from onnxfit.spec import EvaluationSpec, JobSpec
from tests.models import model_of, node, random

BY_SHOP = {"order_by": "day", "series": "shop"}


def sales(days=60, shops="abc"):
    """A row for each shop and day, sorted. `size` is the shop's own, and `price` moves `sales` on the same day."""
    tables = []
    for at, shop in enumerate(shops):
        price = random([at, 0], days, scale=1).round(3)
        sold = np.sin(np.arange(days) / 2 + at) * 2 - price / 4 + random([at, 1], days, scale=0.05)
        columns = {"day": pd.date_range("2025-01-01", periods=days).strftime("%d/%m/%Y"), "shop": shop}
        tables.append(pd.DataFrame(columns | {"price": price, "sales": sold.round(3), "size": at + 0.5}))
    return pd.concat(tables, ignore_index=True)


def csv(table, shuffled=True):
    return (table.sample(frac=1, random_state=0) if shuffled else table).to_csv(index=False).encode()


def by_hand(table, columns, steps, stride=1):
    """All windows of each shop, as [windows, steps, columns]."""
    values = (part[columns].to_numpy(np.float32) for _, part in table.groupby("shop"))
    return np.concatenate([sliding_window_view(each, steps, axis=0)[::stride].swapaxes(1, 2) for each in values])


def linear(inputs, output, batch="N"):
    """Flattens each input, and adds up a linear layer of each. The shapes leave out the batch."""
    nodes, stored = [], {"shape": np.array([-1, *output])}
    for at, (name, shape) in enumerate(inputs.items()):
        stored[f"W{at}"] = random(at, math.prod(shape), math.prod(output), scale=0.1)
        nodes += [node("Flatten", [name], [f"flat{at}"]), node("MatMul", [f"flat{at}", f"W{at}"], [f"part{at}"])]
    nodes += [
        node("Sum", [f"part{at}" for at in range(len(inputs))], ["sum"]),
        node("Reshape", ["sum", "shape"], ["y"]),
    ]
    return model_of(nodes, {name: [batch, *shape] for name, shape in inputs.items()}, {"y": [batch, *output]}, stored)


def lstm(length, features, horizon, hidden=8, time_first=False):
    stored = {"W": random(0, 1, 4 * hidden, features), "R": random(1, 1, 4 * hidden, hidden)}
    stored |= {"B": random(2, 1, 8 * hidden), "first": np.array([0]), "out": random(3, hidden, horizon)}
    nodes = [
        node("Transpose", ["past"], ["steps"], perm=[1, 0, 2]),
        node("LSTM", ["past" if time_first else "steps", "W", "R", "B"], ["", "h"], hidden_size=hidden),
        node("Squeeze", ["h", "first"], ["last"]),
        node("MatMul", ["last", "out"], ["y"]),
    ]
    shape = [length, "N", features] if time_first else ["N", length, features]
    return model_of(nodes[time_first:], {"past": shape}, {"y": ["N", horizon]}, stored)


def with_each_steps_output(length, width, batch="N", state=False):
    nodes = [
        node("Transpose", ["past"], ["steps"], perm=[1, 0, 2]),
        node("RNN", ["steps", "W", "R", "", "", "h" * state], ["all", "hn"], hidden_size=5),
        node("Squeeze", ["all", "one"], ["states"]),
        node("Transpose", ["states"], ["hidden"], perm=[1, 0, 2]),
        node("MatMul", ["hidden", "out"], ["y"]),
    ]
    stored = {"W": random(0, 1, 5, 3), "R": random(1, 1, 5, 5), "out": random(2, 5, width), "one": [1]}
    inputs = {"past": [batch, length, 3]} | ({"h": [1, batch, 5]} if state else {})
    outputs = {"y": [batch, length, width]} | ({"hn": [1, batch, 5]} if state else {})
    return model_of(nodes, inputs, outputs, stored)


def _ids(bench, model, table):
    data = csv(table) if isinstance(table, pd.DataFrame) else table
    return {"model_id": bench.model_id(model), "dataset_id": bench.dataset_id(data)}


def planned(bench, model, table, **spec):
    """The plan of an evaluation."""
    return plan_evaluation(EvaluationSpec(**_ids(bench, model, table) | spec), bench.files, bench.scratch())


def planned_job(bench, model, table, **spec):
    return make_plan(JobSpec(**_ids(bench, model, table) | spec), bench.files, bench.scratch())


def evaluated(bench, model, table, **spec):
    return Evaluate(EvaluationSpec(**_ids(bench, model, table) | spec), bench.files, bench.scratch()).run()
