"""Attention in its expanded forms, and above all its masks."""

import numpy as np
import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

from onnxfit.runtime.fusion.attention import attend_without_sync
from onnxfit.runtime.interpreter import Interpreter, RunOptions
from tests.runtime.fusion.expanded_forms import Form
from tests.runtime.ops.forms.one_node import floats

LOWEST = np.finfo(np.float32).min
PADDING = np.array([[0, 0, 0, 0, 0], [0, 0, 0, LOWEST, LOWEST]], np.float32).reshape(2, 1, 1, 5)
FEEDS = {"q": floats(2, 3, 5, 4), "k": floats(2, 3, 4, 5), "v": floats(2, 3, 5, 4, seed=1), "mask": PADDING}
CAUSAL = np.tri(5, dtype=bool)
STORED = {"causal": CAUSAL, "future": ~CAUSAL, "bias": floats(3, 5, 5), "factors": floats(5)}
BERT = """
    product = MatMul(q, k); scores = Div(product, two); masked = Add(scores, mask)
    shares = Softmax<axis=3>(masked); y = MatMul(shares, v)
"""
UNMASKED = BERT.replace("; masked = Add(scores, mask)", "").replace("(masked)", "(scores)")
FILLED = BERT.replace("Add(scores, mask)", "Where(future, minus_infinity, scores)")
GPT2 = BERT.replace("masked = Add(scores", "seen = Where(causal, scores, lowest); masked = Add(seen")
TORCH = """
    size = Shape<start=-1>(q); width = Cast<to=1>(size); root = Sqrt(width); scale = Div(one, root); part = Sqrt(scale)
    sq = Mul(q, part); sk = Mul(part, k); scores = MatMul(sq, sk); masked = Add(mask, scores); raw = Softmax(masked)
    broken = IsNaN(raw); shares = Where(broken, zero, raw); y = MatMul(shares, v)
"""
CAST = BERT.replace("y = MatMul(shares", "wide = Cast<to=1>(shares); back = Cast<to=1>(wide); y = MatMul(back")
DROPPED = BERT.replace("y = MatMul(shares", "kept = Dropout(shares, half); y = MatMul(kept")


def form(text, feeds=None, **options):
    return Form(text, FEEDS | (feeds or {}), STORED, **options)


@pytest.mark.parametrize(
    ("text", "options"),
    [
        (BERT, {"opset": 11}),
        (UNMASKED, {}),
        (FILLED, {}),
        (GPT2, {}),
        (TORCH, {}),
        (DROPPED, {}),
        (BERT.replace("scores, mask", "scores, bias"), {}),
        (CAST, {}),
        (BERT.replace("=3", "=2"), {"feeds": {name: each[1] for name, each in FEEDS.items()}}),
    ],
)
def test_attention(text, options):
    assert "ScaledDotProduct" in form(text, **options).check()


@pytest.mark.parametrize(
    ("text", "options"),
    [
        (BERT.replace("=3", "=2"), {"feeds": {"mask": np.zeros_like(PADDING)}}),
        (BERT.replace("<axis=3>", ""), {"opset": 11}),
        (BERT, {"outputs": ["y", "shares"]}),
        (BERT, {"trained": ["two"]}),
        (BERT, {"feeds": {"mask": floats(4, 1, 1, 1, 5)}}),
        (BERT, {"feeds": {"k": floats(2, 1, 4, 5)}}),
        (BERT.replace("Div(product, two)", "Mul(product, factors)"), {}),
        (BERT.replace("Div(product, two)", "Mul(product, minus_half)"), {}),
        (BERT.replace("scores, mask", "scores, bias"), {"trained": ["bias"]}),
        (BERT.replace("MatMul(shares, v)", "MatMul(k, shares)"), {}),
        (CAST.replace("<to=1>(shares)", "<to=11>(shares)"), {}),
        (FILLED.replace("minus_infinity", "minus_half"), {}),
    ],
)
def test_what_the_kernel_does_not_take(text, options):
    assert "ScaledDotProduct" not in form(text, **options).check()


