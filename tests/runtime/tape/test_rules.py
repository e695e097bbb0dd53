"""Each rule against torch's own operator, with its gradients, in any layout and where functions break."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from onnxfit.runtime.tape import translation
from onnxfit.runtime.tape.rules.registry import RULES
from onnxfit.training.optim.row_operators import shared_places, sum_rows
from tests.runtime.tape.playing import assert_plays_as_torch, laid_out_anyhow, played, with_gradients

EDGES = [0, -0.0, 1, -1, 3, -3, 0.5, 1e-8, -1e-8, 20, 21, 50, -50, 88.5, 100, -100, 1e30, math.inf, -math.inf, math.nan]
FUNCTIONS = {
    **{name: getattr(torch, name) for name in ("neg", "abs", "sign", "sqrt", "rsqrt", "reciprocal", "erf", "isnan")},
    **{name: getattr(torch, name) for name in ("exp", "expm1", "log", "log1p", "tanh", "sigmoid", "logit", "isneginf")},
    **{name: getattr(F, name) for name in ("relu", "relu6", "leaky_relu", "elu", "selu", "softplus", "silu", "gelu")},
    **{name: getattr(F, name) for name in ("hardtanh", "hardsigmoid", "hardswish")},
    **{f"power {exponent}": lambda x, exponent=exponent: x**exponent for exponent in (2, 3, -1, -2, 0.5)},
    "gelu by tanh": lambda x: F.gelu(x, approximate="tanh"),
    "steep softplus": lambda x: F.softplus(x, 3, 2),
    "logit within limits": lambda x: torch.logit(x, 0.1),
    "clamp": lambda x: (x.clamp(-1, 0.5), x.clamp(max=1), x.clamp_min(0), x.clamp_max(0)),
    "scalars": lambda x: (2 - x, x / 3, x * -2, x + 1, x > 0, x <= 1, x == 3, x != 3),
}
OF_TWO = {
    "arithmetic": lambda x, y: (x + y, x - y, x * y, x / (y * y + 1), x.add(y, alpha=2), x.sub(y, alpha=0.5)),
    "comparisons": lambda x, y: (x < y, x <= y, x > y, x >= y, x == y, x != y),
    "extremes": lambda x, y: (torch.maximum(x, y), torch.minimum(x, y)),
    "choices": lambda x, y: (torch.where(y > 0, x, y), x.masked_fill(y > 0, 2), x.lerp(y, 0.3)),
    "logic": lambda x, y: (x.logical_and(y > 0), (x > 0).logical_or(y > 0), x.logical_not(), ~(x > 0) & (y > 0)),
    "x log y": lambda x, y: torch.xlogy(x.detach().relu(), y * y + 1),
    "regression": lambda x, y: [
        loss(x, y.expand_as(x), reduction=reduction)
        for loss in (F.mse_loss, F.huber_loss, F.binary_cross_entropy_with_logits)
        for reduction in ("none", "mean", "sum")
    ],
    "joins": lambda x, y: (torch.cat([x, y.expand_as(x), x], 1), torch.stack([x, y.expand_as(x)], -1)),
}
LABELS, ROWS = torch.tensor([2, 0, -100, 4, 2, 1]), torch.tensor([2, 0, 2, 1])


def batch_norm(x, training):
    gain, mean, variance = x[0, :, 0], x.detach()[1, :, 0].clone(), x.detach()[2, :, 0] ** 2 + 1
    return F.batch_norm(x, mean, variance, gain, gain * 2, training, 0.3), mean.clone(), variance.clone()


OF_A_CUBE = {
    "sums": lambda x: (
        x.sum(),
        x.sum(1),
        x.sum((0, 2), keepdim=True),
        x.mean(),
        x.mean(-1),
        x.sum(0).sum(0).sum(0).sum(),
    ),
    "extremes": lambda x: (
        x.amax(1),
        x.amin((0, 2)),
        x.detach().max(),
        x.detach().min(),
        (x > -9).all(),
        (x > 0).all(),
    ),
    "norm": lambda x: (torch.linalg.vector_norm(x), torch.linalg.vector_norm(x, dim=1)),
    "softmax": lambda x: [each(x, axis) for each in (torch.softmax, torch.log_softmax) for axis in range(-1, 2)],
    "layer norm": lambda x: (F.layer_norm(x, x.shape[1:]), F.layer_norm(x, x.shape[2:], x[0, 0], x[1, 1])),
    "batch norm": lambda x: (batch_norm(x, True), batch_norm(x, False)),
    "cross-entropy": lambda x: [
        F.cross_entropy(x[:, :, 0], LABELS, weights, reduction="none") for weights in (None, torch.arange(5.0).to(x))
    ],
    "slices": lambda x: (x[1:4, ::2], x[:, -1], x[2], F.pad(x, (1, 2, -1, 1), value=3)),
    "fills": lambda x: (torch.full_like(x, 2) + x.new_zeros(1) * torch.ones(1), torch.empty_like(x).fill_(3).zero_()),
    "rows": lambda x: (x.index_select(1, ROWS), x[:, ROWS - 1], F.embedding(ROWS.view(2, 2), x[0])),
    "puts": lambda x: (x.index_add(0, ROWS, x[:4], alpha=2), x.index_put((ROWS,), x[:4], accumulate=True)),
    "gather": lambda x: x.gather(-1, (torch.arange(x.numel()) * 0).view(x.shape)[..., :2]),
    "casts": lambda x: (x.double() * 2, x.float(), (x * 9).long() * 3 - 1, (x * 9).int(), x.bool(), (x * x).byte()),
    "dropout's gradient": lambda x: torch.ops.aten.native_dropout_backward(x.detach(), x > 0, 2.0),
    "sparse rows": lambda x: sum_rows(x.detach()[:4], shared_places(ROWS)).index_select(0, shared_places(ROWS)),
}
FLOATS = [torch.float32, torch.float64]


def drawn(random, shape, dtype=torch.float32):
    return laid_out_anyhow(random, torch.from_numpy(random.normal(size=shape)).to(dtype))


def tolerances(dtype):
    return dict.fromkeys(["rtol", "atol"], 2e-5 if dtype == torch.float32 else 1e-12)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_function_and_its_gradient_equal_torchs(player, name, dtype):
    random, function = np.random.default_rng(0), with_gradients(FUNCTIONS[name])
    within = tolerances(torch.float32 if name == "hardsigmoid" else dtype)  # torch's slope for it is always a float
    for shape in ((), (3,), (16,), (5, 7), (3, 500)):
        assert not assert_plays_as_torch(player, function, drawn(random, shape, dtype), **within)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_function_breaks_where_torchs_does(player, name):
    x = torch.tensor(EDGES)
    if "gelu" in name:  # torch's own kernels disagree about infinity
        x = x[~x.isinf()]
    assert_plays_as_torch(player, FUNCTIONS[name], x, atol=1e-6)
    assert_plays_as_torch(player, with_gradients(FUNCTIONS[name]), x[x.abs() < 80])


@pytest.mark.parametrize("function", [torch.exp, torch.expm1, torch.log, torch.log1p, torch.tanh, torch.sigmoid])
def test_an_elementary_function_is_right_to_its_last_digits(player, function):
    sizes = torch.logspace(-20, math.log10(80), 20_000)
    x = torch.cat([sizes, -sizes, 1 + sizes, 1 - sizes])[::2].clone()

    (result,), _ = played(player, function, [x])

    torch.testing.assert_close(result.double(), function(x.double()), rtol=5e-7, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("name", OF_TWO)
def test_a_function_of_two_broadcasts_as_torchs_does(player, name, dtype):
    random = np.random.default_rng(0)
    for shape, other in [((4, 5), (4, 5)), ((4, 5), (5,)), ((3, 4, 5), (3, 1, 5)), ((40, 41), ()), ((40, 41), (40, 1))]:
        x, y = drawn(random, shape, dtype), drawn(random, other, dtype)
        assert not assert_plays_as_torch(player, with_gradients(OF_TWO[name]), x, y, **tolerances(dtype))


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("name", OF_A_CUBE)
def test_an_operator_with_axes_equals_torchs(player, name, dtype):
    random = np.random.default_rng(0)
    for last in (2, 3, 16, 37):
        x = drawn(random, (6, 5, last), dtype)
        assert not assert_plays_as_torch(player, with_gradients(OF_A_CUBE[name]), x, **tolerances(dtype))


def test_mixed_types_are_promoted_as_torch_does(player):
    def mixed(whole, small, flags, x, exact):
        of_integers = whole + small, whole / small, whole * 0.5, whole > 2.5, small.sum(), flags.sum(), flags + flags
        return *of_integers, whole == 2**40 + 1, x == exact, x * exact, x[:, None] + exact[None], flags * x, small * 2

    whole, small = torch.tensor([2**40, 2**40 + 1, 3, 2]), torch.tensor([200, 1, 7, 255], dtype=torch.uint8)
    tensors = whole, small, whole > 2, torch.tensor([0.1, 0.2, 3, 4]), torch.tensor(0.1, dtype=torch.float64)

    assert not assert_plays_as_torch(player, mixed, *tensors, rtol=1e-7, atol=0)


@pytest.mark.parametrize("count", [1, 63, 64, 200, 70_001])
def test_pixels_and_masks_of_any_size_become_floats(player, count):
    pixels = torch.from_numpy(np.random.default_rng(0).integers(256, size=count, dtype=np.uint8))

    assert not assert_plays_as_torch(player, lambda x, y: (x / 255, y.float()), pixels, pixels > 99, rtol=1e-7, atol=0)


def test_products_of_every_shape_and_layout_equal_torchs(player):
    random = np.random.default_rng(0)
    for _ in range(400):
        rows, depth, columns = random.choice([1, 2, 3, 5, 7, 8, 10, 13, 16, 17, 32, 33, 100], 3).tolist()
        batch = [2] * random.integers(2)
        tensors = [drawn(random, shape) for shape in ([columns], [*batch, rows, depth], [*batch, depth, columns])]
        function = torch.baddbmm if batch else torch.addmm
        assert not assert_plays_as_torch(player, function, *tensors, atol=1e-5 * depth)


def test_an_infinite_number_spoils_only_its_own_row_of_a_product(player):
    left = torch.ones(7, 9)
    left[2, 4] = torch.inf

    assert not assert_plays_as_torch(player, torch.mm, left, torch.ones(9, 3))


@pytest.mark.parametrize(("count", "kinds"), [(1, 1), (2, 1), (256, 40), (1000, 2**40)])
def test_equal_indices_share_the_place_of_the_first(player, count, kinds):
    indices = np.random.default_rng(0).integers(kinds, size=count) * 1024

    (places,), _ = played(player, shared_places, [torch.from_numpy(indices)])

    _, firsts, kind = np.unique(indices, return_index=True, return_inverse=True)
    np.testing.assert_array_equal(places, firsts[kind])


def test_these_tests_use_every_rule(player, monkeypatch):
    used, rule_for = set(), translation.rule_for
    monkeypatch.setattr(translation, "rule_for", lambda operator: used.add(rule := rule_for(operator)) or rule)
    x = torch.rand(6, 5, 3)
    for function in (*FUNCTIONS.values(), *OF_A_CUBE.values()):
        played(player, with_gradients(function), [x])
    for function in (*OF_TWO.values(), lambda x, y: torch.addmm(x[0] @ y[0].T, x[1], y[1].T)):
        played(player, with_gradients(function), [x, x.clone()])
    played(player, lambda x: x.clone().index_put_((ROWS,), x[:4]), [x])

    assert [name for name, rule in RULES.items() if rule not in used] == []
