"""Short words for the parts of a model, as its listing and its picture show them."""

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
    TypeProto,
    helper,
    numpy_helper,
    shape_inference,
)

from onnxfit.drawing.text import shortened
from onnxfit.graph.files import read_proto
from onnxfit.graph.hollow import SMALL_TENSOR
from onnxfit.graph.interface import dtype_name
from onnxfit.graph.limits.declared import LimitPassed
from onnxfit.graph.lowering import lower
from onnxfit.graph.protos import TYPED_FIELDS, all_tensors

Body = GraphProto | FunctionProto
_MOST_VALUES, _LONGEST_TEXT = 8, 80
_UNNAMED_SIZE = re.compile(r"unk__\d+")  # as shape inference invents them
_LIST_TYPES = {AttributeProto.FLOATS: "float32", AttributeProto.INTS: "int64", AttributeProto.STRINGS: "str"}


def read_outline(path: Path) -> ModelProto:
    """A stored model without the values of its large tensors, and with every type that can be inferred."""
    model = read_proto(path)
    _check_implied(model)
    for tensor in all_tensors(model):
        if math.prod(tensor.dims) > SMALL_TENSOR:
            for name in ("raw_data", *TYPED_FIELDS):
                tensor.ClearField(name)
    with suppress(Exception):  # a model that inference gives up on is still worth a look
        return shape_inference.infer_shapes(model, data_prop=True)
    return model


def _check_implied(model: ModelProto) -> None:
    try:
        lower(model)
    except LimitPassed:
        raise
    except Exception:  # it needs its data file, or is broken. It can still be drawn.
        return


def types_in(body: Body) -> dict[str, str]:
    """Of the values that have a known one."""
    values = [*body.value_info, *((*body.input, *body.output) if isinstance(body, GraphProto) else ())]
    return {value.name: text for value in values if (text := type_text(value.type))}


def stored_in(body: Body) -> dict[str, str]:
    """Its initializers, described."""
    if isinstance(body, FunctionProto):
        return {}
    dense = {tensor.name: _tensor_text(tensor) for tensor in body.initializer}
    return dense | {sparse.values.name: _sparse_text(sparse) for sparse in body.sparse_initializer}


def ends_of(body: Body) -> tuple[list[str], list[str]]:
    """The names of its inputs and outputs. Old files list their initializers as inputs too; those are left out."""
    if isinstance(body, FunctionProto):
        return list(body.input), list(body.output)
    stored = {tensor.name for tensor in body.initializer}
    return [each.name for each in body.input if each.name not in stored], [each.name for each in body.output]


def subgraphs_of(node: NodeProto) -> list[tuple[str, GraphProto]]:
    return [
        (each.name, graph) for each in node.attribute for graph in ([each.g] if each.HasField("g") else each.graphs)
    ]


def settings_of(attributes: Sequence[AttributeProto]) -> list[tuple[str, str]]:
    """The attributes other than subgraphs, described."""
    return [(each.name, _attribute_text(each)) for each in attributes if not (each.HasField("g") or each.graphs)]


def qualified(domain: str, name: str, overload: str) -> str:
    """The full name of an operator or function."""
    return (f"{domain}." if domain else "") + str(name) + (f":{overload}" if overload else "")


def type_text(kind: TypeProto) -> str:
    """Empty if it is not known."""
    match kind.WhichOneof("value"):
        case "tensor_type" | "sparse_tensor_type" as which:
            tensor = getattr(kind, which)
            sizes = [dim.dim_value if dim.HasField("dim_value") else str(dim.dim_param) for dim in tensor.shape.dim]
            shown = ["?" if size == "" or _UNNAMED_SIZE.fullmatch(str(size)) else size for size in sizes]
            return _dtype_text(tensor.elem_type) + (_bracketed(shown) if tensor.HasField("shape") else "")
        case "sequence_type":
            return f"sequence({type_text(kind.sequence_type.elem_type)})"
        case "optional_type":
            return f"optional({type_text(kind.optional_type.elem_type)})"
        case "map_type":
            return f"map({_dtype_text(kind.map_type.key_type)}, {type_text(kind.map_type.value_type)})"
    return ""


def _dtype_text(kind: int) -> str:
    try:
        return dtype_name(helper.tensor_dtype_to_np_dtype(kind))
    except KeyError:
        return ""


def _tensor_text(tensor: TensorProto) -> str:
    """With its values only where they are a setting, such as a shape or an epsilon, rather than weights."""
    dtype = _dtype_text(tensor.data_type)
    text = dtype + _bracketed(tensor.dims)
    is_setting = not tensor.dims if "float" in dtype else math.prod(tensor.dims) <= _MOST_VALUES
    if is_setting and tensor.data_location != TensorProto.EXTERNAL:
        with suppress(ValueError, TypeError, KeyError):  # a damaged tensor still has its type
            values = [_value_text(each) for each in numpy_helper.to_array(tensor).reshape(-1).tolist()]
            return f"{text} = {_bracketed(values)}" if tensor.dims else f"{dtype} = {values[0]}"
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
