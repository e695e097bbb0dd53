"""Reads and writes a model's file without holding its large tensors in memory.

Protobuf needs twice a file's size to parse it, and three times to write it. So the tensors' bytes are cut out before it
parses, and put back after it has written. In between, the model is "hollow": each large tensor is external data that
points into the model's own file.
"""

import math
import secrets
from collections.abc import Callable, Iterator, Mapping
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from onnx import AttributeProto, GraphProto, ModelProto, NodeProto, TensorProto

from onnxfit.graph.spans import Piece, Span, blocks_of, bring_inside, point_at
from onnxfit.graph.stored import bits_of

SMALL_TENSOR = 16_384  # bytes; shape inference can read only tensors that stay inside the model

# The last entry of a hollow tensor's `external_data`, which says how to put it back. No upload can have guessed it.
_MARK = f"hollow {secrets.token_hex(8)}"
_ADDED_ENTRIES = 4  # its location, offset and length, and the mark
_VARINT, _WITH_LENGTH, _FIXED_SIZES = 0, 2, {1: 8, 5: 4}  # wire types; the others begin and end a group
# Python is slow to walk over fields, and a file may have nothing else. Those beyond are left to protobuf.
_MOST_FIELDS, _MOST_TENSOR_FIELDS = 2**20, 64
# The fields that lead to the main graph's initializers and constants
_FIELDS_TO_TENSORS: dict[type, dict[int, type]] = {
    ModelProto: {ModelProto.GRAPH_FIELD_NUMBER: GraphProto},
    GraphProto: {GraphProto.INITIALIZER_FIELD_NUMBER: TensorProto, GraphProto.NODE_FIELD_NUMBER: NodeProto},
    NodeProto: {NodeProto.ATTRIBUTE_FIELD_NUMBER: AttributeProto},
    AttributeProto: {AttributeProto.T_FIELD_NUMBER: TensorProto},
}
# The types that each field of data may hold. Packed floats and doubles have the very bytes that raw data would.
_TYPES_BY_FIELD = {
    TensorProto.RAW_DATA_FIELD_NUMBER: set(TensorProto.DataType.values()) - {TensorProto.UNDEFINED, TensorProto.STRING},
    TensorProto.FLOAT_DATA_FIELD_NUMBER: {TensorProto.FLOAT, TensorProto.COMPLEX64},
    TensorProto.DOUBLE_DATA_FIELD_NUMBER: {TensorProto.DOUBLE, TensorProto.COMPLEX128},
}


class _Field(NamedTuple):
    """The position of one protobuf field in a buffer."""

    number: int
    has_length: bool
    start: int
    content: int  # where the payload starts, after the key and any length
    end: int


def read_hollow(path: Path) -> ModelProto:
    """Parse a model, leaving its large tensors in the file. They are external data relative to the file's folder.

    A tensor is left there only if its bytes are just what its shape and type need, so they need no further check.
    """
    size = path.stat().st_size
    if size <= SMALL_TENSOR:
        return ModelProto.FromString(path.read_bytes())
    return ModelProto.FromString(_without_large_tensors(Span(path, 0, size).mapped(), path.name))


def is_hollow(tensor: TensorProto) -> bool:
    return bool(tensor.external_data) and tensor.external_data[-1].key == _MARK


def make_internal(model: ModelProto, spans: list[tuple[TensorProto, Span]]) -> None:
    """Make these external tensors of a model hollow ones, which are written with their bytes inside the file.

    Those that cannot be hollow, such as a subgraph's, are read at once.
    """
    in_nodes = (attribute.t for node in model.graph.node if node.op_type == "Constant" for attribute in node.attribute)
    fillable = {id(tensor): tensor for tensor in (*model.graph.initializer, *in_nodes)}
    for tensor, span in spans:
        if id(tensor) in fillable and len(span) > SMALL_TENSOR:
            bring_inside(tensor, b"")
            tensor.ClearField("raw_data")
            _hollow_out(tensor, TensorProto.RAW_DATA_FIELD_NUMBER, str(span.path.absolute()), span.offset, len(span))
        else:
            bring_inside(tensor, span.read())


def filled(model: ModelProto, folder: Path, changed: Mapping[Span, memoryview]) -> list[Piece]:
    """Return in pieces the bytes that protobuf would write for a hollow model, if its tensors were inside it.

    Their locations are relative to `folder`. `changed` has new bytes for some of them.
    """
    content = model.SerializeToString(deterministic=True)
    skeleton = memoryview(content)

    def may_be_hollow(field: _Field, _: type) -> bool:
        return content.find(_MARK.encode(), field.content, field.end) >= 0

    def fill(field: _Field) -> list[Piece]:
        tensor = TensorProto.FromString(content[field.content : field.end])
        span = Span.of(tensor, folder)
        numbers = changed.get(span, span)
        assert len(numbers) == len(span)
        return _with_numbers(tensor, numbers)

    if _MARK.encode() not in content:
        return [content]
    return _replacing(skeleton, _whole(skeleton), ModelProto, may_be_hollow, fill, None)


