"""Large products on oneDNN: the same numbers, and a choice that is made once."""

import numpy as np
import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional as F

from onnxfit.runtime.kernels import matmul_backend
from onnxfit.runtime.kernels.products import linear
from tests import models
from tests.runtime.fusion.expanded_forms import NUMBERS, nodes_of
from tests.training import plain_torch

pytestmark = pytest.mark.skipif(not matmul_backend.has_onednn(), reason="this torch has no oneDNN")
ROWS, INNER, COLUMNS = 2 * 60, 200, 180


@pytest.fixture
def onednn_calls(monkeypatch):
    """oneDNN wins every timing."""
    calls, product = [], matmul_backend.onednn_product
    monkeypatch.setattr(matmul_backend, "_fastest", lambda *_: "onednn")
    monkeypatch.setattr(matmul_backend, "onednn_product", lambda *each: calls.append(1) or product(*each))
    return calls


def operands(dtype=torch.float32):
    shapes = (2, ROWS // 2, INNER), (INNER, COLUMNS), (COLUMNS,)
    return [torch.tensor(models.random(0, *shape, scale=0.2), dtype=dtype) for shape in shapes]


def with_gradients(function, tensors, wanted=(0, 1, 2)):
    tensors = [each.detach().requires_grad_(at in wanted) for at, each in enumerate(tensors)]
    result = function(*tensors)
    return [result, *torch.autograd.grad(result.sin().sum(), [tensors[at] for at in wanted])]


def plain(x, matrix, bias):
    return (x.double() @ matrix.double() + bias.double()).to(x.dtype)


def assert_close(found, wanted):
    torch.testing.assert_close(found, wanted, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("wanted", [(0, 1, 2), (0,), (1,), (2,)])
@pytest.mark.parametrize("layout", ["rows", "columns", "strided"])
def test_results_and_gradients_are_torch_s(tmp_path, onednn_calls, layout, wanted):
    tensors = operands()
    if layout == "columns":
        tensors[1] = tensors[1].t().contiguous().t()
    elif layout == "strided":
        tensors = [each.repeat_interleave(2, -1)[..., ::2] for each in tensors]
    with matmul_backend.chosen_by_timing(tmp_path):
        found = with_gradients(linear, tensors, wanted)

    assert_close(found, with_gradients(plain, tensors, wanted))
    assert len(onednn_calls) == 1 + len({0, 1} & set(wanted))
    if wanted == (1,) and layout != "strided":
        assert found[1].stride() == tensors[1].stride()


def test_a_trace_holds_the_chosen_operator(tmp_path, onednn_calls):
    with matmul_backend.chosen_by_timing(tmp_path):
        traced = make_fx(lambda each: with_gradients(linear, each), tracing_mode="fake")(operands())

    assert traced.code.count("onnxfit.onednn_product") == 3
    assert_close(traced(operands()), with_gradients(plain, operands()))


def test_what_onednn_is_not_asked_for(tmp_path, onednn_calls):
    x, matrix, bias = operands()
    with matmul_backend.chosen_by_timing(tmp_path):
        linear(x[:, :10], matrix, bias)
        linear(*operands(torch.float64))
        torch.func.vmap(linear, (0, None, None))(x[None], matrix, bias)
        with torch.autocast("cpu", torch.bfloat16):
            assert linear(x, matrix, bias).dtype == torch.bfloat16
    linear(x, matrix, bias)

    assert not onednn_calls
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("seconds", "winner"), [(2.0, "onednn"), (1.1, "blas"), (0.5, "blas")])
def test_onednn_must_win_clearly(tmp_path, monkeypatch, seconds, winner):
    clock = []
    monkeypatch.setattr(matmul_backend, "blas_product", lambda *_: clock.append(seconds))
    monkeypatch.setattr(matmul_backend, "onednn_product", lambda *_: clock.append(1.0))
    monkeypatch.setattr("time.perf_counter", lambda: sum(clock))
    (chooser := matmul_backend.LibraryChoices(tmp_path)).product_for(ROWS, INNER, COLUMNS, (False, False))

    assert list(chooser.chosen.values()) == [winner]


def test_timing_works_while_tracing_and_is_done_once(tmp_path, monkeypatch):
    with matmul_backend.chosen_by_timing(tmp_path):
        traced = make_fx(lambda each: linear(*each), tracing_mode="fake")(operands())
        first = matmul_backend.choices()
    monkeypatch.delattr(matmul_backend, "_fastest")
    with matmul_backend.chosen_by_timing(tmp_path):
        linear(*operands())
        assert matmul_backend.choices() == first

    assert len(first) == traced.code.count("addmm.default") + traced.code.count("onednn_product.default") == 1


def test_the_first_to_write_a_choice_wins(tmp_path, monkeypatch):
    def overtaken(*_):
        monkeypatch.setattr(matmul_backend, "_fastest", lambda *_: "onednn")
        matmul_backend.LibraryChoices(tmp_path).product_for(ROWS, INNER, COLUMNS, (False, False))
        return "blas"

    monkeypatch.setattr(matmul_backend, "_fastest", overtaken)

    assert (
        matmul_backend.LibraryChoices(tmp_path).product_for(ROWS, INNER, COLUMNS, (False, False))
        is matmul_backend.onednn_product
    )
    assert len([each for each in tmp_path.rglob("*") if each.is_file()]) == 1


def test_a_choice_that_cannot_be_stored_is_not_made(tmp_path, onednn_calls):
    (tmp_path / "file").touch()
    with matmul_backend.chosen_by_timing(tmp_path / "file"):
        linear(*operands())

    assert not onednn_calls


def test_a_job_trains_on_onednn_and_keeps_to_it_when_resumed_elsewhere(bench, tmp_path, monkeypatch, onednn_calls):
    model, data = models.mlp((600, 256, 1)), models.regression(100, 600)
    spec = {"optimizer": {"kind": "sgd", "learning_rate": 1e-4}, "epochs": 3, "shuffle": False, "compile": "off"}
    bench.cache_dir = tmp_path / "one machine"
    whole = bench.train(model, data, **spec)
    calls, job = len(onednn_calls), bench.train(model, data, stop_at=1, **spec)
    assert job.result is None

    bench.cache_dir, job.stop_at = tmp_path / "another", None
    monkeypatch.setattr(matmul_backend, "_fastest", lambda *_: "blas")
    bench.attempt(job)

    assert 0 < 2 * calls == len(onednn_calls)
    np.testing.assert_equal(models.initializers(job.model), models.initializers(whole.model))
    wanted = plain_torch.train(model, data, plain_torch.mse, lambda w: torch.optim.SGD(w.values(), 1e-4))
    plain_torch.assert_same(whole, *wanted)


BLOCK = """
    product = MatMul(X, W); hidden = Add(b, product); keys = Transpose<perm=[0, 2, 1]>(hidden)
    raw = MatMul(hidden, keys); scores = Div(raw, width); shares = Softmax(scores); x = MatMul(shares, hidden)
    mean = ReduceMean<axes=[-1]>(x); centred = Sub(x, mean); square = Pow(centred, two)
    variance = ReduceMean<axes=[-1]>(square); lifted = Add(variance, eps); root = Sqrt(lifted)
    unit = Div(centred, root); z = Mul(unit, g); inner = Div(z, root2); curve = Erf(inner); gate = Add(curve, one)
    twice = Mul(z, gate); active = Mul(twice, half); y = MatMul(active, V)
"""


def test_a_transformer_block_trains_as_in_torch(bench, tmp_path, mode, onednn_calls):
    def loss(w, batch):
        hidden = batch["X"] @ w["W"] + w["b"]
        x = (hidden @ hidden.mT / 16).softmax(-1) @ hidden
        return F.mse_loss(F.gelu(F.layer_norm(x, [128], w["g"], eps=1e-3)) @ w["V"], batch["target"])

    shapes = {"W": (128, 128), "V": (128, 128), "b": (128,), "g": (128,)}
    stored = {name: models.random(seed, *shape, scale=0.1) for seed, (name, shape) in enumerate(shapes.items())}
    stored |= {name: np.float32(NUMBERS[name]) for name in ("two", "eps", "root2", "one", "half")}
    ends = [{name: ["N", 8, 128]} for name in ("X", "y")]
    model = models.model_of(nodes_of(BLOCK), *ends, stored | {"width": np.float32(16)})
    data = {"X": models.random(5, 64, 8, 128, scale=1), "target": models.random(6, 64, 8, 128)}
    bench.cache_dir = tmp_path / "cache"
    job = bench.train(model, data, optimizer={"kind": "sgd", "learning_rate": 1}, epochs=3, shuffle=False, compile=mode)

    assert onednn_calls
    assert job.progress.compiled == (mode == "on"), job.warnings
    wanted = plain_torch.train(model, data, loss, lambda w: torch.optim.SGD(w.values(), 1))
    plain_torch.assert_same(job, *wanted)
