"""Models with data, each with something that replicas could get wrong."""

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from tests import models
from tests.models import model_of, node, random, value


def normalised(rows=67, declared="N"):
    """Two BatchNorm layers, on inputs whose mean is far from zero."""
    nodes = [
        node("Conv", ["X", "kernel"], ["a"]),
        node("BatchNormalization", ["a", "gain", "shift", "mean", "variance"], ["b"], momentum=0.8),
        node("Tanh", ["b"], ["c"]),
        node("Flatten", ["c"], ["d"]),
        node("MatMul", ["d", "W"], ["e"]),
        node("BatchNormalization", ["e", "gain2", "shift2", "mean2", "variance2"], ["Y"]),
    ]
    stored = {"kernel": random(0, 2, 2, 3, 3), "W": random(1, 32, 3)}
    for at, name in enumerate(["gain", "shift", "mean", "variance"]):
        stored |= {name: 1 + random(at, 2, scale=0.1), f"{name}2": 1 + random(at, 3, scale=0.1)}
    model = model_of(nodes, {"X": [declared, 2, 6, 6]}, {"Y": [declared, 3]}, stored)
    return model, {"X": random(2, rows, 2, 6, 6, scale=1) + 5, "target": random(3, rows, 3)}


def weighted(rows=70):
    """In order, the first half of one batch of 16 has no weight, and so has all of another."""
    weights = np.resize(np.float32([0.5, 1, 2, 5, 0]), rows)
    weights[:8] = weights[32:48] = 0
    return models.mlp(), models.regression(rows) | {"w": weights}


def tagged(rows=70):
    """A label for each token, of which ever more are ignored."""
    nodes = [node("Gather", ["table", "ids"], ["a"]), node("MatMul", ["a", "W"], ["Y"])]
    stored = {"table": random(0, 30, 4), "W": random(1, 4, 3)}
    model = model_of(nodes, [value("ids", ["N", 5], TensorProto.INT64)], {"Y": ["N", 5, 3]}, stored)
    chance = np.random.default_rng(0)
    labels = np.where(
        chance.random((rows, 5)) < np.linspace(0, 1, rows)[:, None], -100, chance.integers(3, size=(rows, 5))
    )
    return model, {"ids": chance.integers(30, size=(rows, 5)), "target": labels}


def with_its_own_loss(reduce, noise=0):
    model, data = models.mlp(), models.regression(70)
    data["label"] = data.pop("target")
    model.graph.input.append(value("label", ["N", 1]))
    model.graph.output.append(value("loss", []))
    nodes = [node("Sub", ["output", "label"], ["d"]), node("Mul", ["d", "d"], ["squares"])]
    if noise:
        nodes[:1] = [
            node("RandomNormalLike", ["output"], ["noise"], scale=float(noise)),
            node("Sum", ["output", "label", "noise"], ["d"]),
        ]
    model.graph.node.extend([*nodes, node(reduce, ["squares"], ["loss"], keepdims=0)])
    return model, data


def with_a_hinge(level):
    """Its own loss is a sum, to which only labels above `level` add."""
    model, data = with_its_own_loss("ReduceSum")
    model.graph.initializer.append(numpy_helper.from_array(np.float32(level), "level"))
    model.graph.node.pop()
    nodes = [node("Greater", ["label", "level"], ["counts"]), node("Cast", ["counts"], ["mask"], to=TensorProto.FLOAT)]
    nodes += [node("Mul", ["squares", "mask"], ["kept"]), node("ReduceSum", ["kept"], ["loss"], keepdims=0)]
    model.graph.node.extend(nodes)
    data["label"] = np.float32(np.arange(70) >= 40)[:, None]
    return model, data


def branching_by_row(rows=41):
    """It takes one row at a time, and most take the same branch. So some replicas, or all, lack a gradient."""

    def branch(name):
        return helper.make_graph([node("MatMul", ["X", name], [f"by_{name}"])], name, [], [value(f"by_{name}", [1, 1])])

    nodes = [
        node("ReduceSum", ["X"], ["sum"], keepdims=0),
        node("Greater", ["sum", "level"], ["is_high"]),
        node("If", ["is_high"], ["Y"], then_branch=branch("A"), else_branch=branch("B")),
    ]
    stored = {"A": random(0, 10, 1), "B": random(1, 10, 1), "level": np.float32(3)}
    return model_of(nodes, {"X": [1, 10]}, {"Y": [1, 1]}, stored), models.regression(rows)
