"""The t-test behind a job's verdict."""

import pytest
from scipy import stats

from onnxfit.training.evaluation.comparison import chance_of_exceeding


@pytest.mark.parametrize("degrees", [1, 2, 3, 4, 5, 6, 7, 30, 99, 100_000, 1_000_001])
def test_chance_is_that_of_students_distribution(degrees):
    for t in (-40, -2, 0, 0.3, 1.28, 1.65, 2.33, 5, 31.8, 1e6):
        assert chance_of_exceeding(t * 0.01, 0.01, degrees) == pytest.approx(stats.t.sf(t, degrees), abs=1e-9)


@pytest.mark.parametrize("degrees", [1, 2, 9])
def test_gains_that_do_not_vary_are_certain(degrees):
    assert [chance_of_exceeding(mean, 0.0, degrees) for mean in (1, 0, -1)] == pytest.approx([0, 0.5, 1])
