"""The work before a job's first step, and after its last, grows no faster than the graph does."""

import cProfile
import pstats

import numpy as np
import pytest
from onnx import TensorProto

from tests import models
from tests.models import model_of, node, random, value

WIDTH, TOKENS, WORDS, ROWS = 8, 6, 20, 8
GIVEN_RATE = {"optimizer": {"kind": "adam", "learning_rate": 1e-4}, "epochs": 1}


class Builder:
    def __init__(self):
        self.nodes, self.stored = [], {}

    def add(self, operator, *inputs, **attributes):
        names = [each if isinstance(each, str) else self.store(each) for each in inputs]
        self.nodes.append(node(operator, names, [output := f"value{len(self.nodes)}"], **attributes))
        return output

    def store(self, values, prefix="constant"):
        self.stored[name := f"{prefix}{len(self.stored)}"] = values
        return name

    def weight(self, *shape, prefix="weight", mean=0):
        return self.store(mean + random(len(self.stored), *shape, scale=0.1), prefix)

    def dense(self, x, width=WIDTH, prefix="weight"):
        return self.add("Add", self.add("MatMul", x, self.weight(WIDTH, width, prefix=prefix)), self.weight(width))


def dense(layers):
    """Its rate is left to onnxfit, which first asks whether the solver suits it."""
    return models.mlp((10, *[WIDTH] * layers, 1)), models.regression(ROWS), {}


def convolutional(layers):
    graph, x = Builder(), "X"
    for _ in range(layers):
        y = graph.add("Conv", x, graph.weight(WIDTH, WIDTH, 3, 3), pads=[1] * 4)
        y = graph.add("BatchNormalization", y, *(graph.weight(WIDTH, mean=mean) for mean in (1, 0, 0, 1)))
        x = graph.add("Add", x, graph.add("Tanh", y))
    scores = graph.dense(graph.add("Flatten", graph.add("GlobalAveragePool", x)), 3)
    model = model_of(graph.nodes, {"X": ["N", WIDTH, 4, 4]}, {scores: ["N", 3]}, graph.stored)
    data = {"X": random(0, ROWS, WIDTH, 4, 4), "target": np.arange(ROWS) % 4}
    return model, data, {"head": {"kind": "replace"}, **GIVEN_RATE}


def decoder(layers):
    """Each layer has an input and an output for its cache, and a normalisation that is spelt out."""
    graph = Builder()
    inputs, outputs = [value("input_ids", ["N", "T"], TensorProto.INT64)], []
    x = graph.add("Gather", graph.weight(WORDS, WIDTH), "input_ids")
    for layer in range(layers):
        centred = graph.add("Sub", x, graph.add("ReduceMean", x, axes=[-1]))
        variance = graph.add("ReduceMean", graph.add("Pow", centred, np.float32(2)), axes=[-1])
        normal = graph.add("Div", centred, graph.add("Sqrt", graph.add("Add", variance, np.float32(1e-5))))
        normal = graph.add("Add", graph.add("Mul", normal, graph.weight(WIDTH, mean=1)), graph.weight(WIDTH))
        past, present = f"past_key_values.{layer}.key", f"present.{layer}.key"
        inputs.append(value(past, ["N", "past_sequence_length", WIDTH]))
        outputs.append(value(present, ["N", "total_sequence_length", WIDTH]))
        graph.nodes.append(node("Concat", [past, graph.dense(normal)], [present], axis=1))
        keys = graph.add("Transpose", present, perm=[0, 2, 1])
        shares = graph.add("Softmax", graph.add("MatMul", graph.dense(normal, prefix="query"), keys))
        x = graph.add("Add", x, graph.add("MatMul", shares, present))
    graph.nodes.append(node("Identity", [graph.dense(x, WORDS)], ["logits"]))
    model = model_of(graph.nodes, inputs, [value("logits", ["N", "T", WORDS]), *outputs], graph.stored)
    data = {"input_ids": np.random.default_rng(0).integers(0, WORDS, (ROWS, TOKENS))}
    return model, data, {"lora": {"match": ["query*"], "rank": 2}, **GIVEN_RATE}


def calls_by_function(bench, network, layers):
    """Counts the calls of onnxfit's functions, from the upload to the result. A generator counts for each item."""
    model, data, spec = network(layers)
    with cProfile.Profile() as profile:
        if "optimizer" in spec:
            bench.train(model, data, **spec)
        else:
            bench.check(model, data)
    return {place: calls for place, (_, calls, *_) in pstats.Stats(profile).stats.items() if "/onnxfit/" in place[0]}


@pytest.mark.parametrize("network", [dense, convolutional, decoder])
def test_no_function_is_called_more_often_than_in_proportion_to_the_layers(bench, network):
    few, many = (calls_by_function(bench, network, layers) for layers in (8, 32))

    # Four times the layers would give sixteen times the calls of anything that is done for each pair of them.
    assert {place: (calls, many[place]) for place, calls in few.items() if many.get(place, 0) > 6 * calls + 32} == {}
