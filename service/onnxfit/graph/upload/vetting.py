"""Checks that an upload is complete, readable and self-contained, before onnxruntime or ONNX's checker sees it."""

import math
from typing import Any

from google.protobuf.message import Message
from onnx import ModelProto, TensorProto, numpy_helper

from onnxfit.errors import InvalidModel, first_line
from onnxfit.graph.ir import MICROSOFT
from onnxfit.graph.protos import TYPED_FIELDS, all_nodes, all_tensors
from onnxfit.graph.stored import bits_of

# Nothing computes with these, and old tools wrote them in other encodings.
_NOTES = frozenset({"doc_string", "producer_name", "producer_version", "metadata_props"})
_COMPILED = ("EPContext", "Snpe")  # each holds a program for an accelerator, or the path of one


def check_names_are_utf8(model: ModelProto) -> None:
    """Refuse a model in which any string, other than its notes and metadata, is not UTF-8."""
    pending: list[Message] = [model]
    while pending:
        message = pending.pop()
        for field, held in _fields(message):
            values = held if field.is_repeated else [held]
            if field.name in _NOTES:
                continue
            if field.type == field.TYPE_MESSAGE:
                pending += values
            # Protobuf hands over broken text as bytes.
            elif field.type == field.TYPE_STRING and any(isinstance(each, bytes) for each in values):
                raise InvalidModel(f"The file is damaged: a name in it is not UTF-8 text ({field.full_name}).")


def check_self_contained(model: ModelProto) -> None:
    """Refuse the nodes that would have onnxruntime open a file, or run code from the model."""
    for node in all_nodes(model):
        if node.op_type in _COMPILED and node.domain == MICROSOFT:
            raise InvalidModel(
                f"The {node.op_type} node {node.name!r} stands for compiled code, which onnxfit never loads. Upload "
                "the model from which it was compiled.",
                "unsafe_model",
            )
        if node.op_type != "StringNormalizer":
            continue
        locales = [attribute for attribute in node.attribute if attribute.name == "locale"]
        # The C library takes a path for a locale.
        if any(locale.ref_attr_name or b"/" in locale.s for locale in locales):
            raise InvalidModel(
                f"The StringNormalizer node {node.name!r} must name its locale itself, as in 'en_US', with no path.",
                "unsafe_model",
            )


def check_tensor_data(model: ModelProto) -> None:
    """Refuse a tensor whose type is unknown, or whose data does not match its shape."""
    for tensor in all_tensors(model):
        what = f"The tensor {tensor.name!r}"
        if tensor.data_type == TensorProto.UNDEFINED or tensor.data_type not in TensorProto.DataType.values():
            raise InvalidModel(f"{what} has the unknown type {tensor.data_type}.")
        if min(tensor.dims, default=0) < 0:
            raise InvalidModel(f"{what} has a negative size in its shape {list(tensor.dims)}.")
        if tensor.data_location != TensorProto.EXTERNAL:
            _check_filled(tensor, what)
        elif tensor.data_type == TensorProto.STRING:
            raise InvalidModel(f"{what} holds text, which cannot be external data.")


def _check_filled(tensor: TensorProto, what: str) -> None:
    count = math.prod(tensor.dims)
    bits = bits_of(tensor.data_type)
    if tensor.HasField("raw_data") and tensor.data_type != TensorProto.STRING:
        fits = len(tensor.raw_data) == -(-count * bits // 8)
    elif fits := count <= 4 * sum(len(getattr(tensor, name)) for name in TYPED_FIELDS):  # 2-bit types are packed
        try:
            numpy_helper.to_array(tensor)
        except (ValueError, TypeError, OverflowError) as error:
            raise InvalidModel(f"{what} cannot be read: {first_line(error)}") from None
    if not fits or tensor.HasField("segment"):
        raise InvalidModel(f"{what} does not hold the {count:,} values of its shape {list(tensor.dims)}.")


def _fields(message: Message) -> list[tuple[Any, Any]]:
    """Return a message's populated fields. For a tensor, only those with names: `ListFields` would copy its data."""
    if isinstance(message, TensorProto):
        return [(message.DESCRIPTOR.fields_by_name[name], getattr(message, name)) for name in ("name", "external_data")]
    return message.ListFields()
