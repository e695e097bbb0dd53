import re
from xml.etree import ElementTree

import numpy as np
import pytest

from onnxfit.drawing.axes import value_axis
from onnxfit.drawing.plot import Panel, Series, plot_svg


def plot(values):
    return plot_svg("title", "step", [Panel("Loss", [Series("curve", np.arange(len(values)), np.array(values))])])


def runs(svg):
    """The heights of the curve's points, for each unbroken part."""
    path = ElementTree.fromstring(svg).find(".//{*}path[@fill='none']").get("d")
    return [[-float(y) for y in re.findall(r" ([^L]+)", run)] for run in path.split("M")[1:]]


@pytest.mark.parametrize(("values", "log"), [([1000.0, 10, 0.1], True), ([2.0, 1, 0], False), ([5.0, 1, -3], False)])
def test_axis_is_logarithmic_unless_a_value_is_not_positive(values, log):
    ((high, middle, low),) = runs(svg := plot(values))

    assert high - middle == pytest.approx(middle - low, abs=0.2)
    assert ("log scale" in svg) is log


def test_points_that_are_not_finite_leave_gaps():
    assert [len(run) for run in runs(plot([3, 2, np.nan, 1, np.inf, 2, 1, 1]))] == [2, 1, 3]


def test_thinning_keeps_a_lone_spike_a_lone_dip_and_a_lone_gap():
    values = np.ones(1_000_000)
    values[[123_457, 500_001, 876_543]] = 100, np.nan, 0.01

    before, after = runs(svg := plot(values))

    assert max(before) - before[0] == pytest.approx(after[-1] - min(after), abs=0.2)
    assert max(before) > before[0]
    assert len(svg) < 50_000


@pytest.mark.parametrize("log", [True, False])
@pytest.mark.parametrize(
    "ends",
    [(0, 0), (1, 1), (-2, -2), (1, 1 + 1e-15), (0.99991, 0.99997), (0.2, 0.9), (5e-324, 1e308), (-1e308, 1e308)],
)
def test_any_range_gets_a_few_distinct_ticks(ends, log):
    axis = value_axis(*ends, intervals=4, log=log)

    assert 2 <= len(set(axis.ticks.values())) == len(axis.ticks) <= 8
    assert np.isfinite(axis.share(ends)).all()
