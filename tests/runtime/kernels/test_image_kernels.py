"""The faster ways through convolutions, pools and BatchNorm, against plain torch in double precision."""

from itertools import product

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.fx.experimental.proxy_tensor import make_fx

from onnxfit.graph.lowering import lower
from onnxfit.runtime.module import OnnxModule
from onnxfit.runtime.ops.normalisation.batch_normalisation import batch_normalization
from onnxfit.runtime.ops.normalisation.normalisation import group_normalization
from onnxfit.runtime.ops.spatial import conv_dispatch, winograd
from onnxfit.runtime.ops.spatial.convolution import conv
from onnxfit.runtime.ops.spatial.winograd import convolve_by_tiles
from tests.models import model_of, node
from tests.runtime.ops.forms.one_node import assert_matches_onnxruntime, floats, run_onnxruntime
from tests.runtime.ops.forms.outlines import assert_outlines_fit
from tests.runtime.ops.forms.precision import assert_near, assert_same_function, tensors, with_gradients

LARGE = (16, 128, 8, 8), (128, 128, 3, 3), (128,)


@pytest.fixture
def tiled(monkeypatch):
    """The numbers of images that went through Winograd's method, which is switched on whatever the machine."""
    calls = []
    monkeypatch.setattr(conv_dispatch, "_WINOGRAD_PAYS", True)
    monkeypatch.setattr(conv_dispatch, "_MOST_WINOGRAD_THREADS", torch.get_num_threads())
    monkeypatch.setattr(
        conv_dispatch, "convolve_by_tiles", lambda x, *rest: calls.append(len(x)) or convolve_by_tiles(x, *rest)
    )
    return calls


@pytest.mark.parametrize("tile", [2, 4])
@pytest.mark.parametrize("shape", [(1, 3, 3), (2, 1, 2), (3, 7, 4), (11, 19, 35), (140, 3, 4)])
def test_winograd_matches_the_direct_convolution(tile, shape):
    inputs = tensors((shape[0], 3, *shape[1:]), (5, 3, 3, 3), (5,))
    for padding in [(1, 1), (2, 1), *([(0, 0), (0, 2)] if min(shape[1:]) >= 3 else [])]:
        assert_same_function(
            lambda *each, padding=padding: convolve_by_tiles(*each, padding, tile),
            lambda *each, padding=padding: F.conv2d(*each, padding=padding),
            inputs,
        )


@pytest.mark.parametrize("wanted", list(product([False, True], repeat=3))[1:])
@pytest.mark.parametrize("images", [2, 70])
def test_winograd_gives_the_gradients_that_are_wanted_with_filters_in_blocks(wanted, images, monkeypatch):
    monkeypatch.setattr(winograd, "_FILTERS_AT_ONCE", 1)
    inputs = tensors((images, 3, 4, 5), (70, 3, 3, 3), (70,))
    assert_same_function(
        lambda *each: convolve_by_tiles(*each, (1, 1), 4), lambda *each: F.conv2d(*each, padding=1), inputs, wanted
    )


@pytest.mark.parametrize("pads", [[1, 1, 1, 1], [0, 1, 2, 0]])
def test_a_large_layer_takes_winograd_and_matches_onnxruntime(tiled, pads):
    assert_matches_onnxruntime("Conv", [floats(*LARGE[0]), floats(*LARGE[1]) / 34], opset=13, pads=pads, atol=1e-4)
    assert tiled


@pytest.mark.parametrize(
    ("weight", "settings"),
    [
        ((128, 128, 3, 3), {"strides": [1, 2]}),
        ((128, 128, 3, 3), {"dilations": [2, 1]}),
        ((128, 128, 3, 3), {"pads": [3, 3, 3, 3]}),
        ((128, 64, 3, 3), {"group": 2}),
        ((128, 128, 3, 2), {}),
        ((4, 128, 3, 3), {}),
        ((128, 128, 1, 1), {"strides": [3, 2]}),
        ((128, 128, 1, 1), {"pads": [1, 1, 1, 1]}),
        ((128, 64, 1, 1), {"group": 2}),
    ],
)
def test_other_layers_do_not(tiled, weight, settings):
    strides, dilations, padding = settings.get("strides", 1), settings.get("dilations", 1), settings.get("pads", [0])[0]
    assert_same_function(
        lambda *each: conv(*each, **settings),
        lambda *each: F.conv2d(*each, strides, padding, dilations, settings.get("group", 1)),
        tensors(LARGE[0], weight, weight[:1]),
    )
    assert not tiled


@pytest.mark.parametrize("mapped", [False, True])
def test_a_trace_holds_winograd_as_two_calls(tiled, mapped):
    def one_row_at_a_time(x, *weights):
        return torch.func.vmap(lambda row: conv(row[None], *weights, pads=[1] * 4)[0])(x)

    inputs = tensors(*LARGE)
    step = with_gradients(one_row_at_a_time if mapped else lambda *each: conv(*each, pads=[1] * 4))
    traced = make_fx(step, tracing_mode="fake")(*inputs)
    assert (traced.code.count("torch.ops.onnxfit.winograd"), tiled) == (2, [16])
    assert_near(
        traced(*inputs), with_gradients(lambda *each: F.conv2d(*each, padding=1))(*map(torch.Tensor.double, inputs))
    )
    assert_outlines_fit(traced, inputs)


