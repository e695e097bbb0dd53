"""The kernels in C++ for products, attention and GELU, against plain torch in double precision."""

import pytest
import torch
import torch.nn.functional as F

from onnxfit.cpp.code_cache import CodeCache
from onnxfit.runtime.kernels import matmul_backend, native
from onnxfit.runtime.kernels.attention import attend_within_rows, kernel_takes
from onnxfit.runtime.kernels.gelu import exact_gelu
from onnxfit.runtime.kernels.products import linear
from tests.runtime.fusion.expanded_forms import Form
from tests.runtime.ops.forms.precision import assert_near, assert_same_function, tensors, with_gradients
from tests.toolchains import COMPILERS, using

pytestmark = pytest.mark.skipif(not native.PANEL, reason="needs AVX2 or AVX-512")


@pytest.fixture(scope="module", params=COMPILERS)
def cache(request, tmp_path_factory):
    with using(request.param):
        yield CodeCache(tmp_path_factory.mktemp("cache"), 2**20)


@pytest.fixture
def called(cache, tmp_path, monkeypatch):
    """The names of the kernels that ran."""
    names, call, threads = [], native.call, torch.get_num_threads()
    monkeypatch.setattr(native, "call", lambda name, *rest: names.append(name) or call(name, *rest))
    torch.set_num_threads(1)
    with native.built_on_demand(cache, tmp_path):
        yield names
    torch.set_num_threads(threads)


def laid_out(matrix, layout):
    if layout == "columns":
        return matrix.t().contiguous().t()
    return matrix.repeat_interleave(2, 1)[:, ::2] if layout == "strided" else matrix


@pytest.mark.parametrize("layouts", ["rows rows", "rows columns", "columns rows", "columns columns", "strided strided"])
@pytest.mark.parametrize(("rows", "inner", "columns"), [(1, 1, 1), (12, 64, 128), (7, 401, 67), (35, 790, 455)])
def test_a_product_of_any_shape_is_the_same_on_any_threads(called, layouts, rows, inner, columns):
    left, right, bias = tensors((rows, inner), (inner, columns), (columns,))
    operands = *map(laid_out, (left, right), layouts.split()), bias

    found = matmul_backend.native_product(*operands)

    assert_near([found], [left.double() @ right.double() + bias.double()])
    for threads in (2, 3):
        torch.set_num_threads(threads)
        assert torch.equal(matmul_backend.native_product(*operands), found)


@pytest.mark.parametrize(("columns", "products"), [(512, 3), (200, 0)])
def test_only_a_wide_layer_is_offered_the_kernel(called, tmp_path, monkeypatch, columns, products):
    monkeypatch.setattr(matmul_backend, "_fastest", lambda libraries, *_: "native" if "native" in libraries else "blas")
    with matmul_backend.chosen_by_timing(tmp_path):
        assert_same_function(linear, lambda x, w, b: x @ w + b, tensors((100, 256), (256, columns), (columns,)))
    assert called == ["product"] * products


@pytest.mark.parametrize("width", [32, 64])
@pytest.mark.parametrize("bias_shape", [None, (5, 1, 1, 101), (1, 3, 101, 101)])
def test_attention_stays_within_each_row(called, width, bias_shape):
    lengths = [1, 17, 100, 32, 49]
    together, bias = tensors((sum(lengths), 3, 3, width), bias_shape or (1,))
    if bias_shape:
        bias[..., 3] = -torch.inf

    def ours(together):
        assert kernel_takes(*together.unbind(1))
        return attend_within_rows(*together.unbind(1), torch.tensor(lengths), bias if bias_shape else None, 0.3)

    def plain(together):
        rows, added = [], bias.expand(5, 3, 101, 101)
        for row, (query, key, value) in enumerate(each.permute(1, 2, 0, 3) for each in together.split(lengths)):
            scores = 0.3 * query @ key.mT + added[row, :, : lengths[row], : lengths[row]]
            rows.append((scores.softmax(-1) @ value).transpose(0, 1))
        return torch.cat(rows)

    assert_same_function(ours, plain, [together])
    assert called == ["attention", "attention_backward"]
    alone = with_gradients(ours)(together)
    torch.set_num_threads(2)
    assert all(map(torch.equal, with_gradients(ours)(together), alone))


def test_a_large_expanded_attention_runs_on_the_kernel(called):
    query, key, value, mask = tensors((4, 4, 128, 32), (4, 4, 32, 128), (4, 4, 128, 32), (4, 1, 1, 128))
    feeds = {"q": query, "k": key, "v": value, "mask": mask}
    text = "raw = MatMul(q, k); s = Div(raw, three); m = Add(s, mask); p = Softmax(m); y = MatMul(p, v)"

    found = Form(text, {name: each.numpy() for name, each in feeds.items()}).fused(feeds)["y"]

    assert_near([found], [(query.double() @ key.double() / 3 + mask).softmax(-1) @ value.double()])
    assert called == ["attention"]


@pytest.mark.parametrize("scale", [1e-6, 1, 5, 1e20])
def test_gelu_holds_near_zero_and_far_from_it(called, scale):
    assert_same_function(exact_gelu, F.gelu, [scale * tensors((512, 512))[0]], share=2e-6)
    assert called == ["gelu", "gelu_backward"]


def test_a_nan_is_not_lost(called):
    x, query = tensors((512, 512), (6, 1, 32))
    x[0, 0] = query[4, 0, 0] = torch.nan

    assert torch.equal(exact_gelu(x).isnan(), x.isnan())
    attended = attend_within_rows(query, query, query, torch.tensor([3, 3]), None, 1.0)
    assert attended.isnan().all(2).flatten().tolist() == [False] * 3 + [True] * 3


def test_kernels_that_are_built_ahead_are_built_once(called, tmp_path, monkeypatch):
    builds, build = [], native.toolchain.build_library
    monkeypatch.setattr(native.toolchain, "build_library", lambda *each: builds.append(each[0]) or build(*each))
    with native.built_on_demand(CodeCache(tmp_path / "empty", 2**20), tmp_path):
        native.build_ahead("gelu")
        exact_gelu(torch.zeros(512, 512))

    assert [[path.name for path in sources] for sources in builds] == [["gelu.cpp"]]
    assert called == ["gelu"]
