"""The kernels in C++, against plain torch in double precision."""

import pytest
import torch
import torch.nn.functional as F
from torch.fx.experimental.proxy_tensor import make_fx

from onnxfit.cpp.code_cache import CodeCache
from onnxfit.runtime.kernels import native
from onnxfit.runtime.ops.recurrent import loops
from onnxfit.runtime.ops.recurrent.layers import gru, lstm, rnn
from onnxfit.runtime.ops.spatial.convolution import conv
from onnxfit.runtime.ops.spatial.winograd import convolve_by_tiles
from tests.runtime.ops.forms.outlines import assert_outlines_fit
from tests.runtime.ops.forms.precision import assert_near, assert_same_function, tensors, with_gradients
from tests.toolchains import COMPILERS, ODD, using

pytestmark = pytest.mark.skipif(not native.PANEL, reason="needs AVX2 or AVX-512")
LAYERS = {
    "tanh": (1, rnn, {}),
    "relu": (1, rnn, {"activations": ["Relu"] * 2}),
    "gru": (3, gru, {"linear_before_reset": 1}),
    "lstm": (4, lstm, {"used": [True] * 3}),
}


@pytest.fixture(scope="module", params=COMPILERS)
def cache(request, tmp_path_factory):
    with using(request.param):
        yield CodeCache(tmp_path_factory.mktemp("cache") / ODD, 2**20)


@pytest.fixture
def called(cache, tmp_path, monkeypatch):
    """The names of the kernels that ran."""
    names, call, threads = [], native.call, torch.get_num_threads()
    monkeypatch.setattr(native, "call", lambda name, *rest: names.append(name) or call(name, *rest))
    monkeypatch.setattr(loops, "_WORTH_BUILDING", 0)
    torch.set_num_threads(1)
    (scratch := tmp_path / ODD).mkdir()
    with native.built_on_demand(cache, scratch):
        yield names
    torch.set_num_threads(threads)


def layer(kind, steps=5, rows=7, size=64, scale=1.0):
    """A function with all results in one tensor, and its arguments."""
    gates, function, settings = LAYERS[kind]
    states = [(2, rows, size)] * (1 + (kind == "lstm"))
    x, w, r, bias, *first = tensors(
        (steps, rows, 3), (2, gates * size, 3), (2, gates * size, size), (2, 2 * gates * size), *states
    )

    def run(x, w, r, bias, *first, **more):
        results = function(x, w, r, bias, None, *first, direction="bidirectional", **settings, **more)
        return torch.cat([each.flatten() for each in results])

    return run, [scale * x, w, r / 10, scale * bias, *(scale * each for each in first)]


@pytest.mark.parametrize(
    ("shape", "padding"),
    [((1, 1, 2), (1, 1)), ((3, 7, 4), (0, 2)), ((2, 3, 3), (0, 0)), ((5, 19, 22), (1, 1)), ((97, 3, 4), (2, 0))],
)
def test_winograd_matches_the_direct_convolution(called, shape, padding):
    inputs = tensors((shape[0], 64, *shape[1:]), (32, 64, 3, 3), (32,))
    assert_same_function(
        lambda *each: convolve_by_tiles(*each, padding, 4), lambda *each: F.conv2d(*each, padding=padding), inputs
    )
    assert called == ["winograd", "winograd_backward"]


def test_a_kernel_reads_and_writes_at_any_floats_address(called):
    """A tensor may be a view that starts anywhere, and some instructions need a vector's own alignment."""
    size = 2 * native.PANEL
    projected, numbers, weights = tensors((size,), (1 + 2 * size,), (size, size))
    states = numbers[1:].view(2, size)
    assert native.takes("recurrent", states, size)

    native.call("rnn", 1, 1, size, False, projected, native.panels(weights), states)

    torch.testing.assert_close(states[1], torch.tanh(projected + states[0] @ weights), rtol=0, atol=1e-4)


@pytest.mark.parametrize("wanted", [(True, False), (False, True)])
@pytest.mark.parametrize("channels", [64, 72])
def test_a_layer_with_no_bias_takes_the_kernel_if_its_channels_fill_whole_panels(called, wanted, channels):
    inputs = tensors((8, channels, 12, 12), (64, channels, 3, 3))
    assert_same_function(conv, F.conv2d, inputs, wanted)
    assert bool(called) == (channels == 64)


@pytest.mark.parametrize("kind", LAYERS)
@pytest.mark.parametrize(("steps", "rows", "size"), [(5, 7, 64), (1, 1, 32), (3, 2, 40)])
def test_recurrent_layers_match_autograd_step_by_step(called, kind, steps, rows, size):
    run, inputs = layer(kind, steps, rows, size)
    assert_same_function(run, lambda *each: run(*each, clip=1e30), inputs, [True] * 6)
    assert len(called) == (0 if size == 40 else 4)


@pytest.mark.parametrize("kind", ["tanh", "gru", "lstm"])
@pytest.mark.parametrize(("scale", "share"), [(1e-12, 2e-5), (300, 1e-3)])
def test_activations_hold_near_zero_and_far_from_it(called, kind, scale, share):
    run, inputs = layer(kind, steps=2, scale=scale)
    assert_near([run(*inputs)], [run(*(each.double() for each in inputs), clip=1e30)], share)


@pytest.mark.parametrize("kind", LAYERS)
def test_a_nan_reaches_the_same_results(called, kind):
    run, inputs = layer(kind)
    inputs[0][2, 3, 0] = torch.nan
    assert torch.equal(run(*inputs).isnan(), run(*inputs, clip=1e30).isnan())


@pytest.mark.parametrize("kind", [*LAYERS, "conv"])
def test_a_trace_on_several_threads_gives_the_same_numbers(called, kind):
    run, inputs = (conv, tensors((16, 64, 12, 12), (64, 64, 3, 3), (64,))) if kind == "conv" else layer(kind)
    step = with_gradients(run, [True] * 6)
    expected = [each.double() for each in step(*inputs)]
    torch.set_num_threads(3)
    traced = make_fx(step, tracing_mode="fake")(*inputs)
    called.clear()
    assert_near(traced(*inputs), expected)
    assert called
    assert_outlines_fit(traced, inputs)


def test_the_kernels_are_built_once_and_not_needed(called, cache, tmp_path, monkeypatch, caplog):
    run, inputs = layer("lstm")
    expected = run(*inputs).double()
    called.clear()
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CXX", raising=False)
    with native.built_on_demand(CodeCache(tmp_path / "empty", 2**20), tmp_path):
        assert_near([run(*inputs)], [expected])
        assert not called
        assert "no C++ compiler" in caplog.text
    with native.built_on_demand(cache, tmp_path):
        assert torch.equal(run(*inputs).double(), expected)
        assert called
