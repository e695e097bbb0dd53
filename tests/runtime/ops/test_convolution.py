import numpy as np
import pytest

from onnxfit.runtime.interpreter import NodeFailed
from tests.runtime.ops.forms import spatial_forms as forms
from tests.runtime.ops.forms.one_node import assert_matches_onnxruntime, assert_same, floats, one_node, run_onnxfit
from tests.runtime.ops.forms.spatial_forms import run_reference, sweep


@pytest.mark.parametrize("draw", [forms.conv, forms.conv_transpose, forms.deform_conv])
def test_convolutions_match_onnxruntime(draw):
    sweep(draw, 100)


@pytest.mark.parametrize("auto_pad", ["SAME_UPPER", "SAME_LOWER"])
def test_same_padding_with_stride_two_puts_the_odd_element_at_the_right_end(auto_pad):
    inputs = [floats(1, 2, 6, 6), floats(3, 2, 3, 3)]
    assert_matches_onnxruntime("Conv", inputs, opset=13, auto_pad=auto_pad, strides=[2, 2])


def test_same_padding_allows_for_dilation():
    """onnxruntime refuses this form."""
    inputs = [floats(1, 2, 7, 6), floats(3, 2, 3, 2)]
    model, feeds = one_node("Conv", inputs, opset=13, auto_pad="SAME_UPPER", dilations=[2, 3])
    assert_same(run_onnxfit(model, feeds), run_reference(model, feeds))


@pytest.mark.parametrize("rank", [1, 3])
def test_deformable_convolution_by_whole_steps_is_a_shifted_convolution(rank):
    """Neither onnxruntime nor the reference evaluator has these ranks."""
    x, weight = floats(2, 4, *[5] * rank), floats(6, 2, *[2] * rank)
    offset = np.zeros((2, 2**rank * rank, *[4] * rank), np.float32)
    offset[:, ::rank] = 1  # one step along the first spatial axis
    shifted = np.concatenate([x[:, :, 1:], np.zeros_like(x[:, :, :1])], axis=2)
    found = run_onnxfit(*one_node("DeformConv", [x, weight, offset], opset=19, group=2))
    assert_same(found, run_onnxfit(*one_node("Conv", [shifted, weight], opset=19, group=2)))


def test_col2im_of_planes_matches_onnxruntime():
    sweep(forms.col2im, 30, ranks=[2])


def test_col2im_of_lines_and_volumes_matches_the_reference():
    """With dilations at these ranks, onnxruntime departs from the standard."""
    sweep(forms.col2im, 6, ranks=[1, 3], judge=run_reference)


def test_four_spatial_axes_are_refused():
    with pytest.raises(NodeFailed, match="does not support 4 spatial axes"):
        run_onnxfit(*one_node("Conv", [floats(1, 1, 2, 2, 2, 2), floats(1, 1, 1, 1, 1, 1)], opset=13))
