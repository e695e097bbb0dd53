"""Small quantised models in every form, made by onnxruntime's own tools wherever it has one."""

import logging
import tempfile
from functools import cache, partial
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnx import TensorProto
from onnxruntime import quantization
from onnxruntime.quantization import QuantFormat, QuantType
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

from tests.models import model_of, node, random, value

CLASSES = 4
MICROSOFT = {"com.microsoft": 1}


def dense(ending="Identity", opset=17, width=48):
    """From `X` with 40 features, which no block size divides, through a MatMul and a Gemm to `Y`."""
    nodes = [
        node("MatMul", ["X", "W0"], ["product"], "first"),
        node("Add", ["product", "b0"], ["sum"]),
        node("Relu", ["sum"], ["hidden"]),
        node("MatMul", ["hidden", "W1"], ["wide"], "second"),
        node("LeakyRelu", ["wide"], ["features"]),
        node("Gemm", ["features", "W2", "b2"], ["Y" if ending == "Identity" else "scores"], "last", transB=1),
    ]
    if ending != "Identity":
        nodes.append(node(ending, ["scores"], ["Y"]))
    shapes = {"W0": (40, width), "b0": (width,), "W1": (width, width), "W2": (CLASSES, width), "b2": (CLASSES,)}
    stored = {name: random(seed, *shape, scale=0.2) for seed, (name, shape) in enumerate(shapes.items())}
    return model_of(nodes, {"X": ["N", 40]}, {"Y": ["N", CLASSES]}, stored, opset)


def convolutional():
    """Takes the same `X`, and has each operator that onnxruntime's quantiser turns into one on integers."""
    nodes = [
        node("Reshape", ["X", "picture"], ["image"]),
        node("Conv", ["image", "K0", "c0"], ["raw"], "stem", pads=[1] * 4),
        node("Relu", ["raw"], ["stem_out"]),
        node("Pad", ["stem_out", "margins"], ["padded"]),
        node("Conv", ["padded", "K1", "c1"], ["branch"], "branch"),
        node("Sigmoid", ["branch"], ["gate"]),
        node("Mul", ["branch", "gate"], ["gated"]),
        node("Add", ["gated", "stem_out"], ["residual"]),
        node("Resize", ["residual", "", "twice"], ["larger"], mode="linear"),
        node("MaxPool", ["larger"], ["peaks"], kernel_shape=[2, 2], strides=[2, 2]),
        node("AveragePool", ["larger"], ["means"], kernel_shape=[2, 2], strides=[2, 2]),
        node("Concat", ["peaks", "means"], ["both"], axis=1),
        node("Conv", ["both", "K2", "c2"], ["mixed"], "mix"),
        node("GlobalAveragePool", ["mixed"], ["pooled"]),
        node("Reshape", ["pooled", "flat"], ["features"]),
        node("Gemm", ["features", "W", "b"], ["Y"], "last"),
    ]
    shapes = {"K0": (12, 10, 3, 3), "K1": (12, 12, 3, 3), "K2": (16, 24, 1, 1), "W": (16, CLASSES)}
    shapes |= {"c0": (12,), "c1": (12,), "c2": (16,), "b": (CLASSES,)}
    stored = {name: random(seed, *shape, scale=0.2) for seed, (name, shape) in enumerate(shapes.items())}
    stored |= {
        "picture": [0, 10, 2, 2],
        "flat": [0, 16],
        "margins": [0, 0, 1, 1] * 2,
        "twice": np.float32([1, 1, 2, 2]),
    }
    return model_of(nodes, {"X": ["N", 40]}, {"Y": ["N", CLASSES]}, stored)


def recurrent():
    nodes = [
        node("Reshape", ["X", "steps"], ["rows"]),
        node("Transpose", ["rows"], ["sequence"], perm=[1, 0, 2]),
        node("LSTM", ["sequence", "W", "R", "B"], ["", "state"], "lstm", hidden_size=16),
        node("Reshape", ["state", "flat"], ["features"]),
        node("MatMul", ["features", "V"], ["Y"], "last"),
    ]
    shapes = {"W": (1, 64, 20), "R": (1, 64, 16), "B": (1, 128), "V": (16, CLASSES)}
    stored = {name: random(seed, *shape, scale=0.2) for seed, (name, shape) in enumerate(shapes.items())}
    return model_of(nodes, {"X": ["N", 40]}, {"Y": ["N", CLASSES]}, stored | {"steps": [0, 2, 20], "flat": [-1, 16]})


def encoder(fused=False, opset=17):
    """From `ids` through a table, and if `fused`, through onnxruntime's embedding and attention operators."""
    nodes = [node("Gather", ["table", "ids"], ["tokens"], "lookup")]
    shapes = {"table": (600, 32), "V": (32, CLASSES)}
    if fused:
        embedding = ["ids", "", "table", "positions", "", "gain", "shift"]
        nodes = [
            node("EmbedLayerNormalization", embedding, ["embedded", "count"], "embed", domain="com.microsoft"),
            node("Attention", ["embedded", "QKV", "qkv"], ["tokens"], "attend", domain="com.microsoft", num_heads=2),
        ]
        shapes |= {"positions": (6, 32), "gain": (32,), "shift": (32,), "QKV": (32, 96), "qkv": (96,)}
    nodes += [node("ReduceSum", ["tokens", "axes"], ["sum"], keepdims=0), node("MatMul", ["sum", "V"], ["Y"], "last")]
    stored = {name: random(seed, *shape, scale=0.2) for seed, (name, shape) in enumerate(shapes.items())}
    inputs, outputs = [value("ids", ["N", 6], TensorProto.INT32)], [value("Y", ["N", CLASSES])]
    model = model_of(nodes, inputs, outputs, stored | {"axes": [1]}, opset, MICROSOFT)
    model.graph.value_info.extend(value(name, None) for name in ("tokens", "sum"))
    return model


