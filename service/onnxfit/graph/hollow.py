"""Reads and writes a model's file without holding its large tensors in memory.

Protobuf needs twice a file's size to parse it, and three times to write it. So the tensors' bytes are cut out before it
parses, and put back after it has written. In between, the model is "hollow": each large tensor is external data that
points into the model's own file.
"""

import mmap
import secrets
from collections.abc import Callable, Iterator, Mapping
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from onnx import AttributeProto, GraphProto, ModelProto, NodeProto, TensorProto

SMALL_TENSOR = 16_384  # bytes; shape inference can read only tensors that stay inside the model

_Bytes = bytes | memoryview
# The entry of `external_data` that says where the whole tensor's message lies. No upload can have guessed it.
_SPAN = f"span {secrets.token_hex(8)}"
_VARINT, _WITH_LENGTH, _FIXED_SIZES = 0, 2, {1: 8, 5: 4}  # wire types; the others begin and end a group
# The fields that lead to the main graph's initializers and constants
_FIELDS_TO_TENSORS: dict[type, dict[int, type]] = {
    ModelProto: {ModelProto.GRAPH_FIELD_NUMBER: GraphProto},
    GraphProto: {GraphProto.INITIALIZER_FIELD_NUMBER: TensorProto, GraphProto.NODE_FIELD_NUMBER: NodeProto},
    NodeProto: {NodeProto.ATTRIBUTE_FIELD_NUMBER: AttributeProto},
    AttributeProto: {AttributeProto.T_FIELD_NUMBER: TensorProto},
}
# Packed floats and doubles have the very bytes that raw data would.
_DATA_FIELDS = (
    TensorProto.RAW_DATA_FIELD_NUMBER,
    TensorProto.FLOAT_DATA_FIELD_NUMBER,
    TensorProto.DOUBLE_DATA_FIELD_NUMBER,
)


class _Field(NamedTuple):
    """The position of one protobuf field in a buffer."""

    number: int
    has_length: bool
    start: int
    content: int  # where the payload starts, after the key and any length
    end: int


def read_hollow(path: Path) -> ModelProto:
    """Parse a model, leaving its large tensors in the file. They are external data relative to the file's folder."""
    file = _mapped(path)

    def hollowed(tensor: _Field) -> list[_Bytes]:
        contents = list(islice((field for field in _fields(file, tensor) if field.number in _DATA_FIELDS), 2))
        if len(contents) != 1 or (length := contents[0].end - contents[0].content) <= SMALL_TENSOR:
            return [file[tensor.content : tensor.end]]
        (cut,) = contents
        pointer = TensorProto(data_location=TensorProto.EXTERNAL)
        place = {"location": path.name, "offset": cut.content, "length": length}
        for key, value in (place | {_SPAN: f"{tensor.content} {tensor.end}"}).items():
            pointer.external_data.add(key=key, value=str(value))
        return [file[tensor.content : cut.start], file[cut.end : tensor.end], pointer.SerializeToString()]

    pieces = _replacing(
        file, _whole(file), ModelProto, lambda field: field.end - field.content > SMALL_TENSOR, hollowed
    )
    return ModelProto.FromString(b"".join(pieces))


def place_of(tensor: TensorProto) -> tuple[int, int] | None:
    """Return the offset and length of the bytes that `read_hollow` left in the file, or None if it left none."""
    entries = {entry.key: entry.value for entry in tensor.external_data}
    if _SPAN not in entries:
        return None
    return int(entries["offset"]), int(entries["length"])


def hollow_tensors(model: ModelProto) -> Iterator[tuple[TensorProto, tuple[int, int]]]:
    """Yield each tensor whose bytes were left in the file, with their offset and length."""
    in_nodes = (attribute.t for node in model.graph.node if node.op_type == "Constant" for attribute in node.attribute)
    for tensor in (*model.graph.initializer, *in_nodes):
        if place := place_of(tensor):
            yield tensor, place