def test_an_export_and_mapped_weights_get_the_plain_convolution(tiled):
    x, weight, _ = tensors(*LARGE)
    assert "aten.convolution" in make_fx(lambda x, weight: conv(x, weight), tracing_mode="symbolic")(x, weight).code
    found = torch.func.vmap(lambda each: conv(x, each))(torch.stack([weight, -weight]))
    assert_near(found, [F.conv2d(x.double(), each.double()) for each in (weight, -weight)])
    assert not tiled


def test_under_autocast_a_convolution_is_in_half_precision_with_the_channels_last(tiled):
    inputs, low = tensors((2, 8, 6, 6), (8, 8, 3, 3), (8,)), torch.autocast("cpu", torch.bfloat16)(conv)
    assert low(*inputs).dtype == torch.bfloat16
    assert low(*inputs).is_contiguous(memory_format=torch.channels_last)
    assert_same_function(low, F.conv2d, inputs, share=2e-2)


def test_batch_statistics_stay_exact_over_many_values_with_the_channels_last():
    x, scale, bias = tensors((16, 2, 200, 200), (2,), (2,))
    x = (x + 3).contiguous(memory_format=torch.channels_last)
    ours, theirs = ([torch.zeros(2, dtype=kind), torch.ones(2, dtype=kind)] for kind in (torch.float32, torch.float64))
    found = with_gradients(lambda *each: batch_normalization(*each, *ours, training=True)[0])(x, scale, bias)
    expected = with_gradients(lambda x, *each: F.batch_norm(x, *theirs, *each, training=True))(
        x.double(), scale.double(), bias.double()
    )
    assert_near([*found[:2], *ours], [*expected[:2], *theirs], share=2e-6)
    assert_near(found[2:], expected[2:], share=1e-4)


def test_group_statistics_stay_exact_far_from_zero_with_the_channels_last():
    x, scale, bias = tensors((2, 8, 20, 20), (8,), (8,))
    inputs = [(x + 100).contiguous(memory_format=torch.channels_last), scale, bias]
    assert_same_function(
        lambda *each: group_normalization(*each, num_groups=4),
        lambda x, *each: F.group_norm(x, 4, *each),
        inputs,
        share=1e-4,
    )


@pytest.mark.parametrize(
    "settings",
    [
        {"kernel_shape": [3, 3], "strides": [2, 2], "pads": [1, 1, 1, 1]},
        {"kernel_shape": [2, 3], "strides": [2, 2], "pads": [0, 2, 1, 0], "ceil_mode": 1},
        {"kernel_shape": [2, 2], "dilations": [2, 2]},
    ],
)
@pytest.mark.parametrize("relu_is_read", [False, True])
def test_pooling_before_the_relu_changes_no_result_or_gradient(settings, relu_is_read):
    nodes = [node("Relu", ["X"], ["R"]), node("MaxPool", ["R"], ["Y"], **settings)]
    outputs = {"Y": [None] * 4} | ({"R": [None] * 4} if relu_is_read else {})
    model, x = model_of(nodes, {"X": [2, 8, 7, 7]}, outputs, {}), np.round(floats(2, 8, 7, 7) - 0.5)  # with many ties
    fused, plain = OnnxModule(lower(model)).fused(), OnnxModule(lower(model))
    found, expected = (with_gradients(lambda x, m=m: m({"X": x})["Y"])(torch.tensor(x)) for m in (fused, plain))
    assert len(fused.interpreter.fusions) == (not relu_is_read)
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    np.testing.assert_array_equal(found[0].detach(), run_onnxruntime(model, {"X": x})[0])


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("shape", [(1, 8, 5, 6), (1, 8, 6, 1), (2, 8, 1, 6), (1, 8, 2, 3, 4), (1, 2, 190, 190)])
def test_batch_normalisation_is_right_whatever_the_stride_of_an_axis_of_one(shape, training):
    def layouts(values):
        last = values.movedim(1, -1).contiguous().movedim(-1, 1)
        odd = [1 if size == 1 else stride for size, stride in zip(shape, last.stride(), strict=True)]
        return values, last, last.as_strided(shape, odd)  # a Transpose beside a Reshape leaves such strides

    def results(x, slope):
        scale, bias = (torch.linspace(1, 2, shape[1], dtype=x.dtype, requires_grad=True) for _ in range(2))
        statistics = [torch.ones_like(scale) for _ in range(2)]
        (y,) = batch_normalization(x := x.detach().requires_grad_(), scale, bias, *statistics, training=training)
        return y, *statistics, *torch.autograd.grad(y, [x, scale, bias], slope)

    x, slope = torch.randn(2, *shape, generator=torch.Generator().manual_seed(0))
    wanted = results(x.double(), slope.double())
    for pair in product(layouts(x), layouts(slope)):
        torch.testing.assert_close(results(*pair), wanted, rtol=1e-3, atol=1e-3, check_dtype=False)
