"""Models of one node, run by onnxfit and by onnxruntime.

assert_matches_onnxruntime("Softmax", [floats(2, 3, 4)], opset=11, axis=1)
assert_matches_onnxruntime("Clip", [floats(5), None, Constant(np.float32(0.5))], opset=13)
"""

from dataclasses import dataclass

import numpy as np
from onnx import ValueInfoProto, helper, numpy_helper

from onnxfit.graph.lowering import lower
from onnxfit.graph.onnxruntime import open_session
from onnxfit.runtime.module import OnnxModule
from onnxfit.runtime.values import to_numpy, value_of


@dataclass
class Constant:
    """An input that the model stores as an initializer. A bare array is fed, and None leaves an input out."""

    array: np.ndarray


def floats(*shape, dtype=np.float32, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def ints(*values):
    """A constant int64 vector, such as a shape or a list of axes."""
    return Constant(np.array(values, np.int64))


def one_node(op_type, inputs, *, opset, n_outputs=1, domain="", **attributes):
    """The model and its feeds. Inputs are named x0, x1, ... and outputs y0, y1, ..."""
    names = ["" if value is None else f"x{position}" for position, value in enumerate(inputs)]
    feeds, initializers = {}, []
    for name, value in zip(names, inputs, strict=True):
        if isinstance(value, Constant):
            initializers.append(numpy_helper.from_array(np.asarray(value.array), name))
        elif value is not None:
            feeds[name] = np.asarray(value)
    declared = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
        for name, array in feeds.items()
    ]
    outputs = [f"y{position}" for position in range(n_outputs)]
    node = helper.make_node(op_type, names, outputs, domain=domain, **attributes)
    graph = helper.make_graph([node], op_type, declared, [ValueInfoProto(name=name) for name in outputs], initializers)
    opsets = [helper.make_opsetid(*entry) for entry in ({"": 17} | {domain: opset}).items()]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10), feeds


def run_onnxfit(model, feeds):
    outputs = OnnxModule(lower(model))({name: value_of(array.copy()) for name, array in feeds.items()})
    return [to_numpy(value) for value in outputs.values()]


def run_onnxruntime(model, feeds):
    return open_session(model.SerializeToString()).run(None, feeds)


def assert_same(found, expected, *, rtol=1e-4, atol=1e-5):
    """Values, types and shapes, of arrays, nested lists of them, and None."""
    if expected is None:
        assert found is None
    elif isinstance(expected, list | tuple):
        assert isinstance(found, list)
        for one_found, one_expected in zip(found, expected, strict=True):
            assert_same(one_found, one_expected, rtol=rtol, atol=atol)
    else:
        expected = np.asarray(expected)
        assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
        if expected.dtype.kind in "biuO":
            np.testing.assert_array_equal(found, expected)
        else:
            np.testing.assert_allclose(found.astype(np.float64), expected.astype(np.float64), rtol=rtol, atol=atol)


def assert_matches_onnxruntime(op_type, inputs, *, rtol=1e-4, atol=1e-5, **node):
    model, feeds = one_node(op_type, inputs, **node)
    assert_same(run_onnxfit(model, feeds), run_onnxruntime(model, feeds), rtol=rtol, atol=atol)
