"""A model's inputs and outputs, and the metadata that retraining has recorded about them."""

import json
from typing import Any

import numpy as np
from onnx import TensorProto, ValueInfoProto, helper

from onnxfit.graph.files import OnnxFile
from onnxfit.graph.ir import TREES, Program
from onnxfit.graph.roles import Role, role_of
from onnxfit.schemas.descriptions import TensorInfo

INPUTS_KEY, CLASSES_KEY = "onnxfit.inputs", "onnxfit.classes"  # metadata of a retrained file
PREPROCESS_KEY, POOLING_KEY = "onnxfit.preprocess", "onnxfit.pooling"
BLANK_KEY = "onnxfit.blank"
_KEEPING_LEADING_AXES = frozenset(
    {"Identity", "Cast", "Gather", "MatMul", "Add", "Sub", "Mul", "Div", "Relu", "Tanh", "Sigmoid", "Clip", "Dropout"}
    | {"LayerNormalization", "Slice", "Split"}
)

Label = str | int


def inputs_of(model: OnnxFile) -> list[TensorInfo]:
    """Describe the model's inputs. Initializers, which old files list as inputs too, are left out."""
    inputs = [_info(value) for value in model.proto.graph.input if value.name in model.program.graph.inputs]
    head_sizes = _head_sizes(model)
    for info in inputs:
        if info.name in head_sizes and info.shape and not isinstance(info.shape[-1], int):
            info.shape[-1] = head_sizes[info.name]
    return inputs


def _head_sizes(model: OnnxFile) -> dict[str, int]:
    """Find the last axis of each cache of grouped-query attention, which onnxruntime-genai's builder leaves open."""
    layers = {node.outputs[0]: node for node in model.program.graph.nodes if node.op_type == "GroupQueryAttention"}
    sizes: dict[str, int] = {}
    for value in model.proto.graph.value_info if layers else ():
        layer, axes = layers.get(value.name), value.type.tensor_type.shape.dim
        if layer and axes and axes[-1].dim_value and (heads := layer.attributes.get("num_heads")):
            sizes |= dict.fromkeys(layer.inputs[3:5], axes[-1].dim_value // heads)
    return sizes


def outputs_of(model: OnnxFile) -> list[TensorInfo]:
    return [_info(value) for value in model.proto.graph.output]


def sequence_first_inputs(program: Program) -> set[str]:
    """Return the inputs whose batch axis comes second, because they reach an RNN with their first two axes in place.

    A recurrent node takes its sequence as `[time, batch, ...]`, and its initial states as `[direction, batch, ...]`.
    """
    sources = set()
    for node in program.graph.nodes:
        if node.op_type in ("LSTM", "GRU", "RNN") and not node.attributes.get("layout"):
            sources |= {_with_the_same_leading_axes(program, name) for name in (node.inputs[0], *node.inputs[5:7])}
    return sources.intersection(program.graph.inputs)


def _with_the_same_leading_axes(program: Program, name: str) -> str:
    """Trace a value back through the operators that keep its first two axes in place."""
    while (producer := program.producers.get(name)) and producer.op_type in _KEEPING_LEADING_AXES:
        computed = [source for source in producer.inputs if source and source not in program.stored]
        if len(computed) != 1 or (producer.op_type == "Gather" and computed != producer.inputs[1:]):
            break
        name = computed[0]
    return name


def imputed_inputs(program: Program) -> list[str]:
    """Return the inputs that may have missing values.

    The graph imputes them before any layer, or only trees read them.
    """
    imputers = [
        node
        for node in program.graph.nodes
        if node.op_type in ("Imputer", "IsNaN") or "" in node.attributes.get("keys_strings", ())
    ]
    parts = (program.graph.pruned(node.inputs[:1]) for node in imputers)
    before_layers = (part for part in parts if not any(Role.MATRIX is role_of(node, 1) for node in part.nodes))
    # A split says which way a missing value goes.
    trees = [name for node in program.graph.nodes if node.op_type in TREES for name in node.outputs if name]
    beside_the_trees = program.graph.cut_at(trees).pruned(program.graph.outputs).inputs
    only_trees_read = [name for name in program.graph.pruned(trees).inputs if name not in beside_the_trees]
    return [*(name for part in before_layers for name in part.inputs), *only_trees_read]


def dtype_name(dtype: np.dtype[Any]) -> str:
    return "str" if dtype.kind in "OUS" else dtype.name


def recorded(model: OnnxFile, key: str) -> dict[str, list[Any]]:
    """Read a metadata entry that retraining leaves: a list for each input or output. Malformed ones are ignored."""
    try:
        entry = json.loads(model.metadata.get(key, "{}"))
    except (ValueError, RecursionError):
        return {}
    if not isinstance(entry, dict):
        return {}
    return {name: labels for name, labels in entry.items() if are_labels(labels)}


def are_labels(value: object) -> bool:
    """Whether a parsed value is a non-empty list of strings or integers."""
    return isinstance(value, list) and bool(value) and all(isinstance(item, str | int) for item in value)


def _info(value: ValueInfoProto) -> TensorInfo:
    kind = value.type.WhichOneof("value") or "unknown"
    tensor = value.type.tensor_type
    if kind != "tensor_type":
        return TensorInfo(name=value.name, dtype=kind.removesuffix("_type"), shape=None)
    dtype = "unknown"
    if tensor.elem_type != TensorProto.UNDEFINED and tensor.elem_type in TensorProto.DataType.values():
        dtype = dtype_name(helper.tensor_dtype_to_np_dtype(tensor.elem_type))
    if not tensor.HasField("shape"):
        return TensorInfo(name=value.name, dtype=dtype, shape=None)
    shape = [dim.dim_value if dim.dim_value > 0 else dim.dim_param or None for dim in tensor.shape.dim]
    return TensorInfo(name=value.name, dtype=dtype, shape=shape)
