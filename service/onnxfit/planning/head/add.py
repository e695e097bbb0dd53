"""Puts a pooling step and a linear layer on an output, as a further output."""

from collections.abc import Iterable

import numpy as np
from onnx import TensorProto, helper

from onnxfit.data.feeds import TokenMask
from onnxfit.graph.ir import Program
from onnxfit.graph.protos import import_standard_domain
from onnxfit.graph.stored import Array
from onnxfit.planning.head.editing import GraphEditor
from onnxfit.planning.head.replace import fresh_rows

_FEATURES_FIRST = ("Conv", "ConvTranspose", "FusedConv", "MaxPool", "AveragePool", "GlobalAveragePool")
_FEATURES_LAST = ("MatMul", "Gemm", "FusedMatMul", "Gather", "LSTM", "GRU", "RNN")
_AXES_ARE_AN_INPUT_SINCE = {"ReduceSum": 13, "ReduceMean": 18}


def feature_axis(program: Program, name: str) -> int | None:
    """Find the axis of a value that holds its features: 1 or -1, as the nearest layer left it.

    Returns None if the graph does not show it.
    """
    orders, reshaped = [], False
    while (node := program.producers.get(name)) and node.op_type not in (*_FEATURES_FIRST, *_FEATURES_LAST):
        if "LayerNormalization" in node.op_type:
            break
        if node.op_type == "Transpose":
            orders.append(node.attributes.get("perm"))
        reshaped = reshaped or node.op_type in ("Reshape", "Flatten")
        name = next((source for source in node.inputs if source and not program.is_constant(source)), "")
    if node is None or (reshaped and node.op_type in _FEATURES_FIRST):
        return None
    axis = 1 if node.op_type in _FEATURES_FIRST else -1
    for order in reversed(orders):
        if not order:
            return None
        axis = order.index(axis % len(order))
        if axis == len(order) - 1:
            axis = -1
    return axis if axis in (1, -1) else None


def add_head(
    editor: GraphEditor, source: str, sample: Array, pooling: str, mask: TokenMask | None, classes: int, seed: int
) -> tuple[str, list[str]]:
    """Add a head on top of the output `source`. Returns the new output's name, and the names of its weights.

    `sample` holds the values of `source` on some rows.
    """
    import_standard_domain(editor.proto)
    # A sum over many tokens or pixels overflows in half precision.
    dtype = np.dtype(np.float64 if sample.dtype == np.float64 else np.float32)
    kind = helper.np_dtype_to_tensor_dtype(dtype)
    features = source
    if sample.dtype != dtype:
        features = editor.add("Cast", [source], to=TensorProto.FLOAT)
    if pooling == "first":
        features = editor.add("Gather", [features, editor.store("head.position", np.array(0, np.int64))], axis=1)
    elif pooling == "global_average":
        features = _reduce(editor, "ReduceMean", features, range(2, sample.ndim))
    elif pooling == "mean" and mask:
        shape = editor.store("head.mask_shape", np.array([0, 0, 1], np.int64))
        is_real = mask.name
        if mask.marks_padding:
            is_real = editor.add("Not", [editor.add("Cast", [mask.name], to=TensorProto.BOOL)])
        kept = editor.add("Reshape", [editor.add("Cast", [is_real], to=kind), shape])
        total = _reduce(editor, "ReduceSum", editor.add("Mul", [features, kept]), [1])
        tiny = editor.store("head.epsilon", np.array(1e-9, dtype))  # for a row that is all padding
        features = editor.add("Div", [total, editor.add("Add", [_reduce(editor, "ReduceSum", kept, [1]), tiny])])
    elif pooling == "mean":
        features = _reduce(editor, "ReduceMean", features, range(1, sample.ndim - 1))

    width = sample.shape[1 if pooling == "global_average" else -1]
    weight = editor.store("head.weight", fresh_rows(classes, width, seed).T.astype(dtype))
    bias = editor.store("head.bias", np.zeros(classes, dtype))
    output = editor.add("Add", [editor.add("MatMul", [features, weight]), bias], editor.unused("logits"))
    declared = next(value for value in editor.graph.output if value.name == source).type.tensor_type.shape.dim
    leading = [dim.dim_value or dim.dim_param or None for dim in declared] or [None] * sample.ndim
    shape_out = [*leading[:1], classes]
    if pooling == "none":
        shape_out = [*leading[: sample.ndim - 1], classes]
    editor.graph.output.append(helper.make_tensor_value_info(output, kind, shape_out))
    return output, [weight, bias]


def _reduce(editor: GraphEditor, op_type: str, value: str, axes: Iterable[int]) -> str:
    if editor.opset < _AXES_ARE_AN_INPUT_SINCE[op_type]:
        return editor.add(op_type, [value], axes=list(axes), keepdims=0)
    return editor.add(op_type, [value, editor.store("head.axes", np.array(list(axes), np.int64))], keepdims=0)
