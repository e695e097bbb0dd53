"""Small models and data for tests."""

from itertools import pairwise

import numpy as np
from onnx import TensorProto, helper, numpy_helper

node = helper.make_node


def value(name, shape, kind=TensorProto.FLOAT):
    return helper.make_tensor_value_info(name, kind, shape)


def random(seed, *shape, scale=0.4, dtype=np.float32):
    return (scale * np.random.default_rng(seed).standard_normal(shape)).astype(dtype)


def model_of(nodes, inputs, outputs, stored=None, opset=17, domains=None, **options):
    """`inputs` and `outputs` map names to float shapes, or are lists of `value`s."""
    inputs, outputs = (
        [value(*each) for each in part.items()] if isinstance(part, dict) else part for part in (inputs, outputs)
    )
    tensors = [numpy_helper.from_array(np.asarray(array), name) for name, array in (stored or {}).items()]
    opsets = [helper.make_opsetid(*each) for each in ({"": opset} | (domains or {})).items()]
    graph = helper.make_graph(nodes, "test", inputs, outputs, tensors)
    return helper.make_model(graph, opset_imports=opsets, **{"ir_version": 10} | options)


def mlp(sizes=(10, 10, 10, 1), ending=None, dtype=np.float32, seed=0):
    """From `X` to `output`, with weights `W0`, `b0`, `W1`, … `ending` is an operator to finish with."""
    nodes, stored, last = [], {}, "X"
    for layer, shape in enumerate(pairwise(sizes)):
        stored[f"W{layer}"] = random([seed, layer, 0], *shape, dtype=dtype)
        stored[f"b{layer}"] = random([seed, layer, 1], shape[1], dtype=dtype)
        if layer:
            nodes.append(node("Tanh", [last], [last := f"hidden{layer}"]))
        nodes.append(node("MatMul", [last, f"W{layer}"], [f"product{layer}"], f"/layers.{layer}/MatMul"))
        nodes.append(node("Add", [f"product{layer}", f"b{layer}"], [last := f"sum{layer}"], f"/layers.{layer}/Add"))
    nodes.append(node(ending or "Identity", [last], ["output"]))
    kind = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    return model_of(nodes, [value("X", ["N", sizes[0]], kind)], [value("output", ["N", sizes[-1]], kind)], stored)


def regression(rows=100, features=10, seed=0):
    x = random([seed, 7], rows, features, scale=1)
    return {"X": x, "target": x @ random(8, features, 1) + np.float32(0.5)}


def classification(rows=120, features=10, classes=3, seed=0):
    x = random([seed, 7], rows, features, scale=1)
    return {"X": x, "target": (x @ random(9, features, classes)).argmax(axis=1)}


def initializers(model):
    return {tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
