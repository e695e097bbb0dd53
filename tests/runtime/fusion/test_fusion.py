"""Expanded layers run as single kernels, and groups that only look like them do not."""

import numpy as np
import pytest
import torch

from onnxfit.runtime.interpreter import NodeFailed
from onnxfit.runtime.values import Known
from tests.runtime.fusion.expanded_forms import Form
from tests.runtime.ops.forms.one_node import floats

X = {"x": floats(2, 6, 6), "other": floats(2, 6, 6, seed=1)}
STORED = {"g": floats(6), "b": floats(6, seed=1), "W": floats(6, 6), "last": np.array([-1])}
NORM = """
    mean = ReduceMean<axes=[-1]>(x); centred = Sub(x, mean); square = Pow(centred, two)
    variance = ReduceMean<axes=[-1]>(square); lifted = Add(variance, eps); root = Sqrt(lifted)
    unit = Div(centred, root); scaled = Mul(unit, g); y = Add(scaled, b)
"""
RMS = """
    square = Pow(x, two); mean = ReduceMean<axes=[-1]>(square); lifted = Add(mean, eps); root = Sqrt(lifted)
    inverse = Div(one, root); unit = Mul(x, inverse); y = Mul(g, unit)
"""
GELU = "inner = Div(x, root2); curve = Erf(inner); gate = Add(curve, one); twice = Mul(x, gate); y = Mul(twice, half)"
TANH_GELU = """
    cube = Pow(x, three); bent = Mul(bend, cube); sum = Add(x, bent); inner = Mul(sum, slope); curve = Tanh(inner)
    gate = Add(one, curve); halved = Mul(x, half); y = Mul(halved, gate)
"""
FACTORED_GELU = """
    line = Mul(x, slope); a = Mul(x, bend); c = Mul(a, x); sum = Add(c, one); inner = Mul(line, sum)
    curve = Tanh(inner); gate = Add(one, curve); share = Mul(gate, half); y = Mul(x, share)
"""
DENSE = "product = MatMul(x, W); y = Add(b, product)"


def form(text, stored=None, trained=(), **options):
    return Form(text, X, STORED | (stored or {}), ["g", "b", "W", *trained], **options)


@pytest.mark.parametrize(
    ("text", "options"),
    [
        (NORM, {}),
        (NORM.replace("[-1]", "[2]"), {"opset": 11}),
        (NORM.replace("[-1]", "[2, 1]"), {}),
        (NORM.replace("<axes=[-1]>(x)", "(x, last)").replace("<axes=[-1]>(square)", "(square, last)"), {"opset": 18}),
        (NORM.replace("Pow(centred, two)", "Mul(centred, centred)").replace("unit, g", "g, unit"), {}),
        (NORM.replace("unit = Div(centred", "again = Sub(x, mean); unit = Div(again"), {}),
        (NORM.replace("root = Sqrt(lifted)", "root = Pow(lifted, minus_half)").replace("Div", "Mul"), {}),
        (NORM.replace("scaled, b", "scaled, other"), {}),
        (NORM.replace("unit, g", "unit, other"), {}),
        (NORM.replace("unit, g", "unit, unit"), {}),
        (NORM, {"stored": {"g": floats(6, 1)}}),
        (NORM, {"outputs": ["y", "unit"]}),
    ],
)
def test_layer_norm(text, options):
    assert "NativeLayerNorm" in form(text, **options).check()


@pytest.mark.parametrize(
    ("text", "options"),
    [
        (NORM.replace("[-1]", "[1]"), {}),
        (NORM.replace("[-1]>(square", "[1, 2]>(square"), {}),
        (NORM.replace("<axes=[-1]>", ""), {}),
        (NORM.replace("[-1]", "[1, 2], keepdims=0"), {"feeds": {"x": floats(6, 6, 6)}}),
        (NORM.replace("Sub(x, mean)", "Sub(mean, x)"), {}),
        (NORM.replace("Sub(x, mean)", "Sub(other, mean)"), {}),
        (NORM, {"stored": {"two": np.float32(4)}}),
        (NORM, {"stored": {"eps": np.linspace(0.1, 1, 6, dtype=np.float32)}}),
        (NORM, {"stored": {"eps": np.full((1, 1, 1, 1), 0.1, np.float32)}}),
        (NORM, {"trained": ["eps"]}),
        (NORM, {"outputs": ["y", "mean"]}),
        (NORM + "z = Neg(root)", {"outputs": ["y", "z"]}),
    ],
)
def test_what_only_looks_like_layer_norm(text, options):
    found = Form(text, options["feeds"], STORED) if "feeds" in options else form(text, **options)

    assert "NativeLayerNorm" not in found.check()


@pytest.mark.parametrize("text", [RMS, RMS.replace("Div(one, root)", "Reciprocal(root)")])
def test_rms_norm(text):
    assert "Sqrt" not in form(text).check()
    assert "Sqrt" in form(text.replace("[-1]", "[1]")).check()


