import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.func import grad, vmap
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

from onnxfit.graph.lowering import lower
from onnxfit.runtime.module import OnnxModule
from tests.runtime.ops.forms.normalisation_forms import FORMS
from tests.runtime.ops.forms.one_node import Constant, assert_same, floats, one_node, run_onnxfit
from tests.runtime.ops.forms.spatial_forms import run_reference, sweep

SCALE, BIAS, MEAN, VARIANCE = "x1", "x2", "x3", "x4"


@pytest.mark.parametrize("draw", FORMS)
def test_normalisations_match_onnxruntime(draw):
    sweep(draw, 40)


def test_response_window_of_even_size_reaches_further_forward():
    """onnxruntime has only odd sizes."""
    x = np.float32([1, 2, 3]).reshape(1, 3, 1)
    (y,) = run_onnxfit(*one_node("LRN", [x], opset=13, size=2, alpha=2.0, beta=1.0, bias=0.0))
    assert_same(y.ravel(), np.float32([1 / 5, 2 / 13, 3 / 9]))


def test_mean_variance_normalisation_adds_its_epsilon_after_the_root():
    model, feeds = one_node("MeanVarianceNormalization", [floats(2, 3, 4, 5)], opset=29, epsilon=0.5)
    assert_same(run_onnxfit(model, feeds), run_reference(model, feeds))


@pytest.mark.parametrize(
    ("op_type", "node"),
    [
        ("LpNormalization", {}),
        ("MeanVarianceNormalization", {}),
        ("GlobalLpPool", {}),
        ("LpPool", {"kernel_shape": [2, 2]}),
    ],
)
def test_norms_of_zeros_are_zero_with_a_finite_gradient(op_type, node):
    x = torch.zeros(2, 3, 4, 4, requires_grad=True)
    y = OnnxModule(lower(one_node(op_type, [floats(*x.shape)], opset=13, **node)[0]))({"x0": x})["y0"]
    y.sum().backward()
    assert not y.any()
    assert x.grad.isfinite().all()


def batch_norm_in_training(shape=(3,), dtype=np.float32, opset=15, **node):
    stored = [floats(*shape), floats(*shape, seed=1), np.zeros(shape), np.ones(shape)]
    inputs = [floats(1, 3, 2), *(Constant(each.astype(dtype)) for each in stored)]
    model, _ = one_node("BatchNormalization", inputs, opset=opset, momentum=0.75, **node)
    return OnnxModule(lower(model), trained=[SCALE, BIAS], buffers=[MEAN, VARIANCE]).train()


def torch_batch_norm(module, x):
    """The output, mean and variance that torch's own function would give next."""
    scale, bias, mean, variance = (module.weights[name].flatten().float() for name in (SCALE, BIAS, MEAN, VARIANCE))
    mean, variance = mean.clone(), variance.clone()
    return F.batch_norm(x, mean, variance, scale, bias, training=True, momentum=0.25), mean, variance


def shifted(*shape):
    return torch.from_numpy(floats(*shape) + 5)


@pytest.mark.parametrize("node", [{}, {"opset": 9}, {"training_mode": 1, "n_outputs": 3}])
def test_training_uses_the_batch_and_updates_the_statistics_as_torch_does(node):
    module, x = batch_norm_in_training(**node), shifted(6, 3, 2)
    expected = torch_batch_norm(module, x)
    y = module({"x0": x})["y0"]
    assert_close((y, module.weights[MEAN], module.weights[VARIANCE]), expected)
    assert not module.weights[MEAN].requires_grad


def test_statistics_for_every_element_are_updated():
    module, x = batch_norm_in_training(shape=(3, 2), opset=7, spatial=0), shifted(6, 3, 2)
    y, mean, _ = torch_batch_norm(module, x.flatten(1))
    assert_close(module({"x0": x})["y0"].flatten(1), y)
    assert_close(module.weights[MEAN].flatten(), mean)


def test_statistics_in_half_precision_are_updated():
    module, x = batch_norm_in_training(dtype=np.float16), shifted(6, 3, 2)
    _, mean, variance = torch_batch_norm(module, x)
    module({"x0": x})
    assert_close((module.weights[MEAN], module.weights[VARIANCE]), (mean.half(), variance.half()))


def test_one_value_for_each_channel_uses_the_running_statistics_and_leaves_them():
    module, x = batch_norm_in_training(), shifted(1, 3, 1)
    assert_close(module({"x0": x}), module.eval()({"x0": x}))
    assert not module.weights[MEAN].any()


def test_training_mode_in_the_file_changes_nothing_that_is_stored():
    module = batch_norm_in_training(training_mode=1, n_outputs=3).eval()
    module({"x0": shifted(6, 3, 2)})
    assert not module.weights[MEAN].any()


@pytest.mark.parametrize("traced", [False, True])
def test_groups_under_vmap_share_statistics_and_gradients(traced):
    module, groups = batch_norm_in_training(), shifted(6, 1, 3, 1)
    y, mean, variance = torch_batch_norm(module, groups.flatten(0, 1))
    (expected,) = torch.autograd.grad(y.sin().sum(), module.weights[SCALE])

    def loss(scale, weights, groups):
        return vmap(lambda x: module({"x0": x}, weights | {SCALE: scale})["y0"])(groups).sin().sum()

    weights = {name: each.detach() for name, each in module.weights.items()}
    arguments = (weights.pop(SCALE), weights, groups)
    step = make_fx(grad(loss), tracing_mode="fake")(*arguments) if traced else grad(loss)
    assert_close(step(*arguments), expected)
    assert_close((module.weights[MEAN], module.weights[VARIANCE]), (mean, variance))
