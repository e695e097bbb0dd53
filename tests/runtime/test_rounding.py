import numpy as np
import pytest

from onnxfit.runtime.rounding import differ_by_rounding, scale_of


@pytest.mark.parametrize(
    ("values", "scale"),
    [
        ([1, -3], 3),
        ([], 0),
        ([2, -1e9, -1e4, -np.inf], 2),
        ([5e4, -2e5, 3], 2e5),  # prices, say
        ([-1e9, 0], 1e9),
        ([np.nan, np.inf, 4], 4),
    ],
)
def test_the_scale_leaves_out_masked_logits(values, scale):
    assert scale_of(np.array(values, np.float32)) == scale


def test_a_masked_logit_hides_no_difference_and_has_its_own_rounding():
    expected = np.array([1, -1e9, -np.inf])

    assert differ_by_rounding(expected + np.array([1e-6, 64, 0]), expected, 1e-4)
    assert not differ_by_rounding(expected + np.array([0.01, 0, 0]), expected, 1e-4)
    assert not differ_by_rounding(np.array([1, -1e9, 0]), expected, 1e-4)
