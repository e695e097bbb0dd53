import numpy as np
import pytest

from onnxfit.runtime.interpreter import NodeFailed
from tests.runtime.ops.forms import spatial_forms as forms
from tests.runtime.ops.forms.one_node import assert_matches_onnxruntime, floats, ints, one_node, run_onnxfit
from tests.runtime.ops.forms.spatial_forms import sweep


@pytest.mark.parametrize("draw", [forms.max_pool, forms.average_pool, forms.lp_pool])
def test_sliding_pools_match_onnxruntime(draw):
    sweep(draw, 200)


@pytest.mark.parametrize("draw", [forms.global_pool, forms.max_unpool, forms.roi_align, forms.max_roi_pool])
def test_other_pools_match_onnxruntime(draw):
    sweep(draw, 40)


@pytest.mark.parametrize("auto_pad", ["SAME_UPPER", "SAME_LOWER"])
@pytest.mark.parametrize("stride", [2, 3, 4])
def test_same_padding_with_gaps_between_windows_matches_onnxruntime(auto_pad, stride):
    node = {"kernel_shape": [1], "strides": [stride], "auto_pad": auto_pad}
    assert_matches_onnxruntime("MaxPool", [floats(2, 3, 12)], opset=12, n_outputs=2, **node)


def test_padding_never_wins_a_maximum_of_negative_integers():
    x = -np.arange(1, 26, dtype=np.int8).reshape(1, 1, 5, 5)
    assert_matches_onnxruntime("MaxPool", [x], opset=12, kernel_shape=[3, 3], pads=[2, 0, 1, 2])


def test_average_over_a_window_larger_than_the_volume_matches_onnxruntime():
    assert_matches_onnxruntime("AveragePool", [floats(1, 2, 2, 2, 2)], opset=19, kernel_shape=[3] * 3, pads=[1] * 6)


@pytest.mark.parametrize("op_type", ["MaxPool", "AveragePool", "LpPool"])
def test_window_a_little_larger_than_the_padded_image_takes_one_place(op_type):
    assert_matches_onnxruntime(op_type, [floats(1, 2, 6, 15)], opset=11, kernel_shape=[7, 7], strides=[7, 7])


def test_counting_the_padding_of_a_window_larger_than_the_padded_image_is_refused():
    node = {"kernel_shape": [7], "strides": [7], "count_include_pad": 1}
    with pytest.raises(NodeFailed, match="a window larger than the padded input"):
        run_onnxfit(*one_node("AveragePool", [floats(1, 2, 6)], opset=11, **node))


def test_roi_align_refuses_a_maximum_over_an_adaptive_number_of_samples():
    inputs = [floats(1, 1, 4, 4), np.float32([[0, 0, 3, 3]]), ints(0)]
    with pytest.raises(NodeFailed, match="the mode 'max' with a sampling_ratio of 0"):
        run_onnxfit(*one_node("RoiAlign", inputs, opset=16, mode="max"))
