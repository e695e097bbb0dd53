import numpy as np
import pytest

from tests.runtime.ops.forms import spatial_forms as forms
from tests.runtime.ops.forms.one_node import Constant, assert_matches_onnxruntime, floats, ints
from tests.runtime.ops.forms.spatial_forms import sweep


@pytest.mark.parametrize("draw", [forms.pad, forms.center_crop_pad])
def test_padding_and_cropping_match_onnxruntime(draw):
    sweep(draw, 100)


@pytest.mark.parametrize("mode", ["reflect", "edge", "wrap"])
@pytest.mark.parametrize("rank", [1, 2, 3])
def test_padding_of_only_the_spatial_axes_matches_onnxruntime(mode, rank):
    pads = ints(0, 0, *[1, 2, 3][:rank], 0, 0, *[3, 0, 1][:rank])
    assert_matches_onnxruntime("Pad", [floats(2, 3, *[5] * rank), pads], opset=19, mode=mode)


@pytest.mark.parametrize("value", [np.int64(2**60 + 1), np.True_])
def test_constant_keeps_its_exact_value(value):
    assert_matches_onnxruntime("Pad", [np.zeros(3, value.dtype), ints(1, 2), Constant(value)], opset=13)
