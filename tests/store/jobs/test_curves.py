import math

import numpy as np
import pytest
import sqlalchemy as sa

from onnxfit.schemas.job_protocol import CurvePoints
from onnxfit.store.db import tables
from onnxfit.store.jobs import curves
from onnxfit.store.jobs.packing import pack, unpack


def append(bench, job, steps, name="train/loss", per="step", values=None):
    bench.do(curves.append, job, CurvePoints(name, per, [1] * len(steps), list(steps), values or list(steps)))


def read(bench, job, after_step=None):
    return {name: np.concatenate([*curve]) for name, curve in bench.do(curves.read, job, "step", after_step).items()}


def test_values_and_names_come_back_exactly(bench):
    job, values, name = bench.submit(), [0.1, math.nan, math.inf, -math.inf, 5e-324], "train/loss/'é\0%"

    append(bench, job, range(2**40, 2**40 + 5), name, values=values)

    points = read(bench, job)[name]
    np.testing.assert_array_equal(points["value"], values)
    assert points["step"][0] == 2**40


def test_points_may_come_as_arrays(bench):
    job, values = bench.submit(), np.array([0.1, np.nan, 3], np.float32)

    for count in (0, 3):
        epochs, steps = np.ones(count, np.int32), np.arange(count)
        bench.do(curves.append, job, CurvePoints("train/loss", "step", epochs, steps, values[:count]))

    points = read(bench, job)["train/loss"]
    assert (points["epoch"].tolist(), points["step"].tolist()) == ([1, 1, 1], [0, 1, 2])
    np.testing.assert_array_equal(points["value"], values)


def test_curves_are_kept_apart_by_job_name_and_kind(bench):
    job, other = bench.submit(), bench.submit()
    append(bench, job, [1])
    append(bench, job, [2], per="epoch")
    append(bench, job, [3], name="learning_rate")
    append(bench, other, [4])

    found = read(bench, job)

    assert {name: points["step"].tolist() for name, points in found.items()} == {
        "train/loss": [1],
        "learning_rate": [3],
    }


def test_long_curve_is_read_and_cut_at_any_step(bench):
    job = bench.submit()
    for start in range(1, 3001, 300):
        append(bench, job, range(start, start + 300))

    def steps(after_step=None):
        return read(bench, job, after_step)["train/loss"]["step"].tolist()

    assert steps(after_step=1234) == list(range(1235, 3001))
    bench.do(curves.drop_after, job, 777)
    append(bench, job, [778])
    assert steps() == list(range(1, 779))


@pytest.mark.parametrize(
    "values",
    [
        [0.5],
        [0.0, -0.0, -0.0, 0.0],
        [math.nan, math.nan, math.inf, -math.inf, 1.0],
        [0.5, 0.5, np.nextafter(0.5, 1)],
        [1.0, 1e300, 1e-60],
        [0.1] * 9 + [0.01] * 300 + [0.1],
    ],
)
@pytest.mark.parametrize("gap", [1, 127, 128, 256, 2**40])
def test_packing_keeps_every_bit(values, gap):
    values, steps = np.array(values), 2**50 + gap * np.arange(len(values))
    epochs = 7 + np.arange(len(values)) // 3

    points = unpack(pack(epochs, steps, values))

    assert (points["epoch"].tolist(), points["step"].tolist()) == (epochs.tolist(), steps.tolist())
    assert points["value"].tobytes() == values.tobytes()


def test_million_points_take_four_bytes_each_and_a_copy_outlasts_their_rewinding(bench):
    job, steps = bench.submit(), np.arange(1, 1_200_001)
    losses = np.random.default_rng(0).random(len(steps), np.float32).astype(np.float64)
    for name, values in (("train/loss", losses), ("learning_rate", np.full(len(steps), 0.1))):
        bench.do(curves.append, job, CurvePoints(name, "step", steps // 500, steps, values))

    stored = bench.do(lambda tx: tx.scalar(sa.select(sa.func.sum(sa.func.length(tables.curve_chunks.c.points)))))
    copy = bench.do(curves.read, job, "step", 70_000)["train/loss"]
    bench.do(curves.drop_after, job, 100_000)

    assert stored < 4.1 * len(steps)
    points = np.concatenate([*copy])
    for column, expected in (("epoch", steps // 500), ("step", steps), ("value", losses)):
        np.testing.assert_array_equal(points[column], expected[70_000:])
    np.testing.assert_array_equal(read(bench, job)["train/loss"]["value"], losses[:100_000])
