"""What a model takes and gives, and what retraining has recorded of that."""

import json
from typing import Any

import numpy as np
from onnx import TensorProto, ValueInfoProto, helper

from onnxfit.graph.files import OnnxFile
from onnxfit.graph.ir import TREES, Program
from onnxfit.graph.roles import Role, role_of
from onnxfit.schemas.descriptions import TensorInfo

INPUTS_KEY, CLASSES_KEY = "onnxfit.inputs", "onnxfit.classes"  # metadata of a retrained file
PREPROCESS_KEY = "onnxfit.preprocess"
_KEEPING_LEADING_AXES = frozenset(
    {"Identity", "Cast", "Gather", "MatMul", "Add", "Sub", "Mul", "Div", "Relu", "Tanh", "Sigmoid", "Clip", "Dropout"}
    | {"LayerNormalization", "Slice", "Split"}
)

Label = str | int


def inputs_of(model: OnnxFile) -> list[TensorInfo]:
    """Without the initializers, which old files list as inputs too."""
    return [_info(value) for value in model.proto.graph.input if value.name in model.program.graph.inputs]


def outputs_of(model: OnnxFile) -> list[TensorInfo]:
    return [_info(value) for value in model.proto.graph.output]


def sequence_first_inputs(program: Program) -> set[str]:
    """The inputs that reach a recurrent node with their first two axes in place.

    That takes time, then rows; and for its first states the direction, then rows.
    """
    found = set()
    for node in program.graph.nodes:
        if node.op_type in ("LSTM", "GRU", "RNN") and not node.attributes.get("layout"):
            found |= {_with_the_same_leading_axes(program, name) for name in (node.inputs[0], *node.inputs[5:7])}
    return found.intersection(program.graph.inputs)


def _with_the_same_leading_axes(program: Program, name: str) -> str:
    while (maker := program.producers.get(name)) and maker.op_type in _KEEPING_LEADING_AXES:
        fed = [each for each in maker.inputs if each and each not in program.stored]
        if len(fed) != 1 or (maker.op_type == "Gather" and fed != maker.inputs[1:]):
            break
        name = fed[0]
    return name


def imputed_inputs(program: Program) -> list[str]:
    """The inputs whose missing values the graph fills in itself before any layer, or that only trees read."""
    fillers = [
        node
        for node in program.graph.nodes
        if node.op_type in ("Imputer", "IsNaN") or "" in node.attributes.get("keys_strings", ())
    ]
    parts = (program.graph.pruned(node.inputs[:1]) for node in fillers)
    before_layers = (part for part in parts if not any(Role.MATRIX is role_of(node, 1) for node in part.nodes))
    # A split says which way a missing value goes.
    trees = [name for node in program.graph.nodes if node.op_type in TREES for name in node.outputs if name]
    beside_the_trees = program.graph.cut_at(trees).pruned(program.graph.outputs).inputs
    only_trees_read = [name for name in program.graph.pruned(trees).inputs if name not in beside_the_trees]
    return [*(name for part in before_layers for name in part.inputs), *only_trees_read]


def dtype_name(dtype: np.dtype[Any]) -> str:
    return "str" if dtype.kind in "OUS" else dtype.name


def recorded(model: OnnxFile, key: str) -> dict[str, list[Any]]:
    """One of the metadata entries that retraining leaves: lists, by the name of an input or output."""
    try:
        found = json.loads(model.metadata.get(key, "{}"))
    except (ValueError, RecursionError):
        return {}
    return {name: each for name, each in found.items() if are_labels(each)} if isinstance(found, dict) else {}


def are_labels(found: object) -> bool:
    return isinstance(found, list) and bool(found) and all(isinstance(each, str | int) for each in found)


def _info(value: ValueInfoProto) -> TensorInfo:
    kind = value.type.WhichOneof("value") or "unknown"
    tensor = value.type.tensor_type
    if kind != "tensor_type":
        return TensorInfo(name=value.name, dtype=kind.removesuffix("_type"), shape=None)
    known = tensor.elem_type != TensorProto.UNDEFINED and tensor.elem_type in TensorProto.DataType.values()
    dtype = dtype_name(helper.tensor_dtype_to_np_dtype(tensor.elem_type)) if known else "unknown"
    shape = [dim.dim_value if dim.dim_value > 0 else dim.dim_param or None for dim in tensor.shape.dim]
    return TensorInfo(name=value.name, dtype=dtype, shape=shape if tensor.HasField("shape") else None)
