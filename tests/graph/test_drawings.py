import time
from xml.etree import ElementTree

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

from onnxfit.graph import files
from onnxfit.schemas.tasks import DrawModel
from tests.models import mlp, model_of, node, random, value


@pytest.fixture
def draw(tmp_path):
    def run(model, format):
        (tmp_path / "upload").write_bytes(model.SerializeToString())
        return DrawModel(tmp_path / "upload", format, tmp_path).run().read_text()

    return run


def texts(drawing):
    return [each.text for each in ElementTree.fromstring(drawing).findall(".//{*}text")]


def nested():
    """An If whose branches read from outside, and one of which calls a function."""
    slope = helper.make_attribute_ref("alpha", helper.AttributeProto.FLOAT)
    slope.ref_attr_name = "slope"
    leaky = node("LeakyRelu", ["a"], ["b"])
    leaky.attribute.append(slope)
    function = helper.make_function("my", "Leak", ["a"], ["b"], [leaky], [helper.make_opsetid("", 17)], ["slope"])
    branches = {
        "then_branch": helper.make_graph([node("MatMul", ["X", "W"], ["t"])], "t", [], [value("t", ["N", 3])]),
        "else_branch": helper.make_graph(
            [node("Leak", ["X"], ["e"], domain="my", slope=0.5)], "e", [], [value("e", ["N", 3])]
        ),
    }
    inputs = [value("X", ["N", 3]), value("flag", [], TensorProto.BOOL)]
    nodes = [node("If", ["flag"], ["y"], **branches)]
    return model_of(nodes, inputs, {"y": ["N", 3]}, {"W": random(0, 3, 3)}, domains={"my": 1}, functions=[function])


def test_the_listing_has_types_shapes_and_attributes_but_no_weights(draw):
    nodes = [
        node("Gemm", ["X", "W"], ["h"], "dense", transB=1),
        node("Constant", [], ["bias"], value=numpy_helper.from_array(random(1, 4))),
        node("Add", ["h", "bias"], ["sum"]),
        node("Reshape", ["sum", "shape"], ["y"]),
    ]
    model = model_of(nodes, {"X": ["N", 9000]}, {"y": [None]}, {"W": random(0, 4, 9000), "shape": np.array([-1])})

    assert draw(model, "text").splitlines()[3:] == [
        "graph test:",
        "  inputs:",
        "    X: float32[N, 9000]",
        "  outputs:",
        "    y: float32[?]",
        "  stored:",
        "    W: float32[4, 9000]",
        "    shape: int64[1] = [-1]",
        "  nodes:",
        "    h: float32[N, 4] = Gemm(X, W, transB=1)  # dense",
        "    bias: float32[4] = Constant(value=float32[4])",
        "    sum: float32[N, 4] = Add(h, bias)",
        "    y: float32[?] = Reshape(sum, shape)",
    ]


def test_the_listing_indents_subgraphs_and_functions(draw):
    lines = draw(nested(), "text").splitlines()

    assert "      then_branch:" in lines
    assert "          e: float32[N, 3] = my.Leak(X, slope=0.5)" in lines
    assert "function my.Leak:" in lines
    assert "    b = LeakyRelu(a, alpha=@slope)" in lines


def test_weights_are_folded_into_their_nodes_and_edges_carry_shapes(draw):
    dot = draw(mlp((4, 7)), "dot")

    assert r'label="MatMul\nW0: float32[4, 7]"' in dot
    assert dot.count("->") == 4
    assert dot.count('[label="[N, 7]"]') == 2


def test_pictures_leave_out_attributes_that_equal_their_default(draw):
    model = model_of([node("Gemm", ["X", "X"], ["y"], alpha=1.0, transB=1)], {"X": [2, 2]}, {"y": [2, 2]})

    assert r'label="Gemm\ntransB=1"' in draw(model, "dot")


def test_pictures_hold_subgraphs_and_functions(draw):
    shown = texts(draw(nested(), "svg"))

    assert {"If", "then_branch", "else_branch", "W: float32[3, 3]", "Leak", "LeakyRelu"} <= set(shown)
    assert shown.count("X") == 3
    assert draw(nested(), "dot").count("subgraph") == 5


def test_unknown_operators_and_awkward_names_are_shown(draw):
    name = '<a b="c">\\\x07'
    nodes = [node("Relu", ["h"], ["y"]), node("Odd", [name], ["h"], name, domain="nobody", note=b"\xff<")]
    model = model_of(nodes, {name: [name]}, {"y": None}, domains={"nobody": 1})

    assert {'<a b="c">\\\\x07', "Odd", 'note="\\xff<"'} <= set(texts(draw(model, "svg")))
    assert "\x07" not in draw(model, "text") + draw(model, "dot")


def test_a_zipped_model_is_listed_like_a_plain_one(draw, bench, tmp_path, monkeypatch):
    plain = draw(mlp((100, 100)), "text")
    monkeypatch.setattr(files, "LARGEST_PROTO", 10_000)
    onnx.save(mlp((100, 100)), tmp_path / "m.onnx", save_as_external_data=True, location="m.data")
    stored = bench.inspect(tmp_path / "m.onnx")

    assert stored.zipped
    assert DrawModel(stored.path, "text", tmp_path).run().read_text() == plain


def test_a_transformer_of_two_thousand_nodes_is_drawn_in_seconds(draw):
    nodes, x = [node("Neg", ["mask"], ["bias"])], "X"

    def add(op_type, *inputs):
        nodes.append(node(op_type, inputs, [f"v{len(nodes)}"]))
        return nodes[-1].output[0]

    for _ in range(125):
        normal = add("LayerNormalization", x, "scale")
        query, key, values = (add("MatMul", normal, "W") for _ in range(3))
        scores = add("Softmax", add("Add", add("MatMul", query, add("Transpose", key)), "bias"))
        x = add("Add", x, add("MatMul", add("MatMul", scores, values), "W"))
        x = add("Add", x, add("MatMul", add("Relu", add("MatMul", add("LayerNormalization", x, "scale"), "W")), "W"))
    stored = {"W": random(0, 8, 8), "scale": random(1, 8)}
    model = model_of(nodes, {"X": ["T", 8], "mask": ["T", "T"]}, {x: ["T", 8]}, stored)

    start = time.process_time()
    drawing = draw(model, "svg")

    assert time.process_time() - start < 5
    assert texts(drawing).count("Softmax") == 125
    assert int(ElementTree.fromstring(drawing).get("width")) < 1500
