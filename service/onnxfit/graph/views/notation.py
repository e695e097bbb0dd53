"""Short descriptions of a model's types, tensors and attributes, which its listing and its picture share."""

import math
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from onnx import (
    AttributeProto,
    FunctionProto,
    GraphProto,
    ModelProto,
    NodeProto,
    SparseTensorProto,
    TensorProto,
    TensorShapeProto,
    TypeProto,
    helper,
    numpy_helper,
    shape_inference,
)

from onnxfit.drawing.text import shortened
from onnxfit.graph.files import OnnxFile, StoredModel
from onnxfit.graph.hollow import SMALL_TENSOR
from onnxfit.graph.interface import dtype_name
from onnxfit.graph.limits.declared import LimitExceeded
from onnxfit.graph.lowering import lower
from onnxfit.graph.protos import TYPED_FIELDS, all_tensors

Body = GraphProto | FunctionProto
_MOST_VALUES, _LONGEST_TEXT = 8, 80
_UNNAMED_SIZE = re.compile(r"unk__\d+")  # as shape inference invents them
_LIST_TYPES = {AttributeProto.FLOATS: "float32", AttributeProto.INTS: "int64", AttributeProto.STRINGS: "str"}


def read_for_display(path: Path) -> ModelProto:
    """Read a stored model for display: without the values of its large tensors, and with all inferable types."""
    opened = StoredModel(path).read()
    _check_implied(opened)
    model = opened.proto
    for tensor in all_tensors(model):
        if math.prod(tensor.dims) > SMALL_TENSOR:
            for name in ("raw_data", *TYPED_FIELDS):
                tensor.ClearField(name)
    with suppress(Exception):  # a model that inference gives up on is still worth a look
        return shape_inference.infer_shapes(model, data_prop=True)
    return model


def _check_implied(model: OnnxFile) -> None:
    try:
        lower(model.proto, model.folder)
    except LimitExceeded:
        raise
    except Exception:  # it is broken, but can still be drawn
        return


def types_in(body: Body) -> dict[str, str]:
    """Describe the type of each value in `body` that has a known one."""
    values = list(body.value_info)
    if isinstance(body, GraphProto):
        values += [*body.input, *body.output]
    return {value.name: text for value in values if (text := type_text(value.type))}


def stored_in(body: Body) -> dict[str, str]:
    """Describe each initializer of `body`, by name."""
    if isinstance(body, FunctionProto):
        return {}
    dense = {tensor.name: _tensor_text(tensor) for tensor in body.initializer}
    return dense | {sparse.values.name: _sparse_text(sparse) for sparse in body.sparse_initializer}


def ends_of(body: Body) -> tuple[list[str], list[str]]:
    """Return the names of the inputs and the outputs.

    Initializers, which old files list as inputs too, are left out.
    """
    if isinstance(body, FunctionProto):
        return list(body.input), list(body.output)
    stored = {tensor.name for tensor in body.initializer}
    return [each.name for each in body.input if each.name not in stored], [each.name for each in body.output]


def subgraphs_of(node: NodeProto) -> list[tuple[str, GraphProto]]:
    """Return a node's subgraphs, each with the name of its attribute."""
    subgraphs = []
    for attribute in node.attribute:
        graphs = [attribute.g] if attribute.HasField("g") else attribute.graphs
        subgraphs += [(attribute.name, graph) for graph in graphs]
    return subgraphs


def settings_of(attributes: Sequence[AttributeProto]) -> list[tuple[str, str]]:
    """Return the name and description of each attribute that is not a subgraph."""
    return [(each.name, _attribute_text(each)) for each in attributes if not (each.HasField("g") or each.graphs)]


def qualified(domain: str, name: str, overload: str) -> str:
    """The full name of an operator or function."""
    text = str(name)
    if domain:
        text = f"{domain}.{text}"
    if overload:
        text = f"{text}:{overload}"
    return text


def type_text(kind: TypeProto) -> str:
    """Describe a type, as in `float32[N, 3]`. The text is empty if the type is unknown."""
    match kind.WhichOneof("value"):
        case "tensor_type" | "sparse_tensor_type" as which:
            tensor = getattr(kind, which)
            text = _dtype_text(tensor.elem_type)
            if tensor.HasField("shape"):
                text += _bracketed([_size_text(dim) for dim in tensor.shape.dim])
            return text
        case "sequence_type":
            return f"sequence({type_text(kind.sequence_type.elem_type)})"
        case "optional_type":
            return f"optional({type_text(kind.optional_type.elem_type)})"
        case "map_type":
            return f"map({_dtype_text(kind.map_type.key_type)}, {type_text(kind.map_type.value_type)})"
    return ""


def _size_text(dim: TensorShapeProto.Dimension) -> str:
    if dim.HasField("dim_value"):
        return str(dim.dim_value)
    name = str(dim.dim_param)
    return "?" if not name or _UNNAMED_SIZE.fullmatch(name) else name


def _dtype_text(kind: int) -> str:
    try:
        return dtype_name(helper.tensor_dtype_to_np_dtype(kind))
    except KeyError:
        return ""


def _tensor_text(tensor: TensorProto) -> str:
    """Describe a tensor. Its values are shown only if they look like a setting, such as a shape or an epsilon."""
    dtype = _dtype_text(tensor.data_type)
    text = dtype + _bracketed(tensor.dims)
    is_scalar = not tensor.dims
    is_short = math.prod(tensor.dims) <= _MOST_VALUES
    is_setting = is_scalar if "float" in dtype else is_short
    if is_setting and tensor.data_location != TensorProto.EXTERNAL:
        with suppress(ValueError, TypeError, KeyError):  # a damaged tensor still has its type
            values = [_value_text(each) for each in numpy_helper.to_array(tensor).reshape(-1).tolist()]
            if tensor.dims:
                return f"{text} = {_bracketed(values)}"
            return f"{dtype} = {values[0]}"
    return text


def _sparse_text(sparse: SparseTensorProto) -> str:
    return f"sparse {_dtype_text(sparse.values.data_type)}{_bracketed(sparse.dims)}"


def _attribute_text(attribute: AttributeProto) -> str:
    if attribute.ref_attr_name:
        return f"@{attribute.ref_attr_name}"
    value = helper.get_attribute_value(attribute)
    if attribute.name in ("to", "dtype") and isinstance(value, int):
        return _dtype_text(value) or str(value)
    if not isinstance(value, list):
        return _value_text(value)
    if len(value) <= _MOST_VALUES:
        return _bracketed([_value_text(each) for each in value])
    return f"{_LIST_TYPES.get(attribute.type, 'list')}[{len(value)}]"


def _value_text(value: Any) -> str:
    match value:
        case TensorProto():
            return _tensor_text(value)
        case SparseTensorProto():
            return _sparse_text(value)
        case TypeProto():
            return type_text(value)
        case bytes():
            return _value_text(value.decode(errors="backslashreplace"))
        case str():
            return f'"{shortened(value, _LONGEST_TEXT)}"'
        case float():
            return f"{value:.6g}"
    return str(value)


def _bracketed(items: Sequence[object]) -> str:
    return f"[{', '.join(map(str, items))}]"