def write_filled(model: ModelProto, source: Path, changed: Mapping[tuple[int, int], memoryview], path: Path) -> None:
    """Write a hollow model to `path`, with its tensors' bytes copied back from `source`.

    `changed` has new bytes for some tensors, by their offset and length.
    """
    file = _mapped(source)
    content = model.SerializeToString(deterministic=True)
    skeleton = memoryview(content)

    def filled(field: _Field) -> list[_Bytes]:
        tensor = TensorProto.FromString(content[field.content : field.end])
        if not (place := place_of(tensor)):
            return [skeleton[field.content : field.end]]
        start, end = map(int, next(entry.value for entry in tensor.external_data if entry.key == _SPAN).split())
        offset, length = place
        numbers = changed.get(place, file[offset : offset + length])
        assert len(numbers) == length
        return [file[start:offset], numbers, file[offset + length : end]]

    def may_be_hollow(field: _Field) -> bool:
        return content.find(_SPAN.encode(), field.content, field.end) >= 0

    with path.open("wb") as written:
        written.writelines(_replacing(skeleton, _whole(skeleton), ModelProto, may_be_hollow, filled))


def _replacing(
    data: memoryview,
    message: _Field,
    kind: type,
    enters: Callable[[_Field], bool],
    replace: Callable[[_Field], list[_Bytes]],
) -> list[_Bytes]:
    """Return a message's bytes in pieces, with `replace` applied to each tensor in the fields that `enters` accepts."""
    if kind is TensorProto:
        return replace(message)
    if kind is NodeProto and not _is_constant(data, message):
        return [data[message.content : message.end]]
    pieces: list[_Bytes] = []
    done = message.content
    for field in _fields(data, message):
        if field.has_length and field.number in _FIELDS_TO_TENSORS[kind] and enters(field):
            inner = _replacing(data, field, _FIELDS_TO_TENSORS[kind][field.number], enters, replace)
            header = _varint(field.number << 3 | _WITH_LENGTH) + _varint(sum(map(len, inner)))
            pieces += [data[done : field.start], header, *inner]
            done = field.end
    return [*pieces, data[done : message.end]]


def _is_constant(data: memoryview, node: _Field) -> bool:
    op_types = (field for field in _fields(data, node) if field.number == NodeProto.OP_TYPE_FIELD_NUMBER)
    return any(bytes(data[field.content : field.end]) == b"Constant" for field in op_types)


def _fields(data: memoryview, message: _Field) -> Iterator[_Field]:
    """Yield a message's fields.

    It stops at a group, which ONNX does not use, and at damage, which protobuf will report.
    """
    start = message.content
    while start < message.end:
        key, content = _read_varint(data, start)
        wire_type = key & 7
        if wire_type == _WITH_LENGTH:
            length, content = _read_varint(data, content)
            end = content + length
        elif wire_type == _VARINT:
            _, end = _read_varint(data, content)
        elif wire_type in _FIXED_SIZES:
            end = content + _FIXED_SIZES[wire_type]
        else:
            return
        if end > message.end:
            return
        yield _Field(key >> 3, wire_type == _WITH_LENGTH, start, content, end)
        start = end


def _read_varint(data: memoryview, start: int) -> tuple[int, int]:
    """Return a varint's value and where it ends. An unterminated one is said to end beyond the data."""
    number = 0
    for place, byte in enumerate(data[start : start + 10]):
        number |= (byte & 0x7F) << 7 * place
        if byte < 0x80:
            return number, start + place + 1
    return 0, len(data) + 1


def _varint(number: int) -> bytes:
    if number < 0x80:
        return bytes([number])
    return bytes([number & 0x7F | 0x80]) + _varint(number >> 7)


def _whole(data: memoryview) -> _Field:
    return _Field(0, True, 0, 0, len(data))


def _mapped(path: Path) -> memoryview:
    with path.open("rb") as file:
        return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
