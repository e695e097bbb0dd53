"""Small models with data, each with something that a captured step could get wrong."""

import numpy as np
from onnx import TensorProto, helper

from tests import models
from tests.models import model_of, node, random, value


def noisy(rows=100):
    """With dropout, and statistics that the forward pass changes."""
    nodes = [
        node("BatchNormalization", ["X", "gain", "shift", "mean", "variance"], ["a"]),
        node("Dropout", ["a"], ["b"]),
        node("MatMul", ["b", "W"], ["Y"]),
    ]
    stored = {name: 1 + random(at, 10, scale=0.1) for at, name in enumerate(["gain", "shift", "mean", "variance"])}
    return model_of(nodes, {"X": ["N", 10]}, {"Y": ["N", 1]}, stored | {"W": random(5, 10, 1)}), models.regression(rows)


def looked_up(rows=100):
    nodes = [node("Gather", ["table", "ids"], ["a"]), node("Flatten", ["a"], ["b"]), node("MatMul", ["b", "W"], ["Y"])]
    stored = {"table": random(0, 50, 4), "W": random(1, 12, 1)}
    model = model_of(nodes, [value("ids", ["N", 3], TensorProto.INT64)], {"Y": ["N", 1]}, stored)
    return model, {"ids": np.random.default_rng(0).integers(40, size=(rows, 3)), "target": random(2, rows, 1)}


def padded(lengths, width=64):
    """The sum of each row's tokens under a mask."""
    nodes = [
        node("Gather", ["table", "ids"], ["vectors"]),
        node("Cast", ["mask"], ["kept"], to=TensorProto.FLOAT),
        node("Einsum", ["vectors", "kept"], ["sum"], equation="nte,nt->ne"),
        node("MatMul", ["sum", "W"], ["Y"]),
    ]
    inputs = [value(name, ["N", "T"], TensorProto.INT64) for name in ("ids", "mask")]
    model = model_of(nodes, inputs, {"Y": ["N", 1]}, {"table": random(0, 20, 4, scale=0.1), "W": random(1, 4, 1)})
    mask = (np.arange(width) < np.array(lengths)[:, None]).astype(np.int64)
    ids = np.random.default_rng(0).integers(20, size=mask.shape)
    return model, {"ids": ids, "mask": mask, "target": random(2, len(mask), 1)}


def with_positions(lengths, width):
    """As `padded`, with a vector for each position. As in BERT, the positions follow from the batch's shape."""
    model, data = padded(lengths, width)
    nodes = [
        node("Shape", ["ids"], ["shape"]),
        node("Gather", ["shape", "one"], ["length"]),
        node("Range", ["zero", "length", "one"], ["row"]),
        node("Expand", ["row", "shape"], ["positions"]),
        node("Gather", ["places", "positions"], ["of_places"]),
        node("Gather", ["table", "ids"], ["of_tokens"]),
        node("Add", ["of_tokens", "of_places"], ["vectors"]),
        *model.graph.node[1:],
    ]
    stored = {"places": random(3, width, 4, scale=0.1), "zero": np.int64(0), "one": np.int64(1)}
    return model_of(nodes, list(model.graph.input), {"Y": ["N", 1]}, models.initializers(model) | stored), data


def attending(rows=16, tokens=1024):
    """Few rows with many keys, which CUDA's kernels share out among blocks of threads."""
    nodes = [
        *(node("MatMul", ["X", f"to_{name}"], [name]) for name in "qkv"),
        node("Transpose", ["k"], ["keys"], perm=[0, 2, 1]),
        node("MatMul", ["q", "keys"], ["scores"]),
        node("Softmax", ["scores"], ["shares"]),
        node("MatMul", ["shares", "v"], ["Y"]),
    ]
    stored = {f"to_{name}": random(at, 32, 32, scale=0.2) for at, name in enumerate("qkv")}
    model = model_of(nodes, {"X": ["N", tokens, 32]}, {"Y": ["N", tokens, 32]}, stored)
    return model, {"X": random(3, rows, tokens, 32), "target": random(4, rows, tokens, 32)}


def recurrent(kind):
    gates = 8 * {"RNN": 1, "GRU": 3, "LSTM": 4}[kind]
    options = {"linear_before_reset": 1} if kind == "GRU" else {}
    nodes = [
        node("Transpose", ["X"], ["steps"], perm=[1, 0, 2]),
        node(kind, ["steps", "W", "R"], ["", "last"], hidden_size=8, **options),
        node("Squeeze", ["last", "first"], ["Y"]),
    ]
    stored = {"W": random(0, 1, gates, 3), "R": random(1, 1, gates, 8), "first": np.int64([0])}
    model = model_of(nodes, {"X": ["N", 5, 3]}, {"Y": ["N", 8]}, stored)
    return model, {"X": random(2, 64, 5, 3), "target": random(3, 64, 8)}


def branching():
    """Which weight a step trains depends on its batch."""

    def branch(name):
        return helper.make_graph(
            [node("MatMul", ["X", name], [f"by_{name}"])], name, [], [value(f"by_{name}", ["N", 1])]
        )

    nodes = [
        node("ReduceSum", ["X"], ["sum"], keepdims=0),
        node("Greater", ["sum", "zero"], ["is_positive"]),
        node("If", ["is_positive"], ["Y"], then_branch=branch("A"), else_branch=branch("B")),
    ]
    stored = {"A": random(0, 10, 1), "B": random(1, 10, 1), "zero": np.float32(0)}
    return model_of(nodes, {"X": ["N", 10]}, {"Y": ["N", 1]}, stored), models.regression(200)


def looping():
    """Each trip scales by its own number, which is a constant that is made anew in each pass."""
    nodes = [
        node("Cast", ["trip"], ["number"], to=TensorProto.FLOAT),
        node("Mul", ["X", "number"], ["scaled"]),
        node("Add", ["sum", "scaled"], ["next"]),
        node("Identity", ["going"], ["still"]),
    ]
    inputs = [value("trip", [], TensorProto.INT64), value("going", [], TensorProto.BOOL), value("sum", ["N", 10])]
    body = helper.make_graph(nodes, "body", inputs, [value("still", [], TensorProto.BOOL), value("next", ["N", 10])])
    nodes = [node("Loop", ["trips", "", "X"], ["a"], body=body), node("MatMul", ["a", "W"], ["Y"])]
    stored = {"trips": np.int64(3), "W": random(0, 10, 1)}
    return model_of(nodes, {"X": ["N", 10]}, {"Y": ["N", 1]}, stored), models.regression()


def taking_strings():
    nodes = [
        node("OneHotEncoder", ["colour"], ["a"], domain="ai.onnx.ml", cats_strings=["red", "green", "blue"]),
        node("MatMul", ["a", "W"], ["Y"]),
    ]
    inputs = [value("colour", ["N"], TensorProto.STRING)]
    model = model_of(nodes, inputs, {"Y": ["N", 1]}, {"W": random(0, 3, 1)}, domains={"ai.onnx.ml": 1})
    return model, {"colour": np.resize(["red", "green", "blue"], 100), "target": random(1, 100, 1)}


def weights_of(job):
    return models.initializers(job.model)
