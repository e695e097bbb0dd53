import numpy as np
import pytest

from onnxfit.runtime.interpreter import NodeFailed
from tests.runtime.ops.forms import spatial_forms as forms
from tests.runtime.ops.forms.one_node import Constant, assert_matches_onnxruntime, floats, ints, one_node, run_onnxfit
from tests.runtime.ops.forms.spatial_forms import run_reference, sweep

DOUBLED = Constant(np.float32([1, 1, 2, 2]))


@pytest.mark.parametrize("transformation", forms.TRANSFORMATIONS)
@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
def test_resize_matches_onnxruntime(mode, transformation):
    sweep(forms.resize, 30, mode=mode, transformation=transformation)


@pytest.mark.parametrize("draw", [forms.resize_some_axes, forms.old_resize, forms.grid_sample, forms.affine_grid])
def test_other_forms_of_resampling_match_onnxruntime(draw):
    sweep(draw, 60)


def test_linear_resize_with_asymmetric_coordinates_starts_on_the_first_pixel():
    x = np.float32([[[[0, 4]]]])
    node = {"mode": "linear", "coordinate_transformation_mode": "asymmetric"}
    (y,) = run_onnxfit(*one_node("Resize", [x, None, DOUBLED], opset=13, **node))
    assert y.tolist() == [[[[0, 2, 4, 4], [0, 2, 4, 4]]]]


@pytest.mark.parametrize("size", [41, 82, 123, 47])
def test_nearest_neighbour_follows_onnxruntime_where_rounding_decides(size):
    node = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    assert_matches_onnxruntime("Resize", [floats(1, 1, 2, 3), None, None, ints(1, 1, size, size)], opset=13, **node)


def test_integers_are_resized_by_nearest_neighbour_only():
    inputs = [np.arange(6, dtype=np.uint8).reshape(1, 1, 2, 3), None, DOUBLED]
    assert_matches_onnxruntime("Resize", inputs, opset=13)
    with pytest.raises(NodeFailed, match="linear or cubic resizing of integers"):
        run_onnxfit(*one_node("Resize", inputs, opset=13, mode="linear"))


def test_sampling_along_a_line_matches_the_reference():
    sweep(forms.grid_sample, 20, ranks=[1], judge=run_reference)
