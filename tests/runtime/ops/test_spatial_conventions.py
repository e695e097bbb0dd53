"""What training needs of convolutions, pools, resizes and normalisations, in forms that the standard's cases lack."""

import random
from functools import partial

import numpy as np
import pytest
import torch
from torch.func import grad, vmap
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

from onnxfit.graph.lowering import lower
from onnxfit.runtime.interpreter import RunOptions
from onnxfit.runtime.module import OnnxModule
from tests.runtime.ops.forms import normalisation_forms
from tests.runtime.ops.forms import spatial_forms as forms
from tests.runtime.ops.forms.one_node import Constant, floats
from tests.runtime.ops.forms.spatial_forms import Form

SEEDS = 6
DRAWS = [
    forms.conv,
    forms.conv_transpose,
    forms.deform_conv,
    forms.col2im,
    forms.max_pool,
    forms.average_pool,
    forms.lp_pool,
    forms.global_pool,
    forms.max_unpool,
    forms.roi_align,
    forms.max_roi_pool,
    forms.pad,
    forms.center_crop_pad,
    forms.resize,
    partial(forms.resize, transformation="tf_crop_and_resize"),
    forms.old_resize,
    forms.grid_sample,
    forms.affine_grid,
    *normalisation_forms.FORMS,
]
every_operator = pytest.mark.parametrize("draw", DRAWS)


def prepared(form, dtype=torch.float32, device="cpu"):
    """The first output as a function of the floating-point inputs, and those inputs."""
    model, feeds = form.build()
    module = OnnxModule(lower(model), options=RunOptions(device=torch.device(device)))
    tensors = {name: torch.tensor(array, device=device) for name, array in feeds.items()}
    varied = {name: each.to(dtype) for name, each in tensors.items() if each.is_floating_point()}

    def function(*inputs):
        return module(tensors | dict(zip(varied, inputs, strict=True)))["y0"]

    return function, list(varied.values())


def gradient_of(function):
    return grad(lambda inputs: function(*inputs).sin().sum())


def samples(draw, count=SEEDS):
    return [draw(random.Random(seed)) for seed in range(count)]


@every_operator
def test_gradients_match_finite_differences(draw):
    for form in samples(draw):
        function, inputs = prepared(form, torch.float64)
        assert torch.autograd.gradcheck(function, [each.requires_grad_() for each in inputs], fast_mode=True)


@every_operator
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_keeps_its_type_and_stays_close(draw, dtype):
    for form in samples(draw):
        function, inputs = prepared(form, dtype)
        y = function(*(each.requires_grad_() for each in inputs))
        expected = function(*(each.float() for each in inputs))
        assert y.dtype == dtype
        assert (y - expected).abs().max() <= 0.03 * expected.abs().max() + 0.01
        assert torch.autograd.grad(y.sum(), inputs[0])[0].isfinite().all()


@every_operator
@pytest.mark.filterwarnings("error:There is a performance drop")
def test_vmap_needs_no_loop_and_gives_each_group_its_own_result(draw):
    for form in samples(draw):
        function, (x, *weights) = prepared(form)
        groups = torch.stack([x, x.flip(0) * 2, -x])
        found = vmap(function, (0, *[None] * len(weights)))(groups, *weights)
        assert_close(found, torch.stack([function(group, *weights) for group in groups]), atol=1e-4, rtol=1e-4)


@every_operator
def test_gradients_trace_without_reading_values(draw):
    for form in samples(draw, 2):
        function, inputs = prepared(form)
        gradient = gradient_of(function)
        traced = make_fx(gradient, tracing_mode="fake", _allow_non_fake_inputs=True)(inputs)
        assert_close(traced(inputs), gradient(inputs), atol=1e-4, rtol=1e-4)


@every_operator
def test_results_are_made_on_the_device_of_the_inputs(draw):
    for form in samples(draw):
        function, inputs = prepared(form, device="meta")
        assert function(*inputs).is_meta


def test_table_first_made_in_inference_mode_can_be_trained_through():
    scales = Constant(np.float32([1, 1, 1.37]))
    function, (x,) = prepared(Form("Upsample", [floats(1, 1, 31), scales], {"opset": 9, "mode": "linear"}))
    with torch.inference_mode():
        function(x)
    function(x.requires_grad_()).sum().backward()
    assert x.grad.all()


IMAGE, CHANNELS, DOUBLED = floats(2, 4, 8, 8), floats(4), Constant(np.float32([1, 1, 2, 2]))
FLOORED = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}


@pytest.mark.parametrize(
    ("op_type", "inputs", "node", "kernel"),
    [
        ("Conv", [floats(4, 4, 3, 3), CHANNELS], {"pads": [1] * 4, "strides": [2, 2]}, "convolution"),
        ("Conv", [floats(4, 4, 3, 3)], {"auto_pad": "SAME_UPPER"}, "convolution"),
        ("ConvTranspose", [floats(4, 4, 4, 4), CHANNELS], {"pads": [1] * 4, "strides": [2, 2]}, "convolution"),
        ("MaxPool", [], {"kernel_shape": [3, 3], "strides": [2, 2], "pads": [1] * 4}, "max_pool2d"),
        ("MaxPool", [], {"kernel_shape": [3, 3], "strides": [2, 2], "auto_pad": "SAME_UPPER"}, "max_pool2d"),
        ("AveragePool", [], {"kernel_shape": [3, 3], "pads": [1] * 4}, "avg_pool2d"),
        ("Resize", [None, DOUBLED], FLOORED, "upsample_nearest2d"),
        ("Resize", [None, DOUBLED], {}, "upsample_nearest2d"),
        ("Resize", [None, DOUBLED], {"mode": "linear"}, "upsample_bilinear2d"),
        ("Resize", [None, DOUBLED], {"mode": "cubic"}, "upsample_bicubic2d"),
        ("BatchNormalization", [CHANNELS] * 4, {}, "batch_norm"),
        ("InstanceNormalization", [CHANNELS] * 2, {}, "group_norm"),
        ("LayerNormalization", [floats(8)] * 2, {}, "layer_norm"),
    ],
)
def test_common_form_is_one_fused_kernel(op_type, inputs, node, kernel):
    function, tensors = prepared(Form(op_type, [IMAGE, *inputs], node | {"opset": 19}))
    graph = make_fx(function)(*tensors).graph
    names = [each.target.name() for each in graph.nodes if isinstance(each.target, torch._ops.OpOverload)]
    (computed,) = [name for name in names if "empty" not in name and name != "aten::_to_copy"]  # to channels last
    assert kernel in computed
