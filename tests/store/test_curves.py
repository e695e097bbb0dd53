import math

import numpy as np

from onnxfit.messages import CurvePoints
from onnxfit.store import curves


def append(bench, job, steps, name="train/loss", per="step", values=None):
    bench.do(curves.append, job, CurvePoints(name, per, [1] * len(steps), list(steps), values or list(steps)))


def test_values_and_names_come_back_exactly(bench):
    job, values, name = bench.submit(), [0.1, math.nan, math.inf, -math.inf, 5e-324], "train/loss/'é\0%"

    append(bench, job, range(2**40, 2**40 + 5), name, values=values)

    points = bench.do(curves.read, job, "step")[name]
    np.testing.assert_array_equal(points["value"], values)
    assert points["step"][0] == 2**40


def test_points_may_come_as_arrays(bench):
    job, values = bench.submit(), np.array([0.1, np.nan, 3], np.float32)

    for count in (0, 3):
        epochs, steps = np.ones(count, np.int32), np.arange(count)
        bench.do(curves.append, job, CurvePoints("train/loss", "step", epochs, steps, values[:count]))

    points = bench.do(curves.read, job, "step")["train/loss"]
    assert (points["epoch"].tolist(), points["step"].tolist()) == ([1, 1, 1], [0, 1, 2])
    np.testing.assert_array_equal(points["value"], values)


def test_curves_are_kept_apart_by_job_name_and_kind(bench):
    job, other = bench.submit(), bench.submit()
    append(bench, job, [1])
    append(bench, job, [2], per="epoch")
    append(bench, job, [3], name="learning_rate")
    append(bench, other, [4])

    found = bench.do(curves.read, job, "step")

    assert {name: points["step"].tolist() for name, points in found.items()} == {
        "train/loss": [1],
        "learning_rate": [3],
    }


def test_long_curve_is_read_and_cut_at_any_step(bench):
    job = bench.submit()
    for start in range(1, 3001, 300):
        append(bench, job, range(start, start + 300))

    def steps(after_step=None):
        return bench.do(curves.read, job, "step", after_step)["train/loss"]["step"].tolist()

    assert steps(after_step=1234) == list(range(1235, 3001))
    bench.do(curves.drop_after, job, 777)
    append(bench, job, [778])
    assert steps() == list(range(1, 779))