def masked_whole(number):
    mask = np.zeros((2, 1, 5, 5), np.float32)
    mask[0, :, :, 3:] = mask[1, :, 2] = number
    return mask


@pytest.mark.parametrize("number", [-1e4, -1e9, LOWEST, -np.inf])
@pytest.mark.parametrize("text", [BERT, GPT2, TORCH])
def test_rows_that_are_masked_whole_are_as_in_the_plain_graph(text, number):
    found = form(text, {"mask": masked_whole(number)})

    np.testing.assert_equal(found.run(found.fused)[:2], found.run(found.plain)[:2])


@pytest.mark.parametrize("number", [-1e4, -1e9, LOWEST, -np.inf])
@pytest.mark.parametrize("zero_if_blind", [False, True])
def test_the_way_of_a_gpu_gives_the_plain_results_for_such_rows_too(number, zero_if_blind):
    q, k, v = leaves = [torch.tensor(FEEDS[name], requires_grad=True) for name in "qkv"]
    mask = torch.tensor(masked_whole(number))
    shares = (q @ k / 2 + mask).softmax(-1)
    wanted = (shares.nan_to_num(0) if zero_if_blind else shares) @ v
    found = attend_without_sync(q, k.mT.contiguous(), v, mask, 0.5, 0.0, zero_if_blind)

    torch.testing.assert_close(found, wanted, equal_nan=True, rtol=0, atol=2e-3 if number == -1e4 else 1e-5)
    if np.isfinite(number):
        # Where no score has any effect, the queries and keys get no gradient. Autograd would give them one.
        scores = q @ k / 2 * (mask.amax(-1, keepdim=True) > -1e8)
        wanted = torch.autograd.grad(((scores + mask).softmax(-1) @ v).sin().sum(), leaves)
        torch.testing.assert_close(torch.autograd.grad(found.sin().sum(), leaves), wanted, rtol=0, atol=3e-3)


def test_dropout_acts_in_training():
    found = form(DROPPED)
    results = []
    for module in (found.plain.train(), found.fused.train(), found.fused):
        torch.manual_seed(min(len(results), 2) // 2)
        results.append(module(found.inputs())["y"])

    assert torch.equal(results[0], results[1])
    assert not torch.equal(results[1], results[2])


@pytest.mark.parametrize("text", [BERT, UNMASKED])
def test_a_trace_and_a_map_hold_for_any_mask(text):
    found = form(text, {"mask": np.zeros((2, 1, 5, 5), np.float32)})
    inputs = {name: each.detach() for name, each in found.inputs().items()}
    traced = make_fx(lambda each: found.fused(each), tracing_mode="fake", _allow_non_fake_inputs=True)(inputs)
    inputs |= {"mask": torch.tensor(masked_whole(LOWEST))} if "mask" in inputs else {}
    mapped = torch.func.vmap(found.fused)({name: each.expand(2, *each.shape) for name, each in inputs.items()})

    torch.testing.assert_close(traced(inputs), found.plain(inputs))
    torch.testing.assert_close(mapped["y"][1], found.plain(inputs)["y"])


@pytest.mark.parametrize("text", [BERT, TORCH, DROPPED])
def test_on_cuda_the_kernel_is_reached_without_reading_a_tensor(text, monkeypatch):
    """Fake tensors check devices as CUDA would, and cannot be read."""

    def kernel(query, key, value, bias, dropout, causal, scale):
        calls.append((bias.device, dropout, scale))
        return (query @ key.mT + bias) @ value

    found, cuda, calls = form(text), torch.device("cuda:0"), []
    module = found.fused.train()
    module.options, module.interpreter = RunOptions(cuda), Interpreter(module.interpreter.graph, RunOptions(cuda))
    monkeypatch.setattr("torch.nn.functional.scaled_dot_product_attention", kernel)
    with FakeTensorMode():
        y = module.fused()({name: torch.empty(each.shape, device=cuda) for name, each in FEEDS.items()})["y"]

    assert y.device == cuda
    assert calls == [(cuda, 0.5 if text is DROPPED else 0, pytest.approx(0.5))]