def _without_large_tensors(file: memoryview, location: str) -> bytes:
    def may_be_cut(field: _Field, kind: type) -> bool:
        if not _is_large(field):
            return False
        return kind not in (NodeProto, AttributeProto) or _leads_to_a_constant(file, field, kind)

    def hollowed(message: _Field) -> list[Piece]:
        untouched: list[Piece] = [file[message.content : message.end]]
        fields = list(islice(_fields(file, message), _MOST_TENSOR_FIELDS))
        cuts = [field for field in fields if field.number in _TYPES_BY_FIELD]
        if len(cuts) != 1 or not _is_large(cuts[0]) or fields[-1].end != message.end:
            return untouched
        (cut,) = cuts
        tensor = TensorProto.FromString(b"".join([file[message.content : cut.start], file[cut.end : message.end]]))
        if not _is_filled_by(tensor, cut):
            return untouched
        _hollow_out(tensor, cut.number, location, cut.content, cut.end - cut.content)
        return [tensor.SerializeToString()]

    pieces = _replacing(file, _whole(file), ModelProto, may_be_cut, hollowed, _MOST_FIELDS)
    return b"".join(blocks_of(pieces))


def _is_large(field: _Field) -> bool:
    return field.end - field.content > SMALL_TENSOR


def _is_filled_by(tensor: TensorProto, data: _Field) -> bool:
    """Whether this field holds all of the tensor's numbers, and no more."""
    if tensor.data_location == TensorProto.EXTERNAL or tensor.HasField("segment"):
        return False
    if tensor.data_type not in _TYPES_BY_FIELD[data.number] or len(tensor.dims) > _MOST_TENSOR_FIELDS:
        return False
    return data.end - data.content == -(-math.prod(tensor.dims) * bits_of(tensor.data_type) // 8)


def _hollow_out(tensor: TensorProto, field: int, location: str, offset: int, length: int) -> None:
    """Point a tensor at the bytes of its data field, and note what `_with_numbers` needs to undo that."""
    had_location = tensor.HasField("data_location")
    point_at(tensor, location, offset, length)
    tensor.external_data.add(key=_MARK, value=f"{field} {had_location:d}")


def _with_numbers(tensor: TensorProto, numbers: Piece) -> list[Piece]:
    """Return the message of a hollow tensor as it was before, with these bytes in its data field."""
    number, had_location = map(int, tensor.external_data[-1].value.split())
    del tensor.external_data[-_ADDED_ENTRIES:]
    tensor.ClearField("data_location")
    if had_location:
        tensor.data_location = TensorProto.DEFAULT
    rest = memoryview(tensor.SerializeToString(deterministic=True))
    # Protobuf writes fields in the order of their numbers.
    place = next((field.start for field in _fields(rest, _whole(rest)) if field.number > number), len(rest))
    return [rest[:place], _header(number, len(numbers)), numbers, rest[place:]]


def _replacing(
    data: memoryview,
    message: _Field,
    kind: type,
    enters: Callable[[_Field, type], bool],
    replace: Callable[[_Field], list[Piece]],
    most_fields: int | None,
) -> list[Piece]:
    """Return a message's bytes in pieces, with `replace` applied to each tensor in the fields that `enters` accepts."""
    if kind is TensorProto:
        return replace(message)
    pieces: list[Piece] = []
    done = message.content
    for field in islice(_fields(data, message), most_fields):
        inner_kind = _FIELDS_TO_TENSORS[kind].get(field.number)
        if inner_kind and field.has_length and enters(field, inner_kind):
            inner = _replacing(data, field, inner_kind, enters, replace, most_fields)
            pieces += [data[done : field.start], _header(field.number, sum(map(len, inner))), *inner]
            done = field.end
    return [*pieces, data[done : message.end]]


def _leads_to_a_constant(data: memoryview, message: _Field, kind: type) -> bool:
    """Whether this is a Constant node, or an attribute with one tensor. Protobuf would merge two into one."""
    fields = list(islice(_fields(data, message), _MOST_TENSOR_FIELDS))
    if not fields or fields[-1].end != message.end:
        return False
    if kind is AttributeProto:
        return sum(field.number == AttributeProto.T_FIELD_NUMBER for field in fields) == 1
    op_types = [field for field in fields if field.number == NodeProto.OP_TYPE_FIELD_NUMBER and field.has_length]
    return bool(op_types) and bytes(data[op_types[-1].content : op_types[-1].end]) == b"Constant"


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


def _header(number: int, length: int) -> bytes:
    return _varint(number << 3 | _WITH_LENGTH) + _varint(length)


def _varint(number: int) -> bytes:
    if number < 0x80:
        return bytes([number])
    return bytes([number & 0x7F | 0x80]) + _varint(number >> 7)


def _whole(data: memoryview) -> _Field:
    return _Field(0, True, 0, 0, len(data))