def rows_for(model, count=256, seed=0, spread=1.0):
    """Rows with labels that any of these models can learn. `spread` widens the features beyond the calibration's."""
    if model.graph.input[0].name == "ids":
        ids = np.random.default_rng(seed).integers(0, 8, (count, 6), np.int32)
        ids[:, 1:] = np.where(ids[:, 1:] < 4, ids[:, :1], ids[:, 1:] + 8)
        return {"ids": ids, "target": ids[:, 0].astype(np.int64) % CLASSES}
    x = random([seed, 7], count, 40, scale=1)
    return {"X": x * np.float32(spread), "target": x.reshape(count, 10, 4).sum(axis=2)[:, :CLASSES].argmax(axis=1)}


def _through_files(quantise, model):
    with tempfile.TemporaryDirectory() as folder:
        onnx.save(model, source := Path(folder, "float.onnx"))
        logging.disable(logging.WARNING)
        try:
            quantise(source, target := Path(folder, "small.onnx"))
        finally:
            logging.disable(logging.NOTSET)
        return onnx.load(target)


def static(model, rows=None, **options):
    rows = rows or rows_for(model, 64, seed=9)

    class Rows(quantization.CalibrationDataReader):
        batches = iter([{each.name: rows[each.name] for each in model.graph.input}])

        def get_next(self):
            return next(self.batches, None)

    return _through_files(partial(quantization.quantize_static, calibration_data_reader=Rows(), **options), model)


def integer_operators(model, **options):
    return static(model, **{"quant_format": QuantFormat.QOperator, "activation_type": QuantType.QUInt8} | options)


def dynamic(model, **options):
    return _through_files(partial(quantization.quantize_dynamic, **options), model)


def in_blocks(model, block_size=16, **options):
    logging.disable(logging.WARNING)
    try:
        quantiser = MatMulNBitsQuantizer(model, block_size=block_size, **options)
        quantiser.process()
    finally:
        logging.disable(logging.NOTSET)
    return quantiser.model.model


def optimised(model):
    """As onnxruntime saves it after its own fusions."""

    def save(source, target):
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
        options.optimized_model_filepath, options.log_severity_level = str(target), 3
        onnxruntime.InferenceSession(source, options)

    return _through_files(save, model)


def in_half_precision(model):
    from onnxruntime.transformers.float16 import convert_float_to_float16

    return convert_float_to_float16(model, keep_io_types=True)


_FLOAT_WEIGHTS = {"AddQDQPairToWeight": True, "QuantizeBias": False}
_UNSIGNED = {"activation_type": QuantType.QUInt8, "weight_type": QuantType.QUInt8}
_FORMS = {
    "pairs": lambda: static(convolutional()),
    "pairs per channel": lambda: static(convolutional(), per_channel=True),
    "pairs, unsigned": lambda: static(dense(), per_channel=True, **_UNSIGNED),
    "pairs, symmetric": lambda: static(dense(), extra_options={"ActivationSymmetric": True}),
    "pairs with a softmax": lambda: static(dense("Softmax")),
    "pairs on float weights": lambda: static(dense(), per_channel=True, extra_options=_FLOAT_WEIGHTS),
    "pairs of 16 bits": lambda: static(dense(opset=21), activation_type=QuantType.QUInt16),
    "pairs of 4 bits": lambda: static(dense(opset=21), per_channel=True, weight_type=QuantType.QInt4),
    "pairs on a table": lambda: static(encoder()),
    "pairs in blocks": lambda: in_blocks(dense(opset=21), quant_format=QuantFormat.QDQ),
    "operators": lambda: integer_operators(convolutional()),
    "operators per channel": lambda: integer_operators(convolutional(), per_channel=True),
    "operators with a softmax": lambda: integer_operators(dense("Softmax"), per_channel=True),
    "operators of 7 bits": lambda: integer_operators(dense(), reduce_range=True),
    "dynamic": lambda: dynamic(dense(), per_channel=True),
    "dynamic convolutions": lambda: dynamic(convolutional(), weight_type=QuantType.QUInt8),
    "dynamic, fused": lambda: optimised(dynamic(dense())),
    "dynamic table": lambda: dynamic(encoder()),
    "dynamic attention": lambda: dynamic(encoder(fused=True)),
    "dynamic LSTM": lambda: dynamic(recurrent(), per_channel=True),
    "4 bits": lambda: in_blocks(dense(), is_symmetric=True),
    "4 bits with zero points": lambda: in_blocks(dense(), is_symmetric=False),
    "4 bits in half precision": lambda: in_blocks(in_half_precision(dense())),
    "4 bits, computed in int8": lambda: in_blocks(dense(), accuracy_level=4),
    "4-bit table": lambda: in_blocks(encoder(opset=21), op_types_to_quantize=("MatMul", "Gather")),
    "8 bits in blocks": lambda: in_blocks(dense(), bits=8),
    "2 bits": lambda: in_blocks(dense(), bits=2),
}
FORMS = list(_FORMS)


@cache
def _serialised(form):
    return _FORMS[form]().SerializeToString()


def quantised(form):
    """A fresh copy of the model in one of the `FORMS`."""
    return onnx.ModelProto.FromString(_serialised(form))