@pytest.mark.parametrize(
    ("text", "kernel"),
    [
        (GELU, "Gelu"),
        (GELU.replace("Div(x, root2)", "Mul(over_root2, x)"), "Gelu"),
        ("cast = CastLike(root2, x);" + GELU.replace("root2", "cast"), "Gelu"),
        (TANH_GELU, "Gelu"),
        (TANH_GELU.replace("cube = Pow(x, three)", "square = Mul(x, x); cube = Mul(x, square)"), "Gelu"),
        (FACTORED_GELU, "Gelu"),
        ("gate = Sigmoid(x); y = Mul(gate, x)", "Silu"),
        (DENSE, "Addmm"),
    ],
)
def test_activations_and_dense_layers(text, kernel):
    assert kernel in form(text).check()


@pytest.mark.parametrize(
    ("text", "options"),
    [
        (GELU, {"stored": {"root2": np.float32(1.414)}}),
        (GELU, {"stored": {"half": np.full((1, 1, 1, 1), 0.5, np.float32)}}),
        (GELU, {"trained": ["half"]}),
        (GELU, {"outputs": ["y", "gate"]}),
        (GELU.replace("Div(x, root2)", "Div(root2, x)"), {}),
        (GELU.replace("Mul(x, gate)", "Mul(other, gate)"), {}),
        (TANH_GELU.replace("three", "two"), {}),
        ("gate = Sigmoid(x); y = Mul(gate, other)", {}),
        (DENSE, {"outputs": ["y", "product"]}),
        (DENSE, {"stored": {"b": floats(6, 1)}}),
        (DENSE, {"stored": {"W": floats(6)}}),
        (DENSE, {"stored": {"W": floats(2, 6, 6)}}),
        (DENSE.replace("b, product", "product, product"), {}),
    ],
)
def test_what_only_looks_like_them(text, options):
    steps = form(text, **options).check()

    assert not any(kernel in steps for kernel in ("Gelu", "Silu", "Addmm"))


def test_a_watched_pass_shows_every_node():
    found, seen = form(NORM), []
    found.fused(found.inputs(), watch=lambda node, _: seen.append(node.outputs[0]) or {})

    assert seen == [node.output[0] for node in found.model.graph.node]


def test_a_failure_names_its_own_node():
    found = form(DENSE, {"W": floats(5, 6)})

    with pytest.raises(NodeFailed, match="MatMul"):
        found.fused(found.inputs())


def test_arithmetic_on_constant_inputs_stays_on_the_host():
    found = form(GELU)
    ((group,),) = [found.fused.interpreter.fusions]

    assert group.rule.name == "gelu"
    assert found.fused({"x": (x := Known(torch.ones(3)))})["y"] is found.fused({"x": x})["y"]


@pytest.mark.parametrize("text", [NORM, RMS, GELU, DENSE])
def test_under_vmap_and_autocast(text):
    found, groups = form(text.replace("(x", "(hidden").join(["hidden = MatMul(x, W);", ""])), torch.randn(3, 2, 6, 6)
    wanted = torch.stack([found.plain({"x": each})["y"] for each in groups])

    torch.testing.assert_close(torch.func.vmap(lambda x: found.fused({"x": x})["y"])(groups), wanted)
    with torch.autocast("cpu", torch.bfloat16):
        low = found.fused({"x": groups[0]})["y"]
    torch.testing.assert_close(low.float(), wanted[0], rtol=0.1, atol=0.3)


GATED = "share = Sigmoid(x); bent = Mul(x, share); y = Mul(G, bent)"
ADAPTED = """
    product = MatMul(x, W); narrow = MatMul(x, A); scaled = Mul(narrow, half); update = MatMul(scaled, B)
    y = Add(product, update)
"""


@pytest.mark.parametrize(("gate", "is_one_kernel"), [((2, 6, 6), True), ((6,), False)])
def test_gated_silu(monkeypatch, gate, is_one_kernel):
    monkeypatch.setattr("onnxfit.runtime.kernels.gated_silu._LARGE", 1)
    assert ("_GatedSilu" in form(GATED, {"G": floats(*gate, seed=1)}, trained=["G"]).check()) == is_one_kernel


@pytest.mark.parametrize(
    ("text", "columns", "is_added_in_place"),
    [(ADAPTED, 6, True), (ADAPTED, 1, False), (ADAPTED.replace("(x, A)", "(other, A)"), 6, False)],
)
def test_dense_layer_with_a_low_rank_update(text, columns, is_added_in_place):
    factors = {"A": floats(6, 2, seed=2), "B": floats(2, columns, seed=3)}
    assert ("AddBackward" not in form(text, factors, trained=factors).check()) == is_added_in_place
